"""Reductions recompute their cheap shared producers, and reduce short last axes last."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib.fusion import fuse, report
from fnlib.fusion._rewrites import reduction_producers
from tests.fusion.helpers import FixedTuner, create_arrays, requires_cpu


def normalize(x, axes=-1):
    centered = x - x.mean(axes, keepdims=True)
    return centered * jax.lax.rsqrt(jnp.square(centered).mean(axes, keepdims=True) + 1e-5)


def normalize_groups(x):
    return normalize(x.reshape(2, -1, 16, 4), (1, 3)).reshape(x.shape)


def compute_entropy(logits):
    log_probs = jax.nn.log_softmax(logits)
    return (log_probs * log_probs).sum(-1)


def count_full_size_writes(fn, x):
    return sum(kernel.bytes_written >= x.nbytes for kernel in report(fn, x).kernels)


def compute_huber_loss(x):
    return jnp.where(abs(x) < 1, x * x / 2, abs(x) - 0.5).mean()


@pytest.mark.parametrize(
    ("fn", "output_count"),
    [(normalize, 1), (normalize_groups, 1), (compute_entropy, 0), (compute_huber_loss, 0)],
)
@requires_cpu
def test_reduction_materializes_no_intermediate(fn, output_count):
    (x,) = create_arrays((512, 512))
    fused = fuse(fn, rewrites="untimed")
    assert count_full_size_writes(fused, x) == output_count < count_full_size_writes(fn, x)
    with jax.enable_x64():
        expected = fn(np.asarray(x, np.float64) + 100)
    np.testing.assert_allclose(fused(x + 100), expected, rtol=1e-4, atol=1e-4)


@requires_cpu
def test_short_last_axis_is_merged_for_outer_reduction():
    kernels = report(fuse(normalize_groups, rewrites="untimed"), jnp.ones((512, 512))).kernels
    shapes = [k.loop_shape for k in kernels if "reduce" in k.operations and k.bytes_read > 2**16]
    assert shapes == [(2, 2048, 64), (2, 256, 64)]


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("shape", [(256, 264), (251, 263)])
def test_partial_reduction_reads_every_element_once(shape, axis):
    def fn(x):
        counts = jnp.where(x > 0, x, 0).sum(axis)
        return counts, (x == x.size - 1).any(axis), (x != x.size - 1).all(axis)

    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7
    x[-1, -1] = x.size - 1
    fused = fuse(fn, rewrites="forced")
    assert str(jax.make_jaxpr(fused)(x)).count("boundary") == 3
    expected = x.sum(axis), (x == x.size - 1).any(axis), (x != x.size - 1).all(axis)
    jax.tree.map(np.testing.assert_array_equal, fused(x), expected)


def test_partial_reduction_preserves_broadcast_along_several_axes():
    def fn(x, table):
        return jnp.where(x > 0, jax.lax.broadcast_in_dim(table, x.shape, (0, 2)), x).sum(-1)

    args = create_arrays((16, 16, 256), (16, 256))
    np.testing.assert_allclose(fuse(fn, rewrites="forced")(*args), fn(*args), atol=1e-4)


def test_expensive_shared_producer_is_not_duplicated():
    def fn(x):
        y = jnp.sin(x)
        return y / y.sum(-1, keepdims=True)

    assert str(jax.make_jaxpr(fuse(fn, rewrites="forced"))(jnp.ones((512, 512)))).count("sin") == 1


@requires_cpu
def test_tuner_can_reject_reduction_rewrite(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    x = jnp.ones((512, 512))
    counts = [
        count_full_size_writes(fuse(normalize, tuner=FixedTuner(name)), x)
        for name in ("original", "fused kernels")
    ]
    assert counts == [2, 1]


@pytest.mark.usefixtures("disable_optimizations")
@pytest.mark.parametrize("seed", range(8))
def test_random_reductions_preserve_values_and_gradients(seed, monkeypatch):
    monkeypatch.setattr(reduction_producers, "_MIN_ELEMENTS", 1)
    shape = (2, 17, 6, 3)

    def fn(x, weights):
        rng = random.Random(seed)
        values = [x]
        for _ in range(5):
            axes = rng.choice([(1, 3), (0, 1, 3), (1, 2, 3), (3,), (0, 2), (0, 1, 2, 3)])
            scale = weights[tuple(slice(rng.choice([1, None])) for _ in shape)]
            y = rng.choice([jnp.add, jnp.multiply])(rng.choice(values), scale)
            z = rng.choice([jnp.square, jnp.tanh, jax.nn.relu, lambda y: y * 2 + x])(y)
            reduce = rng.choice([jnp.mean, jnp.mean, jnp.max])
            values.append(y - reduce(z, axes, keepdims=True) / 8)
        return sum(value.mean() * index for index, value in enumerate(values)), values[-1]

    args, fused = create_arrays(shape, shape, seed=seed), fuse(fn, rewrites="forced")
    assert "boundary" in str(jax.make_jaxpr(fused)(*args))
    actual, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True))(*args) for f in (fused, fn)
    )
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4)


def test_maximum_equals_an_element_of_its_shared_operand():
    def fn(x, scale):
        y = x * scale + 0.1
        return jnp.square(y - y.max(-1, keepdims=True)).sum()

    args = create_arrays((512, 512), 512)
    actual = fuse(jax.grad(fn), rewrites="forced")(*args)
    np.testing.assert_allclose(actual, jax.grad(fn)(*args), rtol=1e-3, atol=1e-3)


def test_reduction_reads_broadcast_with_permuted_axes():
    x, weights = create_arrays((32, 32, 512), (32, 32))

    def compute_sum(x, weights):
        return jnp.where(x > 0, x * jax.lax.broadcast_in_dim(weights, x.shape, (1, 0)), 0).sum(-1)

    expected = np.maximum(np.asarray(x, float), 0).sum(-1) * np.asarray(weights).T
    actual = fuse(compute_sum, rewrites="untimed")(x, weights)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
