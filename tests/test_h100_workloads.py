"""A small version of each package's workloads compiles for an H100."""

import functools
import json

import numpy as np
import pytest

import fnlib.circuits as fc
from benchmarks import __main__ as command
from benchmarks import compile as compile_command
from benchmarks.harness.h100 import is_cuda_plugin_installed
from benchmarks.workloads import h100 as workloads

pytestmark = pytest.mark.skipif(not is_cuda_plugin_installed(), reason="requires jax[cuda13]")


def measure(function, *arguments):
    workload = workloads.Workload("small", functools.partial(function, *arguments))
    return compile_command.measure_workload(workload)


@pytest.mark.slow
def test_tree_em_step_has_few_launches_per_level():
    depth = 4
    parents = (np.arange(2**depth - 1) - 1) // 2
    metrics = measure(workloads.compile_tree_em, parents, 16, 32, "bfloat16")
    assert 0 < metrics["kernel_launches"] <= 100
    assert metrics["dynamic_loop_count"] == 0


@pytest.mark.slow
def test_adam_step_has_few_launches():
    assert 0 < measure(workloads.compile_adam, 2, fc.CP(), 8, 16)["kernel_launches"] <= 100


@pytest.mark.parametrize("function", [workloads.compile_chunk, workloads.compile_autochunk])
def test_chunked_attention_fits_budget(function):
    # The unchunked logits take 128 MiB.
    assert 0 < measure(function, 2048, "64MiB")["temporary_mib"] <= 64


@pytest.mark.slow
@pytest.mark.slow
def test_pairformer_block_compiles():
    assert measure(workloads.compile_pairformer_block, 16, False)["kernel_launches"] > 0


def test_resize_reads_its_input_once():
    input_mib = 8 * 3 * 1024**2 * 4 / 2**20
    assert input_mib < measure(workloads.compile_resize, 1024)["moved_mib"] < 2 * input_mib


def test_torch_block_compiles_to_few_kernels():
    pytest.importorskip("torch")
    assert 0 < measure(workloads.compile_torch_block, 64, 32)["kernel_launches"] <= 10


def test_command_reports_metrics_and_fails_on_missed_target(tmp_path, monkeypatch, capsys):
    compile_fuse = functools.partial(workloads.compile_fuse, 16)
    workload = workloads.Workload("fusion: gate", compile_fuse, {"kernel_launches": 0})
    monkeypatch.setattr(compile_command, "create_workloads", lambda parents: [workload])

    exit_status = command.main(["compile", f"--json={tmp_path / 'out.json'}"])

    result = json.loads((tmp_path / "out.json").read_text())["results"]["fusion: gate"]
    assert 1 <= result["metrics"]["kernel_launches"] <= 2
    assert "MISSED" in capsys.readouterr().out
    assert exit_status == 1
