"""A jitted function from flat arrays to flat arrays, with its derivatives and batched form."""

import dataclasses
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import torch
from jax.extend.core import Var
from jaxtyping import Array

from fnlib_torch._bridge.devices import get_common_device
from fnlib_torch._bridge.tensors import call_jitted
from fnlib_torch._bridge.trees import TreeSpec, flatten_tree

type FlatFunction = Callable[..., Sequence[Array]]
type Indices = tuple[int, ...]


class Program:
    """A flat jitted function. Its derivatives and batched form are programs too, so they nest.

    Args:
        fn: A pure function from arrays to a sequence of arrays.
        x64: Whether to run in JAX's 64-bit mode.
        abstract_eval: A function with the same result types as `fn` that is cheaper to trace.
        is_stale: Returns whether an object that `fn` reads has been mutated since it was traced.
    """

    def __init__(
        self,
        fn: FlatFunction,
        x64: bool,
        abstract_eval: FlatFunction | None = None,
        is_stale: Callable[[], bool] = lambda: False,
    ) -> None:
        self.name = uuid.uuid4().hex  # Never reused, because Inductor caches graphs on disk.
        self.jitted = jax.jit(fn)
        self.x64 = x64
        self.abstract_eval = abstract_eval or self.jitted
        self.is_stale = is_stale
        self._cache: dict[Hashable, Any] = {}

    def compute_results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the results, outside autograd."""
        return call_jitted(self.jitted, tensors, get_common_device(tensors), self.x64)

    def record_tape(
        self, tensors: Sequence[torch.Tensor], input_indices: Indices
    ) -> tuple["Tape", list[torch.Tensor]]:
        """Return a tape for the gradients of `input_indices`, and the results and residuals."""
        recorder = self._get_cached(
            ("record", input_indices), lambda: self._create_recorder(input_indices)
        )
        tapes = []

        def forward(*arrays: Any) -> list[Array]:
            tape, outputs = recorder(*arrays)
            tapes.append(tape)
            return outputs

        outputs = call_jitted(forward, tensors, get_common_device(tensors), self.x64)
        return tapes[0], outputs

    def find_connected_inputs(
        self,
        inputs: tuple[jax.ShapeDtypeStruct, ...],
        input_indices: Indices,
        output_indices: Indices,
    ) -> Indices:
        """Return the `input_indices` to which a gradient flows from `output_indices`."""
        connected = []

        def trace_pullback(*arrays: Array) -> None:
            outputs, pullback = self._compute_vjp(arrays, input_indices, output_indices)
            connected.extend(_find_connected_inputs(pullback, outputs, input_indices))

        def find_indices() -> Indices:
            jax.eval_shape(trace_pullback, *inputs)
            return tuple(connected)

        return self._get_cached(("connected", inputs, input_indices, output_indices), find_indices)

    def get_vjp(
        self, input_count: int, input_indices: Indices, output_indices: Indices, connected: Indices
    ) -> "Program":
        """Return the program from inputs and output gradients to the `connected` gradients."""

        def compute_gradients(*arrays: Array) -> list[Array]:
            outputs, pullback = self._compute_vjp(
                arrays[:input_count], input_indices, output_indices
            )
            # A compiled graph reuses `connected` for other sizes than those it was found with.
            if not set(_find_connected_inputs(pullback, outputs, input_indices)) <= set(connected):
                raise RuntimeError(
                    "A JAX function reads other inputs at these sizes than the compiled graph "
                    "expects. It branches on a size, so compile it with dynamic=False."
                )
            return _apply_pullback(pullback, arrays[input_count:], input_indices, connected)

        return self._get_cached(
            ("vjp", input_count, input_indices, output_indices, connected),
            lambda: Program(compute_gradients, self.x64, lambda *xs: _select_items(xs, connected)),
        )

    def get_jvp(self, input_count: int, input_indices: Indices) -> "Program":
        """Return the program from inputs and their tangents to the inexact results' tangents."""

        def compute_tangents(*arrays: Array) -> list[Array]:
            fn, primals = self._close_over_inputs(arrays[:input_count], input_indices)
            return _filter_inexact(jax.jvp(fn, (primals,), (list(arrays[input_count:]),))[1])

        def abstract_eval(*arrays: Array) -> list[Array]:
            return _filter_inexact(self.abstract_eval(*arrays[:input_count]))

        return self._get_cached(
            ("jvp", input_count, input_indices),
            lambda: Program(compute_tangents, self.x64, abstract_eval, self.is_stale),
        )

    def get_batched(self, in_axes: tuple[int | None, ...]) -> "Program":
        """Return the program mapped over `in_axes`, with a new axis 0 in each result."""

        def create_program() -> Program:
            abstract_eval = jax.vmap(self.abstract_eval, in_axes)
            return Program(jax.vmap(self.jitted, in_axes), self.x64, abstract_eval, self.is_stale)

        return self._get_cached(("batched", in_axes), create_program)

    def _get_cached(self, key: Hashable, create: Callable[[], Any]) -> Any:
        return self._cache[key] if key in self._cache else self._cache.setdefault(key, create())

    def _close_over_inputs(
        self, arrays: Sequence[Array], free_indices: Indices
    ) -> tuple[Callable[[list[Array]], list[Array]], list[Array]]:
        """Return the program as a function of the inputs at `free_indices`, and those inputs."""

        def call_program(free_inputs: list[Array]) -> list[Array]:
            inputs = dict(enumerate(arrays)) | dict(zip(free_indices, free_inputs, strict=True))
            return list(self.jitted(*inputs.values()))

        return call_program, _select_items(arrays, free_indices)

    def _compute_vjp(
        self, arrays: Sequence[Array], input_indices: Indices, output_indices: Indices
    ) -> tuple[list[Array], Any]:
        fn, primals = self._close_over_inputs(arrays, input_indices)
        # Zero cotangents for the other outputs would give NaN where their derivative is infinite.
        return jax.vjp(lambda inputs: _select_items(fn(inputs), output_indices), primals)

    def _create_recorder(self, input_indices: Indices) -> Callable[..., tuple["Tape", list[Array]]]:
        @jax.jit
        def record_call(*arrays: Array) -> tuple[Tape, list[Array]]:
            fn, primals = self._close_over_inputs(arrays, input_indices)
            outputs, pullback, results = jax.vjp(
                lambda xs: (_filter_inexact(ys := fn(xs)), ys), primals, has_aux=True
            )
            references = {id(array): _InputReference(i) for i, array in enumerate(arrays)}

            def replace_residual(leaf: Any) -> Any:
                # Returning an input or a constant as a residual would copy it.
                if isinstance(leaf, jax.core.Tracer):
                    return references.get(id(leaf), leaf)
                return _ConstantResidual(leaf)

            residuals, pullback_spec = flatten_tree(jax.tree.map(replace_residual, pullback))
            connected = _find_connected_inputs(pullback, outputs, input_indices)
            tape = Tape(pullback_spec, results, len(arrays), input_indices, connected, self.x64)
            return tape, [*results, *residuals]

        return record_call


@jax.tree_util.register_static
class Tape:
    """The backward pass of a recorded call. It references none of that call's values.

    Attributes:
        result_count: The number of results, which precede the residuals.
        inexact_count: The number of results that can have a gradient.
        connected: The indices of the inputs that receive a gradient.
    """

    def __init__(
        self,
        pullback_spec: TreeSpec,
        results: Sequence[Array],
        input_count: int,
        input_indices: Indices,
        connected: Indices,
        x64: bool,
    ) -> None:
        self.result_count = len(results)
        self.inexact_count = inexact_count = len(_filter_inexact(results))
        self.connected = connected
        self._x64 = x64

        @jax.jit
        def compute_gradients(*arrays: Array) -> list[Array]:
            gradient_offset = len(arrays) - inexact_count
            pullback = pullback_spec.unflatten(arrays[input_count:gradient_offset])
            pullback = jax.tree.map(lambda leaf: _restore_residual(leaf, arrays), pullback)
            return _apply_pullback(pullback, arrays[gradient_offset:], input_indices, connected)

        self._compute_gradients = compute_gradients

    def run_backward(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Map the inputs, residuals and inexact results' gradients to `connected` gradients."""
        return call_jitted(self._compute_gradients, tensors, get_common_device(tensors), self._x64)


@dataclasses.dataclass(eq=False)
class _InputReference:
    index: int


@dataclasses.dataclass(eq=False)
class _ConstantResidual:
    value: Any


def _restore_residual(leaf: Any, inputs: Sequence[Array]) -> Any:
    if isinstance(leaf, _InputReference):
        return inputs[leaf.index]
    return leaf.value if isinstance(leaf, _ConstantResidual) else leaf


def _find_connected_inputs(
    pullback: Any, outputs: Sequence[Array], input_indices: Indices
) -> Indices:
    """Return the `input_indices` whose gradient is not a symbolic zero.

    torch distinguishes a missing gradient from a zero one: optimizers skip only the former.
    """
    jaxpr = jax.make_jaxpr(lambda cotangents: pullback(cotangents))(list(outputs)).jaxpr
    reachable = set(jaxpr.invars)
    for eqn in jaxpr.eqns:
        if any(isinstance(var, Var) and var in reachable for var in eqn.invars):
            reachable.update(eqn.outvars)
    return tuple(
        index
        for index, var in zip(input_indices, jaxpr.outvars, strict=True)
        if isinstance(var, Var) and var in reachable
    )


def _apply_pullback(
    pullback: Any, gradients: Sequence[Array], input_indices: Indices, connected: Indices
) -> list[Array]:
    # torch's gradient of a complex value is the conjugate of JAX's.
    (cotangents,) = pullback([gradient.conj() for gradient in gradients])
    cotangent_by_index = dict(zip(input_indices, cotangents, strict=True))
    return [jnp.conj(cotangent_by_index[index]) for index in connected]


def _select_items(arrays: Sequence[Array], indices: Indices) -> list[Array]:
    return [arrays[index] for index in indices]


def _filter_inexact(arrays: Sequence[Array]) -> list[Array]:
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]
