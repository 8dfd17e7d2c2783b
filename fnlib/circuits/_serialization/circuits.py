"""Convert circuits to and from a JSON structure and tensors. See docs/circuits/files.md."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from fnlib.circuits._data.categories import to_name_key
from fnlib.circuits._graphs.regions import RegionGraph
from fnlib.circuits._model.build import check_parameter_memory
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.fold_plan import create_fold_plan
from fnlib.circuits._model.hmm import HMM
from fnlib.circuits._model.layer_graph import LayerGraph, Node, NodeSignature, Operation
from fnlib.circuits._model.parameters import WeightSource, fold_weights
from fnlib.circuits._model.processes import get_process_index
from fnlib.circuits._model.sharding import canonicalize_mesh, get_fold_shard_count
from fnlib.circuits._nodes.discrete import Bernoulli, Binomial, BlockCategorical, Categorical
from fnlib.circuits._nodes.gaussian import Gaussian
from fnlib.circuits._nodes.layers import CP, CPTransposed, Dense, Mixing, Monarch, Product, Tucker
from fnlib.circuits._nodes.logistic import DiscretizedLogistic
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian
from fnlib.circuits._nodes.parametric import LogNormal, Poisson, StudentT
from fnlib.circuits._nodes.warped_gaussian import WarpedGaussian
from fnlib.circuits._serialization.container import FilePath, Tensors, read_file, write_file
from fnlib.circuits._serialization.schemas import describe_schema, parse_schema

_INPUT_CLASSES = (
    Bernoulli,
    Binomial,
    BlockCategorical,
    Categorical,
    DiscretizedLogistic,
    Gaussian,
    LogNormal,
    MultivariateGaussian,
    Poisson,
    StudentT,
    WarpedGaussian,
)
_BUILT_IN_CLASSES = (*_INPUT_CLASSES, CP, CPTransposed, Dense, Mixing, Monarch, Product, Tucker)


def save(path: FilePath, circuit: Circuit) -> None:
    """Write a circuit to one safetensors file, atomically.

    Args:
        path: The output file. A special file, such as a FIFO, is written to and not replaced.
        circuit: The circuit. If its mesh spans several processes, all of them must call `save`.

    Raises:
        OSError: If the write fails. An existing file is then unchanged.
    """
    if not isinstance(circuit, Circuit):
        raise TypeError(
            f"circuit must be a Circuit, got {type(circuit).__name__}. Call save(path, circuit)."
        )
    tensors = to_tensors(circuit)
    if get_process_index(circuit.mesh) == 0:
        write_file(path, describe_circuit(circuit), tensors)


def load(
    path: FilePath,
    *,
    custom: Iterable[type[Operation]] = (),
    mesh: Mesh | None = None,
    dtype: DTypeLike | None = None,
) -> Circuit:
    """Read a circuit from a file of `save` or a checkpoint of `fit`, without running its contents.

    Args:
        path: The input file.
        custom: The classes of the circuit's user-defined layers and input families.
        mesh: The devices to load the parameters onto, as in `shard`.
        dtype: The floating-point type to convert the parameters to. The default is the file's.

    Returns:
        The saved circuit.

    Raises:
        ValueError: If the file is corrupt, is not a circuit file or has a newer format, or if the
            parameters are float64 and `jax_enable_x64` is off.
    """
    structure, tensors = read_file(path)
    network = _parse_layer_graph(path, structure, custom)
    source, saved_dtype = create_weight_source(path, network, tensors)
    dtype = _check_dtype(path, saved_dtype if dtype is None else np.dtype(dtype))
    mesh = canonicalize_mesh(mesh)
    if structure.get("hmm") and mesh is not None:
        raise ValueError(f"`mesh` must be None for an HMM, got {mesh}.")
    check_parameter_memory(network, dtype, mesh)
    plan = create_fold_plan(network, structure["fold"], get_fold_shard_count(mesh))
    circuit = (HMM if structure.get("hmm") else Circuit)(
        (),
        plan,
        columns=_to_tuples(structure["columns"]),
        levels=_to_tuples(structure["levels"]),
        squared=structure["squared"],
        mesh=mesh,
        schema=parse_schema(structure["schema"]) if "schema" in structure else None,
        class_prior=_to_tuples(structure.get("class_prior")),
    )
    return circuit.with_weights(fold_weights(plan, source, dtype, mesh))


def to_tensors(circuit: Circuit, prefix: str = "") -> Tensors:
    """Return the parameters in an order that is independent of folds and devices."""
    network, weights = circuit.plan.network, circuit.node_weights()
    return {
        f"{prefix}{index}.{name}": np.stack([weights[node][name] for node in nodes])
        for index, (signature, nodes) in enumerate(network.nodes_by_signature.items())
        for name in network.get_shapes(signature)
    }


def create_weight_source(
    path: FilePath, network: LayerGraph, tensors: Tensors, prefix: str = ""
) -> tuple[WeightSource, np.dtype]:
    """Invert `to_tensors`. Also return a dtype that represents all the parameters exactly."""
    weights, dtypes = {}, set()
    for index, (signature, nodes) in enumerate(network.nodes_by_signature.items()):
        for name, shape in network.get_shapes(signature).items():
            tensor_name = f"{prefix}{index}.{name}"
            tensor = tensors.get(tensor_name)
            if tensor is None or tensor.shape != (len(nodes), *shape):
                class_name = type(network.operations[signature.operation]).__name__
                raise ValueError(
                    f"{path} has no parameter {name!r} of shape {shape}, which {class_name} needs."
                )
            if not jnp.issubdtype(tensor.dtype, jnp.floating):
                raise ValueError(
                    f"{path} is corrupt: the tensor {tensor_name!r} has dtype {tensor.dtype}, but "
                    "parameters are floating-point."
                )
            weights.update(((node, name), row) for node, row in zip(nodes, tensor, strict=True))
            dtypes.add(tensor.dtype)
    return lambda node, name: weights[node, name], functools.reduce(jnp.promote_types, dtypes)


def describe_circuit(circuit: Circuit) -> dict[str, Any]:
    """Return everything but the parameters, in the form of the file's `structure`."""
    structure = _describe_model(circuit)
    if isinstance(circuit, HMM):
        structure["hmm"] = True
    if circuit.class_prior is not None:
        structure["class_prior"] = circuit.class_prior
    if circuit.schema is not None:
        structure["schema"] = describe_schema(circuit.schema)
    return structure


def compute_circuit_checksum(circuit: Circuit) -> int:
    """Return the checksum by which checkpoints identify a circuit. It is part of the format."""
    checksum = zlib.crc32(json.dumps(_describe_model(circuit)).encode())
    for tensor in to_tensors(circuit).values():
        checksum = zlib.crc32(tensor.view(np.uint8).data, checksum)
    return checksum


def _describe_model(circuit: Circuit) -> dict[str, Any]:
    """Return the required keys. Checksums cover them, so add new keys in `describe_circuit`."""
    network = circuit.plan.network
    indices = {signature: index for index, signature in enumerate(network.nodes_by_signature)}
    return {
        "shape": network.graph.shape,
        "regions": network.graph.regions,
        "columns": to_name_key(circuit.columns),
        "levels": circuit.levels,
        "squared": circuit.squared,
        "operations": [
            (_get_class_name(type(operation)), _get_settings(operation))
            for operation in network.operations
        ],
        "kinds": list(indices),
        "nodes": [(indices[signature], *fields) for signature, *fields in network.nodes],
        "fold": circuit.plan.folded,
    }


def _parse_layer_graph(
    path: FilePath, structure: dict[str, Any], custom: Iterable[type[Operation]]
) -> LayerGraph:
    classes = {_get_class_name(cls): cls for cls in (*_BUILT_IN_CLASSES, *custom)}
    if unknown := [name for name, _ in structure["operations"] if name not in classes]:
        name = unknown[0].removeprefix("custom.")
        fix = "Upgrade fnlib" if name == unknown[0] else f"Pass it as load(path, custom=[{name}])"
        raise ValueError(f"{path} uses the unknown class {name}. {fix}.")
    operations = tuple(
        classes[name](**{field: _to_tuples(value) for field, value in settings.items()})
        for name, settings in structure["operations"]
    )
    signatures = [NodeSignature(*fields) for fields in structure["kinds"]]
    nodes = (Node(signatures[index], *fields) for index, *fields in _to_tuples(structure["nodes"]))
    graph = RegionGraph(structure["shape"], structure["regions"])
    return LayerGraph(graph, operations, tuple(nodes))


def _check_dtype(path: FilePath, dtype: np.dtype) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, got {dtype}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"Cannot load {path} as {dtype} while jax_enable_x64 is off. Enable it, or pass "
            "dtype=jnp.float32 to round the parameters."
        )
    return dtype


def _get_class_name(cls: type) -> str:
    return cls.__name__ if cls in _BUILT_IN_CLASSES else f"custom.{cls.__name__}"


def _get_settings(operation: Operation) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(operation) if field.init)
    if isinstance(operation, MultivariateGaussian):
        return {"marginals": list(map(dataclasses.astuple, operation.marginals))}
    return {name: getattr(operation, name) for name in names}


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
