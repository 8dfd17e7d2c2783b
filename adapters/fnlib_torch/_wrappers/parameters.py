"""Register a pytree's arrays as parameters and buffers, named by their key paths."""

import re
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import PyTree
from torch import nn

from fnlib._common import is_prng_key
from fnlib_torch._bridge.tensors import copy_to_tensor
from fnlib_torch._bridge.trees import is_tensor_or_array

type KeyPath = tuple[Any, ...]
"""A JAX key path."""
type AttributePath = tuple[str, ...]
"""The attribute names that lead from a torch module to a submodule or tensor."""


class Subtree(nn.Module):
    """A node of the pytree. It has parameters, buffers and a mode, but no `forward`."""

    def __init__(self) -> None:
        super().__init__()
        self._child_names: list[str] = []

    def __len__(self) -> int:
        return len(self._child_names)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._child_names)

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and str(key) not in self._child_names):
            return list(self)[key]
        if str(key) not in self._child_names:
            raise KeyError(key)
        return getattr(self, str(key))


def register_tree(
    root: nn.Module,
    tree: PyTree,
    required_paths: Collection[KeyPath],
    buffer_paths: Collection[KeyPath],
) -> dict[KeyPath, AttributePath]:
    """Copy the arrays of `tree` into `root`, with a `Subtree` for each node that contains any.

    Args:
        root: The torch module for the root of `tree`.
        tree: Any pytree.
        required_paths: Nodes that get a `Subtree` even if they contain no arrays.
        buffer_paths: Inexact arrays that become buffers. The others become parameters.

    Returns:
        The attribute path of each registered array and node.
    """
    array_paths = [path for path, x in jax.tree.leaves_with_path(tree) if is_tensor_or_array(x)]
    prefixes = {path[: i + 1] for path in (*array_paths, *required_paths) for i in range(len(path))}
    attribute_paths: dict[KeyPath, AttributePath] = {(): ()}

    def register_children(owner: nn.Module, node: PyTree, node_path: KeyPath) -> None:
        for key, child in get_children(node):
            path = (*node_path, key)
            # Ordered entries are always registered, so that indices and lengths are preserved.
            is_ordered = isinstance(key, jax.tree_util.SequenceKey) or isinstance(node, OrderedDict)
            if path not in prefixes and not is_ordered:
                continue
            name = re.sub(r"\.|^$", "_", jax.tree_util.keystr((key,), simple=True))
            while hasattr(owner, name):
                name += "_"
            attribute_paths[path] = (*attribute_paths[node_path], name)
            if is_tensor_or_array(child):
                _register_array(owner, name, child, path in buffer_paths)
            else:
                owner.add_module(name, subtree := Subtree())
                register_children(subtree, child, path)
            if isinstance(owner, Subtree):
                owner._child_names.append(name)

    register_children(root, tree, ())
    return attribute_paths


def get_children(node: PyTree) -> list[tuple[Any, PyTree]]:
    """Return the key and value of each direct child of a pytree node."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(path[0], child) for path, child in children if path]


def _register_array(owner: nn.Module, name: str, array: Any, is_buffer: bool) -> None:
    if not isinstance(array, jax.Array):  # Convert to the dtype in which JAX would compute.
        array = jnp.asarray(array)
    if is_prng_key(array):  # Signed, because torch.distributed cannot send uint32.
        array = np.asarray(jax.random.key_data(array)).view(np.int32)
    tensor = copy_to_tensor(array).to(torch.get_default_device())
    if not is_buffer and (tensor.is_floating_point() or tensor.is_complex()):
        owner.register_parameter(name, nn.Parameter(tensor))
    else:
        owner.register_buffer(name, tensor)
