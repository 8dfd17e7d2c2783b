"""A function that is evaluated block by block, with its derivatives and its batched form."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fnlib.chunking._loop.blocks import Block, clip_blocks, create_batched_candidates
from fnlib.jaxprs import (
    ClosedJaxpr,
    convert_consts_to_inputs,
    evaluate_jaxpr,
    expand_high_level_primitives,
    walk_equations,
)
from fnlib.jaxprs.avals import get_dtype
from fnlib.jaxprs.effects import evaluate_without_debug_effects
from fnlib.jaxprs.meshes import (
    disable_mesh,
    evaluate_unsharded,
    get_mesh,
    reshape_aval,
    shard_aval,
    to_unsharded_aval,
)

type GridAxes = tuple[int | None, ...]
"""For each dimension of the grid, the corresponding axis of an array, or None if it has none."""

type Strategy = Callable[["Job", Sequence[Array], Sequence[jax.Device]], list[Array]]
"""Executes a job on its operands. The devices are those of the program, if it has several."""

_X64_DTYPES = frozenset(map(jnp.dtype, ("int64", "uint64", "float64", "complex128")))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Job:
    """A computation over a grid of rows that can be evaluated one block at a time.

    An operand without an axis along a grid dimension is shared by the blocks along it, and such a
    result is reduced over them. An axis may be a multiple of its dimension, as after a reshape.

    Attributes:
        body: Maps a block and the operands' chunks to the results' chunks. It closes over no
            tracer.
        grid: The number of rows along each dimension.
        blocks: The candidates, smallest first. Each has a remainder along at most one dimension.
        in_avals: The types of the unchunked operands.
        in_axes: The grid axes of each operand.
        out_axes: The grid axes of each result.
        strategy: Selects a block and executes the job.
        maskable_operands: Operands such that a row that is zero in all of them contributes nothing
            to any reduced result. They allow the last block to overlap the previous one. If None,
            the remainder is a separate, smaller block.
        reductions: By result index, the reductions other than "sum".
        spans_batch: Whether a block contains the entire batch of an outer `vmap`.
        x64: JAX's 64-bit mode for tracing the loop, which happens after the caller has returned.
    """

    body: Callable[..., Sequence[Array]]
    grid: Block
    blocks: tuple[Block, ...]
    in_avals: tuple[Any, ...]
    in_axes: tuple[GridAxes, ...]
    out_axes: tuple[GridAxes, ...]
    strategy: Strategy
    maskable_operands: frozenset[int] | None = None
    reductions: Mapping[int, str] = dataclasses.field(default_factory=dict)
    spans_batch: bool = False
    x64: bool = dataclasses.field(default_factory=lambda: jax.enable_x64.value)

    @functools.cached_property
    def sample(self) -> ClosedJaxpr:
        """The body's jaxpr for the largest block."""
        return self.trace_block(self.blocks[-1])

    @functools.cached_property
    def out_avals(self) -> list[Any]:
        """The types of the unchunked results."""
        chunks = zip(self.sample.out_avals, self.out_axes, strict=True)
        avals = [rescale_aval(aval, axes, self.blocks[-1], self.grid) for aval, axes in chunks]
        return self._shard_like_operands(avals)

    @property
    def is_empty(self) -> bool:
        """Whether the grid has no rows."""
        return 0 in self.grid

    def trace_block(self, block: Block) -> ClosedJaxpr:
        """Return the body's jaxpr for `block`."""
        with jax.enable_x64(self.x64):
            return jax.make_jaxpr(functools.partial(self.body, block))(*self._rescale_inputs(block))

    def execute(self, *operands: Array, devices: Sequence[jax.Device] = ()) -> list[Array]:
        """Compute the results with the job's strategy."""
        with jax.enable_x64(self.x64):
            return self.strategy(self, operands, devices)

    def with_checkpoint(self) -> Self:
        """Return the job with a body that is recomputed in a backward pass."""
        body = jax.checkpoint(self.body, static_argnums=0, prevent_cse=False)
        return dataclasses.replace(self, body=body)

    def to_unsharded(self) -> Self:
        """Return the job for arrays whose types have no mesh."""
        mesh = get_mesh([*self.in_avals, *self.out_avals])

        def evaluate_block(block: Block, *chunks: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(mesh):
                program = expand_high_level_primitives(self.trace_block(block))
            with disable_mesh():
                return list(map(jnp.asarray, evaluate_unsharded(program, *chunks)))

        in_avals = tuple(map(to_unsharded_aval, self.in_avals))
        return dataclasses.replace(self, body=evaluate_block, in_avals=in_avals)

    def with_grid(self, grid: Block) -> Self:
        """Return the job for a part of the rows, such as one device's shard."""
        blocks, avals = tuple(clip_blocks(self.blocks, grid)), self._rescale_inputs(grid)
        return dataclasses.replace(self, grid=grid, blocks=blocks, in_avals=avals)

    def to_tangent(self, inputs: Sequence[int], outputs: Sequence[int]) -> Self:
        """Return the job from the operands and the tangents of `inputs` to those of `outputs`."""
        operand_count = len(self.in_avals)

        def evaluate_block(block: Block, *chunks: Array) -> list[Array]:
            function = self._restrict_body(block, chunks[:operand_count], inputs, outputs)
            return jax.jvp(function, _select_items(chunks, inputs), chunks[operand_count:])[1]

        maskable = self.maskable_operands
        if maskable is not None:
            maskable |= {operand_count + i for i, index in enumerate(inputs) if index in maskable}
        return dataclasses.replace(
            self,
            body=evaluate_block,
            in_avals=self.in_avals + _select_items(self.in_avals, inputs),
            in_axes=self.in_axes + _select_items(self.in_axes, inputs),
            out_axes=_select_items(self.out_axes, outputs),
            maskable_operands=maskable,
        )

    def to_transposed(self, inputs: Sequence[int], outputs: Sequence[int]) -> Self:
        """Return the job from the other operands and cotangents to those of the linear `inputs`."""
        indices = range(len(self.in_avals))
        known = [index for index in indices if index not in inputs]

        def evaluate_block(block: Block, *chunks: Array) -> list[Array]:
            known_chunks = dict(zip(known, chunks, strict=False))
            operands = [known_chunks.get(index) for index in indices]
            function = self._restrict_body(block, operands, inputs, outputs)
            linear_avals = _select_items(self._rescale_inputs(block), inputs)
            return list(jax.linear_transpose(function, *linear_avals)(list(chunks[len(known) :])))

        maskable = self.maskable_operands
        if maskable is not None:
            retained = {i for i, index in enumerate(known) if index in maskable}
            maskable = frozenset(retained | set(range(len(known), len(known) + len(outputs))))
        return dataclasses.replace(
            self,
            body=evaluate_block,
            in_avals=_select_items(self.in_avals, known) + _select_items(self.out_avals, outputs),
            in_axes=_select_items(self.in_axes, known) + _select_items(self.out_axes, outputs),
            out_axes=_select_items(self.in_axes, inputs),
            maskable_operands=maskable,
        )

    def to_batched(self, is_mapped: Sequence[bool], batch_size: int, avals: Sequence[Any]) -> Self:
        """Return the job with a new leading axis on its mapped operands and on all results."""
        # The batch becomes a dimension of the grid, so that a budget can also split it.
        if self.spans_batch:
            blocks = [(max(batch_size, 1), *self.blocks[0])]
        else:
            blocks = create_batched_candidates(batch_size, self.grid, self.blocks)

        def evaluate_block(block: Block, *chunks: Array) -> Sequence[Array]:
            in_axes = tuple(0 if mapped else None for mapped in is_mapped)
            return jax.vmap(functools.partial(self.body, block[1:]), in_axes)(*chunks)

        def add_batch_axis(axes: GridAxes, mapped: bool = True) -> GridAxes:
            if not mapped:
                return (None, *axes)
            return (0, *(None if axis is None else axis + 1 for axis in axes))

        return dataclasses.replace(
            self,
            body=evaluate_block,
            grid=(batch_size, *self.grid),
            blocks=tuple(blocks),
            in_avals=tuple(avals),
            in_axes=tuple(map(add_batch_axis, self.in_axes, is_mapped)),
            out_axes=tuple(map(add_batch_axis, self.out_axes)),
        )

    def __repr__(self) -> str:
        sizes = [math.prod(block) for block in self.blocks]
        return f"Job({self.grid}, {sizes}, {self.in_axes} -> {self.out_axes}, {self.strategy})"

    def _rescale_inputs(self, block: Block) -> tuple[Any, ...]:
        operands = zip(self.in_avals, self.in_axes, strict=True)
        return tuple(rescale_aval(aval, axes, self.grid, block) for aval, axes in operands)

    def _restrict_body(
        self, block: Block, chunks: Sequence[Any], inputs: Sequence[int], outputs: Sequence[int]
    ) -> Callable[..., list[Array]]:
        """Return the body as a function from `inputs` to `outputs`, with other chunks constant."""
        body = functools.partial(self.body, block)
        if self.sample.effects:  # The forward pass has already printed.
            body = functools.partial(evaluate_without_debug_effects, self.trace_block(block))

        def evaluate_outputs(*values: Array) -> list[Array]:
            replacements = dict(zip(inputs, values, strict=True))
            results = body(*(replacements.get(i, chunk) for i, chunk in enumerate(chunks)))
            return list(_select_items(results, outputs))

        return evaluate_outputs

    def _shard_like_operands(self, avals: Sequence[Any]) -> list[Any]:
        """Give result types the explicit sharding that the operands have along the grid."""
        mesh_axes = {
            dim: aval.sharding.spec[axis]
            for aval, axes in zip(self.in_avals[::-1], self.in_axes[::-1], strict=True)
            for dim, axis in enumerate(axes)
            if axis is not None and aval.sharding.spec[axis] is not None
        }
        if not mesh_axes:
            return list(avals)
        mesh = get_mesh(self.in_avals)
        return [
            shard_aval(aval, mesh, {axes[dim]: name for dim, name in mesh_axes.items()})
            for aval, axes in zip(avals, self.out_axes, strict=True)
        ]


def create_program_job(program: ClosedJaxpr, strategy: Strategy) -> Job:
    """Return `program` as a job with one block. Its operands are the constants and the inputs."""
    program = convert_consts_to_inputs(program)
    return Job(
        lambda _, *operands: list(map(jnp.asarray, evaluate_jaxpr(program, *operands))),
        grid=(),
        blocks=((),),
        in_avals=tuple(program.in_avals),
        in_axes=((),) * len(program.in_avals),
        out_axes=((),) * len(program.out_avals),
        strategy=strategy,
        spans_batch=True,
        x64=requires_x64(program),
    )


def requires_x64(program: ClosedJaxpr) -> bool:
    """Return whether 64-bit mode is enabled now, or was enabled for a part of `program`."""
    results = (var for eqn, _ in walk_equations(program) for var in eqn.outvars)
    return jax.enable_x64.value or any(get_dtype(var) in _X64_DTYPES for var in results)


def rescale_aval(aval: Any, axes: GridAxes, old: Block, new: Block) -> Any:
    """Return the type of an array that covers `new` rows of the grid, given its type for `old`."""
    shape = list(aval.shape)
    for axis, old_size, new_size in zip(axes, old, new, strict=True):
        if axis is not None:
            shape[axis] = shape[axis] // old_size * new_size if old_size else new_size
    return reshape_aval(aval, [None if axis in axes else axis for axis in range(len(shape))], shape)


def _select_items(items: Sequence[Any], indices: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[index] for index in indices)
