import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks import __main__ as command
from benchmarks.gpu import checkout
from benchmarks.harness import Case, Implementation, Options, Run, session
from benchmarks.harness.outcome import Outcome, summarize_groups


def create_constant_implementation(name, value, required_modules=()):
    return Implementation(name, lambda: Run(lambda: np.full(3, value)), required_modules)


def test_reports_ratios_missing_peers_and_disagreement(tmp_path, monkeypatch, capsys):
    peers = [
        create_constant_implementation("same", 1.0),
        create_constant_implementation("other", 2.0),
        create_constant_implementation("absent", 1.0, ["no_such"]),
    ]
    case = Case("ones", create_constant_implementation("fnlib", 1.0), peers, speedup=1e9)
    monkeypatch.setattr(command, "find_suites", lambda: ["toy"])
    monkeypatch.setattr(command, "load_cases", lambda *selection: [case])

    status = command.main(["--seconds=0", "--device=cpu", f"--json={tmp_path / 'out.json'}"])

    (outcome,) = json.loads((tmp_path / "out.json").read_text())["results"]["toy"]
    times = {name: metrics["median_ms"] for name, metrics in outcome["metrics"].items()}
    assert status == 1
    assert list(times) == ["fnlib", "same", "other"]
    assert outcome["metrics"]["fnlib"]["repeats"] == Options.min_repeats
    assert outcome["ratio"] == pytest.approx(min(times["same"], times["other"]) / times["fnlib"])
    assert "differs from fnlib" in outcome["errors"]["other"]
    printed = capsys.readouterr().out
    assert "absent: not run, missing no_such" in printed
    assert "MISSED" in printed


def test_timing_pauses_other_workers_and_interrupted_run_keeps_metrics(tmp_path, monkeypatch):
    pid_file = tmp_path / "pid"

    def sleep_forever():
        (tmp_path / "pid.tmp").write_text(str(os.getpid()))
        (tmp_path / "pid.tmp").rename(pid_file)
        time.sleep(600)

    def observe_other_process():
        while not pid_file.exists():
            time.sleep(0.01)
        other = psutil.Process(int(pid_file.read_text()))
        return Run(
            lambda: time.sleep(0.02), metrics=lambda: {"paused": other.status() == "stopped"}
        )

    def yield_first_result(*args):
        yield next(measure_implementations(*args))

    case = Case(
        "two",
        Implementation("fnlib", observe_other_process),
        [Implementation("endless", sleep_forever)],
    )
    measure_implementations = session.measure_implementations
    monkeypatch.setattr(session, "measure_implementations", yield_first_result)
    monkeypatch.setattr(command, "load_cases", lambda *selection: [case])
    out = tmp_path / "out.json"
    command.main(["circuits", "--seconds=0", "--device=cpu", "--jobs=2", f"--json={out}"])

    (outcome,) = json.loads(out.read_text())["results"]["circuits"]
    assert outcome["metrics"]["fnlib"]["paused"]
    assert outcome["unfinished"] == ["endless"]
    while psutil.pid_exists(int(pid_file.read_text())):
        time.sleep(0.01)


def test_time_limit_stops_run(tmp_path, monkeypatch, capsys):
    case = Case("slow", Implementation("fnlib", lambda: time.sleep(600)))
    monkeypatch.setattr(command, "load_cases", lambda *selection: [case, case])
    command.main(["circuits", "--device=cpu", "--time-limit=0.1", f"--json={tmp_path / 'out'}"])
    assert "2 of 2 cases have no result" in capsys.readouterr().out


def test_uninstalled_checkout_exposes_packages_and_entry_points(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    checkout.make_importable(tmp_path)
    script = (
        "import importlib.metadata as m, importlib.util as u; "
        "(point,) = m.entry_points(group='torch_dynamo_backends'); "
        "print(u.find_spec(point.module.partition('.')[0]).origin)"
    )
    # With -S, nothing that is installed can be found.
    origin = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=tmp_path, text=True)
    assert Path(origin.strip()).parent.name == "fnlib_torch"


def test_group_summary_is_geometric_mean():
    case = Case("any", create_constant_implementation("fnlib", 1.0), group="all", group_speedup=3)
    (summary,) = summarize_groups([case, case], [Outcome("a", ratio=2), Outcome("b", ratio=8)])
    assert summary.ratio == pytest.approx(4)
    assert summary.targets[0].is_met
