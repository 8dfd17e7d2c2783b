"""Loops over fixed-size windows of the rows that share a pattern, or that a mask selects."""

import functools
from collections.abc import Callable

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree, Shaped

from fnlib.tuning import current_platform

type Pattern = Shaped[Array, " variable"]
type Patterns = Shaped[Array, "batch variable"]

# Bounds the memory of the derivative, which prepares each row separately.
_MAX_VALUES_PER_BLOCK = 2**22
CPU_WINDOW_SIZE = 64
"""On a CPU, a rare pattern costs this many rows. An accelerator evaluates all rows at once."""
_CPU_SELECTION_WINDOW_SIZE = 256


def reduce_windows(
    prepare: Callable[[Pattern], PyTree],
    update: Callable[[PyTree, PyTree, Int[Array, " window"]], PyTree],
    initial: PyTree,
    patterns: Patterns,
) -> PyTree:
    """Fold `update(result, prepare(pattern), row_indices)` over windows of rows of one pattern.

    `prepare` runs once per distinct pattern. A window is padded with the index `len(patterns)`.
    """

    def has_pending_rows(carry: tuple[Bool[Array, " batch"], PyTree]) -> Array:
        # Under `vmap`, a batched predicate would copy the entire result in each iteration.
        return eqxi.unvmap_any(carry[0].any())

    def process_pattern(carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        is_pending, result = carry
        pattern = patterns[is_pending.argmax()]
        is_match, prepared = is_pending & (patterns == pattern).all(1), prepare(pattern)
        result = _reduce_selected_rows(
            lambda result, indices: update(result, prepared, indices),
            result,
            is_match,
            CPU_WINDOW_SIZE,
        )
        return is_pending & ~is_match, result

    if not len(patterns):
        return initial
    is_pending = jnp.ones(len(patterns), bool)
    return lax.while_loop(has_pending_rows, process_pattern, (is_pending, initial))[1]


def gather_rows(rows: PyTree, indices: Int[Array, " window"]) -> PyTree:
    """Return a window's rows. Padding repeats the last row."""
    return jax.tree.map(lambda array: array.at[indices].get(mode="clip"), rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def map_windows(
    prepare: Callable[[PyTree, Pattern], PyTree],
    evaluate: Callable[[PyTree, PyTree, PyTree], PyTree],
    parameters: PyTree,
    rows: PyTree,
    patterns: Patterns,
) -> PyTree:
    """Compute `evaluate(parameters, prepare(parameters, pattern), rows)` for each row's pattern.

    The first axis of the arrays in `rows` and in the result is the batch.
    """

    def store_window(result: PyTree, prepared: PyTree, indices: Array) -> PyTree:
        values = evaluate(parameters, prepared, gather_rows(rows, indices))
        return _scatter_rows(result, indices, values)

    pattern = jax.ShapeDtypeStruct(patterns.shape[1:], patterns.dtype)
    shapes = jax.eval_shape(lambda p: evaluate(parameters, prepare(parameters, p), rows), pattern)
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    return reduce_windows(functools.partial(prepare, parameters), store_window, zeros, patterns)


@map_windows.defjvp
def _differentiate_windows(
    prepare: Callable, evaluate: Callable, primals: PyTree, tangents: PyTree
) -> tuple[PyTree, PyTree]:
    # A loop with a data-dependent length has no reverse-mode derivative.
    parameters, rows, patterns = primals
    row_size = patterns.shape[1] * sum(array.size for array in jax.tree.leaves(parameters))

    def map_rows(parameters: PyTree, rows: PyTree) -> PyTree:
        @jax.checkpoint
        def evaluate_row(inputs: tuple[PyTree, Pattern]) -> PyTree:
            window = jax.tree.map(lambda array: array[None], inputs[0])
            result = evaluate(parameters, prepare(parameters, inputs[1]), window)
            return jax.tree.map(lambda array: array[0], result)

        block_size = max(1, _MAX_VALUES_PER_BLOCK // row_size)
        return lax.map(evaluate_row, (rows, patterns), batch_size=block_size)

    return jax.jvp(map_rows, (parameters, rows), tuple(tangents[:2]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def map_selected_rows(
    evaluate: Callable[[PyTree, PyTree], PyTree],
    parameters: PyTree,
    rows: PyTree,
    is_selected: Bool[Array, " batch"],
) -> PyTree:
    """Compute `evaluate(parameters, rows)` for the selected rows. Other results are unspecified."""

    def store_window(result: PyTree, indices: Array) -> PyTree:
        return _scatter_rows(result, indices, evaluate(parameters, gather_rows(rows, indices)))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, parameters, rows))
    return _reduce_selected_rows(store_window, zeros, is_selected, _CPU_SELECTION_WINDOW_SIZE)


@map_selected_rows.defjvp
def _differentiate_selected_rows(
    evaluate: Callable, primals: PyTree, tangents: PyTree
) -> tuple[PyTree, PyTree]:
    return jax.jvp(evaluate, tuple(primals[:2]), tuple(tangents[:2]))


def _reduce_selected_rows(
    update: Callable[[PyTree, Int[Array, " window"]], PyTree],
    initial: PyTree,
    is_selected: Bool[Array, " batch"],
    cpu_window_size: int,
) -> PyTree:
    """Fold `update` over windows of selected row indices, padded with `len(is_selected)`."""
    if not (row_count := len(is_selected)):
        return initial
    size = min(row_count, cpu_window_size) if current_platform().name == "cpu" else row_count
    ranks = jnp.where(is_selected, jnp.cumsum(is_selected) - 1, row_count + size)
    indices = jnp.full(row_count + size, row_count).at[ranks].set(jnp.arange(row_count))

    def process_window(index: Array, result: PyTree) -> PyTree:
        return update(result, lax.dynamic_slice_in_dim(indices, index * size, size))

    window_count = eqxi.unvmap_max(-(-is_selected.sum() // size))
    return lax.fori_loop(0, window_count, process_window, initial)


def _scatter_rows(result: PyTree, indices: Int[Array, " window"], values: PyTree) -> PyTree:
    return jax.tree.map(lambda old, new: old.at[indices].set(new, mode="drop"), result, values)
