"""Prune and grow a circuit's units, guided by their flows (Dang, Liu and Van den Broeck, 2022).

A unit is a state of a latent variable. Whole states are removed or split, and not single edges,
so the result has dense layers of the new size, whose cost changes accordingly.
"""

import dataclasses
import heapq
import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from scipy.cluster.hierarchy import DisjointSet

from fnlib._common import check_integer
from fnlib.circuits._algebra.log_weights import to_log_weights
from fnlib.circuits._data.containers import Data
from fnlib.circuits._graphs.arguments import to_seed_words
from fnlib.circuits._model.build import assemble_circuit, shard
from fnlib.circuits._model.circuit import Circuit, check_model, check_monotone, replace_schema
from fnlib.circuits._model.fallback import create_tiers
from fnlib.circuits._model.fold_plan import InputStage
from fnlib.circuits._model.layer_graph import LayerGraph, Node, Operation
from fnlib.circuits._model.parameters import NodeWeights, unfold_weights
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.circuits._nodes.discrete import BlockCategorical, Categorical
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import CP, CPTransposed, Dense, Mixing, Product, Tucker
from fnlib.circuits._nodes.semirings import SumProduct
from fnlib.circuits._training.counts import compute_expected_counts
from fnlib.circuits._training.dataset import create_dataset
from fnlib.circuits._training.em import EM, EMRule
from fnlib.circuits._training.steps import Objective, create_initial_state

_BATCH_SIZE = 1024

type Flows = Float[np.ndarray, " unit"]
type Units = Int[np.ndarray, " new_unit"]

_compute_counts = jax.jit(compute_expected_counts)


def prune_circuit(
    circuit: Circuit, data: Data, *, units: int, labels: Data | None = None
) -> Circuit:
    """Remove the units through which the least of `data` flows.

    Args:
        circuit: A circuit or an `HMM`, without `Monarch`, `BlockCategorical` or custom layers.
        data: Rows as in `fit`, usually the training data.
        units: The number of units that each node retains. The outputs are unchanged, and so is a
            node with one unit for each value of a column, such as the parent of a derived column.
        labels: Each row's class, as in `fit`.

    Returns:
        A smaller normalized circuit, which benefits from further training.

    Raises:
        ValueError: If `circuit` has an unsupported layer, or `data` is invalid.
    """
    units = check_integer("units", units)
    return _resize(circuit, data, labels, lambda flows: np.sort(np.argsort(-flows)[:units]), None)


def grow_circuit(
    circuit: Circuit,
    data: Data,
    *,
    units: int,
    noise: float = 0.3,
    labels: Data | None = None,
    key: PRNGKeyArray,
) -> Circuit:
    """Split the units through which the most of `data` flows into perturbed copies.

    Args:
        circuit: As in `prune_circuit`.
        data: As in `prune_circuit`.
        units: The number of units to which each node grows. The outputs are unchanged.
        noise: The standard deviation of the perturbation of a copy's logits, and of its mean in
            units of its scale. At 0 the distribution is unchanged, but the copies never separate.
        labels: Each row's class, as in `fit`.
        key: Seeds the perturbation.

    Returns:
        A larger normalized circuit, to be trained further.

    Raises:
        ValueError: If `noise` is negative, `circuit` has an unsupported layer, `data` is invalid,
            or the result would not fit in memory.
    """
    units, rng = check_integer("units", units), np.random.default_rng(to_seed_words(key))
    if not 0 <= noise < math.inf:
        raise ValueError(f"`noise` must be finite and at least 0, got {noise}.")

    def split_units(flows: Flows) -> Units:
        """Repeatedly split the unit that has the most flow per copy."""
        heap = [(-flow, 1, unit) for unit, flow in enumerate(flows.tolist())]
        heapq.heapify(heap)
        for _ in range(units - len(flows)):
            _, copy_count, unit = heap[0]
            heapq.heapreplace(heap, (-flows[unit] / (copy_count + 1), copy_count + 1, unit))
        return np.sort([unit for _, copy_count, unit in heap for _ in range(copy_count)])

    return _resize(circuit, data, labels, split_units, lambda shape: rng.normal(0, noise, shape))


def _resize(
    circuit: Circuit,
    data: Data,
    labels: Data | None,
    select_units: Callable[[Flows], Units],
    draw_noise: Callable[[tuple[int, ...]], np.ndarray] | None,
) -> Circuit:
    """Replace the states of each latent variable with those that `select_units` lists."""
    _check_resizable(circuit)
    network, weights = circuit.plan.network, circuit.node_weights()
    variables = _find_latent_variables(network, circuit.is_sequence_model)
    flows = _sum_unit_flows(network, variables, _count_edges(shard(circuit, None), data, labels))
    selections = {variable: select_units(unit_flows) for variable, unit_flows in flows.items()}
    selections[variables[-1]] = np.arange(network.outputs)
    for variable, node, arrays in zip(variables, network.nodes, weights, strict=True):
        if len(selections[variable]) < node.signature.units and _is_indicator(
            network, node, arrays
        ):
            selections[variable] = np.arange(node.signature.units)

    def resize_signature(index: int, node: Node) -> Node:
        input_units = len(selections[variables[node.inputs[0]]]) if node.inputs else 0
        units = len(selections[variables[index]])
        return node._replace(
            signature=node.signature._replace(input_units=input_units, units=units)
        )

    def resize_parameter(index: int, name: str) -> np.ndarray:
        node, outputs = network.nodes[index], selections[variables[index]]
        operation = network.operations[node.signature.operation]
        inputs = [selections[variables[source]] for source in node.inputs]
        array = _select_weights(operation, node, weights[index], name, inputs, outputs)
        if draw_noise is None or ("up" in weights[index] and name == "weight"):
            return array
        is_copy = np.bincount(outputs)[outputs] > 1
        if name == "mean" and "log_scale" in weights[index]:
            scale = np.exp(weights[index]["log_scale"][..., outputs])
            return array + is_copy * scale * draw_noise(array.shape)
        is_logit = bool(node.inputs) or name in ("logit", "logits", "log_rate")
        return array + is_logit * is_copy * draw_noise(array.shape)

    nodes = tuple(resize_signature(*pair) for pair in enumerate(network.nodes))
    resized = dataclasses.replace(network, nodes=nodes)
    return assemble_circuit(resized, resize_parameter, circuit, circuit.mesh, circuit.dtype)


def _is_indicator(network: LayerGraph, node: Node, weights: NodeWeights) -> bool:
    """Return whether each unit of `node` is the only one that emits its value of the variable."""
    family = network.operations[node.signature.operation]
    if not isinstance(family, Categorical) or family.categories != node.signature.units:
        return False
    return bool((np.diagonal(to_log_weights(weights["logits"])) > math.log(0.9)).all())


def _check_resizable(circuit: Circuit) -> None:
    check_model(circuit)
    if circuit.squared:
        check_monotone(circuit, "Pruning and growing")
    supported = Input | CP | CPTransposed | Dense | Mixing | Product | Tucker
    for operation in circuit.plan.network.operations:
        if not isinstance(operation, supported) or isinstance(operation, BlockCategorical):
            raise ValueError(
                f"`circuit` must have layers whose units can be removed, got {operation!r}."
            )


def _find_latent_variables(network: LayerGraph, is_sequence_model: bool) -> list[int]:
    """Label the nodes so that those whose units correspond one to one have the same label."""
    groups = DisjointSet(range(len(network.nodes)))
    for index, node in enumerate(network.nodes):
        operation = network.operations[node.signature.operation]
        for source in () if isinstance(operation, CP | Tucker) else node.inputs:
            groups.merge(
                source, index if isinstance(operation, Mixing | Product) else node.inputs[0]
            )
    if is_sequence_model:  # The transition node is multiplied with the previous step's emissions.
        groups.merge(len(network.nodes) - 2, network.nodes[-2].inputs[0])
    return [groups[index] for index in range(len(network.nodes))]


def _count_edges(circuit: Circuit, data: Data, labels: Data | None) -> list[NodeWeights]:
    """Return the flow of each sum edge, summed over `data`, by node. Inputs have no entries."""
    budget, plan = MemoryBudget(), circuit.plan
    dataset = create_dataset(circuit, "data", data, None, labels, None, budget)
    batch_size = min(_BATCH_SIZE, len(dataset))
    rule = EMRule(EM(), len(dataset), batch_size, circuit)
    counting = create_initial_state(rule, replace_schema(circuit, None)).circuit
    tiers = create_tiers(circuit, SumProduct(), is_counting=True, is_reverse_only=True)
    totals = jax.tree.map(lambda array: np.zeros(array.shape), circuit.weights)
    for start in range(0, len(dataset), batch_size):
        rows = np.arange(start, min(start + batch_size, len(dataset)))
        batch = jax.tree.map(lambda array: array[0], dataset.create_batches(rows, 1, batch_size))
        for tier in tiers:
            log_likelihood, counts = _compute_counts(counting, Objective(tier, budget), batch)
            if not math.isnan(log_likelihood):
                break
        for stage, stage_totals, stage_counts in zip(plan.stages, totals, counts, strict=True):
            for name in () if isinstance(stage, InputStage) else stage_totals:
                stage_totals[name] += stage_counts[name]
    return unfold_weights(plan, totals)


def _sum_unit_flows(
    network: LayerGraph, variables: list[int], counts: list[NodeWeights]
) -> dict[int, Flows]:
    """Return the flow of each latent variable's states: that of the sum edges that read them."""
    flows = {variables[i]: np.zeros(node.signature.units) for i, node in enumerate(network.nodes)}
    for node, node_counts in zip(network.nodes, counts, strict=True):
        operation = network.operations[node.signature.operation]
        if isinstance(operation, Input | Mixing | Product):
            continue
        totals = node_counts["weight"].sum(-1)
        if isinstance(operation, Tucker):
            totals = totals.reshape([node.signature.input_units] * len(node.inputs))
            totals = [np.einsum(totals, range(totals.ndim), [axis]) for axis in range(totals.ndim)]
        for source, unit_flows in zip(node.inputs, np.atleast_2d(totals), strict=False):
            flows[variables[source]] += unit_flows
    return flows


def _select_weights(
    operation: Operation,
    node: Node,
    weights: NodeWeights,
    name: str,
    inputs: list[Units],
    outputs: Units,
) -> np.ndarray:
    """Gather one parameter's entries. The copies of an input unit share its weight equally."""
    array = weights[name]
    if isinstance(operation, Input | Mixing) or name == "up":
        return array[..., outputs]
    log_shares = [-np.log(np.bincount(units)[units]) for units in inputs]
    array = array if "up" in weights else array[..., outputs]
    if isinstance(operation, CP):
        parts = zip(array, inputs, log_shares, strict=True)
        array = np.stack([matrix[units] + share[:, None] for matrix, units, share in parts])
    else:
        count = len(inputs) if isinstance(operation, Tucker) else 1
        core = array.reshape(*[node.signature.input_units] * count, -1)[np.ix_(*inputs[:count])]
        log_share = np.asarray(sum(np.ix_(*log_shares[:count])))
        array = (core + log_share[..., None]).reshape(-1, len(outputs))
    # This also gives a sum that has lost all its nonzero weights uniform ones.
    return to_log_weights(array)
