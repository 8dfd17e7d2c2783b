"""A hashable description of a pytree that omits the values of its arrays."""

from collections.abc import Hashable, Mapping, Set
from typing import Any

import jax
from jaxtyping import PyTree


def signature(tree: PyTree) -> Hashable:
    """Compute a cache key from a pytree's structure, array types and non-array values.

    Args:
        tree: Any pytree. A leaf with a `shape` and a `dtype` counts as an array, so JAX and NumPy
            arrays, tracers and `ShapeDtypeStruct`s of equal shape and dtype have equal keys.

    Returns:
        A hashable value.

    Example:
        >>> import numpy as np
        >>> signature({"x": np.zeros(3), "n": 2}) == signature({"x": np.ones(3), "n": 2})
        True
    """
    try:
        leaves, treedef = jax.tree.flatten(tree)
    except (TypeError, ValueError):
        # JAX sorts the keys of a dict, which fails if they are not comparable.
        leaves, treedef = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, dict))
    return treedef, tuple([_describe_leaf(leaf) for leaf in leaves])


def _describe_leaf(leaf: Any) -> Hashable:
    shape = getattr(leaf, "shape", None)
    if isinstance(shape, tuple) and hasattr(leaf, "dtype"):
        return shape, leaf.dtype
    # The type distinguishes 1, 1.0 and True, which compare equal.
    return type(leaf), _to_hashable(leaf)


def _to_hashable(leaf: Any) -> Hashable:
    if isinstance(leaf, float | complex):
        return repr(leaf)  # NaN is not equal to itself.
    try:
        hash(leaf)
    except TypeError:
        if isinstance(leaf, Mapping):
            return tuple((key, signature(value)) for key, value in leaf.items())
        if isinstance(leaf, Set):
            return frozenset(leaf)
        return signature(vars(leaf)) if hasattr(leaf, "__dict__") else repr(leaf)
    return leaf
