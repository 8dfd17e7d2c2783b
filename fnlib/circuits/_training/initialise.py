"""Data-dependent initial parameters."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Real

from fnlib.circuits._data.containers import Data, adopt_column_names
from fnlib.circuits._data.encoding import Table, compute_dtype
from fnlib.circuits._graphs.arguments import to_seed_words
from fnlib.circuits._model.circuit import Circuit, check_monotone
from fnlib.circuits._model.hmm import dispatch_on_model
from fnlib.circuits._model.layer_graph import LayerGraph
from fnlib.circuits._model.parameters import NodeWeights
from fnlib.circuits._nodes.inputs import Input, Weights

SAMPLE_SIZE = 1024
"""The number of rows from which parameters are estimated."""
_MIN_OBSERVED_COUNT = 32
# The weight of a unit's own seed row in its initial distribution, if its family is univariate and
# if it is multivariate. A full covariance would absorb a small shift of the mean.
_SEED_ROW_WEIGHTS = 0.3, 0.7


@dispatch_on_model
def initialise(
    circuit: Circuit,
    data: Data,
    *,
    observed: Data | None = None,
    diagonal: float = 0.7,
    key: PRNGKeyArray,
) -> Circuit:
    """Set the parameters of `circuit` from `data`, whatever its scale, as a start for training.

    Unit `k` of every input is biased towards the same random row.

    Args:
        circuit: The circuit, whose parameters are ignored.
        data: Rows as in `log_prob`.
        observed: A mask for `data`, as in `log_prob`.
        diagonal: The weight that unit `k` of every sum gives to its input unit `k`. Near 1 the
            circuit starts as a mixture model, and near 0 it starts with local dependencies only.
        key: Selects the rows and draws the weights of the sums.

    Returns:
        A copy of `circuit`, which takes the column names of `data` if it has none.

    Raises:
        ValueError: If `diagonal` is outside [0, 1), or `data` is empty or invalid.
    """
    check_monotone(circuit, "initialise")
    if not 0 <= diagonal < 1:
        raise ValueError(f"diagonal must be at least 0 and less than 1, got {diagonal}.")
    circuit = adopt_column_names(circuit, data)
    table, network = Table(circuit, data, observed), circuit.plan.network
    if not len(table):
        raise ValueError("data must have at least one row, got 0.")
    rng = np.random.default_rng(np.asarray(to_seed_words(key)))
    rows = np.sort(rng.choice(len(table), SAMPLE_SIZE, replace=len(table) < SAMPLE_SIZE))
    x = rng.permutation(read_sample(table, rows)).astype(compute_dtype(circuit))
    weights: list[NodeWeights] = [{} for _ in network.nodes]
    for signature, nodes in network.nodes_by_signature.items():
        if isinstance(network.operations[signature.operation], Input):
            stacked = fit_input_nodes(network, nodes, signature.units, x)
        else:
            stacked = {
                name: _draw_sum_logits(rng, (len(nodes), *shape), diagonal)
                for name, shape in network.get_shapes(signature).items()
            }
        for index, node in enumerate(nodes):
            weights[node] = {name: array[index] for name, array in stacked.items()}
    return circuit.with_node_weights(weights)


def read_sample(table: Table, rows: Int[np.ndarray, " row"]) -> Real[np.ndarray, "row variable"]:
    """Read `rows`, and fill the columns that they rarely observe with values from other rows."""
    sample = table.read(rows)
    sparse_columns = np.flatnonzero((~np.isnan(sample)).sum(0) < _MIN_OBSERVED_COUNT).tolist()
    for batch_rows in table.split_rows() if len(table) > len(rows) else ():
        if not sparse_columns:
            break
        batch = table.read(batch_rows)
        for column in sparse_columns:
            values = batch[~np.isnan(batch[:, column]), column]
            gaps = np.flatnonzero(np.isnan(sample[:, column]))[: len(values)]
            sample[gaps, column] = values[: len(gaps)]
        sparse_columns = [column for column in sparse_columns if np.isnan(sample[:, column]).any()]
    return sample


def fit_input_nodes(
    network: LayerGraph, nodes: Sequence[int], unit_count: int, x: Float[np.ndarray, "row variable"]
) -> NodeWeights:
    """Fit `unit_count` units to `x` for each of `nodes`, which share a family, and stack them."""
    family = network.operations[network.nodes[nodes[0]].signature.operation]
    assert isinstance(family, Input)
    columns = x.T[np.array([network.nodes[node].variable for node in nodes])]
    shapes = family.shapes(unit_count)
    zeros = {name: np.zeros((len(nodes), *shape), x.dtype) for name, shape in shapes.items()}
    return jax.device_get(_fit_units(family, unit_count, zeros, columns))


def _draw_sum_logits(
    rng: np.random.Generator, shape: tuple[int, ...], diagonal: float
) -> np.ndarray:
    weights = rng.standard_exponential(shape, np.float32) + 0.01
    weights /= weights.sum(-2, keepdims=True)
    if shape[-2] == shape[-1]:
        weights = (1 - diagonal) * weights + diagonal * np.eye(shape[-1], dtype=np.float32)
    return np.log(weights)


@functools.partial(jax.jit, static_argnames="unit_count")
def _fit_units(
    family: Input, unit_count: int, weights: Weights, x: Float[Array, "node *variable row"]
) -> Weights:
    seed_weight = _SEED_ROW_WEIGHTS[family.is_multivariate] if unit_count > 1 else 0.0
    is_seed = jnp.arange(SAMPLE_SIZE)[:, None] == jnp.arange(unit_count) % SAMPLE_SIZE
    row_weights = (seed_weight * is_seed + (1 - seed_weight) / SAMPLE_SIZE).astype(x.dtype)
    smoothing = jnp.asarray(
        1e-5 if family.is_multivariate else 0.01 / (family.states or 1), x.dtype
    )

    def fit_node(node: tuple[Weights, Array]) -> Weights:
        weights, x = node
        flows = row_weights
        if not family.is_multivariate:
            flows, x = jnp.where(jnp.isnan(x)[:, None], 0, flows), jnp.nan_to_num(x)

        def take_em_step(_: Array, weights: Weights) -> Weights:
            return family.maximise(weights, family.statistics(weights, x, flows), smoothing)

        # Statistics about a distant mean lose digits, and latent variables need a few iterations.
        return jax.lax.fori_loop(0, 2 if family.states else 6, take_em_step, weights)

    return jax.lax.map(fit_node, (weights, x))
