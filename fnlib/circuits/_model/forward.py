"""The forward pass: any fold plan, in any semiring."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact, PyTree, Real

from fnlib.chunking import chunk
from fnlib.circuits._model.fold_plan import FoldPlan, InputStage, LayerStage, Segment, Stage, Wiring
from fnlib.circuits._model.indexing import take
from fnlib.circuits._model.recurrence import run_recurrence
from fnlib.circuits._model.sharding import gather_shards, get_local_shard
from fnlib.circuits._model.tree_pass import compact_indices, is_forest, run_tree_pass
from fnlib.circuits._nodes.inputs import Weights
from fnlib.circuits._nodes.layers import CPTransposed, Product
from fnlib.circuits._nodes.scaled import ScaledSumProduct, ScaledValues, TermwiseSumProduct
from fnlib.circuits._nodes.semirings import LOG_FACTOR, Semiring

type Values = Inexact[Array, "slot batch unit"] | ScaledValues


def run_forward_pass(
    plan: FoldPlan,
    weights: Sequence[Weights],
    semiring: Semiring,
    x: Real[Array, "batch variable"],
    tile: int,
) -> Inexact[Array, "batch output"]:
    """Return the logarithms of the circuit's outputs.

    Args:
        plan: The fold plan. A sharded plan must run inside `shard_map`.
        weights: This device's shard of each stage's parameters.
        semiring: The arithmetic.
        x: Valid data: integers, or floats with NaN for unobserved values.
        tile: The number of patches, or of nodes of a deep tree, to evaluate at a time.
    """
    root = compute_root_values(plan, weights, semiring, x, tile)
    return root.to_log() if isinstance(root, ScaledValues) else root


def compute_root_values(
    plan: FoldPlan,
    weights: Sequence[Weights],
    semiring: Semiring,
    x: Real[Array, "batch variable"],
    tile: int,
) -> Inexact[Array, "batch output"] | ScaledValues:
    """Return the circuit's outputs as `semiring` represents them. See `run_forward_pass`."""
    split, patch_results = len(weights) - len(plan.top.stages), None
    if plan.patch:
        sharded = plan.shard_count > 1
        variables = get_local_shard(plan.patch.variables, sharded)
        run_patches = jax.vmap(functools.partial(_run_segment, plan.patch, semiring, tile, None))
        if len(variables) > tile:
            run_patches = chunk(run_patches, size=tile, check=False)
        patch_results = jax.tree.map(
            lambda values: lax.collapse(gather_shards(values, sharded), 0, 2),
            run_patches(tuple(weights[:split]), x.T[variables]),
        )
    top_x = x.T[plan.top.variables]
    root = _run_segment(plan.top, semiring, tile, patch_results, weights[split:], top_x)
    return jax.tree.map(lambda array: array[0], root)


def promote_to_float32(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which parameters of `dtype` are normalized and logarithms are summed."""
    return jnp.promote_types(dtype, jnp.float32)


def pad_parameters(stage: Stage, stored: Weights, fill_value: float = -math.inf) -> Weights:
    """Return one patch's parameters in at least float32, each with a leading fold axis."""
    weights = {
        name: array.astype(promote_to_float32(array.dtype)) for name, array in stored.items()
    }
    for name, parameter in stage.parameters.items():
        if parameter.slots is not None:
            weights[name] = take(weights[name], parameter.slots, fill_value)
    return weights


def _run_segment(
    segment: Segment,
    semiring: Semiring,
    tile: int,
    patch_results: Values | None,
    weights: Sequence[Weights],
    x: Real[Array, "variable batch"],
) -> Values:
    outputs, is_counting = [patch_results], getattr(semiring, "is_counting", False)
    semirings = _select_stage_semirings(segment, semiring)
    for stage, stage_semiring, stored in zip(segment.stages, semirings, weights, strict=True):
        # A patch is never split among devices.
        sharded = stage.sharded and stage.nodes.ndim == 1
        if LOG_FACTOR in stored and isinstance(stage_semiring, ScaledSumProduct):
            stage_semiring = TermwiseSumProduct(stage_semiring.is_counting)
        if isinstance(stage, InputStage):
            evaluate = jax.vmap(functools.partial(stage_semiring.input, stage.operation))
            columns = get_local_shard(take(x, stage.columns), sharded)
            values = evaluate(
                pad_parameters(stage, stored, 0 if is_counting else -math.inf), columns
            )
        else:
            padded = pad_parameters(stage, stored, 0 if is_counting else semiring.zero_weight)
            values = _run_layer_stage(stage, stage_semiring, padded, outputs, sharded, tile)
        outputs.append(jax.tree.map(functools.partial(gather_shards, is_sharded=sharded), values))
    results = _gather_inputs(outputs, segment.results, semiring)
    return jax.tree.map(lambda array: array[:, 0], results)


def _select_stage_semirings(segment: Segment, semiring: Semiring) -> list[Semiring]:
    """Keep bare products of input nodes in the log domain, as they may have many factors."""
    semirings = [semiring] * len(segment.stages)
    if not isinstance(semiring, ScaledSumProduct):
        return semirings
    eligible: set[int] = set()
    for index, stage in enumerate(segment.stages):
        if isinstance(stage, InputStage):
            eligible.add(index)
            continue
        sources = {source - 1 for source, _ in stage.wiring.sources}
        if isinstance(stage.operation, Product) and sources <= eligible:
            eligible.add(index)
            for log_index in (index, *sources):
                semirings[log_index] = TermwiseSumProduct(semiring.is_counting)
    return semirings


def _run_layer_stage(
    stage: LayerStage,
    semiring: Semiring,
    weights: Weights,
    outputs: Sequence[Values | None],
    sharded: bool,
    tile: int,
) -> Values:
    layer, recurrence = stage.operation, stage.recurrence

    def apply_layer(weights: Weights, outputs: PyTree) -> Values:
        inputs = _gather_inputs(outputs, stage.wiring, semiring, layer.neutral(semiring) or 0)
        if recurrence:
            return run_recurrence(recurrence, functools.partial(layer, semiring), weights, inputs)
        return layer(semiring, weights, jax.tree.map(lambda a: get_local_shard(a, sharded), inputs))

    is_scaled_sum = isinstance(layer, CPTransposed) and isinstance(semiring, ScaledSumProduct)
    if not (is_scaled_sum and recurrence and is_forest(recurrence)):
        return apply_layer(weights, outputs)

    def apply_tree_pass(weights: Weights, outputs: PyTree) -> Values:
        wiring = stage.wiring._replace(slots=compact_indices(stage.wiring.slots))
        inputs = jax.vmap(semiring.product)(_gather_inputs(outputs, wiring, semiring))
        matrices = semiring.normalize_weights(weights["weight"]).astype(semiring.dtype)
        return run_tree_pass(recurrence, inputs, matrices, semiring.precision, tile)

    if semiring.is_reverse_only:
        return apply_tree_pass(weights, outputs)
    differentiable = jax.custom_jvp(apply_tree_pass)
    differentiable.defjvp(functools.partial(jax.jvp, apply_layer))
    return differentiable(weights, outputs)


def _gather_inputs(
    outputs: Sequence[Values | None], wiring: Wiring, semiring: Semiring, log_fill_value: float = 0
) -> PyTree[Array, "fold arity batch ..."]:
    """Gather each fold's inputs, with the probability `exp(log_fill_value)` as padding."""
    # Padding with the operation's identity element means that layers need no mask.
    parts = [jax.tree.map(lambda a, s=slots: a[s], outputs[i]) for i, slots in wiring.sources]
    fill_values = log_fill_value
    if isinstance(semiring, ScaledSumProduct):
        parts = [p if isinstance(p, ScaledValues) else semiring.from_log(p) for p in parts]
        fill_values = ScaledValues(1, log_fill_value)  # ty: ignore[invalid-argument-type]

    def gather_field(fill_value: float, *arrays: Array) -> Array:
        return take(jnp.concatenate(arrays), wiring.slots, fill_value)

    return jax.tree.map(gather_field, fill_values, *parts)
