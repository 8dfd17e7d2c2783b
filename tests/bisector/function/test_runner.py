"""The worker's ways to run a program, and the comparison of their results, in this process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from fnlib.bisector import Expectation
from fnlib.bisector._function.comparison import RoundingErrorBound, to_numpy
from fnlib.bisector._function.perturbation import RoundingPerturbation
from fnlib.bisector._function.program import TracedProgram
from fnlib.bisector._function.runner import Runner, Variant, _select_hook
from fnlib.bisector._function.stepper import Stepper
from fnlib.bisector._options import HIGHEST_PRECISION
from tests.bisector.faults import X, compute_leg

LONG_VECTOR = np.random.default_rng(0).uniform(0.1, 0.9, 20_000).astype("f")


def create_runner(fn, *args):
    program = TracedProgram.from_function(fn, args)
    inputs, mesh = program.traced.inputs, jax.sharding.get_mesh()
    return Runner(program.traced.jaxpr, program.inlined_jaxpr, inputs, mesh, program.is_small)


def list_primitives(fn, *args):
    return [name for name, _ in TracedProgram.from_function(fn, args).create_info().equations]


def run_control_flow(x):
    def halve(a):
        return lax.while_loop(lambda s: s > 0.3, lambda s: s * 0.5, a)

    def step(carry, a):
        return lax.switch((a > 0.2).astype(int), [jnp.sin, jnp.cos], carry), carry - a

    return jax.vmap(halve)(x), lax.scan(step, x[0], x[:3], reverse=True), lax.map(jnp.sin, x[:0])


def test_run_window_matches_jit_for_prefixes_and_suffixes(tmp_path):
    runner, total = create_runner(run_control_flow, X), len(list_primitives(run_control_flow, X))
    expected = jax.tree.leaves(jax.jit(run_control_flow)(X))
    runner.run_eagerly(tmp_path / "progress")  # Fills the cache of equations.
    for window in [w for n in range(0, total, 3) for w in (range(n), range(n, total))]:
        for actual, leaf in zip(runner.run_window(window, {}), expected, strict=True):
            np.testing.assert_allclose(actual, leaf, rtol=1e-6, err_msg=str(window))


def test_run_in_float64_promotes_loop_bodies_and_casts():
    def fn(x):
        def step(total, a):
            return total + jnp.exp(a.astype(jnp.bfloat16)).astype("f"), None

        return lax.scan(step, np.float32(0), x)[0] / 3

    (actual,) = create_runner(fn, X).run_in_float64()
    np.testing.assert_allclose(actual, np.exp(X.astype(float)).sum() / 3, rtol=1e-14)


def test_run_in_float64_matches_x64_mode_for_gradient():
    def compute_loss(x):
        y = jnp.tanh(x.reshape(2, 4).T ** 2 - x[:2]) / jnp.sqrt(x[:4, None])
        cube = x.reshape(2, 2, 2)
        y = (
            y * jnp.einsum("abc,cbd->bda", cube, lax.rsqrt(cube)).reshape(4, 2)
            + jnp.square(y).max()
        )
        return jnp.log(jnp.exp(jnp.maximum(-y, y / 2)).sum(0) ** x[:2]).sum()

    (actual,) = create_runner(jax.grad(compute_loss), X).run_in_float64()
    with jax.enable_x64(True):
        expected = jax.jit(jax.grad(compute_loss))(X.astype(float))
    np.testing.assert_allclose(actual, expected, rtol=1e-11)


def test_find_ill_conditioned_equations_ranks_cancellation_first():
    def fn(a, b):
        return jnp.sum(jnp.exp(a + b) + compute_leg(a, b))

    indices = create_runner(fn, X, X).find_ill_conditioned_equations(3)
    assert [list_primitives(fn, X, X)[index] for index in indices] == ["sub"]


@pytest.mark.parametrize("round_value", [jnp.floor, jnp.ceil])
def test_find_ill_conditioned_equations_detects_either_side_of_discontinuity(round_value):
    assert create_runner(round_value, np.float32(1)).find_ill_conditioned_equations(3) == [0]


def test_highest_precision_option_reaches_products_in_loops():
    def fn(x):
        return lax.scan(lambda carry, _: (carry @ x, None), x, length=2)[0]

    x = np.eye(64, dtype="f") * np.float32(1.0001)  # TF32 rounds this to the identity.
    runner, variant = create_runner(fn, x), Variant(HIGHEST_PRECISION)
    assert "HIGHEST" in runner._get_lowered(None, _select_hook(HIGHEST_PRECISION)).as_text()
    for (actual,) in (runner.run_jitted(variant), runner.run_window(range(1), HIGHEST_PRECISION)):
        np.testing.assert_allclose(actual, x @ x @ x, rtol=1e-6)


def has_unexplained_error(runner, actual, baseline, sample):
    errors = Expectation(baseline, baseline, rtol=0, atol=0).errors([actual])
    assert errors[0].any()
    bound = RoundingErrorBound(runner.run_in_float64(), baseline, sample)
    return bound.find_unexplained([actual], errors)[0].any()


def find_fixed_point(a):
    return lax.while_loop(lambda s: s[0] != s[1], lambda s: (s[0] / 8 + a, s[0]), (a, a * 0))[0]


def compute_leg_per_device(a, b):
    mesh, spec = Mesh(jax.devices()[:1], "a"), PartitionSpec("a")
    return jax.shard_map(compute_leg, mesh=mesh, in_specs=spec, out_specs=spec)(a, b)


@pytest.mark.parametrize(
    ("fn", "args", "corrupt", "is_wrong"),
    [
        (compute_leg, (LONG_VECTOR, LONG_VECTOR), lambda y: y * np.nan, False),
        (compute_leg, (X, X), lambda y: y + 0.01, True),
        (compute_leg_per_device, (X[:2], X[:2]), lambda y: y * np.nan, False),
        (lambda x: jnp.floor(x / 3), (np.float32([3, 6]),), lambda y: np.float32([0, 1]), False),
        (lambda x: jnp.floor(x * 2 + 1), (np.float32([3, 6]),), lambda y: y - 1, True),
        (jnp.sum, (LONG_VECTOR,), lambda _: np.cumsum(LONG_VECTOR)[-1], False),
        (jnp.sum, (LONG_VECTOR,), lambda y: y * 1.001, True),
        (jax.grad(lambda x: jnp.max(x * 1.1)), (X,), lambda y: y * np.nan, True),
        (find_fixed_point, (X[0],), lambda y: y * 1.001, True),
        (lambda n: n + 1, (np.int32([2**30]),), lambda y: y + 1, True),
    ],
)
def test_rounding_bound_separates_rounding_from_wrong_results(
    fn, args, corrupt, is_wrong, tmp_path
):
    runner = create_runner(fn, *args)
    eager = to_numpy(runner.run_eagerly(tmp_path / "progress"))
    actual = np.asarray(corrupt(eager[0]), eager[0].dtype)
    assert has_unexplained_error(runner, actual, eager, runner.run_perturbed) == is_wrong


@pytest.mark.parametrize(
    ("platform", "precision", "is_wrong"),
    [("gpu", None, False), ("gpu", "highest", True), ("cpu", "highest", True)],
)
def test_rounding_bound_allows_tf32_only_where_it_may_be_used(platform, precision, is_wrong):
    def multiply(a, b):
        return jnp.matmul(a, b, precision=precision)

    a, b = LONG_VECTOR[:1024].reshape(2, 512), LONG_VECTOR[-1024:].reshape(512, 2)
    jaxpr = TracedProgram.from_function(multiply, (a, b)).inlined_jaxpr

    def sample_rounding(seed):
        return to_numpy(Stepper(hook=RoundingPerturbation(seed, platform)).run(jaxpr, [a, b]))

    a_tf32, b_tf32 = ((x.view("u4") & 0xFFFFE000).view("f") for x in (a, b))
    runner = create_runner(multiply, a, b)
    assert has_unexplained_error(runner, a_tf32 @ b_tf32, [a @ b], sample_rounding) == is_wrong


@pytest.mark.parametrize(
    ("expected", "actual", "is_met"),
    [
        (np.float32([np.nan, np.inf, 1]), [np.nan, np.inf, 1 + 1e-6], True),
        (np.float32([np.nan]), [1], False),
        (np.float32([np.inf]), [-np.inf], False),
        (np.float32([1e12, 1, 1]), [1e12, 1, 2], False),
        (np.float32([1e-20]), [2e-20], False),
        (np.int64([2**60]), [2**60 + 1], False),
    ],
)
def test_expectation_applies_default_tolerance(expected, actual, is_met):
    expectation = Expectation([expected], [expected])
    assert expectation.met_by([np.array(actual, expected.dtype)]) == is_met


@pytest.mark.parametrize(("reference", "message"), [((X, X), "structure"), ({"y": X[:2]}, "shape")])
def test_evaluate_reference_rejects_mismatch_with_result(reference, message):
    with pytest.raises(ValueError, match=message):
        TracedProgram.from_function(lambda x: {"y": x}, (X,)).evaluate_reference(reference, [X])
