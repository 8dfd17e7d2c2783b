"""Resize two adjacent axes together, where that is faster than one pass over memory for each."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy import sparse

from fnlib.jaxprs.boundary import boundary
from fnlib.kernels.resize.reference import find_padded_taps, gather_rows, sum_taps, to_windows
from fnlib.kernels.resize.weights import is_selection

type Images = Float[Array, "outer height width inner"]

MIN_VECTORIZED_LENGTH = 16
"""XLA:CPU does not vectorize shorter rows."""

_MAX_FUSED_TAPS = 4
_MIN_TILED_TAPS = 4  # With fewer, gathering single elements costs less than transposing.
_TILE_ROWS = 48
_LANE_COUNT = 8  # LLVM interleaves up to this many rows with shuffles, and more with scalar loads.
# The size of the intermediate image. Up to the maximum, a second thread costs as much as it saves.
_MIN_TILED_ELEMENTS, _MAX_TILED_ELEMENTS = 2**15, 2**19


class _AxisFilter(NamedTuple):
    starts: Int[np.ndarray, " output"]
    weights: Float[np.ndarray, "tap output"]


def select_two_axis_kernel(
    shape: tuple[int, int, int, int],
    vertical: sparse.csr_array,
    horizontal: sparse.csr_array,
    allow_tiling: bool,
) -> Callable[[Images], Array] | None:
    """Return a function that applies both matrices, or None if two passes are as fast.

    The tiled kernel applies `vertical` first and suits only a CPU, so it needs `allow_tiling`.
    """
    outer_size, height, width, inner_size = shape
    windows = to_windows(vertical), to_windows(horizontal)
    if any(len(starts) > 1 for starts, _ in windows):
        return None
    # With more output rows than input rows, two passes gather fewer single elements.
    is_scalar_loop = inner_size == 1 and vertical.shape[0] < height
    if is_selection(vertical) and is_selection(horizontal) and is_scalar_loop:
        return functools.partial(_select_pixels, vertical.indices, horizontal.indices)
    if is_selection(vertical) or is_selection(horizontal):
        return None
    filters = [_AxisFilter(starts[0], weights[0]) for starts, weights in windows]
    vertical_taps, horizontal_taps = (len(axis_filter.weights) for axis_filter in filters)
    if inner_size >= MIN_VECTORIZED_LENGTH and vertical_taps * horizontal_taps <= _MAX_FUSED_TAPS:
        return functools.partial(_resize_fused, *filters)
    if is_scalar_loop and vertical_taps * horizontal_taps <= _MAX_FUSED_TAPS:
        return functools.partial(_resize_rows, *filters)
    row_count = outer_size * vertical.shape[0]
    is_small = _MIN_TILED_ELEMENTS <= row_count * width <= _MAX_TILED_ELEMENTS
    is_gather_bound = inner_size == 1 and horizontal_taps >= _MIN_TILED_TAPS
    if is_small and row_count >= _TILE_ROWS and is_gather_bound and allow_tiling:
        return functools.partial(_resize_tiled, *filters)
    return None


def _gather_pixels(
    x: Images,
    rows: Any,
    columns: Any,
    offsets: tuple[int, int] = (0, 0),
    margins: tuple[int, int] = (0, 0),
) -> Float[Array, "rows columns"]:
    """Gather `rows` and `columns` of every single-channel image, each shifted by its offset.

    Shifting the array, by at most `margins`, lets all taps share their index arrays.
    """
    outer_size, height, width, _ = x.shape
    starts = np.add.outer(np.arange(outer_size) * height, rows).ravel()
    limits = np.add((outer_size * height, width), offsets) - margins
    shifted = lax.slice(x.reshape(-1, width), offsets, limits.tolist())
    return gather_rows(gather_rows(shifted[None], starts)[0, :, :, None], columns)[..., 0]


def _select_pixels(
    rows: Int[np.ndarray, " height"], columns: Int[np.ndarray, " width"], x: Images
) -> Array:
    """Gather rows and columns in one loop."""
    return boundary(_gather_pixels(boundary(x), rows, columns))


def _resize_rows(vertical: _AxisFilter, horizontal: _AxisFilter, x: Images) -> Array:
    """Resize each input row horizontally inside the loop of the vertical pass."""
    x, margins = boundary(x), (len(vertical.weights) - 1, len(horizontal.weights) - 1)

    def sum_weighted(weights: np.ndarray, terms: Iterable[Array]) -> Array:
        pairs = zip(weights.astype(x.dtype), terms, strict=True)
        # Zero times NaN is NaN, so a tap with zero weights needs a mask.
        return functools.reduce(
            jnp.add, (w * (y if w.all() else jnp.where(w == 0, 0, y)) for w, y in pairs)
        )

    def resize_row(row_tap: int) -> Array:
        gather = functools.partial(_gather_pixels, x, vertical.starts, horizontal.starts)
        terms = (gather((row_tap, tap), margins) for tap in range(len(horizontal.weights)))
        return sum_weighted(horizontal.weights[:, None], terms)

    row_weights = np.tile(vertical.weights, len(x))[..., None]
    return boundary(sum_weighted(row_weights, map(resize_row, range(len(row_weights)))))


def _resize_fused(vertical: _AxisFilter, horizontal: _AxisFilter, x: Images) -> Array:
    """Use one gather for each pair of taps."""
    outer_size, height, width, inner_size = x.shape
    starts = np.add.outer(vertical.starts * width, horizontal.starts).ravel()
    row_offsets = np.arange(len(vertical.weights)) * width
    offsets = np.add.outer(row_offsets, np.arange(len(horizontal.weights))).ravel()
    weights = np.einsum("ih,jw->ijhw", vertical.weights, horizontal.weights)
    weights = weights.reshape(len(offsets), -1).astype(x.dtype)
    rows = boundary(x).reshape(outer_size, height * width, inner_size)
    return boundary(sum_taps(rows, starts, weights, find_padded_taps(weights), offsets.tolist()))


def _resize_tiled(vertical: _AxisFilter, horizontal: _AxisFilter, x: Images) -> Array:
    """Resize cache-sized tiles of rows, transposed so that the horizontal pass is vectorized."""
    outer_size, height, width, _ = x.shape
    rows = boundary(x).reshape(1, outer_size * height, width)
    starts = np.add.outer(np.arange(outer_size) * height, vertical.starts).ravel().astype(np.uint32)
    weights = np.tile(vertical.weights, outer_size).astype(x.dtype)
    horizontal_weights = horizontal.weights.astype(x.dtype)
    # The last tile overlaps the previous one.
    offsets = np.minimum(np.arange(0, len(starts), _TILE_ROWS), len(starts) - _TILE_ROWS)
    row_indices = offsets[:, None] + np.arange(_TILE_ROWS)

    def interleave_rows(tile: Array) -> Array:
        return tile.reshape(-1, _LANE_COUNT, width).swapaxes(1, 2)

    def merge_lanes(tile: Array) -> Array:
        return tile.swapaxes(0, 1).reshape(width, _TILE_ROWS)

    def resize_horizontally(tile: Array) -> Array:
        is_padded = find_padded_taps(horizontal_weights)
        return sum_taps(tile[None], horizontal.starts, horizontal_weights, is_padded)[0]

    stages = interleave_rows, merge_lanes, resize_horizontally, jnp.transpose

    def resize_tile(state: Any, tile: Any) -> tuple[Any, None]:
        (scratch, result), (offset, tile_starts, tile_weights) = state, tile
        value = sum_taps(rows, tile_starts, tile_weights, find_padded_taps(weights))[0]
        # XLA parallelizes even tiny kernels, but never an in-place update. It cannot prove that
        # this index is zero, and the buffer's spare row keeps it from removing the update.
        zero = offset // len(starts)
        buffers = []
        for buffer, stage in zip(scratch, stages, strict=True):
            buffers.append(lax.dynamic_update_slice_in_dim(buffer, value, zero, 0))
            value = stage(boundary(buffers[-1])[:-1])
        return (buffers, lax.dynamic_update_slice_in_dim(result, value, offset, 0)), None

    tile_shapes = [jax.ShapeDtypeStruct((_TILE_ROWS, width), x.dtype)]
    for stage in stages[:-1]:
        tile_shapes.append(jax.eval_shape(stage, tile_shapes[-1]))
    scratch = [lax.empty((tile.shape[0] + 1, *tile.shape[1:]), x.dtype) for tile in tile_shapes]
    state = scratch, lax.empty((len(starts), len(horizontal.starts)), x.dtype)
    tiles = offsets.astype(np.uint32), starts[row_indices], weights[:, row_indices].swapaxes(0, 1)
    return lax.scan(resize_tile, state, tiles)[0][1]
