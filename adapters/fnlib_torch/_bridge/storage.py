"""Give CPU results an ordinary, resizable storage.

`torch.from_dlpack` returns a tensor whose storage cannot be resized. `resize_` and `out=` then
raise after they have changed the tensor's shape, which leaves it pointing past its buffer.
"""

import torch

from fnlib_torch._torch_internals import find_cpu_allocator, set_storage_allocator


def to_resizable(tensor: torch.Tensor) -> torch.Tensor:
    """Return a resizable tensor with the values of `tensor`, which must not be used afterwards."""
    if (allocator := find_cpu_allocator()) is None:
        return tensor.clone()
    set_storage_allocator(tensor, *allocator)
    return tensor
