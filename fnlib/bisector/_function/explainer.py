"""Trace a classified fault to its equation, its kernels, its remedies and a reproducer."""

import dataclasses
import functools
from collections.abc import Callable

from fnlib.bisector._diagnosis import Diagnosis, Kernels, Reproducer, Verdict
from fnlib.bisector._function.classifier import ResultClassifier
from fnlib.bisector._function.program import ProgramInfo
from fnlib.bisector._function.reproducer import create_reproducer
from fnlib.bisector._function.runner import Runner, Variant
from fnlib.bisector._function.session import Result, Session
from fnlib.bisector._function.window_search import FaultLocation, find_bad_window
from fnlib.bisector._function.worker import WorkerError
from fnlib.bisector._options import (
    CompilerOptions,
    disable_passes,
    find_remedies,
    format_options,
    get_common_passes,
)
from fnlib.bisector._search import (
    MAX_SKIPS,
    Answer,
    Outcome,
    confirm,
    get_inconclusive_reason,
    search,
)

_HINT_COUNT = 3
# In a smaller program, the search costs less than the run that finds the hints.
_MIN_HINTED_EQUATION_COUNT = 128


class Explainer:
    """Runs the probes that follow the classification of a fault."""

    def __init__(self, session: Session, classifier: ResultClassifier, info: ProgramInfo) -> None:
        self.session, self.classifier, self.info = session, classifier, info
        self._jitted_results: dict[Variant, Result] = {}

    def find_window(self, verdict: Verdict) -> FaultLocation:
        """Find the equations that give the fault when they are compiled together."""
        equation_count, hints = len(self.info.equations), []
        if verdict is Verdict.ROUNDING and equation_count >= _MIN_HINTED_EQUATION_COUNT:
            hints = self.session.call(Runner.find_ill_conditioned_equations, _HINT_COUNT)
        hints = [] if isinstance(hints, WorkerError) else hints
        return find_bad_window(equation_count, self._probe_window, hints)

    def find_imprecise_equation(self) -> FaultLocation:
        """Find the first equation that gives the fault when it does not run in float64."""
        equation_count = len(self.info.equations)

        def probe(limit: int | None) -> Answer:
            if limit is None:
                return Answer(Outcome.BAD, equation_count)
            result = self.session.call(Runner.run_in_mixed_precision, limit)
            return Answer(self._record_probe(f"float64 from equation {limit}", result))

        boundary = search(probe, max_skips=MAX_SKIPS)
        if boundary.last_good is None or boundary.first_bad is None:
            return FaultLocation()
        reason = get_inconclusive_reason(boundary, confirm(probe, boundary))
        window = None if reason else range(boundary.last_good, boundary.first_bad)
        return FaultLocation(boundary.last_good, boundary.first_bad, window, reason)

    def run_jitted(self, variant: Variant, setting: str = "") -> Result:
        """Return the result of a variant of the entire program, which is run only once."""
        if variant not in self._jitted_results:
            result = self._jitted_results[variant] = self.session.run_jitted(variant)
            self._record_probe(setting or f"jit {format_options(variant.options)}", result)
        return self._jitted_results[variant]

    def probe_jitted(self, options: CompilerOptions, setting: str = "") -> Outcome:
        return self.classifier.get_outcome(self.run_jitted(Variant(options), setting))

    def find_remedies(
        self, window: range | None, probe: Callable[[CompilerOptions], Outcome] | None = None
    ) -> tuple[CompilerOptions, ...]:
        """Find the options that remove the fault from `window`, or from the entire program."""
        passes = self.session.call(Runner.list_passes, window)
        if isinstance(passes, WorkerError):
            passes = get_common_passes(self.info.platform)
        if probe is None:
            probe = functools.partial(self._probe_window, window) if window else self.probe_jitted
        return find_remedies(passes, self.info.platform, probe)

    def describe_window(
        self,
        diagnosis: Diagnosis,
        window: range,
        remedy: CompilerOptions | None,
        include_data: bool,
    ) -> Diagnosis:
        """Add the culprit, the kernels and the reproducer. `remedy` makes `window` good."""
        kernels, fusion = self._describe_kernels(window, remedy)
        reproducer = self._create_reproducer(window, remedy, diagnosis.verdict, include_data)
        notes = diagnosis.notes
        if reproducer and not reproducer.confirmed and not include_data:
            notes += ("the reproducer did not show the fault on generated data",)
        culprit = self.info.get_culprit(window[-1], fusion)
        return dataclasses.replace(
            diagnosis, culprit=culprit, kernels=kernels, reproducer=reproducer, notes=notes
        )

    def _record_probe(self, setting: str, result: Result) -> Outcome:
        return self.session.record_probe(setting, self.classifier.get_outcome(result), result)

    def _probe_window(self, window: range, options: CompilerOptions | None = None) -> Outcome:
        setting = f"equations {window.start}:{window.stop} {format_options(options or {})}"
        return self._record_probe(setting.strip(), self.session.run_window(window, options or {}))

    def _describe_kernels(
        self, window: range, remedy: CompilerOptions | None
    ) -> tuple[Kernels | None, str | None]:
        good_window = window if remedy else window[-1:]
        before = self.session.call(Runner.describe_kernels, good_window, remedy or {}, True)
        after = self.session.call(Runner.describe_kernels, window, {}, False)
        if isinstance(before, WorkerError):
            return None, None
        if isinstance(after, WorkerError):
            return Kernels(before[0], f"(not compiled: {after})"), None
        return Kernels(before[0], after[0]), after[1]

    def _create_reproducer(
        self, window: range, remedy: CompilerOptions | None, verdict: Verdict, include_data: bool
    ) -> Reproducer | None:
        is_crash = verdict is Verdict.CRASHED
        exported = self.session.call(Runner.export_window, window, is_crash)
        if isinstance(exported, WorkerError):
            return None
        modules, inputs = exported
        # A standalone script has neither the callback's Python function nor a mesh.
        if any("callback" in text or "num_partitions = 1 " not in text for text in modules):
            return None

        def shows_fault(script: str) -> bool:
            result = self.session.call(Runner.run_reproducer, script)
            if isinstance(result, WorkerError):
                return self.classifier.get_outcome(result) is Outcome.BAD
            return result

        return create_reproducer(
            modules,
            inputs,
            remedy or disable_passes(get_common_passes(self.info.platform)),
            rtol=None if is_crash else 1e-3 if verdict is Verdict.MISCOMPILED else 0,
            include_data=include_data,
            environment=self.info.environment,
            shows_fault=shows_fault,
        )
