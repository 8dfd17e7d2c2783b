"""Rewrite reductions so that XLA:CPU fuses their producers and vectorizes them.

XLA:CPU passes a large sum to a library, together with those of its producers that the library
implements and that have no other consumer. Any other producer, such as a select or the `x - mean`
of a normalization, is written to memory and read back. A *partial reduction* avoids this: one
ordinary loop computes the producers on several slices of a reduced axis and adds the slices, so
that only a fraction of the elements is written.

The library also vectorizes only the last axis. If that is short, as in a channels-last group
normalization, the outer axes are reduced first, with the trailing axes merged into one.

A maximum is not rewritten. Its derivative compares it with its operand, and would find no match if
two copies of the operand rounded differently.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from fnlib.fusion._rewrites.loops import get_operands
from fnlib.fusion._rewrites.reduction_producers import (
    COMBINERS,
    ProducerAnalysis,
    is_in_library,
    is_large_reduction,
    is_transcendental,
)
from fnlib.fusion._rewrites.substitutions import MAX_SHORT_AXIS
from fnlib.fusion._shapes import Shape
from fnlib.jaxprs import ClosedJaxpr, JaxprEqn, Var, bind_equation, evaluate_equations
from fnlib.jaxprs.avals import get_shape
from fnlib.jaxprs.boundary import boundary

_MIN_SLICE_COUNT, _MAX_SLICE_COUNT = 4, 8
# The loop has one copy of the producers for each slice.
_MAX_LOOP_EQUATIONS = 192


@dataclasses.dataclass(frozen=True)
class _FusedReduction:
    """A reduction with the elementwise equations that it recomputes.

    Attributes:
        eqn: The reduction.
        producers: The equations that compute its operand, in program order.
        inputs: The values that these read.
        merged_axis: The first of the trailing axes to merge, or None to reduce in one stage.
    """

    eqn: JaxprEqn
    producers: list[JaxprEqn]
    inputs: list[Var]
    merged_axis: int | None


class ReductionRewriter:
    """Rewrites the reductions of one jaxpr, through a hook for the jaxpr interpreter.

    Args:
        jaxpr: The program.
        rewrite_all: Whether to also rewrite reductions that have the library's faster version of a
            function such as `exp` among their producers, or that the library fuses entirely.
    """

    def __init__(self, jaxpr: ClosedJaxpr, rewrite_all: bool = False) -> None:
        self._reductions: dict[Var, _FusedReduction] = {}
        self._shared_inputs: set[Var] = set()
        analysis = ProducerAnalysis(jaxpr)
        for eqn in filter(is_large_reduction, jaxpr.eqns):
            shape, axes = get_shape(eqn.invars[0]), eqn.params["axes"]
            producers, inputs = analysis.find_producers(eqn)
            arrays = [var for var in inputs if get_shape(var) == shape]
            is_cheap = not any(map(is_transcendental, producers))
            is_cheap &= all(map(analysis.is_materialized, arrays))
            is_shared = any(map(analysis.is_shared, producers))
            is_unfused = bool(producers) if rewrite_all else is_shared and is_cheap
            is_unfused |= not all(map(is_in_library, producers))
            merged_axis = _find_merged_axis(shape, axes)
            can_slice = _find_sliced_axis(shape, axes) is not None
            if merged_axis is None and not (is_unfused and can_slice):
                continue
            self._reductions[eqn.outvars[0]] = _FusedReduction(eqn, producers, inputs, merged_axis)
            self._shared_inputs.update(filter(analysis.is_duplicable, arrays))
        self._inputs = {var for reduction in self._reductions.values() for var in reduction.inputs}
        self._values: dict[Var, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._reductions)

    def bind_equation(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        for atom, value in zip(eqn.invars, inputs, strict=True):
            if isinstance(atom, Var) and atom in self._inputs:
                self._values.setdefault(atom, value)
        if eqn.outvars and (reduction := self._reductions.get(eqn.outvars[0])):
            return [_compute_reduction(reduction, [self._values[v] for v in reduction.inputs])]
        if eqn.primitive.name == "broadcast_in_dim" and eqn.outvars[0] in self._inputs:
            # Record only the broadcast's operand, so that the repeats are never materialized.
            axes, rank = eqn.params["broadcast_dimensions"], len(eqn.params["shape"])
            operand = jnp.transpose(inputs[0], sorted(range(len(axes)), key=axes.__getitem__))
            new_axes = [axis for axis in range(rank) if axis not in axes]
            self._values[eqn.outvars[0]] = jnp.expand_dims(operand, new_axes)
        pairs = zip(eqn.outvars, bind_equation(eqn, inputs), strict=True)
        return [boundary(x) if var in self._shared_inputs else x for var, x in pairs]


def _compute_reduction(reduction: _FusedReduction, values: Sequence[Any]) -> Any:
    eqn, axis = reduction.eqn, reduction.merged_axis
    shape, axes = get_shape(eqn.invars[0]), eqn.params["axes"]
    if axis is None:
        return _reduce_in_slices(reduction, values, shape, axes)
    values = [_merge_trailing_axes(x, shape, axis) if jnp.ndim(x) else x for x in values]
    merged_shape = (*shape[:axis], math.prod(shape[axis:]))
    outer_axes = tuple(index for index in axes if index < axis)
    partial = _reduce_in_slices(reduction, values, merged_shape, outer_axes)
    partial = boundary(partial).reshape(*partial.shape[:-1], *shape[axis:])
    inner_axes = tuple(index - len(outer_axes) for index in axes if index >= axis)
    return bind_equation(eqn, [partial], axes=inner_axes)[0]


def _reduce_in_slices(
    reduction: _FusedReduction, values: Sequence[Any], shape: Shape, axes: tuple[int, ...]
) -> Any:
    """Compute the operand of `reduction`, which has `shape`, from `values`, and reduce `axes`."""
    eqn, axis = reduction.eqn, _find_sliced_axis(shape, axes)
    assert axis is not None
    combine, length = COMBINERS[eqn.primitive.name], shape[axis]

    def compute_slice(start: int, stop: int) -> Any:
        slice_shape = (*shape[:axis], stop - start, *shape[axis + 1 :])
        env = {}
        for var, x in zip(reduction.inputs, values, strict=True):
            if jnp.ndim(x) and x.shape[axis] == length:
                x = lax.slice_in_dim(x, start, stop, axis=axis)
            env[var] = jnp.broadcast_to(x, slice_shape) if jnp.ndim(x) else x
        return evaluate_equations(reduction.producers, env)[get_operands(eqn)[0]]

    def reduce_axes(operand: Any) -> Any:
        return bind_equation(eqn, [operand], axes=axes)[0]

    if not reduction.producers:
        return reduce_axes(compute_slice(0, length))
    slice_count = _select_slice_count(length, len(reduction.producers))
    step = length // slice_count
    slices = [compute_slice(index * step, (index + 1) * step) for index in range(slice_count)]
    result = reduce_axes(boundary(functools.reduce(combine, slices)))
    if slice_count * step == length:
        return result
    return combine(result, reduce_axes(compute_slice(slice_count * step, length)))


def _find_sliced_axis(shape: Shape, axes: Sequence[int]) -> int | None:
    """Return a reduced axis that has enough slices, and leaves the inner loop long."""
    last_axis = len(shape) - 1
    if last_axis in axes and shape[last_axis] > _MAX_SLICE_COUNT * MAX_SHORT_AXIS:
        return last_axis
    outer_axes = (axis for axis in axes if axis != last_axis and shape[axis] >= _MAX_SLICE_COUNT)
    return max(outer_axes, key=shape.__getitem__, default=None)


def _select_slice_count(length: int, producer_count: int) -> int:
    """Return the largest affordable number of slices, preferring one that divides `length`."""
    max_count = min(_MAX_SLICE_COUNT, _MAX_LOOP_EQUATIONS // producer_count)
    counts = range(max_count, _MIN_SLICE_COUNT - 1, -1)
    return next((count for count in counts if length % count == 0), max_count)


def _find_merged_axis(shape: Sequence[int], axes: Sequence[int]) -> int | None:
    """Return the axis after the last long reduced axis, if the innermost axis is short."""
    for axis in sorted(axes, reverse=True):
        trailing = shape[axis + 1 :]
        if shape[axis] > MAX_SHORT_AXIS:
            is_short = len(trailing) > 1 and trailing[-1] <= MAX_SHORT_AXIS < math.prod(trailing)
            return axis + 1 if is_short and len(shape) - 1 in axes else None
    return None


def _merge_trailing_axes(x: Any, shape: Sequence[int], axis: int) -> Any:
    """Broadcast the axes of `x` from `axis` on to those of `shape`, and flatten them."""
    if math.prod(x.shape[axis:]) == 1:
        return x.reshape(*x.shape[:axis], 1)
    widened = lax.broadcast_in_dim(x, (*x.shape[:axis], *shape[axis:]), range(x.ndim))
    return boundary(widened.reshape(*x.shape[:axis], -1))
