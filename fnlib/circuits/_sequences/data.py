"""Read the user's sequences as one table of steps, and restore their form in results."""

import contextlib
import dataclasses
import functools
import reprlib
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from fnlib.circuits._data.containers import Data, is_traced
from fnlib.circuits._data.dataframes import (
    FrameColumns,
    concatenate_frames,
    to_named_columns,
    to_numpy,
)
from fnlib.circuits._data.encoding import Table, encode_traced
from fnlib.circuits._model.hmm import HMM

# Sums of more float32 terms than this are computed in two stages.
_SUM_BLOCK_SIZE = 1024
_CIRCUIT_OPTIONS = ("labels", "likelihoods", "mesh", "prior")

type Lengths = Int[np.ndarray, " sequence"]


@dataclasses.dataclass(frozen=True)
class Sequences:
    """The concatenation of some sequences.

    Attributes:
        steps: One row per step, as an array or a DataFrame.
        observed: A mask with the shape of `steps`, a list of column names, or None.
        lengths: The number of steps of each sequence.
        batch_shape: () for one sequence, (count,) for an array of them, or None for a list.
        has_variable_axis: Whether the user's steps are vectors, and not scalars.
        is_table: Whether the user's sequences are DataFrames.
    """

    steps: Data
    observed: Data | None
    lengths: Lengths
    batch_shape: tuple[int, ...] | None
    has_variable_axis: bool = True
    is_table: bool = False

    @classmethod
    def parse(cls, hmm: HMM, x: Data, observed: Data | None = None) -> "Sequences":
        """Raise ValueError unless `x` is a sequence, an array of sequences or a list of them."""
        variable_count = hmm.graph.variables
        is_list = isinstance(x, list | tuple) and len(x) > 0 and _is_sequence(x[0], variable_count)
        if all(map(_is_frame, parts := list(x) if is_list else [x])):
            lengths = np.array([len(part) for part in parts])
            sequences = cls(concatenate_frames(parts), None, lengths, (), is_table=True)
        elif is_list:
            sequences = _concatenate_arrays(list(map(_to_array, x)), variable_count)
        else:
            sequences = _flatten_array(_to_array(x), variable_count)
        if not sequences.lengths.size or not sequences.lengths.all():
            raise ValueError(
                f"Expected at least one sequence, and at least one step in each, got the lengths "
                f"{sequences.lengths}."
            )
        if is_list:
            sequences = dataclasses.replace(sequences, batch_shape=None)
        return dataclasses.replace(sequences, observed=sequences.flatten_mask(observed, "observed"))

    @functools.cached_property
    def starts(self) -> Lengths:
        return np.cumsum(self.lengths) - self.lengths

    def flatten_mask(self, mask: Data | None, parameter: str) -> Data | None:
        """Give a mask of the cells, or of the steps, one row per step. Names are passed through."""
        is_list = isinstance(mask, list | tuple)
        if mask is None or isinstance(mask, str) or (is_list and _has_only_text(mask)):
            return mask
        column_count = self.steps.shape[1]
        if self.batch_shape is not None:
            shape = (*self.batch_shape, int(self.lengths[0]), column_count)
            return _broadcast_mask(mask, shape, parameter)
        if not is_list or len(mask) != len(self.lengths):
            raise ValueError(
                f"`{parameter}` must be a list with one mask for each of the {len(self.lengths)} "
                f"sequences, got {type(mask).__name__} of length {len(mask)}."
            )
        shapes = ((length, column_count) for length in self.lengths.tolist())
        parts = [_broadcast_mask(*pair, parameter) for pair in zip(mask, shapes, strict=True)]
        return _concatenate(parts)

    def encode(self, hmm: HMM) -> tuple[Real[Any, "step variable"], Bool[Array, " step"] | None]:
        """Return the encoded steps and, if they are traced, which of them are invalid."""
        if is_traced((self.steps, self.observed)):
            return encode_traced(hmm, self.steps, self.observed)
        table = Table(hmm, self.steps, self.observed)
        with self.locate_errors(hmm):
            return np.concatenate([table.read(rows) for rows in table.split_rows()]), None

    @contextlib.contextmanager
    def locate_errors(self, hmm: HMM) -> Generator[None]:
        """Add the sequence and the step to the error for an invalid cell, which names its row."""
        try:
            yield
        except ValueError as error:
            table = Table(hmm, self.steps, self.observed)
            for rows in table.split_rows():
                for row in rows[table.encode(rows).is_invalid.any(1)][:1]:
                    index = np.searchsorted(self.starts, row, "right") - 1
                    location = f"Row {row} is step {row - self.starts[index]} of sequence {index}."
                    raise ValueError(f"{error} {location}") from None
            raise

    def sum_steps(self, terms: Float[Any, " step"]) -> Float[Any, " sequence"]:
        """Sum `terms` within each sequence. On the host, the result is float64."""
        if not is_traced(terms):
            return np.add.reduceat(np.asarray(terms, float), self.starts)
        if get_common_length(self.lengths) > 1:
            return terms.reshape(len(self.lengths), -1).sum(1)
        bounds = np.union1d(self.starts, np.arange(0, len(terms), _SUM_BLOCK_SIZE))
        for indices, count in [
            (np.searchsorted(bounds, np.arange(len(terms)), "right"), len(bounds)),
            (np.searchsorted(self.starts, bounds, "right"), len(self.starts)),
        ]:
            terms = jnp.zeros(count, terms.dtype).at[indices - 1].add(terms)
        return terms

    def restore_batch(self, values: Any) -> Any:
        """Give one value per sequence the batch shape of the user's data."""
        return values if self.batch_shape is None else values.reshape(self.batch_shape)

    def split_steps(self, result: Any) -> Any:
        """Give an array with one entry per step the form of the user's data."""
        if self.batch_shape is not None:
            return result.reshape(*self.batch_shape, int(self.lengths[0]), *result.shape[1:])
        bounds = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [result[start : start + length] for start, length in bounds]


def check_options(options: Mapping[str, Any]) -> None:
    """Reject the remaining keyword arguments of a circuit function that was called on an `HMM`."""
    for name, value in options.items():
        if name not in _CIRCUIT_OPTIONS:
            raise TypeError(f"Got an unexpected keyword argument {name!r}.")
        if value is not None:
            raise ValueError(f"`{name}` must be None for an HMM, got {reprlib.repr(value)}.")


def find_padding(lengths: Lengths, is_observed: Bool[Any, " step"]) -> Bool[Any, " step"]:
    """Return a mask of the steps after each sequence's last observed one."""
    counts = is_observed.cumsum()
    return ~is_observed & (counts == counts[np.repeat(np.cumsum(lengths) - 1, lengths)])


def trim_padding(
    hmm: HMM, lengths: Lengths, cell_counts: Int[np.ndarray, " step"], dtype: np.dtype
) -> tuple[Lengths, np.dtype]:
    """Return the lengths without padding, but at least one, and a dtype for the remaining steps.

    `cell_counts` is the number of observed cells of each step. Complete discrete steps become
    integers, for which faster arithmetic may apply.
    """
    is_used = ~find_padding(lengths, cell_counts > 0)
    lengths = np.maximum(np.add.reduceat(is_used, np.cumsum(lengths) - lengths, dtype=int), 1)
    is_complete = cell_counts.sum() == lengths.sum() * hmm.graph.variables
    is_integer = is_complete and hmm.plan.network.state_counts.all()
    return lengths, np.dtype(np.int32) if is_integer else dtype


def get_common_length(lengths: Lengths) -> int:
    """Return the length that all sequences have, or 1 if they differ."""
    return int(lengths[0]) if (lengths == lengths[0]).all() else 1


def list_step_indices(starts: Lengths, lengths: Lengths) -> Int[np.ndarray, " step"]:
    """Concatenate the ranges that begin at `starts`."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def _is_frame(data: Data) -> bool:
    return not is_traced(data) and isinstance(to_named_columns(data), FrameColumns)


def _has_only_text(items: Sequence[Any]) -> bool:
    return all(isinstance(item, str) for item in items)


def _is_sequence(item: Data, variable_count: int) -> bool:
    """Return whether an item of a list is a sequence, and not a step."""
    return _is_frame(item) or _to_array(item).ndim > (variable_count > 1)


def _to_array(data: Data) -> Any:
    if is_traced(data):
        return jnp.asarray(data)
    return data if np.ma.isMaskedArray(data) else to_numpy(data)


def _concatenate(arrays: list[Any]) -> Any:
    if is_traced(arrays):
        return jnp.concatenate(arrays)
    return (np.ma.concatenate if any(map(np.ma.is_masked, arrays)) else np.concatenate)(arrays)


def _concatenate_arrays(arrays: list[Any], variable_count: int) -> Sequences:
    is_scalar = variable_count == 1 and arrays[0].ndim == 1
    step_shape = () if is_scalar else (variable_count,)
    for index, array in enumerate(arrays):
        if array.ndim == 0 or array.shape[1:] != step_shape:
            expected = "(time,)" if is_scalar else f"(time, {variable_count})"
            raise ValueError(f"Sequence {index} must have the shape {expected}, got {array.shape}.")
    steps = _concatenate(arrays).reshape(-1, variable_count)
    return Sequences(steps, None, np.array([len(array) for array in arrays]), None, not is_scalar)


def _flatten_array(array: Any, variable_count: int) -> Sequences:
    is_scalar = variable_count == 1 and array.ndim < 3
    shape = (*array.shape, 1) if is_scalar else array.shape
    if len(shape) not in (2, 3) or shape[-1] != variable_count:
        step_axis = f", {variable_count}" if variable_count > 1 else ""
        raise ValueError(
            f"An array of sequences must have the shape (sequence, time{step_axis}), or lack the "
            f"first axis, got {array.shape}."
        )
    if is_scalar and array.ndim == 2 and array.shape[0] > array.shape[1] == 1:
        raise ValueError(
            f"The shape {array.shape} is ambiguous. Pass x[:, 0] for one sequence, or x[..., None] "
            "for sequences of one step each."
        )
    lengths = np.full(shape[:-2] or 1, shape[-2])
    return Sequences(array.reshape(-1, variable_count), None, lengths, shape[:-2], not is_scalar)


def _broadcast_mask(mask: Data, shape: tuple[int, ...], parameter: str) -> Any:
    """Broadcast a mask of cells or of steps to `shape`, and flatten the axes of its steps."""
    array = _to_array(mask)
    if array.ndim < len(shape):  # It has no axis of variables.
        array = array[..., None]
    xp: Any = jnp if is_traced(array) else np
    try:
        return xp.broadcast_to(array, shape).reshape(-1, shape[-1])
    except ValueError:
        raise ValueError(
            f"`{parameter}` must have one entry per step, {shape[:-1]}, or per cell, {shape}, got "
            f"the shape {array.shape}."
        ) from None
