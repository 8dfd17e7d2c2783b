"""`jax.jit` for functions whose arguments and results have non-array leaves."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from fnlib._common import IdentityKey, StaticTree, TreeSnapshotter, is_array, partition_tree
from fnlib.chunking._frontend.module_scopes import find_module_scopes, make_retraceable

type Transform = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], PyTree]

_CLOSURE_TYPES = (types.FunctionType, types.MethodType, functools.partial)


def jit_transform(fn: Callable[..., Any], transform: Transform) -> Callable[..., Any]:
    """Return a function that computes `transform(fn, args, kwargs)` under `jit`.

    If `fn` is a pytree, its arrays are arguments of the program. Non-array leaves are static, and
    the function is traced again whenever their state changes. Unlike `equinox.filter_jit`, this
    costs a few microseconds per call and accepts unhashable leaves.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a callable module, got {fn!r}.")
    # As with jax.jit, the values that a function closes over are read only when it is traced.
    module = None if type(fn) in _CLOSURE_TYPES else fn

    def jit_call(prepare: Callable[[Any], Any]) -> Callable[..., Any]:
        def call_flat(arguments: _StaticArguments, arrays: Sequence[Any]) -> Any:
            module, args, kwargs = arguments.tree.combine(arrays)
            result = transform(prepare(fn if module is None else module), args, kwargs)
            outputs, static_result = _partition_arrays(result)
            return outputs, _StaticResult(static_result, arguments.tree)

        call_flat.__name__ = call_flat.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
        return jax.jit(call_flat)

    cached_call, snapshotter = jit_call(lambda function: function), TreeSnapshotter()

    @functools.wraps(fn, updated=())
    def call_function(*args: Any, **kwargs: Any) -> PyTree:
        scopes = find_module_scopes()
        if any(scope.is_initializing for scope in scopes):
            return fn(*args, **kwargs)  # Parameters cannot be created inside a JAX transformation.
        arrays, tree = _partition_arrays((module, args, kwargs))
        if scopes:
            # `fn` reads the parameters of the current `apply` call, so its trace is not reusable.
            with make_retraceable(scopes) as prepare:
                outputs, result = jit_call(prepare)(_StaticArguments(tree, None), arrays)
        else:
            outputs, result = cached_call(
                _StaticArguments(tree, snapshotter.snapshot(tree)), arrays
            )
        return result.combine(outputs, tree)

    return call_function


@jax.tree_util.register_static
class _StaticArguments:
    """The non-array part of a call, which `jit` compares by `key`."""

    def __init__(self, tree: StaticTree, key: Any) -> None:
        self.tree, self.key = tree, key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticArguments) and self.key == other.key


@jax.tree_util.register_static
class _StaticResult:
    """The non-array part of a result. A leaf that is an argument is taken from each new call."""

    def __init__(self, tree: StaticTree, arguments: StaticTree) -> None:
        indices = {IdentityKey(leaf): index for index, leaf in arguments.static_leaves.items()}
        self._tree = tree
        self._argument_indices = {
            index: indices[IdentityKey(leaf)]
            for index, leaf in tree.static_leaves.items()
            if IdentityKey(leaf) in indices
        }

    def combine(self, outputs: Sequence[Any], arguments: StaticTree) -> PyTree:
        if not self._argument_indices:
            return self._tree.combine(outputs)
        forwarded = {i: arguments.static_leaves[j] for i, j in self._argument_indices.items()}
        leaves = {**self._tree.static_leaves, **forwarded}
        return StaticTree(self._tree.treedef, leaves).combine(outputs)


def _partition_arrays(tree: PyTree) -> tuple[list[Any], StaticTree]:
    """Partition `tree`, converting array-likes such as pandas columns to NumPy arrays."""
    leaves, static = partition_tree(tree, lambda x: is_array(x) or hasattr(type(x), "__array__"))
    return [leaf if is_array(leaf) else np.asarray(leaf) for leaf in leaves], static
