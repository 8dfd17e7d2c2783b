import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fnlib._common import files, write_atomically

KILLED_WRITER = """
import os, runpy, sys
os.fsync = lambda descriptor: os._exit(9)
runpy.run_path(sys.argv[1])["write_atomically"](sys.argv[2], b"new")
"""


def test_write_preserves_symlink_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_write_to_fifo_reaches_reader_and_keeps_fifo(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(path, b"data")
        assert reader.read() == b"data"
    assert path.is_fifo()


def test_killed_write_keeps_contents_and_next_write_removes_temporary_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    writer = subprocess.run([sys.executable, "-c", KILLED_WRITER, files.__file__, path])
    assert writer.returncode == 9
    assert path.read_bytes() == b"old" and len(os.listdir(tmp_path)) == 2
    write_atomically(tmp_path / "other", b"")
    assert sorted(os.listdir(tmp_path)) == ["file", "other"]


def test_concurrent_writes_do_not_interfere(tmp_path):
    payloads = [bytes([index]) * 10_000 for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda data: write_atomically(tmp_path / "file", data), payloads))
    assert (tmp_path / "file").read_bytes() in payloads
    assert os.listdir(tmp_path) == ["file"]


def test_write_error_names_requested_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing/file"):
        write_atomically(tmp_path / "missing" / "file", b"")
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path, b"")
