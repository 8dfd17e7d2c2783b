"""Infer the type and the input family of each column, by the rules in docs/circuits/tables.md."""

import collections
import datetime
import decimal
import math
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fnlib.circuits._data.categories import UNREADABLE, is_missing, parse_float, to_label
from fnlib.circuits._data.dataframes import TIME_OBJECTS, Column
from fnlib.circuits._data.identifiers import (
    has_identifier_name,
    holds_addresses,
    is_integer_identifier,
    is_text_identifier,
)
from fnlib.circuits._data.numeric_columns import (
    MAX_CATEGORY_COUNT,
    Histogram,
    choose_origin,
    infer_numeric_column,
)
from fnlib.circuits._data.parsing import SECONDS_PER_UNIT, is_placeholder, parse_time, to_numbers
from fnlib.circuits._model.schema import ColumnType, Variable
from fnlib.circuits._nodes.discrete import Bernoulli, Categorical
from fnlib.circuits._nodes.gaussian import Gaussian
from fnlib.circuits._nodes.inputs import Input

_MAX_NUMERIC_LABEL_COUNT = 16
_MIN_ROWS_PER_NUMERIC_LABEL = 20
# A real column must span this many representable floats.
_MIN_FLOAT_COUNT = 256

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# Formats whose meaning depends on a locale, such as 01/02/2024 and 1.234,5.
_AMBIGUOUS_FORMATS = {
    "dates": re.compile(
        rf"(\d\d?[/.-]\d\d?[/.-]\d{{2,4}}|\d{{4}}[/.-]\d\d?([/.-]\d\d?)?|\d\d?:\d\d(:\d\d)?"
        rf"|(\w+,? )?(\d\d?\.?[ -]{_MONTH}|{_MONTH}\.?[ -]\d\d?),?[ -]\d{{2,4}})([ T,].*)?",
        re.IGNORECASE,
    ),
    "numbers": re.compile(
        r"([<>≤≥~]=?\s?)?[-+(\N{MINUS SIGN}]?[$€£¥]?\s?-?\d[\d,.'\s]*(%|\)|[$€£¥]|\s[a-zA-Z]+)?-?"
    ),
}


class ColumnValues(NamedTuple):
    """A column's type and distinct values, from which its family is chosen."""

    variable: Variable
    histogram: Histogram | None = None
    """None for labels and identifiers."""

    @property
    def is_integer(self) -> bool:
        if self.histogram is None or self.variable.type != "number":
            return False
        values = self.histogram.values
        return bool(((np.floor(values) == values) & (np.abs(values) <= 2**53)).all())


def summarize_column(
    name: Hashable, column: Column, validation: Column | None, family: Input | None
) -> ColumnValues:
    """Determine what `column` holds. The numbers in `validation` count, but its labels do not.

    Raises:
        ValueError: If the column is complex, has an infinite value, or is ambiguous text.
    """
    values = column.values
    variable = Variable(name, "number", dtype=column.dtype, time_zone=column.time_zone)
    if values.dtype.kind == "c":
        raise ValueError(f"Column {name!r} must hold real numbers, got dtype {values.dtype}.")
    if values.dtype == bool and column.dtype:
        return ColumnValues(variable._replace(type="category", categories=(False, True)))
    if values.dtype.kind in "mM":
        variable = variable._replace(type="duration" if values.dtype.kind == "m" else "datetime")
    elif values.dtype == object:
        variable = _classify_objects(variable, column, family)
    if variable.type in ("category", "identifier"):
        return ColumnValues(variable)

    numbers = np.asarray(to_numbers(values, variable.type), float)
    if np.isinf(numbers).any():
        value = values[np.isinf(numbers)][0]
        raise ValueError(f"Column {name!r} has the value {value}, but it must be finite.")
    if values.dtype == np.float32:  # The shortest decimals, so that 0.1 is on the grid of 0.1.
        distinct, indices = np.unique(values, return_inverse=True)
        if len(distinct) <= 2**16:
            numbers = distinct.astype(str).astype(float)[indices]
    if validation is not None:
        numbers = np.append(
            numbers, np.asarray(to_numbers(validation.values, variable.type), float)
        )
    histogram = Histogram(*np.unique(numbers[np.isfinite(numbers)], return_counts=True))
    day = SECONDS_PER_UNIT["date"]
    if (
        variable.type == "datetime"
        and not variable.time_zone
        and not (histogram.values % day).any()
    ):
        variable, histogram = (
            variable._replace(type="date"),
            histogram._replace(values=histogram.values / day),
        )
    summary = ColumnValues(variable, histogram)
    if (
        family is None
        and column.dtype
        and summary.is_integer
        and is_integer_identifier(name, histogram)
    ):
        return ColumnValues(variable._replace(type="identifier", dtype=None))
    return summary


def choose_family(
    column: ColumnValues, family: Input | None, *, is_frame: bool, prefer_discrete: bool
) -> tuple[Variable, Input]:
    """Complete the variable of `column`, and choose its family unless `family` is given."""
    variable, histogram = column
    if variable.type == "identifier":
        return variable, Categorical(1)
    if histogram is None:
        count = len(variable.categories or ())
        if family is not None and family.states != count:
            raise ValueError(
                f"Column {variable.name!r} has {count} labels, so its input must have {count} "
                f"states, got {family}."
            )
        return variable, family or create_discrete_family(count)
    if family is not None:
        if family.states is None:
            _check_precision(variable, histogram.values)
        is_plain = variable.type == "number" and variable.dtype is not None
        return variable._replace(type=None) if is_plain else variable, family
    if not len(histogram.values):
        raise ValueError(f"Column {variable.name!r} has no value in any row. Drop it.")
    if labels := _choose_numeric_labels(column, is_frame, prefer_discrete):
        categories = None if labels == tuple(range(len(labels))) else labels
        return variable._replace(categories=categories), create_discrete_family(len(labels))
    variable, family = infer_numeric_column(variable, histogram)
    assert variable.range is not None
    _check_precision(variable, np.array([variable.range.minimum, variable.range.maximum]))
    return variable, family


def choose_plain_gaussian(column: ColumnValues) -> tuple[Variable, Input]:
    """Model a real column of a wide array by the family that all such columns share."""
    variable, histogram = column
    assert histogram is not None
    origin = choose_origin(histogram, None) if len(histogram.values) > 1 else 0.0
    variable = variable._replace(type="number" if origin else None, origin=origin)
    _check_precision(variable, histogram.values)
    return variable, Gaussian()


def create_discrete_family(state_count: int) -> Input:
    return Bernoulli() if state_count == 2 else Categorical(state_count)


def _classify_objects(variable: Variable, column: Column, family: Input | None) -> Variable:
    """Set the type of a column of Python objects, and its categories if it holds labels."""
    try:
        counts = collections.Counter(column.values.tolist())
    except TypeError:
        value = next(cell for cell in column.values if not isinstance(cell, Hashable))
        raise ValueError(f"Column {variable.name!r} must hold scalars, got {value!r}.") from None
    counts = {cell: count for cell, count in counts.items() if not is_missing(cell)}
    declared = column.declared_categories
    if declared is None and counts and all(isinstance(cell, bool | np.bool_) for cell in counts):
        declared = (False, True)
    has_text = any(isinstance(cell, str) for cell in counts)
    keeps_labels = has_text and family is not None and family.states is not None
    if declared is None and not keeps_labels:
        column_type = _find_scalar_type(variable.name, counts, must_parse=family is not None)
        if column_type == "number":
            return variable._replace(dtype=None)
        if column_type:
            times = (parse_time(cell) if isinstance(cell, str) else cell for cell in counts)
            is_aware = any(getattr(time, "tzinfo", None) for time in times)
            dtype = TIME_OBJECTS if column.dtype == "object" and not has_text else column.dtype
            time_zone = "UTC" if is_aware else None
            return variable._replace(type=column_type, dtype=dtype, time_zone=time_zone)
    if family is None and is_text_identifier(variable.name, counts):
        return variable._replace(type="identifier", dtype=None)
    if declared is None:
        labels = sorted(set(map(to_label, counts)), key=lambda x: (isinstance(x, str), x))
    else:
        labels = list(dict.fromkeys(map(to_label, declared)))
    if not labels:
        raise ValueError(f"Column {variable.name!r} has no value in any row. Drop it.")
    return variable._replace(type="category", categories=tuple(labels))


def _find_scalar_type(
    name: Hashable, counts: dict[Any, int], must_parse: bool
) -> ColumnType | None:
    """Return the type of cells that are numbers or times, or None for labels."""
    cells = [cell for cell in counts if not is_placeholder(cell)]
    has_placeholders, has_many = len(cells) < len(counts), len(cells) > MAX_CATEGORY_COUNT
    if not cells:
        return None if counts else "number"
    types = list(map(_get_cell_type, cells))
    majority_type, count = collections.Counter(types).most_common(1)[0]
    if majority_type and count == len(cells):
        # A few codes such as "1", "2" and "3" remain text.
        is_code = majority_type == "number" and all(isinstance(cell, str) for cell in cells)
        return (
            None if is_code and not (has_many or has_placeholders or must_parse) else majority_type
        )
    if not has_many:
        return None
    if isinstance(cells[0], datetime.time) or type(cells[0]).__name__ == "Period":
        raise ValueError(
            f"Column {name!r} has values such as {cells[0]!r}, but expected dates, datetimes or "
            "durations. Convert the column to one of these, or declare it as categorical."
        )
    row_counts = np.array([counts[cell] for cell in cells])
    row_fraction = np.average([t == majority_type for t in types], weights=row_counts)
    is_mostly_typed = count > MAX_CATEGORY_COUNT and row_fraction >= 0.9
    if majority_type and (count >= 0.9 * len(cells) or is_mostly_typed):
        value = next(cell for cell, t in zip(cells, types, strict=True) if t != majority_type)
        if not _has_leading_zero(value):
            expected = "a number" if majority_type == "number" else "a date in ISO 8601 format"
            raise ValueError(
                f"Column {name!r} has the value {value!r}, but expected {expected} as in its other "
                "rows. Correct it, replace it with NaN, or declare the column as categorical."
            )
    if has_identifier_name(name) or holds_addresses(cells) or any(map(_has_leading_zero, cells)):
        return None
    texts = [
        cell.strip()
        for cell, t in zip(cells, types, strict=True)
        if not t and isinstance(cell, str)
    ]
    for description, pattern in _AMBIGUOUS_FORMATS.items():
        matches = list(filter(pattern.fullmatch, texts))
        if matches and len(matches) + len(cells) - len(texts) >= 0.9 * len(cells):
            raise ValueError(
                f"Column {name!r} holds {description} as text such as {matches[0]!r}, whose format "
                "is ambiguous. Parse the column first, or declare it as categorical."
            )
    return None


def _get_cell_type(cell: Any) -> ColumnType | None:
    if isinstance(cell, datetime.date | np.datetime64):
        return "datetime"
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        return "duration"
    if not isinstance(cell, str):
        return "number" if isinstance(cell, int | float | decimal.Decimal | np.number) else None
    if parse_float(cell) != UNREADABLE:
        return None if _has_leading_zero(cell) or "_" in cell else "number"
    return "datetime" if parse_time(cell) else None


def _has_leading_zero(cell: Any) -> bool:
    """Return whether `cell` is a code such as the postal code "02134"."""
    return isinstance(cell, str) and len(cell) > 1 and cell[0] == "0" and cell.isdigit()


def _choose_numeric_labels(
    column: ColumnValues, is_frame: bool, prefer_discrete: bool
) -> tuple[int | float, ...]:
    """Return the categories of a numeric column with few values, or () for a measurement."""
    assert column.histogram is not None
    values, counts = column.histogram
    is_small = column.is_integer and values[0] >= 0 and values[-1] < MAX_CATEGORY_COUNT
    is_repeated = len(values) <= min(
        _MAX_NUMERIC_LABEL_COUNT, counts.sum() / _MIN_ROWS_PER_NUMERIC_LABEL
    )
    # Values that occur once suggest that further values will occur, as in a column of prices.
    is_repeated = is_repeated and (is_small or (counts == 1).sum() < 2)
    if column.variable.type != "number" and len(values) > 1:
        return ()
    # A count has a smooth histogram, and its neighboring values should share their statistics.
    if len(values) > 8 and not prefer_discrete:
        centered = np.log(counts) - np.log(counts).mean()
        if centered[1:] @ centered[:-1] > 0.65 * (centered @ centered) > 0:
            return ()
    is_dense = is_small and values[0] == 0 and 2 * len(values) > values[-1]
    if is_small and values[-1] <= 1 and (len(values) == 2 or not is_frame):
        return (0, 1)
    if (is_repeated or len(values) == 1) and not (is_dense and values[-1] > 0):
        return tuple(map(int, values)) if column.is_integer else tuple(values.tolist())
    if is_small:
        return tuple(range(int(values[0]) if is_frame else 0, int(values[-1]) + 1))
    return ()


def _check_precision(variable: Variable, values: np.ndarray) -> None:
    """Raise if the default float dtype cannot represent the variance of `values`."""
    info, magnitude = (
        jnp.finfo(jnp.result_type(float)),
        np.abs(values - variable.origin).max(initial=0),
    )
    spread = np.ptp(values) if len(values) > 1 else magnitude or 1.0
    min_spread = max(_MIN_FLOAT_COUNT * float(info.eps) * magnitude, 1e3 * math.sqrt(info.tiny))
    if spread < min_spread or magnitude > 1e-3 * math.sqrt(info.max):
        raise ValueError(
            f"Column {variable.name!r} ranges from {values[0]:.12g} to {values[-1]:.12g}, which "
            f"{info.dtype} cannot model. Shift and scale it, or set jax_enable_x64."
        )
