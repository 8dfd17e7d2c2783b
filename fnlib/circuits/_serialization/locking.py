"""Exclusive access to a file that is replaced atomically, among threads and processes."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Generator
from pathlib import Path

from fnlib.circuits._serialization.container import FilePath

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def lock_path(path: FilePath) -> Generator[None]:
    """Hold an advisory lock on `path`, which the operating system releases if the process dies.

    The lock is on a hidden file in the same directory, which is removed on exit. It is not taken on
    Windows or on file systems without locks.

    Raises:
        BlockingIOError: If the lock is already held.
    """
    if sys.platform == "win32":
        yield
        return
    target = Path(path).resolve()
    name_digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    lock_file_path = target.with_name(f".fnlib-{name_digest}.lock")
    while True:
        with lock_file_path.open("ab") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:
                pass  # The file system has no locks.
            # The previous holder may have removed the file between `open` and `flock`.
            if os.fstat(lock_file.fileno()).st_nlink:
                try:
                    yield
                finally:
                    lock_file_path.unlink(missing_ok=True)
                return
