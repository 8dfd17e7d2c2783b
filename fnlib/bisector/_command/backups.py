"""Protect existing files from the many runs of a probed program.

An audit hook in each Python process backs up a file just before the process overwrites, renames
or deletes it, and such files are restored after each run. The hook cannot see native code or shell
redirections. For those, a snapshot holds each file that `write_monitor` reports or else the
paths that the user names. Such a file can be a database that other jobs also write, so a change to
it is reported instead of being reverted.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

_MAX_SNAPSHOT_BYTES = 8 * 2**30
_MAX_SNAPSHOT_FILE_COUNT = 100_000
_MAX_LISTED_FILE_COUNT = 5
_COMPARISON_BLOCK_BYTES = 2**20
_SKIPPED_DIRECTORIES = frozenset({".git", ".hg", "__pycache__", "node_modules"})
_VIRTUAL_DIRECTORIES = ("/proc", "/sys")
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class FileBackups:
    """The backups of one bisection, which live in a new subdirectory of `state_directory`.

    Attributes:
        start_ns: The file system time at which the bisection began.
    """

    def __init__(self, state_directory: Path, protected_paths: Iterable[Path]) -> None:
        self._state_directory = state_directory.resolve()
        self._snapshot_stamps = _scan_files(protected_paths, self._state_directory)
        self._directory = Path(tempfile.mkdtemp(prefix="originals-", dir=state_directory))
        self._snapshot_directory = self._directory / "snapshot"
        self._run_directory = self._directory / "run"
        self._input_log = self._directory / "inputs"
        self._marker_file = self._directory / "no_backup_failed"
        self._restored_files: set[Path] = set()
        # By device and inode, so that they are recognized after a rename.
        self._stamps_before_append: dict[tuple[int, int], tuple[int, int]] = {}
        try:
            for path in list(self._snapshot_stamps):
                try:
                    _copy_file(path, _get_backup_path(self._snapshot_directory, path))
                except (FileNotFoundError, PermissionError):  # It is not this user's output.
                    del self._snapshot_stamps[path]
            self._marker_file.touch()
        except BaseException:
            shutil.rmtree(self._directory)
            raise
        self.start_ns = self._marker_file.stat().st_mtime_ns

    def to_environment(self) -> dict[str, str]:
        """Return the variable that configures the audit hook in `sitecustomize`."""
        settings = {
            "backup_directory": str(self._run_directory),
            "input_log": str(self._input_log),
            "marker_file": str(self._marker_file),
            "start_ns": self.start_ns,
        }
        return {"FNLIB_FILE_AUDIT": json.dumps(settings)}

    def add_to_snapshot(self, path: Path, is_append: bool) -> None:
        """Copy a file that is about to be changed, unless it is the output of an earlier run.

        Appending destroys nothing, so the copy is deferred until another change, if there is one.
        """
        is_excluded = any(map(path.is_relative_to, (self._state_directory, *_VIRTUAL_DIRECTORIES)))
        if is_excluded or "__pycache__" in path.parts or path in self._snapshot_stamps:
            return
        try:
            status = path.lstat()
        except OSError:
            return
        if stat.S_ISDIR(status.st_mode):  # Its files are about to lose their paths in a rename.
            for file in _iterate_files(path):
                self.add_to_snapshot(file, is_append=False)
            return
        file_id, stamp = (status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns)
        size, mtime_ns = stamp = self._stamps_before_append.get(file_id, stamp)
        if not size or self.start_ns < mtime_ns <= time.time_ns() or not path.is_file():
            return
        if is_append:
            self._stamps_before_append[file_id] = stamp
            return
        try:
            _copy_file(path, _get_backup_path(self._snapshot_directory, path))
        except OSError:
            self._marker_file.unlink(missing_ok=True)
            raise
        self._snapshot_stamps[path] = stamp

    def restore_files(self) -> None:
        """Undo the changes that the last run made from Python to existing files."""
        for backup in _iterate_files(self._run_directory):
            path = Path("/", backup.relative_to(self._run_directory))
            if _get_stamp(path) != _get_stamp(backup):
                # Writing in place preserves the owner, but must not reach another link's data.
                is_linked = path.is_symlink() or (path.exists() and path.stat().st_nlink > 1)
                if is_linked or backup.is_symlink() or not os.access(path, os.W_OK):
                    path.unlink(missing_ok=True)
                _copy_file(backup, path)
                self._restored_files.add(path)
            backup.unlink()
        if not self._marker_file.exists():
            raise OSError(
                f"Could not back up a file that the command overwrites into {self._directory}. "
                "Free some space there, or set XDG_CACHE_HOME to another directory."
            )

    def pop_input_files(self) -> set[Path]:
        """Return the files that Python has read since the last call, with sources for bytecode."""
        if not self._input_log.exists():
            return set()
        names = set(map(os.fsdecode, self._input_log.read_bytes().split(b"\0")[:-1]))
        self._input_log.unlink()
        for name in list(names):
            with contextlib.suppress(ValueError):  # The file is not in `__pycache__`.
                names.add(importlib.util.source_from_cache(name))
        return {Path(name) for name in names if not name.endswith(".pyc")}

    def close(self) -> tuple[str, ...]:
        """Delete the backups of files that are unchanged or only extended, and return notes."""
        changed_files = []
        for path, stamp in self._snapshot_stamps.items():
            backup = _get_backup_path(self._snapshot_directory, path)
            if _get_stamp(path) == stamp or (path.is_file() and _has_prefix(path, backup)):
                backup.unlink()
            else:
                changed_files.append(path)
        notes = []
        if self._restored_files:
            listing = _format_paths(self._restored_files)
            notes.append(f"the command overwrites {listing}; the originals have been restored")
        if changed_files:
            notes.append(
                f"{_format_paths(changed_files)} changed during the bisection; "
                f"the originals are under {self._snapshot_directory}"
            )
        if any(_iterate_files(self._run_directory)):
            notes.append(f"some files were not restored; they are under {self._run_directory}")
        elif not changed_files:
            shutil.rmtree(self._directory)
        for directory, _, _ in os.walk(self._directory, topdown=False):
            with contextlib.suppress(OSError):  # Only empty directories are removed.
                os.rmdir(directory)
        return tuple(notes)


def _scan_files(paths: Iterable[Path], state_directory: Path) -> dict[Path, tuple[int, int] | None]:
    """Return the stamps of the nonempty files in `paths`, or raise if there are too many."""

    def is_skipped(directory: Path) -> bool:
        is_environment = any(os.path.exists(directory / name) for name in _ENVIRONMENT_MARKERS)
        is_state = directory == state_directory
        return is_environment or is_state or directory.name in _SKIPPED_DIRECTORIES

    def iterate_tree(root: Path) -> Iterator[Path]:
        yield root
        for directory, subdirectories, names in root.walk():
            subdirectories[:] = [n for n in subdirectories if not is_skipped(directory / n)]
            yield from (directory / name for name in names)

    stamps, total_bytes = {}, 0
    for root in map(Path.resolve, paths):
        for path in iterate_tree(root):
            try:
                status = path.lstat()
            except OSError:
                continue
            if stat.S_ISREG(status.st_mode) and status.st_size and path not in stamps:
                stamps[path] = (status.st_size, status.st_mtime_ns)
                total_bytes += status.st_size
            if total_bytes > _MAX_SNAPSHOT_BYTES or len(stamps) > _MAX_SNAPSHOT_FILE_COUNT:
                raise ValueError(
                    f"Cannot back up {root} before running the command: the limit is "
                    f"{_MAX_SNAPSHOT_BYTES // 2**30} GiB and {_MAX_SNAPSHOT_FILE_COUNT} files. "
                    "Name only the command's output paths, with protect= or --protect."
                )
    return stamps


def _iterate_files(directory: Path) -> Iterator[Path]:
    return (parent / name for parent, _, names in directory.walk() for name in names)


def _get_backup_path(backup_directory: Path, path: Path) -> Path:
    return backup_directory / path.relative_to("/")


def _get_stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _has_prefix(path: Path, prefix_path: Path) -> bool:
    """Return whether the file at `path` begins with the contents of the one at `prefix_path`."""
    with path.open("rb") as file, prefix_path.open("rb") as prefix:
        while block := prefix.read(_COMPARISON_BLOCK_BYTES):
            if file.read(len(block)) != block:
                return False
    return True


def _copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, destination, follow_symlinks=False)


def _format_paths(paths: Iterable[Path]) -> str:
    names = sorted(
        str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
        for path in paths
    )
    omitted_count = len(names) - _MAX_LISTED_FILE_COUNT
    suffix = f" and {omitted_count} more files" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_FILE_COUNT]) + suffix
