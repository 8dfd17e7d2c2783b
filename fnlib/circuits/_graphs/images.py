"""Region graphs whose regions are rectangles of an image."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int

from fnlib._common import check_integer
from fnlib.circuits._graphs.arguments import to_data_shape
from fnlib.circuits._graphs.regions import Region, RegionGraph, check_edge_count

# The region indices of up to 2x2 adjacent patches.
type _Block = list[list[int]]


def quad_tree(
    shape: Sequence[int], arity: int = 2, *, channel_axis: int | None = None
) -> RegionGraph:
    """Create a tree that merges 2x2 blocks of patches, from the pixels up (Mari et al., 2023).

    Args:
        shape: (height, width), optionally with a channel axis. Each pixel is one leaf.
        arity: 4 merges a block at once; 2 merges each of its rows, and then the two rows.
        channel_axis: The channel axis. The default is the shorter of the first and the last.

    Returns:
        A region graph with one partition per region.

    Raises:
        ValueError: If `shape` is not that of an image, or `arity` is not 2 or 4.
    """
    if arity not in (2, 4):
        raise ValueError(f"arity must be 2 or 4, got {arity!r}.")

    def merge_block(regions: list[Region], block: _Block) -> int:
        parts = _merge_rows(regions, block) if arity == 2 else itertools.chain(*block)
        return _add_region(regions, tuple(parts))

    return _merge_blocks(shape, channel_axis, merge_block)


def quad_graph(shape: Sequence[int], *, channel_axis: int | None = None) -> RegionGraph:
    """Create a `quad_tree` that splits each block by rows and by columns (Loconte et al., 2025).

    Args:
        shape: As in `quad_tree`.
        channel_axis: As in `quad_tree`.

    Returns:
        A region graph with two partitions for each 2x2 block.

    Raises:
        ValueError: If `shape` is not that of an image.
    """

    def merge_block(regions: list[Region], block: _Block) -> int:
        if len(block) == 1 or len(block[0]) == 1:
            return _add_region(regions, tuple(itertools.chain(*block)))
        transposed = [list(column) for column in zip(*block, strict=True)]
        return _add_region(regions, _merge_rows(regions, block), _merge_rows(regions, transposed))

    return _merge_blocks(shape, channel_axis, merge_block)


def poon_domingos(
    shape: Sequence[int], delta: int | None = None, *, channel_axis: int | None = None
) -> RegionGraph:
    """Create a graph of all rectangles on a grid, split at every line (Poon and Domingos, 2011).

    Args:
        shape: As in `quad_tree`.
        delta: The grid spacing in pixels. Each cell is one leaf. The default gives at most four
            cells per side, and the graph grows with the fifth power of that number.
        channel_axis: As in `quad_tree`.

    Returns:
        A region graph with one region per rectangle.

    Raises:
        ValueError: If `shape` is not that of an image, or the graph exceeds the edge limit.
    """
    pixels = _get_pixel_variables(shape, channel_axis)
    delta = check_integer("delta", -(-max(pixels.shape[:2]) // 4) if delta is None else delta)
    height, width = (-(-length // delta) for length in pixels.shape[:2])
    row_split_count = math.comb(height + 1, 3) * math.comb(width + 1, 2)
    column_split_count = math.comb(width + 1, 3) * math.comb(height + 1, 2)
    check_edge_count(2 * (row_split_count + column_split_count))

    regions: list[Region] = []
    indices: dict[tuple[int, int, int, int], int] = {}
    rectangles = itertools.product(_list_intervals(height), _list_intervals(width))
    for (top, bottom), (left, right) in rectangles:
        partitions = [
            (indices[top, row, left, right], indices[row, bottom, left, right])
            for row in range(top + 1, bottom)
        ] + [
            (indices[top, bottom, left, column], indices[top, bottom, column, right])
            for column in range(left + 1, right)
        ]
        indices[top, bottom, left, right] = len(regions)
        if partitions:
            regions.append(Region(partitions=tuple(partitions)))
        else:
            cell = pixels[top * delta : bottom * delta, left * delta : right * delta]
            regions.append(Region(tuple(cell.ravel().tolist())))
    return RegionGraph(tuple(shape), tuple(regions))


def _list_intervals(length: int) -> list[tuple[int, int]]:
    """Return all (start, stop) pairs within `length`, shortest first."""
    return sorted(itertools.combinations(range(length + 1), 2), key=lambda pair: pair[1] - pair[0])


def _get_pixel_variables(
    shape: Sequence[int], channel_axis: int | None
) -> Int[np.ndarray, "height width channel"]:
    shape = to_data_shape(shape)
    if len(shape) != 3 and (len(shape) != 2 or channel_axis is not None):
        raise ValueError(
            f"shape must have two axes, or three with channels, got {shape=} and {channel_axis=}."
        )
    check_edge_count(2 * math.prod(shape) - 2)
    variables = np.arange(math.prod(shape)).reshape(shape)
    if len(shape) == 2:
        return variables[..., None]
    if channel_axis is None:
        channel_axis = 0 if shape[0] < shape[-1] else -1
    return np.moveaxis(variables, channel_axis, -1)


def _merge_blocks(
    shape: Sequence[int],
    channel_axis: int | None,
    merge_block: Callable[[list[Region], _Block], int],
) -> RegionGraph:
    pixels = _get_pixel_variables(shape, channel_axis)
    regions = [Region(tuple(pixel)) for row in pixels.tolist() for pixel in row]
    patches = np.arange(len(regions)).reshape(pixels.shape[:2])
    while patches.size > 1:
        rows, columns = (range(0, length, 2) for length in patches.shape)
        patches = np.array(
            [
                [merge_block(regions, patches[i : i + 2, j : j + 2].tolist()) for j in columns]
                for i in rows
            ]
        )
    return RegionGraph(tuple(shape), tuple(regions))


def _merge_rows(regions: list[Region], block: _Block) -> tuple[int, ...]:
    return tuple(_add_region(regions, tuple(row)) for row in block)


def _add_region(regions: list[Region], *partitions: tuple[int, ...]) -> int:
    """Append a region and return its index. A single patch, at an odd edge, is reused as is."""
    if len(partitions[0]) == 1:
        return partitions[0][0]
    regions.append(Region(partitions=partitions))
    return len(regions) - 1
