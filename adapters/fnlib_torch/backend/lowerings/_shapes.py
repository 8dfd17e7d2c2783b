"""Views, copies, concatenation and padding."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings._arithmetic import cast, normalize_axes
from fnlib_torch.backend.lowerings._table import ANY, NUMBERS, register_lowering


@register_lowering("alias view _unsafe_view squeeze.dim squeeze.dims unsqueeze", ANY, is_free=True)
def lower_reshape(out: TensorSpec, x: Array, *_: Any) -> Array:
    return x.reshape(out.shape)


@register_lowering("expand", ANY, is_free=True)
def lower_expand(out: TensorSpec, x: Array, size: Sequence[int], implicit: bool) -> Array:
    return jnp.broadcast_to(x, out.shape)


@register_lowering("permute", ANY, is_free=True)
def lower_permute(out: TensorSpec, x: Array, dims: Sequence[int]) -> Array:
    return x.transpose(dims)


@register_lowering("select.int", ANY, is_free=True)
def lower_select(out: TensorSpec, x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@register_lowering("slice.Tensor", ANY, is_free=True)
def lower_slice(
    out: TensorSpec, x: Array, dim: int, start: int | None, end: int | None, step: int
) -> Array:
    return lax.slice_in_dim(x, *slice(start, end, step).indices(x.shape[dim]), dim % x.ndim)


@register_lowering("split_with_sizes", ANY, is_free=True)
def lower_split(out: Sequence[TensorSpec], x: Array, sizes: Sequence[int], dim: int) -> list[Array]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [lax.slice_in_dim(x, start, stop, axis=dim % x.ndim) for start, stop in bounds]


@register_lowering("diagonal", ANY, is_free=True)
def lower_diagonal(out: TensorSpec, x: Array, offset: int, first: int, second: int) -> Array:
    index = jnp.arange(out.shape[-1])
    square = jnp.moveaxis(x, (first, second), (-2, -1))
    return square[..., index + max(-offset, 0), index + max(offset, 0)]


@register_lowering("clone lift_fresh_copy _to_copy prims::convert_element_type", ANY)
def lower_convert(out: TensorSpec, x: Array, *_: Any) -> Array:
    if jnp.iscomplexobj(x) and out.dtype.kind != "c":
        raise UnsupportedError("it discards imaginary parts")
    return cast(x, out.dtype)


@register_lowering("copy", ANY)
def lower_copy(out: TensorSpec, x: Array, source: Array, non_blocking: bool) -> Array:
    return jnp.broadcast_to(lower_convert(out, source), out.shape)


@register_lowering("cat", ANY)
def lower_concatenate(out: TensorSpec, tensors: Sequence[Array], dim: int) -> Array:
    return jnp.concatenate([cast(x, out.dtype) for x in tensors if x.size], dim)


@register_lowering("flip", ANY)
def lower_flip(out: TensorSpec, x: Array, dims: Sequence[int]) -> Array:
    return lax.rev(x, normalize_axes(x, dims)) if dims else x


@register_lowering("repeat", ANY)
def lower_repeat(out: TensorSpec, x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(x, repeats)


@register_lowering("constant_pad_nd", ANY)
def lower_pad(out: TensorSpec, x: Array, widths: Sequence[int], value: Any) -> Array:
    pairs = [(low, high, 0) for low, high in zip(widths[::2], widths[1::2], strict=True)]
    return lax.pad(x, cast(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs[::-1])


def _lower_edge_padding(mode: str, out: TensorSpec, x: Array, widths: Sequence[int]) -> Array:
    if min(widths) < 0:
        raise UnsupportedError("its padding is negative")
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1], mode)


for _name, _mode in ("reflection", "reflect"), ("replication", "edge"):
    _overloads = " ".join(f"{_name}_pad{rank}d" for rank in (1, 2, 3))
    register_lowering(_overloads, NUMBERS)(functools.partial(_lower_edge_padding, _mode))


@register_lowering("slice_scatter", ANY)
def lower_slice_scatter(
    out: TensorSpec,
    x: Array,
    update: Array,
    dim: int,
    start: int | None,
    end: int | None,
    step: int,
) -> Array:
    """Pad and select, which XLA fuses with neighboring operations, unlike an in-place update."""
    indices = range(x.shape[dim])[start:end:step]
    if update.shape != lower_slice(out, x, dim, start, end, step).shape or not indices:
        raise UnsupportedError("the shapes of its source and slice do not match")
    widths = [(0, 0, 0)] * x.ndim
    widths[dim] = indices[0], x.shape[dim] - 1 - indices[-1], step - 1
    index = lax.broadcasted_iota(jnp.int32, x.shape, dim % x.ndim)
    is_updated = (
        (indices[0] <= index) & (index <= indices[-1]) & (index % step == indices[0] % step)
    )
    return jnp.where(is_updated, lax.pad(cast(update, x.dtype), cast(0, x.dtype), widths), x)
