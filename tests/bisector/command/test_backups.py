import os
import re
import signal
from pathlib import Path
from unittest import mock

import pytest

from fnlib.bisector import Verdict, bisect_command
from fnlib.bisector._command import backups
from fnlib.bisector._command.write_monitor import can_monitor_writes
from tests.bisector.command.mock_program import write_mock_program

pytestmark = pytest.mark.usefixtures("working_directory")


def read_tree(directory):
    return {
        path: (path.is_symlink(), path.read_text(), path.stat().st_mtime_ns, path.stat().st_mode)
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_files_changed_from_python_are_restored_after_each_run(tmp_path):
    outputs = tmp_path / "outside the project"
    (outputs / "checkpoints").mkdir(parents=True)
    names = ["written", "updated", "replaced", "moved", "deleted", "truncated", "checkpoints/step"]
    for name in names:
        (outputs / name).write_text(f"original {name}")
    (outputs / "latest").symlink_to("written")
    expected = read_tree(outputs)
    body = f"""
    import shutil
    os.chdir({str(outputs)!r})
    if open("written").read() != "original written":
        sys.exit(125)
    open("latest", "w").write("new"), open("updated", "r+").write("new")
    open("temporary", "w").write("new"), os.replace("temporary", "replaced")
    os.rename("moved", "deleted"), os.remove("deleted"), os.remove("latest")
    os.truncate("truncated", 1), shutil.rmtree("checkpoints")
    sys.exit(limit >= 50)
    """
    diagnosis = bisect_command(write_mock_program(body))
    assert diagnosis.first_bad == 50
    assert read_tree(outputs) == expected
    assert "restored" in diagnosis.notes[-1]
    assert not list(tmp_path.glob("cache/fnlib/bisect/*"))


def test_files_are_restored_after_interrupt(request):
    # A shell starts background jobs with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    Path("model.npy").write_text("trained")
    body = f"""
    import time
    print("junk", file=open("model.npy", "w"), flush=True)
    os.kill({os.getpid()}, 2), time.sleep(600)
    """
    with pytest.raises(KeyboardInterrupt) as interrupt:
        bisect_command(write_mock_program(body))
    assert Path("model.npy").read_text() == "trained"
    assert "model.npy" in interrupt.value.__notes__[0]


@pytest.fixture
def disable_monitor(working_directory, monkeypatch):
    monkeypatch.setattr("fnlib.bisector._command.api.can_monitor_writes", lambda: False)


def read_reported_originals(diagnosis):
    directory = Path(re.search("under (.*)", diagnosis.notes[-1])[1])
    files = read_tree(directory).items()
    return {Path("/", path.relative_to(directory)): text for path, (_, text, *_) in files}


@pytest.mark.skipif(not can_monitor_writes(), reason="requires seccomp notifications")
def test_monitor_keeps_originals_of_files_changed_natively_in_any_directory(tmp_path):
    outputs = tmp_path / "outside the project"
    (outputs / "checkpoints").mkdir(parents=True)
    names = ["written", "linked", "replaced", "moved", "deleted", "truncated", "checkpoints/step"]
    names += ["rotated", "cleared", "new/weights", "old/weights"]
    (outputs / "new").mkdir(), (outputs / "old").mkdir()
    for name in (*names, "appended", "read"):
        (outputs / name).write_text(f"original {name}")
    (outputs / "latest").symlink_to("linked")
    body = f"""
    import ctypes
    os.chdir({str(outputs)!r})
    ctypes.CDLL(None).truncate(b"truncated", 1)
    os.system("cat read | tee written latest created >> appended; mv created replaced")
    os.system("mv moved renamed; rm -r deleted checkpoints")
    os.system("rm -r old; mv new old; mkdir new; echo line > new/weights")
    os.system("echo line >> rotated; sleep 0.05; echo line > rotated")
    os.system("echo line >> cleared; sleep 0.05"), open("cleared", "a").truncate(0)
    """
    originals = read_reported_originals(bisect_command(write_mock_program(body)))
    originals = {path: text.removesuffix("line\n") for path, text in originals.items()}
    assert originals == {outputs / name: f"original {name}" for name in names}


@pytest.mark.skipif(not can_monitor_writes(), reason="requires seccomp notifications")
def test_file_that_is_only_appended_to_is_not_copied(monkeypatch):
    Path("train.log").write_text("original\n")
    monkeypatch.setattr(backups, "_copy_file", copy_file := mock.Mock())
    bisect_command(write_mock_program("open('train.log', 'a').write('line')") + " >> train.log")
    copy_file.assert_not_called()


@pytest.mark.usefixtures("disable_monitor")
def test_command_is_refused_before_any_run_without_monitor_and_protect():
    with pytest.raises(ValueError, match="--protect"):
        bisect_command(write_mock_program(""))
    assert not Path("runs").exists()


@pytest.mark.usefixtures("disable_monitor")
def test_snapshot_keeps_originals_of_files_changed_outside_python(tmp_path):
    changed_files = [Path("results/metrics.csv").absolute(), tmp_path / "train.log"]
    Path("results").mkdir()
    for path in (*changed_files, Path("unchanged.txt")):
        path.write_text(f"original {path.name}")
    command = write_mock_program("os.system('echo junk > results/metrics.csv')")
    diagnosis = bisect_command(f"{command} >{tmp_path}/train.log", protect=[".", changed_files[1]])
    assert "results/metrics.csv" in diagnosis.notes[-1]
    assert read_reported_originals(diagnosis) == {p: f"original {p.name}" for p in changed_files}


@pytest.mark.skipif(not can_monitor_writes(), reason="requires seccomp notifications")
def test_failed_snapshot_prevents_native_write_and_stops_bisection(monkeypatch):
    Path("model.npy").write_text("trained")
    monkeypatch.setattr(backups, "_copy_file", mock.Mock(side_effect=OSError("No space left")))
    with pytest.raises(OSError, match="Could not back up"):
        bisect_command(write_mock_program("os.system('echo junk > model.npy')"))
    assert Path("model.npy").read_text() == "trained"


@pytest.mark.usefixtures("disable_monitor")
def test_oversized_directory_is_refused_before_any_run_unless_outputs_are_named(monkeypatch):
    monkeypatch.setattr(backups, "_MAX_SNAPSHOT_BYTES", 10_000)
    command = write_mock_program("")
    Path("outputs").mkdir()
    Path("dataset").write_bytes(bytes(20_000))
    with pytest.raises(ValueError, match="the limit is"):
        bisect_command(command, protect=["."])
    assert not Path("runs").exists()
    assert bisect_command(command, protect=["outputs"]).verdict is Verdict.AGREES


def test_failed_backup_prevents_write_and_stops_bisection():
    Path("model.npy").write_text("trained")
    body = """
    import shutil
    def fail(*args, **kwargs):
        raise OSError("No space left on device")
    shutil.copy2 = fail
    open("model.npy", "w")
    """
    with pytest.raises(OSError, match="Could not back up"):
        bisect_command(write_mock_program(body))
    assert Path("model.npy").read_text() == "trained"
