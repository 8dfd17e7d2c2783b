"""Convert user data to the rows that a circuit evaluates.

Rows are floats, with NaN for an unobserved value. Complete discrete data stays in small integers,
which are faster to transfer and to evaluate.
"""

import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from fnlib.circuits._data.categories import (
    check_label_precision,
    encode_labels,
    encode_numeric_labels,
    has_text,
    is_recoded,
)
from fnlib.circuits._data.containers import (
    Data,
    broadcast_batch_shapes,
    flatten_rows,
    get_batch_shape,
    is_traced,
    match_columns,
    stack_masked_rows,
    to_mask,
)
from fnlib.circuits._data.dataframes import to_named_columns, to_numpy
from fnlib.circuits._data.outliers import get_column_limits, replace_outliers
from fnlib.circuits._data.parsing import SECONDS_PER_UNIT, to_numbers
from fnlib.circuits._model.circuit import Circuit, get_variables
from fnlib.circuits._model.forward import promote_to_float32
from fnlib.circuits._model.schema import Variable

_CELLS_PER_BATCH = 2**20


class EncodedCells(NamedTuple):
    values: Real[Any, "*batch variable"]
    is_invalid: Bool[Any, "*batch variable"]
    outlier_log_prob: Float[Any, "*batch variable"] | None
    """Negative for each outlier, and 0 elsewhere. None if the circuit has no inferred column."""


def compute_dtype(circuit: Circuit) -> np.dtype:
    """Return the dtype in which `circuit` is evaluated."""
    return promote_to_float32(circuit.dtype)


class Table:
    """Data on the host, which is encoded and validated one batch at a time.

    A numeric array is never copied as a whole, so it may be memory-mapped.
    """

    def __init__(self, circuit: Circuit, x: Data, observed: Data | None = None) -> None:
        self._circuit, x = circuit, stack_masked_rows(x)
        self._state_counts, self._masks = circuit.plan.network.state_counts, []
        # `_array` holds numbers that are not yet encoded. Other data is in `_columns`, by variable.
        self._array, self._columns = None, []
        if named := to_named_columns(x):
            self.batch_shape = named.batch_shape
            names = dict(zip(match_columns(circuit, named), named.names, strict=True))
            self._read_cells = lambda index: (
                named.read_column(names[index]).values if index in names else np.array(np.nan)
            )
        else:
            array = to_numpy(x)
            self.batch_shape = get_batch_shape(circuit, array.shape, "The data")
            self._read_cells = lambda index: flatten_rows(circuit, array, "The data")[..., index]
            if jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu":
                self._array = array
        if self._array is None:
            variables = enumerate(get_variables(circuit))
            self._columns = [encode_column(v, self._read_cells(index)) for index, v in variables]
        if np.ma.is_masked(x):
            self._masks.append(~np.ma.getmaskarray(x))
        if observed is not None:
            self._masks.append(mask := to_mask(circuit, x, observed))
            self.batch_shape = broadcast_batch_shapes(self.batch_shape, mask.shape[:-1], "observed")
        is_compact = not self._masks and self._is_complete_and_discrete()
        self.dtype = _get_compact_dtype(circuit) if is_compact else compute_dtype(circuit)

    def __len__(self) -> int:
        return math.prod(self.batch_shape)

    def encode(self, rows: Int[np.ndarray, " batch"]) -> EncodedCells:
        """Encode the given rows of the flattened batch, without raising for invalid cells."""
        if self._array is None:
            cells = np.stack([self._take_rows(column, rows, ()) for column in self._columns], 1)
        else:
            cells = self._take_points(self._array, rows)
        if cells.dtype.kind in "biu" and self.dtype.kind == "u":
            if cells.min(initial=0) >= 0 and cells.max(initial=0) < self._state_counts.min():
                return EncodedCells(cells.astype(self.dtype), np.zeros(cells.shape, bool), None)
        elif self._array is not None:
            cells = _encode_array_labels(np, self._circuit, cells)
        with np.errstate(over="ignore", invalid="ignore"):
            encoded = _encode_cells(np, self._circuit, cells, self.dtype)
        if not self._masks:
            return encoded
        masks = (self._take_points(mask, rows) for mask in self._masks)
        return _apply_mask(np, encoded, functools.reduce(np.logical_and, masks))

    def read(self, rows: Int[np.ndarray, " batch"]) -> Real[np.ndarray, "batch variable"]:
        """Return the given rows of the flattened batch.

        Raises:
            ValueError: If an observed cell is invalid.
        """
        values, is_invalid, _ = self.encode(rows)
        if is_invalid.any():
            row, variable = np.argwhere(is_invalid)[0].tolist()
            self._raise_invalid_cell(int(rows[row]), variable)
        return values

    def split_rows(self) -> Iterator[Int[np.ndarray, " batch"]]:
        """Yield the row indices in batches of bounded size. There is at least one batch."""
        size = max(1, _CELLS_PER_BATCH // len(self._state_counts))
        for start in range(0, max(1, len(self)), size):
            yield np.arange(start, min(start + size, len(self)))

    def check(self) -> int:
        """Validate all rows, and return their checksum."""
        checksum = 0
        for rows in self.split_rows():
            checksum = zlib.crc32(self.read(rows).tobytes(), checksum)
        return checksum

    def _is_complete_and_discrete(self) -> bool:
        """Return whether the cells are integer codes, none of which becomes unobserved."""
        arrays = self._columns if self._array is None else [self._array]
        if not self._state_counts.all() or any(array.dtype.kind not in "biu" for array in arrays):
            return False
        if any(map(is_recoded, self._circuit.levels or ())):
            return False
        if (limits := get_column_limits(self._circuit.schema)) is None:
            return True
        if self._array is None:
            extremes = np.array([(c.min(initial=0), c.max(initial=0)) for c in self._columns]).T
        else:
            axes = tuple(range(len(self.batch_shape)))
            extremes = [reduce(self._array, axes, initial=0).ravel() for reduce in (np.min, np.max)]
        is_known = (extremes[0] >= 0) & (extremes[1] < self._state_counts)
        return bool((is_known & ~limits.is_identifier).all())

    def _take_points(self, array: np.ndarray, rows: Int[np.ndarray, " batch"]) -> np.ndarray:
        point_shape = array.shape[len(get_batch_shape(self._circuit, array.shape, "The data")) :]
        return self._take_rows(array, rows, point_shape).reshape(len(rows), len(self._state_counts))

    def _take_rows(
        self, array: np.ndarray, rows: Int[np.ndarray, " batch"], point_shape: tuple[int, ...]
    ) -> np.ndarray:
        shape = self.batch_shape or (1,)
        indices = rows if len(shape) == 1 else np.unravel_index(rows, shape)
        return np.broadcast_to(array, shape + point_shape)[indices]

    def _raise_invalid_cell(self, row: int, index: int) -> NoReturn:
        (value,) = self._take_rows(self._read_cells(index), np.array([row]), ())
        columns, shape = self._circuit.columns, self._circuit.graph.shape
        column = repr(columns[index]) if columns else str(index)
        if len(shape) > 1:
            column += f" (pixel {tuple(map(int, np.unravel_index(index, shape)))})"
        text = repr(value) if isinstance(value, str) else str(value)
        variable = get_variables(self._circuit)[index]
        expected = _describe_valid_values(variable, self._state_counts[index], self.dtype)
        raise ValueError(
            f"Column {column} has the value {text} in row {row}, but it must be {expected}. "
            "Mark a missing value with NaN or with observed=."
        ) from None


def encode_traced(
    circuit: Circuit, x: Data, observed: Data | None
) -> tuple[Real[Array, "*batch variable"], Bool[Array, "*batch"]]:
    """Encode traced data like `Table.read`. Also return which rows are invalid."""
    values, is_invalid, _ = _encode_traced_cells(circuit, x, observed)
    return jnp.where(is_invalid, 0, values), is_invalid.any(-1)


def compute_outlier_log_prob(
    circuit: Circuit, x: Data, observed: Data | None, *, per_cell: bool = False
) -> Float[Any, "*batch"] | Float[Any, "*batch variable"] | None:
    """Return the log-probability of each row's outliers, or None if there can be none."""
    if get_column_limits(circuit.schema) is None:
        return None
    if is_traced((x, observed)):
        log_prob = _encode_traced_cells(circuit, x, observed).outlier_log_prob
        return log_prob if log_prob is None or per_cell else log_prob.sum(-1)
    table = Table(circuit, x, observed)
    if table.dtype.kind == "u":
        return None
    batches = (np.asarray(table.encode(rows).outlier_log_prob) for rows in table.split_rows())
    log_prob = np.concatenate([batch if per_cell else batch.sum(-1) for batch in batches])
    return log_prob.reshape(table.batch_shape + log_prob.shape[1:]) if log_prob.any() else None


def _encode_traced_cells(circuit: Circuit, x: Data, observed: Data | None) -> EncodedCells:
    dtype = compute_dtype(circuit)
    if not is_traced(x):
        table = Table(circuit, x)
        shape = (*table.batch_shape, circuit.graph.variables)
        arrays = table.encode(np.arange(len(table)))
        encoded = EncodedCells._make(None if a is None else a.reshape(shape) for a in arrays)
        encoded = encoded._replace(values=encoded.values.astype(dtype))
    elif isinstance(x, dict):
        raise TypeError("Under jit, x must be an array with one column per variable, got a dict.")
    else:
        cells = flatten_rows(circuit, jnp.asarray(x), "The data")
        if jnp.iscomplexobj(cells):
            raise ValueError(f"The data must be real, got dtype {cells.dtype}.")
        is_discrete = circuit.plan.network.state_counts.all() and cells.dtype.kind in "biu"
        if is_discrete and observed is None and get_column_limits(circuit.schema) is None:
            dtype = _get_compact_dtype(circuit)
        cells = cells.astype(
            jnp.promote_types(promote_to_float32(cells.dtype), compute_dtype(circuit))
        )
        check_label_precision(circuit, cells.dtype)
        encoded = _encode_cells(jnp, circuit, _encode_array_labels(jnp, circuit, cells), dtype)
    if observed is None:
        return encoded
    mask = jnp.asarray(to_mask(circuit, x, observed))
    broadcast_batch_shapes(encoded.values.shape[:-1], mask.shape[:-1], "observed")
    encoded = _apply_mask(jnp, encoded, mask != 0)
    return encoded._replace(is_invalid=encoded.is_invalid | ((mask != 0) & (mask != 1)))


def encode_column(variable: Variable, cells: np.ndarray) -> np.ndarray:
    """Convert one column of any dtype to numbers, with labels replaced by their codes."""
    categories = variable.categories
    if variable.type == "identifier":
        return np.array(np.nan)
    is_numeric = cells.dtype.kind in "biuf"
    if categories and not is_numeric and (variable.type == "category" or has_text(categories)):
        cells = cells.astype("datetime64[us]") if cells.dtype.kind == "M" else cells
        return encode_labels(categories, cells.astype(object, copy=False)).astype(np.float32)
    numbers = to_numbers(cells, variable.type)
    if categories and is_recoded(categories):
        return encode_numeric_labels(np, categories, numbers).astype(np.float32)
    return numbers


def _encode_array_labels(xp: Any, circuit: Circuit, cells: Any) -> Any:
    """Replace the numbers that are labels with their codes."""
    recoded = [(i, labels) for i, labels in enumerate(circuit.levels or ()) if is_recoded(labels)]
    if not recoded:
        return cells
    result = cells if xp is jnp else cells.astype(float)
    for index, categories in recoded:
        assert categories is not None
        codes = encode_numeric_labels(xp, categories, cells[..., index])
        if xp is jnp:
            result = result.at[..., index].set(codes)
        else:
            result[..., index] = codes
    return result


def _encode_cells(xp: Any, circuit: Circuit, cells: Any, dtype: np.dtype) -> EncodedCells:
    """Validate numbers and codes, replace outliers, and cast to `dtype`."""
    state_counts, log_prob = circuit.plan.network.state_counts, None
    is_integer = xp.isfinite(cells) & (cells == xp.floor(cells))
    is_valid = (is_integer & (cells >= 0) & (cells < state_counts)) | xp.isnan(cells)
    if limits := get_column_limits(circuit.schema):
        is_unseen = limits.is_inferred & (state_counts > 0) & xp.isfinite(cells) & ~is_valid
        is_valid = is_valid | is_unseen | limits.is_identifier
        cells, log_prob = replace_outliers(xp, limits, cells, is_unseen & ~limits.is_identifier)
        log_prob = log_prob.astype(compute_dtype(circuit))
    values = cells.astype(dtype)
    if not state_counts.all():
        is_valid = is_valid | ((state_counts == 0) & xp.isfinite(values))
    return EncodedCells(values, ~is_valid, log_prob)


def _apply_mask(xp: Any, encoded: EncodedCells, is_observed: Any) -> EncodedCells:
    values, is_invalid, log_prob = encoded
    log_prob = None if log_prob is None else xp.where(is_observed, log_prob, 0)
    return EncodedCells(xp.where(is_observed, values, xp.nan), is_invalid & is_observed, log_prob)


def _get_compact_dtype(circuit: Circuit) -> np.dtype:
    return np.min_scalar_type(circuit.plan.network.state_counts.max() - 1)


def _describe_valid_values(variable: Variable, state_count: int, dtype: np.dtype) -> str:
    if variable.type in SECONDS_PER_UNIT:
        return "a duration" if variable.type == "duration" else "a date or ISO 8601 text"
    if labels := variable.categories:
        examples = ", ".join(map(repr, labels[:8])) + (", ..." if len(labels) > 8 else "")
        return f"a label like those in training ({examples})"
    if state_count:
        return f"an integer from 0 to {state_count - 1}"
    return f"a number that is finite in {dtype}"
