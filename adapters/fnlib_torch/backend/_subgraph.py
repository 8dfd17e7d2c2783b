"""A sequence of lowered calls, as a function that either XLA or torch can compute."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array
from torch import Tensor, fx

from fnlib.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    SourceLine,
    attribute_to_source,
    bind_equation,
    evaluate_jaxpr,
)
from fnlib_torch.backend._calls import OperatorCall
from fnlib_torch.backend._nodes import add_call
from fnlib_torch.backend._numerics.barriers import SimplificationBarriers
from fnlib_torch.backend._numerics.subnormals import check_singular_inputs, is_result_normal
from fnlib_torch.backend._numerics.underflow import (
    FlushTracker,
    evaluate_with_underflow_flag,
    flushes_subnormals,
)
from fnlib_torch.backend._specs import TensorSpec


@dataclasses.dataclass(frozen=True)
class Step:
    """One call in a subgraph. `operands` holds the indices of its input values."""

    call: OperatorCall
    operands: tuple[int, ...]
    line: SourceLine | None
    jaxpr: ClosedJaxpr = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """Steps over indexed values: first the inputs, then the outputs of each step.

    Subgraphs compare by structure, so identical layers share one compiled program.
    """

    inputs: tuple[TensorSpec, ...]
    steps: tuple[Step, ...]
    outputs: tuple[tuple[int, TensorSpec], ...]
    device: torch.device

    def compute_in_jax(self, *arrays: Array) -> list[Array]:
        """Compute the outputs. Inputs and outputs have their axes in memory order.

        If any step makes an assumption, an extra last output is true if all assumptions hold.
        """
        return self._evaluate_steps(arrays, track_flushes=flushes_subnormals(self.device))

    def verify_in_jax(self, *arrays: Array) -> list[Array]:
        """Return one flag, which is true if all assumptions hold and no subnormal is flushed."""
        program = jax.make_jaxpr(lambda *xs: self._evaluate_steps(xs, track_flushes=False))(*arrays)
        outputs, has_underflow = evaluate_with_underflow_flag(program, arrays)
        return [functools.reduce(jnp.logical_and, outputs[len(self.outputs) :], ~has_underflow)]

    def _evaluate_steps(self, arrays: Sequence[Array], track_flushes: bool) -> list[Array]:
        with attribute_to_source(None):
            pairs = zip(arrays, self.inputs, strict=True)
            values: list[Any] = [x.transpose(np.argsort(spec.order)) for x, spec in pairs]
        is_normal = [False] * len(values)
        flags, barriers, flush_tracker = [], SimplificationBarriers(), FlushTracker(values)
        for step_index, step in enumerate(self.steps):
            operands = [values[index] for index in step.operands]
            are_operands_normal = [is_normal[index] for index in step.operands]
            hook = functools.partial(_bind_with_barriers, barriers, step_index, step.line)
            results = iter(evaluate_jaxpr(step.jaxpr, *operands, hook=hook))
            values += [spec and next(results) for spec in step.call.outputs]
            is_normal += [is_result_normal(step.call, are_operands_normal)] * len(step.call.outputs)
            # Jitted `jnp` functions would retain the source line of their first trace.
            with attribute_to_source(step.line), jax.disable_jit():
                flags += [
                    *results,
                    *check_singular_inputs(step.call, operands, are_operands_normal),
                ]
                if track_flushes:
                    flags += flush_tracker.check_step(step.call, step.operands, values)
        with attribute_to_source(None):
            outputs = [values[index].transpose(spec.order) for index, spec in self.outputs]
            return [*outputs, functools.reduce(jnp.logical_and, flags)] if flags else outputs

    @functools.cached_property
    def compute_in_torch(self) -> Callable[..., list[Tensor]]:
        """A function from the input tensors to the outputs, which frees dead intermediates."""
        graph = fx.Graph()
        values: list[Any] = [graph.placeholder(f"input_{i}") for i in range(len(self.inputs))]
        for step in self.steps:
            arguments = step.call.substitute_inputs(values[index] for index in step.operands)
            result = add_call(graph, step.call.op, *arguments)
            if isinstance(step.call.out, TensorSpec):
                values.append(result)
            else:
                indices = range(len(step.call.out))
                values += [graph.call_function(operator.getitem, (result, i)) for i in indices]
        graph.output(
            [
                graph.call_function(_require_strides, (values[index], spec.strides))
                for index, spec in self.outputs
            ]
        )
        return fx.GraphModule({}, graph).forward

    def replay_steps(
        self, tensors: Sequence[Tensor]
    ) -> Iterator[tuple[Step, list[Tensor], list[Tensor]]]:
        """Run the steps in torch, and yield each with its operands and results."""
        values = list(tensors)
        for step in self.steps:
            operands = [values[index] for index in step.operands]
            args, kwargs = step.call.substitute_inputs(operands)
            result = step.call.op(*args, **kwargs)
            results = [result] if isinstance(step.call.out, TensorSpec) else list(result)
            values += results
            yield step, operands, results


def _bind_with_barriers(
    barriers: SimplificationBarriers,
    step_index: int,
    line: SourceLine | None,
    eqn: JaxprEqn,
    inputs: list[Any],
) -> list[Any]:
    with attribute_to_source(line):
        outputs = bind_equation(eqn, barriers.guard_inputs(eqn, inputs, step_index))
    barriers.record_outputs(eqn, inputs, outputs, step_index)
    return outputs


def _require_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Return `x` with the strides that its consumers were traced with."""
    if x.stride() == strides:
        return x
    if all(n == 1 or old == new for n, old, new in zip(x.shape, x.stride(), strides, strict=True)):
        return x.as_strided_(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)
