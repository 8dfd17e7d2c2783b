"""Multiply one axis of an array by a banded matrix, as a weighted sum of a few gathers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped
from scipy import sparse

from fnlib.jaxprs.boundary import boundary
from fnlib.kernels.resize.weights import is_selection, to_fixed_point

# One kernel sums at most this many gathers. A wider filter loops over several windows.
_MAX_TAPS = 32
# From this row length on, the index division that locates a row is negligible.
_MIN_LONG_ROW = 64


def resample_axis(x: Any, axis: int, matrix: sparse.csr_array) -> Shaped[Array, "..."]:
    """Return `x` with `axis` multiplied by `matrix`."""
    leading, trailing = x.shape[:axis], x.shape[axis + 1 :]
    outer_size, inner_size = math.prod(leading), math.prod(trailing)
    output_length = matrix.shape[0]
    # The boundaries give each pass its own loop, with the longest possible inner dimension.
    rows = boundary(x).reshape(outer_size, x.shape[axis], inner_size)
    if is_selection(matrix):
        result = gather_rows(rows, matrix.indices)
    elif x.dtype == jnp.uint8:
        matrix, bit_count = to_fixed_point(matrix)
        total = _multiply_banded(rows, matrix, np.dtype(np.int32))
        result = jnp.clip((total + (1 << bit_count - 1)) >> bit_count, 0, 255)
    else:
        dtype = x.dtype if x.dtype.itemsize >= 4 else np.dtype(np.float32)
        result = _multiply_banded(rows, matrix, dtype)
    if inner_size == 1:
        result = result.reshape(outer_size, output_length)
    elif isinstance(inner_size, int) and inner_size >= _MIN_LONG_ROW:
        # XLA:CPU partitions the first axis among threads, which is uneven for three channels.
        result = result.reshape(outer_size * output_length, inner_size)
    return boundary(result.astype(x.dtype)).reshape(*leading, output_length, *trailing)


def to_windows(
    matrix: sparse.csr_array,
) -> tuple[Int[np.ndarray, "window output"], Float[np.ndarray, "window tap output"]]:
    """Split each row's band into windows of one width. Return their starts and padded weights."""
    output_length, input_length = matrix.shape
    entries = matrix.tocoo()
    first_columns = np.full(output_length, input_length)
    np.minimum.at(first_columns, entries.row, entries.col)
    offsets = entries.col - first_columns[entries.row]
    bandwidth = offsets.max() + 1
    window_count = math.ceil(bandwidth / _MAX_TAPS)
    tap_count = math.ceil(bandwidth / window_count)
    starts = first_columns + tap_count * np.arange(window_count)[:, None]
    starts = np.minimum(starts, input_length - tap_count)
    weights = np.zeros((window_count, tap_count, output_length))
    windows = offsets // tap_count
    weights[windows, entries.col - starts[windows, entries.row], entries.row] = entries.data
    return starts, weights


def find_padded_taps(weights: Shaped[np.ndarray, "... tap output"]) -> Bool[np.ndarray, " tap"]:
    """Return the taps with zero weights, which need a mask because zero times NaN is NaN."""
    has_zero = (weights == 0).any(-1).reshape(-1, weights.shape[-2]).any(0)
    return has_zero & jnp.issubdtype(weights.dtype, jnp.floating)


def sum_taps(
    rows: Shaped[Array, "outer input inner"],
    starts: Any,
    weights: Any,
    is_padded: Bool[np.ndarray, " tap"],
    offsets: Sequence[int] | None = None,
) -> Shaped[Array, "outer output inner"]:
    """Return the sum over taps of `weights[tap]` times the rows at `starts + offsets[tap]`."""
    offsets = range(len(is_padded)) if offsets is None else offsets
    length = rows.shape[1] - max(offsets)

    def compute_term(tap: int) -> Shaped[Array, "outer output inner"]:
        # Shifting the array, and not the indices, lets all taps share one index array.
        shifted = lax.slice_in_dim(rows, offsets[tap], offsets[tap] + length, axis=1)
        values = gather_rows(shifted, starts).astype(weights.dtype)
        weight = weights[tap][None, :, None]
        return weight * (jnp.where(weight == 0, 0, values) if is_padded[tap] else values)

    return functools.reduce(jnp.add, map(compute_term, range(len(offsets))))


def _multiply_banded(
    rows: Shaped[Array, "outer input inner"], matrix: sparse.csr_array, dtype: np.dtype
) -> Shaped[Array, "outer output inner"]:
    starts, weights = to_windows(matrix)
    weights = weights.astype(dtype)
    sum_window = functools.partial(sum_taps, rows, is_padded=find_padded_taps(weights))
    total = sum_window(starts[0], weights[0])
    if len(starts) > 1:
        windows = starts[1:], weights[1:]
        total, _ = lax.scan(lambda total, w: (total + sum_window(*w), None), total, windows)
    return total


def gather_rows(
    rows: Shaped[Array, "outer input inner"], indices: Any
) -> Shaped[Array, "outer output inner"]:
    # Unsigned indices that are promised to be in bounds remove most of the loop's index checks.
    numbers = lax.GatherDimensionNumbers((0, 2), collapsed_slice_dims=(1,), start_index_map=(1,))
    slice_sizes = rows.shape[0], 1, rows.shape[2]
    starts = indices.astype(np.uint32)[:, None]
    return lax.gather(rows, starts, numbers, slice_sizes, mode="promise_in_bounds")
