"""Diagnose one call of a jitted function that was captured from another program."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from fnlib.bisector._diagnosis import Diagnosis, Probe, Verdict
from fnlib.bisector._function.classifier import ResultClassifier
from fnlib.bisector._function.comparison import Expectation, Leaves, compute_distance
from fnlib.bisector._function.explainer import Explainer
from fnlib.bisector._function.program import ProgramInfo
from fnlib.bisector._function.runner import Runner, Variant
from fnlib.bisector._function.session import Session
from fnlib.bisector._function.window_search import FaultLocation
from fnlib.bisector._function.worker import Worker, WorkerError, WorkerSpec
from fnlib.bisector._options import CompilerOptions


@dataclasses.dataclass(frozen=True)
class CapturedCall:
    """A function and its arguments, with its outputs on both sides of a command's boundary.

    The outputs are empty for a call that was captured before it crashed.
    """

    worker_spec: WorkerSpec
    pickled_factory: bytes
    info: ProgramInfo
    good_outputs: Leaves
    bad_outputs: Leaves


def diagnose_captured_call(
    call: CapturedCall,
    remedy: CompilerOptions | None,
    directory: Path,
    *,
    timeout: float,
    include_data: bool,
    progress: Callable[[Probe], None],
) -> Diagnosis:
    """Return the verdict, the difference, the culprit, the kernels and a reproducer for `call`.

    `remedy` fixes the command. This process does not initialize a JAX backend.
    """
    with contextlib.closing(Worker(call.worker_spec, call.pickled_factory)) as worker:
        session = Session(worker, timeout, progress)
        explainer = Explainer(session, ResultClassifier(call.info.output_names), call.info)
        eager = session.call(Runner.run_eagerly, directory / "progress")
        if isinstance(eager, WorkerError):
            reason = f"the function does not run op by op ({eager})"
            return Diagnosis(Verdict.INCONCLUSIVE, reason)
        if call.bad_outputs:
            diagnosis, location = _locate_wrong_result(explainer, call, eager)
        else:
            diagnosis, location = _locate_crash(explainer)
        if location.window is None:
            note = location.inconclusive_reason or "the fault did not show outside the program"
            return dataclasses.replace(diagnosis, notes=(note,))
        return explainer.describe_window(diagnosis, location.window, remedy, include_data)


def _locate_crash(explainer: Explainer) -> tuple[Diagnosis, FaultLocation]:
    diagnosis = Diagnosis(Verdict.CRASHED, "jit fails, but the function runs op by op")
    result = explainer.session.run_jitted(Variant())
    if not isinstance(result, WorkerError):
        return diagnosis, FaultLocation()
    explainer.classifier.target_error = result
    return diagnosis, explainer.find_window(diagnosis.verdict)


def _locate_wrong_result(
    explainer: Explainer, call: CapturedCall, eager: Leaves
) -> tuple[Diagnosis, FaultLocation]:
    classifier, good, bad = explainer.classifier, call.good_outputs, call.bad_outputs
    # The command can be stricter than the default tolerance, for example if it compares bits.
    default = Expectation(good, good)
    classifier.expectation = Expectation(good, good, 0, 0) if default.met_by(bad) else default
    diagnosis = classifier.classify_fault(explainer.session, bad, good)
    assert classifier.signature is not None
    eager_value, good_value, bad_value = map(classifier.signature.get_element, (eager, good, bad))
    if compute_distance(eager_value, bad_value) < compute_distance(eager_value, good_value):
        # The fault is in one operation, as with TF32, so compiling windows cannot locate it.
        return diagnosis, explainer.find_imprecise_equation()
    classifier.expectation = Expectation(eager, eager, 0, 0)
    return diagnosis, explainer.find_window(diagnosis.verdict)
