"""The flow pass: for each row, the posterior probability of every input unit and sum edge.

A flow is the derivative of a row's log-probability with respect to a unit's logarithm, so one VJP
of the forward pass yields all of them. If devices share the folds, each computes a part.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Real

from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.fold_plan import FoldPlan
from fnlib.circuits._model.forward import pad_parameters, promote_to_float32, run_forward_pass
from fnlib.circuits._model.sharding import get_local_shard, zero_replicas
from fnlib.circuits._nodes.inputs import Input, Weights
from fnlib.circuits._nodes.logspace import log_sum_exp
from fnlib.circuits._nodes.scaled import ScaledSumProduct
from fnlib.circuits._nodes.semirings import ATTACHED, Semiring


class LeafFlows(NamedTuple):
    """The input nodes of one stage that this device holds."""

    family: Input
    weights: Weights
    variables: Int[Array, "leaf *variable"]
    flows: Float[Array, "leaf batch unit"]
    """In the semiring's compute dtype."""


class Flows(NamedTuple):
    evidence: Float[Array, " batch"]
    """Each row's log-probability."""
    leaves: dict[int, LeafFlows]
    """By stage index."""
    counts: dict[int, Weights]
    """By stage index, each sum edge's flow summed over the rows, if the semiring is counting."""


def run_flow_pass(
    circuit: Circuit,
    semiring: Semiring,
    x: Real[Array, "batch variable"],
    log_prior: Float[Array, "batch output"],
    tile: int,
    row_weights: Float[Array, " batch"] | None = None,
) -> Flows:
    """Compute the flows, times `row_weights`, of the mixture of the outputs by `log_prior`."""
    plan, dtype = circuit.plan, promote_to_float32(circuit.dtype)
    weights = jax.tree.map(lambda array: array.astype(dtype), circuit.weights)
    flow_dtype = semiring.dtype if isinstance(semiring, ScaledSumProduct) else dtype
    variables, probes = {}, {}
    for index, stage in plan.input_stages.items():
        variables[index] = jnp.asarray(get_local_shard(plan.get_variables(stage), stage.sharded))
        unit_count = plan.network.nodes[stage.nodes.flat[0]].signature.units
        fold_shape = variables[index].shape[: stage.nodes.ndim]
        probes[index] = jnp.zeros((*fold_shape, len(x), unit_count), flow_dtype)
    is_counting = getattr(semiring, "is_counting", False)
    counted = {i: arrays for i, arrays in enumerate(weights) if is_counting and i not in probes}

    def compute_evidence(probes: dict[int, Array], counted: dict[int, Weights]) -> Array:
        stages = [counted.get(index, arrays) for index, arrays in enumerate(weights)]
        outputs = run_forward_pass(plan, attach_arrays(stages, probes.get), semiring, x, tile)
        return log_sum_exp(outputs + log_prior.astype(dtype), 1)

    evidence, propagate = jax.vjp(compute_evidence, probes, counted)
    seeds = jnp.ones_like(evidence) if row_weights is None else row_weights.astype(evidence.dtype)
    flows, counts = propagate(zero_replicas(plan, seeds))
    leaves = {}
    for index, stage in plan.input_stages.items():
        pad = functools.partial(pad_parameters, stage)
        padded = (jax.vmap(pad) if stage.nodes.ndim > 1 else pad)(weights[index])
        flatten = functools.partial(
            lax.collapse, start_dimension=0, stop_dimension=stage.nodes.ndim
        )
        arrays = jax.tree.map(flatten, (padded, variables[index], flows[index]))
        leaves[index] = LeafFlows(stage.operation, *arrays)
    return Flows(evidence, leaves, counts)


def attach_arrays(
    weights: Sequence[Weights], get_array: Callable[[int], Array | None]
) -> list[Weights]:
    """Add `get_array(stage_index)` to each stage's weights, unless it is None."""
    pairs = ((arrays, get_array(index)) for index, arrays in enumerate(weights))
    return [arrays if extra is None else {**arrays, ATTACHED: extra} for arrays, extra in pairs]


def get_flow_width(plan: FoldPlan) -> int:
    """Return the number of values in one row's probes and flows on one device."""
    groups = plan.network.nodes_by_signature.items()
    unit_count = sum(
        signature.units * len(nodes) for signature, nodes in groups if not signature.arity
    )
    return 2 * unit_count // plan.shard_count
