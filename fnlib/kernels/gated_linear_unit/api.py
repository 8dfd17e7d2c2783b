"""Select and run an implementation of the SwiGLU unit."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, DTypeLike, Float

from fnlib.kernels.gated_linear_unit import gpu, reference
from fnlib.kernels.selection import (
    XLA,
    call_on_platform,
    get_accelerator,
    is_installed,
    select_kernel,
)

# The kernel processes rows in blocks of this size. Padding makes every row count equally valid.
_ROW_ALIGNMENT = 128
_PROBE_ROWS = 2**14


def select_implementation(
    weight_shape: tuple[int, ...], dtype: DTypeLike, precision: lax.PrecisionLike
) -> str:
    """Return the fastest implementation for weights of shape `(output, input)`."""
    if get_accelerator() is None or dtype == jnp.float64 or not is_installed("tokamax"):
        return XLA
    kernels = {
        name: functools.partial(apply_swiglu, precision=precision, implementation=name)
        for name in (XLA, "tokamax")
    }
    weight = jax.ShapeDtypeStruct(weight_shape, dtype)
    args = jax.ShapeDtypeStruct((_PROBE_ROWS, weight_shape[1]), dtype), weight, weight
    return select_kernel(("swiglu", str(precision)), kernels, reference.apply_swiglu, args)


def apply_swiglu(
    x: Float[Array, "row input"],
    gate_weight: Float[Array, "output input"],
    value_weight: Float[Array, "output input"],
    precision: lax.PrecisionLike = None,
    implementation: str = XLA,
) -> Float[Array, "row output"]:
    """Compute `silu(x @ gate_weight.T) * (x @ value_weight.T)` with `implementation`."""
    xla_kernel = functools.partial(reference.apply_swiglu, precision=precision)
    if implementation == XLA or x.size == 0:
        return xla_kernel(x, gate_weight, value_weight)

    def library_kernel(x: Array, *weights: Array) -> Array:
        padded = jnp.pad(x, [(0, -len(x) % _ROW_ALIGNMENT), (0, 0)])
        return gpu.apply_swiglu_tokamax(padded, *weights, precision=precision)[: len(x)]

    platform = get_accelerator() or "cuda"
    return call_on_platform(platform, library_kernel, xla_kernel, x, gate_weight, value_weight)
