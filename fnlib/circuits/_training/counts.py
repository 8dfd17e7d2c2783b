"""The expectation step: the expected usage of every part of a circuit by one batch."""

from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PyTree

from fnlib.chunking import Sum
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.flows import LeafFlows, get_flow_width, run_flow_pass
from fnlib.circuits._model.forward import promote_to_float32
from fnlib.circuits._model.hmm import dispatch_on_model
from fnlib.circuits._model.sharding import (
    DATA_AXIS,
    FOLD_AXIS,
    get_data_shard_count,
    get_weight_specs,
)
from fnlib.circuits._nodes.discrete import Categorical
from fnlib.circuits._nodes.inputs import Statistics
from fnlib.circuits._nodes.semirings import Semiring
from fnlib.circuits._queries.batching import Query, Rows, run_in_tiles, run_on_devices
from fnlib.circuits._training.steps import Batch, Objective, weight_rows

type StageCounts = tuple[PyTree, ...]
"""Per stage: a count for each weight or, for input nodes, statistics and each unit's total flow."""


@dispatch_on_model
def compute_expected_counts(
    circuit: Circuit, objective: Objective, batch: Batch
) -> tuple[Float[Array, ""], StageCounts]:
    """Return the batch's total log-likelihood and its counts. `circuit` holds `Counts`."""
    return _sum_counts(_CountQuery(objective.semiring), circuit, objective, batch)


def compute_prior_counts(
    circuit: Circuit, objective: Objective, batch: Batch
) -> tuple[Float[Array, ""], StageCounts]:
    """Return the counts of one row drawn from `circuit`, with the class frequencies of `batch`.

    Input nodes have no statistics. The first result is about zero, or NaN after an underflow.
    """
    shard_count = get_data_shard_count(circuit.mesh)
    is_label = batch.labels[:, None] == jnp.arange(circuit.outputs)
    weights = is_label.sum(0) if batch.weights is None else batch.weights @ is_label
    weights = jnp.tile(weights / (is_label.sum() * shard_count), shard_count)
    labels = jnp.tile(jnp.arange(circuit.outputs), shard_count)
    rows = jnp.full((len(labels), circuit.graph.variables), jnp.nan, circuit.dtype)
    query = _CountQuery(objective.semiring, is_prior=True)
    return _sum_counts(query, circuit, objective, Batch(rows, labels, weights))


def _sum_counts(
    query: Query, circuit: Circuit, objective: Objective, batch: Batch
) -> tuple[Float[Array, ""], StageCounts]:
    tiling = query.choose_tiling(circuit, len(batch.rows), objective.budget)

    def run_local(query: Query, circuit: Circuit, rows: Rows) -> tuple[Array, StageCounts]:
        total, counts = run_in_tiles(tiling, Sum, query, circuit, rows)
        if circuit.mesh is None:
            return total, counts
        axes = (DATA_AXIS if s.sharded else (DATA_AXIS, FOLD_AXIS) for s in circuit.plan.stages)
        return lax.psum(total, DATA_AXIS), tuple(map(lax.psum, counts, axes))

    specs = PartitionSpec(), get_weight_specs(circuit.plan)
    return run_on_devices(
        run_local, specs, query, circuit, Rows(batch.rows, (batch.labels, batch.weights))
    )


@final
class _CountQuery(Query):
    """This query sums over the rows, whose extras are their labels and weights."""

    semiring: Semiring
    is_prior: bool = eqx.field(static=True, default=False)
    backward: ClassVar[bool] = True

    def get_row_width(self, circuit: Circuit) -> int:
        return get_flow_width(circuit.plan)

    def __call__(self, circuit: Circuit, rows: Rows, tile: int) -> tuple[Array, StageCounts]:
        x, (labels, weights) = jnp.asarray(rows.values), rows.extras
        is_label = labels[:, None] == jnp.arange(circuit.outputs)
        log_prior = jnp.where(is_label, 0.0, -jnp.inf)
        flows = run_flow_pass(circuit, self.semiring, x, log_prior, tile, weights)
        counts: dict[int, PyTree] = dict(flows.counts)
        for index, leaves in flows.leaves.items():
            folds = (-1, *circuit.plan.stages[index].nodes.shape[1:])
            counts[index] = jax.tree.map(
                lambda array, folds=folds: array.reshape(*folds, *array.shape[1:]),
                (None, leaves.flows.sum(1))
                if self.is_prior
                else compute_leaf_statistics(leaves, x),
            )
        # A padding row has the evidence -inf. If it underflows instead, the counts are NaN too.
        total = jnp.where(is_label.any(1) | jnp.isnan(flows.evidence), flows.evidence, 0)
        return weight_rows(total, weights).sum(), tuple(counts[index] for index in sorted(counts))


def compute_leaf_statistics(
    leaves: LeafFlows, x: Array
) -> tuple[Statistics, Float[Array, "leaf unit"]]:
    """An unobserved value has probability one under any parameters, so it contributes nothing."""
    dtype = promote_to_float32(leaves.flows.dtype)
    values, flows = x.T[leaves.variables].astype(dtype), leaves.flows
    if jnp.issubdtype(x.dtype, jnp.floating) and not leaves.family.is_multivariate:
        missing_mask = jnp.isnan(values)
        values = jnp.where(missing_mask, 0, values)
        flows = jnp.where(missing_mask[..., None], 0, flows)
    if isinstance(leaves.family, Categorical):
        statistics = jax.vmap(leaves.family.statistics)(leaves.weights, values, flows)
        return statistics, statistics["counts"].sum(1)
    flows = flows.astype(dtype)
    return jax.vmap(leaves.family.statistics)(leaves.weights, values, flows), flows.sum(1)
