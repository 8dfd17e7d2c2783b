"""Random programs give the same values and gradients with the rewrites as without."""

import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib.fusion import fuse, report, sink_transposes
from fnlib.fusion._shapes import refine_shapes
from tests.fusion.helpers import FixedTuner, create_arrays, requires_cpu

UNARY = [jnp.sin, jnp.tanh, jnp.negative, jax.nn.relu, jax.nn.softplus, jax.nn.sigmoid]
BINARY = [jnp.add, jnp.multiply, jnp.maximum, lambda x, y: x / (2 + jnp.cos(y))]


pytestmark = pytest.mark.usefixtures("disable_optimizations")


def create_random_shape(rng, size):
    dims = []
    while size > 1:
        dims.append(rng.choice([d for d in (1, 2, 3, 4, 5, 6, 8, 12, 16, size) if size % d == 0]))
        size //= dims[-1]
    return tuple(dims)


def create_random_program(seed, size):
    """Return a function of one long vector, from which it slices all of its operands."""

    def program(values):
        rng = random.Random(seed)

        def slice_operand(shape):
            start = rng.randrange(100)
            return values[start : start + math.prod(shape)].reshape(shape)

        results = [slice_operand(create_random_shape(rng, size))]
        for _ in range(9):
            x = results[-1]
            axis = rng.randrange(x.ndim)
            small = [dim if rng.random() < 0.5 else 1 for dim in x.shape[axis:]]
            match rng.choice(["reshape", "broadcast"] * 2 + ["transpose", "reuse", "join", "grow"]):
                case "reshape":
                    x = x.reshape(create_random_shape(rng, x.size))
                case "broadcast":
                    x = rng.choice(BINARY)(x, rng.choice(UNARY)(slice_operand(small)))
                case "transpose":
                    x = rng.choice(UNARY)(x.transpose(rng.sample(range(x.ndim), x.ndim)))
                case "reuse":
                    x = rng.choice(BINARY)(x, rng.choice(results).reshape(x.shape))
                case "join":
                    first, second = jnp.split(x, [x.shape[axis] // 2], axis)
                    x = jnp.concatenate([second, rng.choice(UNARY)(first)], axis)
                case "grow":
                    table = jnp.sin(jnp.arange(math.prod(small), dtype=x.dtype)).reshape(small)
                    x = x + jnp.broadcast_to(table * rng.choice([1, slice_operand(small)]), x.shape)
            results.append(x)
        return results[-1], rng.choice(results), rng.choice(results).sum(-1) / size

    return program


def compute_values_and_gradients(fn, values):
    outputs, pullback = jax.vjp(fn, values)
    return *outputs, *pullback(tuple(values[: y.size].reshape(y.shape) for y in outputs))


def assert_same_values_and_gradients(fn, fused, size):
    (values,) = create_arrays(size + 100)
    actual, expected = (
        jax.jit(compute_values_and_gradients, static_argnums=0)(f, values) for f in (fused, fn)
    )
    for actual_value, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            actual_value, expected_value, rtol=1e-4, atol=1e-5 * np.abs(expected_value).max()
        )


def test_most_random_programs_are_rewritten():
    fused = (fuse(create_random_program(seed, 240), rewrites="forced") for seed in range(10))
    assert sum("boundary" in str(jax.make_jaxpr(fn)(*create_arrays(340))) for fn in fused) >= 8


@pytest.mark.parametrize("seed", range(10))
def test_forced_rewrites_preserve_values_and_gradients(seed):
    fn = create_random_program(seed, 240)
    fused = fuse(fn, rewrites="forced")
    assert_same_values_and_gradients(fn, fused, 240)


@pytest.mark.parametrize(
    ("seed", "name"), [(0, "factored"), (1, "padded"), (2, "selected"), (3, "widened")]
)
@requires_cpu
def test_candidate_plan_preserves_values_and_gradients(seed, name, monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    size = 2**10 * 15
    for attempt in itertools.count(100 * seed):
        fn, tuner = create_random_program(attempt, size), FixedTuner(name)
        fused = fuse(fn, tuner=tuner)
        fused.eval_shape(*create_arrays(size + 100))
        if any(name in names for names in tuner.candidate_lists):
            return assert_same_values_and_gradients(fn, fused, size)
        assert attempt < 100 * seed + 50
    return None


def test_refine_shapes_matches_enumeration():
    def enumerate_shapes(size):
        yield (size,)
        for dim in range(2, size):
            if size % dim == 0:
                yield from ((dim, *rest) for rest in enumerate_shapes(size // dim))

    def get_prefix_products(shape):
        return set(itertools.accumulate(shape, lambda a, b: a * b))

    shapes = list(enumerate_shapes(36))
    for first, second in itertools.product(shapes, repeat=2):
        common = [
            shape
            for shape in shapes
            if get_prefix_products(shape)
            >= get_prefix_products(first) | get_prefix_products(second)
        ]
        assert refine_shapes((1, *first), second) == min(common, key=len, default=None)


@pytest.mark.parametrize("seed", range(6))
def test_sink_transposes_preserves_values(seed):
    rng = random.Random(seed)

    def program(x, choices):
        for choice, order, shape in choices:
            x = jnp.sin(x.reshape(shape).transpose(order))
            x = [
                x - x.mean(order[:1], keepdims=True),
                jnp.pad(x, [(1, 0)] + [(0, 0)] * (x.ndim - 1))[:-1],
                jnp.concatenate(jnp.split(x, [1], -1)[::-1], -1),
                x * x.max(0) + x.sum(-1)[..., None] / 9,
            ][choice]
        return x

    shapes = [create_random_shape(rng, 48) for _ in range(8)]
    choices = [(rng.randrange(4), rng.sample(range(len(s)), len(s)), s) for s in shapes]
    (x,) = create_arrays(48)
    original, transformed = (
        (lambda x: program(x, choices)),
        sink_transposes(lambda x: program(x, choices)),
    )
    np.testing.assert_allclose(jax.jit(transformed)(x), jax.jit(original)(x), atol=1e-4)


def test_sink_transposes_cancels_inverse_transposes():
    def normalize(x):
        groups = x.transpose(0, 3, 1, 2).reshape(2, 2, 4, 40, 40)
        centered = groups - groups.mean((2, 3, 4), keepdims=True)
        return centered.reshape(2, 8, 40, 40).transpose(0, 2, 3, 1)

    result = report(sink_transposes(normalize), jnp.ones((2, 40, 40, 8)))
    assert not any("transpose" in kernel.operations for kernel in result.kernels)
