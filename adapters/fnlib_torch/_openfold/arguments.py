"""Find and copy the tensors in a tuned function's arguments, whatever objects contain them."""

import copy
import dataclasses
import types
from typing import Any

import numpy as np
import torch

from fnlib_torch._torch_internals import pytree

_ARRAY_TYPES = (torch.Tensor, np.ndarray)


def to_pytree(tree: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Replace each object in `tree` that contains arrays with its type and its members."""

    def expand_leaf(leaf: Any) -> Any:
        members = _get_members(leaf, ancestor_ids)
        subtree = members and to_pytree(members, (*ancestor_ids, id(leaf)))
        has_arrays = any(isinstance(x, _ARRAY_TYPES) for x in pytree.tree_leaves(subtree))
        return (type(leaf), subtree) if has_arrays else leaf

    return pytree.tree_map(expand_leaf, tree)


def copy_arguments(tree: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Copy the containers and arrays in `tree`, so that a probe may overwrite them."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return _copy_tensor(leaf)
        if isinstance(leaf, np.ndarray | set):
            return leaf.copy()
        if to_pytree(leaf, ancestor_ids) is leaf:
            return leaf
        leaf_copy = copy.copy(leaf)
        members = copy_arguments(_get_members(leaf, ancestor_ids), (*ancestor_ids, id(leaf)))
        for key, member in members.items():
            if isinstance(leaf_copy, dict | list):
                leaf_copy[key] = member
            else:
                object.__setattr__(leaf_copy, key, member)
        return leaf_copy

    return pytree.tree_map(copy_leaf, tree)


def _get_members(leaf: Any, ancestor_ids: tuple[int, ...]) -> dict[Any, Any]:
    """Return an object's items or attributes. Callables and Python modules are opaque."""
    is_opaque = callable(leaf) or isinstance(leaf, (*_ARRAY_TYPES, types.ModuleType))
    if is_opaque or id(leaf) in ancestor_ids:
        return {}
    if isinstance(leaf, dict | list):
        return dict(leaf.items() if isinstance(leaf, dict) else enumerate(leaf))
    if dataclasses.is_dataclass(leaf):
        return {field.name: getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)}
    return dict(getattr(leaf, "__dict__", {}))


def _copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Copy `tensor` without materializing its broadcast axes."""
    if tensor.layout != torch.strided or 0 not in tensor.stride():
        return tensor.detach().clone()
    index = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    return tensor.detach()[index].clone().expand(tensor.shape)
