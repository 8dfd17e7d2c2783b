"""Split a pytree into its tensors and arrays, and a hashable remainder."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jaxtyping import PyTree

from fnlib._common import StaticTree, is_prng_key, partition_tree


class TreeSpec(NamedTuple):
    """A pytree without its arrays. Typed PRNG keys cross to torch as their raw data."""

    static_tree: StaticTree
    key_implementations: tuple[tuple[int, Any], ...]
    """The array index and the PRNG implementation of each typed key."""

    def unflatten(self, arrays: Iterable[Any]) -> PyTree:
        """Return the tree with JAX `arrays`, in which keys have their PRNG type again."""
        arrays = list(arrays)
        for index, implementation in self.key_implementations:
            key_data = arrays[index].astype("uint32")
            arrays[index] = jax.random.wrap_key_data(key_data, impl=implementation)
        return self.static_tree.combine(arrays)

    def check_hashable(self) -> None:
        """Raise a `TypeError` that names the type of an unhashable static leaf."""
        for leaf in self.static_tree.static_leaves.values():
            try:
                hash(leaf)
            except TypeError:
                raise TypeError(
                    f"Expected a tensor, a pytree or a hashable value, got {type(leaf).__name__}. "
                    "If it contains tensors, register its type as a pytree, for example with "
                    "jax.tree_util.register_dataclass."
                ) from None


def flatten_tree(tree: PyTree) -> tuple[list[Any], TreeSpec]:
    """Return the tensors, JAX arrays and NumPy arrays in `tree`, and the remainder."""
    arrays, static_tree = partition_tree(tree, is_tensor_or_array)
    static_leaves = static_tree.static_leaves
    # As in torch, a NumPy scalar acts as a Python number and does not promote a tensor's dtype.
    if scalars := {i: x.item() for i, x in static_leaves.items() if isinstance(x, np.generic)}:
        static_tree = StaticTree(static_tree.treedef, {**static_leaves, **scalars})
    key_implementations = []
    for index, array in enumerate(arrays):
        if not isinstance(array, torch.Tensor) and is_prng_key(array):
            key_implementations.append((index, jax.random.key_impl(array)))
            arrays[index] = jax.random.key_data(array)
    return arrays, TreeSpec(static_tree, tuple(key_implementations))


def is_tensor_or_array(leaf: Any) -> bool:
    """Return whether `leaf` is data, as opposed to a static value."""
    return isinstance(leaf, (torch.Tensor, np.ndarray, jax.Array))
