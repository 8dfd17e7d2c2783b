"""`bisect_command`: diagnose an unmodified program by limiting what XLA does to it."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from fnlib.bisector._command.backups import FileBackups
from fnlib.bisector._command.bisection import CommandBisector
from fnlib.bisector._command.journal import Journal
from fnlib.bisector._command.prober import CommandProber
from fnlib.bisector._command.shell import Command
from fnlib.bisector._command.write_monitor import can_monitor_writes
from fnlib.bisector._diagnosis import Diagnosis, Probe


def bisect_command(
    command: str,
    *,
    skip_on: str | None = None,
    bad_on: str | None = None,
    check: str | None = None,
    timeout: float | None = None,
    resume: bool = True,
    include_data: bool = False,
    protect: Iterable[str | os.PathLike[str]] | None = None,
    progress: Callable[[Probe], None] | None = None,
) -> Diagnosis:
    """Find the fusion step or the XLA pass that makes a shell command fail, and its source line.

    The command runs many times. Existing files that it overwrites from Python are restored after
    each run. If native code or the shell overwrites a file, a note gives the path of the original.

    Args:
        command: A shell command. Exit status 0 is good, 125 is a skip and any other is bad.
        skip_on: A regular expression. A run whose output matches it is skipped.
        bad_on: A regular expression. A run whose output matches it is bad.
        check: A shell command that classifies each run that exits with 0, by the same statuses.
            It receives the run's output on standard input and in the file `$FNLIB_OUTPUT`.
        timeout: The seconds after which a run is killed. That is a skip, unless the unlimited run
            also times out.
        resume: Whether to reuse the runs of an interrupted bisection of the same program.
        include_data: Whether the reproducer may contain the program's values.
        protect: All the files and directories that native code or the shell may overwrite, which
            are copied first. By default, each file is copied just before that happens. That needs
            seccomp notifications, so on other systems this argument is required.
        progress: Called with each probe when it ends.

    Returns:
        The verdict and, for a fault, its source line, remedies, workaround and reproducer.

    Raises:
        TypeError: If `command` is not a string, or `protect` is a single path.
        ValueError: If an argument is invalid, if the command compiles nothing with JAX, if
            `protect` is required, or if the protected files exceed 8 GiB or 100,000 files.
        OSError: If a file cannot be backed up or restored.
    """
    shell_command = Command(command, skip_on, bad_on, check, timeout)
    if protect is None and not can_monitor_writes():
        raise ValueError(
            "The command runs many times, and this system lacks the seccomp notifications that "
            "detect the files it overwrites. Name every path that its native code or shell "
            "redirections write to, as in `--protect .` or `protect=['.']`, to have them backed up."
        )
    protected_paths = [] if protect is None else _list_protected_paths(protect)
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    state_directory = cache_directory.absolute() / "fnlib" / "bisect"
    state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    journal = Journal(state_directory, shell_command, resume=resume)
    backups = FileBackups(state_directory, protected_paths)
    try:
        handle_write = backups.add_to_snapshot if protect is None else None
        prober = CommandProber(shell_command, journal, backups, progress, handle_write)
        diagnosis = CommandBisector(prober, include_data).diagnose()
    except BaseException as error:
        for note in backups.close():
            error.add_note(note)
        raise
    journal.discard()
    notes = (*diagnosis.notes, *backups.close())
    return dataclasses.replace(diagnosis, notes=notes, probes=tuple(prober.probes))


def _list_protected_paths(protect: Iterable[str | os.PathLike[str]]) -> list[Path]:
    if isinstance(protect, str | os.PathLike):
        raise TypeError(f"protect must be a list of paths, got {protect!r}.")
    paths = list(map(Path, protect))
    for path in paths:
        if not path.exists():
            raise ValueError(f"protect must name existing paths, got {str(path)!r}.")
    return paths
