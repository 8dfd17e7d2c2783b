"""A JAX function as a function of tensors."""

import functools
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cloudpickle
import jax
import jax.export
import jax.numpy as jnp
import torch
from jaxtyping import Array

from fnlib._common import TreeSnapshotter, snapshot_value
from fnlib_torch._bridge.autograd import apply_program
from fnlib_torch._bridge.default_dtypes import call_with_float32_default
from fnlib_torch._bridge.devices import get_common_device
from fnlib_torch._bridge.program import Program
from fnlib_torch._bridge.registry import FUNCTIONS
from fnlib_torch._bridge.shapes import get_shape_hints, infer_result_types
from fnlib_torch._bridge.tensors import copy_to_tensor, needs_x64
from fnlib_torch._bridge.trees import TreeSpec, flatten_tree

_MAX_PROGRAMS = 256
_DOUBLE_PRECISION_DTYPES = frozenset({torch.float64, torch.complex128})


class JaxFunction:
    """Takes and returns tensors in any pytree. Other leaves are static, as in Equinox.

    Args:
        fn: A pure JAX function.
        abstract_eval: A function with the signature and result types of `fn`. `torch.compile`
            traces it instead of `fn`, which may be slow to trace or require concrete sizes.
        mutable_state: Objects that `fn` reads. It is traced again after one of them is mutated.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        abstract_eval: Callable[..., Any] | None = None,
        mutable_state: tuple[Any, ...] = (),
    ) -> None:
        self.fn, self.abstract_eval, self._mutable_state = fn, abstract_eval, mutable_state
        self.name = uuid.uuid4().hex
        self.__doc__ = fn.__doc__
        self.__name__ = _get_function_name(fn)
        self._get_program = functools.lru_cache(_MAX_PROGRAMS)(
            functools.partial(_create_program, fn, abstract_eval, mutable_state)
        )
        self._snapshotter = TreeSnapshotter()
        FUNCTIONS[self.name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            from fnlib_torch._bridge.dynamo import call_in_graph  # Importing Dynamo is slow.

            return call_in_graph(self.name, args, kwargs)
        return self.call_eagerly(args, kwargs)

    def call_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the function outside Dynamo."""
        tensors, input_spec = flatten_tree((args, kwargs))
        for tensor in tensors:
            if not isinstance(tensor, torch.Tensor):
                tensors = _to_tensors(tensors)
                break
        tensors = tensors or [torch.empty(0)]  # A placeholder that has a device and is traceable.
        dtypes = tuple([tensor.dtype for tensor in tensors])
        try:
            snapshot = self._snapshotter.snapshot(input_spec.static_tree)
            state_snapshot = _snapshot_state(self._mutable_state)
            program, output_specs = self._get_program(
                input_spec, dtypes, jax.enable_x64.value, snapshot, state_snapshot
            )
        except TypeError:
            input_spec.check_hashable()
            raise
        results = apply_program(program, tensors)
        try:
            output_spec = output_specs[tuple([tensor.shape for tensor in tensors])]
        except (KeyError, TypeError):  # torch is tracing with symbolic sizes.
            shapes = get_shape_hints(tensors)
            infer_result_types(program, tuple(zip(shapes, dtypes, strict=True)))
            output_spec = output_specs[shapes]
        return output_spec.static_tree.combine(results)

    def __repr__(self) -> str:
        return f"to_torch({self.fn!r})"

    def __deepcopy__(self, memo: Any) -> "JaxFunction":
        return self  # It is immutable, and a copy would recompile.

    def __reduce__(self) -> tuple[Any, ...]:
        # JAX functions and Equinox modules contain lambdas, which `pickle` rejects.
        data = cloudpickle.dumps((self.fn, self.abstract_eval, self._mutable_state))
        return _unpickle_function, (data,)


def _unpickle_function(data: bytes) -> JaxFunction:
    return JaxFunction(*cloudpickle.loads(data))


def _snapshot_state(mutable_state: tuple[Any, ...]) -> Hashable:
    return tuple(map(snapshot_value, mutable_state))


def _get_function_name(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def _to_tensors(arrays: Sequence[Any]) -> list[torch.Tensor]:
    device = get_common_device(x for x in arrays if isinstance(x, torch.Tensor))
    return [x if isinstance(x, torch.Tensor) else copy_to_tensor(x).to(device) for x in arrays]


def _create_program(
    fn: Callable[..., Any],
    abstract_eval: Callable[..., Any] | None,
    mutable_state: tuple[Any, ...],
    input_spec: TreeSpec,
    dtypes: tuple[torch.dtype, ...],
    is_x64_enabled: bool,
    snapshot: Hashable,
    state_snapshot: Hashable,
) -> tuple[Program, dict[Any, TreeSpec]]:
    """Return `fn` on flat arrays, and a dict that tracing fills with output specs by shapes.

    `snapshot` is only part of the cache key, so that a mutated static argument is traced again.
    """
    output_specs = {}
    x64 = needs_x64(dtypes)
    is_x64_for_integers = x64 and not is_x64_enabled and _DOUBLE_PRECISION_DTYPES.isdisjoint(dtypes)

    def flatten_function(fn: Callable[..., Any]) -> Callable[..., list[Array]]:
        def flat_fn(*arrays: Array) -> list[Array]:
            args, kwargs = input_spec.unflatten(arrays if has_arrays else [])
            results, output_spec = flatten_tree(fn(*args, **kwargs))
            if any(map(jax.export.is_symbolic_dim, output_spec.static_tree.static_leaves.values())):
                raise TypeError("A size that is returned as a Python number cannot be symbolic.")
            output_specs[tuple(array.shape for array in arrays)] = output_spec
            return [_to_result_array(result) for result in results]

        flat_fn.__name__ = flat_fn.__qualname__ = _get_function_name(fn)
        if is_x64_for_integers:
            return functools.partial(call_with_float32_default, flat_fn)
        return flat_fn

    static_tree = input_spec.static_tree
    has_arrays = static_tree.treedef.num_leaves > len(static_tree.static_leaves)
    program = Program(
        flatten_function(fn),
        x64,
        abstract_eval and flatten_function(abstract_eval),
        is_stale=lambda: _snapshot_state(mutable_state) != state_snapshot,
    )
    return program, output_specs


def _to_result_array(result: Any) -> Array:
    if isinstance(result, torch.Tensor):
        raise TypeError(
            "Expected the JAX function to return arrays, but it returned a tensor. Pass that "
            "tensor as an argument."
        )
    return jnp.asarray(result)
