"""The protocol between the bisector and the interceptor inside a probed program.

The configuration travels in an environment variable, and the program appends events to a log.
"""

import dataclasses
import json
import os
from pathlib import Path
from typing import Self

import psutil

from fnlib.bisector._options import CompilerOptions

_CONFIG_VARIABLE = "FNLIB_INTERCEPT"


@dataclasses.dataclass(frozen=True)
class ModuleSettings:
    """How to compile one module."""

    limit: int | None = None
    options: CompilerOptions = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class CompilationConfig:
    """How to compile a program. Fusion steps and modules are counted across all of it.

    Attributes:
        limit: The number of fusion steps to apply, or None for all.
        options: Compiler options to add.
        options_start: The index of the first module that gets `options`.
        reported_step: The index of a fusion step, whose module is reported as text.
        autotune_directory: Where XLA:GPU caches its autotuning results.
        capture_directory: If set, calls are captured there from the one module that `advance`
            compiles differently.
        expects_crash: Whether each such call must be saved before it runs.
    """

    limit: int | None = None
    options: CompilerOptions = dataclasses.field(default_factory=dict)
    options_start: int = 0
    reported_step: int | None = None
    autotune_directory: str = ""
    capture_directory: str = ""
    expects_crash: bool = False

    def advance(self) -> Self:
        """Return the next configuration in a search: one more step, or one more default module."""
        if self.limit is None:
            return dataclasses.replace(self, options_start=self.options_start + 1)
        return dataclasses.replace(self, limit=self.limit + 1)

    def get_module_settings(self, module_index: int, first_step: int) -> ModuleSettings:
        limit = None if self.limit is None else max(self.limit - first_step, 0)
        return ModuleSettings(limit, self.options if module_index >= self.options_start else {})

    def to_environment(self, log_file: Path) -> dict[str, str]:
        return {_CONFIG_VARIABLE: json.dumps([str(log_file), dataclasses.asdict(self)])}

    @classmethod
    def from_environment(cls) -> tuple[Self, Path]:
        """Return this process's configuration and its log file."""
        log_file, fields = json.loads(os.environ[_CONFIG_VARIABLE])
        return cls(**fields), Path(log_file)


@dataclasses.dataclass
class CompilationReport:
    """What a program compiled.

    Attributes:
        step_count: The number of fusion steps.
        module_names: The names of the modules, in order.
        fingerprints: The hashes of the modules.
        unfinished_count: The number of compilations that raised, crashed or were interrupted.
        step: The fields of the reported `FusionStep`, and the text of its `module`.
        is_ambiguous: Whether concurrent processes reported different steps.
        capture_error: Why a call could not be captured.
    """

    step_count: int = 0
    module_names: list[str] = dataclasses.field(default_factory=list)
    fingerprints: list[str] = dataclasses.field(default_factory=list)
    platform: str = ""
    unfinished_count: int = 0
    step: dict[str, str] | None = None
    is_ambiguous: bool = False
    capture_error: str = ""

    @classmethod
    def from_log(cls, log_file: Path, *, exited_only: bool = False) -> Self:
        """Combine the events in `log_file`, or only those of processes that have exited."""
        report, platforms = cls(), set()
        # A last line without a newline was truncated by a crash.
        for event in map(json.loads, log_file.read_text().split("\n")[:-1]):
            if exited_only and psutil.pid_exists(event["pid"]):
                continue
            report.step_count = max(report.step_count, event.get("step_count", 0))
            report.module_names += event.get("module_names", ())
            report.fingerprints += event.get("fingerprints", ())
            platforms.add(event.get("platform", "cpu"))
            report.unfinished_count += event.get("unfinished_count", 0)
            report.capture_error = event.get("capture_error", report.capture_error)
            if step := event.get("step"):
                report.is_ambiguous |= report.step not in (None, step)
                report.step = step
        # A program that runs on an accelerator may also compile some functions for the host.
        report.platform = min(platforms - {"cpu"}, default="cpu")
        return report


def append_event(log_file: Path, **fields: object) -> None:
    """Log values for fields of `CompilationReport`, in one write."""
    with log_file.open("ab", buffering=0) as log:
        log.write(json.dumps({"pid": os.getpid(), **fields}).encode() + b"\n")
