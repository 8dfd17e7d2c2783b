"""Handle JAX and torch results without importing either into the other's process."""

import sys
from typing import Any

import numpy as np


def flatten_leaves(tree: Any) -> list[Any]:
    """Flatten nested dicts, lists and tuples in the order of `jax.tree.leaves`."""
    if isinstance(tree, dict):
        return [leaf for key in sorted(tree) for leaf in flatten_leaves(tree[key])]
    if isinstance(tree, list | tuple):
        return [leaf for subtree in tree for leaf in flatten_leaves(subtree)]
    return [] if tree is None else [tree]


def to_numpy(leaf: Any) -> np.ndarray:
    if hasattr(leaf, "detach"):
        leaf = leaf.detach().cpu().double()
    return np.array(leaf, dtype=np.float64)


def block_until_ready[T](result: T) -> T:
    """Wait for the JAX arrays in `result` and for torch's CUDA streams."""
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result
