"""Partition a pytree into its arrays and a static remainder."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree


def is_array(leaf: Any) -> bool:
    """Return whether `leaf` is a JAX or NumPy array, a tracer or a `ShapeDtypeStruct`."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_prng_key(value: Any) -> bool:
    """Return whether `value`, which may be any object, has a typed PRNG key dtype."""
    dtype = getattr(value, "dtype", None)
    return (
        dtype is not None
        and type(dtype).__module__.startswith("jax")  # `issubdtype` rejects foreign dtypes.
        and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    )


@jax.tree_util.register_static
class StaticTree:
    """A pytree without its dynamic leaves. It is hashable if its static leaves are.

    Static leaves are compared by type and value, so 1, 1.0 and True differ, as do 0.0 and -0.0,
    and NaN equals NaN.

    Attributes:
        treedef: The structure of the complete tree.
        static_leaves: The static leaves, by their index among all leaves.
    """

    __slots__ = ("_key", "static_leaves", "treedef")

    def __init__(self, treedef: Any, static_leaves: Mapping[int, Any]) -> None:
        self.treedef = treedef
        self.static_leaves = static_leaves
        leaf_keys = [(i, type(leaf), _get_leaf_key(leaf)) for i, leaf in static_leaves.items()]
        self._key = treedef, tuple(leaf_keys)

    def combine(self, dynamic_leaves: Iterable[Any]) -> PyTree:
        """Return the complete tree, with `dynamic_leaves` in their original positions."""
        static = self.static_leaves
        if not static:
            return self.treedef.unflatten(dynamic_leaves)
        dynamic, indices = iter(dynamic_leaves), range(self.treedef.num_leaves)
        return self.treedef.unflatten(
            [static[i] if i in static else next(dynamic) for i in indices]
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticTree) and self._key == other._key

    def __repr__(self) -> str:
        return f"StaticTree({self.treedef}, {self.static_leaves})"

    def __reduce__(self) -> tuple[Any, ...]:
        # An Equinox module can be pickled, but its treedef cannot.
        index_tree = self.treedef.unflatten(range(self.treedef.num_leaves))
        return _unpickle_static_tree, (index_tree, self.static_leaves)


def partition_tree(
    tree: PyTree, is_dynamic: Callable[[Any], bool] = is_array
) -> tuple[list[Any], StaticTree]:
    """Return the leaves of `tree` that satisfy `is_dynamic`, and the remainder of the tree."""
    leaves, treedef = jax.tree.flatten(tree)
    dynamic_leaves, static_leaves = [], {}
    for index, leaf in enumerate(leaves):
        if is_dynamic(leaf):
            dynamic_leaves.append(leaf)
        else:
            static_leaves[index] = leaf
    return dynamic_leaves, StaticTree(treedef, static_leaves)


def _get_leaf_key(leaf: Any) -> Hashable:
    return repr(leaf) if isinstance(leaf, float | complex) else leaf


def _unpickle_static_tree(index_tree: PyTree, static_leaves: Mapping[int, Any]) -> StaticTree:
    return StaticTree(jax.tree.structure(index_tree), static_leaves)
