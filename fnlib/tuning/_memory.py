"""Memory budgets, free device memory and the memory of compiled programs."""

import ctypes
import functools
import math
import numbers
import re
import sys
import time
from pathlib import Path

import jax
import psutil

from fnlib.tuning._cuda import query_free_bytes
from fnlib.tuning._processes import agree_on_value
from fnlib.tuning.platforms import default_device
from fnlib.tuning.scratch import estimate_library_scratch

_UNITS = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}
_QUERIES_PER_SECOND = 10
_CGROUP = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the directory, the limit file, the usage file and the reclaimable counter.
_CGROUP_LAYOUTS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def parse_budget(budget: int | float | str) -> int:
    """Convert a memory budget to bytes.

    Args:
        budget: A number of bytes, or a string such as "256MiB" or "1.5 GB".

    Returns:
        The number of bytes.

    Raises:
        TypeError: If `budget` is neither a number nor a string.
        ValueError: If it cannot be parsed, is less than one byte or is not finite.
    """
    message = f'budget must be a number of bytes or a string such as "256MiB", got {budget!r}.'
    if isinstance(budget, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", budget.lower())
        if match is None or (match[2] or "b") not in _UNITS:
            raise ValueError(message)
        byte_count = float(match[1]) * _UNITS[match[2] or "b"]
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        byte_count = budget
    else:
        raise TypeError(message)
    if not 1 <= byte_count < math.inf:
        raise ValueError(f"budget must be finite and at least 1 byte, got {budget!r}.")
    return int(byte_count)


def format_bytes(count: float) -> str:
    """Format a number of bytes in binary units.

    Args:
        count: The number of bytes.

    Returns:
        A string such as "1.5 MiB", in the largest unit that does not exceed `count`.
    """
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count:.0f} B"


def free_memory(device: jax.Device | None = None) -> int:
    """Query how much memory JAX can still allocate on a device.

    Args:
        device: The device. None selects the default device.

    Returns:
        The number of bytes. On a CUDA device it excludes memory that PyTorch or another process
        has allocated, and on a CPU it respects a container's limit.
    """
    return _query_device_memory(device or default_device())[0]


def free_host_memory() -> int:
    """Query how much main memory this process can still allocate, without starting JAX.

    Returns:
        The number of bytes, within a container's limit.
    """
    return _query_host_memory()[0]


def trim_heap() -> None:
    """Return freed heap memory to the operating system, if the C library supports it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def default_budget() -> int:
    """Compute the budget that applies when the caller passes none.

    Returns:
        About half of the default device's free bytes. In a multi-process job, an eighth of the
        total bytes of the first process to ask, so that all processes compile the same program.
    """
    # Querying free memory takes longer than a tuner cache hit, so limit its rate.
    return _compute_budget(default_device(), int(time.monotonic() * _QUERIES_PER_SECOND))


def working_memory(compiled: jax.stages.Compiled) -> int:
    """Compute the memory that a compiled function needs beyond its inputs and outputs.

    Args:
        compiled: The result of `jax.jit(fn).lower(*args).compile()`.

    Returns:
        The bytes of XLA's temporary buffers plus a bound on its libraries' scratch memory.

    Raises:
        RuntimeError: If the backend does not provide a memory analysis.
    """
    analysis = compiled.memory_analysis()
    if analysis is None:
        raise RuntimeError(
            "compiled.memory_analysis() is None on this backend, so a budget cannot be checked. "
            "Pass an explicit size and no budget."
        )
    return analysis.temp_size_in_bytes + estimate_library_scratch(compiled.as_text() or "")


@functools.lru_cache(maxsize=1)
def _compute_budget(device: jax.Device, time_slot: int) -> int:
    free, total = _query_device_memory(device)
    is_distributed = jax.distributed.is_initialized() and jax.process_count() > 1
    budget = int(agree_on_value("fnlib/budget", str(total // 8))) if is_distributed else free // 2
    # Rounding down to three significant bits keeps cache keys stable between runs.
    dropped_bits = max(0, budget.bit_length() - 3)
    return budget >> dropped_bits << dropped_bits


def _query_device_memory(device: jax.Device) -> tuple[int, int]:
    """Return the free and the total bytes of `device`."""
    stats = device.memory_stats()
    if not stats or "bytes_limit" not in stats:
        return _query_host_memory()
    total, used = stats["bytes_limit"], stats["bytes_in_use"]
    unallocated = query_free_bytes(device.local_hardware_id) if device.platform == "gpu" else None
    if unallocated is None:
        return total - used, total
    # XLA's statistics cover only its own allocator, whose pool can grow into unallocated memory.
    unused_pool_bytes = max(0, stats.get("pool_bytes", 0) - used)
    return min(total - used, unused_pool_bytes + unallocated), total


def _query_host_memory() -> tuple[int, int]:
    """Return the free and the total bytes of main memory."""
    host = psutil.virtual_memory()
    free, total = host.available, host.total
    # In a container, psutil reports the host's memory and not the container's limit.
    for directory, limit_file, usage_file, reclaimable in _CGROUP_LAYOUTS:
        group = _CGROUP / directory
        try:
            limit = int((group / limit_file).read_text())
            used = int((group / usage_file).read_text())
            stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # Another cgroup version, or the limit is "max".
            continue
        free, total = min(free, limit - used + int(stats.get(reclaimable, 0))), min(total, limit)
    return max(free, 0), total
