"""Initialize parameters per node, and convert them between node order and fold order."""

import zlib
from collections.abc import Callable, Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, PRNGKeyArray, UInt32

from fnlib.circuits._graphs.arguments import to_seed_words
from fnlib.circuits._model.fold_plan import FoldPlan, Parameter
from fnlib.circuits._model.sharding import place_weights, to_host
from fnlib.circuits._nodes.inputs import Weights

type NodeWeights = dict[str, Float[np.ndarray, "..."]]
# Maps a node index and a parameter name to the parameter's value.
type WeightSource = Callable[[int, str], Float[np.ndarray, "..."]]


def create_initial_weights(
    plan: FoldPlan, key: PRNGKeyArray, mesh: Mesh | None
) -> tuple[Weights, ...]:
    """Sample parameters that depend only on `key` and the node, and not on the folding."""
    network, dtype = plan.network, jnp.result_type(float)

    # This samples with NumPy, because compiling JAX's generator for each shape takes seconds.
    def sample_weights(seed: UInt32[np.ndarray, " word"]) -> tuple[NodeWeights, ...]:
        seed_words = np.asarray(seed).tolist()

        def sample_parameter(node: int, name: str) -> Float[np.ndarray, "..."]:
            signature = network.nodes[node].signature
            rng = np.random.default_rng([*seed_words, node, zlib.crc32(name.encode())])
            shape = network.get_shapes(signature)[name]
            return network.operations[signature.operation].initial(name, shape, rng)

        return _stack_weights(plan, sample_parameter, dtype)

    seed = to_seed_words(key)
    if not isinstance(seed, jax.core.Tracer):
        return place_weights(plan, sample_weights(np.asarray(seed)), mesh)
    result_shapes = tuple(
        {
            name: jax.ShapeDtypeStruct(_get_stacked_shape(parameter), dtype)
            for name, parameter in stage.parameters.items()
        }
        for stage in plan.stages
    )
    return jax.pure_callback(sample_weights, result_shapes, seed, vmap_method="sequential")


def unfold_weights(plan: FoldPlan, weights: Sequence[Weights]) -> list[NodeWeights]:
    """Return each node's parameters, on the host."""
    node_weights: list[NodeWeights] = [{} for _ in plan.network.nodes]
    for stage, arrays in zip(plan.stages, weights, strict=True):
        for name, parameter in stage.parameters.items():
            for node, view in _split_by_node(parameter, to_host(arrays[name])):
                node_weights[node][name] = view
    return node_weights


def fold_weights(
    plan: FoldPlan, source: WeightSource, dtype: np.dtype, mesh: Mesh | None = None
) -> tuple[Weights, ...]:
    """Stack the nodes' parameters in the order of `plan`, and transfer them to the devices."""
    return place_weights(plan, _stack_weights(plan, source, dtype), mesh)


def _stack_weights(
    plan: FoldPlan, source: WeightSource, dtype: np.dtype
) -> tuple[NodeWeights, ...]:
    weights: tuple[NodeWeights, ...] = tuple({} for _ in plan.stages)
    for stage, arrays in zip(plan.stages, weights, strict=True):
        for name, parameter in stage.parameters.items():
            arrays[name] = np.empty(_get_stacked_shape(parameter), dtype)
            for node, view in _split_by_node(parameter, arrays[name]):
                view[...] = source(node, name)
    return weights


def _get_stacked_shape(parameter: Parameter) -> tuple[int, ...]:
    return *parameter.nodes.shape, *parameter.shape


def _split_by_node(parameter: Parameter, array: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each node's index with a view of its part of `array`."""
    rows = array.reshape(parameter.nodes.size, *parameter.shape)
    nodes, starts, counts = np.unique(parameter.nodes, return_index=True, return_counts=True)
    return [
        (node, rows[start, ...] if parameter.slots is None else rows[start : start + count])
        for node, start, count in zip(nodes.tolist(), starts.tolist(), counts.tolist(), strict=True)
    ]
