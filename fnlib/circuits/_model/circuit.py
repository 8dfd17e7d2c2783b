"""The circuit model."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fnlib.circuits._graphs.regions import RegionGraph
from fnlib.circuits._model.fold_plan import FoldPlan
from fnlib.circuits._model.parameters import NodeWeights, fold_weights, unfold_weights
from fnlib.circuits._model.schema import Categories, ColumnNames, Schema, Variable, merge_schema
from fnlib.circuits._nodes.inputs import Weights


class Circuit(eqx.Module):
    """Represent a normalized, smooth and decomposable probabilistic circuit.

    Create one with `build`. Its arrays are exactly its parameters, and any values of them define a
    distribution. The constructor's `sparse` has no effect: underflow is detected at run time.
    """

    weights: tuple[Weights, ...]
    """The parameters of each stage of `plan`. Their order is not part of the interface."""
    plan: FoldPlan = eqx.field(static=True)
    schema: Schema | None = eqx.field(static=True)
    """The name, type and categories of each variable, if the circuit has any."""
    squared: bool = eqx.field(static=True)
    """Whether the distribution is the normalized square of a circuit with signed weights."""
    mesh: Mesh | None = eqx.field(static=True)
    """The devices that hold the parameters and run every query. See `shard`."""
    class_prior: tuple[float, ...] | None = eqx.field(static=True)
    """The probability of each output's class, which `fit` sets from its `labels`."""
    is_sequence_model: ClassVar[bool] = False
    # `dataclasses.replace` reads these two through their properties, and passes them to `__init__`.
    columns: dataclasses.InitVar[ColumnNames | None]
    levels: dataclasses.InitVar[tuple[Categories | None, ...] | None]

    def __init__(
        self,
        weights: tuple[Weights, ...],
        plan: FoldPlan,
        columns: ColumnNames | None = None,
        levels: tuple[Categories | None, ...] | None = None,
        squared: bool = False,
        sparse: bool = False,
        mesh: Mesh | None = None,
        *,
        schema: Schema | None = None,
        class_prior: Sequence[float] | None = None,
    ) -> None:
        self.weights, self.plan = weights, plan
        self.schema = merge_schema(schema, columns, levels, plan.network.graph.variables)
        self.squared, self.mesh = squared, mesh
        self.class_prior = None if class_prior is None else tuple(map(float, class_prior))

    @property
    def columns(self) -> ColumnNames | None:
        """The names by which a DataFrame's columns are matched to the variables."""
        return self.schema.names if self.schema else None

    @property
    def levels(self) -> tuple[Categories | None, ...] | None:
        """For each variable that has them, the labels of its values 0, 1, 2, ..."""
        return self.schema.categories if self.schema else None

    @property
    def classes(self) -> Categories | None:
        """The label of each output, if the circuit was fitted with text labels."""
        return self.schema.classes if self.schema else None

    @property
    def graph(self) -> RegionGraph:
        return self.plan.network.graph

    @property
    def outputs(self) -> int:
        return self.plan.network.outputs

    @property
    def parameter_count(self) -> int:
        return self.plan.network.parameter_count

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(*{array.dtype for array in jax.tree.leaves(self.weights)})

    def node_weights(self) -> list[NodeWeights]:
        """Return the parameters of each node of `plan.network`, as NumPy arrays."""
        return unfold_weights(self.plan, self.weights)

    def with_node_weights(self, weights: Sequence[NodeWeights]) -> Self:
        """Return this circuit with new parameters, in the form that `node_weights` returns.

        Raises:
            ValueError: If `weights` has the wrong length, or an array has the wrong shape.
        """
        network = self.plan.network
        if len(weights) != len(network.nodes):
            raise ValueError(
                f"`weights` must have one entry per node: expected {len(network.nodes)}, "
                f"got {len(weights)}."
            )
        for index, (node, arrays) in enumerate(zip(network.nodes, weights, strict=True)):
            shapes = {name: np.shape(array) for name, array in arrays.items()}
            if shapes != (expected := network.get_shapes(node.signature)):
                raise ValueError(f"`weights[{index}]` must have shapes {expected}, got {shapes}.")
        stacked = fold_weights(
            self.plan, lambda node, name: weights[node][name], self.dtype, self.mesh
        )
        return self.with_weights(stacked)

    def with_weights(self, weights: Sequence[Weights]) -> Self:
        """Return this circuit with new parameters, in the form of `weights`."""
        return eqx.tree_at(lambda circuit: circuit.weights, self, tuple(weights))

    def __repr__(self) -> str:
        network = self.plan.network
        fields = [
            f"shape={self.graph.shape}",
            *([f"{self.outputs} outputs"] if self.outputs > 1 else []),
            *(["squared"] if self.squared else []),
            " + ".join(dict.fromkeys(type(op).__name__ for op in network.operations)),
            f"{max(s.units for s in network.nodes_by_signature if not s.arity)} units",
            f"{self.parameter_count:,} parameters",
        ]
        return f"{type(self).__name__}({', '.join(fields)})"


def replace_schema[C: Circuit](circuit: C, schema: Schema | None) -> C:
    """Return `circuit` with another schema. Without one, it reads encoded rows by position."""
    columns, levels = (schema.names, schema.categories) if schema else (None, None)
    return dataclasses.replace(circuit, schema=schema, columns=columns, levels=levels)


def get_variables(circuit: Circuit) -> tuple[Variable, ...]:
    """Return the record of each variable, which is the default one if there is no schema."""
    return circuit.schema.variables if circuit.schema else (Variable(),) * circuit.graph.variables


def check_model(circuit: object) -> None:
    if not isinstance(circuit, Circuit):
        raise TypeError(f"`circuit` must be a Circuit, got {type(circuit).__name__}.")


def check_circuit(circuit: Circuit) -> None:
    """Like `check_model`, but reject an `HMM`, whose layer graph describes only one step."""
    check_model(circuit)
    if circuit.is_sequence_model:
        raise TypeError("`circuit` must have a fixed set of variables here, got an HMM.")


def check_monotone(circuit: Circuit, purpose: str) -> None:
    check_circuit(circuit)
    if circuit.squared:
        raise ValueError(
            f"{purpose} requires non-negative weights, but `circuit` is a squared circuit."
        )
