"""The metrics of executables that are compiled for an H100."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from benchmarks.harness.h100 import compile_for_h100, is_cuda_plugin_installed, summarize_executable
from fnlib.tuning import current_platform

pytestmark = pytest.mark.skipif(not is_cuda_plugin_installed(), reason="requires jax[cuda13]")

MATRIX = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
MATRIX_BYTES = 4 * 1024 * 1024


def measure_function(function, *args, **jit_options):
    return summarize_executable(compile_for_h100(function, *args, **jit_options))


def apply_sines(x, count):
    for _ in range(count):
        x = lax.optimization_barrier(jnp.sin(x))
    return x


def test_elementwise_chain_is_one_kernel():
    metrics = measure_function(lambda x, y: jnp.sin(x) * y + 1, MATRIX, MATRIX)
    assert metrics.kernel_launches == metrics.max_kernel_launches == 1
    assert metrics.bytes_moved == 3 * MATRIX_BYTES
    assert metrics.temporary_bytes == 0


def test_loop_counts_each_iteration_and_only_its_slice():
    metrics = measure_function(lambda x: lax.map(jnp.sin, x), MATRIX)
    assert 1024 <= metrics.kernel_launches <= 4 * 1024
    assert 2 * MATRIX_BYTES <= metrics.bytes_moved < 4 * MATRIX_BYTES
    assert metrics.dynamic_loop_count == 0


def test_conditional_reports_cheapest_and_most_expensive_branch():
    def function(predicate, x):
        return lax.cond(predicate, lambda: apply_sines(x, 1), lambda: apply_sines(x, 6))

    metrics = measure_function(function, True, MATRIX)
    assert metrics.max_kernel_launches - metrics.kernel_launches == 5
    assert metrics.max_bytes_moved - metrics.bytes_moved == 10 * MATRIX_BYTES


def test_loop_with_unknown_trip_count_is_reported():
    metrics = measure_function(
        lambda count, x: lax.fori_loop(0, count, lambda _, x: jnp.sin(x), x), 3, MATRIX
    )
    assert metrics.dynamic_loop_count == 1


def test_gpu_trace_is_not_shared_with_default_device():
    platform_names = []

    @jax.jit
    def record_platform(x):
        platform_names.append(current_platform().name)
        return x

    jax.jit(lambda x: record_platform(x)).trace(MATRIX)
    compile_for_h100(lambda x: record_platform(x), MATRIX)
    assert platform_names == [jax.default_backend(), "gpu"]
