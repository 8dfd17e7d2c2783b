"""Run a command as a sequence of probes: journaled, recorded, and without harming its files."""

import dataclasses
import time
from collections.abc import Callable, Mapping

from fnlib.bisector._command.backups import FileBackups
from fnlib.bisector._command.config import CompilationConfig
from fnlib.bisector._command.journal import Journal
from fnlib.bisector._command.shell import TIMEOUT, Command, CommandResult
from fnlib.bisector._command.write_monitor import WriteHandler
from fnlib.bisector._diagnosis import Probe
from fnlib.bisector._search import Outcome

# A run that captures calls executes one function twice, and compares the outputs on the host.
_CAPTURE_TIMEOUT_FACTOR = 4


@dataclasses.dataclass
class CommandProber:
    command: Command
    journal: Journal
    backups: FileBackups
    progress: Callable[[Probe], None] | None
    handle_write: WriteHandler | None
    probes: list[Probe] = dataclasses.field(default_factory=list)
    _target_failure: str = ""
    """How the unlimited run failed. Any other timeout or compile error is a skip."""

    def run_unlimited(self) -> CommandResult:
        """Run the program as it is. This must be the first probe."""
        start = time.monotonic()
        result = self._run_command(CompilationConfig(), {})
        if not result.report.module_names:
            raise ValueError(_describe_missing_compilation(self.command, result))
        input_files = self.backups.pop_input_files() | self.command.list_named_files()
        self.journal.identify_program(result, input_files, self.backups.start_ns)
        self._target_failure = result.failure
        self._record_result("no limit", result, start, f"{result.report.step_count} fusion steps")
        return result

    def run_probe(
        self,
        setting: str,
        config: CompilationConfig | None,
        variables: Mapping[str, str] | None = None,
        *,
        use_journal: bool = True,
    ) -> CommandResult:
        """Run the program under `config`, unless the journal has a result for `setting`."""
        start = time.monotonic()
        if use_journal and (result := self.journal.get_result(setting)):
            self._record_result(setting, result, start, "resumed")
            return result
        result = self._run_command(config, variables or {})
        if result.outcome is Outcome.BAD and result.failure not in ("", self._target_failure):
            result = dataclasses.replace(result, outcome=Outcome.SKIP, detail=result.failure)
        if use_journal:
            self.journal.add_result(setting, result)
        self._record_result(setting, result, start)
        return result

    def record_probe(self, probe: Probe) -> None:
        self.probes.append(probe)
        if self.progress:
            self.progress(probe)

    def _record_result(
        self, setting: str, result: CommandResult, start: float, remark: str = ""
    ) -> None:
        detail = "; ".join(filter(None, [result.detail, remark]))
        self.record_probe(Probe(setting, result.outcome, detail, time.monotonic() - start))

    def _run_command(
        self, config: CompilationConfig | None, variables: Mapping[str, str]
    ) -> CommandResult:
        command = self.command
        if config:
            autotune_directory = str(self.journal.autotune_directory)
            config = dataclasses.replace(config, autotune_directory=autotune_directory)
            if config.capture_directory and command.timeout:
                timeout = _CAPTURE_TIMEOUT_FACTOR * command.timeout
                command = dataclasses.replace(command, timeout=timeout)
        try:
            return command.run(
                config, {**self.backups.to_environment(), **variables}, self.handle_write
            )
        finally:
            self.backups.restore_files()


def _describe_missing_compilation(command: Command, result: CommandResult) -> str:
    advice = "It must run Python without -I, -E or -S, and preserve PYTHONPATH."
    if result.failure == TIMEOUT:
        advice = f"It exceeded timeout={command.timeout} first: pass a longer timeout."
    status = f" ({result.detail})" if result.detail else ""
    output = f" Its output ended with:\n{result.output_tail}" if result.output_tail else ""
    return f"command={command.text!r} compiled nothing with JAX{status}. {advice}{output}"
