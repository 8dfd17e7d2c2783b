"""Convert one call of a chunked function to a job over flat arrays."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from fnlib._common import is_array, partition_tree
from fnlib.chunking._frontend.axis_spec import (
    OutputSpec,
    RowSignature,
    Sum,
    broadcast_axes,
    parse_in_axes,
    parse_output,
)
from fnlib.chunking._frontend.differentiation import watch_differentiation
from fnlib.chunking._frontend.row_check import (
    UnverifiedRowsError,
    check_custom_derivatives,
    check_row_independence,
    has_custom_derivatives,
)
from fnlib.chunking._loop.blocks import (
    Block,
    clip_blocks,
    create_block,
    create_candidates,
    enumerate_shard_grids,
    get_remainder,
)
from fnlib.chunking._loop.job import GridAxes, Job, requires_x64
from fnlib.chunking._loop.primitive import can_defer, defer_job
from fnlib.chunking._loop.sizing import SizingStrategy
from fnlib.jaxprs import (
    ClosedJaxpr,
    TracedFunction,
    convert_consts_to_inputs,
    eliminate_dead_code,
    evaluate_jaxpr,
    find_free_vars,
    trace_function,
)
from fnlib.jaxprs.effects import evaluate_without_debug_effects
from fnlib.jaxprs.liveness import estimate_peak_bytes
from fnlib.jaxprs.meshes import get_mesh, reshape_aval
from fnlib.tuning import Tuner, default_budget, key_digest, signature


@dataclasses.dataclass(frozen=True)
class ChunkOptions:
    """The validated arguments of `chunk`."""

    in_axes: PyTree
    out_axes: PyTree
    size: int | None
    budget: int | None
    batch_axes: int
    max_size: int | None
    tuner: Tuner
    check: bool


class ChunkedCall:
    """Traces `fn` for each size that the job may use.

    The size is selected when the program is lowered. The tracers that `fn` closes over are invalid
    by then, so `fn` cannot be called again.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: ChunkOptions,
    ) -> None:
        self._fn, self._kwargs, self._options = fn, kwargs, options
        self._grid, self._row_axes, in_axes = parse_in_axes(
            args, options.in_axes, options.batch_axes
        )
        # With one batch axis, an input of length 1 is passed unchanged, as in an unchunked call.
        if options.batch_axes == 1:
            self._row_axes = [axes[0] for axes in in_axes]
        self._arrays, self._static_args = partition_tree(args)
        self._avals = _get_avals(self._arrays)
        self._traces: dict[int, TracedFunction] = {}
        self._outputs: list[OutputSpec] = []

        has_sum = any(axis is Sum for axis in jax.tree.leaves(options.out_axes))
        if options.size is None:
            blocks = create_candidates(self._grid, options.max_size, prefer_divisors=has_sum)
        else:
            blocks = [create_block(self._grid, options.size)]
        self._largest = self._trace_size(math.prod(blocks[-1]))
        self._is_deferred = can_defer(self._largest.jaxpr)
        # Overlapping blocks would repeat an effect or a term of a sum.
        can_overlap = self._is_deferred and not has_sum and not self._largest.jaxpr.effects
        try:
            programs = self._trace_blocks(blocks, can_overlap)
        except UnverifiedRowsError:
            if not self._can_run_unchunked(blocks[-1]):
                raise
            blocks, programs = blocks[-1:], {math.prod(self._grid): self._largest.jaxpr}
        consts = list({id(c): c for program in programs.values() for c in program.consts}.values())
        self._operands = [*self._arrays, *consts]
        self.job = self._create_job(programs, consts, blocks, in_axes, can_overlap)

    def compute_result(self) -> PyTree:
        """Return what `fn` returns for the unchunked inputs."""
        operands = self._operands
        if self._options.check and has_custom_derivatives(self._largest.jaxpr):
            operands = watch_differentiation(operands, self._create_derivative_check())
        if self._is_deferred:
            chunked = iter(defer_job(self.job, operands))
        else:
            chunked = iter(self.job.with_checkpoint().execute(*operands))
        shared = iter(self._compute_shared_outputs())
        outputs = [next(shared if output.axis is None else chunked) for output in self._outputs]
        return self._largest.unflatten(outputs)

    def _trace_blocks(self, blocks: list[Block], can_overlap: bool) -> dict[int, ClosedJaxpr]:
        def trace_sizes(grid: Block) -> dict[int, ClosedJaxpr]:
            clipped = blocks if grid == self._grid else clip_blocks(blocks, grid)
            remainders = [] if can_overlap else [get_remainder(grid, block) for block in clipped]
            sizes = sorted({math.prod(block) for block in [*clipped, *remainders] if block})
            return {size: self._trace_size(size).jaxpr for size in sizes}

        programs = trace_sizes(self._grid)
        # Only the compiler knows how the rows are sharded, so trace every possible shard.
        device_count = get_mesh(self._largest.jaxpr.in_avals).size or jax.device_count()
        for grid in enumerate_shard_grids(self._grid, device_count) if self._is_deferred else ():
            with contextlib.suppress(Exception):  # The error is raised if the shard is used.
                programs |= trace_sizes(grid)
        if self._options.check:
            row_signature = RowSignature(self._row_axes, self._outputs, math.prod(self._grid))
            check_row_independence(
                lambda size: self._trace_size(size).jaxpr, programs, row_signature
            )
        return programs

    def _can_run_unchunked(self, largest_block: Block) -> bool:
        """Return whether one chunk of all rows, which is correct for any `fn`, is admissible."""
        budget = self._options.budget or default_budget()
        # A deferred job may still be split among devices.
        is_allowed = largest_block == self._grid and not self._is_deferred
        return is_allowed and estimate_peak_bytes(self._largest.jaxpr) <= budget

    def _create_job(
        self,
        programs: Mapping[int, ClosedJaxpr],
        consts: Sequence[Any],
        blocks: Sequence[Block],
        in_axes: Sequence[GridAxes],
        can_overlap: bool,
    ) -> Job:
        options, shared_axes = self._options, (None,) * len(self._grid)
        output_axes = {
            index: None if output.axis is Sum else output.axis
            for index, output in enumerate(self._outputs)
            if output.axis is not None
        }
        const_indices = {id(const): len(self._arrays) + i for i, const in enumerate(consts)}
        opened = {
            size: (
                convert_consts_to_inputs(program),
                [const_indices[id(c)] for c in program.consts],
            )
            for size, program in programs.items()
        }
        call = self._static_args.combine(self._arrays), self._kwargs
        return Job(
            functools.partial(_evaluate_block, opened, self._row_axes, output_axes),
            self._grid,
            tuple(blocks),
            in_avals=(*self._avals, *_get_avals(consts)),
            in_axes=(*in_axes, *[shared_axes] * len(consts)),
            out_axes=tuple(
                shared_axes if axis is None else tuple(range(axis, axis + len(self._grid)))
                for axis in output_axes.values()
            ),
            strategy=SizingStrategy(options.budget, options.tuner, key_digest(signature(call))),
            maskable_operands=frozenset() if can_overlap else None,
            spans_batch=options.size is not None or bool(self._largest.jaxpr.effects),
            x64=requires_x64(self._largest.jaxpr),
        )

    def _trace_size(self, size: int) -> TracedFunction:
        if size in self._traces:
            return self._traces[size]
        batch_axes = self._options.batch_axes
        pairs = zip(self._avals, self._row_axes, strict=True)
        chunks = [_get_chunk_type(aval, axis, batch_axes, size) for aval, axis in pairs]
        outputs = []

        def call_function(*args: Any) -> PyTree:
            result = self._fn(*args, **self._kwargs)
            leaves = []
            for path, leaf, axis in broadcast_axes("out_axes", self._options.out_axes, result):
                if axis is Sum and isinstance(leaf, numbers.Number):
                    leaf = jnp.asarray(leaf)
                if is_array(leaf):
                    outputs.append(parse_output(f"result{path}", leaf, axis, size, batch_axes))
                leaves.append(leaf)
            return jax.tree.structure(result).unflatten(leaves)

        traced = trace_function(call_function, self._static_args.combine(chunks))
        result_signature = signature(traced.unflatten([row_type for _, row_type in outputs]))
        if self._traces and result_signature != self._result_signature:
            first_size, first = next(iter(self._traces.items()))
            raise ValueError(
                "Apart from its row axes, the result of fn must not depend on the chunk size. It "
                f"is {_format_result(first)} for {first_size} rows and {_format_result(traced)} "
                f"for {size} rows."
            )
        self._result_signature, self._outputs = result_signature, [spec for spec, _ in outputs]
        self._traces[size] = traced
        return traced

    def _create_derivative_check(self) -> Callable[[list[int]], None]:
        """Return a callback for `watch_differentiation` that references no tracer."""
        indices = {id(operand): index for index, operand in enumerate(self._operands)}
        sizes = sorted(size for size in self._traces if size > 1)
        programs = {}
        for size in {*sizes[:2], sizes[-1]}:
            program = self._traces[size].jaxpr
            consts = [None if isinstance(c, jax.core.Tracer) else c for c in program.consts]
            operand_indices = [indices.get(id(const)) for const in program.consts]
            programs[size] = convert_consts_to_inputs(program), consts, operand_indices
        row_signature = RowSignature(self._row_axes, self._outputs, math.prod(self._grid))
        return functools.partial(check_custom_derivatives, programs, row_signature, self.job.x64)

    def _compute_shared_outputs(self) -> list[Array]:
        """Compute the results whose `out_axes` entry is None, outside the loop."""
        indices = [index for index, output in enumerate(self._outputs) if output.axis is None]
        if not indices:
            return []

        def select_outputs(*inputs: Array) -> list[Array]:
            outputs = evaluate_without_debug_effects(self._largest.jaxpr, *inputs)
            return [outputs[index] for index in indices]

        program = eliminate_dead_code(jax.make_jaxpr(select_outputs)(*self._largest.jaxpr.in_avals))
        used = [*find_free_vars(program.eqns), *program.outvars]
        for var, axis in zip(program.invars, self._row_axes, strict=True):
            if axis is not None and any(var is atom for atom in used):
                raise ValueError(
                    f"out_axes is None for {', '.join(self._outputs[i].name for i in indices)}, "
                    "which therefore must not depend on a chunked input. Use an axis or Sum."
                )
        return evaluate_jaxpr(program, *self._arrays)


def _get_avals(arrays: Sequence[Any]) -> list[Any]:
    return jax.make_jaxpr(lambda *_: None)(*arrays).in_avals if arrays else []


def _get_chunk_type(aval: Any, axis: int | None, batch_axes: int, size: int) -> Any:
    """Return the type in which one axis of `size` rows replaces the batch axes at `axis`."""
    if axis is not None:
        sources = [*range(axis), None, *range(axis + batch_axes, aval.ndim)]
        shape = [size if source is None else aval.shape[source] for source in sources]
        aval = reshape_aval(aval, sources, shape)
    return jax.eval_shape(lambda x: x, aval)


def _format_result(traced: TracedFunction) -> str:
    return str(traced.unflatten([aval.str_short() for aval in traced.jaxpr.out_avals]))


def _evaluate_block(
    programs: Mapping[int, tuple[ClosedJaxpr, Sequence[int]]],
    input_axes: Sequence[int | None],
    output_axes: Mapping[int, int | None],
    block: Block,
    *chunks: Array,
) -> list[Array]:
    """Flatten `block` to one row axis and evaluate its program. The last `chunks` are constants."""
    size = math.prod(block)
    if size not in programs:
        raise ValueError(f"A device's shard needs a chunk of {size} rows, for which fn fails.")

    def flatten_rows(x: Array, axis: int | None) -> Array:
        if axis is None or len(block) == 1:
            return x
        before, after = x.shape[:axis], x.shape[axis + len(block) :]
        return jnp.broadcast_to(x, (*before, *block, *after)).reshape(*before, size, *after)

    def unflatten_rows(x: Array, axis: int | None) -> Array:
        return x if axis is None else x.reshape(*x.shape[:axis], *block, *x.shape[axis + 1 :])

    program, const_indices = programs[size]
    inputs = map(flatten_rows, chunks, input_axes)
    results = evaluate_jaxpr(program, *(chunks[index] for index in const_indices), *inputs)
    return [unflatten_rows(jnp.asarray(results[i]), axis) for i, axis in output_axes.items()]
