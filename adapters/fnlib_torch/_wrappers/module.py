"""An Equinox module as a torch module."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from fnlib._common import find_mutable_state
from fnlib_torch._bridge.function import JaxFunction
from fnlib_torch._bridge.trees import TreeSpec, flatten_tree, is_tensor_or_array
from fnlib_torch._wrappers.base import PytreeModule, call_module, create_module_function
from fnlib_torch._wrappers.circuit_format_1 import is_circuit, name_stages
from fnlib_torch._wrappers.circuit_state import load_circuit_state, save_circuit_state
from fnlib_torch._wrappers.parameters import KeyPath, get_children

_FILTER_JIT_TYPE = type(eqx.filter_jit(call_module))


class Module(PytreeModule):
    """Wrap an Equinox module, with copies of its arrays as parameters and buffers.

    Inexact arrays become parameters and the others buffers, named by their paths in the module.
    `train()` and `eval()` set the `inference` flag of every submodule that has one.

    Args:
        module: An Equinox module or another callable pytree.

    Raises:
        TypeError: If a non-array leaf of `module` is not hashable.
    """

    def __init__(self, module: eqx.Module) -> None:
        super().__init__()
        _, tree_spec = flatten_tree(module)
        tree_spec.check_hashable()
        self._forward = create_function(tree_spec, call_module, None)
        tree = name_stages(_expand_jit_wrappers(module))
        self._register_state(tree, dict(_find_modes(tree, ())))
        self._class_priors = [circuit.class_prior for _, circuit in self._find_circuits()]
        if self._class_priors:
            self.register_state_dict_post_hook(_save_circuit_states)

    def bind(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Bind the wrapped module as the first argument of a JAX function.

        Args:
            fn: A function such as an unbound method, called as `fn(module, *args, **kwargs)`.

        Returns:
            A torch function of the other arguments, which reads the current parameters.
        """
        return functools.partial(self._call_bound, self._wrap_function(fn), self._class_priors)

    def _call_bound(self, function: JaxFunction, priors: Any, /, *args: Any, **kwargs: Any) -> Any:
        if priors != self._class_priors:  # `load_state_dict` has replaced them since `bind`.
            function = self._rewrap_function(function, self._get_tree_spec())
        return self._call_function(function, *args, **kwargs)

    def to_equinox(self) -> Any:
        """Return the Equinox module, with the current mode and copies of the current weights."""
        return self._export_module(functools.partial(_rebuild_module, self._get_tree_spec()))

    def extra_repr(self) -> str:
        name = self._get_tree_spec().static_tree.treedef.node_data()[0].__name__
        return f"{name}, {sum(x.numel() for x in self.parameters()):,} parameters"

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        metadata, _strict, missing_keys, *_ = args
        priors = [
            load_circuit_state(circuit, state_dict, prefix + path, metadata, missing_keys)
            for path, circuit in self._find_circuits()
        ]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if priors != self._class_priors:
            self._class_priors, remaining = priors, iter(priors)
            module = jax.tree.map(
                lambda x: (
                    dataclasses.replace(x, class_prior=next(remaining)) if is_circuit(x) else x
                ),
                self._get_tree_spec().unflatten(self._get_tensors()),
                is_leaf=is_circuit,
            )
            self._forward = self._rewrap_function(self._forward, flatten_tree(module)[1])

    def _find_circuits(self) -> Iterator[tuple[str, Any]]:
        """Yield each circuit in the module, with the prefix of its keys in the `state_dict`."""
        # The leaves of this tree are the indices of the tensors.
        tree = self._get_tree_spec().static_tree.combine(list(range(len(self._tensor_paths))))
        for circuit in filter(is_circuit, jax.tree.leaves(tree, is_leaf=is_circuit)):
            *path, _weights, _stage, _name = self._tensor_paths[jax.tree.leaves(circuit)[0]]
            yield "".join(f"{name}." for name in path), circuit

    def _rewrap_function(self, function: Any, tree_spec: TreeSpec) -> JaxFunction:
        """Return `function`, a result of `_wrap_function`, for a module with `tree_spec`."""
        abstract_eval = function.abstract_eval and function.abstract_eval.args[1]
        return create_function(tree_spec, function.fn.args[1], abstract_eval)

    def _get_tree_spec(self) -> TreeSpec:
        # Only the function stores it, because that is pickled with cloudpickle.
        return self._forward.fn.args[0]  # ty: ignore[missing-attribute]

    def _wrap_function(self, fn: Callable[..., Any], abstract_eval: Any = None) -> JaxFunction:
        return create_function(self._get_tree_spec(), fn, abstract_eval)


def _save_circuit_states(module: Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    for path, circuit in module._find_circuits():
        save_circuit_state(circuit, state, prefix + path, metadata, module._get_device())


def create_function(tree_spec: TreeSpec, fn: Callable[..., Any], abstract_eval: Any) -> JaxFunction:
    """Return `fn(module, ...)` as a function of the tensors and modes of a `tree_spec` module."""
    mutable_state = find_mutable_state(tree_spec.static_tree)
    return create_module_function(_call_on_module, tree_spec, mutable_state, fn, abstract_eval)


def _call_on_module(
    tree_spec: TreeSpec, fn: Any, arrays: Any, modes: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return fn(_rebuild_module(tree_spec, arrays, modes), *args, **kwargs)


def _rebuild_module(tree_spec: TreeSpec, arrays: Sequence[Any], modes: Sequence[bool]) -> Any:
    module = tree_spec.unflatten(arrays)
    return _apply_modes(module, iter(modes)) if modes else module


def _has_inference_flag(node: PyTree) -> bool:
    return isinstance(node, eqx.Module) and isinstance(vars(node).get("inference"), bool)


def _is_jit_wrapper(node: PyTree) -> bool:
    return isinstance(node, _FILTER_JIT_TYPE)


def _expand_jit_wrappers(tree: PyTree) -> PyTree:
    """Expose the flags that `eqx.filter_jit` stores in a static field. Arrays keep their names."""

    def expand_wrapper(node: PyTree) -> PyTree:
        if not _is_jit_wrapper(node):
            return node
        wrapped = _expand_jit_wrappers(node.__wrapped__)
        children = {key.name: child for key, child in get_children(node)}
        return children | {"wrapped": eqx.filter(wrapped, is_tensor_or_array, inverse=True)}

    return jax.tree.map(expand_wrapper, tree, is_leaf=_is_jit_wrapper)


def _find_modes(node: PyTree, path: KeyPath) -> Iterator[tuple[KeyPath, bool]]:
    """Yield the path and `training` flag of each module with an `inference` flag, in post-order."""
    for key, child in get_children(node):
        yield from _find_modes(child, (*path, key))
    if _has_inference_flag(node):
        yield path, not node.inference


def _apply_modes(node: PyTree, modes: Iterator[bool]) -> PyTree:
    """Return a copy of `node` with the flags that `_find_modes` finds set from `modes`."""
    if _is_jit_wrapper(node):
        return eqx.filter_jit(_apply_modes(node.__wrapped__, modes))
    children, treedef = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    if children and children[0] is node:
        return node
    node = treedef.unflatten([_apply_modes(child, modes) for child in children])
    if _has_inference_flag(node):
        # Unlike `eqx.nn.inference_mode`, this also sets a flag that is a static field.
        object.__setattr__(node, "inference", not next(modes))
    return node
