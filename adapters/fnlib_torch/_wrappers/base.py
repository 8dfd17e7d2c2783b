"""The base class of torch modules that wrap a JAX module."""

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import PyTree
from torch import nn

from fnlib._common import IdentityKey
from fnlib_torch._bridge.function import JaxFunction
from fnlib_torch._bridge.tensors import needs_x64, to_numpy
from fnlib_torch._bridge.trees import is_tensor_or_array
from fnlib_torch._wrappers.parameters import AttributePath, KeyPath, register_tree


class PytreeModule(nn.Module):
    """Stores a JAX module's arrays and modes, and passes their current values to each call."""

    _forward: JaxFunction

    def _register_state(
        self,
        tree: PyTree,
        modes: Mapping[KeyPath, bool],
        buffer_paths: Collection[KeyPath] = (),
    ) -> None:
        """Register the arrays of `tree`, and the `training` flag of each node in `modes`."""
        self._tensor_paths: list[AttributePath] = []
        self._mode_paths: list[AttributePath] = []
        paths = register_tree(self, tree, modes, buffer_paths)
        leaves = jax.tree.leaves_with_path(tree)
        self._tensor_paths += [paths[path] for path, leaf in leaves if is_tensor_or_array(leaf)]
        self._mode_paths += [paths[path] for path in modes]
        if modes and not any(modes.values()):
            self.eval()
        for path, training in modes.items():
            self._get_attribute(paths[path]).training = training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped module on tensors."""
        return self._call_function(self._forward, *args, **kwargs)

    def bind(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Bind the wrapped module as the first argument of a JAX function.

        Args:
            fn: A function such as an unbound method, called as `fn(module, *args, **kwargs)`.

        Returns:
            A torch function of the other arguments, which reads the current parameters.
        """
        # Unlike a closure, a bound method follows the module into a copy or a pickle.
        return functools.partial(self._call_function, self._wrap_function(fn))

    def _wrap_function(self, fn: Callable[..., Any]) -> JaxFunction:
        """Return `fn` as a function of the tensors, the modes and its other arguments."""
        raise NotImplementedError

    def _call_function(self, function: JaxFunction, /, *args: Any, **kwargs: Any) -> Any:
        return function(self._get_tensors(), self._get_modes(), *args, **kwargs)

    def _get_attribute(self, path: AttributePath) -> Any:
        return functools.reduce(getattr, path, self)

    def _get_tensors(self) -> list[torch.Tensor]:
        # `.to()`, `functional_call` and parametrizations replace tensors, so none is cached.
        return [self._get_attribute(path) for path in self._tensor_paths]

    def _get_modes(self) -> tuple[bool, ...]:
        return tuple([self._get_attribute(path).training for path in self._mode_paths])

    def _get_device(self) -> torch.device:
        return self._get_attribute(self._tensor_paths[0]).device

    def _export_module(self, rebuild: Callable[..., Any]) -> Any:
        """Return `rebuild(arrays, modes)` for copies of the tensors on JAX's default device."""
        tensors = self._get_tensors()
        with jax.enable_x64(needs_x64(tensor.dtype for tensor in tensors)):
            arrays = [jnp.asarray(np.array(to_numpy(tensor.cpu()))) for tensor in tensors]
            return rebuild(arrays, self._get_modes())


def create_module_function(
    call: Callable[..., Any],
    structure: Hashable,
    mutable_state: tuple[Any, ...],
    fn: Callable[..., Any],
    abstract_eval: Callable[..., Any] | None = None,
) -> JaxFunction:
    """Return `call(structure, fn, ...)` as a function that modules of one structure share."""
    identities = tuple(map(IdentityKey, mutable_state))  # Equal objects may be mutated separately.
    return _create_shared_function(call, structure, identities, fn, abstract_eval)


@functools.lru_cache(maxsize=128)
def _create_shared_function(
    call: Any, structure: Hashable, identities: tuple[IdentityKey, ...], fn: Any, abstract_eval: Any
) -> JaxFunction:
    bind = functools.partial(functools.partial, call, structure)
    mutable_state = tuple(key.value for key in identities)
    return JaxFunction(bind(fn), abstract_eval and bind(abstract_eval), mutable_state)


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `module`. This is the function that `forward` binds."""
    return module(*args, **kwargs)


def is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Return `isinstance(value, module.Class)` without importing the module."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))
