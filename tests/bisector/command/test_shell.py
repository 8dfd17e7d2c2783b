import contextlib
import time
from pathlib import Path

import psutil
import pytest

from fnlib.bisector import Outcome
from fnlib.bisector._command.config import CompilationConfig
from fnlib.bisector._command.shell import Command
from fnlib.bisector._processes import wait_until
from tests.bisector.command.mock_program import PYTHON

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    ("line", "rules", "outcome"),
    [
        ("true", {}, "good"),
        ("exit 125", {"bad_on": "^"}, "skip"),
        ("exit 3", {}, "bad"),
        ("kill -SEGV $$", {}, "bad"),
        (r"printf '\377 loss: nan' >&2", {"bad_on": "loss: nan"}, "bad"),
        ("echo OOM; exit 1", {"skip_on": "^OOM$"}, "skip"),
        ("echo 7", {"check": "grep -q 7"}, "good"),
        ("echo 7", {"check": 'grep -q 8 "$FNLIB_OUTPUT"'}, "bad"),
        ("true", {"check": "exit 125"}, "skip"),
    ],
)
def test_command_outcome_follows_rules(line, rules, outcome):
    assert Command(line, **rules).run(None).outcome == outcome


@pytest.mark.parametrize("launcher", ["", "timeout 600", "setsid"])
def test_timeout_kills_process_tree(launcher):
    result = Command(f"{launcher} sleep 600 & echo $! > child; wait", timeout=0.5).run(None)
    assert result.failure == "timeout"
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(Path("child").read_text()))
        assert wait_until(lambda s: time.sleep(s) or child.status() == psutil.STATUS_ZOMBIE, 30)


def test_timeout_after_matching_output_is_not_a_crash():
    result = Command("echo nan; sleep 600", bad_on="nan", timeout=0.5).run(None)
    assert (result.outcome, result.failure, result.is_crash) == (Outcome.BAD, "", False)


def test_command_does_not_preallocate_gpu_memory_unless_user_does(monkeypatch):
    command = Command("echo $XLA_PYTHON_CLIENT_PREALLOCATE")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    assert command.run(None).output_tail == "false"
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    assert command.run(None).output_tail == "true"


def test_consecutive_processes_share_step_count():
    Path("first.py").write_text("import jax\njax.jit(lambda x: x * x + x)(2.0)")
    Path("second.py").write_text("import jax\njax.jit(lambda x: x * x - x)(2.0)")
    command = Command(f"{PYTHON} first.py && {PYTHON} second.py")
    report = command.run(CompilationConfig(reported_step=1)).report
    assert (report.step_count, report.is_ambiguous) == (2, False)
    assert "second.py" in report.step["module"]
    assert len(set(report.fingerprints)) == 2
