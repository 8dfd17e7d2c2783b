"""The sequence of probes that diagnoses a function."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fnlib.bisector._diagnosis import Diagnosis, Verdict
from fnlib.bisector._function.classifier import ResultClassifier
from fnlib.bisector._function.comparison import ErrorSignature, to_numpy
from fnlib.bisector._function.explainer import Explainer
from fnlib.bisector._function.perturbation import MATMUL_PRIMITIVES
from fnlib.bisector._function.program import ProgramInfo, TracedProgram
from fnlib.bisector._function.runner import Runner, Variant
from fnlib.bisector._function.session import Result, Session
from fnlib.bisector._function.window_search import FaultLocation
from fnlib.bisector._function.workarounds import (
    WorkaroundCandidate,
    create_isolating_candidate,
    create_option_candidate,
    select_workaround,
)
from fnlib.bisector._function.worker import TIMEOUT, WorkerError
from fnlib.bisector._options import (
    FORCE_RECOMPILATION,
    HIGHEST_PRECISION,
    CompilerOptions,
    disable_passes,
    get_disabled_passes,
)
from fnlib.bisector._search import Outcome


class FunctionBisector:
    def __init__(
        self,
        program: TracedProgram,
        info: ProgramInfo,
        session: Session,
        directory: Path,
        include_data: bool,
    ) -> None:
        self._program, self._info, self._session = program, info, session
        self._progress_file = directory / "progress"
        self._include_data = include_data

    def diagnose(
        self, create_classifier: Callable[[list[Any], Result], ResultClassifier]
    ) -> Diagnosis:
        """Run the bisection. `create_classifier` takes any outputs and the op-by-op result."""
        session = self._session
        session.prefetch(Runner.run_jitted, Variant())
        # A loop in float64 is bounded by its op-by-op trip count, which is not known yet.
        if all(name != "while" for name, _ in self._info.equations):
            session.prefetch(Runner.run_in_float64)
        eager, eager_seconds = self._run_eagerly(), session.elapsed_seconds
        jitted, jitted_seconds = session.run_jitted(Variant()), session.elapsed_seconds
        outputs = eager if isinstance(jitted, WorkerError) else jitted
        if isinstance(outputs, WorkerError):
            assert isinstance(jitted, WorkerError)
            return self._diagnose_unconditional_crash(jitted)
        classifier = create_classifier(outputs, eager)

        def record_run(setting: str, result: Result, seconds: float) -> bool:
            session.elapsed_seconds, is_correct = seconds, classifier.is_correct(result)
            session.record_probe(setting, Outcome.GOOD if is_correct else Outcome.BAD, result)
            return is_correct

        is_eager_correct = record_run("op by op", eager, eager_seconds)
        is_jitted_correct = record_run("jit", jitted, jitted_seconds)
        explainer = Explainer(session, classifier, self._info)
        if isinstance(jitted, WorkerError):
            classifier.target_error = jitted
            reason = f"jit fails ({jitted}), but the function runs op by op"
            return self._explain_fault(explainer, Diagnosis(Verdict.CRASHED, reason))
        has_criterion = classifier.expectation or classifier.check
        if is_jitted_correct and (has_criterion or not isinstance(eager, WorkerError)):
            notes = () if is_eager_correct else ("the op-by-op result is not as expected",)
            return Diagnosis(Verdict.AGREES, "jit gives the expected result", notes=notes)
        if isinstance(eager, WorkerError):
            return Diagnosis(Verdict.INCONCLUSIVE, f"the function does not run op by op ({eager})")
        if not is_eager_correct:
            return self._diagnose_eager_fault(explainer, eager)
        # The second worker is idle until the culprit is known, and fusion is the usual cause.
        session.prefetch(Runner.run_jitted, Variant(disable_passes(["fusion"])))
        if not classifier.is_correct(self._run_eagerly()):
            return Diagnosis(Verdict.INCONCLUSIVE, "the program is flaky: two op-by-op runs differ")
        diagnosis = classifier.classify_fault(session, to_numpy(jitted), to_numpy(eager))
        return self._explain_fault(explainer, diagnosis)

    def _run_eagerly(self) -> Result:
        return self._session.call(Runner.run_eagerly, self._progress_file)

    def _explain_fault(self, explainer: Explainer, diagnosis: Diagnosis) -> Diagnosis:
        location = explainer.find_window(diagnosis.verdict)
        diagnosis = _add_location(diagnosis, location)
        remedies, candidates = (), []
        if window := location.window:
            if culprit := self._info.get_culprit(window[-1]):
                candidates.append(create_isolating_candidate(self._program, culprit))
                self._session.prefetch(Runner.run_jitted, candidates[0].variant)
            # A window compiles quickly, so it screens the options for the entire program.
            remedies = explainer.find_remedies(window)
            remedy = remedies[0] if remedies else None
            diagnosis = explainer.describe_window(diagnosis, window, remedy, self._include_data)
        elif explainer.probe_jitted(FORCE_RECOMPILATION, "jit, again") is not Outcome.BAD:
            reason = "the program is flaky: a second jitted run did not show the fault"
            return dataclasses.replace(diagnosis, verdict=Verdict.INCONCLUSIVE, reason=reason)
        remedies = tuple(r for r in remedies if explainer.probe_jitted(r) is Outcome.GOOD)
        remedies = remedies or explainer.find_remedies(None)
        return self._add_workaround(explainer, diagnosis, remedies, candidates)

    def _add_workaround(
        self,
        explainer: Explainer,
        diagnosis: Diagnosis,
        remedies: tuple[CompilerOptions, ...],
        preferred: list[WorkaroundCandidate],
    ) -> Diagnosis:
        def create_candidates(remedies: tuple[CompilerOptions, ...]) -> list[WorkaroundCandidate]:
            return [create_option_candidate(self._program, options) for options in remedies]

        def probe_all_faults(options: CompilerOptions) -> Outcome:
            result = explainer.run_jitted(Variant(options))
            if explainer.classifier.is_correct_up_to_rounding(result):
                return Outcome.GOOD
            return Outcome.SKIP if explainer.probe_jitted(options) is Outcome.SKIP else Outcome.BAD

        workaround, notes = select_workaround(explainer, preferred + create_candidates(remedies))
        if workaround is None and remedies:
            candidates = create_candidates(explainer.find_remedies(None, probe_all_faults))
            workaround, notes = select_workaround(explainer, candidates)
            notes = ("the result is still wrong without this fault, so there is another", *notes)
        return dataclasses.replace(
            diagnosis,
            passes=get_disabled_passes(remedies),
            remedies=remedies,
            workaround=workaround,
            notes=(*diagnosis.notes, *notes),
        )

    def _diagnose_eager_fault(self, explainer: Explainer, eager: list[Any]) -> Diagnosis:
        """Diagnose a result that is also wrong op by op, as with TF32 or approximate division."""
        classifier, actual, difference = explainer.classifier, to_numpy(eager), None
        if (expectation := classifier.expectation) and not expectation.met_by(actual):
            signature = ErrorSignature.from_errors(expectation.errors(actual), expectation.leaves)
            float64 = self._session.run_in_float64()
            float64 = None if isinstance(float64, WorkerError) else float64
            difference = classifier.describe_difference(
                signature, actual, expectation.leaves, float64
            )
        location = explainer.find_imprecise_equation()
        if location.window is None:
            reason = (
                "the op-by-op result is wrong too, so the function or one operation is at fault"
            )
            return _add_location(Diagnosis(Verdict.WRONG_WITHOUT_JIT, reason, difference), location)
        index = location.window[0]
        name = self._info.equations[index][0]
        reason = (
            f"the result is right in float64, and turns wrong when {name} uses its own precision"
        )
        culprit = self._info.get_culprit(index)
        diagnosis = Diagnosis(Verdict.WRONG_WITHOUT_JIT, reason, difference, culprit)
        diagnosis = _add_location(diagnosis, location)
        if name in MATMUL_PRIMITIVES and explainer.probe_jitted(HIGHEST_PRECISION) is Outcome.GOOD:
            diagnosis = explainer.describe_window(
                diagnosis, location.window, HIGHEST_PRECISION, self._include_data
            )
            return self._add_workaround(explainer, diagnosis, (HIGHEST_PRECISION,), [])
        return diagnosis

    def _diagnose_unconditional_crash(self, error: WorkerError) -> Diagnosis:
        """Name an operation only if a second op-by-op run fails at the same one."""
        self._session.record_probe("jit", Outcome.BAD, error)
        (first_index,) = np.fromfile(self._progress_file, np.int64)
        result = self._run_eagerly()
        (second_index,) = np.fromfile(self._progress_file, np.int64)
        outcome = Outcome.BAD if isinstance(result, WorkerError) else Outcome.GOOD
        self._session.record_probe("op by op", outcome, result)
        # An infinite loop is interrupted at an arbitrary operation, so a timeout identifies none.
        is_repeated = isinstance(result, WorkerError) and result.kind != TIMEOUT
        is_located = is_repeated and first_index == second_index
        culprit = self._info.get_culprit(int(first_index)) if is_located else None
        reason = f"the function fails with and without jit ({error})"
        return Diagnosis(Verdict.CRASHED, reason, culprit=culprit)


def _add_location(diagnosis: Diagnosis, location: FaultLocation) -> Diagnosis:
    notes = (*diagnosis.notes, *filter(None, [location.inconclusive_reason]))
    return dataclasses.replace(
        diagnosis, last_good=location.last_good, first_bad=location.first_bad, notes=notes
    )
