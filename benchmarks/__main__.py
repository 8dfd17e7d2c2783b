"""`python -m benchmarks [SUITE ...]`: time fnlib and its peers.

`python -m benchmarks compile` compiles the main workloads for an H100 instead.
"""

import argparse
import contextlib
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import report
from benchmarks.harness.case import Options, find_suites, load_cases
from benchmarks.harness.process_pool import ProcessPool
from benchmarks.harness.session import run_cases


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, suites = parser.add_argument, find_suites()
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)}; default: all")
    add("-k", "--cases", type=re.compile, default="", help="only cases whose name matches")
    add("--peers", type=re.compile, default="", help="only peers whose name matches")
    add("--device", choices=["cpu", "cuda"], default="cuda" if report.get_gpu_name() else "cpu")
    add("--data", type=lambda text: Path(text).resolve(), help="a directory of data sets")
    add("--seconds", type=float, default=Options.min_seconds, help="minimum duration of a timing")
    add("--repeats", type=int, default=Options.min_repeats, help="minimum number of timed calls")
    add("--jobs", type=int, default=Options.job_count, help="concurrent warm-up processes")
    add("--time-limit", type=float, help="stop the run after this many seconds")
    add("--json", type=Path, default=Path("benchmark-results.json"), help="the output file")
    arguments = parser.parse_args(argv)
    if unknown := sorted(set(arguments.suites) - set(suites)):
        parser.error(f"unknown suite {', '.join(unknown)}; expected any of {', '.join(suites)}")
    if min(arguments.repeats, arguments.jobs) < 1:
        parser.error("--repeats and --jobs must be at least 1")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if an implementation failed or disagreed. A missed target is only reported."""
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "compile":
        # Imported here because it loads JAX, which the timing harness must not.
        from benchmarks import compile as compile_command

        return compile_command.main(argv[1:])
    arguments = parse_arguments(argv)
    options = Options(
        arguments.device, arguments.data, arguments.seconds, arguments.repeats, arguments.jobs
    )
    deadline = None if arguments.time_limit is None else time.monotonic() + arguments.time_limit
    cases = [
        (suite, case)
        for suite in arguments.suites or find_suites()
        for case in load_cases(suite, options, arguments.cases, arguments.peers)
    ]
    if not cases:
        sys.exit(f"no case matches {arguments.cases.pattern!r}")
    with contextlib.closing(ProcessPool()) as pool:
        outcomes = run_cases(cases, options, pool, deadline, arguments.json)
    return int(any(outcome.errors for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
