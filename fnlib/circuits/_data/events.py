"""Translate events on named columns to sets of states and to intervals of encoded values."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float

from fnlib.circuits._data.categories import has_text, is_missing, to_label
from fnlib.circuits._data.containers import find_variables
from fnlib.circuits._data.encoding import compute_dtype, encode_column
from fnlib.circuits._data.parsing import to_numbers
from fnlib.circuits._model.circuit import Circuit, get_variables
from fnlib.circuits._model.schema import Variable

type Constraint = Bool[np.ndarray, " state"] | Float[np.ndarray, "interval 2"]
"""The allowed states of a discrete variable, or disjoint closed intervals of a real one."""

EMPTY_INTERVAL = (math.inf, math.inf)


@dataclasses.dataclass(frozen=True)
class Interval:
    """A range of numbers or times, as an event for `compute_probability`.

    Attributes:
        lower: The lower end, or None for no bound.
        upper: The upper end, or None for no bound.
        closed: The ends that belong to the interval.
    """

    lower: Any = None
    upper: Any = None
    closed: Literal["both", "left", "right", "neither"] = "both"

    def __post_init__(self) -> None:
        if self.closed not in ("both", "left", "right", "neither"):
            raise ValueError(
                f'closed must be "both", "left", "right" or "neither", got {self.closed!r}.'
            )


def is_value_set(value: Any) -> bool:
    """Return whether `value` denotes a set of values, and not a single one."""
    return (
        isinstance(value, Interval | list | tuple | set | frozenset | range) or np.ndim(value) > 0
    )


def encode_event(
    circuit: Circuit, event: Mapping[Any, Any], parameter: str
) -> dict[int, Constraint]:
    """Return the constraint that `event` puts on each variable.

    Raises:
        ValueError: If a column is unknown, or a value does not suit its column.
    """
    if not isinstance(event, Mapping):
        raise TypeError(f"{parameter} must map column names to values, got {event!r}.")
    constraints = {}
    for index, (name, value) in zip(
        find_variables(circuit, event, parameter), event.items(), strict=True
    ):
        parts = list(value) if is_value_set(value) and not isinstance(value, Interval) else [value]
        if get_variables(circuit)[index].type == "identifier":
            raise ValueError(
                f"{parameter} names the identifier column {name!r}, which is not modelled."
            )
        encode = _encode_states if circuit.plan.network.state_counts[index] else _encode_intervals
        constraints[index] = encode(circuit, index, name, parts)
    return constraints


def intersect_events(
    first: Mapping[int, Constraint], second: Mapping[int, Constraint]
) -> dict[int, Constraint]:
    """Return the constraints of the conjunction of two events."""
    result = {**first, **second}
    for index in first.keys() & second.keys():
        left, right = first[index], second[index]
        if left.dtype == bool:
            result[index] = left & right
        else:
            pairs = [(max(a, c), min(b, d)) for a, b in left.tolist() for c, d in right.tolist()]
            result[index] = _merge_intervals(pairs).astype(left.dtype)
    return result


def _encode_states(circuit: Circuit, index: int, name: Hashable, parts: list[Any]) -> np.ndarray:
    variable, codes = (
        get_variables(circuit)[index],
        np.arange(circuit.plan.network.state_counts[index]),
    )
    is_allowed = np.zeros(len(codes), bool)
    for part in parts:
        if not isinstance(part, Interval):
            code = encode_column(variable, _to_cell(part))
            is_allowed |= codes == _check_value(name, part, code)
        elif has_text(variable.categories):
            raise ValueError(
                f"Column {name!r} holds text, so expected a list of labels, got {part}."
            )
        else:
            values, (lower, upper) = (
                np.array(variable.categories or codes),
                _parse_ends(variable, name, part),
            )
            is_above = values >= lower if part.closed in ("both", "left") else values > lower
            is_below = values <= upper if part.closed in ("both", "right") else values < upper
            is_allowed |= is_above & is_below
    return is_allowed


def _encode_intervals(circuit: Circuit, index: int, name: Hashable, parts: list[Any]) -> np.ndarray:
    variable, dtype = get_variables(circuit)[index], compute_dtype(circuit).type
    family_step = getattr(circuit.plan.network.families[index], "resolution", None)
    step = variable.resolution or family_step

    def encode_lower_end(value: float, origin: float, is_closed: bool) -> float:
        if not math.isfinite(value):
            return value
        if step:
            cell = (
                math.ceil(value / step - 1e-6) if is_closed else math.floor(value / step + 1e-6) + 1
            )
            return cell * step - origin
        end = dtype(value - origin)
        # XLA flushes the subnormal number next to 0.
        return float(
            end if is_closed else np.nextafter(end, dtype(np.inf)) if end else np.finfo(dtype).tiny
        )

    intervals = []
    for part in parts:
        interval = part if isinstance(part, Interval) else Interval(part, part)
        _check_value(name, part, np.nan if is_missing(part) else 0)
        lower, upper = _parse_ends(variable, name, interval)
        lower = encode_lower_end(lower, variable.origin, interval.closed in ("both", "left"))
        upper = -encode_lower_end(-upper, -variable.origin, interval.closed in ("both", "right"))
        # A family without a grid is rounded after sampling, so a value stands for its whole cell.
        margin = step / 2 if step and not family_step and lower <= upper else 0
        intervals.append((lower - margin, upper + margin))
    return _merge_intervals(intervals).astype(dtype)


def _parse_ends(variable: Variable, name: Hashable, interval: Interval) -> tuple[float, float]:
    def parse_end(end: Any, default: float) -> float:
        if end is None or (isinstance(end, float) and math.isinf(end)):
            return default if end is None else end
        return _check_value(name, end, to_numbers(_to_cell(end), variable.type))

    lower, upper = parse_end(interval.lower, -math.inf), parse_end(interval.upper, math.inf)
    if lower > upper:
        raise ValueError(f"Column {name!r} needs an interval with lower <= upper, got {interval}.")
    return lower, upper


def _to_cell(value: Any) -> np.ndarray:
    value = to_label(value) if isinstance(value, np.floating) else value
    return np.fromiter([value], object, 1).reshape(())


def _check_value(name: Hashable, value: Any, encoded: Any) -> float:
    if not np.isfinite(encoded):
        raise ValueError(f"Column {name!r} cannot have the value {value!r} of the event.")
    return float(encoded)


def _merge_intervals(intervals: list[tuple[float, float]]) -> Float[np.ndarray, "interval 2"]:
    merged: list[tuple[float, float]] = []
    for lower, upper in sorted(pair for pair in intervals if pair[0] <= pair[1]):
        if merged and lower <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(upper, merged[-1][1])
        else:
            merged.append((lower, upper))
    return np.array(merged or [EMPTY_INTERVAL])
