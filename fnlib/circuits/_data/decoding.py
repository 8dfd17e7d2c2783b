"""Convert the results of queries to the form in which the data was passed."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from fnlib.circuits._data.categories import (
    UNKNOWN,
    check_label_precision,
    decode_numbers,
    get_numeric_categories,
    has_text,
)
from fnlib.circuits._data.containers import (
    Data,
    flatten_rows,
    get_batch_shape,
    get_result_order,
    is_traced,
)
from fnlib.circuits._data.dataframes import (
    ColumnUpdate,
    FrameColumns,
    RecordColumns,
    create_frame,
    find_library,
    to_named_columns,
    to_numpy,
)
from fnlib.circuits._data.encoding import compute_dtype, compute_outlier_log_prob
from fnlib.circuits._data.outliers import get_column_limits
from fnlib.circuits._data.parsing import SECONDS_PER_UNIT, to_numbers, to_times
from fnlib.circuits._model.circuit import Circuit, get_variables
from fnlib.circuits._model.schema import Variable
from fnlib.circuits._nodes.inputs import Input
from fnlib.tuning import format_bytes, free_memory

type Cells = Float[Array, "*batch variable"]

# Querying the free memory takes longer than computing a result below this size.
_MIN_CHECKED_BYTES = 2**26


def check_evidence(log_evidence: Float[Array, "*batch"], results: PyTree) -> PyTree:
    """Return `results`, which are undefined for a row of probability zero.

    Raises:
        ValueError: If a row is impossible. Under `jit`, its results are NaN instead.
    """
    if is_traced(log_evidence):

        def mask_with_nan(result: Array) -> Array:
            axes = range(log_evidence.ndim, result.ndim)
            return jnp.where(jnp.expand_dims(log_evidence, axes) > -jnp.inf, result, jnp.nan)

        return jax.tree.map(mask_with_nan, results)
    if len(impossible_rows := np.flatnonzero(np.asarray(log_evidence) == -np.inf)):
        raise ValueError(
            f"Row {impossible_rows[0]} has probability zero, so it cannot be conditioned on. "
            "Drop the rows whose log_prob is -inf, or train with smoothing."
        )
    return results


def add_outlier_log_prob(circuit: Circuit, x: Data, observed: Data | None, values: Array) -> Array:
    """Add the log-probability of the outliers of each row of `x` to each of its outputs."""
    log_prob = compute_outlier_log_prob(circuit, x, observed)
    if log_prob is None:
        return values
    return values + (log_prob if circuit.outputs == 1 else log_prob[..., None])


def check_result_size(circuit: Circuit, x: Data, values_per_row: int) -> None:
    """Raise if a result with `values_per_row` numbers for each row of `x` would not fit memory."""
    named = None if is_traced(x) else to_named_columns(x)
    cell_count = math.prod(getattr(x, "shape", ()))
    row_count = math.prod(named.batch_shape) if named else cell_count // circuit.graph.variables
    size = row_count * values_per_row * compute_dtype(circuit).itemsize
    if size > _MIN_CHECKED_BYTES and 2 * size > free_memory():
        raise ValueError(
            f"The result for {row_count:,} rows needs up to {format_bytes(2 * size)}, but only "
            f"{format_bytes(free_memory())} is free. Query fewer rows at a time."
        )


def decode_statistic(
    circuit: Circuit, x: Data, values: Any, *, is_location: bool, has_origin: bool = False
) -> Data:
    """Return one number for each cell of `x`, in the form of `x`.

    Args:
        circuit: The circuit that was queried.
        x: The data of the query.
        values: The statistic. Categorical variables are in the units of their labels.
        is_location: Whether it is a value of its column, like a mean, and not a spread.
        has_origin: Whether each column's origin has already been added to such a value.
    """
    limits, variables = get_column_limits(circuit.schema), get_variables(circuit)
    named = _get_matching_columns(x, values)
    result: Any = values if is_traced(values) or not (named or limits) else np.asarray(values)
    if limits:
        xp: Any = jnp if is_traced(values) else np
        if is_location and not has_origin and limits.origin.any():
            result = result + limits.origin
        result = xp.where(limits.is_identifier, np.nan, result)
    if not named:
        return _reshape_like(circuit, x, result)

    def to_update(index: int) -> ColumnUpdate:
        variable, column = variables[index], np.asarray(result[..., index])
        if is_location and variable.type in SECONDS_PER_UNIT:
            time_zone = Variable(time_zone=variable.time_zone)
            return ColumnUpdate(to_times(column, variable.type), variable=time_zone)
        return ColumnUpdate(column)

    names = _get_result_names(circuit, x, named)
    return named.update_columns({name: to_update(index) for index, name in names.items()})


def decode_quantiles(circuit: Circuit, x: Data, values: Cells) -> Data:
    """Return quantiles in the form of `x`, on the grid of each column."""
    if is_traced(values) or get_column_limits(circuit.schema) is None:
        return decode_statistic(circuit, x, values, is_location=True)
    columns, state_counts = np.array(values, float), circuit.plan.network.state_counts
    for index, variable in enumerate(get_variables(circuit)):
        if not state_counts[index]:
            columns[..., index] = _decode_reals(np, variable, columns[..., index])
    return decode_statistic(circuit, x, columns, is_location=True, has_origin=True)


def fill_missing_cells(
    circuit: Circuit, x: Data, observed: Data | None, values: Cells, is_filled: Cells
) -> Data:
    """Return `x` with `values` where `is_filled` is positive. Other cells keep all their digits."""
    limits, is_real = get_column_limits(circuit.schema), circuit.plan.network.state_counts == 0
    named = _get_matching_columns(x, values)
    is_plain = not circuit.levels and not limits and (isinstance(x, jax.Array) or not is_real.any())
    if not named and (is_plain or (is_traced(values) and not limits)):
        return _reshape_like(circuit, x, _decode_array(circuit, values))

    xp: Any = jnp if is_traced(values) else np
    is_missing = xp.asarray(is_filled) > 0
    if limits:
        is_missing = is_missing & ~limits.is_identifier
        outlier_log_prob = compute_outlier_log_prob(circuit, x, observed, per_cell=True)
        is_missing = (
            is_missing if outlier_log_prob is None else is_missing & (outlier_log_prob == 0)
        )
    if named:
        names = _get_result_names(circuit, x, named)
        return _fill_named_columns(circuit, named, names, np.asarray(values), is_missing)
    if is_traced(values):
        decoded = _decode_array(circuit, values)
        if is_traced(x) or isinstance(x, jax.Array):
            cells = flatten_rows(circuit, jnp.asarray(x), "The data")
            decoded = jnp.where(is_missing | jnp.isnan(values), decoded, cells).astype(
                decoded.dtype
            )
        return _reshape_like(circuit, x, decoded)
    return _reshape_like(circuit, x, _fill_array(circuit, x, np.asarray(values), is_missing))


def decode_samples(circuit: Circuit, values: Cells) -> Data:
    """Return complete rows as a table if the circuit has column names, or else as an array."""
    schema = circuit.schema
    if is_traced(values) or schema is None:
        return _decode_array(circuit, values)
    if not (schema.names or schema.categories) and circuit.plan.network.state_counts.all():
        return _decode_array(circuit, values)
    columns = _decode_columns(circuit, np.asarray(values))
    if not (schema.names and (library := find_library(schema.library))):
        return _stack_columns(columns)
    pairs = zip(schema.variables, columns, strict=True)
    return create_frame(library, {v.name: ColumnUpdate(c, variable=v) for v, c in pairs})


def describe_variable(variable: Variable, family: Input) -> str:
    """Describe how a column is read, such as "number, 0.5 to 30, resolution 0.5"."""
    if variable.type is None:
        return repr(family)
    if variable.type == "identifier":
        return "identifier, not modelled"
    parts = [variable.type]

    def format_value(value: float) -> str:
        is_time = variable.type in SECONDS_PER_UNIT
        return str(to_times(np.array(value), variable.type).item()) if is_time else f"{value:.10g}"

    if family.states:
        parts.append(f"{family.states} values" if family.states > 1 else "constant")
    if variable.range:
        parts.append(
            f"{format_value(variable.range.lower)} to {format_value(variable.range.upper)}"
        )
        parts += [f"resolution {variable.resolution:g}"] if variable.resolution else []
        if points := variable.range.point_masses:
            parts.append(f"point masses at {' '.join(map(format_value, points))}")
    return ", ".join(parts)


def _get_matching_columns(x: Data, values: Cells) -> FrameColumns | RecordColumns | None:
    """Return the named columns of `x`, if they can hold `values`."""
    named = None if is_traced(values) else to_named_columns(x)
    return named if named and named.batch_shape == values.shape[:-1] else None


def _get_result_names(
    circuit: Circuit, x: Data, named: FrameColumns | RecordColumns
) -> dict[int, Hashable]:
    """Return the name of each variable in a result, in the order of the result's columns."""
    order = get_result_order(circuit, x).tolist()
    names = {index: circuit.columns[index] if circuit.columns else index for index in order}
    return names | dict(zip(order, named.names, strict=False))


def _fill_named_columns(
    circuit: Circuit,
    named: FrameColumns | RecordColumns,
    names: dict[int, Hashable],
    values: np.ndarray,
    is_missing: np.ndarray,
) -> Data:
    updates, variables = {}, get_variables(circuit)
    columns = _decode_columns(circuit, values)
    for index, name in names.items():
        update = ColumnUpdate(columns[index], is_missing[..., index], variables[index])
        if name not in named.names:
            updates[name] = update._replace(mask=None)
        elif is_missing[..., index].any():
            updates[name] = update
            if update.variable.type == "number" and isinstance(named, FrameColumns):
                cells = named.read_column(name)
                if cells.values.dtype == object and not cells.declared_categories:
                    # A text column of numbers and placeholders becomes a numeric column.
                    numbers = to_numbers(cells.values, "number")
                    merged = np.where(is_missing[..., index], update.values, numbers)
                    updates[name] = update._replace(values=merged, mask=None)
    return named.update_columns(updates)


def _fill_array(
    circuit: Circuit, x: Data, values: np.ndarray, is_missing: np.ndarray
) -> np.ndarray:
    result = _stack_columns(_decode_columns(circuit, values))
    if to_named_columns(x):  # A mask has repeated the rows, so no table can hold the result.
        return result
    cells = np.broadcast_to(flatten_rows(circuit, to_numpy(x), "The data"), result.shape)
    if cells.dtype == object and get_column_limits(circuit.schema):
        result = result.astype(object)
    is_copied = ~is_missing
    if not get_column_limits(circuit.schema):
        is_copied = is_copied & (circuit.plan.network.state_counts == 0)
    result[is_copied] = cells[is_copied]
    is_float32 = cells.dtype == np.float32 and result.dtype == float
    return (
        result.astype(np.float32) if is_float32 and not get_numeric_categories(circuit) else result
    )


def _decode_columns(circuit: Circuit, values: np.ndarray) -> list[np.ndarray]:
    """Return each variable's labels, integers, floats or times."""
    columns, state_counts = [], circuit.plan.network.state_counts
    for index, variable in enumerate(get_variables(circuit)):
        if variable.type == "identifier":
            columns.append(np.full(values.shape[:-1], None))
            continue
        if not state_counts[index]:
            column = _decode_reals(np, variable, values[..., index].astype(float))
        elif labels := variable.categories:
            dtype = object if has_text(labels) else None
            column = np.array(labels, dtype)[values[..., index].astype(np.int64), ...]
        else:
            column = values[..., index].astype(np.int64)
        is_time = variable.type in SECONDS_PER_UNIT
        columns.append(to_times(column, variable.type) if is_time else np.asarray(column))
    return columns


def _decode_reals(xp: Any, variable: Variable, values: Any) -> Any:
    """Add the origin of `variable`, and restore its resolution and its range."""
    result = values + variable.origin
    if step := variable.resolution:
        # Dividing by a power of ten gives the nearest float to the decimal. Multiplying does not.
        result = (
            xp.round(xp.round(result / step) * step * 1e6) / 1e6
            if step < 1
            else xp.round(result / step) * step
        )
    if variable.range is None:
        return result
    lower, _, _, upper, points = variable.range
    result = xp.clip(result, min((lower, *points)), max((upper, *points)))
    for point in points:
        result = xp.where(values == np.float32(point - variable.origin), point, result)
    return result


def _stack_columns(columns: list[np.ndarray]) -> np.ndarray:
    is_numeric = all(column.dtype.kind in "biuf" for column in columns)
    return np.stack(columns if is_numeric else [column.astype(object) for column in columns], -1)


def _decode_array(circuit: Circuit, values: Cells) -> Array:
    """Decode on the device, where a text label remains its index in `circuit.levels`."""
    state_counts = circuit.plan.network.state_counts
    if state_counts.all() and not get_numeric_categories(circuit):
        return _to_integers(values)
    check_label_precision(circuit, values.dtype)
    for index, variable in enumerate(circuit.schema.variables if circuit.schema else ()):
        if variable.type and not state_counts[index]:
            values = values.at[..., index].set(_decode_reals(jnp, variable, values[..., index]))
    return decode_numbers(circuit, values)


@jax.jit
def _to_integers(values: Cells) -> Array:
    return jnp.where(jnp.isnan(values), UNKNOWN, values).astype(jnp.int32)


def _reshape_like(circuit: Circuit, x: Data, values: Any) -> Any:
    """Give `values` the column order and the point shape of `x`."""
    if not is_traced(x) and to_named_columns(x):
        return values[..., get_result_order(circuit, x)]
    shape = jnp.asarray(x).shape if is_traced(x) else np.shape(x)
    point_shape = shape[len(get_batch_shape(circuit, shape, "The data")) :]
    return values.reshape(*values.shape[:-1], *point_shape)
