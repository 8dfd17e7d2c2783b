"""Outputs that read the same arrays are computed by one kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib.fusion import fuse, report
from tests.fusion.helpers import create_arrays, requires_cpu

SHAPE = (256, 256)


def update_adam(weights, grad, momentum, variance):
    momentum = 0.9 * momentum + 0.1 * grad
    variance = 0.999 * abs(variance) + 0.001 * grad * grad
    return weights - 1e-3 * momentum / (jnp.sqrt(variance) + 1e-8), momentum, variance


@requires_cpu
def test_siblings_share_one_kernel_that_reads_each_input_once():
    args = create_arrays(*[SHAPE] * 4)
    fused = fuse(update_adam, rewrites="untimed")
    (kernel,) = report(fused, *args).kernels
    assert (kernel.bytes_read, kernel.bytes_written) == (4 * args[0].nbytes, 3 * args[0].nbytes)
    assert kernel.loop_shape == SHAPE
    with jax.enable_x64():
        expected = update_adam(*(np.asarray(x, np.float64) for x in args))
    np.testing.assert_allclose(fused(*args), expected, rtol=1e-5, atol=1e-6)


@requires_cpu
def test_outputs_without_common_input_remain_separate():
    fused = fuse(lambda x, y: (x + 1, y + 1, x * 2, y * 2, -x[1:]), rewrites="untimed")
    assert len(report(fused, *create_arrays(SHAPE, SHAPE)).kernels) == 3


@requires_cpu
def test_outputs_with_transposed_input_remain_separate():
    fused = fuse(lambda x, y: (x.T + y, x.T * y), rewrites="untimed")
    kernels = report(fused, *create_arrays(SHAPE, SHAPE)).kernels
    assert not any("reduce" in kernel.operations for kernel in kernels)


@requires_cpu
def test_donated_inputs_are_updated_in_place():
    fused = fuse(update_adam, rewrites="untimed", donate_argnums=(0, 2, 3))
    kernels = report(fused, *create_arrays(*[SHAPE] * 4)).kernels
    assert not any({"copy", "reduce"} & set(kernel.operations) for kernel in kernels)


def test_siblings_preserve_special_values_and_repeated_outputs():
    def fn(x):
        negated = -x
        return negated, x * 2, negated, x, 1.0

    x = jnp.resize(jnp.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1.5]), SHAPE)
    for actual, expected in zip(fuse(fn, rewrites="forced")(x), fn(x), strict=True):
        np.testing.assert_array_equal(actual, expected)
        is_number = ~np.isnan(expected)
        np.testing.assert_array_equal(
            np.signbit(actual) & is_number, np.signbit(expected) & is_number
        )


@pytest.mark.usefixtures("disable_optimizations")
def test_siblings_support_batched_second_derivatives():
    def fn(x):
        return jnp.sin(x), x * x

    def compute_curvature(fn, x):
        gradient = jax.grad(lambda x: jnp.vdot(*fn(x)))
        return jax.jvp(gradient, (x,), (x,))[1]

    (x,) = create_arrays((2, *SHAPE))
    actual, expected = (
        jax.jit(jax.vmap(lambda x, f=f: compute_curvature(f, x)))(x)
        for f in (fuse(fn, rewrites="forced"), fn)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
