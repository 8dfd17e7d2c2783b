"""Call a compiled XLA program on tensors, with as little Python as possible.

A kernel evicts the interpreter from the CPU's caches, so Python runs several times slower between
two kernels than in a microbenchmark. XLA's worker threads also fall asleep during a longer pause.
"""

import ctypes
import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
import torch
from jaxtyping import Array
from torch import Tensor

from fnlib.jaxprs.runtime import export_from_cpu, import_to_cpu
from fnlib_torch._bridge.devices import CPU, get_jax_device
from fnlib_torch._bridge.storage import to_resizable
from fnlib_torch._bridge.tensors import ALIGNMENT_BYTES, call_jitted, to_row_major
from fnlib_torch.backend._specs import TensorSpec

_MAX_CACHED_VIEWS = 2**12


class Executable:
    """A program whose arguments and results are row-major arrays, with their axes in memory order.

    A call is synchronous. When it returns, XLA no longer reads an argument or references a result.
    """

    def __init__(
        self, compiled: jax.stages.Compiled, inputs: Sequence[TensorSpec], device: torch.device
    ) -> None:
        self.compiled, self._device, self._is_cpu = compiled, device, device == CPU
        self._orders = [spec.order for spec in inputs]
        # For each input: the strides with which XLA can read it in place, and the array's type.
        self._layouts = [
            (spec.strides if _is_importable(spec) else None, spec.memory_shape, spec.dtype)
            for spec in inputs
        ]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not self._is_cpu:
            arguments = list(map(Tensor.permute, tensors, self._orders))
            return call_jitted(self.compiled, arguments, self._device, True)
        get_jax_device(CPU)  # Raises in a forked process, in which the call would deadlock.
        arrays, copies = [], []
        for x, (strides, shape, dtype) in zip(tensors, self._layouts, strict=True):
            address = x.data_ptr()
            if x.stride() != strides or address % ALIGNMENT_BYTES or not address or x.is_neg():
                copies.append(to_row_major(x.permute(self._orders[len(arrays)])))
                address = copies[-1].data_ptr()
            arrays.append(_import_buffer(address, shape, dtype))
        return [to_resizable(torch.from_dlpack(export_from_cpu(x))) for x in self.compiled(*arrays)]


def _is_importable(spec: TensorSpec) -> bool:
    # A complex tensor may be a lazily conjugated view.
    return spec._replace(has_zero_offset=True).is_dense and spec.dtype.kind != "c"


# An entry owns no memory and is used only while a tensor occupies its address, so it cannot become
# stale. Weights never move, and the allocator reuses a few addresses for activations.
@functools.lru_cache(maxsize=_MAX_CACHED_VIEWS)
def _import_buffer(address: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    sharding = jax.sharding.make_single_device_sharding(get_jax_device(CPU))
    if not (byte_count := math.prod(shape) * dtype.itemsize):
        return import_to_cpu(np.empty(shape, dtype), sharding)
    buffer = (ctypes.c_char * byte_count).from_address(address)
    array = import_to_cpu(np.frombuffer(buffer, dtype).reshape(shape), sharding)
    if array.unsafe_buffer_pointer() != address:
        raise RuntimeError(f"JAX copied a buffer of {dtype}{list(shape)}; expected a view of it.")
    return array
