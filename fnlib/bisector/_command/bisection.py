"""The sequence of probes that diagnoses a command."""

import dataclasses
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from fnlib.bisector._command.capture import load_captured_call
from fnlib.bisector._command.config import CompilationConfig
from fnlib.bisector._command.fusion_body import FusionKind
from fnlib.bisector._command.fusion_step import describe_step, list_likely_remedies
from fnlib.bisector._command.prober import CommandProber
from fnlib.bisector._diagnosis import Diagnosis, Verdict, Workaround
from fnlib.bisector._function.captured_call import diagnose_captured_call
from fnlib.bisector._function.worker import WorkerStartError
from fnlib.bisector._options import (
    HIGHEST_PRECISION,
    MATMUL_PRECISION,
    CompilerOptions,
    create_dump_options,
    find_remedies,
    format_options,
    get_common_passes,
    get_disabled_passes,
    list_dumped_passes,
)
from fnlib.bisector._search import (
    MAX_SKIPS,
    Answer,
    Boundary,
    Outcome,
    confirm,
    get_inconclusive_reason,
    search,
)

# Op-by-op execution is much slower than the command, whose own timeout is only a lower bound.
_MIN_CALL_TIMEOUT_SECONDS = 300.0


class CommandBisector:
    """Searches a command's fusion steps, then its passes, then the call that shows the fault."""

    def __init__(self, prober: CommandProber, include_data: bool) -> None:
        self._prober, self._include_data = prober, include_data
        self._unlimited = prober.run_unlimited()
        self._platform = self._unlimited.report.platform

    def diagnose(self) -> Diagnosis:
        boundary = search(self._probe_limit, max_skips=MAX_SKIPS)
        if self._unlimited.outcome is Outcome.GOOD:
            diagnosis = Diagnosis(Verdict.AGREES, "the command is good with no limit on fusion")
        elif boundary.first_bad is None:
            diagnosis = Diagnosis(Verdict.INCONCLUSIVE, "no run was bad")
        elif boundary.first_bad == 0:
            diagnosis = self._diagnose_pass_fault()
        elif reason := get_inconclusive_reason(boundary):
            diagnosis = Diagnosis(Verdict.INCONCLUSIVE, reason)
        else:
            diagnosis = self._diagnose_fusion_fault(boundary, boundary.first_bad - 1)
        return dataclasses.replace(
            diagnosis, last_good=boundary.last_good, first_bad=boundary.first_bad
        )

    def _probe_limit(self, limit: int | None) -> Answer:
        result = self._unlimited
        if limit is not None:
            result = self._prober.run_probe(f"limit {limit}", CompilationConfig(limit))
        return Answer(result.outcome, result.report.step_count)

    def _probe_options(self, options: CompilerOptions) -> Outcome:
        config = CompilationConfig(options=options)
        return self._prober.run_probe(format_options(options), config).outcome

    def _diagnose_fusion_fault(self, boundary: Boundary, step_index: int) -> Diagnosis:
        reports = []

        def repeat_probe(limit: int) -> Answer:
            config = CompilationConfig(limit, reported_step=step_index)
            result = self._prober.run_probe(f"limit {limit}, again", config, use_journal=False)
            reports.append(result.report)
            return Answer(result.outcome)

        if reason := get_inconclusive_reason(boundary, confirm(repeat_probe, boundary)):
            return Diagnosis(Verdict.INCONCLUSIVE, reason)
        if any(report.is_ambiguous for report in reports):
            reason = "concurrent processes fuse different instructions at this limit"
            return Diagnosis(Verdict.INCONCLUSIVE, reason)
        good_step, bad_step = (report.step for report in reports)
        if not good_step or not bad_step or good_step["instruction"] != bad_step["instruction"]:
            reason = "the program is flaky: it does not compile the same modules in each run"
            return Diagnosis(Verdict.INCONCLUSIVE, reason)
        culprit, kernels = describe_step(good_step, bad_step)
        remedies, workaround = self._select_remedy(
            list_likely_remedies(FusionKind(bad_step["kind"]), self._platform)
        )
        if not remedies:
            remedies, workaround = self._search_remedies()
        reason = "the command turns bad when XLA fuses {instruction} into {fusion}"
        diagnosis = self._diagnose_call(
            reason.format_map(bad_step), CompilationConfig(step_index), remedies, workaround
        )
        return dataclasses.replace(diagnosis, culprit=culprit or diagnosis.culprit, kernels=kernels)

    def _diagnose_pass_fault(self) -> Diagnosis:
        # TF32 is by far the most common cause on a GPU, and each pass would cost another run.
        if self._platform == "gpu" and self._probe_options(HIGHEST_PRECISION) is Outcome.GOOD:
            remedies = (HIGHEST_PRECISION,)
        else:
            passes, outcome = self._list_passes()
            if outcome is Outcome.GOOD:
                reason = "the program is flaky: a second run was good"
                return Diagnosis(Verdict.INCONCLUSIVE, reason)
            remedies = find_remedies(passes, self._platform, self._probe_options)
        if not remedies:
            verdict = Verdict.CRASHED if self._unlimited.is_crash else Verdict.INCONCLUSIVE
            reason = "the command is bad without fusion, and no pass or option fixes it"
            return Diagnosis(verdict, reason)
        remedy, module_names = remedies[0], self._unlimited.report.module_names

        def probe_module(start: int, use_journal: bool = True) -> Answer:
            setting = f"{format_options(remedy)} from module {start}"
            config = CompilationConfig(options=remedy, options_start=start)
            return Answer(self._prober.run_probe(setting, config, use_journal=use_journal).outcome)

        def probe_unknown_module(start: int | None) -> Answer:
            if start is None or start == 0:
                return Answer(Outcome.BAD if start is None else Outcome.GOOD, len(module_names))
            return probe_module(start)

        boundary = search(probe_unknown_module, max_skips=MAX_SKIPS)
        if flaky_limits := confirm(lambda start: probe_module(start, False), boundary):
            return Diagnosis(Verdict.INCONCLUSIVE, get_inconclusive_reason(boundary, flaky_limits))
        reason, config = "the command is bad even without fusion", None
        if boundary.exact and boundary.last_good is not None:
            reason += f", in the function {module_names[boundary.last_good]}"
            config = CompilationConfig(options=remedy, options_start=boundary.last_good)
        return self._diagnose_call(reason, config, remedies, self._create_workaround(remedy))

    def _list_passes(self) -> tuple[list[str], Outcome]:
        with tempfile.TemporaryDirectory(prefix="fnlib-") as directory:
            config = CompilationConfig(options=create_dump_options(directory))
            result = self._prober.run_probe("listing passes", config, use_journal=False)
            common_passes = get_common_passes(self._platform) if result.is_crash else ()
            return [*list_dumped_passes(directory), *common_passes], result.outcome

    def _select_remedy(
        self, candidates: Iterable[CompilerOptions]
    ) -> tuple[tuple[CompilerOptions, ...], Workaround | None]:
        for options in candidates:
            workaround = self._create_workaround(options)
            if workaround or self._probe_options(options) is Outcome.GOOD:
                return (options,), workaround
        return (), None

    def _search_remedies(self) -> tuple[tuple[CompilerOptions, ...], Workaround | None]:
        remedies = find_remedies(self._list_passes()[0], self._platform, self._probe_options)
        return remedies, self._create_workaround(remedies[0]) if remedies else None

    def _create_workaround(self, options: CompilerOptions) -> Workaround | None:
        """Express `options` as an environment variable, if that works without the interceptor."""
        if MATMUL_PRECISION in options:
            name, value = MATMUL_PRECISION.upper(), str(options[MATMUL_PRECISION])
        else:
            flags = (
                f"--{k}={str(v).lower() if isinstance(v, bool) else v}" for k, v in options.items()
            )
            name, value = "XLA_FLAGS", " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip()
        if self._prober.run_probe(f"{name}={value}", None, {name: value}).outcome != Outcome.GOOD:
            return None
        line = f"{name}={shlex.quote(value)} sh -c {shlex.quote(self._prober.command.text)}"
        return Workaround(line, True, lambda: subprocess.run(line, shell=True, check=False))

    def _diagnose_call(
        self,
        reason: str,
        good_config: CompilationConfig | None,
        remedies: tuple[CompilerOptions, ...],
        workaround: Workaround | None,
    ) -> Diagnosis:
        """Complete a diagnosis from the call that differs between `good_config` and the next."""
        diagnosis = Diagnosis(Verdict.INCONCLUSIVE, "skipped probes hide the faulty function")
        if good_config:
            diagnosis = self._capture_and_diagnose(good_config, remedies[0] if remedies else None)
        return dataclasses.replace(
            diagnosis,
            verdict=Verdict.CRASHED if self._unlimited.is_crash else diagnosis.verdict,
            reason=reason,
            passes=get_disabled_passes(remedies),
            remedies=remedies,
            workaround=workaround,
            notes=(diagnosis.reason, *diagnosis.notes),
        )

    def _capture_and_diagnose(
        self, good_config: CompilationConfig, remedy: CompilerOptions | None
    ) -> Diagnosis:
        with tempfile.TemporaryDirectory(prefix="fnlib-") as directory:
            config = dataclasses.replace(
                good_config, capture_directory=directory, expects_crash=self._unlimited.is_crash
            )
            report = self._prober.run_probe("capturing the call", config, use_journal=False).report
            cause = report.capture_error or "no call gave different outputs at the two settings"
            if call := load_captured_call(Path(directory)):
                try:
                    return diagnose_captured_call(
                        call,
                        remedy,
                        Path(directory),
                        timeout=max(self._prober.command.timeout or 0, _MIN_CALL_TIMEOUT_SECONDS),
                        include_data=self._include_data,
                        progress=self._prober.record_probe,
                    )
                except WorkerStartError as error:
                    cause = str(error)
        return Diagnosis(Verdict.INCONCLUSIVE, f"the fault was not compared with float64: {cause}")
