"""Binary search for the limit at which a program turns bad, with probes that may be skipped."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Mapping

MAX_SKIPS = 24
"""The value of `max_skips` in the bisector's own searches."""


class Outcome(enum.StrEnum):
    """The result of one probe."""

    GOOD = "good"
    BAD = "bad"
    SKIP = "skip"


@dataclasses.dataclass(frozen=True)
class Answer:
    """The outcome of a probe, and the number of steps that it counted.

    Attributes:
        outcome: Whether the program was good or bad under the limit, or could not be judged.
        total: The number of steps to which a limit can apply.
    """

    outcome: Outcome
    total: int = 0


@dataclasses.dataclass(frozen=True)
class Boundary:
    """The result of `search`.

    Attributes:
        last_good: The largest good limit below `first_bad`, or None if no limit was good.
        first_bad: The smallest bad limit, or None if no limit was bad.
        total: The number of steps.
        outcomes: The outcome of each limit probed. The unlimited probe is listed under `total`.
    """

    last_good: int | None
    first_bad: int | None
    total: int
    outcomes: Mapping[int, Outcome]

    @property
    def exact(self) -> bool:
        """Whether the boundary is a single step. Skipped probes can leave a wider range."""
        return self.last_good is not None and self.first_bad == self.last_good + 1


def search(probe: Callable[[int | None], Answer], *, max_skips: int | None = None) -> Boundary:
    """Find a good limit and a bad one above it, with only skipped limits between them.

    No limit is probed twice. Without skips there are at most `ceil(log2(total)) + 2` probes.

    Args:
        probe: Runs the program with a limit on its steps. None means no limit, and 0 no step. The
            larger `total` of those two answers bounds the search.
        max_skips: The number of skipped probes after which the range found so far is returned.

    Returns:
        The boundary between the good and the bad limits.
    """
    unlimited = probe(None)
    if unlimited.outcome is Outcome.GOOD:
        return Boundary(unlimited.total, None, unlimited.total, {unlimited.total: Outcome.GOOD})
    disabled = probe(0)
    # Different outcomes are at least one step apart, even if the probe counted none.
    total = max(unlimited.total, disabled.total, int(unlimited.outcome is not disabled.outcome))
    outcomes = {total: unlimited.outcome, 0: disabled.outcome}

    def list_limits(outcome: Outcome) -> list[int]:
        return [limit for limit in outcomes if outcomes[limit] is outcome]

    while True:
        first_bad = min(list_limits(Outcome.BAD), default=None)
        upper = total if first_bad is None else first_bad
        last_good = max((n for n in list_limits(Outcome.GOOD) if n < upper), default=None)
        probed = sorted(limit for limit in outcomes if (last_good or 0) <= limit <= upper)
        # Skips are usually contiguous, so the middle of the widest interval is probed next.
        left, right = max(
            itertools.pairwise(probed), key=lambda pair: pair[1] - pair[0], default=(0, 0)
        )
        has_too_many_skips = max_skips is not None and len(list_limits(Outcome.SKIP)) > max_skips
        if right - left <= 1 or has_too_many_skips:
            return Boundary(last_good, first_bad, total, outcomes)
        middle = (left + right) // 2
        outcomes[middle] = probe(middle).outcome


def confirm(probe: Callable[[int], Answer], boundary: Boundary) -> tuple[int, ...]:
    """Probe both limits of a boundary again, to detect a flaky program.

    Args:
        probe: Runs the program with a limit, as for `search`.
        boundary: The result of `search`.

    Returns:
        The limits whose outcome has changed. The tuple is empty if the boundary is confirmed.
    """
    limits = (limit for limit in (boundary.last_good, boundary.first_bad) if limit is not None)
    return tuple(limit for limit in limits if probe(limit).outcome is not boundary.outcomes[limit])


def get_inconclusive_reason(
    boundary: Boundary, flaky_limits: tuple[int, ...] = (), offset: int = 0
) -> str:
    """Return why `boundary` identifies no single step, or an empty string if it does."""
    if flaky_limits:
        return f"the program is flaky: limit {offset + flaky_limits[0]} had two different outcomes"
    if not boundary.exact:
        return "skipped probes hide the boundary, which lies between the last good and first bad"
    return ""
