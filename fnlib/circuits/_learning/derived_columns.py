"""Categorical columns that are functions of another column, such as a zone's borough.

A latent variable can represent such a function only with one state for each value. The search
therefore omits these columns, and the final circuit conditions each directly on its parent.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from fnlib.circuits._graphs.regions import RegionGraph
from fnlib.circuits._learning.trials import WeightedRows
from fnlib.circuits._model.build import assemble_circuit
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.layer_graph import LayerGraphBuilder
from fnlib.circuits._model.parameters import NodeWeights
from fnlib.circuits._nodes.discrete import Bernoulli, Categorical
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import CPTransposed

# A parent has one unit for each of its values, so its parameters are quadratic in their number.
_MAX_PARENT_STATE_COUNT = 512
# Each pair of columns is tested, first on a few rows.
_MAX_COLUMN_COUNT, _SCREENING_ROW_COUNT = 256, 512
# A parent must remove all but this fraction of the errors of predicting the most frequent value.
_MAX_RELATIVE_ERROR = 0.02
# With fewer errors to remove, a function could hold by chance.
_MIN_BASE_ERROR_COUNT = 20
# A value of the parent that occurs in one row is no evidence of a function.
_MAX_SINGLETON_FRACTION = 0.25
# The pseudocount of each value of a parent, which is spread like the derived column.
_SMOOTHING = 0.01
# Negligible but finite, as weight decay requires.
_MISMATCH_LOGIT = -50.0


class DerivedColumn(NamedTuple):
    variable: int
    parent: int
    log_table: Float[np.ndarray, "state parent_state"]


def find_derived_columns(
    families: Sequence[Input], requested: Sequence[Input | None], data: WeightedRows
) -> list[DerivedColumn]:
    """Return the columns that another column determines in almost all rows. No parent is derived.

    A column with a `requested` family is derived only if that family is `Categorical`.
    """
    state_counts = {
        variable: family.states
        for variable, family in enumerate(families)
        if isinstance(family, Bernoulli | Categorical)
        and 1 < family.states <= _MAX_PARENT_STATE_COUNT
    }
    if len(state_counts) > _MAX_COLUMN_COUNT:
        return []
    sample = data.select(slice(None, None, max(1, len(data.rows) // _SCREENING_ROW_COUNT)))

    def derive_column(variable: int, parent: int) -> DerivedColumn | None:
        shape = state_counts[variable], state_counts[parent]
        counts, _ = _count_pairs(sample, variable, parent, shape)
        if _count_errors(counts) > 5 * _MAX_RELATIVE_ERROR * _count_errors(counts.sum(1)):
            return None
        table = _fit_function(*_count_pairs(data, variable, parent, shape))
        return None if table is None else DerivedColumn(variable, parent, np.log(table))

    parents, derived = [], []
    for variable in sorted(state_counts, key=lambda variable: -state_counts[variable]):
        candidates = parents if isinstance(requested[variable], Categorical | None) else []
        if column := next(filter(None, (derive_column(variable, p) for p in candidates)), None):
            derived.append(column)
        else:
            parents.append(variable)
    return derived


def _count_pairs(
    data: WeightedRows, variable: int, parent: int, shape: tuple[int, int]
) -> tuple[Float[np.ndarray, "state parent_state"], Float[np.ndarray, " state"]]:
    """Return the joint counts, and the counts of `variable` in the rows that lack `parent`."""
    is_observed = ~np.isnan(data.rows[:, variable])
    values, parents = data.rows[:, variable][is_observed], data.rows[:, parent][is_observed]
    cells = values.astype(int) * (shape[1] + 1) + np.nan_to_num(parents, nan=shape[1]).astype(int)
    weights = None if data.weights is None else data.weights[is_observed]
    counts = np.bincount(cells, weights, shape[0] * (shape[1] + 1)).reshape(shape[0], -1)
    return counts[:, :-1], counts[:, -1]


def _count_errors(counts: Float[np.ndarray, "state *parent_state"]) -> float:
    """Return the number of rows that lack the most frequent state of their column of `counts`."""
    return float(counts.sum() - counts.max(0).sum())


def _fit_function(
    counts: Float[np.ndarray, "state parent_state"], unpaired_counts: Float[np.ndarray, " state"]
) -> Float[np.ndarray, "state parent_state"] | None:
    """Return the smoothed counts, or None unless the parent would predict held-out rows."""
    totals, parent_totals, row_count = counts.sum(1) + unpaired_counts, counts.sum(0), counts.sum()
    repeated = counts[:, parent_totals >= 2]
    if (
        row_count < 2 * unpaired_counts.sum()
        or repeated.sum() < (1 - _MAX_SINGLETON_FRACTION) * row_count
        or _count_errors(repeated.sum(1)) < _MIN_BASE_ERROR_COUNT
    ):
        return None
    table = counts + _SMOOTHING * (totals[:, None] + 1) / (totals + 1).sum()
    # The rows without a parent are distributed over its values as in a step of EM.
    posterior = table / table.sum(0) * (parent_totals + _SMOOTHING)
    table += unpaired_counts[:, None] * posterior / posterior.sum(1, keepdims=True)
    # The search sees only the parent, so its observed values must represent all rows.
    distance = np.abs(counts.sum(1) / row_count - totals / totals.sum()).sum() / 2
    relative_error = _count_errors(table) / _count_errors(totals)
    return table if max(distance, relative_error) <= _MAX_RELATIVE_ERROR else None


def attach_derived_columns(
    circuit: Circuit, variables: Sequence[int], derived: Sequence[DerivedColumn], template: Circuit
) -> Circuit:
    """Extend `circuit`, whose variables are `variables` of `template`, by the `derived` columns.

    Each input of a parent becomes a sum over the parent's values, with the same probabilities.
    """
    network, children = circuit.plan.network, {variable: [] for variable in variables}
    for column in derived:
        children[column.parent].append(column)

    def extend_scope(scope: Sequence[int]) -> tuple[int, ...]:
        parents = [variables[index] for index in scope]
        return *parents, *(column.variable for parent in parents for column in children[parent])

    regions = [r._replace(variables=extend_scope(r.variables)) for r in network.graph.regions]
    builder = LayerGraphBuilder(RegionGraph(template.graph.shape, tuple(regions)))
    weights: list[NodeWeights] = []

    def add_table(region: int, variable: int, log_table: np.ndarray) -> int:
        weights.append({"logits": log_table})
        return builder.input(Categorical(len(log_table)), region, variable, log_table.shape[1])

    indices = []
    for node, arrays in zip(network.nodes, circuit.node_weights(), strict=True):
        (operation_index, _, _, unit_count), region = node.signature, node.region
        operation, scope = network.operations[operation_index], extend_scope(node.variables)
        if not isinstance(operation, Input):
            sources = [indices[source] for source in node.inputs]
            indices.append(builder.layer(operation, region, sources, unit_count))
        elif len(scope) == len(node.variables):
            variable = scope if operation.is_multivariate else scope[0]
            indices.append(builder.input(operation, region, variable, unit_count))
        else:
            arrays = {"weight": np.asarray(operation.log_table(jax.device_put(arrays)))}
            sources = [
                add_table(region, scope[0], _MISMATCH_LOGIT * (1 - np.eye(len(arrays["weight"]))))
            ]
            sources += [add_table(region, c.variable, c.log_table) for c in children[scope[0]]]
            indices.append(builder.layer(CPTransposed(), region, sources, unit_count))
        weights.append(arrays)
    return assemble_circuit(
        builder.finish(), lambda node, name: weights[node][name], template, None, circuit.dtype
    )
