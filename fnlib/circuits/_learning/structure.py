"""Tree-shaped graphical models as circuits: Chow-Liu trees, hidden ones, and Markov chains."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from fnlib._common import check_integer
from fnlib.circuits._algebra.log_weights import create_log_identity
from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.inference import (
    EncodedRows,
    create_schema_circuit,
    encode_rows,
    get_requested_families,
)
from fnlib.circuits._graphs.regions import Region, RegionGraph, check_edge_count
from fnlib.circuits._learning.column_groups import (
    Groups,
    create_group_inputs,
    group_numeric_columns,
)
from fnlib.circuits._learning.mutual_information import (
    compute_mutual_information,
    discretize_rows,
    find_spanning_tree,
)
from fnlib.circuits._model.build import InputFamilies, build
from fnlib.circuits._model.circuit import Circuit, replace_schema
from fnlib.circuits._nodes.discrete import Bernoulli, Categorical
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import CPTransposed
from fnlib.circuits._training.em import EM
from fnlib.circuits._training.fit import fit
from fnlib.circuits._training.initialise import initialise

DEFAULT_BIN_COUNT = 8
# Every step of the compiled loop is padded to the largest arity, so vertices with more are split.
_MAX_ARITY = 3
_EM_STEPS_WITH_MISSING_VALUES = 50


class TreeRegions(NamedTuple):
    graph: RegionGraph
    variables: dict[int, int]
    """The variable whose state each region's sum ranges over. Other regions only reduce arity."""


def chow_liu_tree(
    data: Data, *, inputs: InputFamilies | None = None, bins: int = DEFAULT_BIN_COUNT
) -> RegionGraph:
    """Find the spanning tree of the variables with the largest total mutual information.

    Args:
        data: A table or images, as in `learn`.
        inputs: As in `learn`.
        bins: A variable with more values is discretized to this many, to estimate the information.

    Returns:
        The region graph of the tree, for `build`.

    Raises:
        ValueError: If a column cannot be read, or the pairs of variables do not fit in memory.
    """
    template, bin_count = create_schema_circuit(data, inputs), check_integer("bins", bins, 2)
    return learn_tree(template, encode_rows(template, data), bin_count).graph


def hidden_chow_liu(
    data: Data, *, units: int = 32, inputs: InputFamilies | None = None, key: PRNGKeyArray
) -> Circuit:
    """Build a hidden Chow-Liu tree (Liu and Van den Broeck, 2021) for `data`.

    Each variable depends on a latent variable, and the latent variables form the Chow-Liu tree.

    Args:
        data: A table or images, as in `learn`.
        units: The number of states of each latent variable.
        inputs: As in `learn`.
        key: Seeds `initialise`.

    Returns:
        An initialized circuit, ready for `fit` with `EM`.

    Raises:
        ValueError: If a column cannot be read, or the circuit does not fit in memory.
    """
    template = create_schema_circuit(data, inputs)
    rows, families = encode_rows(template, data), template.plan.network.families
    requested = get_requested_families(inputs, template.columns or range(len(families)))
    # Columns are grouped only on request, or if there are too many distinct warps to compile.
    groups = group_numeric_columns(families, requested, rows[:4096], min_correlation=np.inf)
    graph = learn_tree(template, rows, DEFAULT_BIN_COUNT, groups).graph
    circuit = build(
        graph, create_group_inputs(families, groups), CPTransposed(), units=units, key=key
    )
    return replace_schema(initialise(circuit, rows, key=key), template.schema)


def chow_liu(data: Data, *, inputs: InputFamilies | None = None, smoothing: float = 0.1) -> Circuit:
    """Learn the maximum-likelihood tree-shaped Bayesian network (Chow and Liu, 1968).

    Args:
        data: A table of discrete columns, as in `learn`.
        inputs: As in `learn`.
        smoothing: The pseudocount of each table entry, as in `EM`.

    Returns:
        A trained circuit. It is deterministic, so `mpe` is exact.

    Raises:
        ValueError: If a column is real, or cannot be read.
    """
    template, key = create_schema_circuit(data, inputs, prefer_discrete=True), jax.random.key(0)
    state_counts, rows = template.plan.network.state_counts, encode_rows(template, data)
    if not state_counts.all():
        index = int(np.argmin(state_counts))
        name = repr(template.columns[index]) if template.columns else index
        raise ValueError(f"Column {name} is real. Discretize it, or use hidden_chow_liu.")
    unit_count, families = int(state_counts.max()), list(map(Categorical, state_counts.tolist()))
    graph, region_variables = learn_tree(template, rows, max(2, unit_count), families=families)
    circuit = build(graph, families, CPTransposed(), units=unit_count, key=key)

    # A unit is one state of its region's variable. EM preserves the zeros that enforce this.
    weights, inner_variables = circuit.node_weights(), set(region_variables.values())
    for node, arrays in zip(circuit.plan.network.nodes, weights, strict=True):
        for name, array in arrays.items():
            arrays[name] = logits = np.zeros(array.shape)
            if node.variable in inner_variables:
                logits[:] = create_log_identity(len(logits))[:, np.arange(unit_count) % len(logits)]
            elif node.inputs and node.region in region_variables:
                logits[state_counts[region_variables[node.region]] :] = -np.inf
            elif node.inputs:
                logits[:] = create_log_identity(unit_count)
    fitted = fit(
        circuit.with_node_weights(weights),
        rows,
        optimizer=EM(smoothing=smoothing),
        epochs=_EM_STEPS_WITH_MISSING_VALUES if np.isnan(rows).any() else 1,
        batch_size=None,
        progress=False,
        key=key,
    )
    return replace_schema(fitted.circuit, template.schema)


def hidden_markov(length: int, inputs: InputFamilies, *, units: int, key: PRNGKeyArray) -> Circuit:
    """Build a hidden Markov chain in which each step has its own transitions and emissions.

    Args:
        length: The number of steps.
        inputs: The emission families, as in `build`.
        units: The number of hidden states.
        key: Seeds the parameters.

    Returns:
        A circuit with random parameters.

    Raises:
        ValueError: If the circuit does not fit in memory.
    """
    length = check_integer("length", length)
    check_edge_count(3 * length)
    edges, scopes = [(step, step - 1) for step in range(length)], [(v,) for v in range(length)]
    graph = _create_regions(edges, scopes, [False] * length, (length,)).graph
    return build(graph, inputs, CPTransposed(), units=units, key=key)


def learn_tree(
    template: Circuit,
    rows: EncodedRows,
    bin_count: int,
    groups: Groups | None = None,
    families: Sequence[Input] = (),
) -> TreeRegions:
    """Return the Chow-Liu tree of `rows`, in which each of `groups` is one vertex."""
    information = compute_mutual_information(discretize_rows(template, rows, bin_count))
    grouped = {variable for group in groups or () for variable in group}
    scopes = [(v,) for v in range(rows.shape[1]) if v not in grouped] + (groups or [])
    if groups:
        order, starts = np.concatenate(scopes), np.cumsum([0, *map(len, scopes[:-1])])
        information = (information + information.T)[np.ix_(order, order)]
        information = np.maximum.reduceat(np.maximum.reduceat(information, starts, 0), starts, 1)
    families = families or template.plan.network.families
    is_tabular = [isinstance(families[scope[0]], Bernoulli | Categorical) for scope in scopes]
    return _create_regions(
        find_spanning_tree(information), scopes, is_tabular, template.graph.shape
    )


def _create_regions(
    edges: Sequence[tuple[int, int]],
    scopes: Sequence[tuple[int, ...]],
    is_tabular: Sequence[bool],
    shape: tuple[int, ...],
) -> TreeRegions:
    """Convert a tree to regions. `edges` lists each vertex with its parent, from the top down.

    A mixture of probability tables is a table, so a tabular vertex without children needs no latent
    variable, and joins the leaf region of its parent.
    """
    regions: list[Region] = []
    region_variables: dict[int, int] = {}
    leaf_scopes = [list(scope) for scope in scopes]
    children: list[list[int]] = [[] for _ in scopes]

    def add_region(region: Region) -> int:
        regions.append(region)
        return len(regions) - 1

    for vertex, parent in reversed(edges):
        scope, parts = leaf_scopes[vertex], children[vertex]
        if parent >= 0 and is_tabular[vertex] and len(scope) == 1 and not parts:
            leaf_scopes[parent] += scope
            continue
        while len(parts) >= _MAX_ARITY:
            parts = [
                *parts[_MAX_ARITY:],
                add_region(Region(partitions=(tuple(parts[:_MAX_ARITY]),))),
            ]
        region = add_region(Region(partitions=((add_region(Region(tuple(scope))), *parts),)))
        region_variables[region] = scope[0]
        if parent >= 0:
            children[parent].append(region)
    return TreeRegions(RegionGraph(shape, tuple(regions)), region_variables)
