"""Measure the host and device memory of this process."""

import ctypes
import platform
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness.arrays import block_until_ready, flatten_leaves

MIB = 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def get_device_bytes() -> tuple[int, int]:
    """Return the current and the peak GPU memory that JAX and torch have allocated."""
    current = peak = 0
    if jax := sys.modules.get("jax"):
        stats = jax.devices()[0].memory_stats() or {}
        current, peak = stats.get("bytes_in_use", 0), stats.get("peak_bytes_in_use", 0)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        current += torch.cuda.memory_allocated()
        peak += torch.cuda.max_memory_allocated()
    return current, peak


def get_resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def get_peak_resident_bytes() -> int:
    if psutil.LINUX:  # On Linux, `ru_maxrss` includes the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_resident_growth(call: Callable[[], Any]) -> int:
    """Return the peak increase in resident bytes during `call`. Sampling slows the call down."""
    baseline = peak = get_resident_bytes()
    finished = threading.Event()

    def sample_memory() -> None:
        nonlocal peak
        while not finished.wait(0.001):
            peak = max(peak, get_resident_bytes())

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        result = block_until_ready(call())
        final = get_resident_bytes()
        del result
    finally:
        finished.set()
        sampler.join()
    return max(peak, final) - baseline


def measure_temporary_mib(call: Callable[[], Any]) -> float:
    """Return the peak increase in resident memory during `call`, minus the size of its result.

    This reconfigures malloc, so timings that follow it in the same process are invalid.
    """
    glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if glibc:
        # Otherwise malloc reuses freed memory, and the resident size does not grow.
        glibc.mallopt(_M_TRIM_THRESHOLD, 2**17)
        glibc.mallopt(_M_MMAP_THRESHOLD, 2**17)
    output_bytes = sum(leaf.nbytes for leaf in flatten_leaves(block_until_ready(call())))
    time.sleep(0.3)  # XLA frees a call's temporaries after its results are ready.
    if glibc:
        glibc.malloc_trim(0)
    return max(0, measure_resident_growth(call) - output_bytes) / MIB
