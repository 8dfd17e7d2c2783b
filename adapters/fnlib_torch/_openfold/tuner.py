"""A drop-in replacement for OpenFold's `ChunkSizeTuner`, built on `fnlib.tuning`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fnlib._common import check_integer
from fnlib.tuning import Choice, Tuner, search_size, signature
from fnlib_torch._openfold.arguments import to_pytree
from fnlib_torch._openfold.probes import ChunkSizeProber
from fnlib_torch._openfold.state import preserve_state
from fnlib_torch._torch_internals import pytree


class ChunkSizeTuner(Tuner):
    """Find the fastest chunk size for a function of tensors, once for each call signature.

    The function is not part of the signature, because callers create a new closure for each call.
    Use one tuner for each function and, to store its choices on disk, one `directory`.

    >>> def square(x, chunk_size):
    ...     return torch.cat([rows * rows for rows in x.split(chunk_size)])
    >>> ChunkSizeTuner().tune_chunk_size(square, (torch.ones(8),), max_chunk_size=6)
    6

    Args:
        max_entries: The number of choices to retain.
        directory: Where to store choices for other processes.
    """

    def tune_chunk_size(
        self, representative_fn: Callable[..., Any], args: Sequence[Any], max_chunk_size: int
    ) -> int:
        """Time the sizes 1, 2, 4, ... until one is clearly slower or would not fit in memory.

        Probes run on copies of `args`. Random generators, and the arrays and modules that the
        function references, are restored afterwards.

        Args:
            representative_fn: Called as `representative_fn(*args, chunk_size=size)`.
            args: Its positional arguments.
            max_chunk_size: The largest size to try.

        Returns:
            The fastest size, or the largest of several that are equally fast.

        Raises:
            RuntimeError: If the function raises it at size 1. At a larger size it means that the
                size does not fit.
            TypeError: If `args` is a tensor or `max_chunk_size` is not an integer.
            ValueError: If `max_chunk_size` is less than 1.
        """
        max_size = check_integer("max_chunk_size", max_chunk_size)
        if isinstance(args, torch.Tensor):
            raise TypeError("args must be a tuple of arguments, got a tensor. Pass it as `(x,)`.")
        tree = to_pytree(args)
        devices = [leaf.device for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)]
        autocast_state = [
            (torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type))
            for device_type in sorted({"cpu", *(device.type for device in devices)} - {"meta"})
        ]
        key = signature(tree), max_size, tuple(devices), tuple(autocast_state)

        def search_sizes() -> Choice:
            sizes = sorted({*(2**power for power in range(max_size.bit_length())), max_size})
            gpus = [device for device in set(devices) if device.type == "cuda"]
            with preserve_state((representative_fn, args), gpus):
                prober = ChunkSizeProber(representative_fn, args, gpus)
                return search_size(sizes, prober.measure_seconds)

        return int(self.choose(key, search_sizes).value)

    def _get_directory(self) -> Any:
        # In the directory that all tuners share, one function would read another's choice.
        return self.directory
