"""Rules of the row-independence proof for equations that move or index data along the rows."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp

from fnlib.chunking._frontend.row_equation import AlignedEquation
from fnlib.chunking._frontend.row_states import (
    Dependent,
    Problem,
    RowIndex,
    Rows,
    Shared,
    State,
    find_broadcast_dependence,
    find_dependence,
)
from fnlib.jaxprs.avals import get_dtype
from fnlib.jaxprs.primitives import Category


def apply_index_rule(eqn: AlignedEquation, operands: Sequence[State]) -> list[State] | None:
    """Follow row indices into `x[jnp.arange(len(x)), labels]`. Return None for other equations."""
    if eqn.name == "select_n" and isinstance(operands[0], Shared) and operands[0].is_zero:
        return [operands[1]]
    if eqn.name == "gather" or eqn.name.startswith("scatter"):
        return _apply_indices(eqn, operands)
    index = next((state for state in operands if isinstance(state, RowIndex)), None)
    if index is None:
        return None
    if eqn.name == "lt" and index.columns is None and operands[1] == Shared(is_zero=True):
        return [Shared(is_zero=True)]  # Indexing tests for negative indices.
    if eqn.name == "concatenate":
        return _concatenate_indices(eqn, operands, index.axis)
    is_cast = eqn.name == "convert_element_type" and _has_index_dtype(eqn)
    if (is_cast or eqn.name in ("broadcast_in_dim", "reshape", "squeeze")) and not index.columns:
        mapping, state = eqn.find_mapping({0: index.axis}), eqn.assume()[0]
        if mapping and isinstance(state, Rows) and mapping.outputs[0] == state.axis:
            return [RowIndex(state.axis, site=index.site)]
    return None


def apply_movement_rule(eqn: AlignedEquation, operands: Sequence[State]) -> list[State]:
    """Apply an equation that does not simply map the row axis to an axis of its result."""
    rows = [state for state in operands if isinstance(state, Rows)]
    state = rows[0]
    if eqn.name == "reshape":
        return _reshape_rows(eqn, state)
    if eqn.category in (Category.MOVEMENT, Category.INDEXING) and all(s.is_uniform for s in rows):
        is_slice = eqn.name in ("slice", "split") and eqn.get_growing_axes(0) == [state.axis]
        is_slice = is_slice and (eqn.name == "slice" or eqn.first.params["axis"] == state.axis)
        if is_slice and eqn.has_equal_params(state.axis):
            return [state] * eqn.result_count
        return eqn.reject(Problem.NUMBERS_ROWS) if _writes_fixed_row(eqn) else eqn.assume()
    if eqn.name == "conv_general_dilated" and not eqn.has_equal_params():
        return eqn.assume()  # Under `vmap`, each row becomes a group of features.
    if len({other.axis for other in rows}) > 1:
        return eqn.reject(Problem.MIXES_ROWS)
    if eqn.name == "tile" or (eqn.name == "dynamic_update_slice" and not _writes_fixed_row(eqn)):
        return eqn.assume()
    shifts = _compute_shifts(eqn, operands, state.axis)
    if shifts is None:
        return eqn.reject(Problem.MIXES_ROWS)
    operand_lengths = {shape[state.axis] for shape in eqn.get_operand_shapes(0)}
    if eqn.name == "slice" and len(operand_lengths) > 1 and not eqn.get_growing_axes(0):
        return eqn.reject(Problem.MIXES_ROWS)  # As in `x[0]`.
    if len(rows) > 1 or state.repeats > 1 or any(len(set(shift)) > 1 for shift in shifts):
        return eqn.assume()  # Several copies of the rows are joined or separated.
    # The rows keep their order, but the first or last ones may now be treated differently.
    return [
        dataclasses.replace(state, offset=state.offset + shift[0], assumption=eqn.site)
        for shift in shifts
    ]


def _compute_shifts(
    eqn: AlignedEquation, operands: Sequence[State], axis: int
) -> list[list[int]] | None:
    """Return for each result and size how far the rows move, or None if they do not move as one."""
    if eqn.name == "pad" and not any(
        config[axis][2] for config in eqn.get_params("padding_config")
    ):
        return [[config[axis][0] for config in eqn.get_params("padding_config")]]
    if eqn.name == "slice" and all(not s or s[axis] == 1 for s in eqn.get_params("strides")):
        return [[-starts[axis] for starts in eqn.get_params("start_indices")]]
    if eqn.name == "split":
        all_sizes = eqn.get_params("sizes")
        return [[-sum(sizes[:i]) for sizes in all_sizes] for i in range(eqn.result_count)]
    if eqn.name == "concatenate":
        is_varying = [isinstance(state, Rows) and not state.is_uniform for state in operands]
        preceding = [eqn.get_operand_shapes(index) for index in range(is_varying.index(True))]
        return [[sum(shapes[i][axis] for shapes in preceding) for i in range(len(eqn.sizes))]]
    return None


def _writes_fixed_row(eqn: AlignedEquation) -> bool:
    """Return whether `eqn` writes an update without a row axis, as in `x.at[0].set(0)`."""
    if eqn.name != "dynamic_update_slice" and not eqn.name.startswith("scatter"):
        return False
    return len(set(eqn.get_operand_shapes(1 if eqn.name == "dynamic_update_slice" else 2))) == 1


def _reshape_rows(eqn: AlignedEquation, state: Rows) -> list[State]:
    axes = eqn.get_growing_axes(0)
    if len(axes) != 1 or state.offset or not eqn.is_proportional(0, state.axis):
        mapping = eqn.find_mapping({0: state.axis})
        old, new = eqn.get_operand_shapes(0)[0], eqn.get_result_shapes(0)[0]
        axis = mapping and mapping.outputs[0]
        if isinstance(axis, int) and new[axis] == old[state.axis]:
            return [dataclasses.replace(state, axis=axis)]
        return eqn.assume()
    (axis,), order = axes, eqn.first.params["dimensions"]
    if not eqn.has_equal_params():
        return eqn.reject(Problem.COUNTS_ROWS)
    old = eqn.get_operand_shapes(0)[0]
    preceding_axes = order[: order.index(state.axis)] if order else range(state.axis)
    outer_size = state.repeats * math.prod(old[preceding] for preceding in preceding_axes)
    new_shapes = eqn.get_result_shapes(0)
    repeats, remainder = divmod(outer_size, max(1, math.prod(new_shapes[0][:axis])))
    lengths = zip((shape[axis] for shape in new_shapes), eqn.sizes, strict=True)
    if remainder or not repeats or any(length % (repeats * size) for length, size in lengths):
        return eqn.assume()  # The rows are split over several axes.
    return [Rows(axis, repeats, is_uniform=state.is_uniform)]


def _has_index_dtype(eqn: AlignedEquation) -> bool:
    dtype = get_dtype(eqn.first.outvars[0])
    return jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize >= 4


def _concatenate_indices(
    eqn: AlignedEquation, operands: Sequence[State], axis: int
) -> list[State] | None:
    last_axis = len(eqn.get_result_shapes(0)[0]) - 1
    if eqn.first.params["dimension"] != last_axis or axis == last_axis:
        return None
    columns, start, site = set(), 0, ()
    for operand_index, state in enumerate(operands):
        width = eqn.get_operand_shapes(operand_index)[0][-1]
        if isinstance(state, RowIndex) and state.axis == axis:
            columns |= {start + column for column in state.columns or range(width)}
            site = state.site
        elif not isinstance(state, Rows) or (state.axis, state.offset) != (axis, 0):
            return None
        start += width
    return [RowIndex(axis, frozenset(columns), site)]


def _apply_indices(eqn: AlignedEquation, operands: Sequence[State]) -> list[State] | None:
    """Apply a gather or a scatter whose indices are derived from the row indices."""
    operand, indices, *updates = operands
    window_axes, collapsed, indexed, _, _ = eqn.first.params["dimension_numbers"]
    problem = indices.problem if isinstance(indices, Dependent) else None
    if problem is Problem.COUNTS_ROWS and getattr(operand, "axis", None) in indexed:
        return eqn.reject(Problem.MIXES_ROWS)  # The count only wraps negative indices.
    is_numbered = problem is Problem.NUMBERS_ROWS
    if not (is_numbered or isinstance(indices, RowIndex)) or isinstance(operand, Shared):
        return None
    others = [operand, *updates]
    if dependence := find_dependence(others, eqn.site) or find_broadcast_dependence(
        others, eqn.site
    ):
        return [dependence]
    if not (isinstance(indices, RowIndex) and isinstance(operand, Rows)):
        return eqn.assume()
    window_rank = len(eqn.get_operand_shapes(2)[0] if updates else eqn.get_result_shapes(0)[0])
    outer_axes = [axis for axis in range(window_rank) if axis not in window_axes]
    columns = indices.columns or range(len(indexed))
    is_identity = (
        indices.axis < len(outer_axes)
        and {indexed[column] for column in columns} == {operand.axis}
        and operand.axis in collapsed
        and (operand.repeats, operand.offset) == (1, 0)
        and [shape[operand.axis] for shape in eqn.get_operand_shapes(0)] == list(eqn.sizes)
        and eqn.has_equal_params(operand.axis)
    )
    if not is_identity:
        return eqn.assume()
    window_axis = outer_axes[indices.axis]
    result_axis = operand.axis if updates else window_axis
    has_row_updates = all(
        isinstance(s, Rows) and (s.axis, s.offset) == (window_axis, 0) for s in updates
    )
    is_proved = has_row_updates and eqn.get_growing_axes(0) == [result_axis]
    return [Rows(result_axis)] if is_proved else eqn.assume()
