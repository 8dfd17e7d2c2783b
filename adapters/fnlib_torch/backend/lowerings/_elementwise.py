"""Elementwise arithmetic, comparisons and logic."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings._arithmetic import (
    cast,
    compute_exp,
    compute_maximum,
    compute_minimum,
    compute_sqrt,
    divide_exactly,
    get_common_dtype,
    get_compute_dtype,
    is_float,
    promote_operands,
)
from fnlib_torch.backend.lowerings._table import (
    ANY,
    FLOATS,
    NUMBERS,
    REALS,
    DTypes,
    assume_true,
    register_lowering,
)


def _apply_promoted(fn: Callable[..., Array], out: TensorSpec, *operands: Any) -> Array:
    return fn(*promote_operands(out.dtype, *operands))


def _apply_on_device(fn: Callable[..., Array], out: TensorSpec, x: Array) -> Array:
    return fn(*promote_operands(out.dtype, x), out.device)


def _apply_comparison(fn: Callable[..., Array], out: TensorSpec, x: Any, y: Any) -> Array:
    dtype = get_common_dtype(x, y)
    return fn(cast(x, dtype), cast(y, dtype))


def _apply_unconverted(fn: Callable[..., Array], out: TensorSpec, *operands: Any) -> Array:
    return fn(*operands)


def _register_functions(apply: Any, functions: dict[str, Any], dtypes: DTypes = REALS) -> None:
    for names, fn in functions.items():
        register_lowering(names, dtypes)(functools.partial(apply, fn))


def _compute_log2(x: Array) -> Array:
    # `log(x) / log(2)` is not exactly an integer at powers of two.
    estimate = jnp.log(x) / math.log(2)
    exponent = jnp.round(estimate)
    return jnp.where(jnp.power(2, exponent) == x, exponent, estimate)


def _has_exact_reciprocal(number: float) -> bool:
    """Return whether `number` is a power of two, well within the range of float32."""
    mantissa, exponent = math.frexp(number)
    return abs(mantissa) == 0.5 and abs(exponent) < 64


def _assume_nonzero(divisor: Array) -> Array:
    if not is_float(divisor.dtype):
        assume_true(divisor != 0)
    return divisor


_LAX_NAMES = "acos acosh asin asinh atan atanh cos cosh erf erfc expm1 log log1p rsqrt sin sinh"
_register_functions(_apply_promoted, {name: getattr(lax, name) for name in _LAX_NAMES.split()})
_register_functions(
    _apply_promoted,
    {
        "atan2": jnp.arctan2,
        "bitwise_and.Tensor bitwise_and.Scalar": jnp.bitwise_and,
        "bitwise_not": jnp.bitwise_not,
        "bitwise_or.Tensor bitwise_or.Scalar": jnp.bitwise_or,
        "bitwise_xor.Tensor bitwise_xor.Scalar": jnp.bitwise_xor,
        "copysign.Tensor copysign.Scalar": jnp.copysign,
        "erfinv": lax.erf_inv,
        "exp2": lambda x: jnp.power(2, x),
        "fmax": jnp.fmax,
        "fmin": jnp.fmin,
        "hypot": jnp.hypot,
        "log10": jnp.log10,
        "log2": _compute_log2,
        "maximum": compute_maximum,
        "minimum": compute_minimum,
        "sigmoid": lax.logistic,
        "tan": lax.tan,
        "tanh": lax.tanh,
    },
)
_register_functions(
    _apply_promoted,
    {
        "abs": jnp.abs,
        "ceil": jnp.ceil,
        "floor": jnp.floor,
        "fmod.Tensor fmod.Scalar": lambda x, y: jnp.fmod(x, _assume_nonzero(y)),
        "neg": jnp.negative,
        "remainder.Tensor remainder.Scalar": lambda x, y: jnp.remainder(x, _assume_nonzero(y)),
        "round": jnp.round,
        "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
        "trunc": jnp.trunc,
    },
    NUMBERS,
)
_register_functions(_apply_promoted, {"mul.Tensor mul.Scalar": jnp.multiply}, ANY)
_register_functions(
    _apply_on_device,
    {
        "exp": compute_exp,
        "reciprocal": lambda x, device: divide_exactly(jnp.ones_like(x), x, device),
        "sqrt": compute_sqrt,
    },
)
_register_functions(
    _apply_comparison,
    {
        "eq.Tensor eq.Scalar": jnp.equal,
        "ge.Tensor ge.Scalar": jnp.greater_equal,
        "gt.Tensor gt.Scalar": jnp.greater,
        "le.Tensor le.Scalar": jnp.less_equal,
        "lt.Tensor lt.Scalar": jnp.less,
        "ne.Tensor ne.Scalar": jnp.not_equal,
    },
)
_PREDICATES = "isinf isnan logical_and logical_not logical_or logical_xor signbit"
_register_functions(_apply_unconverted, {name: getattr(jnp, name) for name in _PREDICATES.split()})


@register_lowering("add.Tensor add.Scalar", ANY)
def lower_add(out: TensorSpec, x: Any, y: Any, alpha: Any) -> Array:
    x, y, factor = promote_operands(out.dtype, x, y, alpha)
    return x + (y if alpha == 1 else y * factor)


@register_lowering("sub.Tensor sub.Scalar", (*NUMBERS, jnp.complexfloating))
def lower_subtract(out: TensorSpec, x: Any, y: Any, alpha: Any) -> Array:
    x, y, factor = promote_operands(out.dtype, x, y, alpha)
    return x - (y if alpha == 1 else y * factor)


@register_lowering("addcmul", FLOATS)
def lower_addcmul(out: TensorSpec, x: Array, y: Array, z: Array, value: Any) -> Array:
    x, y, z, factor = promote_operands(out.dtype, x, y, z, value)
    return x + (y if value == 1 else factor * y) * z


@register_lowering("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor")
def lower_divide(out: TensorSpec, x: Any, divisor: Any, rounding_mode: str | None = None) -> Array:
    x, y = promote_operands(out.dtype, x, divisor)
    if not is_float(out.dtype) and rounding_mode is not None:
        x, y = jnp.broadcast_arrays(x, _assume_nonzero(y))
        return x // y if rounding_mode == "floor" else lax.div(x, y)
    if out.dtype.itemsize < 4 and rounding_mode is not None:
        raise UnsupportedError("torch rounds the intermediate results of a 16-bit quotient")
    if rounding_mode == "floor":
        return jnp.where(y == 0, x / y, x // y)
    is_scalar = isinstance(divisor, int | float) and divisor != 0
    if is_scalar and (out.device.type == "cuda" or _has_exact_reciprocal(divisor)):
        # Torch's CUDA kernel multiplies by the reciprocal of any scalar, and `floor` shows that.
        quotient = x * cast(1 / divisor, get_compute_dtype(out.dtype))
    else:
        quotient = divide_exactly(x, y, out.device)
    return quotient if rounding_mode is None else jnp.trunc(quotient)


@register_lowering("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def lower_power(out: TensorSpec, base: Any, exponent: Any) -> Array:
    x, y = promote_operands(out.dtype, base, exponent)
    if not is_float(x.dtype):
        assume_true((y >= 0) & (y < 64))  # JAX reads only six bits of an integer exponent.
    elif isinstance(exponent, int | float):
        if exponent in (-2, -1, 0, 1, 2, 3, 4):
            return lax.integer_pow(x, int(exponent))
        if abs(exponent) == 0.5:
            return compute_sqrt(x, out.device) if exponent > 0 else lax.rsqrt(x)
    return jnp.power(x, y)


@register_lowering("clamp clamp.Tensor", NUMBERS)
def lower_clamp(out: TensorSpec, x: Array, low: Any, high: Any) -> Array:
    x = cast(x, out.dtype)
    x = x if low is None else compute_maximum(x, cast(low, out.dtype))
    return x if high is None else compute_minimum(x, cast(high, out.dtype))


@register_lowering("where.self")
def lower_where(out: TensorSpec, condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, cast(x, out.dtype), cast(y, out.dtype))
