"""Subprocesses that run concurrently, except while one of them is being timed."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil

REPOSITORY_ROOT = Path(__file__).parents[2]


class PoolClosedError(Exception):
    """A process was requested after `ProcessPool.close`."""


class ProcessPool:
    """Starts processes, pauses all but one on request, and kills them all on `close`."""

    def __init__(self) -> None:
        self._processes: list[psutil.Popen] = []
        self._timing_lock = threading.Lock()
        self._processes_lock = threading.Lock()
        self._is_closed = False

    def start_process(self, command: Sequence[str], **popen_options: Any) -> psutil.Popen:
        with self._timing_lock, self._processes_lock:
            if self._is_closed:
                raise PoolClosedError
            self._processes.append(psutil.Popen(command, cwd=REPOSITORY_ROOT, **popen_options))
            return self._processes[-1]

    @contextlib.contextmanager
    def pause_others(self, process: psutil.Popen) -> Generator[None]:
        """Wait until no other timing runs, then suspend every process except `process`."""
        with self._timing_lock:
            paused = _list_process_trees(other for other in self._processes if other is not process)
            _send_signal(psutil.Process.suspend, paused)
            try:
                yield
            finally:
                _send_signal(psutil.Process.resume, paused)

    def close(self) -> None:
        with self._processes_lock:
            self._is_closed = True
            kill_process_trees(*self._processes)


def kill_process_trees(*processes: psutil.Popen) -> None:
    """Kill `processes` and their descendants."""
    _send_signal(psutil.Process.kill, _list_process_trees(processes))


def _list_process_trees(roots: Iterable[psutil.Popen]) -> list[psutil.Process]:
    processes = []
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            if root.returncode is None:
                processes += [root, *root.children(recursive=True)]
    return processes


def _send_signal(
    send: Callable[[psutil.Process], None], processes: Iterable[psutil.Process]
) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            send(process)
