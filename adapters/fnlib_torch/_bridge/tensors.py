"""Pass tensors to a jitted function and convert its results, without copies where possible.

A call is synchronous. When it returns, JAX no longer reads any argument and references no result,
so torch may write to both.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array

from fnlib.jaxprs.runtime import export_from_cpu, use_x64_mode
from fnlib_torch._bridge.devices import CPU, get_jax_device
from fnlib_torch._bridge.storage import to_resizable
from fnlib_torch._torch_internals import create_unowned_tensor, resolve_zeros

_X64_DTYPES = frozenset({torch.float64, torch.complex128, torch.int64, torch.uint64})
_NUMPY_DTYPE_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
_EXTENDED_DTYPE_NAMES = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)
_JAX_DTYPES = {
    getattr(torch, name): jnp.dtype(name)
    for name in f"{_NUMPY_DTYPE_NAMES} {_EXTENDED_DTYPE_NAMES}".split()
}
_TORCH_DTYPES = {jax_dtype: torch_dtype for torch_dtype, jax_dtype in _JAX_DTYPES.items()}
_NUMPY_COMPATIBLE_DTYPES = frozenset(getattr(torch, name) for name in _NUMPY_DTYPE_NAMES.split())
_UNSIGNED_DTYPE_BY_ITEMSIZE = {1: torch.uint8, 2: torch.uint16}

ALIGNMENT_BYTES = 64  # XLA reads a buffer with this alignment in place on every platform.
_MAX_CACHED_VIEWS = 2**14


def call_jitted(
    jitted: Callable[..., Sequence[Array]],
    tensors: Sequence[torch.Tensor],
    device: torch.device,
    x64: bool,
) -> list[torch.Tensor]:
    """Run `jitted(*tensors)` on `device`, outside autograd.

    Args:
        jitted: Returns a flat sequence of arrays. It must be jitted, which guarantees that no two
            results share a buffer.
        tensors: The arguments.
        device: The device of the results.
        x64: Whether to enable JAX's 64-bit mode. Without it JAX silently truncates 64-bit
            tensors; see `needs_x64`.

    Returns:
        One ordinary tensor for each result.
    """
    if device == CPU:  # Equivalent to `use_device`, and a microsecond faster.
        with jax.default_device(get_jax_device(CPU)), use_x64(x64):
            results = jitted(*map(to_numpy, tensors))
            return [to_resizable(torch.from_dlpack(export_from_cpu(x))) for x in results]
    with use_device(device, x64):
        inputs = [tensor if tensor.is_cpu else to_row_major(tensor) for tensor in tensors]
        arguments = [to_numpy(x) if x.is_cpu else to_array_view(x) for x in inputs]
        stream = torch.cuda.current_stream()
        stream.synchronize()  # JAX runs on its own stream, so the inputs must be complete.
        results = jax.block_until_ready(jitted(*arguments))
        # `record_stream` ignores memory that torch did not allocate, so JAX could reuse a result's
        # buffer while a side stream still reads it. Results therefore move to torch's allocator,
        # and JAX's buffers stay alive until the copies are complete.
        outputs = [_copy_result(result, device) for result in results]
        stream.synchronize()
        return outputs


@contextlib.contextmanager
def use_device(device: torch.device, x64: bool) -> Generator[None]:
    """Make `device` the current device in both libraries, and set JAX's 64-bit mode."""
    cuda_device = device if device.type == "cuda" else -1
    with jax.default_device(get_jax_device(device)), use_x64(x64), torch.cuda.device(cuda_device):
        yield


def use_x64(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Set JAX's 64-bit mode for the current thread and scope."""
    return use_x64_mode(enabled)


def needs_x64(dtypes: Iterable[torch.dtype]) -> bool:
    """Return whether `dtypes` require JAX's 64-bit mode, or the user has enabled it."""
    return not _X64_DTYPES.isdisjoint(dtypes) or jax.enable_x64.value


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return a view of a CPU tensor, which JAX reads in place if it is dense and aligned."""
    # `Tensor.numpy` would make the tensor's storage non-resizable for good.
    tensor = resolve_zeros(tensor).detach().resolve_conj().resolve_neg()
    if tensor.dtype in _NUMPY_COMPATIBLE_DTYPES:
        return np.from_dlpack(tensor)
    dtype = to_jax_dtype(tensor.dtype)
    return np.from_dlpack(tensor.view(_UNSIGNED_DTYPE_BY_ITEMSIZE[dtype.itemsize])).view(dtype)


def to_row_major(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` as XLA requires it: row-major, aligned and with its lazy bits resolved."""
    tensor = resolve_zeros(tensor)
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return tensor.detach().clone() if tensor.data_ptr() % ALIGNMENT_BYTES else tensor


def to_array_view(tensor: torch.Tensor) -> np.ndarray | Array:
    """Return a view of a result of `to_row_major`. It does not keep `tensor` alive."""
    if tensor.numel() == 0:  # DLPack cannot describe a null buffer.
        return np.empty(tensor.shape, to_jax_dtype(tensor.dtype))
    return _import_buffer(tensor.data_ptr(), tensor.device, tensor.shape, tensor.dtype)


# A DLPack import takes longer than a small kernel, and a layer has dozens of weights. An entry
# owns no memory and is used only while a tensor occupies its address, so it cannot become stale.
@functools.lru_cache(maxsize=_MAX_CACHED_VIEWS)
def _import_buffer(
    address: int, device: torch.device, shape: torch.Size, dtype: torch.dtype
) -> Array:
    tensor = create_unowned_tensor(address, device, shape, dtype)
    with use_x64(True):  # Otherwise JAX would return a truncated copy of 64-bit values.
        return jax.dlpack.from_dlpack(tensor, copy=False)


def _copy_result(array: Array, device: torch.device) -> torch.Tensor:
    if array.size == 0:
        return torch.empty(array.shape, dtype=to_torch_dtype(array.dtype), device=device)
    return torch.from_dlpack(array).clone()


def copy_to_tensor(array: Array | np.ndarray) -> torch.Tensor:
    """Copy `array` to a CPU tensor whose memory torch owns."""
    host_array = np.array(array, array.dtype.newbyteorder("="), order="C")
    dtype = to_torch_dtype(host_array.dtype)
    if dtype not in _NUMPY_COMPATIBLE_DTYPES:
        host_array = host_array.view(f"u{host_array.itemsize}")
    return torch.from_numpy(host_array).view(dtype).clone()


def to_jax_dtype(dtype: torch.dtype) -> np.dtype:
    """Return the JAX dtype that corresponds to a torch dtype."""
    if dtype not in _JAX_DTYPES:
        raise TypeError(f"JAX does not support dtype={dtype}. Convert the tensor with `.to(...)`.")
    return _JAX_DTYPES[dtype]


def to_torch_dtype(dtype: Any) -> torch.dtype:
    """Return the torch dtype that corresponds to a JAX dtype."""
    if dtype not in _TORCH_DTYPES:
        raise TypeError(f"torch does not support dtype={dtype}.")
    return _TORCH_DTYPES[dtype]
