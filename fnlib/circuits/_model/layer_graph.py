"""The layer graph: one node for each input distribution, partition and mixture."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from fnlib.circuits._graphs.regions import RegionGraph
from fnlib.circuits._nodes.inputs import Input, Shapes
from fnlib.circuits._nodes.layers import Dense, Layer, Mixing, Product
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian, join_marginals

Operation = Input | Layer


class NodeSignature(NamedTuple):
    """Everything that determines a node's computation and the shapes of its parameters."""

    operation: int
    """An index into `LayerGraph.operations`."""
    arity: int
    input_units: int
    units: int


class Node(NamedTuple):
    signature: NodeSignature
    region: int
    inputs: tuple[int, ...] = ()
    variable: int | tuple[int, ...] | None = None
    """The variable of an input node, or its variables if its family is multivariate."""

    @property
    def variables(self) -> tuple[int, ...]:
        if isinstance(self.variable, tuple):
            return self.variable
        return () if self.variable is None else (self.variable,)


@dataclasses.dataclass(frozen=True, eq=False)
class LayerGraph:
    """Nodes in bottom-up order, the output last."""

    graph: RegionGraph
    operations: tuple[Operation, ...]
    nodes: tuple[Node, ...]

    @property
    def outputs(self) -> int:
        return self.nodes[-1].signature.units

    @functools.cached_property
    def nodes_by_signature(self) -> dict[NodeSignature, list[int]]:
        """The nodes of each signature, in topological order."""
        groups: dict[NodeSignature, list[int]] = {}
        for index, node in enumerate(self.nodes):
            groups.setdefault(node.signature, []).append(index)
        return groups

    @functools.cached_property
    def families(self) -> tuple[Input, ...]:
        """The input family of each variable. For a multivariate node it is the marginal's."""
        families: dict[int, Input] = {}
        for node in self.nodes:
            family = self.operations[node.signature.operation]
            if isinstance(family, MultivariateGaussian):
                families.update(zip(node.variables, family.marginals, strict=True))
            elif isinstance(family, Input):
                families[node.variables[0]] = family
        return tuple(families[variable] for variable in range(self.graph.variables))

    @functools.cached_property
    def state_counts(self) -> Int[np.ndarray, " variable"]:
        """The number of values of each variable, or 0 for a real variable."""
        return np.array([family.states or 0 for family in self.families], np.int32)

    @property
    def parameter_count(self) -> int:
        return sum(
            len(nodes) * self.count_parameters(signature)
            for signature, nodes in self.nodes_by_signature.items()
        )

    def count_parameters(self, signature: NodeSignature) -> int:
        """Return the number of parameters of one node."""
        return sum(map(math.prod, self.get_shapes(signature).values()))

    def count_activations(self, signature: NodeSignature) -> int:
        """Estimate the number of values that one node computes per row of data."""
        if isinstance(operation := self.operations[signature.operation], MultivariateGaussian):
            return 8 * len(operation.marginals) * signature.units
        summand_counts = (
            math.prod(shape[:-1])
            for shape in self.get_shapes(signature).values()
            if signature.arity
        )
        return signature.units + signature.arity * signature.input_units + sum(summand_counts)

    def get_shapes(self, signature: NodeSignature) -> Shapes:
        """Return the shapes of one node's parameters."""
        operation = self.operations[signature.operation]
        if isinstance(operation, Input):
            return operation.shapes(signature.units)
        return operation.shapes(signature.arity, signature.input_units, signature.units)


class LayerGraphBuilder:
    """Collects nodes bottom-up. Each method returns the new node's index."""

    def __init__(self, graph: RegionGraph) -> None:
        self._graph = graph
        self._nodes: list[Node] = []
        self._operations: dict[Operation, int] = {}
        # Hashing a module is slow, so each object is looked up once. The entry keeps its id alive.
        self._indices_by_id: dict[int, tuple[int, Operation]] = {}

    def input(self, family: Input, region: int, variable: int | tuple[int, ...], units: int) -> int:
        self._nodes.append(
            Node(
                NodeSignature(self._get_operation_index(family), 0, 0, units), region, (), variable
            )
        )
        return len(self._nodes) - 1

    def layer(self, layer: Layer, region: int, inputs: Sequence[int], units: int) -> int:
        signature = NodeSignature(
            self._get_operation_index(layer),
            len(inputs),
            self._nodes[inputs[0]].signature.units,
            units,
        )
        self._nodes.append(Node(signature, region, tuple(inputs)))
        return len(self._nodes) - 1

    def finish(self) -> LayerGraph:
        return LayerGraph(self._graph, tuple(self._operations), tuple(self._nodes))

    def _get_operation_index(self, operation: Operation) -> int:
        if id(operation) not in self._indices_by_id:
            index = self._operations.setdefault(operation, len(self._operations))
            self._indices_by_id[id(operation)] = index, operation
        return self._indices_by_id[id(operation)][0]


def expand_region_graph(
    graph: RegionGraph, families: Sequence[Input], layer: Layer, units: int, outputs: int
) -> LayerGraph:
    """Create a `layer` node per partition of `graph`, and an input node per leaf variable."""
    builder = LayerGraphBuilder(graph)
    product, mixing, dense = Product(), Mixing(), Dense()
    region_nodes: list[int] = []

    def combine_nodes(layer: Layer, region: int, inputs: list[int], units: int) -> int:
        return inputs[0] if len(inputs) == 1 else builder.layer(layer, region, inputs, units)

    for region, (variables, partitions) in enumerate(graph.regions):
        is_root = region == len(graph.regions) - 1
        output_count = outputs if is_root else units
        if variables:
            inputs = join_multivariate_inputs(families, variables)
            leaves = [builder.input(family, region, scope, units) for scope, family in inputs]
            choices = [combine_nodes(product, region, leaves, units)]
        else:
            layer_units = output_count if layer.ends_in_sum else units
            choices = [
                builder.layer(layer, region, [region_nodes[part] for part in parts], layer_units)
                for parts in partitions
            ]
        if is_root and (variables or not layer.ends_in_sum):
            choices = [builder.layer(dense, region, [choice], outputs) for choice in choices]
        region_nodes.append(combine_nodes(mixing, region, choices, output_count))
    return builder.finish()


def join_multivariate_inputs(
    families: Sequence[Input], variables: Sequence[int]
) -> list[tuple[int | tuple[int, ...], Input]]:
    """Return the scope and the family of each input node of the leaf region over `variables`."""
    inputs: list[tuple[int | tuple[int, ...], Input]] = []
    marginals = {}
    for variable in variables:
        if not isinstance(family := families[variable], MultivariateGaussian):
            inputs.append((variable, family))
        elif len(family.marginals) == 1:
            marginals[variable] = family.marginals[0]
        else:
            raise ValueError(
                f"The input of variable {variable} must have one marginal, got "
                f"{len(family.marginals)}. Pass one MultivariateGaussian for each variable."
            )
    if marginals:
        scope = tuple(marginals) if len(marginals) > 1 else next(iter(marginals))
        inputs.append((scope, join_marginals(list(marginals.values()))))
    return inputs
