"""Run a `Program` as an operation that torch can differentiate, batch and trace.

No single torch mechanism supports all three. A custom operator can be traced, but `torch.func`
cannot differentiate it, and an `autograd.Function` that `torch.func` accepts costs 30 µs per call.
Plain tensors therefore take a fast path, and all others a Function that calls the operator.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from fnlib_torch._bridge.program import Indices, Program
from fnlib_torch._bridge.shapes import (
    check_result_sizes,
    compute_expected_sizes,
    create_empty_results,
    find_connected_inputs,
)
from fnlib_torch._torch_internals import (
    add_legacy_batch_axis,
    get_legacy_vmap_level,
    is_legacy_batched,
    is_transform_active,
    remove_legacy_batch_axis,
)

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# A graph refers to a program by name, so traced programs are kept alive.
_PROGRAMS: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
_TRACED_PROGRAMS: set[Program] = set()


def apply_program(program: Program, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return the results of `program` under the active autograd mode, transform or tracer."""
    if not is_eager_call(tensors):
        return _TransformableCall.apply(program, *tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _RecordedCall.apply(program, *tensors)
    return program.compute_results(tensors)


def is_eager_call(tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether `tensors` have readable values and only reverse-mode autograd is active."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta:
            return False
    return not is_transform_active()


class _RecordedCall(torch.autograd.Function):
    """Saves the residuals as tensors, so that torch frees them and detects in-place changes."""

    @staticmethod
    def forward(ctx: Any, program: Program, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.program = program
        ctx.tape, outputs = program.record_tape(
            tensors, _find_true_indices(ctx.needs_input_grad[1:])
        )
        ctx.save_for_backward(*tensors, *outputs[ctx.tape.result_count :])
        ctx.set_materialize_grads(False)
        return tuple(outputs[: ctx.tape.result_count])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        needs_grad, saved, tape = ctx.needs_input_grad[1:], ctx.saved_tensors, ctx.tape
        _, defined = _filter_defined(gradients)
        if (
            torch.is_grad_enabled()
            or len(defined) < tape.inexact_count
            or not is_eager_call(defined)
            or any(map(is_legacy_batched, defined))
        ):
            inputs = saved[: len(needs_grad)]
            return None, *_recompute_gradients(ctx.program, inputs, needs_grad, gradients)
        input_gradients = tape.run_backward([*saved, *defined])
        return None, *_scatter_values(input_gradients, tape.connected, len(needs_grad))


class _TransformableCall(torch.autograd.Function):
    @staticmethod
    def forward(program: Program, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        _PROGRAMS[program.name] = program
        expected_sizes = compute_expected_sizes(program, tensors)
        return tuple(_call_operator(list(tensors), program.name, expected_sizes))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.program, *tensors = inputs
        ctx.is_inexact = [result.is_floating_point() or result.is_complex() for result in output]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad[1:]
        return None, *_recompute_gradients(ctx.program, ctx.saved_tensors, needs_grad, gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[torch.Tensor | None, ...]:
        inputs, (input_indices, defined) = ctx.saved_tensors, _filter_defined(tangents[1:])
        jvp = ctx.program.get_jvp(len(inputs), input_indices)
        output_tangents = apply_program(jvp, [*inputs, *defined])
        output_indices = _find_true_indices(ctx.is_inexact)
        return tuple(_scatter_values(output_tangents, output_indices, len(ctx.is_inexact)))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, tuple[int, ...]]:
        program, *tensors = args
        results = tuple(apply_program(program.get_batched(tuple(in_dims[1:])), tensors))
        return results, (0,) * len(results)


def _recompute_gradients(
    program: Program, inputs: Sequence[Any], needs_grad: Sequence[bool], gradients: Sequence[Any]
) -> list[torch.Tensor | None]:
    """Run a backward pass that repeats the forward pass and is itself differentiable."""
    input_indices = _find_true_indices(needs_grad)
    output_indices, defined = _filter_defined(gradients)
    connected = output_indices and find_connected_inputs(
        program, inputs, input_indices, output_indices
    )
    if not connected:
        return [None] * len(inputs)
    vjp = program.get_vjp(len(inputs), input_indices, output_indices, connected)
    apply = _apply_legacy_batched if any(map(is_legacy_batched, defined)) else apply_program
    return _scatter_values(apply(vjp, [*inputs, *defined]), connected, len(inputs))


def _apply_legacy_batched(program: Program, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Batch `program` explicitly, because torch's legacy `vmap` has no Python batching rules."""
    level = get_legacy_vmap_level()
    in_axes = tuple(0 if is_legacy_batched(tensor) else None for tensor in tensors)
    unwrapped = [remove_legacy_batch_axis(x, level) if is_legacy_batched(x) else x for x in tensors]
    results = apply_program(program.get_batched(in_axes), unwrapped)
    return [add_legacy_batch_axis(result, level) for result in results]


@torch.library.custom_op("fnlib::call", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _call_operator(
    tensors: list[torch.Tensor], program: str, sizes: list[int]
) -> list[torch.Tensor]:
    if _PROGRAMS[program].is_stale():
        raise RuntimeError(
            "A static object of a to_torch module has been mutated since this graph was compiled. "
            "Call torch.compiler.reset() to compile it again."
        )
    results = _PROGRAMS[program].compute_results(tensors)
    check_result_sizes(results, sizes)
    return results


@_call_operator.register_fake
def _call_fake_operator(
    tensors: list[torch.Tensor], program: str, sizes: list[int]
) -> list[torch.Tensor]:
    _TRACED_PROGRAMS.add(_PROGRAMS[program])
    return create_empty_results(_PROGRAMS[program], tensors)


def _set_up_operator_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.program = _PROGRAMS[inputs[1]]
    ctx.save_for_backward(*inputs[0])
    ctx.set_materialize_grads(False)


def _run_operator_backward(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    needs_grad, _, sizes = ctx.needs_input_grad
    input_gradients = _recompute_gradients(ctx.program, ctx.saved_tensors, needs_grad, gradients)
    # torch treats an empty `sizes` as a list of tensors, and then expects a list of gradients.
    return input_gradients, None, [] if sizes == [] else None


_call_operator.register_autograd(_run_operator_backward, setup_context=_set_up_operator_context)


def _find_true_indices(flags: Sequence[bool]) -> Indices:
    return tuple([index for index, flag in enumerate(flags) if flag])


def _filter_defined(tensors: Sequence[torch.Tensor | None]) -> tuple[Indices, list[torch.Tensor]]:
    """Return the indices and values of the derivatives that torch has not omitted as zero."""
    indices = _find_true_indices([tensor is not None for tensor in tensors])
    return indices, [tensor for tensor in tensors if tensor is not None]


def _scatter_values(values: Sequence[torch.Tensor], indices: Indices, length: int) -> list[Any]:
    value_by_index = dict(zip(indices, values, strict=True))
    return [value_by_index.get(index) for index in range(length)]
