"""Torch's dtype rules, and the arithmetic in which XLA's defaults differ from torch's."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jaxtyping import Array

from fnlib_torch._bridge.tensors import to_jax_dtype, to_torch_dtype
from fnlib_torch.backend._specs import UnsupportedError


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def get_compute_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which torch computes a result of `dtype`."""
    return np.dtype("float32") if is_float(dtype) and dtype.itemsize < 4 else dtype


def upcast(x: Array) -> Array:
    """Convert 16-bit floats to float32."""
    return x.astype(get_compute_dtype(x.dtype))


def cast(x: Any, dtype: np.dtype) -> Array:
    """Convert an array or a Python number to `dtype` by torch's rules."""
    if not isinstance(x, jax.Array):
        _check_range(x, dtype)
        return jnp.asarray(x, dtype)
    if is_float(x.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:
        x = x.astype(jnp.int64)  # Torch wraps around, whereas XLA saturates.
    return x.astype(dtype)


def _check_range(number: Any, dtype: np.dtype) -> None:
    """Leave an overflowing scalar to torch, which wraps, promotes or rejects it by operator."""
    if dtype.kind in "iu":
        is_in_range = jnp.iinfo(dtype).min <= number <= jnp.iinfo(dtype).max
    else:
        is_in_range = not (is_float(dtype) and float(jnp.finfo(dtype).max) < abs(number) < math.inf)
    if not is_in_range:
        raise UnsupportedError(f"the scalar {number} overflows {dtype}")


def promote_operands(dtype: np.dtype, *operands: Any) -> list[Array]:
    """Convert operands for arithmetic with a result of `dtype`. Scalars keep at least 32 bits."""
    compute_dtype = get_compute_dtype(dtype)
    return [cast(cast(x, dtype) if np.ndim(x) else x, compute_dtype) for x in operands]


def get_common_dtype(x: Any, y: Any) -> np.dtype:
    """Return the dtype in which torch compares two arrays or numbers."""

    def to_meta_tensor(value: Any) -> Any:
        if not isinstance(value, jax.Array):
            return value
        return torch.empty((1,) * value.ndim, dtype=to_torch_dtype(value.dtype), device="meta")

    return to_jax_dtype(torch.result_type(to_meta_tensor(x), to_meta_tensor(y)))


def check_same_dtype(*arrays: Array | None) -> None:
    """Leave mixed dtypes to torch, for operators that do not promote."""
    if len({x.dtype for x in arrays if x is not None}) > 1:
        raise UnsupportedError("its operands have different dtypes")


def divide_exactly(x: Array, y: Array, device: torch.device) -> Array:
    """Return the correctly rounded quotient, which `floor` and casts to integers rely on."""
    if device.type == "cuda" and x.dtype == jnp.float32:
        # XLA:GPU divides float32 with `div.full`, which is off by up to 2 ulp. A float64 quotient
        # rounds to the right float32. The exact scaling stops LLVM from narrowing the division.
        numerator, denominator = (operand.astype(jnp.float64) * 2.0**64 for operand in (x, y))
        return (numerator / denominator).astype(jnp.float32)
    if np.size(y) < np.size(x) or not y.ndim:
        # XLA multiplies by the reciprocal of a broadcast divisor. The select hides the broadcast.
        y = jnp.where(jnp.isnan(x), x, y)
    return x / y


def compute_sqrt(x: Array, device: torch.device) -> Array:
    """Return the correctly rounded square root. XLA:GPU uses `sqrt.approx` for float32."""
    if device.type == "cuda" and x.dtype == jnp.float32:
        return lax.sqrt(x.astype(jnp.float64)).astype(jnp.float32)
    return lax.sqrt(x)


def compute_exp(x: Array, device: torch.device) -> Array:
    """Return `exp(x)`, including the subnormal results that XLA:CPU's `exp` replaces with zero."""
    if device.type != "cpu":
        return lax.exp(x)
    is_subnormal = x < math.log(jnp.finfo(x.dtype).tiny) + 1
    result = lax.exp(jnp.where(is_subnormal, x + 40, x))
    return result * jnp.where(is_subnormal, x.dtype.type(math.exp(-40)), 1)


def compute_maximum(x: Array, y: Array) -> Array:
    """Return the elementwise maximum. XLA:CPU's drops NaNs when fused into a library reduction."""
    return jnp.where(x < y, y, jnp.where(jnp.isnan(y), y, x))


def compute_minimum(x: Array, y: Array) -> Array:
    return jnp.where(x > y, y, jnp.where(jnp.isnan(y), y, x))


def reduce_extremum(x: Array, axes: Sequence[int], is_max: bool) -> Array:
    """Return the maximum or minimum with `keepdims`. It is NaN if any element is."""
    extremum = (jnp.max if is_max else jnp.min)(x, tuple(axes), keepdims=True)
    if not is_float(x.dtype):
        return extremum
    # The library that XLA:CPU calls for large reductions ignores NaNs.
    return jnp.where(jnp.isnan(x).any(tuple(axes), keepdims=True), np.nan, extremum)


def reduce_sum(x: Array, axes: Sequence[int]) -> Array:
    """Return the sum with `keepdims`, in the dtype of `x`."""
    return x.sum(tuple(axes), x.dtype, keepdims=True)


def reduce_mean(x: Array, axes: Sequence[int], device: torch.device) -> Array:
    """Return the mean with `keepdims`."""
    count = jnp.asarray(math.prod(x.shape[axis] for axis in axes), x.dtype)
    return divide_exactly(reduce_sum(x, axes), count, device)


def normalize_axes(x: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """Convert torch's `dim` to sorted axes. No `dim` means all axes; a scalar accepts 0 and -1."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    rank = max(x.ndim, 1)
    if not all(-rank <= dim < rank for dim in dims) or len({d % rank for d in dims}) < len(dims):
        raise UnsupportedError(f"dim={dims} is invalid for an input of rank {x.ndim}")
    return tuple(sorted(dim % rank for dim in dims)) if x.ndim else ()


def repeat_per_axis(value: int | Sequence[int], axis_count: int) -> tuple[int, ...]:
    """Expand a kernel size, stride or padding, of which one value may apply to all axes."""
    values = (value,) if isinstance(value, int) else tuple(value)
    if len(values) not in (1, axis_count):
        raise UnsupportedError(f"{values} must have 1 or {axis_count} entries")
    return values * (axis_count // len(values))


def get_tf32_settings() -> tuple[bool, bool]:
    """Return whether torch currently allows TF32 in matrix products, and in convolutions."""
    backends: Any = torch.backends
    products, convolutions = backends.cuda.matmul, backends.cudnn.conv
    return products.fp32_precision == "tf32", convolutions.fp32_precision == "tf32"


def get_precision(device: torch.device, is_convolution: bool = False) -> lax.Precision:
    allows_tf32 = device.type == "cuda" and get_tf32_settings()[is_convolution]
    return lax.Precision.HIGH if allows_tf32 else lax.Precision.HIGHEST
