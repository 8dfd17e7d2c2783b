"""The chunk loop."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array, Bool, Int

from fnlib._common import is_prng_key
from fnlib.chunking._loop.blocks import Block, get_remainder
from fnlib.chunking._loop.job import GridAxes, Job, rescale_aval
from fnlib.chunking._loop.primitive import can_defer
from fnlib.jaxprs.products import evaluate_with_fast_products, has_slow_products
from fnlib.tuning import current_platform

INVARIANT = "invariant"
"""The reduction of a result that is equal in all blocks."""

_MAX_FILL_DEPENDENCIES = 4
_REDUCTIONS = {
    "sum": jnp.add,
    "prod": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
}


def count_steps(job: Job, block: Block) -> int:
    """Return the trip count of the loop, without a separate remainder block."""
    return math.prod(_count_blocks(job, block))


def run_loop(
    job: Job,
    block: Block,
    operands: Sequence[Array],
    step_count: Int[Array, ""] | None = None,
    is_partial: bool = False,
) -> list[Array]:
    """Compute the results of `job`, one `block` at a time.

    Results are written in place and nothing is padded. If the job has maskable operands, the last
    block is shifted back to overlap the previous one, so that only one body is compiled. A row in
    the overlap counts in the later block.

    Args:
        job: The computation.
        block: One of `job.blocks`.
        operands: The unchunked operands.
        step_count: Stops the loop early, for timing.
        is_partial: Whether sums remain in 32 bits, because other devices will add to them.
    """
    if block == job.grid:
        return _evaluate_body(job, block, operands)
    fill_value = _create_fill_value(operands if can_defer(job.sample) else ())
    results = [_create_buffer(job, index, fill_value) for index in range(len(job.out_axes))]
    if job.is_empty:
        return _cast_results(job, results)
    remainder = get_remainder(job.grid, block)
    ragged_dim = next((dim for dim, size in enumerate(remainder or ()) if size != block[dim]), None)
    overlap_dim = None if job.maskable_operands is None else ragged_dim

    def run_blocks(
        results: list[Array], block: Block, counts: Block, steps: Any, end_dim: int | None = None
    ) -> list[Array]:
        def run_step(step: Int[Array, ""], results: list[Array]) -> list[Array]:
            starts = [i * size for i, size in zip(_unravel_index(step, counts), block, strict=True)]
            if end_dim is not None:
                starts[end_dim] = job.grid[end_dim] - block[end_dim]
            return _update_results(
                _create_window(job, block, starts, overlap_dim), operands, results
            )

        return lax.fori_loop(0, steps, run_step, results)

    counts = _count_blocks(job, block)
    steps = math.prod(counts) if step_count is None else step_count
    results = run_blocks(results, block, counts, steps)
    if remainder and overlap_dim is None:
        counts = tuple(1 if dim == ragged_dim else count for dim, count in enumerate(counts))
        results = run_blocks(results, remainder, counts, math.prod(counts), ragged_dim)
    return results if is_partial else _cast_results(job, results)


@dataclasses.dataclass(frozen=True)
class _Window:
    """The position of one block in the grid.

    Attributes:
        starts: The first row along each dimension.
        overlap_dim: The dimension along which the last two blocks overlap, if any.
        owned_row_count: How many leading rows along that dimension no later block covers.
    """

    job: Job
    block: Block
    starts: Sequence[Any]
    overlap_dim: int | None = None
    owned_row_count: Any = None

    def read_chunk(self, array: Array, axes: GridAxes) -> Array:
        shape = rescale_aval(jax.typeof(array), axes, self.job.grid, self.block).shape
        if shape == array.shape:
            return array
        offsets = self._compute_offsets(array, axes)
        return lax.dynamic_slice(array, offsets, shape, allow_negative_indices=False)

    def write_chunk(self, array: Array, axes: GridAxes, chunk: Array) -> Array:
        if jnp.shape(chunk) == array.shape:
            return chunk
        offsets = self._compute_offsets(array, axes)
        return lax.dynamic_update_slice(array, chunk, offsets, allow_negative_indices=False)

    def select_owned_rows(self, chunk: Array, axes: GridAxes, fallback: Any) -> Array:
        """Return `chunk` with `fallback` in the rows that a later block also covers."""
        if self.overlap_dim is None or (axis := axes[self.overlap_dim]) is None:
            return chunk
        limit = self.owned_row_count * (chunk.shape[axis] // self.block[self.overlap_dim])
        return jnp.where(lax.broadcasted_iota(int, chunk.shape, axis) < limit, chunk, fallback)

    def _compute_offsets(self, array: Array, axes: GridAxes) -> list[Any]:
        offsets: list[Any] = [0] * array.ndim
        for axis, start, length in zip(axes, self.starts, self.job.grid, strict=True):
            if axis is not None:
                offsets[axis] = start * (array.shape[axis] // length)
        return offsets


def _create_window(job: Job, block: Block, starts: list[Any], overlap_dim: int | None) -> _Window:
    if overlap_dim is None:
        return _Window(job, block, starts)
    start, size = starts[overlap_dim], block[overlap_dim]
    last_start = job.grid[overlap_dim] - size
    starts[overlap_dim] = jnp.minimum(start, last_start)
    owned_row_count = jnp.where(start >= last_start, size, last_start - start)
    return _Window(job, block, starts, overlap_dim, owned_row_count)


def _update_results(
    window: _Window, operands: Sequence[Array], results: Sequence[Array]
) -> list[Array]:
    job, dim = window.job, window.overlap_dim
    chunks = list(map(window.read_chunk, map(jnp.asarray, operands), job.in_axes))
    if dim is not None and any(axes[dim] is None for axes in job.out_axes):
        for index in job.maskable_operands or ():
            chunks[index] = window.select_owned_rows(chunks[index], job.in_axes[index], 0)
    updated = []
    for index, chunk in enumerate(_evaluate_body(job, window.block, chunks)):
        result, axes = results[index], job.out_axes[index]
        if None in axes and (reduction := job.reductions.get(index, "sum")) != INVARIANT:
            previous = window.read_chunk(result, axes)
            combined = _REDUCTIONS[reduction](previous, chunk).astype(result.dtype)
            chunk = window.select_owned_rows(combined, axes, previous)
        updated.append(window.write_chunk(result, axes, chunk))
    return updated


def _evaluate_body(job: Job, block: Block, chunks: Sequence[Array]) -> list[Array]:
    if current_platform().row_major_products and has_slow_products(job.sample):
        return evaluate_with_fast_products(job.trace_block(block), *chunks)
    return list(job.body(block, *chunks))


def _count_blocks(job: Job, block: Block) -> Block:
    pairs = zip(job.grid, block, strict=True)
    if job.maskable_operands is None:
        return tuple(length // size for length, size in pairs)
    return tuple(-(-length // size) for length, size in pairs)


def _unravel_index(step: Int[Array, ""], counts: Block) -> list[Any]:
    strides = [math.prod(counts[dim + 1 :]) for dim in range(len(counts))]
    return [
        lax.rem(lax.div(step, stride), count) if count > 1 else 0
        for stride, count in zip(strides, counts, strict=True)
    ]


def _create_fill_value(operands: Sequence[Array]) -> Bool[Array, ""]:
    """Return an arbitrary value that depends on the largest operands.

    XLA initializes the constant buffers of all loops at the start of the program, so all of them
    are live at once. A buffer that is filled with this value is allocated just before its loop.
    """
    numeric = [x for x in map(jnp.asarray, operands) if jnp.issubdtype(x.dtype, jnp.number)]
    largest = sorted((x for x in numeric if x.size), key=lambda x: x.size)[-_MAX_FILL_DEPENDENCIES:]
    first_elements = (x[(0,) * x.ndim] != 0 for x in largest)
    return functools.reduce(jnp.logical_xor, first_elements, jnp.asarray(False))


def _create_buffer(job: Job, index: int, fill_value: Bool[Array, ""]) -> Array:
    aval, reduction = job.out_avals[index], job.reductions.get(index, "sum")
    if is_prng_key(aval):
        return jnp.zeros(aval.shape, aval.dtype)
    zeros = ad.zeros_like_aval(aval)  # Unlike jnp.zeros, it has the right type in a shard_map.
    if None not in job.out_axes[index] or reduction == INVARIANT:
        return lax.full_like(zeros, fill_value) if jnp.issubdtype(aval.dtype, jnp.number) else zeros
    dtype = get_accumulator_dtype(aval.dtype)
    return lax.full_like(zeros, _get_identity(reduction, dtype), dtype)


def get_accumulator_dtype(dtype: Any) -> Any:
    """Return float32 for a narrower float, in which a sum would depend on the chunk size."""
    is_low_precision = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if is_low_precision else dtype


def _get_identity(reduction: str, dtype: Any) -> Any:
    if reduction == "and":
        return ~jnp.zeros((), dtype)
    if reduction not in ("max", "min"):
        return int(reduction == "prod")
    if dtype == jnp.bool_:
        return reduction == "min"
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(jnp.iinfo(dtype).min if reduction == "max" else jnp.iinfo(dtype).max)
    return -math.inf if reduction == "max" else math.inf


def _cast_results(job: Job, results: Sequence[Array]) -> list[Array]:
    pairs = zip(results, job.out_avals, strict=True)
    return [x if x.dtype == aval.dtype else x.astype(aval.dtype) for x, aval in pairs]
