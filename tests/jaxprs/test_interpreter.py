import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from fnlib import jaxprs

X = np.float32([0.3, 0.5, 0.9])


def with_custom_vjp(x, f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, cotangent: (7 * cotangent,))
    return g(x)


def with_custom_jvp(x, f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (f(*primals), 7 * tangents[0]))
    return g(x)


def with_shard_map(x, f):
    mesh, spec = Mesh(jax.devices()[:1], "a"), PartitionSpec("a")
    summed = lambda x: f(x) + lax.psum(x, "a")  # noqa: E731
    return jax.shard_map(summed, mesh=mesh, in_specs=spec, out_specs=spec)(x)


WRAPPERS = {
    "jit": lambda x, f: jax.jit(lambda x: f(x) + X)(x),
    "scan": lambda x, f: lax.scan(lambda c, r: (f(c) * r + x, r), x, x)[0],
    "while": lambda x, f: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, f(s[1])), (0, x))[
        1
    ],
    "cond": lambda x, f: lax.cond(x[0] > 0, f, jnp.exp, x),
    "remat": lambda x, f: jax.checkpoint(f)(x),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "shard_map": with_shard_map,
}


def list_primitives(jaxpr):
    return [eqn.primitive.name for eqn, _ in jaxprs.walk_equations(jaxpr)]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_recursive_hook_rewrites_nested_equations_with_constants(wrapper):
    def replacement(x):
        return jnp.cos(x) * X

    def hook(eqn, inputs):
        return (
            [replacement(*inputs)]
            if eqn.primitive.name == "sin"
            else jaxprs.bind_equation(eqn, inputs)
        )

    traced = jaxprs.trace_function(WRAPPERS[wrapper], (X, jnp.sin))
    changed = jaxprs.rewrite_jaxpr(traced.jaxpr, jaxprs.apply_recursively(hook))
    assert "sin" in list_primitives(traced.jaxpr)
    assert "sin" not in list_primitives(changed)

    def run(x):
        return traced.unflatten(jaxprs.evaluate_jaxpr(changed, x))

    def expected(x):
        return WRAPPERS[wrapper](x, replacement)

    np.testing.assert_allclose(jax.jit(run)(X), expected(X), rtol=1e-5)
    if wrapper != "while":
        actual, reference = (jax.grad(lambda x, f=f: f(x).sum())(X) for f in (run, expected))
        np.testing.assert_allclose(actual, reference, rtol=1e-5)


def test_trace_function_passes_static_leaves_through():
    traced = jaxprs.trace_function(
        lambda t, *, n: {"y": t[0] * n, "tag": t[1]}, ((X, "a"),), {"n": 2}
    )
    result = traced.unflatten(jaxprs.evaluate_jaxpr(traced.jaxpr, *traced.inputs))
    assert len(traced.inputs) == 1
    assert result["tag"] == "a"
    np.testing.assert_array_equal(result["y"], 2 * X)


def test_evaluate_equations_retains_only_requested_variables():
    jaxpr = jaxprs.trace_function(lambda x: jnp.exp(jnp.sin(jnp.cos(x))), (X,)).jaxpr
    (needed,) = jaxprs.find_free_vars(jaxpr.eqns[1:])
    env = jaxprs.evaluate_equations(jaxpr.eqns[1:], {needed: X}, keep=jaxpr.outvars)
    assert list(env) == jaxpr.outvars
    np.testing.assert_allclose(env[jaxpr.outvars[0]], np.exp(np.sin(X)), rtol=1e-6)


def call_where_twice(x):
    first = jnp.where(x > 0, x, 1.0)
    return lax.scan(lambda c, _: (jnp.where(c > 0, c, 1.0), None), first, length=2)[0]


def test_source_line_of_shared_jaxpr_is_its_caller():
    jaxpr = jaxprs.trace_function(call_where_twice, (X,)).jaxpr
    flat = jaxprs.inline_calls(jaxpr)
    assert "jit" not in list_primitives(flat)
    start = call_where_twice.__code__.co_firstlineno
    for program in (jaxpr, flat):
        selects = [
            site for site in jaxprs.walk_equations(program) if site[0].primitive.name == "select_n"
        ]
        lines = [jaxprs.get_source_line(*site) for site in selects]
        assert [(line.file, line.line) for line in lines] == [
            (__file__, start + 1),
            (__file__, start + 2),
        ]
    assert lines[0].text == "first = jnp.where(x > 0, x, 1.0)"
    assert jaxprs.get_source_line(selects[1][0]) == lines[1]


def test_get_scan_arity_counts_constants_and_carry():
    jaxpr = jaxprs.trace_function(WRAPPERS["scan"], (X, jnp.sin)).jaxpr
    assert jaxprs.get_scan_arity(jaxpr.eqns[-1]) == (1, 1)


def test_eliminate_dead_code_preserves_signature():
    jaxpr = jaxprs.trace_function(lambda x, y: (jnp.sin(y), x * X)[1], (X, X)).jaxpr
    pruned = jaxprs.eliminate_dead_code(jaxpr)
    assert "sin" not in list_primitives(pruned)
    np.testing.assert_array_equal(jaxprs.evaluate_jaxpr(pruned, X, X)[0], X * X)
