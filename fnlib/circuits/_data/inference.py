"""Infer a schema and input families from data."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, Real

from fnlib.circuits._data.categories import to_name_key
from fnlib.circuits._data.column_types import (
    ColumnValues,
    choose_family,
    choose_plain_gaussian,
    create_discrete_family,
    summarize_column,
)
from fnlib.circuits._data.containers import Data, stack_masked_rows
from fnlib.circuits._data.dataframes import Column, to_named_columns, to_numpy
from fnlib.circuits._data.encoding import Table
from fnlib.circuits._data.numeric_columns import MAX_CATEGORY_COUNT
from fnlib.circuits._graphs.regions import Region, RegionGraph
from fnlib.circuits._model.build import InputFamilies, build, to_family_list
from fnlib.circuits._model.circuit import Circuit, get_variables, replace_schema
from fnlib.circuits._model.schema import Schema, Variable
from fnlib.circuits._nodes.gaussian import Gaussian
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import Product

type EncodedRows = Real[np.ndarray, "row variable"]

_PIXEL_STATE_COUNT = 256
# The real columns of an array that is at least this wide share one family, and so one fold.
_MIN_WIDE_COLUMN_COUNT = 64


class _ColumnReader(NamedTuple):
    point_shape: tuple[int, ...]
    names: Sequence[Hashable]
    read_column: Callable[[Any], Column]
    has_names: bool
    library: str | None


def create_schema_circuit(
    data: Data,
    inputs: InputFamilies | None = None,
    validation: Data | None = None,
    *,
    prefer_discrete: bool = False,
    copy_counts: Int[np.ndarray, " row"] | None = None,
) -> Circuit:
    """Create the smallest circuit that has the schema and the input families of `data`.

    Args:
        data: A table, or an array of rows or images.
        inputs: Families as in `build`, but a mapping may omit columns. The others are inferred.
        validation: More rows, whose numbers count towards the inference. Their labels do not.
        prefer_discrete: Whether small counts are categories even if their histogram is smooth.
        copy_counts: How often each row of `data` counts.
    """
    reader = _create_reader(data)
    other = None if validation is None else _create_reader(validation)
    other_names = _match_validation_columns(reader, other)
    requested = get_requested_families(inputs, reader.names)
    is_image, is_frame = len(reader.point_shape) > 1, reader.has_names

    def summarize(name: Hashable, family: Input | None) -> ColumnValues:
        extra = other.read_column(other_names[name]) if other and name in other_names else None
        column = reader.read_column(name)
        if copy_counts is not None:
            column = column._replace(values=column.values.repeat(copy_counts))
        return summarize_column(name, column, extra, family)

    # The histograms of continuous columns are as large as the data, so they are not all retained.
    pixel_family = _choose_pixel_family(map(summarize, reader.names, requested), is_image, is_frame)
    is_wide = not is_frame and len(reader.names) >= _MIN_WIDE_COLUMN_COUNT
    variables, families = [], []
    for name, family in zip(reader.names, requested, strict=True):
        column = summarize(name, family)
        if family is None and pixel_family is not None and pixel_family.states:
            variable, family = column.variable._replace(type=None), pixel_family
        elif family is None and (pixel_family or (is_wide and _is_measurement(column))):
            variable, family = choose_plain_gaussian(column)
        else:
            variable, family = choose_family(
                column, family, is_frame=is_frame, prefer_discrete=prefer_discrete
            )
        variables.append(variable if is_frame else variable._replace(name=None))
        families.append(family)
    circuit = _build_factorized_circuit(reader.point_shape, families)
    if not is_frame and all(variable == Variable() for variable in variables):
        return circuit
    return replace_schema(circuit, Schema(tuple(variables), is_frame, reader.library))


def count_rows(data: Data) -> int:
    reader = _create_reader(data)
    return len(reader.read_column(reader.names[0]).values)


def generate_distinct_counts(data: Data) -> Iterator[int]:
    """Yield the number of distinct values of each column."""
    reader = _create_reader(data)
    for name in reader.names:
        yield len(set(map(str, reader.read_column(name).values.tolist())))


def select_variables(template: Circuit, variables: Sequence[int]) -> Circuit:
    """Return the schema circuit of some `variables` of the table that `template` describes."""
    families, records = template.plan.network.families, get_variables(template)
    circuit = _build_factorized_circuit((len(variables),), [families[v] for v in variables])
    return replace_schema(circuit, Schema(tuple(records[v] for v in variables)))


def _build_factorized_circuit(shape: tuple[int, ...], families: Sequence[Input]) -> Circuit:
    graph = RegionGraph(shape, (Region(tuple(range(len(families)))),))
    return build(graph, families, Product(), units=1, key=jax.random.key(0))


def encode_rows(circuit: Circuit, data: Data) -> EncodedRows:
    """Encode and validate all rows of `data`, in the smallest dtype that holds them."""
    table, state_counts = Table(circuit, data), circuit.plan.network.state_counts
    rows = np.empty((len(table), len(state_counts)), table.dtype)
    for indices in table.split_rows():
        rows[indices] = table.read(indices)
    if rows.dtype.kind == "f" and state_counts.all() and not np.isnan(rows).any():
        return rows.astype(np.min_scalar_type(state_counts.max() - 1))
    return rows


def _create_reader(data: Data) -> _ColumnReader:
    if named := to_named_columns(data):
        shape = (*named.batch_shape, len(named.names))
        reader = _ColumnReader(shape[1:], named.names, named.read_column, True, named.library)
    else:
        data = stack_masked_rows(data)
        array = to_numpy(data)
        array = (
            array.astype(np.float32) if array.dtype.kind == "V" and not array.dtype.names else array
        )
        if np.ma.is_masked(data):
            array = np.where(np.ma.getmaskarray(data), np.nan, array)
        shape = array.shape
        rows = array.reshape(len(array), -1) if array.ndim > 1 and array.size else np.empty((0, 0))
        columns = dict(enumerate(map(Column, rows.T)))
        reader = _ColumnReader(shape[1:], list(columns), columns.__getitem__, False, None)
    if len(shape) < 2 or 0 in shape:
        raise ValueError(
            "The data must be a table or an array with rows and columns, got a "
            f"{type(data).__name__} of shape {shape}."
        )
    return reader


def _match_validation_columns(
    reader: _ColumnReader, validation: _ColumnReader | None
) -> dict[Hashable, Hashable]:
    """Return each column's name in `validation`. A mismatch raises later, when it is encoded."""
    if validation is None:
        return {}
    if reader.has_names and validation.has_names and set(validation.names) <= set(reader.names):
        return {name: name for name in validation.names}
    is_aligned = len(reader.names) == len(validation.names)
    return dict(zip(reader.names, validation.names, strict=True)) if is_aligned else {}


def get_requested_families(
    inputs: InputFamilies | None, names: Sequence[Hashable]
) -> Sequence[Input | None]:
    """Return the family that `inputs` gives to each column, or None."""
    if not isinstance(inputs, Mapping):
        return [None] * len(names) if inputs is None else to_family_list(inputs, len(names))
    keys = list(map(to_name_key, names))
    families = dict(zip(map(to_name_key, inputs), to_family_list(inputs, len(inputs)), strict=True))
    if unknown := [key for key in families if key not in keys]:
        raise ValueError(f"inputs names the column {unknown[0]!r}, which the data does not have.")
    return [families.get(key) for key in keys]


def _choose_pixel_family(
    columns: Iterable[ColumnValues], is_image: bool, is_frame: bool
) -> Input | None:
    """Return one family for all columns, if they share a scale that each may only partly use."""
    maxima = []
    for column in columns:
        if column.histogram is None or column.variable.type != "number":
            return None
        values = column.histogram.values
        if not column.is_integer or (values < 0).any() or (values >= _PIXEL_STATE_COUNT).any():
            return Gaussian() if is_image else None
        maxima.append(values.max(initial=0))
    top = int(max(maxima))
    is_shared = len(maxima) >= MAX_CATEGORY_COUNT and np.mean(np.array(maxima) >= 0.9 * top) >= 0.5
    if not (is_image or (is_shared and (top >= MAX_CATEGORY_COUNT or not is_frame))):
        return None
    return create_discrete_family(
        _PIXEL_STATE_COUNT if top >= _PIXEL_STATE_COUNT // 2 else max(2, top + 1)
    )


def _is_measurement(column: ColumnValues) -> bool:
    """Return whether a column of a wide array is real. A constant is likely an image border."""
    if column.histogram is None or column.variable.type != "number":
        return False
    count = len(column.histogram.values)
    return count > 0 and (not column.is_integer or count == 1 or count > MAX_CATEGORY_COUNT)
