"""A loop over the folds of a recurrent stage, for any layer, semiring and derivative."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from fnlib.circuits._model.fold_plan import Recurrence
from fnlib.circuits._model.indexing import PADDING, take
from fnlib.circuits._nodes.inputs import Weights

_MAX_LANE_COUNT = 64


def find_step_bounds(recurrence: Recurrence, lane_count: int) -> Int[np.ndarray, " step+1"]:
    """Split the folds into runs of at most `lane_count` that do not read one another."""
    bounds = [0]
    for fold, last_child in enumerate(recurrence.children.max(1).tolist()):
        if last_child >= bounds[-1] or fold - bounds[-1] == lane_count:
            bounds.append(fold)
    return np.array([*bounds, len(recurrence.children)], np.int32)


def run_recurrence(
    recurrence: Recurrence,
    apply_layer: Callable[[Weights, PyTree], PyTree],
    weights: Weights,
    external_inputs: PyTree[Array, "fold arity batch ..."],
) -> PyTree[Array, "slot batch ..."]:
    """Evaluate a few folds per step, and return the exported ones.

    An input is read from a register that an earlier step wrote, or else from `external_inputs`.
    """
    # At the mean level size, fewer than half of the lanes are idle.
    mean_level_size = -(-len(recurrence.children) // len(recurrence.level_sizes))
    lane_count = min(_MAX_LANE_COUNT, mean_level_size)
    bounds = find_step_bounds(recurrence, lane_count)
    folds = bounds[:-1, None] + np.arange(lane_count, dtype=np.int32)
    is_idle = folds >= bounds[1:, None]
    # An idle lane repeats its step's first fold, and writes a register that nothing reads.
    folds = np.where(is_idle, folds[:, :1], folds)
    registers = _allocate_registers(recurrence, bounds)
    reads = np.where(recurrence.children == PADDING, PADDING, registers[recurrence.children])
    writes = np.where(is_idle, registers.max() + 1 + np.arange(lane_count), registers[folds])

    def run_step(state: PyTree, step: PyTree) -> tuple[PyTree, PyTree]:
        weights, external_inputs, reads, writes = step

        def select_inputs(stored: Array, external: Array) -> Array:
            is_external = jnp.expand_dims(reads == PADDING, range(2, external.ndim))
            return jnp.where(is_external, external, stored[reads])

        values = apply_layer(weights, jax.tree.map(select_inputs, state, external_inputs))
        state = jax.tree.map(lambda s, v: s.at[writes].set(v, unique_indices=True), state, values)
        return state, values

    def create_registers(inputs: Array) -> Array:
        return jnp.zeros_like(inputs, shape=(writes.max() + 1, *inputs.shape[2:]))

    operands = jax.tree.map(lambda array: take(array, folds), (weights, external_inputs))
    indices = jnp.asarray(reads[folds], jnp.int32), jnp.asarray(writes, jnp.int32)
    state = jax.tree.map(create_registers, external_inputs)
    _, values = lax.scan(run_step, state, (*operands, *indices))
    exported = np.flatnonzero(~is_idle)[recurrence.exported]
    return jax.tree.map(lambda array: take(lax.collapse(array, 0, 2), exported), values)


def _allocate_registers(
    recurrence: Recurrence, bounds: Int[np.ndarray, " step+1"]
) -> Int[np.ndarray, " fold"]:
    """Assign each fold a register, which is reused after the last step that reads it."""
    steps = [range(start, stop) for start, stop in itertools.pairwise(bounds.tolist())]
    children = recurrence.children.tolist()
    reads = [{child for fold in step for child in children[fold]} - {PADDING} for step in steps]
    last_reads = {child: index for index, step_reads in enumerate(reads) for child in step_reads}
    registers: list[int] = []
    free_registers: list[int] = []
    new_registers = itertools.count()
    for index, step in enumerate(steps):
        free_registers += [registers[c] for c in sorted(reads[index]) if last_reads[c] == index]
        registers += [free_registers.pop() if free_registers else next(new_registers) for _ in step]
        free_registers += [registers[fold] for fold in step if fold not in last_reads]
    return np.array(registers)
