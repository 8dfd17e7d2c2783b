"""Sharing a process and a GPU between torch and JAX."""

import multiprocessing
import os
import subprocess
import sys
import types
import warnings

import jax.numpy as jnp
import pytest
import torch
from fnlib_torch import to_torch
from fnlib_torch._bridge import devices

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
double = to_torch(lambda x: x * 2)


def run_script(script):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("XLA_PYTHON_CLIENT")}
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert process.returncode == 0, process.stderr


@requires_gpu
def test_call_waits_for_work_on_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x, means = torch.zeros(2**20, device="cuda"), []
        for value in range(10):
            torch.cuda._sleep(10**7)
            result = double(x.fill_(value))
            torch.cuda._sleep(10**7)
            means.append(result.mean())
            del result
        assert torch.stack(means).tolist() == list(range(0, 20, 2))
    assert double(torch.ones(1)).is_cpu


@requires_gpu
def test_record_stream_protects_result_that_side_stream_reads():
    side_stream, x, means = torch.cuda.Stream(), torch.zeros(2**20, device="cuda"), []
    for value in range(10):
        result = double(x.fill_(value))
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            torch.cuda._sleep(10**8)
            means.append(result.mean())
        result.record_stream(side_stream)
        del result
    side_stream.synchronize()
    assert torch.stack(means).tolist() == list(range(0, 20, 2))


@requires_gpu
@pytest.mark.parametrize("is_jax_first", [False, True])
def test_jax_reserves_gpu_memory_only_if_it_starts_first(is_jax_first):
    # The fraction is as low as the warning allows, because this process holds memory too.
    run_script(f"""
import os, warnings
os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.55"
import jax, torch, fnlib_torch
if {is_jax_first}:
    jax.numpy.ones(1).block_until_ready()
with warnings.catch_warnings(record=True, action="always") as records:
    fnlib_torch.to_torch(jax.numpy.sin)(torch.ones(1, device="cuda"))
statistics = jax.devices()[0].memory_stats()
is_reserved = statistics["pool_bytes"] > torch.cuda.get_device_properties(0).total_memory / 2
has_warned = any("share_gpu" in str(record.message) for record in records)
assert is_reserved == has_warned == {is_jax_first}, (statistics, has_warned)
""")


@pytest.mark.parametrize(("pool_bytes", "warning_count"), [(75, 1), (2, 0)])
def test_preallocation_warning_ignores_bytes_limit(pool_bytes, warning_count, monkeypatch):
    statistics = {"pool_bytes": pool_bytes, "bytes_limit": 100}
    gpu = types.SimpleNamespace(memory_stats=lambda: statistics, total_memory=100)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(devices, "_jax_started_before_sharing", True)
    with warnings.catch_warnings(record=True, action="always") as records:
        devices._warn_if_preallocated(gpu, 0)
    assert len(records) == warning_count


@pytest.mark.parametrize(
    ("user_value", "is_initialized", "expected"),
    [(None, False, "false"), ("true", False, "true"), (None, True, None)],
)
def test_preallocation_is_disabled_unless_set_or_too_late(
    user_value, is_initialized, expected, monkeypatch
):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    monkeypatch.setattr(os, "environ", {name: user_value} if user_value else {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "is_backend_initialized", lambda: is_initialized)
    monkeypatch.setattr(devices, "_jax_started_before_sharing", False)
    to_torch(jnp.sin)
    assert os.environ.get(name) == expected


def test_import_and_chunking_initialize_no_backend_and_change_no_setting():
    script = """
import os, jax, torch
before = dict(os.environ), dict(jax.config.values), torch.get_rng_state().tolist()
import fnlib_torch
from fnlib_torch import Circuit, TriangleAttention, accelerate, interpolate, to_torch
from fnlib.jaxprs.runtime import is_backend_initialized
fnlib_torch.chunk_layer(torch.sin, {"input": torch.ones(4)}, 2, 1)
fnlib_torch.ChunkSizeTuner().tune_chunk_size(lambda x, chunk_size: x, (torch.ones(1),), 4)
assert not is_backend_initialized()
assert before[0] == dict(os.environ) and before[2] == torch.get_rng_state().tolist()
assert before[1].items() <= jax.config.values.items()
"""
    run_script(script)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_worker_raises_instead_of_deadlocking():
    double(torch.ones(1))
    loader = torch.utils.data.DataLoader(
        [torch.ones(1)],
        collate_fn=lambda batch: double(batch[0]),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    with pytest.raises(RuntimeError, match='multiprocessing_context="spawn"'):
        next(iter(loader))
