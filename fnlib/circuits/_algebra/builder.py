"""Build a circuit node by node, with given parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from fnlib.circuits._algebra.log_weights import SumProductForm
from fnlib.circuits._graphs.regions import Region, RegionGraph
from fnlib.circuits._model.build import assemble_circuit
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.layer_graph import LayerGraphBuilder, Operation
from fnlib.circuits._model.parameters import NodeWeights
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import CP, CPTransposed, Layer, Mixing, Product, Tucker


class _NodeSpec(NamedTuple):
    operation: Operation
    region: int
    inputs: Sequence[int]
    variable: int | tuple[int, ...]
    unit_count: int
    weights: NodeWeights


class CircuitBuilder:
    """Collects nodes and their regions bottom-up. Each `add_` method returns the node's index."""

    def __init__(self) -> None:
        self._nodes: list[_NodeSpec] = []
        self._regions: list[Region] = []

    def add_input(
        self, family: Input, variable: int | tuple[int, ...], unit_count: int, weights: NodeWeights
    ) -> int:
        self._regions.append(Region(variable if isinstance(variable, tuple) else (variable,)))
        region = len(self._regions) - 1
        self._nodes.append(_NodeSpec(family, region, (), variable, unit_count, weights))
        return len(self._nodes) - 1

    def add_product(self, form: SumProductForm, inputs: Sequence[int]) -> int:
        down, is_kronecker, up = form
        if down is not None:
            layer = CP() if up is None else CP(len(up))
            weights = {"weight": np.stack(down)} | ({} if up is None else {"up": up})
        elif up is not None:
            layer, weights = Tucker() if is_kronecker else CPTransposed(), {"weight": up}
        else:
            layer, weights = Product(), {}
        return self._add_layer(layer, inputs, [inputs], weights)

    def add_mixture(self, weight: Float[np.ndarray, "arity unit"], inputs: Sequence[int]) -> int:
        return self._add_layer(Mixing(), inputs, [[node] for node in inputs], {"weight": weight})

    def build_circuit(self, shape: tuple[int, ...], template: Circuit) -> Circuit:
        """Return the circuit rooted at the last node, with the metadata of `template`."""
        builder = LayerGraphBuilder(RegionGraph(shape, tuple(self._regions)))
        for operation, region, inputs, variable, unit_count, _ in self._nodes:
            if isinstance(operation, Input):
                builder.input(operation, region, variable, unit_count)
            else:
                builder.layer(operation, region, inputs, unit_count)
        return assemble_circuit(
            builder.finish(),
            lambda node, name: self._nodes[node].weights[name],
            template,
            template.mesh,
            template.dtype,
        )

    def _add_layer(
        self,
        layer: Layer,
        inputs: Sequence[int],
        partitions: Sequence[Sequence[int]],
        weights: NodeWeights,
    ) -> int:
        first_input = self._nodes[inputs[0]]
        region = first_input.region
        if len(inputs) > 1:
            parts = tuple(tuple(self._nodes[node].region for node in nodes) for nodes in partitions)
            region = len(self._regions)
            self._regions.append(Region(partitions=parts))
        output_weight = weights.get("up", weights.get("weight"))
        unit_count = first_input.unit_count if output_weight is None else output_weight.shape[-1]
        self._nodes.append(_NodeSpec(layer, region, inputs, -1, unit_count, weights))
        return len(self._nodes) - 1
