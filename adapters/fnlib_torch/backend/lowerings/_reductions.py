"""Reductions and cumulative operations."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings._arithmetic import (
    cast,
    compute_sqrt,
    normalize_axes,
    reduce_extremum,
    reduce_mean,
    reduce_sum,
    upcast,
)
from fnlib_torch.backend.lowerings._table import FLOATS, NUMBERS, assume_true, register_lowering

type Dims = int | Sequence[int] | None


@register_lowering("sum sum.dim_IntList")
def lower_sum(out: TensorSpec, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return reduce_sum(upcast(cast(x, out.dtype)), normalize_axes(x, dim)).reshape(out.shape)


@register_lowering("mean mean.dim", FLOATS)
def lower_mean(out: TensorSpec, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return reduce_mean(upcast(cast(x, out.dtype)), normalize_axes(x, dim), out.device).reshape(
        out.shape
    )


@register_lowering("prod prod.dim_int")
def lower_prod(out: TensorSpec, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return upcast(cast(x, out.dtype)).prod(normalize_axes(x, dim)).reshape(out.shape)


@register_lowering("any any.dim any.dims")
def lower_any(out: TensorSpec, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    # Unlike in other reductions, an empty `dim` means no axes.
    return jnp.any(x, () if dim == () else normalize_axes(x, dim)).reshape(out.shape)


@register_lowering("var_mean.correction", FLOATS)
def lower_var_mean(
    out: Sequence[TensorSpec], x: Array, dim: Dims, correction: float | None, keepdim: bool
) -> list[Array]:
    axes, x = normalize_axes(x, dim), upcast(x)
    degrees_of_freedom = math.prod(x.shape[axis] for axis in axes) - (
        1 if correction is None else correction
    )
    if degrees_of_freedom <= 0:
        raise UnsupportedError("its correction leaves no degrees of freedom")
    mean = reduce_mean(x, axes, out[0].device)
    variance = reduce_sum(jnp.square(x - mean), axes) / degrees_of_freedom
    # Eager torch accumulates in float64, where squares of float32 neither overflow nor underflow.
    first = x[tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))]
    magnitude, tiny = jnp.maximum(abs(mean), abs(first)), jnp.finfo(x.dtype).tiny
    may_underflow = (magnitude > 0) & (magnitude < tiny**0.25) & (variance < tiny**0.75)
    assume_true(jnp.isfinite(variance) & ~may_underflow)
    return [variance.reshape(out[0].shape), mean.reshape(out[0].shape)]


@register_lowering("var.correction", FLOATS)
def lower_var(
    out: TensorSpec, x: Array, dim: Dims, correction: float | None, keepdim: bool
) -> Array:
    return lower_var_mean([out], x, dim, correction, keepdim)[0]


@register_lowering("std_mean.correction", FLOATS)
def lower_std_mean(
    out: Sequence[TensorSpec], x: Array, dim: Dims, correction: float | None, keepdim: bool
) -> list[Array]:
    variance, mean = lower_var_mean(out, x, dim, correction, keepdim)
    return [compute_sqrt(variance, out[0].device), mean]


@register_lowering("std.correction", FLOATS)
def lower_std(
    out: TensorSpec, x: Array, dim: Dims, correction: float | None, keepdim: bool
) -> Array:
    return lower_std_mean([out], x, dim, correction, keepdim)[0]


@register_lowering("linalg_vector_norm", FLOATS)
def lower_vector_norm(out: TensorSpec, x: Array, order: float, dim: Dims, keepdim: bool) -> Array:
    return compute_norm(upcast(cast(x, out.dtype)), order, normalize_axes(x, dim)).reshape(
        out.shape
    )


def compute_norm(x: Array, order: float, axes: Sequence[int]) -> Array:
    if math.isinf(order):
        return reduce_extremum(jnp.abs(x), axes, is_max=order > 0)
    if order == 0:
        return reduce_sum((x != 0).astype(x.dtype), axes)
    if order == 2:
        return jnp.sqrt(reduce_sum(x * x, axes))
    return reduce_sum(jnp.abs(x) ** order, axes) ** (1 / order)


def _lower_extremum(
    is_max: bool, out: TensorSpec, x: Array, dim: Dims = None, keepdim: bool = False
) -> Array:
    return reduce_extremum(x, normalize_axes(x, dim), is_max).reshape(out.shape)


def _lower_argmax(is_max: bool, out: TensorSpec, x: Array, dim: int | None, keepdim: bool) -> Array:
    """Use two reductions, which XLA runs several times faster than one variadic reduction."""
    x = x.ravel() if dim is None else jnp.atleast_1d(x)
    (axis,) = normalize_axes(x, dim)
    extremum = (jnp.max if is_max else jnp.min)(x, axis, keepdims=True)
    length = x.shape[axis]
    index = lax.broadcasted_iota(jnp.int32 if length < 2**30 else jnp.int64, x.shape, axis)
    # The first NaN takes precedence over the first extremum.
    sort_key = jnp.where(jnp.isnan(x), index - length, jnp.where(x == extremum, index, length)).min(
        axis
    )
    return jnp.where(sort_key < 0, sort_key + length, sort_key).reshape(out.shape)


def _lower_extremum_with_index(
    is_max: bool, out: Sequence[TensorSpec], x: Array, dim: int, keepdim: bool
) -> Any:
    return _lower_extremum(is_max, out[0], x, dim), _lower_argmax(is_max, out[1], x, dim, keepdim)


for _name, _is_max in (("max", True), ("min", False)):
    register_lowering(f"{_name} a{_name}")(functools.partial(_lower_extremum, _is_max))
    register_lowering(f"arg{_name}", NUMBERS)(functools.partial(_lower_argmax, _is_max))
    register_lowering(f"{_name}.dim")(functools.partial(_lower_extremum_with_index, _is_max))


def _lower_cumulative(fn: Any, out: TensorSpec, x: Array, dim: int) -> Array:
    x = jnp.atleast_1d(upcast(cast(x, out.dtype)))
    return fn(x, *normalize_axes(x, dim)).reshape(out.shape)


register_lowering("cumsum")(functools.partial(_lower_cumulative, lax.cumsum))
register_lowering("cumprod")(functools.partial(_lower_cumulative, lax.cumprod))
