"""Parse and validate `in_axes` and `out_axes`."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from fnlib._common import is_array, is_integer
from fnlib.chunking._loop.blocks import Block
from fnlib.chunking._loop.job import GridAxes


class Reduction(enum.Enum):
    """Mark a result in `out_axes` that is summed over the chunks."""

    Sum = "Sum"

    def __repr__(self) -> str:
        return self.value


Sum = Reduction.Sum


class OutputSpec(NamedTuple):
    """A result's name for error messages, and its row axis, `Sum` or None."""

    name: str
    axis: Any


class RowSignature(NamedTuple):
    """The row axis of each input, the results, and the total number of rows of a call."""

    input_axes: Sequence[int | None]
    outputs: Sequence[OutputSpec]
    row_count: int


def broadcast_axes(name: str, prefix: PyTree, tree: PyTree) -> list[tuple[str, Any, Any]]:
    """Return the path, value and axis of each leaf of `tree`, given axes for a prefix of it."""
    axes, treedef = jax.tree.flatten(prefix, is_leaf=lambda axis: axis is None)
    allows_sum = name == "out_axes"
    for axis in axes:
        if not (axis is None or is_integer(axis) or (axis is Sum and allows_sum)):
            expected = "integers, None or Sum" if allows_sum else "integers or None"
            raise TypeError(f"{name} must contain {expected}, got {axis!r}.")
    try:
        subtrees = treedef.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(
            f"{name} must be one axis or a prefix of {jax.tree.structure(tree)}, got {prefix!r}."
        ) from error
    pairs = zip(axes, subtrees, strict=True)
    leaf_axes = [axis for axis, subtree in pairs for _ in jax.tree.leaves(subtree)]
    leaves = zip(jax.tree.leaves_with_path(tree), leaf_axes, strict=True)
    return [(jax.tree_util.keystr(path), leaf, axis) for (path, leaf), axis in leaves]


def parse_in_axes(
    args: tuple[Any, ...], in_axes: PyTree, batch_axes: int
) -> tuple[Block, list[int | None], list[GridAxes]]:
    """Return the grid of the arrays in `args`, and each one's first batch axis and grid axes."""
    leaves = broadcast_axes("in_axes", tuple(in_axes) if type(in_axes) is list else in_axes, args)
    arrays = [(f"args{path}", leaf.shape, axis) for path, leaf, axis in leaves if is_array(leaf)]
    row_axes = [
        None if axis is None else _normalize_axis("in_axes", name, axis, len(shape), batch_axes)
        for name, shape, axis in arrays
    ]
    batch_shapes = {
        name: shape[axis : axis + batch_axes]
        for (name, shape, _), axis in zip(arrays, row_axes, strict=True)
        if axis is not None
    }
    if not batch_shapes:
        raise ValueError(
            f"in_axes must name an axis of at least one positional array, got {in_axes!r}."
        )
    try:
        grid = jnp.broadcast_shapes(*batch_shapes.values())
    except ValueError:
        lengths = (f"{name} has {' x '.join(map(str, n))}" for name, n in batch_shapes.items())
        raise ValueError(
            f"The axes in in_axes must have equal lengths or length 1, but {', '.join(lengths)}. "
            "Use None in in_axes for an input that all chunks share."
        ) from None
    grid_axes = [
        tuple(
            None if axis is None or shape[axis + dim] != length else axis + dim
            for dim, length in enumerate(grid)
        )
        for (_, shape, _), axis in zip(arrays, row_axes, strict=True)
    ]
    return grid, row_axes, grid_axes


def parse_output(
    name: str, leaf: Any, axis: Any, row_count: int, batch_axes: int
) -> tuple[OutputSpec, jax.ShapeDtypeStruct]:
    """Validate a result for a chunk of `row_count` rows. Also return its type without the rows."""
    shape = leaf.shape
    if axis is Sum and not jnp.issubdtype(leaf.dtype, jnp.number):
        raise TypeError(f"out_axes is Sum for {name}, which must be numeric, got {leaf.dtype}.")
    if axis is not None and axis is not Sum:
        hint = "If it is a sum over the rows, use out_axes=Sum."
        if not shape:
            raise ValueError(f"out_axes is {axis} for {name}, which is a scalar. {hint}")
        axis = _normalize_axis("out_axes", name, axis, len(shape) + batch_axes - 1, batch_axes)
        if shape[axis] != row_count:
            raise ValueError(
                f"out_axes is {axis} for {name}, so that axis must have length {row_count} for a "
                f"chunk of {row_count} rows, got shape {shape}. {hint}"
            )
        shape = shape[:axis] + shape[axis + 1 :]
    return OutputSpec(name, axis), jax.ShapeDtypeStruct(shape, leaf.dtype)


def _normalize_axis(parameter: str, name: str, axis: int, rank: int, batch_axes: int) -> int:
    normalized = axis + rank if axis < 0 else axis
    if not 0 <= normalized <= rank - batch_axes:
        suffix = "" if batch_axes == 1 else f" with batch_axes={batch_axes}"
        raise ValueError(f"{name} has rank {rank}, so {parameter}={axis}{suffix} is out of range.")
    return int(normalized)
