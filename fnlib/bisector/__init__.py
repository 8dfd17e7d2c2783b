"""Find the source line, the fusion and the XLA pass behind a result that `jax.jit` changes."""

from fnlib.bisector._command.api import bisect_command
from fnlib.bisector._diagnosis import (
    Culprit,
    Diagnosis,
    Difference,
    Kernels,
    Probe,
    Reproducer,
    Verdict,
    Workaround,
)
from fnlib.bisector._function.api import bisect
from fnlib.bisector._function.comparison import Expectation
from fnlib.bisector._function.isolate import isolate
from fnlib.bisector._search import Answer, Boundary, Outcome, confirm, search

__all__ = [
    "Answer",
    "Boundary",
    "Culprit",
    "Diagnosis",
    "Difference",
    "Expectation",
    "Kernels",
    "Outcome",
    "Probe",
    "Reproducer",
    "Verdict",
    "Workaround",
    "bisect",
    "bisect_command",
    "confirm",
    "isolate",
    "search",
]
