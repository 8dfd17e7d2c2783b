"""Query the CUDA driver, which also counts the memory of other allocators and processes."""

import ctypes
import functools
import sys


def query_free_bytes(ordinal: int) -> int | None:
    """Return the unallocated bytes of CUDA device `ordinal`, or None if the query fails."""
    driver = _load_driver()
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    # Each driver function returns 0 on success. JAX has already created the primary context.
    if (
        driver is None
        or driver.cuDeviceGet(ctypes.pointer(device), ordinal)
        or driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), device)
    ):
        return None
    try:
        if driver.cuCtxPushCurrent_v2(context):
            return None
        status = driver.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total))
        driver.cuCtxPopCurrent_v2(ctypes.pointer(context))
        return None if status else free.value
    finally:
        driver.cuDevicePrimaryCtxRelease_v2(device)


@functools.cache
def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
