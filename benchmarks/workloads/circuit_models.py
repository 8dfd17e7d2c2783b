"""Circuits over images, with the same structure and parameters in fnlib and in cirkit."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

IMAGE_SHAPE = (28, 28)
PIXEL_COUNT = math.prod(IMAGE_SHAPE)
CATEGORY_COUNT = 256
BATCH_SIZE = 128

type Scope = tuple[int, ...]


@dataclass(frozen=True)
class Model:
    graph: str
    layer: str
    unit_count: int

    def __str__(self) -> str:
        return f"{self.graph} {self.layer} {self.unit_count}"


def load_images(row_count: int, data_directory: Path | None) -> np.ndarray:
    """Return flattened MNIST images, or uniform noise if `data_directory` is None."""
    if data_directory is not None:
        return np.load(data_directory / "mnist.npz")["x_train"][:row_count].copy()
    rng = np.random.default_rng(0)
    return rng.integers(CATEGORY_COUNT, size=(row_count, PIXEL_COUNT), dtype=np.uint8)


def create_logits(role: str, scopes: Iterable[Iterable[int]], *shape: int) -> np.ndarray:
    """Return normal samples seeded by `role` and `scopes`, and so independent of node order."""
    identifier = repr((role, [sorted(map(int, scope)) for scope in scopes]))
    seed = int.from_bytes(hashlib.sha256(identifier.encode()).digest())
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def build_fnlib_circuit(model: Model) -> Any:
    import jax

    import fnlib.circuits as fc

    graph = {"quad-tree": fc.quad_tree, "quad-graph": fc.quad_graph}[model.graph](IMAGE_SHAPE)
    layer = {"cp": fc.CP(), "rank-1": fc.CP(rank=1), "tucker": fc.Tucker()}[model.layer]
    inputs = fc.Categorical(CATEGORY_COUNT)
    return fc.build(graph, inputs, layer, units=model.unit_count, key=jax.random.key(0))


def with_shared_weights(circuit: Any) -> Any:
    """Return `circuit` with the parameters that `build_cirkit_circuit` uses."""
    network, weights = circuit.plan.network, []
    scopes = [circuit.graph.scope(node.region) for node in network.nodes]

    def get_partition(node_index: int) -> list[Scope]:
        inputs = network.nodes[node_index].inputs
        return get_partition(inputs[0]) if len(inputs) == 1 else sorted(scopes[i] for i in inputs)

    for index, node in enumerate(network.nodes):
        ((name, shape),) = network.get_shapes(node.signature).items()
        match type(network.operations[node.signature.operation]).__name__:
            case "Categorical":
                logits = create_logits("input", [scopes[index]], *shape)
            case "CP":
                edges = [(scopes[i], scopes[index]) for i in node.inputs]
                logits = np.stack([create_logits("edge", edge, *shape[1:]) for edge in edges])
            case "Mixing":
                partitions = map(get_partition, node.inputs)
                logits = np.stack([create_logits("mix", parts, shape[1]) for parts in partitions])
            case _:
                logits = create_logits("sum", get_partition(index), *shape)
        weights.append({name: logits})
    return circuit.with_node_weights(weights)


def build_cirkit_circuit(model: Model, device: str, use_logits: bool = True) -> Any:
    """Return a torch module. Without `use_logits` it stores probabilities, as cirkit's EM needs."""
    import cirkit.backend.torch.semiring
    import cirkit.backend.torch.utils
    from cirkit.pipeline import PipelineContext
    from cirkit.symbolic.initializers import ConstantTensorInitializer
    from cirkit.templates import data_modalities, utils

    # libcirkit clamps logarithms at -708.4, which is above the log-likelihoods of these images.
    cirkit.backend.torch.semiring.LOG_CLAMP_MIN = -math.inf
    cirkit.backend.torch.utils.LOG_CLAMP_MIN = -math.inf
    parameterization = utils.Parameterization(
        activation="softmax" if use_logits else "none", initialization="normal"
    )
    symbolic = data_modalities.image_data(
        (1, *IMAGE_SHAPE),
        region_graph={"quad-tree": "quad-tree-2"}.get(model.graph, model.graph),
        input_layer="categorical",
        num_input_units=model.unit_count,
        sum_product_layer=model.layer,
        num_sum_units=model.unit_count,
        input_params={"probs": parameterization},
        sum_weight_param=parameterization,
    )
    for layer in symbolic.layers:
        for parameter in layer.params.values():
            (tensor,) = parameter.inputs
            logits = _create_cirkit_logits(symbolic, layer, *tensor.shape[::-1])
            values = logits if use_logits else special.softmax(logits, 0)
            tensor.initializer = ConstantTensorInitializer(values.T)
    context = PipelineContext(backend="torch", semiring="lse-sum", fold=True, optimize=True)
    return context.compile(symbolic).to(device)


def load_torch_batch(data_directory: Path | None, device: str) -> Any:
    import torch

    return torch.from_numpy(load_images(BATCH_SIZE, data_directory)).to(device, torch.long)


def _create_cirkit_logits(
    symbolic: Any, layer: Any, choice_count: int, unit_count: int
) -> np.ndarray:
    def get_partition(layer: Any) -> list[Scope]:
        inputs = symbolic.layer_inputs(layer)
        scopes = (tuple(sorted(symbolic.layer_scope(child))) for child in inputs)
        return get_partition(inputs[0]) if len(inputs) == 1 else sorted(scopes)

    scope, inputs = symbolic.layer_scope(layer), symbolic.layer_inputs(layer)
    if not inputs:
        return create_logits("input", [scope], choice_count, unit_count)
    if len(inputs) > 1:
        partitions = map(get_partition, inputs)
        return np.stack([create_logits("mix", parts, unit_count) for parts in partitions])
    if choice_count != unit_count:
        return create_logits("sum", get_partition(layer), choice_count, unit_count)
    (product,) = symbolic.layer_outputs(layer)
    return create_logits("edge", [scope, symbolic.layer_scope(product)], choice_count, unit_count)
