"""Soft evidence: a likelihood for each category of a variable, in place of its value.

The likelihood multiplies the variable's distribution in every input unit. `SoftEvidenceQuery`
attaches it to the parameters of the input stages, where any other query finds it.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from fnlib.circuits._data.categories import to_label
from fnlib.circuits._data.containers import Data, find_variables, is_traced
from fnlib.circuits._data.dataframes import to_named_columns
from fnlib.circuits._data.encoding import compute_dtype
from fnlib.circuits._model.circuit import Circuit, check_monotone, get_variables
from fnlib.circuits._model.fold_plan import InputStage
from fnlib.circuits._model.forward import pad_parameters
from fnlib.circuits._model.sharding import get_local_shard
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.circuits._nodes.inputs import Weights
from fnlib.circuits._nodes.logspace import log, log_matmul, max_matmul
from fnlib.circuits._nodes.semirings import LOG_FACTOR, LOG_LIKELIHOOD, MaxProduct
from fnlib.circuits._queries.batching import Extras, Query, Rows, map_rows

type Likelihoods = Mapping[Any, Data]
"""For some discrete columns, a non-negative weight for each category."""


def map_rows_with_evidence(
    query: Query,
    circuit: Circuit,
    x: Data,
    observed: Data | None,
    likelihoods: Likelihoods | None,
    budget: MemoryBudget,
    extras: Extras = lambda batch_shape: None,
) -> PyTree:
    """Call `map_rows`, with `likelihoods` as further evidence."""
    if likelihoods is None or (isinstance(likelihoods, Mapping) and not likelihoods):
        return map_rows(query, circuit, x, observed, budget, extras)

    def create_extras(batch_shape: tuple[int, ...]) -> PyTree:
        return extras(batch_shape), encode_likelihoods(circuit, likelihoods, batch_shape)

    semirings = jax.tree.leaves(query, is_leaf=lambda node: isinstance(node, MaxProduct))
    query = SoftEvidenceQuery(query, any(isinstance(node, MaxProduct) for node in semirings))
    return map_rows(query, circuit, x, observed, budget, create_extras)


def encode_likelihoods(
    circuit: Circuit, likelihoods: Likelihoods, batch_shape: tuple[int, ...]
) -> dict[int, Float[Any, "row state"]]:
    """Validate `likelihoods`, and return them by variable, with one row for each row of data."""
    check_monotone(circuit, "likelihoods")
    if not isinstance(likelihoods, Mapping):
        raise TypeError(f"likelihoods must map column names to weights, got {likelihoods!r}.")
    variables, encoded = find_variables(circuit, likelihoods, "likelihoods"), {}
    for variable, (name, weights) in zip(variables, likelihoods.items(), strict=True):
        xp: Any = jnp if is_traced(weights) else np
        array = _to_weight_array(xp, circuit, variable, name, weights)
        is_valid = (array >= 0) & (array < np.inf)
        if xp is np and not is_valid.all():
            raise ValueError(
                f"likelihoods[{name!r}] must be finite and non-negative, got {array[~is_valid][0]}."
            )
        array = xp.where(is_valid, array, np.nan).astype(compute_dtype(circuit))
        try:
            array = xp.broadcast_to(array, (*batch_shape, array.shape[-1]))
        except ValueError:
            raise ValueError(
                f"likelihoods[{name!r}] has batch shape {array.shape[:-1]}, but the data has "
                f"{batch_shape}."
            ) from None
        encoded[variable] = array.reshape(math.prod(batch_shape), array.shape[-1])
    return encoded


@final
class SoftEvidenceQuery(Query):
    """Runs `query` with soft evidence. Its extras are those of `query`, and the likelihoods."""

    query: Query
    is_maximizing: bool = eqx.field(static=True, default=False)

    @property
    def backward(self) -> bool:  # ty: ignore[incompatible-property-override]
        return self.query.backward

    @property
    def needs_logarithms(self) -> bool:  # ty: ignore[incompatible-property-override]
        return self.query.needs_logarithms

    def get_row_width(self, circuit: Circuit) -> int:
        network = circuit.plan.network
        leaves = (node for node in network.nodes if not node.inputs)
        state_count = int(network.state_counts.max())
        return self.query.get_row_width(circuit) + sum(
            state_count + n.signature.units for n in leaves
        )

    def __call__(self, circuit: Circuit, rows: Rows, tile: int) -> PyTree:
        (extras, likelihoods), weights = rows.extras, list(circuit.weights)
        for index, stage in circuit.plan.input_stages.items():
            if np.isin(circuit.plan.get_variables(stage), list(likelihoods)).any():
                evidence = self._evaluate_stage(
                    circuit, stage, weights[index], rows.values, likelihoods
                )
                weights[index] = weights[index] | evidence
        return self.query(circuit.with_weights(weights), Rows(rows.values, extras), tile)

    def _evaluate_stage(
        self, circuit: Circuit, stage: InputStage, stored: Weights, x: Any, likelihoods: PyTree
    ) -> Weights:
        family, state_count = stage.operation, stage.operation.states or 0
        variables = circuit.plan.get_variables(stage)
        used = [variable for variable in likelihoods if variable in variables]
        tables = [
            jnp.pad(likelihoods[v], [(0, 0), (0, state_count - likelihoods[v].shape[1])])
            for v in used
        ]
        tables = log(jnp.stack([jnp.ones_like(tables[0]), *tables]))
        sources = np.zeros(circuit.graph.variables, np.int32)
        sources[used] = 1 + np.arange(len(used))
        local = get_local_shard(variables, stage.sharded)
        log_likelihood = tables[jnp.asarray(sources)[local]]

        def compute_log_factor(weights: Weights, log_likelihood: Array, x: Array) -> Array:
            table, is_missing = family.log_table(weights), jnp.isnan(x)[:, None]
            if self.is_maximizing:
                eliminated = max_matmul(log_likelihood, table) - table.max(0)
            else:
                eliminated = log_matmul(log_likelihood, table)
            codes = jnp.where(is_missing, 0, x[:, None]).astype(jnp.int32)
            return jnp.where(is_missing, eliminated, jnp.take_along_axis(log_likelihood, codes, 1))

        def evaluate_patch(stored: Weights, log_likelihood: Array, x: Array) -> Array:
            return jax.vmap(compute_log_factor)(pad_parameters(stage, stored), log_likelihood, x)

        evaluate = jax.vmap(evaluate_patch) if stage.nodes.ndim > 1 else evaluate_patch
        log_factor = evaluate(stored, log_likelihood, lax.stop_gradient(jnp.asarray(x)).T[local])
        return {LOG_FACTOR: log_factor, LOG_LIKELIHOOD: log_likelihood}


def _to_weight_array(
    xp: Any, circuit: Circuit, variable: int, name: Hashable, weights: Data
) -> Any:
    """Return `weights` as an array whose last axis follows the variable's categories."""
    state_count = int(circuit.plan.network.state_counts[variable])
    if not state_count:
        raise ValueError(f"likelihoods must name discrete columns, got the real column {name!r}.")
    labels = get_variables(circuit)[variable].categories or tuple(range(state_count))
    if isinstance(weights, Mapping):
        columns = {to_label(label): xp.asarray(weight, float) for label, weight in weights.items()}
    elif xp is np and (named := to_named_columns(weights)):
        columns = {to_label(n): np.asarray(named.read_column(n).values, float) for n in named.names}
    else:
        array = xp.asarray(weights, float)
        if array.shape[-1:] != (state_count,):
            raise ValueError(
                f"likelihoods[{name!r}] must end in an axis of {state_count} categories, got shape "
                f"{array.shape}."
            )
        return array
    if unknown := [label for label in columns if label not in labels]:
        raise ValueError(
            f"likelihoods[{name!r}] has the label {unknown[0]!r}. Expected one of {labels[:20]}."
        )
    return xp.stack(xp.broadcast_arrays(*(columns.get(label, 0.0) for label in labels)), -1)
