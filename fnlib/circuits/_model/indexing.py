"""Gathers with constant indices, whose transposes are gathers too.

The default transpose is a scatter-add, which XLA:GPU runs with atomics in a varying order.
"""

import dataclasses
import functools
import hashlib
import operator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from fnlib.jaxprs.axis_rules import map_other_axes
from fnlib.jaxprs.linear import create_linear_primitive
from fnlib.jaxprs.primitives import Category, register_primitives

PADDING = -1
"""An index that selects no element."""


def take(array: Array, indices: Int[np.ndarray, "..."], fill_value: float = 0) -> Array:
    """Return `array[indices]`, with `fill_value` where an index is `PADDING`."""
    flat_indices, shape = indices.ravel(), (*indices.shape, *array.shape[1:])
    start = flat_indices[0]
    if start != PADDING and np.array_equal(flat_indices, start + np.arange(indices.size)):
        return array[start : start + indices.size].reshape(shape)
    table = _IndexTable(flat_indices[:, None].astype(np.int32), len(array))
    result = _gather_sum_p.bind(array, table=table, axis=0).reshape(shape)
    if fill_value and PADDING in flat_indices:
        is_padding = (indices == PADDING).reshape(*indices.shape, *[1] * (array.ndim - 1))
        return jnp.where(is_padding, fill_value, result)
    return result


def sum_into(array: Array, indices: Int[np.ndarray, " row"], length: int) -> Array:
    """Return `zeros(length).at[indices].add(array)` along the first axis."""
    table = _IndexTable(indices[:, None].astype(np.int32), length).transpose()
    return _gather_sum_p.bind(array, table=table, axis=0)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _IndexTable:
    """A sparse matrix of ones, as the padded column indices of each row."""

    indices: Int[np.ndarray, "row term"]
    column_count: int

    def transpose(self) -> "_IndexTable":
        rows, terms = np.nonzero(self.indices != PADDING)
        order = np.argsort(self.indices[rows, terms], stable=True)
        columns = self.indices[rows, terms][order]
        ranks = np.arange(len(columns)) - np.searchsorted(columns, columns)
        transposed = np.full((self.column_count, ranks.max(initial=0) + 1), PADDING, np.int32)
        transposed[columns, ranks] = rows[order]
        return _IndexTable(transposed, len(self.indices))

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IndexTable) and repr(self) == repr(other)

    def __repr__(self) -> str:
        digest = hashlib.sha256(self.indices.tobytes()).hexdigest()
        return f"IndexTable({self.indices.shape}, {self.column_count}, {digest})"


def _gather_sum(x: Array, *, table: _IndexTable, axis: int) -> Array:
    def gather_term(indices: Int[np.ndarray, " row"]) -> Array:
        selection = jnp.asarray(x).at[(slice(None),) * axis + (np.maximum(indices, 0),)]
        term = selection.get(mode="promise_in_bounds", wrap_negative_indices=False)
        is_padding = (indices == PADDING).reshape(-1, *[1] * (x.ndim - axis - 1))
        return jnp.where(is_padding, 0, term) if is_padding.any() else term

    return functools.reduce(operator.add, map(gather_term, table.indices.T))


_gather_sum_p = create_linear_primitive(
    "gather_sum",
    _gather_sum,
    shape=lambda shape, table, axis: (*shape[:axis], len(table.indices), *shape[axis + 1 :]),
    transposed=lambda table, axis: {"table": table.transpose(), "axis": axis},
    batched=lambda batch_axis, table, axis: {"table": table, "axis": axis + (batch_axis <= axis)},
)
register_primitives(_gather_sum_p.name, Category.KERNEL, map_other_axes("axis"))
