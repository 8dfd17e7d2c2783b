"""One budget for several chunk loops and for the unchunked values between them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jaxtyping import Array, PyTree

from fnlib._common import is_array
from fnlib.chunking._frontend.static_jit import jit_transform
from fnlib.chunking._loop.blocks import Block
from fnlib.chunking._loop.job import Job, create_program_job
from fnlib.chunking._loop.loop import run_loop
from fnlib.chunking._loop.memory import compute_program_memory
from fnlib.chunking._loop.partitioning import run_partitioned
from fnlib.chunking._loop.primitive import can_defer, defer_job, get_job
from fnlib.chunking._loop.sizing import ReservedMemory, SizingStrategy
from fnlib.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    apply_recursively,
    bind_equation,
    eliminate_dead_code,
    evaluate_jaxpr,
    rewrite_jaxpr,
    trace_function,
    walk_equations,
)
from fnlib.jaxprs.liveness import get_nbytes
from fnlib.jaxprs.meshes import disable_mesh
from fnlib.jaxprs.primitives import is_rbg_key
from fnlib.tuning import (
    NothingFitsError,
    Tuner,
    default_tuner,
    format_bytes,
    outside_any_trace,
    parse_budget,
)


def share_budget(fn: Callable[..., PyTree], budget: int | str) -> Callable[..., PyTree]:
    """Size the calls of `chunk` in `fn` to the part of `budget` that its other values leave.

    As with `chunk`, the budget applies to the final program. A backward pass recomputes `fn` and
    is sized separately, and an outer `vmap` is split into smaller batches if necessary.

    Args:
        fn: A function that forwards its keyword argument `budget` to each `chunk` that it calls.
        budget: The bytes of working memory beyond the inputs and outputs.

    Returns:
        A jitted function with the arguments of `fn`, except for `budget`.

    Raises:
        NothingFitsError: When the result is called, if the unchunked values exceed `budget`.
    """
    strategy = _SharedBudgetStrategy(parse_budget(budget))
    return jit_transform(fn, functools.partial(_call_with_shared_budget, strategy))


@dataclasses.dataclass(frozen=True)
class _SharedBudgetStrategy:
    """Sizes the loops inside a job."""

    budget: int

    def __call__(
        self, job: Job, operands: Sequence[Array], devices: Sequence[jax.Device]
    ) -> list[Array]:
        if job.is_empty:
            return run_loop(job, job.blocks[0], operands)
        if devices and not job.spans_batch and math.prod(job.grid) % len(devices) == 0:
            # Each device runs its own examples of the batch.
            return run_partitioned(
                job, lambda part: lambda *xs: self(part, xs, ()), devices, operands
            )
        if devices:  # Only the inner loops will know how their arrays are sharded.
            block, reserved_bytes = job.grid, self.compute_min_memory(job, job.grid)
        else:
            block, reserved_bytes = self.select_block(job)
        array_sizes = {get_nbytes(aval) for aval in [*job.in_avals, *job.out_avals]}

        def reserve_memory(loop: Job, tuner: Tuner) -> Job:
            sizes = [*map(get_nbytes, [*loop.in_avals, *loop.out_avals])]
            pairs = zip(sizes, loop.in_axes + loop.out_axes, strict=True)
            shared = sum(n for n, axes in pairs if set(axes) == {None} and n not in array_sizes)
            # A loop over small arrays may be replicated although the large arrays are sharded.
            shard_count = 1 if max(sizes) >= max(array_sizes) or not devices else len(devices)
            local_bytes = reserved_bytes // shard_count
            # Resharding stores an array in both shardings and in the buffers that are sent.
            resharding_bytes = (2 * reserved_bytes + 3 * max(array_sizes)) // shard_count
            # Every device stores the shared operands and the values that they are computed from.
            reserved = ReservedMemory(local_bytes, resharding_bytes, min(local_bytes, 2 * shared))
            strategy = SizingStrategy(self.budget, tuner, reserved=reserved)
            return dataclasses.replace(loop, strategy=strategy)

        return run_loop(_map_inner_loops(job, reserve_memory), block, operands)

    def select_block(self, job: Job) -> tuple[Block, int]:
        """Return the largest batch that fits, and its memory with the smallest chunks."""
        bytes_per_example = 0.0
        for block in reversed(job.blocks):
            if bytes_per_example * math.prod(block) <= self.budget or block == job.blocks[0]:
                if (memory := self.compute_min_memory(job, block)) <= self.budget:
                    return block, memory
                bytes_per_example = memory / math.prod(block)
        raise NothingFitsError(
            f"budget is {format_bytes(self.budget)}, but the unchunked values and the smallest "
            f"chunks need {format_bytes(memory)} ({memory} bytes) of working memory. "
            "Raise the budget."
        )

    def compute_min_memory(self, job: Job, block: Block) -> int:
        """Return the memory of `job` when each inner loop uses its smallest size."""
        minimal = _map_inner_loops(job, _use_smallest_block)
        program = jax.make_jaxpr(lambda *xs: run_loop(minimal, block, xs))(*job.in_avals)
        return compute_program_memory(program, self.budget, default_tuner)


def _call_with_shared_budget(
    strategy: _SharedBudgetStrategy, fn: Callable[..., PyTree], args: Any, kwargs: Any
) -> PyTree:
    unbounded = functools.partial(fn, budget=None)
    traced = trace_function(unbounded, args, kwargs)
    program = traced.jaxpr
    if can_defer(program):
        # Splitting a batch would repeat effects, and change the values drawn from "rbg" keys.
        avals = (atom.aval for eqn, _ in walk_equations(program) for atom in eqn.invars)
        spans_batch = bool(program.effects) or any(map(is_rbg_key, avals))
        job = dataclasses.replace(create_program_job(program, strategy), spans_batch=spans_batch)
        return traced.unflatten(defer_job(job, [*program.consts, *traced.inputs]))
    # Inside a shard_map or with effects, loops select their sizes while they are traced.
    if program.effects or any(isinstance(const, jax.core.Tracer) for const in program.consts):
        # This program cannot be compiled on its own, and shapes overestimate its memory.
        estimate = compute_program_memory(program, strategy.budget, default_tuner)
        reserved_bytes = min(estimate, strategy.budget * 3 // 4)
    else:
        shapes = jax.tree.map(_to_shape_struct, (args, kwargs))
        with outside_any_trace(), disable_mesh():
            job = create_program_job(trace_function(unbounded, *shapes).jaxpr, strategy)
            _, reserved_bytes = strategy.select_block(job)
    return fn(*args, **kwargs, budget=max(1, strategy.budget - reserved_bytes))


def _to_shape_struct(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_array(leaf) else leaf


def _use_smallest_block(loop: Job, tuner: Tuner) -> Job:
    return dataclasses.replace(loop, blocks=loop.blocks[:1], strategy=SizingStrategy(None, tuner))


def _map_inner_loops(job: Job, transform: Callable[[Job, Tuner], Job]) -> Job:
    """Return `job` with `transform` applied to each call of `chunk` that its results need."""

    def transform_loop(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        if (loop := get_job(eqn)) and isinstance(loop.strategy, SizingStrategy):
            return defer_job(transform(loop, loop.strategy.tuner), inputs)
        return bind_equation(eqn, inputs)

    @functools.cache
    def trace_block(block: Block) -> ClosedJaxpr:
        program = eliminate_dead_code(job.trace_block(block))
        return rewrite_jaxpr(program, apply_recursively(transform_loop))

    return dataclasses.replace(job, body=lambda block, *xs: evaluate_jaxpr(trace_block(block), *xs))
