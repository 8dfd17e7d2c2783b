"""Run the user's command, and derive its outcome from its exit status and its output."""

import contextlib
import dataclasses
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from fnlib.bisector._command.config import CompilationConfig, CompilationReport
from fnlib.bisector._command.write_monitor import WriteHandler, start_monitored
from fnlib.bisector._processes import (
    PREALLOCATION_VARIABLE,
    describe_exit,
    kill_session,
    wait_until,
)
from fnlib.bisector._search import Outcome

TIMEOUT, COMPILE_ERROR = "timeout", "did not compile"
_SKIP_STATUS = 125
_NOT_EXECUTABLE_STATUSES = (126, 127)
_STARTUP_DIRECTORY = Path(__file__).with_name("startup")
# Quoted strings and unquoted words are matched separately, since quotes may be nested or unpaired.
_WORD_PATTERNS = (r"'([^']+)'", r'"([^"]+)"', r"""[^\s'"<>|&;=()]+""")


@dataclasses.dataclass(frozen=True)
class CommandResult:
    """The result of one run.

    Attributes:
        detail: The exit status or the matched output that determined `outcome`.
        failure: `TIMEOUT` or `COMPILE_ERROR` if that ended the run. A limit can cause either.
        is_crash: Whether the run failed in one of those ways, or was killed by a signal.
    """

    outcome: Outcome
    detail: str
    report: CompilationReport
    failure: str = ""
    is_crash: bool = False
    output_tail: str = ""


@dataclasses.dataclass(frozen=True)
class Command:
    """A shell command, and the rules that make a run of it good, bad or skipped."""

    text: str
    skip_on: str | None = None
    bad_on: str | None = None
    check: str | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"command must be a string, got {type(self.text).__name__}.")
        if not self.text.strip():
            raise ValueError(f"command must not be empty, got {self.text!r}.")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, got {self.timeout}.")
        for name, pattern in {"skip_on": self.skip_on, "bad_on": self.bad_on}.items():
            try:
                re.compile(pattern or "")
            except re.error as error:
                message = f"{name} must be a regular expression, got {pattern!r}: {error}."
                raise ValueError(message) from None

    def list_named_files(self) -> set[Path]:
        """Return the existing files that the command or its check mentions."""
        text = f"{self.text}\n{self.check or ''}"
        words = (word for pattern in _WORD_PATTERNS for word in re.findall(pattern, text))
        names = (os.path.expanduser(os.path.expandvars(word)) for word in words)
        return {Path(name).absolute() for name in names if os.path.isfile(name)}

    def run(
        self,
        config: CompilationConfig | None,
        variables: Mapping[str, str] | None = None,
        handle_write: WriteHandler | None = None,
    ) -> CommandResult:
        """Run the command once. Without `config`, its compilations are not intercepted.

        `handle_write` is called with each file that the command or its check is about to change.
        """
        python_path = filter(None, [str(_STARTUP_DIRECTORY), os.environ.get("PYTHONPATH")])
        environment = {
            PREALLOCATION_VARIABLE: "false",  # This process may hold most of the GPU.
            **os.environ,
            "PYTHONPATH": os.pathsep.join(python_path),
            "PYTHONUNBUFFERED": "1",  # A crash would lose buffered output.
            **(variables or {}),
        }
        with tempfile.TemporaryDirectory(prefix="fnlib-") as directory:
            log_file, output_file = Path(directory, "log"), Path(directory, "output")
            log_file.touch()
            interception = config.to_environment(log_file) if config else {}
            execute = functools.partial(_execute_shell_line, self.timeout, handle_write)
            status = execute(self.text, environment | interception, Path(os.devnull), output_file)
            output, report = (
                output_file.read_text(errors="replace"),
                CompilationReport.from_log(log_file),
            )
            outcome, detail = self._classify_run(status, output, output_file, environment, execute)
        output_tail = "\n".join(output.splitlines()[-5:])[-1000:]
        if status is None and detail != TIMEOUT:  # A pattern matched before the timeout.
            return CommandResult(outcome, detail, report, output_tail=output_tail)
        failure = TIMEOUT if status is None else COMPILE_ERROR if report.unfinished_count else ""
        # A shell reports a signal as 128 plus its number.
        is_crash = status is None or bool(failure) or status < 0 or 128 < status < 160
        return CommandResult(outcome, detail, report, failure, is_crash, output_tail)

    def _classify_run(
        self,
        status: int | None,
        output: str,
        output_file: Path,
        environment: dict[str, str],
        execute: Callable[..., int | None],
    ) -> tuple[Outcome, str]:
        for pattern, outcome in ((self.skip_on, Outcome.SKIP), (self.bad_on, Outcome.BAD)):
            match = pattern and re.search(pattern, output, re.MULTILINE)
            if match and status != _SKIP_STATUS:
                return outcome, f"printed {match[0][:60]!r}"
        if status is None:
            return Outcome.BAD, TIMEOUT
        if status != 0 or self.check is None:
            return _classify_status(status)
        check_output_file = output_file.with_name("check_output")
        environment = environment | {"FNLIB_OUTPUT": str(output_file)}
        status = execute(self.check, environment, output_file, check_output_file)
        if status is None:
            return Outcome.SKIP, "check: timeout"
        if status in _NOT_EXECUTABLE_STATUSES:
            message = check_output_file.read_text(errors="replace").strip()
            raise ValueError(f"check={self.check!r} cannot be run: {message}")
        return _classify_status(status, "check: ")


def _execute_shell_line(
    timeout: float | None,
    handle_write: WriteHandler | None,
    line: str,
    environment: dict[str, str],
    input_file: Path,
    output_file: Path,
) -> int | None:
    """Return the exit status of `line`, or None after `timeout`. No descendant outlives it."""

    def start_process() -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            line,
            shell=True,
            env=environment,
            stdin=stdin,
            stdout=stdout,
            stderr=stdout,
            start_new_session=True,
        )

    def has_exited(seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        return process.returncode is not None

    with (
        input_file.open("rb") as stdin,
        output_file.open("wb") as stdout,
        start_monitored(start_process, handle_write)
        if handle_write
        else start_process() as process,
    ):
        try:
            wait_until(has_exited, timeout)
            return process.returncode
        finally:
            kill_session(process.pid)
            process.wait()


def _classify_status(status: int, prefix: str = "") -> tuple[Outcome, str]:
    outcome = {0: Outcome.GOOD, _SKIP_STATUS: Outcome.SKIP}.get(status, Outcome.BAD)
    return outcome, prefix + describe_exit(status) if status else ""
