"""Undo the side effects of probing a function: on arrays, modules and random generators."""

import contextlib
import functools
import gc
import random
import types
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from fnlib_torch._torch_internals import has_storage


@contextlib.contextmanager
def preserve_state(root: Any, gpus: Sequence[torch.device]) -> Generator[None]:
    """Restore the random generators, and the arrays and modules that `root` can reach, on exit.

    Args:
        root: A function and its arguments.
        gpus: The CUDA devices whose generators are restored.
    """
    objects = list(_find_reachable_objects(root))
    modules = [value for value in objects if _is_initialized_module(value)]
    # Attributes are restored with the buffers, because a cache's flags must match its contents.
    attributes = [
        {name: x.copy() if type(x) is dict else x for name, x in vars(module).items()}
        for module in modules
    ]
    # Any tensor may be written, and intercepting writes would distort the probes' timings.
    aliases = [(tensor, tensor.detach()) for tensor in objects if _is_dense_tensor(tensor)]
    byte_views = [_get_byte_view(alias) for _, alias in aliases]
    unique_views = {(view.device, view.data_ptr(), len(view)): view for view in byte_views}
    snapshots = [(view, view.to("cpu", copy=True)) for view in unique_views.values()]
    try:
        with torch.random.fork_rng(devices=gpus), contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            for value in objects:
                _schedule_restoration(stack, value)
            yield
    finally:
        for view, snapshot in snapshots:
            if not torch.equal(view.cpu(), snapshot):
                view.copy_(snapshot)
        for tensor, alias in aliases:
            if _get_layout(tensor) != _get_layout(alias):
                tensor.data = alias
        for module, saved_attributes in zip(modules, attributes, strict=True):
            vars(module).clear()
            vars(module).update(saved_attributes)


def _schedule_restoration(stack: contextlib.ExitStack, value: Any) -> None:
    """Make `stack` restore `value` if it is a NumPy array or a random generator."""
    value_type = type(value)  # `isinstance` would trigger a proxy object's `__class__`.
    if issubclass(value_type, np.ndarray) and value.flags.writeable:
        stack.callback(_restore_array, value, value.copy())
    elif issubclass(value_type, np.random.BitGenerator):
        stack.callback(setattr, value, "state", value.state)
    elif value_type is random.Random:
        stack.callback(value.setstate, value.getstate())
    elif value_type is torch.Generator or value_type is np.random.RandomState:
        stack.callback(value.set_state, value.get_state())


def _restore_array(array: np.ndarray, snapshot: np.ndarray) -> None:
    # An unconditional write would modify the file of a memory map.
    if array.dtype.hasobject or not np.array_equal(array, snapshot):
        array[...] = snapshot


def _is_initialized_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module) and not isinstance(value, LazyModuleMixin)


def _is_dense_tensor(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
        and has_storage(value)
    )


def _get_layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _get_byte_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return the bytes that `tensor` spans. A write to them leaves its autograd version valid."""
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    last_index = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    span = last_index + 1 if tensor.numel() else 0
    return storage[tensor.storage_offset() * tensor.itemsize :][: span * tensor.itemsize]


def _find_reachable_objects(root: Any) -> Iterator[Any]:
    """Yield the objects that `root` references through attributes, containers and closures."""
    stack, visited = [root], {}
    while stack:
        value = stack.pop()
        if id(value) not in visited:
            visited[id(value)] = value
            yield value
            stack += _get_references(value)


def _get_references(value: Any) -> list[Any]:
    if issubclass(type(value), type | types.ModuleType | types.FrameType | torch.Tensor):
        return []
    if type(value) is not types.FunctionType:
        return gc.get_referents(value)
    # A function references its whole module, so follow only the globals that its code names.
    names = _get_global_names(value.__code__)
    references = [value.__globals__[name] for name in names if name in value.__globals__]
    return [*references, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]


@functools.lru_cache(maxsize=4096)
def _get_global_names(code: types.CodeType) -> frozenset[str]:
    nested = [_get_global_names(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return frozenset(code.co_names).union(*nested)
