"""Tile sizes: how many rows and folds of a circuit are evaluated at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from fnlib.chunking import chunk
from fnlib.circuits._model.fold_plan import FoldPlan, LayerStage, Recurrence
from fnlib.circuits._model.indexing import PADDING
from fnlib.circuits._model.tree_pass import run_tree_pass
from fnlib.circuits._nodes.layers import CP
from fnlib.circuits._nodes.scaled import ScaledSumProduct, ScaledValues
from fnlib.tuning import Tuner, current_platform, default_budget, default_tuner, parse_budget

# Every tile of rows normalizes all weights again, which fewer rows than this do not amortize.
_MIN_ROW_COUNT = 512
# Up to this size, a backward pass stores all its residuals instead of recomputing them by tile.
_MAX_RESIDUAL_BYTES = 2**30
# A backward pass holds about this many arrays per activation.
_BACKWARD_COPIES = 4
_TREE_WINDOW_SIZES = (4, 16)
_TIMED_TREE_DEPTH = 8


class MemoryBudget(NamedTuple):
    """A bound on working memory, within which the tuner picks the fastest number of rows."""

    max_bytes: int | None = None
    tuner: Tuner | None = None

    @classmethod
    def parse(cls, budget: int | str | None) -> "MemoryBudget":
        return cls(None if budget is None else parse_budget(budget))


class Tiling(NamedTuple):
    row_count: int
    """The maximum number of rows at a time."""
    fold_count: int
    """The maximum number of patches, or of nodes of a deep tree, at a time."""
    budget: MemoryBudget = MemoryBudget()


def get_max_row_count(plan: FoldPlan, itemsize: int, backward: bool, row_width: int) -> int:
    """Return the number of rows per tile and device, unless a memory budget requires fewer."""
    target_bytes = current_platform().chunk_bytes * (_BACKWARD_COPIES if backward else 1)
    return max(_MIN_ROW_COUNT, target_bytes // _estimate_row_bytes(plan, itemsize, row_width))


def choose_tiling(
    plan: FoldPlan,
    row_count: int,
    itemsize: int,
    budget: MemoryBudget,
    *,
    backward: bool,
    row_width: int,
) -> Tiling:
    """Choose the tile sizes for one device.

    Memory bounds the candidates, and the tuner selects among them. Timing the circuit itself would
    compile it once per candidate, so the tuner times a small piece of the same shape.

    Args:
        plan: The fold plan.
        row_count: The number of rows on the device.
        itemsize: The bytes per activation.
        budget: The caller's budget. Without one, the default budget applies if it may be exceeded.
        backward: Whether a backward pass follows.
        row_width: The number of values held per row, in addition to the activations.
    """
    max_row_count = get_max_row_count(plan, itemsize, backward, row_width)
    row_count = max(1, min(row_count, max_row_count))
    tile_bytes = row_count * _estimate_row_bytes(plan, itemsize, row_width)
    if budget.max_bytes is None and _BACKWARD_COPIES * tile_bytes > default_budget():
        budget = budget._replace(max_bytes=default_budget())
    unit_count = max(signature.units for signature in plan.network.nodes_by_signature)
    select = functools.partial(_select_fold_count, budget.tuner or default_tuner, backward)
    if not plan.patch:
        shape = _TIMED_TREE_DEPTH * max(_TREE_WINDOW_SIZES), row_count, unit_count
        stages = plan.top.stages
        is_deep = any(isinstance(stage, LayerStage) and stage.recurrence for stage in stages)
        window_size = select(_run_chains, _TREE_WINDOW_SIZES, shape) if is_deep else 1
        return Tiling(max_row_count, window_size, budget)

    patch_count = len(plan.patch.variables) // plan.shard_count
    patch_bytes = row_count * itemsize * plan.patch.activations
    target_bytes = current_platform().chunk_bytes
    # Training holds four copies of the parameters, to which the residuals add at most half.
    parameter_bytes = itemsize * plan.network.parameter_count // plan.shard_count
    max_bytes = max(_MAX_RESIDUAL_BYTES, 2 * target_bytes, 2 * parameter_bytes)
    max_bytes = min(max_bytes, default_budget() // _BACKWARD_COPIES)
    if budget.max_bytes is not None:
        target_bytes = max_bytes = min(target_bytes, budget.max_bytes // _BACKWARD_COPIES)
    sizes = [_find_even_tile(patch_count, max(1, target_bytes // patch_bytes))]
    if tile_bytes + patch_count * patch_bytes <= max_bytes:
        # A backward pass over tiles would repeat the forward pass.
        sizes = [patch_count] if backward else [*sizes, patch_count]
    shape = patch_count, plan.patch.variables.shape[1], row_count, unit_count
    return Tiling(max_row_count, select(_run_sum_layer, sizes, shape), budget)


def _select_fold_count(
    tuner: Tuner,
    backward: bool,
    run: Callable[[int, Array, Array], Array],
    sizes: Sequence[int],
    shape: tuple[int, ...],
) -> int:
    """Return the size with which `run` is fastest on values of `shape`, or else the first."""
    platform, (*fold_shape, _, unit_count) = current_platform(), shape
    is_large = 4 * math.prod(shape) >= platform.chunk_bytes // 4
    if len(set(sizes)) == 1 or not (platform.tunes_ample_budgets and is_large):
        return sizes[0]

    def run_pass(size: int, values: Array, weight: Array) -> PyTree:
        if backward:
            return jax.grad(lambda *arguments: run(size, *arguments).sum(), (0, 1))(values, weight)
        return run(size, values, weight)

    candidates = {size: functools.partial(run_pass, size) for size in sizes}
    shapes = shape, (*fold_shape, unit_count, unit_count)
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return int(tuner.fastest(("circuit folds", backward), candidates, arguments, margin=0.05).value)


def _run_sum_layer(
    size: int,
    values: Float[Array, "fold arity batch unit"],
    weight: Float[Array, "fold arity unit unit"],
) -> Float[Array, "fold batch unit"]:
    semiring = ScaledSumProduct("highest", values.dtype, is_counting=False, is_reverse_only=False)

    def apply_layer(values: Array, weight: Array) -> Array:
        inputs = ScaledValues(values, values[..., 0] * 0)
        return CP()(semiring, {"weight": weight}, inputs).values  # ty: ignore[invalid-argument-type, missing-attribute]

    run = chunk(apply_layer, size=size, check=False) if size < len(values) else apply_layer
    return run(values, weight)


def _run_chains(
    size: int, values: Float[Array, "node batch unit"], weight: Float[Array, "node unit unit"]
) -> Float[Array, "chain batch unit"]:
    """Run the tree pass on parallel chains of depth `_TIMED_TREE_DEPTH`."""
    nodes, width = np.arange(len(values), dtype=np.int32), len(values) // _TIMED_TREE_DEPTH
    children = np.where(nodes < width, PADDING, nodes - width)[:, None]
    recurrence = Recurrence(children, (width,) * _TIMED_TREE_DEPTH, nodes[-width:])
    inputs = ScaledValues(values, values[..., 0] * 0)
    return run_tree_pass(recurrence, inputs, weight, "highest", size).values


def _estimate_row_bytes(plan: FoldPlan, itemsize: int, row_width: int) -> int:
    """Count the top segment and one patch."""
    patch_activations = plan.patch.activations if plan.patch else 0
    return itemsize * (plan.top.activations + patch_activations + row_width)


def _find_even_tile(length: int, max_size: int) -> int:
    """Return a size near `max_size` whose last tile overlaps the previous one little."""
    sizes = range(min(max_size, length), min(max_size, length) // 3, -1)
    return min(sizes, key=lambda size: max(-length % size, length // 32), default=1)
