"""Find a short window of equations that gives a bad result when it is compiled as one."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from fnlib.bisector._search import (
    MAX_SKIPS,
    Answer,
    Outcome,
    confirm,
    get_inconclusive_reason,
    search,
)

# Windows are halved down to the first size, and split into eighths above the second.
_MIN_HALVED_SIZE, _MIN_EIGHTHS_SIZE = 8, 512
_HINT_WINDOW_SIZES = (6, 48)


@dataclasses.dataclass(frozen=True)
class FaultLocation:
    last_good: int | None = None
    first_bad: int | None = None
    window: range | None = None
    """Equations that are bad together and good without the last. None unless confirmed."""
    inconclusive_reason: str = ""


def find_bad_window(
    equation_count: int, probe: Callable[[range], Outcome], hints: Sequence[int] = ()
) -> FaultLocation:
    """Find a minimal window for which `probe` is bad. An empty window is assumed to be good.

    Windows around the equation indices in `hints` are tried first.
    """
    cached_probe = functools.cache(probe)

    def get_outcome(window: range) -> Outcome:
        return cached_probe(window) if window else Outcome.GOOD

    # Compile time is proportional to a window's size, so shrinking it first makes probes cheap.
    window = range(equation_count)
    candidates = itertools.chain(_list_hint_windows(window, hints), _list_subwindows(window))
    while bad_window := next((w for w in candidates if get_outcome(w) is Outcome.BAD), None):
        window, candidates = bad_window, _list_subwindows(bad_window)

    prefix = search(lambda n: Answer(get_outcome(window[:n]), len(window)), max_skips=MAX_SKIPS)
    if prefix.first_bad is None or prefix.last_good is None:
        reason = "no window of equations shows the fault once nested calls are inlined"
        return FaultLocation(inconclusive_reason=reason)
    last_good, first_bad = window.start + prefix.last_good, window.start + prefix.first_bad
    flaky_limits = confirm(lambda limit: Answer(probe(window[:limit])), prefix)
    if reason := get_inconclusive_reason(prefix, flaky_limits, window.start):
        return FaultLocation(last_good, first_bad, inconclusive_reason=reason)

    def probe_suffix(length: int | None) -> Answer:
        start = window.start if length is None else first_bad - length
        return Answer(get_outcome(range(start, first_bad)), first_bad - window.start)

    length = search(probe_suffix, max_skips=MAX_SKIPS).first_bad or prefix.first_bad
    return FaultLocation(last_good, first_bad, range(first_bad - length, first_bad))


def _list_hint_windows(window: range, hints: Sequence[int]) -> Iterator[range]:
    # An operation amplifies the rounding errors of its producers, which mostly precede it.
    for size, index in itertools.product(_HINT_WINDOW_SIZES, hints):
        stop = index + 1 + size // 6
        yield window[max(stop - size, 0) : stop]


def _list_subwindows(window: range) -> Iterator[range]:
    """Yield the eighths of a large window, then its two halves and its middle half."""
    size = len(window)
    if size > _MIN_EIGHTHS_SIZE:
        yield from (window[size * part // 8 : size * (part + 1) // 8] for part in range(8))
    if size > _MIN_HALVED_SIZE:
        yield from (window[start : start + (size + 1) // 2] for start in (0, size // 2, size // 4))
