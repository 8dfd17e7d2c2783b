import os
from pathlib import Path

import pytest

from fnlib.bisector import bisect_command
from tests.bisector.command.mock_program import write_mock_program

pytestmark = pytest.mark.usefixtures("working_directory")

# The subprocess stands for an input that is invisible to Python's audit hooks.
PROGRAM = """
import subprocess, helper
report(fingerprints=[subprocess.check_output(["cat", "model.bin"], text=True)])
open("output.txt", "w").write(str(os.getpid())), open("output.txt").read()
sys.exit(limit >= 37 + 0 * len(open("data.txt").read()))
"""


def replace_contents(name, text):
    """Change a file without changing its size or its modification time."""
    status = os.stat(name)
    assert len(text) == status.st_size
    Path(name).write_text(text)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "is_resumed"),
    [
        (lambda monkeypatch: monkeypatch.setenv("SSH_TTY", "another terminal"), True),
        (lambda monkeypatch: monkeypatch.setenv("MODEL_SIZE", "large"), False),
        (lambda _: os.utime("program.py", (0, 0)), False),
        (lambda _: replace_contents("helper.py", "x = 2"), False),
        (lambda _: replace_contents("data.txt", "b"), False),
        (lambda _: replace_contents("model.bin", "b"), False),
    ],
    ids=["terminal", "variable", "script", "import", "data", "compiled module"],
)
def test_interrupted_bisection_resumes_only_same_program(change, is_resumed, monkeypatch, tmp_path):
    command = write_mock_program(PROGRAM)
    for name, text in {"helper.py": "x = 1", "data.txt": "a", "model.bin": "a"}.items():
        Path(name).write_text(text)

    def interrupt_search(probe):
        if probe.setting == "limit 25":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bisect_command(command, progress=interrupt_search)
    change(monkeypatch)
    diagnosis = bisect_command(command)
    assert diagnosis.first_bad == 37
    assert Path("runs").read_text().split().count("50") == (1 if is_resumed else 2)
    assert any("resumed" in probe.detail for probe in diagnosis.probes) == is_resumed
    if is_resumed:
        assert not list(tmp_path.rglob("journal.json"))
