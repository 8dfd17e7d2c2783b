"""Pause a process before it overwrites or deletes a file, whatever language it is written in.

This uses Linux's seccomp notifications (`man seccomp_unotify`), which need no privileges. A filter
applies to the thread that installs it and to that thread's descendants, so the process is started
from a temporary thread and the bisector itself is unaffected.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import platform
import select
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

type WriteHandler = Callable[[Path, bool], None]
"""Receives a file, and whether the process can only append to it."""


class _SystemCall(NamedTuple):
    """The positions of a system call's arguments."""

    paths: tuple[tuple[int | None, int | None], ...]
    """For each file: a descriptor, which is None for the working directory, and a relative name."""
    flags: int | None = None
    follows_links: bool = False


class _Architecture(NamedTuple):
    audit_code: int
    seccomp_number: int
    system_calls: dict[int, _SystemCall]


_OPEN = _SystemCall(((None, 0),), flags=1, follows_links=True)
_OPENAT = _SystemCall(((0, 1),), flags=2, follows_links=True)
_TRUNCATE = _CREAT = _SystemCall(((None, 0),), follows_links=True)
_FTRUNCATE = _SystemCall(((0, None),), follows_links=True)
_UNLINK, _UNLINKAT = _SystemCall(((None, 0),)), _SystemCall(((0, 1),))
_RENAME, _RENAMEAT = _SystemCall(((None, 0), (None, 1))), _SystemCall(((0, 1), (2, 3)))
_ARCHITECTURES = {
    "x86_64": _Architecture(
        0xC000003E,
        317,
        {2: _OPEN, 76: _TRUNCATE, 77: _FTRUNCATE, 82: _RENAME, 85: _CREAT, 87: _UNLINK}
        | {257: _OPENAT, 263: _UNLINKAT, 264: _RENAMEAT, 316: _RENAMEAT},
    ),
    "aarch64": _Architecture(
        0xC00000B7,
        277,
        {35: _UNLINKAT, 38: _RENAMEAT, 45: _TRUNCATE, 46: _FTRUNCATE, 56: _OPENAT, 276: _RENAMEAT},
    ),
}

# From linux/filter.h, linux/prctl.h and linux/seccomp.h.
_BPF_LOAD, _BPF_IF_EQUAL, _BPF_IF_ANY_BIT, _BPF_RETURN = 0x20, 0x15, 0x45, 0x06
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_FLAG_SPEC_ALLOW, _FLAG_NEW_LISTENER, _FLAG_WAIT_KILLABLE_RECV = 4, 8, 32
_RET_ALLOW, _RET_USER_NOTIF = 0x7FFF0000, 0x7FC00000
_IOCTL_NOTIF_RECV, _IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
_NOTIF_FLAG_CONTINUE = 1
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_NOTIFICATION = struct.Struct("QI4xi12x6Q")  # The id, the pid, the call's number, its arguments.
_RESPONSE = struct.Struct("QqiI")  # The id, the return value, the error and flags.
_AT_FDCWD = -100
_PATH_MAX = 4096
_POLL_MILLISECONDS = 50


@functools.cache
def can_monitor_writes() -> bool:
    """Return whether the kernel and the container, if any, support `start_monitored`."""
    if sys.platform != "linux" or platform.machine() not in _ARCHITECTURES:
        return False
    paths: list[Path] = []
    command = f": > {os.devnull}"
    start = functools.partial(subprocess.Popen, command, shell=True, stderr=subprocess.DEVNULL)
    try:
        with start_monitored(start, lambda path, _: paths.append(path)) as process:
            return process.wait() == 0 and Path(os.devnull) in paths
    except OSError:
        return False


@contextlib.contextmanager
def start_monitored(
    start_process: Callable[[], subprocess.Popen[bytes]], handle_write: WriteHandler
) -> Generator[subprocess.Popen[bytes]]:
    """Start a process, and report each file that it or a descendant is about to change.

    Args:
        start_process: Starts the process.
        handle_write: Called in another thread with the absolute path of the file, which may not
            exist, and whether it is opened only for appending. If it raises an `OSError`, the
            process's system call fails.

    Yields:
        The process, which must end within the context.
    """
    stop_event = threading.Event()
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(1) as filtered_thread:
            listener = filtered_thread.submit(_install_filter).result()
            stack.callback(os.close, listener)
            arguments = listener, handle_write, stop_event
            (server := threading.Thread(target=_serve_listener, args=arguments)).start()
            stack.callback(server.join)
            stack.callback(stop_event.set)
            process = filtered_thread.submit(start_process).result()
        yield process


def _install_filter() -> int:
    """Filter the system calls of this thread, and return the descriptor for notifications."""
    architecture = _ARCHITECTURES[platform.machine()]
    instructions = list(_generate_filter(architecture))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *x) for x in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    # Before Linux 5.19, a signal can interrupt a system call while its file is being copied.
    for wait_flag in (_FLAG_WAIT_KILLABLE_RECV, 0):
        flags = _FLAG_SPEC_ALLOW | _FLAG_NEW_LISTENER | wait_flag
        arguments = map(ctypes.c_long, (architecture.seccomp_number, _SET_MODE_FILTER, flags))
        if (listener := libc.syscall(*arguments, program)) >= 0:
            return listener
    raise OSError(ctypes.get_errno(), "Cannot install a seccomp filter")


def _generate_filter(architecture: _Architecture) -> Iterator[tuple[int, int, int, int]]:
    """Yield BPF instructions: an opcode, how many to skip if true and if false, and an operand."""
    allow, notify = (_BPF_RETURN, 0, 0, _RET_ALLOW), (_BPF_RETURN, 0, 0, _RET_USER_NOTIF)
    yield _BPF_LOAD, 0, 0, _ARCHITECTURE_OFFSET
    yield _BPF_IF_EQUAL, 1, 0, architecture.audit_code
    yield allow
    yield _BPF_LOAD, 0, 0, _NUMBER_OFFSET
    for number, call in architecture.system_calls.items():
        body = [notify]
        if call.flags is not None:
            load_flags = _BPF_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * call.flags
            is_write = _BPF_IF_ANY_BIT, 0, 1, os.O_WRONLY | os.O_RDWR | os.O_TRUNC
            body = [load_flags, is_write, notify, allow]
        yield _BPF_IF_EQUAL, 0, len(body), number
        yield from body
    yield allow


def _serve_listener(listener: int, handle_write: WriteHandler, stop_event: threading.Event) -> None:
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while not stop_event.is_set():
        for _, events in poller.poll(_POLL_MILLISECONDS):
            if not events & select.POLLIN:  # Every process that had the filter has exited.
                return
            with contextlib.suppress(OSError):  # The process was killed while it waited.
                _answer_notification(listener, handle_write)


def _answer_notification(listener: int, handle_write: WriteHandler) -> None:
    data = fcntl.ioctl(listener, _IOCTL_NOTIF_RECV, bytes(_NOTIFICATION.size))
    notification_id, pid, number, *arguments = _NOTIFICATION.unpack(data)
    call = _ARCHITECTURES[platform.machine()].system_calls[number]
    flags = 0 if call.flags is None else arguments[call.flags]
    # A descriptor that can also read can be memory-mapped, which ignores O_APPEND.
    is_append = flags & (os.O_ACCMODE | os.O_APPEND | os.O_TRUNC) == os.O_WRONLY | os.O_APPEND
    try:
        for path in _read_written_paths(pid, call, arguments):
            handle_write(path, is_append)
        response = _RESPONSE.pack(notification_id, 0, 0, _NOTIF_FLAG_CONTINUE)
    except OSError as error:
        response = _RESPONSE.pack(notification_id, 0, -(error.errno or errno.EIO), 0)
    fcntl.ioctl(listener, _IOCTL_NOTIF_SEND, response)


def _read_written_paths(pid: int, call: _SystemCall, arguments: Sequence[int]) -> list[Path]:
    paths = []
    # The kernel also rejects an invalid address or a loop of symbolic links.
    with (
        contextlib.suppress(OSError, OverflowError, RuntimeError),
        open(f"/proc/{pid}/mem", "rb", 0) as memory,
    ):
        for directory_index, name_index in call.paths:
            name = b""
            if name_index is not None:
                name, *_ = os.pread(memory.fileno(), _PATH_MAX, arguments[name_index]).split(b"\0")
            descriptor = _AT_FDCWD if directory_index is None else arguments[directory_index]
            descriptor = ctypes.c_int(descriptor).value
            directory = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
            path = Path(f"/proc/{pid}", directory, os.fsdecode(name))
            paths.append(
                path.resolve() if call.follows_links else path.parent.resolve() / path.name
            )
    return paths
