"""The types that a benchmark suite declares, and suite discovery."""

import importlib
import importlib.util
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import benchmarks

# Modules of `benchmarks` that are subcommands and not timed suites.
_SUBCOMMANDS = frozenset({"compile"})


@dataclass(frozen=True)
class Options:
    """The command-line options that a suite receives.

    Attributes:
        device: The device type to run on.
        data_directory: A directory of data sets, or None to use generated data.
        min_seconds: The minimum total duration of each implementation's timed calls.
        min_repeats: The minimum number of timed calls.
        job_count: The number of implementations that warm up concurrently.
        timing_timeout: The maximum seconds for which one timing may pause other processes.
    """

    device: Literal["cpu", "cuda"] = "cpu"
    data_directory: Path | None = None
    min_seconds: float = 2.0
    min_repeats: int = 3
    job_count: int = 1
    timing_timeout: float | None = None


@dataclass(frozen=True)
class Run:
    """An implementation that is set up and ready to be timed.

    Attributes:
        call: The timed function. The harness waits for the arrays that it returns.
        value: Maps the first call's result to the arrays that all implementations must agree on.
        step_count: The number of steps in one call. Median and spread are reported per step.
        metrics: Returns additional named metrics. It is called after the timing.
    """

    call: Callable[[], Any]
    value: Callable[[Any], Any] = lambda result: result
    step_count: int = 1
    metrics: Callable[[], Mapping[str, float]] = dict


@dataclass(frozen=True)
class Implementation:
    """One implementation of a case.

    Attributes:
        name: The label in reports.
        setup: Runs in a new process and returns the function to time.
        required_modules: The implementation is reported as missing unless these are installed.
    """

    name: str
    setup: Callable[[], Run]
    required_modules: Sequence[str] = ()

    def find_missing_modules(self) -> list[str]:
        return [name for name in self.required_modules if importlib.util.find_spec(name) is None]


@dataclass(frozen=True)
class Case:
    """One workload, its implementations and fnlib's targets.

    Attributes:
        name: The label in reports, which `-k` matches.
        candidate: fnlib's implementation.
        peers: The implementations that `candidate` is compared with.
        speedup: The minimum ratio of the fastest peer's time to the candidate's.
        speedup_over: The minimum ratio for individual peers, by name.
        first_call_speedup_over: The same for the duration of the first call.
        upper_bounds: Bounds on the candidate's metrics, by name: `median_ms`, `first_call_s`,
            `peak_mib`, `working_mib` or a key of `Run.metrics`.
        tolerance: The maximum difference from a peer's value, relative to its largest magnitude.
        group: The cases of a group also report the geometric mean of their ratios.
        group_speedup: The minimum value of that mean.
        group_peer: The peer whose ratios are averaged. The default is each case's fastest.
    """

    name: str
    candidate: Implementation
    peers: Sequence[Implementation] = ()
    speedup: float | None = None
    speedup_over: Mapping[str, float] = field(default_factory=dict)
    first_call_speedup_over: Mapping[str, float] = field(default_factory=dict)
    upper_bounds: Mapping[str, float] = field(default_factory=dict)
    tolerance: float = 1e-4
    group: str | None = None
    group_speedup: float | None = None
    group_peer: str | None = None

    @property
    def implementations(self) -> list[Implementation]:
        return [self.candidate, *self.peers]


def find_suites() -> list[str]:
    """Return the names of the modules that define `create_cases`."""
    return [
        module.name
        for module in pkgutil.iter_modules(benchmarks.__path__)
        if not (module.ispkg or module.name == "__main__" or module.name in _SUBCOMMANDS)
    ]


def load_cases(
    suite: str,
    options: Options,
    case_pattern: str | re.Pattern = "",
    peer_pattern: str | re.Pattern = "",
) -> list[Case]:
    """Return the cases that match `case_pattern`, with the peers that match `peer_pattern`."""
    return [
        replace(case, peers=[peer for peer in case.peers if re.search(peer_pattern, peer.name)])
        for case in importlib.import_module(f"benchmarks.{suite}").create_cases(options)
        if re.search(case_pattern, case.name)
    ]
