"""Sorting. It is stable, and NaN is the largest value."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fnlib_torch.backend._specs import TensorSpec
from fnlib_torch.backend.lowerings._arithmetic import normalize_axes
from fnlib_torch.backend.lowerings._table import NUMBERS, register_lowering


@register_lowering("sort sort.stable")
def lower_sort(
    out: Sequence[TensorSpec], x: Array, dim: int, descending: bool, stable: bool | None = None
) -> list[Array]:
    """Return the sorted values and their indices, truncated to the shape of `out`."""
    x = jnp.atleast_1d(x)
    (axis,) = normalize_axes(x, dim)
    reversed_axes = (axis,) if descending else ()
    pair = [
        lax.rev(array, reversed_axes)
        for array in (x, lax.broadcasted_iota(jnp.int64, x.shape, axis))
    ]
    pair = [lax.rev(array, reversed_axes) for array in lax.sort(pair, axis, is_stable=True)]
    count = (out[0].shape or (1,))[axis]
    return [lax.slice_in_dim(array, 0, count, axis=axis).reshape(out[0].shape) for array in pair]


@register_lowering("topk", NUMBERS)
def lower_topk(
    out: Sequence[TensorSpec], x: Array, k: int, dim: int, largest: bool, _: bool
) -> list[Array]:
    return lower_sort(out, x, dim, descending=largest)
