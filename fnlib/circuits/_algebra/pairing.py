"""Match the nodes of two circuits for their product, and check that they are compatible."""

import itertools
import random
from typing import NoReturn

from fnlib.circuits._graphs.regions import format_scope
from fnlib.circuits._model.layer_graph import LayerGraph
from fnlib.circuits._nodes.layers import Mixing

# The index of one node in each layer graph. Both have the same scope.
type NodePair = tuple[int, int]


def pair_nodes(first: LayerGraph, second: LayerGraph) -> dict[NodePair, list[NodePair]]:
    """Map each pair to its input pairs, bottom-up. Inputs are in the order that `first` has."""
    networks = first, second
    first_hashes, second_hashes = map(_hash_scopes, networks)

    def find_input_pairs(pair: NodePair) -> list[NodePair]:
        inputs = [network.nodes[node].inputs for network, node in zip(networks, pair, strict=True)]
        is_mixing = list(map(_is_mixing, networks, pair))
        is_unary = [len(nodes) == 1 for nodes in inputs]
        # A sum distributes over the other node, which is not expanded until both are products.
        for is_sum in (is_mixing, is_unary):
            if any(is_sum):
                left, right = (inputs[side] if is_sum[side] else [pair[side]] for side in (0, 1))
                return list(itertools.product(left, right))
        second_by_scope = {second_hashes[node]: node for node in inputs[1]}
        if second_by_scope.keys() != {first_hashes[node] for node in inputs[0]}:
            _raise_incompatible(networks, pair)
        return [(node, second_by_scope[first_hashes[node]]) for node in inputs[0]]

    input_pairs: dict[NodePair, list[NodePair]] = {}
    stack = [(len(first.nodes) - 1, len(second.nodes) - 1)]
    while stack:
        if (pair := stack.pop()) not in input_pairs:
            input_pairs[pair] = find_input_pairs(pair)
            stack += input_pairs[pair]
    return dict(sorted(input_pairs.items()))


def _is_mixing(network: LayerGraph, node: int) -> bool:
    return isinstance(network.operations[network.nodes[node].signature.operation], Mixing)


def _hash_scopes(network: LayerGraph) -> list[int]:
    """Sum a random 128-bit integer per variable, because sets would need quadratic memory."""
    rng = random.Random(0)
    variable_hashes = [rng.getrandbits(128) for _ in range(network.graph.variables)]
    hashes: list[int] = []
    for index, node in enumerate(network.nodes):
        parts = node.inputs[:1] if _is_mixing(network, index) else node.inputs
        variable_hash = sum(variable_hashes[variable] for variable in node.variables)
        hashes.append(variable_hash + sum(hashes[part] for part in parts))
    return hashes


def _raise_incompatible(networks: tuple[LayerGraph, LayerGraph], pair: NodePair) -> NoReturn:
    def format_node(network: LayerGraph, index: int) -> str:
        node = network.nodes[index]
        scope = node.variables or network.graph.scope(node.region)
        return format_scope(scope)

    first_parts, second_parts = (
        " ".join(format_node(network, part) for part in network.nodes[node].inputs[:8])
        for network, node in zip(networks, pair, strict=True)
    )
    raise ValueError(
        f"The circuits are not compatible: first splits the region "
        f"{format_node(networks[0], pair[0])} into {first_parts}, but second into {second_parts}. "
        "Build both on the same tree."
    )
