"""Each variable's posterior: the mixture of its input units, weighted by their flows."""

import abc
import functools
from collections.abc import Mapping
from typing import ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from fnlib.circuits._data.categories import decode_numbers, get_category_values
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.flows import LeafFlows, get_flow_width, run_flow_pass
from fnlib.circuits._model.fold_plan import FoldPlan
from fnlib.circuits._model.forward import promote_to_float32
from fnlib.circuits._model.indexing import sum_into
from fnlib.circuits._model.sharding import gather_shards, sum_over_shards
from fnlib.circuits._nodes.inputs import Weights
from fnlib.circuits._nodes.logspace import compute_max_shift
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian
from fnlib.circuits._nodes.semirings import LOG_LIKELIHOOD, SumProduct, split_evidence
from fnlib.circuits._nodes.warped_gaussian import compute_warped_moments
from fnlib.circuits._queries.batching import Query, Rows

type Points = Float[Array, "batch variable"]
type Leaves = Mapping[int, LeafFlows]


class Expectation(Query):
    """Returns each row's log-probability, followed by the result of `compute_result`."""

    semiring: SumProduct
    backward: ClassVar[bool] = True

    def get_row_width(self, circuit: Circuit) -> int:
        network = circuit.plan.network
        table_count = len(network.state_counts) + sum(not node.inputs for node in network.nodes)
        return get_flow_width(circuit.plan) + table_count * int(network.state_counts.max())

    def __call__(self, circuit: Circuit, rows: Rows, tile: int) -> tuple[Array, PyTree]:
        x = jnp.asarray(rows.values, promote_to_float32(circuit.dtype))
        flows = run_flow_pass(circuit, self.semiring, x, rows.extras, tile)
        return flows.evidence, self.compute_result(circuit, x, flows.leaves)

    @abc.abstractmethod
    def compute_result(self, circuit: Circuit, x: Points, leaves: Leaves) -> PyTree: ...


@final
class Marginals(Expectation):
    def compute_result(self, circuit: Circuit, x: Points, leaves: Leaves) -> Array:
        return compute_marginals(circuit, x, leaves)


@final
class MeanAndVariance(Expectation):
    def get_row_width(self, circuit: Circuit) -> int:
        return get_flow_width(circuit.plan)

    def compute_result(self, circuit: Circuit, x: Points, leaves: Leaves) -> tuple[Points, Points]:
        mean, variance = _compute_moments(circuit, x, leaves)
        is_discrete, missing_mask = circuit.plan.network.state_counts > 0, jnp.isnan(x)
        is_text = np.isnan(get_category_values(circuit)[:, 0]) & is_discrete
        mean = jnp.where(missing_mask, mean, decode_numbers(circuit, x))
        variance = jnp.where(missing_mask, variance, 0)
        return jnp.where(is_text, jnp.nan, mean), jnp.where(is_text, jnp.nan, variance)


@final
class Imputation(Expectation):
    """Returns the completed rows, and a mask of the values that were missing."""

    def compute_result(self, circuit: Circuit, x: Points, leaves: Leaves) -> tuple[Points, Points]:
        state_counts, missing_mask = circuit.plan.network.state_counts, jnp.isnan(x)
        estimate = jnp.zeros_like(x)
        if state_counts.any():
            estimate = compute_marginals(circuit, x, leaves).argmax(-1).astype(x.dtype)
        if not state_counts.all():
            real_leaves = {i: group for i, group in leaves.items() if group.family.states is None}
            mean, _ = _compute_moments(circuit, x, real_leaves)
            estimate = jnp.where(state_counts > 0, estimate, mean)
        return jnp.where(missing_mask, estimate, x), missing_mask.astype(x.dtype)


def compute_marginals(
    circuit: Circuit, x: Points, leaves: Leaves
) -> Float[Array, "batch variable category"]:
    state_counts, terms = circuit.plan.network.state_counts, {}
    for index, group in leaves.items():
        if group.family.states is not None:
            weights, evidence = split_evidence(group.weights)
            tables, flows, likelihood = (
                jnp.exp(jax.vmap(group.family.log_table)(weights)),
                group.flows,
                1,
            )
            if evidence:
                likelihood, normalizer = _scale_likelihood(evidence, tables)
                flows = flows / normalizer
            term = likelihood * jnp.einsum("lbu,lcu->lbc", flows, tables, precision="highest")
            padding = state_counts.max() - group.family.states
            terms[index] = jnp.pad(term, [(0, 0), (0, 0), (0, padding)])
    posterior = sum_by_variable(circuit.plan, terms).swapaxes(0, 1)
    one_hot = (x[..., None] == np.arange(state_counts.max())).astype(x.dtype)
    marginals = jnp.where(jnp.isnan(x)[..., None], posterior, one_hot)
    return jnp.where(state_counts[:, None] > 0, marginals, jnp.nan)


def _compute_moments(circuit: Circuit, x: Points, leaves: Leaves) -> tuple[Points, Points]:
    def average(values: Mapping[int, Float[Array, "leaf *variable #batch unit"] | float]) -> Array:
        terms = {index: average_units(group, values[index]) for index, group in leaves.items()}
        return sum_by_variable(circuit.plan, terms)

    moments = {index: _compute_unit_moments(circuit, x, group) for index, group in leaves.items()}
    # Flows sum to one only up to rounding, which a large mean would amplify.
    mass = average(dict.fromkeys(leaves, 1.0))
    mean = average({index: means for index, (means, _) in moments.items()}) / mass
    squares = {
        index: variances + (means - mean[leaves[index].variables][..., None]) ** 2
        for index, (means, variances) in moments.items()
    }
    return mean.T, (average(squares) / mass).T


def average_units(
    leaves: LeafFlows, values: Float[Array, "leaf *variable #batch unit"] | float
) -> Float[Array, "leaf *variable batch"]:
    """Sum `values` over the units of each leaf, weighted by their flows."""
    flows = leaves.flows[:, None] if leaves.family.is_multivariate else leaves.flows
    sums = jnp.where(flows > 0, flows * values, 0).sum(-1)
    return jnp.broadcast_to(sums, (*leaves.variables.shape, sums.shape[-1]))


def _scale_likelihood(
    evidence: Weights, tables: Float[Array, "leaf state unit"]
) -> tuple[Float[Array, "leaf batch state"], Float[Array, "leaf batch unit"]]:
    """Return soft evidence with a maximum of one, and its positive expectation under each unit."""
    likelihood = jnp.exp(evidence[LOG_LIKELIHOOD] - compute_max_shift(evidence[LOG_LIKELIHOOD], -1))
    expectation = jnp.matmul(likelihood, tables, precision="highest")
    return likelihood, jnp.where(expectation > 0, expectation, 1)


def _compute_unit_moments(circuit: Circuit, x: Points, leaves: LeafFlows) -> tuple[Array, Array]:
    """Return means and variances of the shape `(leaf, *variable, batch or 1, unit)`."""
    family, (weights, evidence) = leaves.family, split_evidence(leaves.weights)
    if isinstance(family, MultivariateGaussian):
        compute = functools.partial(_compute_conditional_moments, family)
        return jax.vmap(compute)(weights, x.T[leaves.variables], leaves.flows)
    if family.states is None:
        mean, variance = jax.vmap(family.moments)(weights)
        return mean[:, None], variance[:, None]
    table = jnp.exp(jax.vmap(family.log_table)(weights))
    values = jnp.asarray(get_category_values(circuit)[:, : family.states], table.dtype)
    # A padded category has probability zero, and may have the value NaN.
    values = jnp.where(table > 0, values[leaves.variables, :, None], 0)[:, None]
    posterior = table[:, None]
    if evidence:
        likelihood, normalizer = _scale_likelihood(evidence, table)
        posterior = posterior * likelihood[..., None] / normalizer[:, :, None]
    mean = (posterior * values).sum(2)
    return mean, (posterior * (values - mean[:, :, None]) ** 2).sum(2)


def _compute_conditional_moments(
    family: MultivariateGaussian,
    weights: Weights,
    x: Float[Array, "variable batch"],
    flows: Float[Array, "batch unit"],
) -> tuple[Float[Array, "variable batch unit"], Float[Array, "variable batch unit"]]:
    conditionals = family.compute_conditionals(weights, x)
    if family.is_plain:
        return conditionals["mean"], jnp.exp(2 * conditionals["log_scale"])

    def integrate_variable(inputs: PyTree) -> tuple[Array, Array]:
        warp, parameters, x = inputs
        # A smaller flow does not change a moment by as much as its rounding error.
        is_needed = jnp.isnan(x)[:, None] & (flows > jnp.finfo(x.dtype).eps ** 2)
        return compute_warped_moments(warp, parameters, is_needed)

    return lax.map(integrate_variable, (family.get_warps(x.dtype), conditionals, x))


def sum_by_variable(
    plan: FoldPlan, terms: Mapping[int, Float[Array, "leaf ..."]]
) -> Float[Array, "variable ..."]:
    """Sum the terms of this device's leaves, by stage index, over each variable and all devices."""
    totals = []
    for index, term in terms.items():
        stage = plan.input_stages[index]
        term = gather_shards(term, True) if stage.sharded else sum_over_shards(plan, term)
        term = lax.collapse(term, 0, 2) if stage.operation.is_multivariate else term
        variables = plan.get_variables(stage).ravel()
        totals.append(sum_into(term, variables, plan.network.graph.variables))
    return functools.reduce(jnp.add, totals)
