"""Candidate blocks into which a grid of rows can be split."""

import itertools
import math
from collections.abc import Iterator, Sequence

from fnlib.tuning import size_ladder

type Block = tuple[int, ...]
"""A number of rows along each dimension of the grid."""

_MAX_DIVISOR_DISTANCE = 4096


def create_block(grid: Block, size: int) -> Block:
    """Return the largest block of at most `size` rows that is contiguous in the flattened grid."""
    block = []
    for length in reversed(grid):
        block.append(max(1, min(length, size)))
        size //= max(1, length)
    return tuple(reversed(block))


def create_candidates(grid: Block, max_size: int | None, prefer_divisors: bool) -> list[Block]:
    """Return ascending blocks whose sizes approximately double."""
    blocks, inner_size = [], 1
    for length in reversed(grid):
        if max_size is not None and inner_size > max_size:
            break
        sizes = size_ladder(length, max_size and max_size // inner_size)
        if prefer_divisors:
            sizes = [_round_to_divisor(size, length) for size in sizes]
        blocks += [create_block(grid, inner_size * size) for size in sizes]
        inner_size *= max(1, length)
    return list(dict.fromkeys(blocks))


def create_batched_candidates(batch_size: int, grid: Block, blocks: Sequence[Block]) -> list[Block]:
    """Return `blocks` for one example of a batch, and then the largest for more examples."""
    if blocks[-1] == grid:
        candidates = create_candidates((batch_size,), None, prefer_divisors=True)
        counts = [count for (count,) in candidates if count > 1]
    else:  # Only one dimension may leave a remainder.
        counts = _find_doubling_divisors(batch_size)
    return [*((1, *block) for block in blocks), *((count, *blocks[-1]) for count in counts)]


def get_remainder(grid: Block, block: Block) -> Block | None:
    """Return the smaller block at the end of `grid`, or None if `block` divides `grid`."""
    remainder = tuple(length % size or size for length, size in zip(grid, block, strict=True))
    return None if remainder == block else remainder


def clip_blocks(blocks: Sequence[Block], grid: Block) -> list[Block]:
    """Adapt `blocks` to a part of their original grid, such as one device's shard."""
    blocks_by_size = {}
    for block in blocks:
        clipped = list(map(min, block, grid))
        for dim in [dim for dim, length in enumerate(grid) if length % clipped[dim]][:-1]:
            clipped[dim] = math.gcd(clipped[dim], grid[dim])
        blocks_by_size[math.prod(clipped)] = tuple(clipped)
    return [blocks_by_size[size] for size in sorted(blocks_by_size)]


def enumerate_shard_grids(grid: Block, device_count: int) -> Iterator[Block]:
    """Yield each part of `grid` that a device may receive among at most `device_count` devices."""
    divisors = [
        [count for count in range(1, min(length, device_count) + 1) if length % count == 0]
        for length in grid
    ]
    for shard_counts in itertools.product(*divisors):
        if math.prod(shard_counts) <= device_count:
            yield tuple(length // count for length, count in zip(grid, shard_counts, strict=True))


def _round_to_divisor(size: int, length: int) -> int:
    """Return a divisor of `length` that is slightly less than `size`, or else `size`."""
    nearby = range(size, max(size * 2 // 3, size - _MAX_DIVISOR_DISTANCE), -1)
    return next((divisor for divisor in nearby if length % divisor == 0), size)


def _find_doubling_divisors(length: int) -> list[int]:
    """Return ascending divisors above 1, each of which is at least twice the previous one."""
    small = [count for count in range(1, math.isqrt(length) + 1) if length % count == 0]
    divisors: list[int] = []
    for count in sorted({*small, *(length // count for count in small)} - {1}, reverse=True):
        if not divisors or 2 * count <= divisors[-1]:
            divisors.append(count)
    return divisors[::-1]
