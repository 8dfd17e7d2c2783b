"""Match the columns, masks and batch axes of user data to a circuit's variables."""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from fnlib._common import is_integer
from fnlib.circuits._data.categories import to_name_key
from fnlib.circuits._data.dataframes import FrameColumns, RecordColumns, to_named_columns, to_numpy
from fnlib.circuits._model.circuit import Circuit, replace_schema
from fnlib.circuits._model.hmm import dispatch_on_model
from fnlib.circuits._model.schema import merge_schema

Data = Any
"""A NumPy or JAX array, nested lists, a pandas, Polars or Arrow table, a Series or a dict."""


def is_traced(tree: Any) -> bool:
    """Return whether `tree` holds a tracer."""
    # JAX sorts the keys of a dict to flatten it, and column names need not be comparable.
    if isinstance(tree, dict):
        return any(map(is_traced, tree.values()))
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, dict))
    return any(
        is_traced(leaf) if isinstance(leaf, dict) else isinstance(leaf, jax.core.Tracer)
        for leaf in leaves
    )


@dispatch_on_model
def adopt_column_names(circuit: Circuit, data: Data) -> Circuit:
    """Give a circuit without column names those of the table that it is trained on."""
    columns = None if circuit.columns else to_named_columns(data)
    if columns is None or len(columns.names) != circuit.graph.variables:
        return circuit
    schema = merge_schema(circuit.schema, columns.names, circuit.levels, len(columns.names))
    return replace_schema(circuit, schema and dataclasses.replace(schema, library=columns.library))


def stack_masked_rows(data: Data) -> Data:
    """Stack a list of masked arrays, whose masks `np.asarray` would drop."""
    is_masked = isinstance(data, list | tuple) and any(map(np.ma.is_masked, data))
    return np.ma.stack(data) if is_masked else data


def find_variables(circuit: Circuit, names: Iterable[Hashable], parameter: str) -> list[int]:
    """Return the variable that each of `names` refers to. Without column names, these are indices.

    Raises:
        ValueError: If a name is unknown or repeated.
    """
    names, known = list(names), circuit.columns or range(circuit.graph.variables)
    indices = {to_name_key(name): index for index, name in enumerate(known)}
    unknown = [name for name in names if to_name_key(name) not in indices]
    if unknown and circuit.columns:
        raise ValueError(
            f"{parameter} has the columns {unknown[:8]}, which the circuit does not have. "
            f"Expected names among {_abbreviate(circuit.columns)}."
        )
    if unknown:
        raise ValueError(
            f"{parameter} has the columns {unknown[:8]}, but the circuit has no column names to "
            "match them to. Name its columns in build(inputs={name: family}), fit it on a "
            "DataFrame, or pass an array to match by position."
        )
    variables = [indices[to_name_key(name)] for name in names]
    if len(set(variables)) < len(variables):
        raise ValueError(f"{parameter} must name each column once, got {_abbreviate(names)}.")
    return variables


def match_columns(
    circuit: Circuit, columns: FrameColumns | RecordColumns, parameter: str = "The data"
) -> list[int]:
    """Return the variable of each of `columns`. Default names 0, 1, ... match by position."""
    if _is_positional(circuit, columns):
        get_batch_shape(circuit, (*columns.batch_shape, len(columns.names)), parameter)
        return list(range(len(columns.names)))
    return find_variables(circuit, columns.names, parameter)


def get_result_order(circuit: Circuit, x: Data) -> Int[np.ndarray, " variable"]:
    """Return the variables in the order of the columns of `x`, followed by the absent ones."""
    columns = to_named_columns(x)
    present = match_columns(circuit, columns) if columns else []
    return np.array(list(dict.fromkeys([*present, *range(circuit.graph.variables)])))


def to_mask(circuit: Circuit, x: Data, mask: Data, parameter: str = "observed") -> Any:
    """Convert a mask, or a list of column names, to flat rows in the order of the variables.

    A mask without names has the columns of `x`. A traced mask keeps its dtype.
    """
    variable_count = circuit.graph.variables
    if _is_name_list(circuit, mask):
        names = [mask] if isinstance(mask, str) else mask
        return np.isin(np.arange(variable_count), find_variables(circuit, names, parameter))
    columns = None if is_traced(mask) else to_named_columns(mask)
    if columns and columns.names:
        array = np.stack([columns.read_column(name).values for name in columns.names], -1)
    else:
        array = jnp.asarray(mask) if is_traced(mask) else to_numpy(mask)
    if not is_traced(array) and array.dtype != bool:
        if not (is_valid := np.isin(array, (0, 1))).all():
            raise ValueError(
                f"{parameter} must be a mask of True and False or a list of column names, "
                f"got the value {array[~is_valid].tolist()[0]!r}."
            )
        array = array.astype(bool)
    if columns is None or _is_positional(circuit, columns):
        columns = to_named_columns(x)
    if columns is None:
        return flatten_rows(circuit, array, parameter)
    variables = match_columns(circuit, columns, parameter)
    if array.shape[-1:] != (len(variables),):
        raise ValueError(
            f"{parameter} has shape {array.shape}, but it must end in {len(variables)} columns, "
            "one for each column of the data."
        )
    xp: Any = jnp if is_traced(array) else np
    sources = np.full(variable_count, len(variables))
    sources[variables] = range(len(variables))
    return xp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 1)])[..., sources]


def flatten_rows(circuit: Circuit, array: Any, parameter: str) -> Any:
    """Reshape data points of the graph's shape to flat rows."""
    return array.reshape(*get_batch_shape(circuit, array.shape, parameter), circuit.graph.variables)


def get_batch_shape(circuit: Circuit, shape: tuple[int, ...], parameter: str) -> tuple[int, ...]:
    """Return the axes of `shape` that precede those of one data point."""
    graph = circuit.graph
    squeezed = tuple(length for length in graph.shape if length > 1)
    for point_shape in (graph.shape, (graph.variables,), squeezed):
        if point_shape and shape[-len(point_shape) :] == point_shape:
            return shape[: -len(point_shape)]
    alternative = f"{graph.shape} or " if len(graph.shape) > 1 else ""
    raise ValueError(
        f"{parameter} has shape {shape}, but it must end in {alternative}{graph.variables} "
        "columns, one for each of the circuit's variables."
    )


def broadcast_batch_shapes(
    data_shape: tuple[int, ...], other_shape: tuple[int, ...], parameter: str
) -> tuple[int, ...]:
    """Broadcast the batch shape of the data with that of the argument `parameter`."""
    # Only one of them may be repeated. Otherwise a stray axis would square the row count.
    with contextlib.suppress(ValueError):
        shape = np.broadcast_shapes(data_shape, other_shape)
        if math.prod(shape) in (math.prod(data_shape), math.prod(other_shape)):
            return shape
    raise ValueError(f"{parameter} has batch shape {other_shape}, but the data has {data_shape}.")


def _is_positional(circuit: Circuit, columns: FrameColumns | RecordColumns) -> bool:
    return columns.has_default_names and not set(columns.names) <= set(circuit.columns or ())


def _is_name_list(circuit: Circuit, mask: Any) -> bool:
    if isinstance(mask, str | set | frozenset):
        return True
    if type(mask).__name__ in ("Index", "MultiIndex", "dict_keys"):
        mask = list(mask)
    if not isinstance(mask, list | tuple) or is_traced(mask):
        return False
    if any(isinstance(entry, bool | np.bool_) or not isinstance(entry, Hashable) for entry in mask):
        return False
    if not mask or any(isinstance(entry, str) for entry in mask):
        return True
    is_binary = all(is_integer(entry) and entry in (0, 1) for entry in mask)
    if is_binary and len(mask) == circuit.graph.variables:
        return False
    return set(map(to_name_key, mask)) <= set(map(to_name_key, circuit.columns or ()))


def _abbreviate(names: Iterable[Hashable]) -> str:
    texts = [repr(name) for name in names]
    return f"[{', '.join(texts if len(texts) <= 20 else [*texts[:20], '...'])}]"
