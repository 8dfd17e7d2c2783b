"""The probability of an event that restricts some variables to sets of values."""

from collections.abc import Mapping
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.encoding import compute_dtype
from fnlib.circuits._data.events import (
    EMPTY_INTERVAL,
    Constraint,
    encode_event,
    intersect_events,
    is_value_set,
)
from fnlib.circuits._model.circuit import Circuit, check_monotone
from fnlib.circuits._model.fold_plan import InputStage
from fnlib.circuits._model.forward import pad_parameters
from fnlib.circuits._model.sharding import get_local_shard, ignore_ambient_mesh
from fnlib.circuits._nodes.inputs import Weights
from fnlib.circuits._nodes.logspace import log_sum_exp
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian
from fnlib.circuits._nodes.multivariate.rectangles import compute_rectangle_log_prob
from fnlib.circuits._nodes.semirings import LOG_FACTOR, LOG_LIKELIHOOD, SumProduct, split_evidence
from fnlib.circuits._queries.batching import Query, Rows
from fnlib.circuits._queries.likelihood import ValueQuery
from fnlib.circuits._queries.options import QueryOptions, run_conditional_query
from fnlib.circuits._queries.soft_evidence import Likelihoods


@ignore_ambient_mesh
def compute_probability(
    circuit: Circuit,
    event: Mapping[Any, Any],
    *,
    given: Data | None = None,
    likelihoods: Likelihoods | None = None,
    labels: Data | None = None,
    prior: Data | None = None,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
    mesh: Mesh | None = None,
) -> Float[Array, "*batch"]:
    """Compute the probability that every column of `event` has one of its listed values.

    The result is exact up to float32 rounding. The exception is an event on three or more variables
    of one `MultivariateGaussian`, whose integral has an absolute error of up to about 1e-4.

    >>> import jax, fnlib.circuits as fc
    >>> inputs = {"age": fc.Gaussian(), "class": fc.Categorical(3)}
    >>> circuit = fc.build(fc.linear_tree(2), inputs, fc.CP(), units=2, key=jax.random.key(0))
    >>> compute_probability(circuit, {"age": fc.Interval(0, None)}, given={"class": [1, 2]}).shape
    ()

    Args:
        circuit: The circuit.
        event: Maps column names, or indices if the circuit has no names, to a value, an `Interval`
            or a list of these.
        given: The condition: a mapping like `event`, or rows as in `log_prob`. The other arguments
            are as in `marginals`.

    Returns:
        A scalar, or one probability for each row of `given`.

    Raises:
        ValueError: If a column is unknown, a value does not suit its column, or the condition has
            probability zero.
    """
    check_monotone(circuit, "compute_probability")
    x, condition = {} if given is None else given, {}
    if isinstance(given, Mapping):
        x = {name: value for name, value in given.items() if not is_value_set(value)}
        sets = {name: value for name, value in given.items() if is_value_set(value)}
        condition = encode_event(circuit, sets, "given")
    joint = intersect_events(encode_event(circuit, event, "event"), condition)
    query = _EventQuery(ValueQuery(SumProduct(precision)), joint, condition)
    options = QueryOptions(None, likelihoods, labels, prior, budget, precision, mesh)
    return run_conditional_query(query, circuit, x, options)


@final
class _EventQuery(Query):
    """Returns each row's log-evidence, and the probability of `joint` given `condition`."""

    value: ValueQuery
    joint: dict[int, Constraint]
    condition: dict[int, Constraint]

    def get_row_width(self, circuit: Circuit) -> int:
        return 2 * circuit.plan.top.activations

    def __call__(self, circuit: Circuit, rows: Rows, tile: int) -> tuple[Array, Array]:
        x = jnp.asarray(rows.values, compute_dtype(circuit))

        def compute_log_mass(constraints: dict[int, Constraint]) -> Float[Array, " batch"]:
            values = self.value(_restrict_inputs(circuit, constraints, x), Rows(x), tile)
            return log_sum_exp(values.reshape(rows.extras.shape) + rows.extras, 1)

        joint, evidence = compute_log_mass(self.joint), compute_log_mass(self.condition)
        is_satisfied = jnp.ones(len(x), bool)
        for variable, constraint in self.joint.items():
            is_satisfied &= jnp.isnan(x[:, variable]) | _contains(constraint, x[:, variable])
        log_ratio = jnp.minimum(joint - jnp.where(evidence == -jnp.inf, 0, evidence), 0)
        return evidence, is_satisfied * jnp.exp(log_ratio)


def _contains(constraint: Any, x: Float[Array, " batch"]) -> Array:
    if constraint.dtype == bool:
        return jnp.asarray(constraint)[jnp.nan_to_num(x).astype(jnp.int32)]
    return ((x[:, None] >= constraint[:, 0]) & (x[:, None] <= constraint[:, 1])).any(1)


def _restrict_inputs(
    circuit: Circuit, constraints: Mapping[int, Constraint], x: Float[Array, "batch variable"]
) -> Circuit:
    """Multiply each input unit by its probability of the constraints on unobserved variables."""
    weights = list(circuit.weights)
    for index, stage in circuit.plan.input_stages.items():
        variables = circuit.plan.get_variables(stage)
        if used := {v: constraint for v, constraint in constraints.items() if v in variables}:
            log_factor = _evaluate_stage(circuit, stage, weights[index], used, x)
            weights[index] = weights[index] | {LOG_FACTOR: log_factor}
    return circuit.with_weights(weights)


def _evaluate_stage(
    circuit: Circuit, stage: InputStage, stored: Weights, constraints: Mapping[int, Any], x: Array
) -> Float[Array, "*patch fold batch unit"]:
    family, variables = stage.operation, circuit.plan.get_variables(stage)
    sources = np.full(circuit.graph.variables, -1, np.int32)
    sources[list(constraints)] = np.arange(len(constraints))
    length = family.states or max(map(len, constraints.values()))
    fill_value = False if family.states else EMPTY_INTERVAL[0]
    table = jnp.stack(
        [
            jnp.pad(c, [(0, length - len(c))] + [(0, 0)] * (c.ndim - 1), constant_values=fill_value)
            for c in constraints.values()
        ]
    )

    def evaluate_node(weights: Weights, source: Array, x: Array) -> Float[Array, "batch unit"]:
        (weights, evidence), constraint = split_evidence(weights), table[source]
        if isinstance(family, MultivariateGaussian):
            is_constrained = (sources[variables] >= 0).reshape(-1, variables.shape[-1]).any(0)
            positions = np.flatnonzero(is_constrained).tolist()
            return compute_rectangle_log_prob(
                family, positions, weights, x, constraint, source >= 0
            )
        if family.states:
            log_weights = jnp.where(constraint, evidence.get(LOG_LIKELIHOOD, 0.0), -jnp.inf)
            log_mass = log_sum_exp(log_weights[..., None] + family.log_table(weights), -2)
        else:
            log_mass = log_sum_exp(family.interval_log_prob(weights, *constraint.T), 0)
        is_active = (source >= 0) & jnp.isnan(x)[:, None]
        return jnp.where(is_active, log_mass, evidence.get(LOG_FACTOR, 0.0))

    def evaluate_patch(stored: Weights, *arguments: Array) -> Array:
        return jax.vmap(evaluate_node)(pad_parameters(stage, stored), *arguments)

    local = get_local_shard(variables, stage.sharded)
    evaluate = jax.vmap(evaluate_patch) if stage.nodes.ndim > 1 else evaluate_patch
    return evaluate(stored, jnp.asarray(sources)[local], x.T[local])
