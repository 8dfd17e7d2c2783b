"""Time the bisector on one faulty line in a transformer's training step.

There is no peer. Each bisection runs once, so the result is `first_call_s` and not the median.
"""

import functools
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Case, Implementation, Options, Run

_PROGRAM = Path(__file__).parent / "workloads" / "buried_fault.py"
# The form, the fault and the target in seconds.
_CASES = [
    ("function", "cancellation", 20),
    ("function", "division", 20),
    ("command", "cancellation", 180),
]


def create_run(form: str, fault: str) -> Run:
    os.environ["FAULT"] = fault
    from benchmarks.workloads.buried_fault import args, train_step
    from fnlib.bisector import bisect, bisect_command

    @functools.cache
    def run_bisection() -> int:
        if form == "command":
            command = shlex.join([sys.executable, str(_PROGRAM)])
            diagnosis = bisect_command(command, bad_on="loss: nan", resume=False, protect=[])
        else:
            diagnosis = bisect(train_step, *args)
        if not (diagnosis.culprit and diagnosis.culprit.text.endswith(f"# fault: {fault}")):
            raise AssertionError(f"The faulty line was not found:\n{diagnosis}")
        if not diagnosis.workaround:
            raise AssertionError(f"No workaround was verified:\n{diagnosis}")
        return len(diagnosis.probes)

    return Run(run_bisection, metrics=lambda: {"probes": run_bisection()})


def create_cases(options: Options) -> Iterator[Case]:
    if options.device != "cpu":
        return
    for form, fault, seconds in _CASES:
        candidate = Implementation("fnlib", functools.partial(create_run, form, fault))
        yield Case(f"{form}, {fault}", candidate, upper_bounds={"first_call_s": seconds})
