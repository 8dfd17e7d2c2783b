"""Atomic file writes.

A writer holds an advisory lock on its temporary file. The operating system releases the lock when
the process dies, which lets a later writer identify and remove abandoned files.
"""

import contextlib
import os
import secrets
import stat
import sys
from collections.abc import Buffer, Generator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_TEMPORARY_NAME = ".fnlib-{}.tmp"


def write_atomically(path: str | os.PathLike[str], data: Buffer) -> None:
    """Write `data` to `path`, so that readers see either the previous or the new contents.

    Symbolic links are followed and the permissions of an existing file are preserved. A special
    file, such as a FIFO or a device, is written to directly and never replaced. Temporary files
    that killed processes left in the same directory are removed.

    Raises:
        OSError: If the write fails. The error names `path`, and a regular file is unchanged.
    """
    try:
        try:
            mode = os.stat(path).st_mode
        except FileNotFoundError:
            mode = None
        if mode is None or stat.S_ISREG(mode):
            _replace_file(Path(path).resolve(), data, mode)
        else:
            Path(path).write_bytes(data)
    except OSError as error:
        if error.errno is None:
            raise
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


def _replace_file(target: Path, data: Buffer, mode: int | None) -> None:
    _remove_abandoned_files(target.parent)
    with _create_temporary_file(target.parent) as temporary_path:
        with temporary_path.open("wb") as file:
            if mode is not None:
                temporary_path.chmod(stat.S_IMODE(mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)


@contextlib.contextmanager
def _create_temporary_file(directory: Path) -> Generator[Path]:
    """Create an empty file that is locked inside the context and removed on exit."""
    while True:
        path = directory / _TEMPORARY_NAME.format(secrets.token_hex(8))
        with contextlib.ExitStack() as stack:
            path.touch(exist_ok=False)
            stack.callback(path.unlink, missing_ok=True)
            if sys.platform != "win32":
                lock_file = stack.enter_context(path.open("ab"))
                with contextlib.suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(lock_file, fcntl.LOCK_EX)
            # Another writer may have removed the file before it was locked.
            if path.exists():
                yield path
                return


def _remove_abandoned_files(directory: Path) -> None:
    if sys.platform == "win32":
        return
    for path in directory.glob(_TEMPORARY_NAME.format("*")):
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
