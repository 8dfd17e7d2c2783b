"""Wait for child processes, kill them, and describe how they ended."""

import contextlib
import math
import os
import signal
from collections.abc import Callable

import psutil

PREALLOCATION_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"
"""Unless this is "false", a JAX process reserves 75% of a GPU's memory when it starts."""

_POLL_SECONDS = 0.25


def wait_until(poll: Callable[[float], bool], timeout: float | None) -> bool:
    """Call `poll(seconds)`, which may block that long, until it is true or `timeout` has elapsed.

    The waits are counted instead of read from a clock, so time spent suspended is not a timeout.
    """
    remaining_seconds = math.inf if timeout is None else timeout
    while remaining_seconds > 0:
        if poll(min(remaining_seconds, _POLL_SECONDS)):
            return True
        remaining_seconds -= _POLL_SECONDS
    return False


def kill_session(leader_pid: int) -> None:
    """Kill every process in the session of `leader_pid`, and their descendants.

    The process group is not enough: `timeout` creates a new group, and `torchrun` new sessions.
    """
    processes_to_kill = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader_pid:
                member = psutil.Process(pid)
                processes_to_kill += [member, *member.children(recursive=True)]
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader_pid, signal.SIGKILL)
    for process in processes_to_kill:
        with contextlib.suppress(psutil.Error):
            process.kill()


def describe_exit(status: int) -> str:
    return f"exit {status}" if status >= 0 else f"{signal.strsignal(-status)}".lower()
