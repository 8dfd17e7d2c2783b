import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from fnlib.tuning import _cuda, _memory, free_memory, parse_budget, working_memory
from fnlib.tuning.scratch import estimate_library_scratch


@pytest.mark.parametrize(
    ("budget", "count"),
    [
        (5, 5),
        (np.int64(7), 7),
        (2e9, 2 * 10**9),
        ("256MiB", 2**28),
        (" 1.5 gb", 15 * 10**8),
        ("9", 9),
    ],
)
def test_parse_budget_returns_bytes(budget, count):
    assert parse_budget(budget) == count


@pytest.mark.parametrize("budget", [0, -1, 0.5, np.nan, np.inf, True, "", "MiB", "2 parsecs", [1]])
def test_parse_budget_rejects_invalid_value(budget):
    with pytest.raises((ValueError, TypeError), match="budget"):
        parse_budget(budget)


def test_free_memory_respects_container_limit(tmp_path, monkeypatch):
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(_memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.current").write_text("600\n")
    (tmp_path / "memory.stat").write_text("anon 500\ninactive_file 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert free_memory(cpu) == 500
    (tmp_path / "memory.max").write_text("max\n")
    assert 1000 < free_memory(cpu) <= psutil.virtual_memory().total


@pytest.mark.parametrize(("unallocated", "expected"), [(5, 25), (1000, 65), (None, 65)])
def test_free_memory_excludes_other_cuda_allocators(monkeypatch, unallocated, expected):
    def get_info(free, total):
        free.contents.value = unallocated or 0
        return int(unallocated is None)

    driver = mock.Mock(cuMemGetInfo_v2=get_info)
    for name in ("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2"):
        getattr(driver, name).return_value = 0
    monkeypatch.setattr(_cuda, "_load_driver", lambda: driver)
    stats = {"bytes_limit": 75, "bytes_in_use": 10, "pool_bytes": 30}
    device = types.SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: stats)
    assert free_memory(device) == expected
    driver.cuCtxPopCurrent_v2.assert_called_once()
    driver.cuDevicePrimaryCtxRelease_v2.assert_called_once()


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a CUDA device")
def test_free_memory_excludes_torch_tensors_on_gpu():
    torch = pytest.importorskip("torch")
    stats = jax.local_devices()[0].memory_stats()
    unused_pool_bytes = stats["pool_bytes"] - stats["bytes_in_use"]
    tensor = torch.empty(torch.cuda.mem_get_info()[0] // 2, dtype=torch.uint8, device="cuda")
    try:
        assert 0 < free_memory() <= unused_pool_bytes + torch.cuda.mem_get_info()[0] + 2**26
    finally:
        del tensor
        torch.cuda.empty_cache()


def test_working_memory_includes_library_scratch():
    x = jax.ShapeDtypeStruct((2048, 64), jnp.float32)
    compiled = jax.jit(lambda x: jax.nn.softmax(x @ x.T) @ x).lower(x).compile()
    assert working_memory(compiled) >= 2048 * 2048 * 4


def test_library_scratch_includes_matrix_packed_for_reduction():
    hlo = """HloModule m
body (x: f32[2,256], w: f32[32000,256]) -> f32[2] {
  x = f32[2,256] parameter(0)
  w = f32[32000,256] parameter(1)
  zero = f32[] constant(0)
  logits = f32[2,32000] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  ROOT maxima = f32[2] reduce(logits, zero), dimensions={1}
}
ENTRY main (a: f32[2,256], b: f32[32000,256]) -> f32[2] {
  a = f32[2,256] parameter(0)
  b = f32[32000,256] parameter(1)
  ROOT result = f32[2] fusion(a, b), calls=body, backend_config={"kind":"__ynn_fusion"}
}"""
    assert estimate_library_scratch(hlo) == 4 * 32000 * (256 + 2)
