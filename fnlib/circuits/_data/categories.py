"""Map between labels and the codes 0, 1, 2, ... of a categorical variable."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fnlib.circuits._model.circuit import Circuit, get_variables
from fnlib.circuits._model.schema import Categories, Label

UNKNOWN = -1
"""The code of a label that is not among a variable's categories."""
UNREADABLE = math.inf
"""Replaces a cell that has the wrong type for its variable. It is invalid for every family."""


def to_label(value: Any) -> Label:
    """Convert `value` to a type that JSON can store. Other objects become their text."""
    if isinstance(value, np.floating):
        return float(str(value))  # The shortest decimal, so that float32 0.1 equals 0.1.
    if isinstance(value, np.integer | np.bool_ | np.str_):
        return value.item()
    return value if isinstance(value, str | int | float) else str(value)


def to_name_key(name: Hashable) -> Hashable:
    """Convert a column name to the form in which it is saved and compared."""
    if isinstance(name, tuple):
        return tuple(map(to_name_key, name))
    return None if name is None else to_label(name)


def is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ in ("NAType", "NaTType") or cell != cell


def has_text(categories: Categories | None) -> bool:
    return any(isinstance(label, str) for label in categories or ())


def get_categories(circuit: Circuit) -> list[Categories | None]:
    return [variable.categories for variable in get_variables(circuit)]


def map_cells(convert: Callable[[Any], float], cells: np.ndarray) -> Float[np.ndarray, "..."]:
    """Apply `convert` once to each distinct cell of an object array. Missing cells give NaN."""
    convert_cached = functools.cache(lambda cell: math.nan if is_missing(cell) else convert(cell))
    results = (
        convert_cached(cell) if isinstance(cell, Hashable) else UNREADABLE for cell in cells.flat
    )
    return np.fromiter(results, float, cells.size).reshape(cells.shape)


def encode_labels(categories: Categories, cells: np.ndarray) -> Float[np.ndarray, "..."]:
    """Return the code of each cell of an object array, or `UNKNOWN` or `UNREADABLE`."""
    codes = {label: code for code, label in enumerate(categories)}

    def find_code(cell: Any) -> float:
        label = to_label(cell)
        if label in codes or isinstance(label, str):
            return codes.get(label, UNKNOWN)
        return float(encode_numeric_labels(np, categories, np.array(float(label))))

    return map_cells(find_code, cells)


def encode_numeric_labels(xp: Any, categories: Categories, x: Any) -> Any:
    """Return the code of the label that each number in `x` equals: 1 matches both 1 and "1".

    A number is never read as the index of a text label. `xp` is `numpy` or `jax.numpy`.
    """
    labels, codes = _sort_numeric_labels(categories)
    if not len(labels):
        return xp.where(xp.isnan(x), xp.nan, UNREADABLE)
    labels = xp.asarray(labels.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else float))
    index = xp.minimum(xp.searchsorted(labels, x), len(labels) - 1)
    matches = xp.where(labels[index] == x, xp.asarray(codes)[index], UNKNOWN)
    return xp.where(xp.isfinite(x), matches, x)


@functools.lru_cache(maxsize=1024)
def _sort_numeric_labels(categories: Categories) -> tuple[np.ndarray, np.ndarray]:
    """Return the finite numbers that labels spell, in increasing order, and their codes."""
    numbers = np.array([parse_float(label) for label in categories])
    codes = np.flatnonzero(np.isfinite(numbers))
    # A float32 cell may have been widened to float64, for example in a row of a DataFrame.
    fractional = codes[numbers[codes] % 1 != 0]
    numbers = np.append(numbers[codes], numbers[fractional].astype(np.float32))
    order = np.argsort(numbers, kind="stable")
    return numbers[order], np.append(codes, fractional)[order].astype(np.int32)


def parse_float(cell: Any) -> float:
    """Return `cell` as a float, or `UNREADABLE`."""
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return UNREADABLE


def is_recoded(categories: Categories | None) -> bool:
    """Return whether some label differs from its code."""
    return bool(categories) and categories != tuple(range(len(categories)))


def get_numeric_categories(circuit: Circuit) -> dict[int, np.ndarray]:
    """Return the labels of each variable that has numeric labels other than its codes."""
    return {
        index: np.array([np.nan if isinstance(label, str) else label for label in labels], float)
        for index, labels in enumerate(circuit.levels or ())
        if labels and is_recoded(labels) and not all(isinstance(label, str) for label in labels)
    }


def get_category_values(circuit: Circuit) -> Float[np.ndarray, "variable state"]:
    """Return the number that each code represents, or NaN for a variable with text labels."""
    state_counts = circuit.plan.network.state_counts
    codes = np.arange(max(1, state_counts.max()), dtype=float)
    values = np.broadcast_to(codes, (len(state_counts), len(codes)))
    if circuit.levels is None:
        return values
    values = values.copy()
    for row, categories in zip(values, circuit.levels, strict=True):
        if categories:
            row[: len(categories)] = np.nan if has_text(categories) else categories
    return values


def check_label_precision(circuit: Circuit, dtype: np.dtype) -> None:
    """Raise if `dtype` cannot represent the numeric labels of `circuit` exactly."""
    for index, labels in get_numeric_categories(circuit).items():
        if (np.abs(labels) >= 2.0 ** (jnp.finfo(dtype).nmant + 1)).any():
            raise ValueError(
                f"Variable {index} has labels such as {np.nanmax(np.abs(labels)):.0f}, which "
                f"{dtype} cannot distinguish. Call this outside jit, or set jax_enable_x64."
            )


def decode_numbers(circuit: Circuit, x: Float[Array, "*batch variable"]) -> Array:
    """Replace the codes of numeric labels in `x` with the labels."""
    for index, labels in get_numeric_categories(circuit).items():
        codes = x[..., index]
        values = jnp.asarray(labels.astype(x.dtype))[codes.astype(jnp.int32)]
        x = x.at[..., index].set(jnp.where(jnp.isnan(codes), jnp.nan, values))
    return x
