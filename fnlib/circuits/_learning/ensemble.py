"""Average circuits over the same variables into one circuit."""

from collections.abc import Sequence

import numpy as np

from fnlib.circuits._graphs.regions import Region, RegionGraph
from fnlib.circuits._model.build import assemble_circuit
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.layer_graph import LayerGraphBuilder
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import Mixing

# The probability of a row that violates the correlations of the others, such as a typing error.
_OUTLIER_WEIGHT = 1e-3


def average_circuits(circuits: Sequence[Circuit]) -> Circuit:
    """Return the uniform mixture of `circuits`, with the metadata of the first.

    If the first has correlated inputs, a copy without correlations joins them with a small weight.
    It accounts for the rows from which narrow units would extrapolate far outside the data.
    """
    first, node_weights = circuits[0], circuits[0].node_weights()
    if any("correlation" in arrays for arrays in node_weights):
        uncorrelated = [
            {name: 0 * array if name == "correlation" else array for name, array in arrays.items()}
            for arrays in node_weights
        ]
        masses = [1 / len(circuits)] * len(circuits) + [_OUTLIER_WEIGHT]
        return _mix_circuits([*circuits, first.with_node_weights(uncorrelated)], masses)
    return first if len(circuits) == 1 else _mix_circuits(circuits, [1.0] * len(circuits))


def _mix_circuits(circuits: Sequence[Circuit], masses: Sequence[float]) -> Circuit:
    first = circuits[0]
    regions: list[Region] = []
    region_offsets = []
    for circuit in circuits:
        region_offsets.append(offset := len(regions))
        regions += (
            Region(variables, tuple(tuple(offset + part for part in parts) for parts in partitions))
            for variables, partitions in circuit.graph.regions
        )
    root = Region(partitions=tuple((end - 1,) for end in (*region_offsets[1:], len(regions))))
    builder = LayerGraphBuilder(RegionGraph(first.graph.shape, (*regions, root)))
    weights, root_nodes = [], []
    for circuit, region_offset in zip(circuits, region_offsets, strict=True):
        network, node_offset = circuit.plan.network, len(weights)
        for signature, region, inputs, variable in network.nodes:
            operation, region = network.operations[signature.operation], region + region_offset
            if isinstance(operation, Input):
                assert variable is not None
                builder.input(operation, region, variable, signature.units)
            else:
                sources = [node_offset + source for source in inputs]
                builder.layer(operation, region, sources, signature.units)
        weights += circuit.node_weights()
        root_nodes.append(len(weights) - 1)
    builder.layer(Mixing(), len(regions), root_nodes, first.outputs)
    weights.append({"weight": np.log(np.outer(masses, np.ones(first.outputs)))})
    network = builder.finish()
    return assemble_circuit(
        network, lambda node, name: weights[node][name], first, first.mesh, first.dtype
    )
