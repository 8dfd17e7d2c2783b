"""Transfer functions of the row-independence proof, for equations that contain no other."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from fnlib.chunking._frontend.row_equation import AlignedEquation
from fnlib.chunking._frontend.row_indexing import apply_index_rule, apply_movement_rule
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
from fnlib.jaxprs.primitives import Category, mixes_batched_keys

_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
# Linear primitives outside `Category.MOVEMENT`, with the operands in which they are jointly linear.
_LINEAR_OPERANDS = {
    **dict.fromkeys(["add", "add_any", "sub", "complex", "neg", "copy"], slice(None)),
    **dict.fromkeys(["conj", "real", "imag", "stop_gradient", "fft"], slice(None)),
    **dict.fromkeys(["reduce_sum", "cumsum", "psum", "psum_invariant"], slice(None)),
    **dict.fromkeys(["gather", "dynamic_slice"], slice(1)),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-sub"], slice(0, 3, 2)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}


def apply_rule(eqn: AlignedEquation, operands: Sequence[State]) -> list[State]:
    """Return the states of the results of `eqn`."""
    if eqn.category is Category.IDENTITY and len(operands) == eqn.result_count:
        return list(operands)
    if (states := apply_index_rule(eqn, operands)) is not None:
        return states
    if dependence := find_dependence(operands, eqn.site):
        return [dependence] * eqn.result_count
    if eqn.name == "rng_uniform":
        return eqn.reject(Problem.SHARES_KEY)
    if any(type(state) is State for state in operands):
        return eqn.assume()
    if any(isinstance(state, Rows) for state in operands):
        return _apply_to_rows(eqn, operands)
    shared = [state for state in operands if isinstance(state, Shared)]
    if any(map(eqn.get_growing_axes, range(eqn.result_count))):
        return _create_rows(eqn, shared)
    if not eqn.has_equal_params():
        is_opaque = eqn.category is Category.OPAQUE
        return eqn.assume() if is_opaque else [Shared(math.nan, site=eqn.site)] * eqn.result_count
    return [_combine_shared(eqn, shared)] * eqn.result_count


def _apply_to_rows(eqn: AlignedEquation, operands: Sequence[State]) -> list[State]:
    rows = {index: state for index, state in enumerate(operands) if isinstance(state, Rows)}
    if mixes_batched_keys(eqn.first):
        return eqn.reject(Problem.USES_RBG_KEYS)
    if not eqn.has_axis_rule:
        return eqn.assume()
    mapping = eqn.find_mapping({index: state.axis for index, state in rows.items()})
    output = mapping and mapping.outputs[0]
    if mapping is None and eqn.category is Category.RANDOM:
        return eqn.reject(Problem.SHARES_KEY)
    if mapping is None and eqn.name == "gather" and not rows.get(0, Rows(0)).is_uniform:
        return eqn.reject(Problem.MIXES_ROWS)
    is_reduced_scatter = isinstance(output, str) and eqn.category is Category.INDEXING
    if dependence := find_broadcast_dependence(operands[is_reduced_scatter:], eqn.site):
        return [dependence] * eqn.result_count
    if mapping is None or eqn.name == "reshape":
        return apply_movement_rule(eqn, operands)
    varying = [state for state in rows.values() if not state.is_uniform] or [*rows.values()][:1]
    if len({(state.repeats, state.offset) for state in varying}) > 1:
        return eqn.reject(Problem.MIXES_ROWS)
    if not eqn.has_equal_params(row_axis=mapping.inputs[0]):
        return eqn.reject(Problem.COUNTS_ROWS)
    expected_axes = [output] if isinstance(output, int) else []
    if any(set(eqn.get_growing_axes(i)) - set(expected_axes) for i in range(eqn.result_count)):
        return eqn.reject(Problem.MIXES_ROWS)
    if isinstance(output, int):
        return [dataclasses.replace(varying[0], axis=output)] * eqn.result_count
    if output != "sum":
        return eqn.reject(Problem.MIXES_ROWS)
    initial = operands[0]
    if is_reduced_scatter and isinstance(initial, Shared) and initial.degree != 1:
        # Histograms start from zeros, which may be a constant that the proof has not inspected.
        return [
            Shared(1, False, eqn.site, eqn.site, assumption=None if initial.is_zero else eqn.site)
        ]
    index, state = next(iter(rows.items()))
    is_proportional = eqn.is_proportional(index, state.axis)
    return [Shared(1, False, eqn.site, eqn.site, assumption=None if is_proportional else eqn.site)]


def _create_rows(eqn: AlignedEquation, operands: Sequence[Shared]) -> list[State]:
    """Apply an equation whose results have a row axis although its operands have none."""
    axes = eqn.get_growing_axes(0)
    if eqn.category is Category.RANDOM:
        return eqn.reject(Problem.SHARES_KEY)
    if eqn.name == "iota" and (axis := eqn.first.params["dimension"]) in axes:
        is_row_index = isinstance(eqn.assume()[0], Rows)
        return [RowIndex(axis, site=eqn.site)] if is_row_index else eqn.reject(Problem.NUMBERS_ROWS)
    if eqn.name in ("slice", "dynamic_slice", "split"):  # As in `positions[: len(x)]`.
        return eqn.reject(Problem.NUMBERS_ROWS)
    is_broadcast = eqn.name in ("broadcast_in_dim", "iota", "empty", "empty2") or (
        eqn.name == "tile" and all(eqn.get_operand_shapes(0)[0][axis] == 1 for axis in axes)
    )
    if len(axes) != 1 or not (is_broadcast or eqn.category is Category.ELEMENTWISE):
        return eqn.assume()
    state = find_broadcast_dependence(operands, eqn.site) or Rows(axes[0], is_uniform=True)
    return [state] * eqn.result_count


def _combine_shared(eqn: AlignedEquation, operands: Sequence[Shared]) -> State:
    """Apply an equation without row axes, whose operands may be sums or counts of the rows."""
    indices, linear_slice = range(len(operands)), _get_linear_operands(eqn)
    linear = indices[linear_slice] if linear_slice else range(0)
    terms = [operands[index] for index in linear if not operands[index].is_zero]
    if eqn.name in _PRODUCTS and any(state.is_zero for state in operands):
        return Shared(is_zero=True)
    if all(state.is_invariant for state in operands):
        return Shared(is_zero=bool(linear) and not terms and eqn.name != "gather", site=eqn.site)
    reductions = [state.reduction for state in operands if state.reduction]
    create_state = functools.partial(
        Shared, reduction=reductions[0] if reductions else None, site=eqn.site
    )
    if eqn.name in _PRODUCTS and len(reductions) < 2:
        return create_state(sum(state.degree for state in operands))
    if eqn.name == "div" and _is_inexact(eqn.first.outvars[0]) and not operands[1].reduction:
        return create_state(operands[0].degree - operands[1].degree)
    if linear and all(operands[index].is_invariant for index in indices if index not in linear):
        if len({state.degree for state in terms}) == 1:
            return create_state(terms[0].degree)
        return Dependent(Problem.ADDS_TO_SUM, eqn.site) if reductions else create_state(math.nan)
    if reductions and eqn.category in (Category.ELEMENTWISE, Category.REDUCTION):
        return Dependent(Problem.MIXES_ROWS, reductions[0])
    if reductions or eqn.name == "select_n":  # A guard such as `where(count > 0, ...)`.
        return State(assumption=eqn.site)
    return create_state(math.nan)


def _get_linear_operands(eqn: AlignedEquation) -> slice | None:
    if eqn.name == "convert_element_type":
        (operand,), (result,) = eqn.first.invars, eqn.first.outvars
        truncates = get_dtype(result) == jnp.bool_ or _is_inexact(operand) > _is_inexact(result)
        return None if truncates else slice(None)
    return slice(None) if eqn.category is Category.MOVEMENT else _LINEAR_OPERANDS.get(eqn.name)


def _is_inexact(atom: Any) -> bool:
    return bool(jnp.issubdtype(get_dtype(atom), jnp.inexact))
