"""Fourier transforms."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from fnlib_torch.backend._specs import TensorSpec
from fnlib_torch.backend.lowerings._table import assume_true, register_lowering

_COMPLEX = (jnp.complexfloating,)
# Torch's normalization 0, 1 or 2 divides the result by 1, sqrt(length) or length.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


@register_lowering("_fft_r2c", (jnp.float32, jnp.float64))
def lower_real_to_complex(
    out: TensorSpec, x: Array, dims: Sequence[int], norm: int, onesided: bool
) -> Array:
    return (jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, None, dims, _FORWARD_NORMS[norm])


@register_lowering("_fft_c2r", _COMPLEX)
def lower_complex_to_real(
    out: TensorSpec, x: Array, dims: Sequence[int], norm: int, length: int
) -> Array:
    assume_true(jnp.isfinite(x))  # Torch ignores the imaginary parts of the real coefficients.
    return jnp.fft.irfftn(x, [out.shape[dim] for dim in dims], dims, _INVERSE_NORMS[norm])


@register_lowering("_fft_c2c", _COMPLEX)
def lower_complex_to_complex(
    out: TensorSpec, x: Array, dims: Sequence[int], norm: int, forward: bool
) -> Array:
    if forward:
        return jnp.fft.fftn(x, None, dims, _FORWARD_NORMS[norm])
    return jnp.fft.ifftn(x, None, dims, _INVERSE_NORMS[norm])
