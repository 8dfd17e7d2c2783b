"""The fold plan: the index tables that locate each fold's inputs and parameters."""

import dataclasses
import hashlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from fnlib.circuits._model.indexing import PADDING
from fnlib.circuits._model.layer_graph import LayerGraph
from fnlib.circuits._model.patches import find_patches
from fnlib.circuits._model.schedule import NodeGroup, is_ragged, schedule_nodes, split_for_shards
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import Layer


class Wiring(NamedTuple):
    """Indices into concatenated slices of earlier outputs. Output 0 holds the patches' results."""

    sources: tuple[tuple[int, slice], ...]
    slots: Int[np.ndarray, "fold arity"]


class Recurrence(NamedTuple):
    """The connections among the folds of one stage, which are in topological order."""

    children: Int[np.ndarray, "fold arity"]
    """The fold that supplies each input, or `PADDING` if the stage's wiring supplies it."""
    level_sizes: tuple[int, ...]
    """The sizes of consecutive runs of folds that do not read one another."""
    exported: Int[np.ndarray, " slot"]
    """The folds that form the stage's output."""


class Parameter(NamedTuple):
    """One parameter array of a stage. It stacks pieces, each of which belongs to one node.

    A piece is normally a node's entire parameter. If nodes differ in their number of rows, a piece
    is one row and `slots` pads them to a common shape, so that padding is never stored.
    """

    shape: tuple[int, ...]
    nodes: Int[np.ndarray, "*patch piece"]
    slots: Int[np.ndarray, "fold row"] | None


class InputStage(NamedTuple):
    """One call of an input family on many folds."""

    operation: Input
    """The family with the most states, if the folds' families differ."""
    nodes: Int[np.ndarray, "*patch fold"]
    parameters: dict[str, Parameter]
    columns: Int[np.ndarray, " fold"]
    """The index of each fold's variable in `Segment.variables`."""
    sharded: bool
    """Whether the first axis of `nodes` and of each parameter is split among devices."""


class LayerStage(NamedTuple):
    """One call of a layer on many folds or, with a `recurrence`, a sequence of such calls."""

    operation: Layer
    nodes: Int[np.ndarray, "*patch fold"]
    parameters: dict[str, Parameter]
    wiring: Wiring
    recurrence: Recurrence | None
    sharded: bool


type Stage = InputStage | LayerStage


class Segment(NamedTuple):
    """Stages that compute some results from some variables and the patches' results."""

    variables: Int[np.ndarray, "*patch variable"]
    stages: tuple[Stage, ...]
    results: Wiring
    activations: int
    """The approximate number of values computed for one row of data, in one patch."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FoldPlan:
    """A layer graph and its evaluation order: `patch` on every patch, if any, and then `top`."""

    network: LayerGraph
    folded: bool
    shard_count: int
    """The number of devices that share the folds."""
    patch: Segment | None
    top: Segment
    digest: tuple[str | type, ...]

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (self.patch.stages if self.patch else ()) + self.top.stages

    @property
    def input_stages(self) -> dict[int, InputStage]:
        """The input stages by their index in `stages`."""
        return {i: stage for i, stage in enumerate(self.stages) if isinstance(stage, InputStage)}

    def get_variables(self, stage: InputStage) -> Int[np.ndarray, "*patch fold"]:
        """Return the variable of each node of `stage`."""
        segment = self.patch if self.patch and stage.nodes.ndim > 1 else self.top
        return segment.variables[..., stage.columns]

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FoldPlan) and self.digest == other.digest

    def __repr__(self) -> str:
        return f"FoldPlan({len(self.network.nodes)} nodes in {len(self.stages)} stages)"


def create_fold_plan(network: LayerGraph, fold: bool, shard_count: int = 1) -> FoldPlan:
    """Plan the evaluation. A sharded stage has a multiple of `shard_count` folds."""
    top_nodes = list(range(len(network.nodes)))
    # A circuit has one root. The step of an `HMM` has two: its transition and its initial node.
    root = sorted(set(top_nodes).difference(*(node.inputs for node in network.nodes)))
    patch, patch_results = None, []
    if fold and (patches := find_patches(network)) and len(patches.nodes) >= shard_count:
        nodes = patches.nodes[: len(patches.nodes) // shard_count * shard_count]
        first_patch, exported = nodes[0].tolist(), nodes[0, patches.exported].tolist()
        groups = schedule_nodes(network, first_patch, exported, shard_count)
        groups = [group._replace(sharded=shard_count > 1) for group in groups]
        copies = dict(zip(first_patch, nodes.T, strict=True))
        patch = _create_segment(network, groups, [], exported, copies)
        patch_results = nodes[:, patches.exported].ravel().tolist()
        top_nodes = np.setdiff1d(top_nodes, nodes).tolist()
    if fold:
        groups = schedule_nodes(network, top_nodes, root, shard_count)
    else:
        groups = [NodeGroup([node]) for node in top_nodes]
    groups = [part for group in groups for part in split_for_shards(network, group, shard_count)]
    copies = {node: np.array(node) for node in top_nodes}
    top = _create_segment(network, groups, patch_results, root, copies)

    # The digest includes the classes, since a notebook may redefine one under the same name.
    settings = [dataclasses.astuple(operation) for operation in network.operations]
    nodes = [(*node.signature, *node[1:]) for node in network.nodes]
    text = repr((fold, shard_count, network.graph.shape, settings, nodes))
    digest = (hashlib.sha256(text.encode()).hexdigest(), *map(type, network.operations))
    return FoldPlan(network, fold, shard_count, patch, top, digest)


def _create_segment(
    network: LayerGraph,
    groups: Sequence[NodeGroup],
    patch_results: Sequence[int],
    results: Sequence[int],
    copies: Mapping[int, Int[np.ndarray, "*patch"]],
) -> Segment:
    """`copies` maps each scheduled node to its counterparts in all patches."""
    group_indices = {node: index for index, group in enumerate(groups) for node in group.nodes}
    exported = set(results).union(
        source
        for node, index in group_indices.items()
        for source in network.nodes[node].inputs
        if group_indices.get(source) != index
    )
    locations = {node: (0, slot) for slot, node in enumerate(patch_results)}
    variables: list[Int[np.ndarray, "*patch"]] = []
    stages: list[Stage] = []
    for members, level_sizes, sharded in groups:
        operations = [network.operations[network.nodes[n].signature.operation] for n in members]
        nodes = np.stack([copies[node] for node in members], -1)
        parameters = _create_parameters(network, members, nodes)
        if isinstance(layer := operations[0], Layer):
            inputs = _pad_rows([network.nodes[node].inputs for node in members])
            wiring, recurrence = _create_wiring(inputs, locations), None
            if level_sizes:
                recurrence = _create_recurrence(members, inputs, level_sizes, exported)
            stages.append(LayerStage(layer, nodes, parameters, wiring, recurrence, sharded))
        else:
            families = (family for family in operations if isinstance(family, Input))
            family = max(families, key=lambda family: family.states or 0)
            size = len(network.nodes[members[0]].variables)
            shape = (len(members), size) if family.is_multivariate else (len(members),)
            columns = _to_indices(len(variables) + np.arange(np.prod(shape)).reshape(shape))
            stages.append(InputStage(family, nodes, parameters, columns, sharded))
            scopes = np.array([network.nodes[node].variables for node in nodes.ravel().tolist()])
            variables += list(scopes.reshape(*nodes.shape[:-1], -1).T)
        outputs = (node for node in members if node in exported)
        locations.update((node, (len(stages), slot)) for slot, node in enumerate(outputs))

    activations = sum(network.count_activations(network.nodes[node].signature) for node in copies)
    wiring = _create_wiring(np.array(results)[:, None], locations)
    return Segment(_to_indices(variables).T, tuple(stages), wiring, activations)


def _create_wiring(
    inputs: Int[np.ndarray, "fold arity"], locations: Mapping[int, tuple[int, int]]
) -> Wiring:
    """`locations` maps each computed node to its output index and its slot in that output."""
    input_locations = [locations.get(node) for node in inputs.ravel().tolist()]
    sources, offsets, slot_count = [], {}, 0
    for source, group in itertools.groupby(sorted(filter(None, input_locations)), lambda x: x[0]):
        used = [slot for _, slot in group]
        sources.append((source, slice(used[0], used[-1] + 1)))
        offsets[source] = slot_count - used[0]
        slot_count += used[-1] + 1 - used[0]
    slots = [offsets[x[0]] + x[1] if x else PADDING for x in input_locations]
    return Wiring(tuple(sources), _to_indices(slots).reshape(inputs.shape))


def _create_recurrence(
    members: Sequence[int],
    inputs: Int[np.ndarray, "fold arity"],
    level_sizes: tuple[int, ...],
    exported: Collection[int],
) -> Recurrence:
    folds = {node: fold for fold, node in enumerate(members)}
    children = [[folds.get(node, PADDING) for node in row] for row in inputs.tolist()]
    exported_folds = [fold for node, fold in folds.items() if node in exported]
    return Recurrence(_to_indices(children), level_sizes, _to_indices(exported_folds))


def _create_parameters(
    network: LayerGraph, members: Sequence[int], nodes: Int[np.ndarray, "*patch fold"]
) -> dict[str, Parameter]:
    signatures = [network.nodes[node].signature for node in members]
    parameters = {}
    for name, shape in network.get_shapes(signatures[0]).items():
        if not is_ragged(network, members, name):
            parameters[name] = Parameter(shape, nodes, None)
            continue
        row_counts = [network.get_shapes(signature)[name][0] for signature in signatures]
        bounds = itertools.pairwise([0, *itertools.accumulate(row_counts)])
        slots = _pad_rows([range(start, stop) for start, stop in bounds])
        parameters[name] = Parameter(shape[1:], nodes.repeat(row_counts, -1), slots)
    return parameters


def _pad_rows(rows: Sequence[Sequence[int]]) -> Int[np.ndarray, "row column"]:
    return _to_indices(list(itertools.zip_longest(*rows, fillvalue=PADDING))).T


def _to_indices(integers: ArrayLike) -> Int[np.ndarray, "..."]:
    # JAX caches its conversion of a 64-bit constant, which fails once `enable_x64` changes.
    return np.asarray(integers, np.int32)
