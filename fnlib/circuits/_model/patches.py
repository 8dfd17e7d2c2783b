"""Detection of the small, isomorphic and independent subcircuits at the bottom of a layer graph.

In a 28x28 quad tree these are the 49 patches of 4x4 pixels. A few patches at a time fit in the
cache from their inputs to their outputs, and only those outputs are written to memory.
"""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fnlib.circuits._model.layer_graph import LayerGraph

_MIN_PATCH_COUNT = 8
_MAX_INPUT_COUNT = 48
_MAX_HEIGHT = 8


class Patches(NamedTuple):
    nodes: Int[np.ndarray, "patch node"]
    """Each row is in bottom-up order, and the nodes of a column correspond."""
    exported: list[int]
    """The columns that the rest of the network reads."""


def find_patches(network: LayerGraph) -> Patches | None:
    """Return the patches that do the most work, if that is at least half of the total."""
    heights: list[int] = []
    for node in network.nodes:
        heights.append(1 + max((heights[source] for source in node.inputs), default=-1))
    edges = np.array([(i, j) for i, node in enumerate(network.nodes) for j in node.inputs])
    candidates = (
        _find_largest_class(network, np.array(heights) <= height, edges)
        for height in range(1, min(_MAX_HEIGHT + 1, max(heights)))
    )
    cost = {
        signature: network.count_activations(signature) for signature in network.nodes_by_signature
    }
    work = np.array([cost[node.signature] for node in network.nodes], float)
    best = max(
        filter(None, candidates), key=lambda patches: work[patches.nodes].sum(), default=None
    )
    return best if best and 2 * work[best.nodes].sum() >= work.sum() else None


def _find_largest_class(
    network: LayerGraph, is_below: np.ndarray, edges: Int[np.ndarray, "edge 2"]
) -> Patches | None:
    """Return the class of isomorphic components of `is_below` that has the most nodes."""
    is_internal = is_below[edges[:, 0]]
    adjacency = coo_array(
        (np.ones(is_internal.sum()), tuple(edges[is_internal].T)), shape=(len(is_below),) * 2
    )
    components = connected_components(adjacency, directed=False)[1].tolist()
    exported_nodes = set(edges[~is_internal, 1].tolist())

    classes: dict[Hashable, list[list[int]]] = {}
    sorted_nodes = sorted(np.flatnonzero(is_below).tolist(), key=components.__getitem__)
    for _, members in itertools.groupby(sorted_nodes, key=components.__getitem__):
        column = {node: index for index, node in enumerate(members)}
        nodes = [network.nodes[node] for node in column]
        inputs = sum(not node.inputs for node in nodes)
        widths = {network.nodes[node].signature.units for node in column if node in exported_nodes}
        if inputs <= _MAX_INPUT_COUNT and len(widths) == 1:
            wiring = tuple((node.signature, *map(column.get, node.inputs)) for node in nodes)
            exported = tuple(node in exported_nodes for node in column)
            classes.setdefault((wiring, exported), []).append(list(column))
    large_classes = (patches for patches in classes.values() if len(patches) >= _MIN_PATCH_COUNT)
    patches = max(large_classes, key=lambda patches: len(patches) * len(patches[0]), default=None)
    if patches is None:
        return None
    return Patches(
        np.array(patches), [i for i, node in enumerate(patches[0]) if node in exported_nodes]
    )
