"""The adapters for optional libraries match the references. Without a GPU they run on XLA."""

import functools

import jax
import jax.numpy as jnp
import pytest

from fnlib.kernels.gated_linear_unit import gpu as swiglu_gpu
from fnlib.kernels.gated_linear_unit.reference import apply_swiglu
from fnlib.kernels.triangle_multiplication import gpu as triangle_gpu
from fnlib.kernels.triangle_multiplication.reference import TriangleWeights, multiply_triangles
from tests.layers.reference import assert_close, draw_mask, draw_normal

BACKEND = None if jax.default_backend() == "gpu" else "xla"
CHANNELS = 64


def run_both_passes(kernel, x, weights):
    @jax.jit
    def step(x, weights):
        result, pullback = jax.vjp(jax.vmap(kernel, (0, None)), x, weights)
        return result, pullback(jnp.cos(result))

    return step(x, weights)


@pytest.mark.parametrize("outgoing", [True, False])
@pytest.mark.parametrize("package", ["tokamax", "cuequivariance_jax"])
def test_triangle_multiplication_matches_reference(package, outgoing):
    pytest.importorskip(package)
    kernel = {
        "tokamax": functools.partial(triangle_gpu.multiply_triangles_tokamax, backend=BACKEND),
        "cuequivariance_jax": triangle_gpu.multiply_triangles_cuequivariance,
    }[package]
    c = CHANNELS
    shapes = (c,), (c,), (2 * c, c), (2 * c, c), (c,), (c,), (c, c), (c, c)
    weights = TriangleWeights(*(draw_normal(*s, seed=i) / 4 for i, s in enumerate(shapes)))
    z, mask = draw_normal(2, 8, 8, c), jnp.asarray(draw_mask(8, 8))
    actual, expected = (
        run_both_passes(lambda z, weights, fn=fn: fn(z, mask, weights, outgoing), z, weights)
        for fn in (kernel, multiply_triangles)
    )
    assert_close(actual, expected, 1e-4)


def test_tokamax_swiglu_matches_reference():
    pytest.importorskip("tokamax")
    x, weights = draw_normal(2, 128, CHANNELS), list(draw_normal(2, 128, CHANNELS, seed=1) / 8)
    actual, expected = (
        run_both_passes(lambda x, weights, fn=fn: fn(x, *weights), x, weights)
        for fn in (
            functools.partial(swiglu_gpu.apply_swiglu_tokamax, backend=BACKEND),
            apply_swiglu,
        )
    )
    assert_close(actual, expected, 1e-4)
