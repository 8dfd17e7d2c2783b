"""Operators that create tensors from scalars."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from fnlib_torch.backend._specs import TensorSpec
from fnlib_torch.backend.lowerings._arithmetic import cast, is_float
from fnlib_torch.backend.lowerings._table import ANY, register_lowering


@register_lowering("full", is_free=True)
@register_lowering("full_like", ANY)
def lower_full(out: TensorSpec, _: Any, value: Any) -> Array:
    return jnp.broadcast_to(cast(value, out.dtype), out.shape)


@register_lowering("scalar_tensor", is_free=True)
def lower_scalar_tensor(out: TensorSpec, value: Any) -> Array:
    return cast(value, out.dtype)


@register_lowering("empty.memory_format empty_strided empty_permuted", is_free=True)
def lower_empty(out: TensorSpec, *_: Any) -> Array:
    return jnp.zeros(out.shape, out.dtype)


@register_lowering("arange.start_step", is_free=True)
def lower_arange(out: TensorSpec, start: Any, end: Any, step: Any) -> Array:
    # Torch computes in 64 bits. Float32 gives the same result for small integers.
    is_exact = all(float(n).is_integer() and abs(n) < 2**23 for n in (start, end, step))
    dtype = jnp.dtype(("float32" if is_exact else "float64") if is_float(out.dtype) else "int64")
    # In jaxlib 0.11, XLA:CPU's library reductions read wrong values from a floating-point iota.
    return cast(start, dtype) + cast(step, dtype) * jnp.arange(out.size).astype(dtype)


@register_lowering("prims::iota", is_free=True)
def lower_iota(out: TensorSpec, length: int, start: int, step: int, requires_grad: bool) -> Array:
    return start + step * jnp.arange(length, dtype=out.dtype)
