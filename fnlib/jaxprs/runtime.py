"""State and settings of JAX that have no public name."""

import contextlib
import threading
from collections.abc import Generator
from typing import Any

import jax
import jax.core
import numpy as np
from jaxtyping import Array

from fnlib.jaxprs._jax_internals import config, dtypes, jaxlib, literals, xla_bridge, xla_client


def is_backend_initialized() -> bool:
    """Return whether JAX has started its backends and their threads."""
    # JAX's own query acquires a lock, which may remain locked in a forked process.
    return bool(xla_bridge._backends)


def create_synchronous_cpu_device() -> Any:
    """Create a CPU device that executes programs in the calling thread.

    JAX's default device dispatches each program to another thread. For a caller that blocks on the
    result, this only adds two thread wake-ups of up to 50 µs each.
    """
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1).local_devices()[0]


def import_to_cpu(array: np.ndarray, sharding: jax.sharding.Sharding) -> Array:
    """Return `jax.device_put(array, sharding)` for one CPU device at a fifth of the cost.

    The result shares the memory of a row-major, 64-byte aligned `array`, and retains 64-bit dtypes.
    """
    aval, devices = jax.core.ShapedArray(array.shape, array.dtype), list(sharding.device_set)
    return xla_client.batched_device_put(aval, sharding, [array], devices, enable_x64=True)


def export_from_cpu(array: Array) -> Any:
    """Return `array.__dlpack__()` of a single-device CPU array at a fifth of the cost. Blocks."""
    return jaxlib.buffer_to_dlpack_managed_tensor(array, stream=None)


def allow_explicit_x64() -> contextlib.AbstractContextManager[Any]:
    """Preserve explicitly requested 64-bit dtypes while JAX's default dtypes have 32 bits."""
    return config.explicit_x64_dtypes("allow")


@contextlib.contextmanager
def use_x64_mode(enabled: bool) -> Generator[None]:
    """Set the 64-bit mode of this thread, like `jax.enable_x64`, with correct NumPy constants.

    JAX caches the conversion of each NumPy array without the mode, so tracing one array in both
    modes fails or uses the wrong precision. This context neither reads nor writes that cache.
    """
    if enabled == jax.enable_x64.value:
        yield
        return
    with _CONVERTER.activate(), jax.enable_x64(enabled):
        yield


class _ConstantConverter:
    """Replaces `dtypes.canonicalize_value` while any thread is inside `activate`.

    Other threads, and values other than NumPy arrays, are forwarded to JAX's function.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._caches: dict[int, dict[Any, tuple[np.ndarray, Any]]] = {}
        self._original = dtypes.canonicalize_value

    @contextlib.contextmanager
    def activate(self) -> Generator[None]:
        thread = threading.get_ident()
        if thread in self._caches:
            yield
            return
        with self._lock:
            self._caches[thread] = {}
            vars(dtypes)["canonicalize_value"] = self._convert
        try:
            yield
        finally:
            with self._lock:
                del self._caches[thread]
                if not self._caches:
                    vars(dtypes)["canonicalize_value"] = self._original

    def _convert(self, value: Any) -> Any:
        if type(value) is not np.ndarray or threading.get_ident() not in self._caches:
            return self._original(value)
        # A jaxpr stores a repeated constant once only if every use converts to the same object.
        cache, dtype = self._caches[threading.get_ident()], dtypes.canonicalize_dtype(value.dtype)
        if (key := (id(value), dtype)) not in cache:
            cache[key] = value, literals.TypedNdArray(np.asarray(value, dtype))
        return cache[key][1]


_CONVERTER = _ConstantConverter()
