"""Store the runs of a command on disk, so that an interrupted bisection can resume."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fnlib._common import write_atomically
from fnlib.bisector._command.config import CompilationReport
from fnlib.bisector._command.shell import Command, CommandResult
from fnlib.bisector._search import Outcome

# These differ between terminals. Any other variable may select what the program does.
_TERMINAL_VARIABLE = re.compile(
    r"_|SHLVL|OLDPWD|COLUMNS|LINES|DISPLAY|STY|(SSH_|TERM|TMUX|WINDOW|XDG_SESSION_).*"
)
_MAX_HASHED_BYTES = 2**20


class Journal:
    """The results of a command's runs, by setting.

    Saved results apply only to the same program: the same command, working directory, environment
    and input files, which must also compile the same modules in a new unlimited run.

    Attributes:
        autotune_directory: XLA:GPU's autotuning cache, which a resumed bisection must share.
    """

    def __init__(self, state_directory: Path, command: Command, *, resume: bool) -> None:
        environment = sorted(
            x for x in os.environ.items() if not _TERMINAL_VARIABLE.fullmatch(x[0])
        )
        key = hashlib.sha256(ascii((command, os.getcwd(), environment)).encode()).hexdigest()[:32]
        self._directory = state_directory / key
        self._file = self._directory / "journal.json"
        self.autotune_directory = self._directory / "autotune"
        self._identity: dict[str, Any] = {}
        self._results: dict[str, CommandResult] = {}
        if not resume:
            self.discard()

    def identify_program(
        self, unlimited: CommandResult, input_files: Iterable[Path], start_ns: int
    ) -> None:
        """Load the saved results if they belong to the program that gave `unlimited`.

        Input files that were modified after `start_ns` are taken for the program's own output.
        """
        stamps = {str(path): _compute_stamp(path, start_ns) for path in input_files}
        self._identity = {
            "run": [unlimited.outcome, unlimited.failure, unlimited.report.step_count],
            "fingerprints": sorted(unlimited.report.fingerprints),
            "stamps": {path: stamp for path, stamp in stamps.items() if stamp},
        }
        # Without a readable journal the bisection starts from the beginning.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._file.read_text())
            is_same_run = all(saved[key] == self._identity[key] for key in ("run", "fingerprints"))
            if is_same_run and saved["stamps"].items() <= stamps.items():
                results = saved["results"].items()
                self._results = {setting: _parse_result(fields) for setting, fields in results}

    def get_result(self, setting: str) -> CommandResult | None:
        return self._results.get(setting)

    def add_result(self, setting: str, result: CommandResult) -> None:
        report = CompilationReport(step_count=result.report.step_count)
        self._results[setting] = dataclasses.replace(result, report=report, output_tail="")
        results = {name: dataclasses.asdict(saved) for name, saved in self._results.items()}
        self._directory.mkdir(parents=True, exist_ok=True)
        write_atomically(self._file, json.dumps(self._identity | {"results": results}).encode())

    def discard(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)


def _parse_result(fields: dict[str, Any]) -> CommandResult:
    parsed: dict[str, Any] = {
        "outcome": Outcome(fields["outcome"]),
        "report": CompilationReport(**fields["report"]),
    }
    return CommandResult(**fields | parsed)


def _compute_stamp(path: Path, start_ns: int) -> str | None:
    """Identify the contents of a regular file that predates the bisection."""
    with contextlib.suppress(OSError):
        status = path.stat()
        is_virtual = path.is_relative_to("/proc") or path.is_relative_to("/sys")
        if stat.S_ISREG(status.st_mode) and status.st_mtime_ns <= start_ns and not is_virtual:
            contents = path.read_bytes() if status.st_size <= _MAX_HASHED_BYTES else b""
            return f"{status.st_size} {status.st_mtime_ns} {hashlib.sha256(contents).hexdigest()}"
    return None
