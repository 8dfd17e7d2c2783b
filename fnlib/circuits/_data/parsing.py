"""Convert the cells of numeric and temporal columns to float64, and back."""

import datetime
import math
from typing import Any

import numpy as np
from jaxtyping import Float

from fnlib.circuits._data.categories import UNREADABLE, map_cells, parse_float
from fnlib.circuits._model.schema import ColumnType

SECONDS_PER_UNIT: dict[ColumnType | None, int] = {"date": 86_400, "datetime": 1, "duration": 1}
"""The temporal column types. Dates and datetimes count from 1970-01-01 UTC."""
_PLACEHOLDERS = frozenset(
    [
        "",
        "?",
        "??",
        "-",
        "--",
        "\N{EN DASH}",
        "\N{EM DASH}",
        ".",
        "na",
        "n/a",
        "n.a.",
        "#n/a",
        "<na>",
    ]
) | {"nan", "nat", "null", "none", "nil", "missing", "unknown"}


def is_placeholder(cell: Any) -> bool:
    """Return whether `cell` is text that marks a missing value in a numeric or temporal column."""
    return isinstance(cell, str) and cell.strip().lower() in _PLACEHOLDERS


def parse_time(text: str) -> datetime.datetime | None:
    """Parse an ISO 8601 date or datetime, or return None."""
    try:
        return datetime.datetime.fromisoformat(text.strip())
    except ValueError:
        return None


def to_numbers(values: np.ndarray, column_type: ColumnType | None) -> np.ndarray:
    """Convert a column to numbers, with NaN for missing cells and `UNREADABLE` for invalid ones."""
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind in "mM":
        if column_type not in SECONDS_PER_UNIT or (column_type == "duration") != (
            values.dtype.kind == "m"
        ):
            return np.where(np.isnat(values), np.nan, UNREADABLE)
        elapsed = values if column_type == "duration" else values - np.datetime64(0, "s")
        return elapsed / np.timedelta64(SECONDS_PER_UNIT[column_type], "s")
    return map_cells(lambda cell: _parse_cell(cell, column_type), values.astype(object, copy=False))


def to_times(numbers: Float[np.ndarray, "..."], column_type: ColumnType | None) -> np.ndarray:
    """Invert `to_numbers` for a temporal column."""
    if column_type == "date":
        return np.asarray(np.round(numbers)).astype("datetime64[D]")
    dtype = "timedelta64[us]" if column_type == "duration" else "datetime64[us]"
    return np.asarray(np.round(numbers * 1e6)).astype(dtype)


def _parse_cell(cell: Any, column_type: ColumnType | None) -> float:
    if column_type is not None and is_placeholder(cell):
        return math.nan
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return float(to_numbers(np.array(cell), column_type))
    if column_type == "duration" and isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if column_type not in ("date", "datetime") or not isinstance(cell, str | datetime.date):
        return parse_float(cell)
    time = parse_time(cell) if isinstance(cell, str) else cell
    if time is None:
        return UNREADABLE
    if not isinstance(time, datetime.datetime):
        time = datetime.datetime.combine(time, datetime.time())
    time = time if time.tzinfo else time.replace(tzinfo=datetime.UTC)
    return time.timestamp() / SECONDS_PER_UNIT[column_type]
