"""A Flax NNX module as a torch module."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import torch
from flax import nnx
from jax.tree_util import DictKey
from jaxtyping import Array

from fnlib._common import find_mutable_state, is_prng_key, partition_tree
from fnlib_torch._bridge.function import JaxFunction
from fnlib_torch._bridge.trees import TreeSpec, flatten_tree, is_tensor_or_array
from fnlib_torch._torch_internals import is_backward_running
from fnlib_torch._wrappers.base import PytreeModule, call_module, create_module_function

# The attributes that `nnx.Module.eval` sets to True.
_INFERENCE_FLAGS = ("deterministic", "use_running_average")


class _NnxStructure(NamedTuple):
    graphdef: Any
    state_spec: TreeSpec


class NnxModule(PytreeModule):
    """Wrap a Flax NNX module. Each `nnx.Param` becomes a parameter, and other variables buffers.

    Variables that a call updates, such as batch statistics and RNG counts, are written back.
    """

    def __init__(self, module: nnx.Module) -> None:
        super().__init__()
        graphdef, state = nnx.split(module)
        _, state_spec = flatten_tree(state)
        state_spec.check_hashable()
        self._forward = _create_function(_NnxStructure(graphdef, state_spec), call_module)
        self._stateful_calls: set[tuple[int, ...]] = set()

        # torch can neither pickle nor send uint32 tensors.
        tree = nnx.to_pure_dict(_cast_rng_counts(state, "int32"))
        modes = {}
        for path, submodule, flag_names in _find_mode_modules(module):
            functools.reduce(lambda node, key: node.setdefault(key, {}), path, tree)
            is_inference = all(getattr(submodule, name) for name in flag_names)
            modes[tuple(map(DictKey, path))] = not is_inference
        buffer_paths = {
            path
            for path, leaf in jax.tree.leaves_with_path(tree)
            if is_tensor_or_array(leaf) and not _is_parameter(state, path)
        }
        self._register_state(tree, modes, buffer_paths)

    def to_nnx(self) -> nnx.Module:
        """Return the NNX module, with the current mode and copies of the current variables."""
        return self._export_module(functools.partial(_rebuild_module, self._get_structure()))

    def _get_structure(self) -> _NnxStructure:
        return self._forward.fn.args[0]  # ty: ignore[missing-attribute]

    def _wrap_function(self, fn: Callable[..., Any]) -> JaxFunction:
        return _create_function(self._get_structure(), fn)

    def _call_function(self, function: JaxFunction, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self._get_tensors()
        # Autograd saves the inputs, so buffers that are updated below are passed as copies.
        inputs = [x if x.requires_grad else x.clone() for x in tensors]
        modes, is_eager = self._get_modes(), not torch.compiler.is_compiling()
        # torch stops a recomputation at its last saved tensor, so a later check might never run.
        if is_eager and is_backward_running() and (id(function), *modes) in self._stateful_calls:
            raise RuntimeError(
                "An NNX module that updates integer state, such as an RNG count, cannot run in a "
                "backward pass: the recomputation of torch.utils.checkpoint would differ from the "
                "forward pass. Use nnx.remat inside the module instead."
            )
        result, updates = function(inputs, modes, *args, **kwargs)
        if is_eager and not all(value.is_floating_point() for value in updates.values()):
            self._stateful_calls.add((id(function), *modes))
        with torch.no_grad():
            for index, value in updates.items():
                tensors[index].copy_(value)
        return result


def _create_function(structure: _NnxStructure, fn: Callable[..., Any]) -> JaxFunction:
    attributes = [
        getattr(attribute, "value", None) for _, attribute in structure.graphdef.attributes
    ]
    mutable_state = find_mutable_state(partition_tree(attributes)[1])
    return create_module_function(_call_on_module, structure, mutable_state, fn)


def _call_on_module(
    structure: _NnxStructure, fn: Any, arrays: Any, modes: Any, /, *args: Any, **kwargs: Any
) -> tuple[Any, dict[int, Array]]:
    """Return the result of `fn`, and the new value of each array that it updates, by index."""
    module = _rebuild_module(structure, arrays, modes)
    before = _get_arrays_by_path(module)
    result = fn(module, *args, **kwargs)
    after = _get_arrays_by_path(module)
    updates = {
        index: jax.random.key_data(new).astype("int32") if is_prng_key(new) else new
        for index, (path, old) in enumerate(before.items())
        if (new := after.get(path, old)) is not old
    }
    return result, updates


def _rebuild_module(
    structure: _NnxStructure, arrays: Sequence[Any], modes: Sequence[bool]
) -> nnx.Module:
    state = _cast_rng_counts(structure.state_spec.unflatten(arrays), "uint32")
    module = nnx.merge(structure.graphdef, state)
    for (_, submodule, flag_names), training in zip(_find_mode_modules(module), modes, strict=True):
        if training == all(getattr(submodule, name) for name in flag_names):
            for name in flag_names:
                setattr(submodule, name, not training)
    return module


def _cast_rng_counts(state: Any, dtype: str) -> Any:
    def is_count(node: Any) -> bool:
        return isinstance(node, nnx.RngCount)

    def cast_count(node: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(dtype), node) if is_count(node) else node

    return jax.tree.map(cast_count, state, is_leaf=is_count)


def _find_mode_modules(module: nnx.Module) -> list[tuple[Any, nnx.Module, list[str]]]:
    """Return each submodule that has inference flags, with its path and the flags' names."""
    return [
        (path, submodule, flag_names)
        for path, submodule in nnx.iter_modules(module)
        if (flag_names := [name for name in _INFERENCE_FLAGS if hasattr(submodule, name)])
    ]


def _is_parameter(state: Any, path: Sequence[Any]) -> bool:
    for entry in path:
        state = state[entry.key]
        if not isinstance(state, nnx.State):
            break
    return isinstance(state, nnx.Param)


def _get_arrays_by_path(module: nnx.Module) -> dict[Any, Array]:
    leaves = jax.tree.leaves_with_path(nnx.state(module))
    return {path: leaf for path, leaf in leaves if is_tensor_or_array(leaf)}
