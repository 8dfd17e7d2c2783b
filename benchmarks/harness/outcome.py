"""Compare a case's measurements with each other and with its targets."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.harness.case import Case
from benchmarks.harness.worker import Measurement


@dataclass(frozen=True)
class Target:
    name: str
    bound: str
    measured: float
    is_met: bool


@dataclass
class Outcome:
    """A case's metrics by implementation. `ratio` is the fastest peer's time over fnlib's.

    A peer whose result differs is an error, but its time still counts, so that a fault in a peer
    cannot raise the ratio.
    """

    name: str
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    ratio: float | None = None
    ratios: dict[str, float] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    missing: dict[str, list[str]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    unfinished: list[str] = field(default_factory=list)


def compare_to_lower_bound(name: str, measured: float, bound: float) -> Target:
    return Target(name, f">= {bound:g}", measured, measured >= bound)


def compare_to_upper_bound(name: str, measured: float, bound: float) -> Target:
    return Target(name, f"<= {bound:g}", measured, measured <= bound)


def evaluate_case(case: Case, results: Mapping[str, Measurement | str]) -> Outcome:
    """Return the outcome so far, given a measurement or an error message per implementation."""
    outcome = Outcome(case.name)
    candidate = None
    for implementation in case.implementations:
        name, result = implementation.name, results.get(implementation.name)
        if missing_modules := implementation.find_missing_modules():
            outcome.missing[name] = missing_modules
        elif result is None:
            outcome.unfinished.append(name)
        elif isinstance(result, str):
            outcome.errors[name] = result
        else:
            outcome.metrics[name] = result.metrics
            if implementation is case.candidate:
                candidate = result
            elif candidate and (mismatch := _find_mismatch(candidate, result, case.tolerance)):
                outcome.errors[name] = mismatch
    if candidate is not None:
        outcome.ratios = {
            name: metrics["median_ms"] / candidate.metrics["median_ms"]
            for name, metrics in outcome.metrics.items()
            if name != case.candidate.name
        }
        outcome.ratio = min(outcome.ratios.values(), default=None)
        outcome.targets = list(_evaluate_targets(case, outcome))
    return outcome


def summarize_groups(cases: Sequence[Case], outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return one outcome per group, with the geometric mean of its cases' ratios."""
    groups: dict[tuple[str, float | None], list[float]] = {}
    for case, outcome in zip(cases, outcomes, strict=True):
        ratio = outcome.ratio if case.group_peer is None else outcome.ratios.get(case.group_peer)
        if case.group is not None and ratio is not None:
            groups.setdefault((case.group, case.group_speedup), []).append(ratio)
    summaries = []
    for (group, bound), ratios in groups.items():
        mean = statistics.geometric_mean(ratios)
        targets = [] if bound is None else [compare_to_lower_bound("geometric mean", mean, bound)]
        summaries.append(Outcome(f"{group}: mean of {len(ratios)}", ratio=mean, targets=targets))
    return summaries


def _find_mismatch(candidate: Measurement, peer: Measurement, tolerance: float) -> str | None:
    candidate_shapes = [array.shape for array in candidate.value]
    peer_shapes = [array.shape for array in peer.value]
    if not candidate.value or candidate_shapes != peer_shapes:
        return f"its result has shapes {peer_shapes}, but fnlib's has {candidate_shapes}"
    for actual, expected in zip(candidate.value, peer.value, strict=True):
        difference = np.abs(actual - expected).max(initial=0)
        max_difference = tolerance * np.abs(expected).max(initial=0)
        if not difference <= max_difference < np.inf:
            return f"it differs from fnlib by {difference:.3g} (> {max_difference:.3g})"
    return None


def _evaluate_targets(case: Case, outcome: Outcome) -> Iterator[Target]:
    metrics = outcome.metrics[case.candidate.name]
    for name, bound in case.upper_bounds.items():
        yield compare_to_upper_bound(name, metrics[name], bound)
    if case.speedup is not None and outcome.ratio is not None and not outcome.unfinished:
        yield compare_to_lower_bound("ratio to the fastest peer", outcome.ratio, case.speedup)
    for name, bound in case.speedup_over.items():
        if name in outcome.ratios:
            yield compare_to_lower_bound(f"ratio to {name}", outcome.ratios[name], bound)
    for name, bound in case.first_call_speedup_over.items():
        if name in outcome.ratios:
            ratio = outcome.metrics[name]["first_call_s"] / metrics["first_call_s"]
            yield compare_to_lower_bound(f"first call, ratio to {name}", ratio, bound)
