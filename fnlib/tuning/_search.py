"""Search for the fastest size, independently of the framework and of what a size means."""

import math
import time
from collections.abc import Callable, Sequence

from fnlib.tuning._cache import Choice
from fnlib.tuning._timing import format_timings, update_timings

# Ratios to the best time.
_TIE_RATIO = 1.04
_SMALL_GAIN_RATIO = 1.1
_CLEARLY_SLOWER_RATIO = 1.2
_REPEAT_COUNT = 2


class NothingFitsError(ValueError):
    """Raised when the minimum memory that a computation needs exceeds its budget."""


def size_ladder(length: int, maximum: int | None = None) -> list[int]:
    """List candidate sizes that approximately double and split `length` almost evenly.

    Args:
        length: The number of rows.
        maximum: An upper bound on the sizes.

    Returns:
        Ascending sizes from 1 to at most `length` and `maximum`.

    Example:
        >>> size_ladder(100)
        [1, 2, 4, 8, 15, 25, 50, 100]
    """
    max_size = max(1, length if maximum is None else min(length, maximum))
    limits = [*(2**power for power in range(max_size.bit_length())), max_size]
    step_counts = [max(1, -(-length // limit)) for limit in limits]
    return sorted({max(1, -(-length // count)) for count in step_counts})


def search_size(
    sizes: Sequence[int],
    seconds: Callable[[int], float | None],
    start: int = 0,
    patience: float = math.inf,
    tie: Callable[[list[int]], int] = max,
    *,
    timeout: float = math.inf,
) -> Choice:
    """Find the fastest size by hill climbing.

    The search ascends until a size does not fit or is clearly slower than the best, and then
    descends while the smallest size is the fastest. The sizes within 20% of the best are measured
    twice more, which may resume the search. No size above one that does not fit is tried.

    Args:
        sizes: The candidates, in ascending order.
        seconds: Returns the duration of the entire job for a size, or None if it does not fit.
        start: The index in `sizes` of the first size to measure.
        patience: The ascent stops after this many consecutive sizes that gain less than 10%.
        tie: Selects among the sizes within 4% of the best.
        timeout: After this many seconds, measuring stops as soon as one size fits.

    Returns:
        The selected size, with the measured times in its `reason`.

    Raises:
        NothingFitsError: If no size fits.
    """
    timings: dict[int, float] = {}
    oversized = None
    deadline = time.perf_counter() + timeout

    def is_expired() -> bool:
        return bool(timings) and time.perf_counter() > deadline

    def measure_size(size: int) -> float | None:
        return None if is_expired() else seconds(size)

    def find_near_best(ratio: float) -> list[int]:
        limit = ratio * min(timings.values())
        return sorted(size for size, duration in timings.items() if duration <= limit)

    def should_ascend() -> bool:
        if not timings:
            return True
        stalled_count = sum(size > find_near_best(_SMALL_GAIN_RATIO)[0] for size in timings)
        return max(timings) in find_near_best(_CLEARLY_SLOWER_RATIO) and stalled_count < patience

    def should_descend() -> bool:
        return not timings or min(timings) in find_near_best(_TIE_RATIO)

    smaller_sizes, larger_sizes = list(sizes[:start]), list(reversed(sizes[start:]))
    # Repeated measurements can change the best size, which resumes the ascent or the descent.
    for repeat in range(_REPEAT_COUNT + 1):
        while larger_sizes and oversized is None and should_ascend() and not is_expired():
            update_timings(timings, [size := larger_sizes.pop()], seconds)
            if size not in timings:
                oversized = size
        while smaller_sizes and should_descend() and not is_expired():
            update_timings(timings, [size := smaller_sizes.pop()], seconds)
            if size not in timings:
                oversized = size
        if not timings:
            raise NothingFitsError(f"No size in sizes={list(sizes)} fits in memory.")
        contenders = find_near_best(_CLEARLY_SLOWER_RATIO)
        if len(contenders) > 1 and repeat < _REPEAT_COUNT:
            update_timings(timings, contenders, measure_size)
    reason = f"fastest of the sizes timed ({format_timings(sorted(timings.items()))})"
    if oversized is not None:
        reason += f"; {oversized} does not fit"
    if is_expired():
        reason += "; the search reached its timeout"
    return Choice(tie(find_near_best(_TIE_RATIO)), reason)
