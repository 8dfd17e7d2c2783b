"""Map torch devices to JAX devices, and let the two libraries share a process."""

import functools
import os
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import torch

from fnlib.jaxprs.runtime import create_synchronous_cpu_device, is_backend_initialized

CPU = torch.device("cpu")

_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_jax_started_before_sharing = False
_is_forked_from_jax = False


def share_gpu() -> None:
    """Make JAX allocate GPU memory on demand instead of reserving 75% of it at startup.

    The adapters call this on first use. It has no effect if `XLA_PYTHON_CLIENT_PREALLOCATE` is
    set or if JAX has already created an array, so call it before building an Equinox module.
    """
    global _jax_started_before_sharing
    # Unlike `is_available`, `device_count` does not initialize CUDA, so forking stays possible.
    if _PREALLOCATE_VARIABLE in os.environ or not torch.cuda.device_count():
        return
    if is_backend_initialized():
        _jax_started_before_sharing = True
    else:
        os.environ[_PREALLOCATE_VARIABLE] = "false"


def get_common_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Return the device of `tensors`. As in torch, CPU scalars are compatible with any device."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu or tensor.ndim}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {names}.")
    return devices.pop() if devices else CPU


@functools.cache
def get_jax_device(device: torch.device) -> Any:
    """Return the JAX device for `device`. The first call initializes JAX's backends."""
    if _is_forked_from_jax:
        raise RuntimeError(
            "This process was forked after JAX was initialized, so JAX would deadlock. Use the "
            'spawn start method, as in DataLoader(..., multiprocessing_context="spawn").'
        )
    share_gpu()  # Also for the CPU, because JAX initializes all backends together.
    jax_devices = jax.local_devices()
    if device.type == "cpu":
        return create_synchronous_cpu_device()
    if device.type != "cuda":
        raise ValueError(f"Expected tensors on a CPU or CUDA device, got device={device}.")
    index = torch.cuda.current_device() if device.index is None else device.index
    for jax_device in jax_devices:
        if jax_device.platform == "gpu" and jax_device.local_hardware_id == index:
            _warn_if_preallocated(jax_device, index)
            return jax_device
    raise RuntimeError(f"JAX cannot access {device}. Install jax[cuda12] or jax[cuda13].")


def _warn_if_preallocated(jax_device: Any, index: int) -> None:
    if not _jax_started_before_sharing:
        return
    # `bytes_limit` is not the size of the reservation: it can be the whole device's memory.
    pool_bytes = (jax_device.memory_stats() or {}).get("pool_bytes", 0)
    total_bytes = torch.cuda.get_device_properties(index).total_memory
    if pool_bytes > total_bytes / 2:
        warnings.warn(
            f"JAX was initialized before fnlib_torch and has reserved "
            f"{pool_bytes / total_bytes:.0%} of the memory of cuda:{index}. Call "
            "fnlib_torch.share_gpu() before creating any JAX array.",
            stacklevel=3,
        )


def _record_fork() -> None:
    global _is_forked_from_jax
    _is_forked_from_jax = is_backend_initialized()
    get_jax_device.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
