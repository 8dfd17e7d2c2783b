"""Gathers. An out-of-range index raises torch's error."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings._arithmetic import check_same_dtype, normalize_axes
from fnlib_torch.backend.lowerings._table import ANY, assume_true, register_lowering


def check_bounds(
    index: Int[Array, "*shape"], length: int, allow_negative: bool = False
) -> Int[Array, "*shape"]:
    """Return `index`, assuming at run time that it is in range for an axis of `length`."""
    if index.dtype not in (jnp.int32, jnp.int64):
        raise UnsupportedError(f"its index has dtype {index.dtype}")
    assume_true((index >= (-length if allow_negative else 0)) & (index < length))
    return index


def to_subscript(x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    """Convert torch's list of optional index tensors to a NumPy subscript."""
    pairs = zip(indices, x.shape, strict=False)
    return tuple(
        slice(None) if i is None else check_bounds(i, n, allow_negative=True) for i, n in pairs
    )


@register_lowering("index.Tensor", ANY)
def lower_index(out: TensorSpec, x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[to_subscript(x, indices)].get(mode="clip")


@register_lowering("index_select", ANY)
def lower_index_select(out: TensorSpec, x: Array, dim: int, index: Array) -> Array:
    x = jnp.atleast_1d(x)
    (axis,) = normalize_axes(x, dim)
    return jnp.take(x, check_bounds(index, x.shape[axis]), axis, mode="clip").reshape(out.shape)


@register_lowering("embedding", ANY)
def lower_embedding(out: TensorSpec, table: Array, index: Array, *_: Any) -> Array:
    return lower_index_select(out, table, 0, index)


@register_lowering("gather", ANY)
def lower_gather(out: TensorSpec, x: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    x, index = jnp.atleast_1d(x, index)
    (axis,) = normalize_axes(x, dim)
    limits = [*index.shape[:axis], x.shape[axis], *index.shape[axis + 1 :]]
    x = lax.slice(x, [0] * x.ndim, limits)
    gathered = jnp.take_along_axis(x, check_bounds(index, x.shape[axis]), axis, mode="clip")
    return gathered.reshape(out.shape)


@register_lowering("masked_scatter", ANY)
def lower_masked_scatter(out: TensorSpec, x: Array, mask: Array, source: Array) -> Array:
    check_same_dtype(x, source)
    if mask.dtype != bool:
        raise UnsupportedError("its mask is not boolean")
    mask = jnp.broadcast_to(mask, out.shape)
    counts = jnp.cumsum(mask.ravel(), dtype=jnp.int64)
    assume_true(counts[-1] <= source.size)
    return jnp.where(mask, jnp.take(source, counts - 1, mode="clip").reshape(out.shape), x)
