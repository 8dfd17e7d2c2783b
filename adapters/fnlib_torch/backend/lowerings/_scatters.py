"""Scatters. An out-of-range index raises torch's error."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings._arithmetic import (
    cast,
    check_same_dtype,
    divide_exactly,
    is_float,
    normalize_axes,
    upcast,
)
from fnlib_torch.backend.lowerings._gathers import check_bounds, to_subscript
from fnlib_torch.backend.lowerings._table import NUMBERS, register_lowering

_COMBINERS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}


def _scatter_values(x: Array, subscript: Any, values: Array, method: str = "set") -> Array:
    check_same_dtype(x, values)
    if method != "set":
        x, values = upcast(x), upcast(values)
    if x.dtype == bool:
        method = {"add": "max", "multiply": "min"}.get(method, method)
    return getattr(x.at[subscript], method)(values, mode="drop")


@register_lowering("index_put")
def lower_index_put(
    out: TensorSpec, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool
) -> Array:
    *leading, last = indices
    if last is not None and last.dtype == bool and all(index is None for index in leading):
        return _put_by_mask(x, len(leading), last, values, accumulate)
    return _scatter_values(x, to_subscript(x, indices), values, "add" if accumulate else "set")


def _put_by_mask(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    check_same_dtype(x, values)
    stop = axis + mask.ndim
    if mask.shape != x.shape[axis:stop] or values.ndim > x.ndim - stop:
        raise UnsupportedError("the number of updated elements depends on data")
    mask = jnp.expand_dims(mask, range(mask.ndim, x.ndim - axis))
    return jnp.where(mask, x + values if accumulate else values, x)


def _index_slices(x: Array, dim: int, index: Array, source: Array) -> tuple[Array, Any, Array]:
    x, index, source = jnp.atleast_1d(x, index, source)
    (axis,) = normalize_axes(x, dim)
    if source.shape != (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]):
        raise UnsupportedError("the shapes of its source and index do not match")
    return x, (*[slice(None)] * axis, check_bounds(index, x.shape[axis])), source


@register_lowering("index_add")
def lower_index_add(
    out: TensorSpec, x: Array, dim: int, index: Array, source: Array, alpha: Any
) -> Array:
    scaled = source * cast(alpha, source.dtype)
    return _scatter_values(*_index_slices(x, dim, index, scaled), "add").reshape(out.shape)


@register_lowering("index_copy")
def lower_index_copy(out: TensorSpec, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter_values(*_index_slices(x, dim, index, source)).reshape(out.shape)


@register_lowering("index_fill.int_Scalar index_fill.int_Tensor")
def lower_index_fill(out: TensorSpec, x: Array, dim: int, index: Array, value: Any) -> Array:
    x = jnp.atleast_1d(x)
    (axis,) = normalize_axes(x, dim)
    subscript = to_subscript(x, [*[None] * axis, index])
    return _scatter_values(x, subscript, cast(value, x.dtype)).reshape(out.shape)


def _index_elements(x: Array, dim: int, index: Array, source: Any) -> tuple[Array, Any, Array]:
    if isinstance(source, int | float | complex):
        source = jnp.broadcast_to(cast(source, x.dtype), index.shape)
    x, index, source = jnp.atleast_1d(x, index, source)
    (axis,) = normalize_axes(x, dim)
    subscript = list(jnp.indices(index.shape, index.dtype, sparse=True))
    subscript[axis] = check_bounds(index, x.shape[axis])
    return x, tuple(subscript), lax.slice(source, [0] * source.ndim, index.shape)


@register_lowering("scatter.src scatter.value")
def lower_scatter(out: TensorSpec, x: Array, dim: int, index: Array, source: Any) -> Array:
    return _scatter_values(*_index_elements(x, dim, index, source)).reshape(out.shape)


@register_lowering("scatter_add")
def lower_scatter_add(out: TensorSpec, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter_values(*_index_elements(x, dim, index, source), "add").reshape(out.shape)


@register_lowering("scatter_reduce.two", NUMBERS)
def lower_scatter_reduce(
    out: TensorSpec,
    x: Array,
    dim: int,
    index: Array,
    source: Array,
    reduce: str,
    include_self: bool,
) -> Array:
    x, subscript, source = _index_elements(x, dim, index, source)
    if not include_self:
        # For amax and amin, any one of the scattered values acts as the identity.
        identity = {"sum": 0, "mean": 0, "prod": 1}.get(reduce)
        x = _scatter_values(x, subscript, source if identity is None else cast(identity, x.dtype))
    result = _scatter_values(x, subscript, source, _COMBINERS[reduce])
    if reduce == "mean":
        ones = jnp.ones((), result.dtype)
        counts = _scatter_values(jnp.full_like(result, include_self), subscript, ones, "add").clip(
            min=1
        )
        result = (
            divide_exactly(result, counts, out.device) if is_float(x.dtype) else result // counts
        )
    return result.reshape(out.shape)
