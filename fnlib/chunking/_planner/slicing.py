"""Find the axes along which the planner may split an equation, and evaluate one slice of it.

A `scan` can be split along an axis of its carry if every equation of its body maps that axis, as
with the channels of a state-space model.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax import lax

from fnlib.chunking._loop.loop import INVARIANT
from fnlib.chunking._planner.canonicalize import is_zeros
from fnlib.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    Var,
    bind_equation,
    evaluate_jaxpr,
    get_body,
    get_scan_arity,
)
from fnlib.jaxprs.avals import get_shape
from fnlib.jaxprs.primitives import AxisMapping, get_axis_mappings, get_sliced_params

_REORDERING_PRIMITIVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
_ADDITIVE_PRIMITIVES = {"add", "add_any", "sub", "neg", "reduce_sum"}


@dataclasses.dataclass(frozen=True)
class ScanMapping(AxisMapping):
    """A way to split a `scan`.

    Attributes:
        body_mappings: The mapping of each equation of the body, or None if it is not sliced.
        slice_count: The greatest common divisor of the lengths of the body's sliced axes.
    """

    body_mappings: tuple[AxisMapping | None, ...] = ()
    slice_count: int = 0


def find_all_mappings(eqns: Sequence[JaxprEqn]) -> list[list[AxisMapping]]:
    """Return, for each of `eqns`, the mappings with which it may be part of a chunk loop."""
    producers = {var: eqn for eqn in eqns for var in eqn.outvars}
    return [list(_find_mappings(eqn, producers)) for eqn in eqns]


def bind_sliced(
    eqn: JaxprEqn, mapping: AxisMapping, operands: list[Any], rescale: Callable[[int], int]
) -> list[Any]:
    """Apply `eqn` to one slice. `rescale` maps the length of a split axis to that of its slice."""
    if not isinstance(mapping, ScanMapping):
        shape = list(get_shape(eqn.outvars[0]))
        if isinstance(axis := mapping.outputs[0], int):
            shape[axis] = rescale(shape[axis])
        return bind_equation(eqn, operands, **get_sliced_params(eqn, mapping, shape))
    body = get_body(eqn)
    mappings = dict(zip(body.eqns, mapping.body_mappings, strict=True))

    def bind_inner(inner: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if inner_mapping := mappings[inner]:
            return bind_sliced(inner, inner_mapping, inputs, rescale)
        return bind_equation(inner, inputs)

    return bind_scan(eqn, operands, lambda *args: evaluate_jaxpr(body, *args, hook=bind_inner))


def bind_scan(eqn: JaxprEqn, operands: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    """Apply the `scan` `eqn` with another `body`, which maps constants, carry and slices."""
    const_count, carry_count = get_scan_arity(eqn)
    consts, carry = operands[:const_count], operands[const_count:][:carry_count]

    def apply_step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = body(*consts, *carry, *slices)
        return outputs[:carry_count], outputs[carry_count:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(apply_step, carry, operands[const_count + carry_count :], **options)
    return [*carry, *stacked]


def _find_mappings(eqn: JaxprEqn, producers: Mapping[Any, JaxprEqn]) -> Iterator[AxisMapping]:
    if eqn.effects:
        return
    if eqn.primitive.name == "scan":
        yield from _find_scan_mappings(eqn)
    for mapping in get_axis_mappings(eqn):
        # Each slice of a reduced scatter includes the operand, which must not change the result.
        if eqn.primitive.name.startswith("scatter") and mapping.outputs[0] in ("sum", "prod"):
            operand = eqn.invars[0]
            has_zeros = isinstance(operand, Var) and is_zeros(producers.get(operand))
            if mapping.outputs[0] == "prod" or not has_zeros:
                continue
        yield mapping


def _find_scan_mappings(eqn: JaxprEqn) -> Iterator[ScanMapping]:
    body, (const_count, carry_count) = get_body(eqn), get_scan_arity(eqn)
    candidates = find_all_mappings(body.eqns)
    carry_pairs = list(zip(body.invars[const_count:][:carry_count], body.outvars, strict=False))
    visited: set[tuple[Var, int]] = set()
    for var, _ in carry_pairs:
        for axis, length in enumerate(get_shape(var)):
            if length > 1 and (var, axis) not in visited:
                axes, mappings = _propagate_axis(body, candidates, carry_pairs, var, axis)
                visited.update(axes.items())
                if mapping := _create_scan_mapping(eqn, axes, mappings):
                    yield mapping


def _propagate_axis(
    body: ClosedJaxpr,
    candidates: Sequence[Sequence[AxisMapping]],
    carry_pairs: Sequence[tuple[Any, Any]],
    start: Var,
    start_axis: int,
) -> tuple[dict[Any, int], dict[int, AxisMapping]]:
    """Return the axes and mappings that splitting `start_axis` implies. They may conflict."""
    uses, aliases = collections.defaultdict(list), collections.defaultdict(list)
    for index, eqn in enumerate(body.eqns):
        for position, atom in enumerate([*eqn.invars, *eqn.outvars]):
            if isinstance(atom, Var):
                uses[atom].append((index, position))
    for carry_in, carry_out in carry_pairs:
        if isinstance(carry_out, Var):
            aliases[carry_in].append(carry_out)
            aliases[carry_out].append(carry_in)
    axes: dict[Any, int] = {}
    mappings: dict[int, AxisMapping] = {}
    queue: list[tuple[Any, Any]] = [(start, start_axis)]
    for var, axis in queue:
        if not isinstance(var, Var) or not isinstance(axis, int) or var in axes:
            continue
        axes[var] = axis
        queue += [(alias, axis) for alias in aliases[var]]
        for index, position in uses[var]:
            for mapping in () if index in mappings else candidates[index]:
                all_axes = (*mapping.inputs, *mapping.outputs)
                if all_axes[position] == axis:
                    mappings[index], eqn = mapping, body.eqns[index]
                    queue += zip([*eqn.invars, *eqn.outvars], all_axes, strict=True)
                    break
    return axes, mappings


def _create_scan_mapping(
    eqn: JaxprEqn, axes: Mapping[Any, int], mappings: Mapping[int, AxisMapping]
) -> ScanMapping | None:
    """Return the mapping of the `scan` `eqn`, or None if the axes in its body conflict."""
    body, (const_count, carry_count) = get_body(eqn), get_scan_arity(eqn)
    reductions: dict[Any, str] = {}

    def look_up(table: Mapping[Any, Any], atoms: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(table.get(atom) if isinstance(atom, Var) else None for atom in atoms)

    for index, inner in enumerate(body.eqns):
        mapping, partial = mappings.get(index), look_up(reductions, inner.invars)
        inputs = mapping.inputs if mapping else (None,) * len(inner.invars)
        outputs = mapping.outputs if mapping else (None,) * len(inner.outvars)
        result_axes = tuple(axis if isinstance(axis, int) else None for axis in outputs)
        if look_up(axes, [*inner.invars, *inner.outvars]) != inputs + result_axes:
            return None
        if any(partial):  # A partial reduction may only pass through operations that commute.
            is_additive = inner.primitive.name in _ADDITIVE_PRIMITIVES and set(partial) == {"sum"}
            if mapping or not (is_additive or inner.primitive.name in _REORDERING_PRIMITIVES):
                return None
            outputs = partial[:1]
        pairs = zip(inner.outvars, outputs, strict=True)
        reductions |= {
            var: axis for var, axis in pairs if isinstance(axis, str) and axis != INVARIANT
        }
    input_axes, output_axes = look_up(axes, body.invars), look_up(axes, body.outvars)
    output_reductions = look_up(reductions, body.outvars)
    is_carry_consistent = input_axes[const_count:][:carry_count] == output_axes[:carry_count]
    if not is_carry_consistent or any(output_reductions[:carry_count]) or body.constvars:
        return None
    inner_counts = (getattr(mapping, "slice_count", 0) for mapping in mappings.values())
    return ScanMapping(
        tuple(
            None if axis is None else axis + (index >= const_count + carry_count)
            for index, axis in enumerate(input_axes)
        ),
        tuple(
            reduction or (INVARIANT if axis is None else axis + (index >= carry_count))
            for index, (axis, reduction) in enumerate(
                zip(output_axes, output_reductions, strict=True)
            )
        ),
        tuple(map(mappings.get, range(len(body.eqns)))),
        math.gcd(*(get_shape(var)[axis] for var, axis in axes.items()), *inner_counts),
    )
