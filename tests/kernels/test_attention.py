"""Every implementation of attention matches the reference: values, gradients and `vmap`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib.kernels.attention import api, cpu, gpu, reference
from tests.layers.reference import assert_close, draw_mask, draw_normal

IS_GPU = jax.default_backend() == "gpu"


def use_library(kernel, package=None, **options):
    def attend(*args):
        if package:
            pytest.importorskip(package)
        return api.attend_with_library(functools.partial(kernel, **options), *args)

    return attend


# Without a GPU, the adapters run on each library's XLA backend.
KERNELS = {
    "dispatch": api.attend,
    "cpu": cpu.attend,
    "blocks": gpu.attend_in_blocks,
    "cudnn": use_library(gpu.attend_cudnn, backend="cudnn" if IS_GPU else "xla"),
    "tokamax": use_library(gpu.attend_tokamax, "tokamax", backend=None if IS_GPU else "xla"),
    "cuequivariance": use_library(gpu.attend_cuequivariance, "cuequivariance_jax"),
}


def create_inputs(length, dtype):
    operands = [draw_normal(2, 5, length, 2, 8, seed=seed) / 2 for seed in range(3)]
    operands = [jnp.asarray(x, dtype) for x in (*operands, draw_normal(2, 2, length, length))]
    mask = draw_mask(2, 5, length).astype(np.int32)
    mask[..., -1] = -1
    return operands, mask


def run_both_passes(kernel, operands, mask):
    result, pullback = jax.vjp(lambda *xs: jax.vmap(kernel)(*xs, mask), *operands)
    # A fully masked row is constant in its logits, so implementations may differ in its gradient.
    cotangent = draw_normal(*result.shape) * (mask > 0).any(-1)[..., None, None, None]
    return result, pullback(cotangent.astype(result.dtype))


@pytest.mark.parametrize("length", [11, 128] if IS_GPU else [11])
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_matches_reference(name, length, monkeypatch):
    # Three tiles, the last one padded.
    platform = dataclasses.replace(cpu.CPU_PLATFORM, attention_tile=4 * length)
    monkeypatch.setattr(cpu, "CPU_PLATFORM", platform)
    monkeypatch.setattr(gpu, "_BLOCK_ROWS", 2)
    monkeypatch.setattr(gpu, "_MIN_BLOCK_LOGITS", 1)
    is_16_bit = IS_GPU and name in ("cudnn", "tokamax", "cuequivariance")
    operands, mask = create_inputs(length, jnp.bfloat16 if is_16_bit else jnp.float32)
    actual = jax.jit(functools.partial(run_both_passes, KERNELS[name]))(operands, mask)
    promoted = [x.astype(jnp.float32) for x in operands]
    expected = jax.jit(functools.partial(run_both_passes, reference.attend))(promoted, mask)
    assert_close(actual, expected, 0.03 if is_16_bit else 2e-5)


@pytest.mark.skipif(not gpu.is_cudnn_supported(jnp.bfloat16), reason="requires JAX's CUDA plugin")
def test_cudnn_lowers_with_batch_axes_and_gradients_at_odd_length():
    kernel = functools.partial(api.attend, implementation=api.CUDNN)
    step = jax.jit(functools.partial(run_both_passes, kernel))
    traced = step.trace(*create_inputs(11, jnp.bfloat16))
    assert "fmhaScaleBiasSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "cudnn$" not in traced.lower(lowering_platforms=("cpu",)).as_text()
