"""Construct circuits and move them between devices."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from fnlib._common import check_integer
from fnlib.circuits._graphs.regions import RegionGraph
from fnlib.circuits._model.circuit import Circuit, check_model
from fnlib.circuits._model.fold_plan import create_fold_plan
from fnlib.circuits._model.layer_graph import LayerGraph, expand_region_graph
from fnlib.circuits._model.parameters import WeightSource, create_initial_weights, fold_weights
from fnlib.circuits._model.sharding import (
    canonicalize_mesh,
    get_fold_shard_count,
    ignore_ambient_mesh,
    place_weights,
)
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import Layer
from fnlib.tuning import format_bytes, free_memory

type InputFamilies = Input | Sequence[Input] | Mapping[str, Input]


@ignore_ambient_mesh
def build(
    graph: RegionGraph,
    inputs: InputFamilies,
    layer: Layer,
    *,
    units: int,
    outputs: int = 1,
    fold: bool = True,
    mesh: Mesh | None = None,
    key: PRNGKeyArray,
) -> Circuit:
    """Build a circuit with randomly initialized parameters.

    >>> import jax, fnlib.circuits as fc
    >>> build(fc.quad_tree((4, 4)), fc.Categorical(256), fc.CP(), units=8, key=jax.random.key(0))
    Circuit(shape=(4, 4), Categorical + CP + Dense, 8 units, 34,696 parameters)

    Args:
        graph: The region graph over the variables.
        inputs: One input family for all variables, one per variable, or a mapping from column
            names to families.
        layer: The layer that is applied to every partition.
        units: The number of distributions per region.
        outputs: The number of classes. Output `c` is the distribution of the data given class `c`.
        fold: Whether to batch independent nodes into one operation. Only speed depends on it.
        mesh: The devices to create the parameters on, as in `shard`.
        key: Seeds the parameters.

    Returns:
        A normalized circuit.

    Raises:
        ValueError: If `inputs` does not match `graph`, or the parameters do not fit in memory.
    """
    if not isinstance(graph, RegionGraph):
        raise TypeError(f"graph must be a region graph like quad_tree((28, 28)), got {graph!r}.")
    if not isinstance(layer, Layer):
        raise TypeError(f"layer must be a layer like CP(), got {layer!r}.")
    columns, families = get_column_names(inputs), to_family_list(inputs, graph.variables)
    units, outputs = check_integer("units", units), check_integer("outputs", outputs)
    network = expand_region_graph(graph, families, layer, units, outputs)
    mesh = canonicalize_mesh(mesh)
    check_parameter_memory(network, jnp.result_type(float), mesh)
    plan = create_fold_plan(network, bool(fold), get_fold_shard_count(mesh))
    return Circuit(create_initial_weights(plan, key, mesh), plan, columns, mesh=mesh)


def assemble_circuit(
    network: LayerGraph, source: WeightSource, template: Circuit, mesh: Mesh | None, dtype: np.dtype
) -> Circuit:
    """Return a circuit with the given nodes and parameters, and the metadata of `template`."""
    check_parameter_memory(network, dtype, mesh)
    plan = create_fold_plan(network, template.plan.folded, get_fold_shard_count(mesh))
    weights = fold_weights(plan, source, dtype, mesh)
    return dataclasses.replace(template, plan=plan, mesh=mesh).with_weights(weights)


@ignore_ambient_mesh
def shard(circuit: Circuit, mesh: Mesh | None) -> Circuit:
    """Move a circuit to a mesh, on which its queries and `fit` then run.

    Args:
        circuit: The circuit, which is not modified.
        mesh: A mesh with the axis "data", which shards rows, "fold", which shards parameters, or
            both. None selects the default device.

    Returns:
        A circuit with the same distribution. If the size of the fold axis changes, so does the
        structure of its `weights`.

    Raises:
        ValueError: If `mesh` has other axes, or the fold axis changes under `jit` or `grad`.
    """
    check_model(circuit)
    mesh = canonicalize_mesh(mesh)
    if mesh == circuit.mesh:
        return circuit
    if circuit.is_sequence_model:
        raise ValueError(f"`mesh` must be None for an HMM, got {mesh}.")
    has_tracers = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(circuit))
    if get_fold_shard_count(mesh) == circuit.plan.shard_count:
        weights = (
            circuit.weights if has_tracers else place_weights(circuit.plan, circuit.weights, mesh)
        )
        return dataclasses.replace(circuit, weights=weights, mesh=mesh)
    if has_tracers:
        raise ValueError("To shard by fold, call shard(circuit, mesh) outside jit and grad.")
    node_weights = circuit.node_weights()
    network, dtype = circuit.plan.network, circuit.dtype
    return assemble_circuit(
        network, lambda node, name: node_weights[node][name], circuit, mesh, dtype
    )


def apply_mesh(circuit: Circuit, mesh: Mesh | None) -> Circuit:
    """Apply the `mesh` argument of a query, for which None means the circuit's current mesh."""
    check_model(circuit)
    return circuit if mesh is None else shard(circuit, mesh)


def check_parameter_memory(network: LayerGraph, dtype: np.dtype, mesh: Mesh | None = None) -> None:
    """Raise ValueError if the parameters of `network` would not fit in free device memory."""
    size = network.parameter_count * dtype.itemsize // get_fold_shard_count(mesh)
    # Stacking the parameters into folds briefly holds two copies.
    if 2 * size > (free_bytes := free_memory()):
        formatted = format_bytes(size) if size < 2**100 else f"2**{size.bit_length() - 1} bytes"
        raise ValueError(
            f"This circuit's parameters take {formatted}, and creating them up to twice that, but "
            f"only {format_bytes(free_bytes)} is free. Use fewer units or, with Tucker, a lower "
            "arity."
        )


def get_column_names(inputs: Any) -> tuple[str, ...] | None:
    """Return the keys of the `inputs` argument of `build`, if it is a mapping."""
    columns = tuple(inputs) if isinstance(inputs, Mapping) else None
    if columns and not all(isinstance(name, str) for name in columns):
        raise TypeError(
            f"The keys of inputs must be strings, got {reprlib.repr(columns)}. Pass a list of "
            "families to match columns by position."
        )
    return columns


def to_family_list(inputs: Any, variable_count: int) -> list[Input]:
    """Validate the `inputs` argument of `build`, and return one family per variable."""
    if isinstance(inputs, Mapping):
        inputs = list(inputs.values())
    families = list(inputs) if isinstance(inputs, list | tuple) else [inputs] * variable_count
    if invalid := [family for family in families if not isinstance(family, Input)]:
        raise TypeError(f"inputs must hold families like Categorical(256), got {invalid[0]!r}.")
    if len(families) != variable_count:
        raise ValueError(
            f"inputs must have one entry per variable: expected {variable_count}, got "
            f"{len(families)}."
        )
    return families
