"""Install the bisector's hooks in a program that does not import fnlib.

Python runs this file at startup when its directory is on PYTHONPATH. It imports neither JAX nor
fnlib at that point, because the program may still set XLA_FLAGS or JAX_PLATFORMS.
"""

import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import os
import runpy
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_DIRECTORY = os.path.dirname(__file__)
_PACKAGE_DIRECTORY = os.path.abspath(os.path.join(_DIRECTORY, *[os.pardir] * 3))
# For a module in `jax_internals`: a function, and the method of `Interceptor` that replaces it.
_PATCHES = {
    "compiler": ("compile_or_get_cached", "compile_module"),
    "pxla": ("lower_sharding_computation", "lower_jaxpr"),
}


class _PatchingFinder:
    """Applies `_PATCHES` as soon as JAX has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        finders = (
            [finder for finder in sys.meta_path if finder is not self] if name == "jax" else []
        )
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is None:
            return None
        execute_module = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute_module(module)
            _apply_patches()

        spec.loader.exec_module = execute_and_patch
        return spec


def _apply_patches() -> None:
    # An import would be circular if it is fnlib that imports JAX.
    internals = runpy.run_path(os.path.join(_PACKAGE_DIRECTORY, "jaxprs", "_jax_internals.py"))
    for module_name, (function_name, method_name) in _PATCHES.items():
        original = getattr(internals[module_name], function_name)
        setattr(internals[module_name], function_name, _redirect_function(original, method_name))


def _redirect_function(original: Callable[..., Any], method_name: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def call_interceptor(*args: Any, **kwargs: Any) -> Any:
        if importlib.util.find_spec("fnlib") is None:
            sys.path.append(os.path.dirname(_PACKAGE_DIRECTORY))
        from fnlib.bisector._command.intercept import get_interceptor

        return getattr(get_interceptor(), method_name)(original, *args, **kwargs)

    return call_interceptor


class _FileAuditor(threading.local):
    """An audit hook that logs the files read, and backs up each file before it is overwritten.

    Files that were modified after `start_ns` are the output of earlier probes, and are ignored.
    """

    def __init__(
        self, backup_directory: str, input_log: str, marker_file: str, start_ns: int
    ) -> None:
        self._backup_directory, self._input_log = backup_directory, input_log
        self._marker_file, self._start_ns = marker_file, start_ns
        self._is_active = False

    def handle_event(self, event: str, args: tuple[Any, ...]) -> None:
        if self._is_active:  # The event comes from this hook's own file operations.
            return
        self._is_active = True
        try:
            if event == "open":
                self._handle_open(args[0], args[2])
            elif event == "os.truncate":
                self._back_up(args[0], follow_link=True)
            elif event == "os.remove" and args[1] in (None, -1):
                self._back_up(args[0])
            elif event == "shutil.rmtree" and args[1] is None:
                self._back_up(args[0], recursive=True)
            elif event == "os.rename":
                for path, directory_descriptor in zip(args[:2], args[2:], strict=True):
                    if directory_descriptor in (None, -1):
                        self._back_up(path, recursive=True)
        finally:
            self._is_active = False

    def _handle_open(self, path: Any, flags: int) -> None:
        is_write = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
        # Appending overwrites nothing, and other processes may append to the same file.
        if is_write and (flags & os.O_TRUNC or not flags & os.O_APPEND):
            self._back_up(path, follow_link=True)
        elif not is_write and not isinstance(path, int):
            with contextlib.suppress(OSError), open(self._input_log, "ab", buffering=0) as log:
                log.write(os.fsencode(os.path.abspath(path)) + b"\0")

    def _back_up(self, path: Any, *, follow_link: bool = False, recursive: bool = False) -> None:
        if isinstance(path, int):
            return
        try:
            parent, name = os.path.split(os.fsdecode(path))
            path = os.path.normpath(os.path.join(os.path.realpath(parent), name))
            path = os.path.realpath(path) if follow_link else path
            status = os.lstat(path)
        except (OSError, ValueError):  # There is nothing to lose.
            return
        if stat.S_ISDIR(status.st_mode) and recursive:
            for name in os.listdir(path):
                self._back_up(os.path.join(path, name), recursive=True)
        is_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
        is_probe_output = self._start_ns < status.st_mtime_ns <= time.time_ns()
        is_excluded = path.startswith(("/proc/", "/sys/")) or "__pycache__" in path
        if is_file and not is_probe_output and not is_excluded:
            self._copy_original(path)

    def _copy_original(self, path: str) -> None:
        backup = self._backup_directory + path
        if os.path.lexists(backup):
            return
        # The copy is made outside the backup directory, so a crash leaves no truncated backup.
        temporary = f"{self._backup_directory}.{os.getpid()}.{threading.get_ident()}"
        try:
            os.makedirs(os.path.dirname(backup), exist_ok=True)
            shutil.copy2(path, temporary, follow_symlinks=False)
            # The first backup wins: the process that made it may already be writing to `path`.
            if not os.path.lexists(backup):
                os.rename(temporary, backup)
        except OSError:
            # Raising prevents the write. Removing the marker needs no free disk space.
            with contextlib.suppress(OSError):
                os.remove(self._marker_file)
            raise
        finally:
            with contextlib.suppress(OSError):
                os.remove(temporary)


def _install_file_auditor(settings: dict[str, Any]) -> None:
    auditor = _FileAuditor(**settings)
    events = {"open", "os.truncate", "os.remove", "os.rename", "shutil.rmtree"}
    sys.addaudithook(lambda event, args: event in events and auditor.handle_event(event, args))


def _run_shadowed_sitecustomize() -> None:
    search_path = [entry for entry in sys.path if os.path.abspath(entry) != _DIRECTORY]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", search_path)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if "FNLIB_INTERCEPT" in os.environ:
        sys.meta_path.insert(0, _PatchingFinder())
    if "FNLIB_FILE_AUDIT" in os.environ:
        _install_file_auditor(json.loads(os.environ["FNLIB_FILE_AUDIT"]))
    _run_shadowed_sitecustomize()
