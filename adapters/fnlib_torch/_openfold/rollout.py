"""A cache for values that are the same in every step of one diffusion rollout."""

import contextlib
import contextvars
from collections.abc import Generator, Sequence
from typing import Any

import torch

from fnlib.tuning import free_host_memory, parse_budget

# Without a budget, the cache may use this fraction of the device's free memory.
_DEFAULT_MEMORY_FRACTION = 0.25


class RolloutCache:
    """Stores values by the identity of their inputs, up to a total size."""

    def __init__(self, available_bytes: int) -> None:
        self._available_bytes = available_bytes
        # Each entry retains its inputs, so that their ids cannot be reused.
        self._entries: dict[int, tuple[Sequence[Any], Any]] = {}

    def lookup_tensors(self, owner: object, inputs: Sequence[Any]) -> Any:
        """Return the value that `owner` stored for these same objects, or None."""
        stored_inputs, value = self._entries.get(id(owner), (None, None))
        is_hit = stored_inputs and all(a is b for a, b in zip(stored_inputs, inputs, strict=True))
        return value if is_hit else None

    def store_tensors(
        self, owner: object, inputs: Sequence[Any], tensors: Sequence[torch.Tensor]
    ) -> None:
        """Store `tensors` if they fit and `owner` has no entry yet."""
        byte_count = sum(tensor.nbytes for tensor in tensors)
        if id(owner) not in self._entries and byte_count <= self._available_bytes:
            self._available_bytes -= byte_count
            self._entries[id(owner)] = inputs, tensors


_ACTIVE_CACHE: contextvars.ContextVar[RolloutCache | None] = contextvars.ContextVar(
    "rollout_cache", default=None
)


@contextlib.contextmanager
def use_rollout_cache(budget: int | str | None, device: torch.device) -> Generator[None]:
    """Activate a cache for a scope in which weights and conditioning do not change."""
    if budget is None:
        is_cuda = device.type == "cuda"
        free_bytes = torch.cuda.mem_get_info(device)[0] if is_cuda else free_host_memory()
        available_bytes = int(_DEFAULT_MEMORY_FRACTION * free_bytes)
    else:
        available_bytes = parse_budget(budget)
    token = _ACTIVE_CACHE.set(RolloutCache(available_bytes))
    try:
        yield
    finally:
        _ACTIVE_CACHE.reset(token)


def get_rollout_cache() -> RolloutCache | None:
    """Return the active cache, unless gradients are recorded or Dynamo is tracing."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return None
    return _ACTIVE_CACHE.get()
