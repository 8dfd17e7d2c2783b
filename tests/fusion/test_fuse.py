"""`fuse` as a replacement for `jax.jit`."""

import os
import subprocess
import sys

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from fnlib.fusion import fuse, report
from fnlib.tuning import Tuner
from tests.fusion.helpers import FixedTuner, create_arrays, get_loop_shapes, requires_cpu

fuse_forced = fuse(rewrites="forced")
LARGE = (64, 250), 250


def apply_gate(x, w):
    return (x * jnp.sin(w)).ravel() + 1


def assert_close(actual, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_fuse_supports_static_arguments_and_pytrees():
    @fuse(static_argnums=1, static_argnames="name", rewrites="forced")
    @chex.assert_max_traces(n=2)
    def fn(inputs, power, *, name):
        """Documented."""
        return {name: apply_gate(inputs["x"], inputs["w"][0]) ** power, "none": None}

    x, w = create_arrays((4, 5), 5)
    for power in (2, 3, 2):
        result = fn({"x": x, "w": [w]}, power, name="y")
        assert_close(result, {"y": apply_gate(x, w) ** power, "none": None})
    assert (fn.__name__, fn.__doc__) == ("fn", "Documented.")


def test_fuse_respects_disable_jit():
    with jax.disable_jit():
        assert fuse(lambda x: 1 if x > 0 else 2)(jnp.ones(())) == 1


def test_fuse_donates_arguments():
    x, w = create_arrays((4, 5), 5)
    expected = x * jnp.sin(w)
    assert_close(fuse(lambda x, w: x * jnp.sin(w), donate_argnames="x")(x, w), expected)
    assert x.is_deleted()


def test_fuse_supports_modules_and_methods():
    class Gate(eqx.Module):
        w: jax.Array

        @fuse_forced
        def __call__(self, x):
            return apply_gate(x, self.w)

    x, w = create_arrays((4, 5), 5)
    assert_close(Gate(w)(x), apply_gate(x, w))
    assert_close(fuse_forced(Gate(w))(x), apply_gate(x, w))


@pytest.mark.parametrize("rewrites", ["tuned", "forced"])
@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        lambda f: jax.grad(lambda x, w: (f(x, w) ** 2).mean(), (0, 1)),
        lambda f: lambda x, w: jax.vmap(f, (None, 1))(x, jnp.stack([w, -w], 1)),
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
    ],
    ids=["jit", "grad", "vmap", "jvp"],
)
def test_fuse_composes_with_transformations(transform, rewrites):
    args = create_arrays(*LARGE)
    assert_close(
        transform(fuse(apply_gate, rewrites=rewrites))(*args), jax.jit(transform(apply_gate))(*args)
    )


def test_fuse_supports_hessian_of_closed_over_tracer():
    x, w = create_arrays((4, 5), 5)
    actual = jax.hessian(lambda w: (fuse_forced(lambda x: apply_gate(x, w))(x) ** 2).sum())(w)
    assert_close(actual, jax.jit(jax.hessian(lambda w: (apply_gate(x, w) ** 2).sum()))(w))


def test_fuse_preserves_custom_derivatives():
    @jax.custom_vjp
    def reverse_gradient(x):
        return x

    reverse_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    def fn(x, w):
        return jax.nn.relu(reverse_gradient(x * w).ravel()) * 2

    args = jnp.array([[0.0, 1.0], [-1.0, 2.0]]), jnp.ones(2)
    gradient = jax.grad(lambda *args: fuse_forced(fn)(*args).sum())(*args)
    np.testing.assert_array_equal(gradient, [[0, -2], [0, -2]])


@pytest.mark.parametrize(
    "fn",
    [
        lambda: jnp.sin(jnp.broadcast_to(2.0, (3,))) * jnp.broadcast_to(1.0, (4, 3)),
        lambda: jax.lax.concatenate([jnp.broadcast_to(1.0, (n,)) for n in (2, 3)], 0),
        lambda: (jnp.ones((0, 3)) * jnp.sin(jnp.ones(3))).ravel(),
        lambda: jnp.concatenate([jnp.ones(0), jnp.ones(2)]),
        lambda: (jnp.arange(6).reshape(2, 3) % jnp.arange(1, 4) > 0).ravel(),
        lambda: jnp.concatenate([jnp.arange(2) > 0, jnp.arange(3) > 1]),
        lambda: (jnp.ones((2, 3), jnp.bfloat16) * jnp.exp(1j * jnp.arange(3))).ravel(),
        lambda: jax.random.key_data(jnp.tile(jax.random.split(jax.random.key(0)), 2)),
        lambda: (jax.random.normal(jax.random.key(0), (2, 3)) * jnp.arange(3)).ravel(),
        lambda: jax.lax.reshape(jnp.arange(6).reshape(2, 3) * jnp.arange(3), (6,), (1, 0)),
        lambda: (3, None, ()),
    ],
)
def test_fuse_returns_same_types_as_jit(fn):
    actual, expected = fuse_forced(fn)(), jax.jit(fn)()
    assert_close(actual, expected)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)


@requires_cpu
def test_tuner_times_each_signature_once(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    tuner, misses = Tuner(), []
    for rows in (64, 64, 65):
        fuse(apply_gate, tuner=tuner)(*create_arrays((rows, 250), 250))
        misses.append(tuner.misses)
    assert 0 < misses[0] == misses[1] < misses[2]
    assert all("timed (original" in choice.reason for choice in tuner.choices)


@requires_cpu
def test_rewrite_is_dropped_if_second_timing_disagrees(monkeypatch):
    class InconsistentTuner(FixedTuner):
        def fastest(self, key, candidates, args, margin=0.05):
            self.names = ["original" if self.candidate_lists else "factored"]
            return super().fastest(key, candidates, args, margin)

    monkeypatch.setenv("FNLIB_TUNE", "on")
    assert get_loop_shapes(
        report(fuse(apply_gate, tuner=InconsistentTuner()), *create_arrays(*LARGE))
    ) == [(16000,)]


@requires_cpu
def test_identical_layers_share_one_timing(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    tuner = FixedTuner("original")
    fn = fuse(lambda xs, w: [apply_gate(x, w) for x in xs], tuner=tuner)
    x, w = create_arrays(*LARGE)
    assert_close(fn([x] * 5, w), [apply_gate(x, w)] * 5)
    assert (len(tuner.candidate_lists), len(tuner.keys)) == (5, 1)


@requires_cpu
def test_timing_count_is_independent_of_residual_depth(monkeypatch):
    def model(x, w, depth):
        for _ in range(depth):
            x = x + jnp.sort(x * jnp.sin(w))
        return x

    def count_timings(depth):
        tuner = FixedTuner("original")
        fuse(model, static_argnums=2, tuner=tuner).trace(*create_arrays(*LARGE), depth)
        return len(tuner.keys)

    monkeypatch.setenv("FNLIB_TUNE", "on")
    assert count_timings(8) == count_timings(2) > 0


@pytest.mark.parametrize(("fastest", "loop"), [("original", (16000,)), ("factored", (64, 250))])
@requires_cpu
def test_fastest_loop_plan_is_applied(fastest, loop, monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    assert (
        get_loop_shapes(
            report(fuse(apply_gate, tuner=FixedTuner(fastest)), *create_arrays(*LARGE))
        )[-1]
        == loop
    )


@pytest.mark.parametrize("fastest", ["original", "rewritten"])
@requires_cpu
def test_loop_rewrites_are_confirmed_in_whole_program(fastest, monkeypatch):
    class ProgramTuner(FixedTuner):
        def fastest(self, key, candidates, args, margin=0.05):
            self.names = [fastest] if "rewritten" in candidates else []
            return super().fastest(key, candidates, args, margin)

    monkeypatch.setenv("FNLIB_TUNE", "on")
    fn = fuse(lambda x, w: jnp.sort(apply_gate(x, w)), tuner=ProgramTuner())
    assert ("boundary" in str(jax.make_jaxpr(fn)(*create_arrays(*LARGE)))) == (
        fastest == "rewritten"
    )


@pytest.mark.parametrize(("setting", "rewrites"), [("off", "tuned"), ("on", "untimed")])
@requires_cpu
def test_default_plan_applies_without_timing(setting, rewrites, monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", setting)
    tuner = FixedTuner()
    fused = fuse(apply_gate, tuner=tuner, rewrites=rewrites)
    assert get_loop_shapes(report(fused, *create_arrays(*LARGE)))[-1] == (64, 250)
    assert not tuner.candidate_lists


def test_effects_and_while_loops_are_never_timed(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    calls = []

    def fn(x, w, n):
        jax.debug.callback(calls.append, n)
        # This loop would not terminate for a generated `n` of zero.
        return apply_gate(x, w) * jax.lax.while_loop(lambda n: n < 8, lambda n: 2 * n, n)

    x, w = create_arrays(*LARGE)
    assert_close(fuse(fn, tuner=Tuner())(x, w, 3), apply_gate(x, w) * 12)
    jax.effects_barrier()
    assert calls == [3]


def test_debug_nans_ignores_generated_inputs(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    # Generated inputs are below 1, and the table holds the logarithm of 0.
    fn = fuse(lambda x, w: jnp.exp(x * jnp.log(w - 1) + jnp.log(jnp.arange(250.0))), tuner=Tuner())
    x, w = (np.full(shape, 2, np.float32) for shape in LARGE)
    with jax.debug_nans(True), jax.debug_infs(True):
        np.testing.assert_allclose(fn(x, w)[0], np.arange(250), rtol=1e-5)
        with pytest.raises(FloatingPointError):
            fn(x, -w)


class ProgramTimingTuner(Tuner):
    def fastest(self, key, candidates, args, margin=0.05):
        tuner = super() if "rewritten" in candidates else FixedTuner()
        return tuner.fastest(key, candidates, args, margin)


def test_fuse_supports_collective_over_outer_axis(monkeypatch):
    def swap(x, w):
        return jax.lax.ppermute(apply_gate(x, w), "pair", [(0, 1), (1, 0)])

    monkeypatch.setenv("FNLIB_TUNE", "on")
    args = create_arrays((2, 64, 250), (2, 250))
    actual = jax.vmap(fuse(swap, tuner=ProgramTimingTuner()), axis_name="pair")(*args)
    assert_close(actual, jax.jit(jax.vmap(apply_gate))(*args)[::-1])


def test_fuse_supports_symbolic_size_as_value(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    fn = fuse(lambda x, w, batch: apply_gate(x, w) / batch.shape[0], tuner=ProgramTimingTuner())
    x, w, batch = create_arrays(*LARGE, 4)
    exported = export.export(fn)(x, w, jax.ShapeDtypeStruct(export.symbolic_shape("b"), "float32"))
    assert_close(exported.call(x, w, batch), apply_gate(x, w) / 4)


def test_oversized_arrays_are_not_timed():
    tuner = FixedTuner()
    shapes = jax.ShapeDtypeStruct((2**24, 2**20), "float32"), jax.ShapeDtypeStruct((2**20,), "f4")
    assert fuse(apply_gate, tuner=tuner).eval_shape(*shapes).shape == (2**44,)
    assert not tuner.candidate_lists


@pytest.mark.slow
def test_sharded_inputs_are_not_gathered():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    script = os.path.join(os.path.dirname(__file__), "on_two_devices.py")
    done = subprocess.run([sys.executable, script], env=os.environ | flags, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_fuse_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="rewrites must be one of"):
        fuse(apply_gate, rewrites=True)
    with pytest.raises(TypeError, match="must be callable"):
        fuse(jnp.ones(3))
