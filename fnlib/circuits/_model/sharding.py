"""Shard circuits over a mesh: rows along its "data" axis, and parameters along "fold"."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from fnlib.circuits._model.fold_plan import FoldPlan
from fnlib.circuits._nodes.inputs import Weights

DATA_AXIS, FOLD_AXIS = "data", "fold"


def canonicalize_mesh(mesh: Mesh | None) -> Mesh | None:
    """Return a mesh of the same devices with the automatic axes ("data", "fold")."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}.")
    axis_names = mesh.axis_names
    if not set(axis_names) <= {DATA_AXIS, FOLD_AXIS}:
        raise ValueError(f'mesh may have only the axes "data" and "fold", got {axis_names}.')
    devices = mesh.devices.T if axis_names == (FOLD_AXIS, DATA_AXIS) else mesh.devices
    return Mesh(devices.reshape(-1, get_fold_shard_count(mesh)), (DATA_AXIS, FOLD_AXIS))


def ignore_ambient_mesh[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Clear the mesh of `jax.set_mesh` in calls whose arguments carry their own mesh.

    JAX rejects a `shard_map` over a mesh that differs from the ambient one.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if jax.sharding.get_abstract_mesh().empty or not any(
            isinstance(getattr(argument, "mesh", argument), Mesh)
            for argument in (*args, *kwargs.values())
        ):
            return function(*args, **kwargs)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return function(*args, **kwargs)

    return wrapper


def get_fold_shard_count(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.shape.get(FOLD_AXIS, 1)


def get_data_shard_count(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.shape[DATA_AXIS]


def get_weight_specs(plan: FoldPlan) -> tuple[PartitionSpec, ...]:
    """Return the partition spec of each stage's parameters."""
    return tuple(PartitionSpec(FOLD_AXIS if stage.sharded else None) for stage in plan.stages)


def place_weights(
    plan: FoldPlan, weights: Sequence[PyTree], mesh: Mesh | None
) -> tuple[Weights, ...]:
    """Transfer each stage's parameters to `mesh`, or to the default device."""
    if mesh is None:
        return jax.device_put(jax.tree.map(to_host, tuple(weights)))
    if mesh.is_multi_process:
        weights = jax.tree.map(to_host, weights)
        _check_equal_in_processes(weights)
    shardings = (NamedSharding(mesh, spec) for spec in get_weight_specs(plan))
    return tuple(map(put_sharded, weights, shardings))


def _check_equal_in_processes(weights: PyTree) -> None:
    """Raise unless all processes pass the same arrays, since their replicas would stay unequal."""
    checksum = 0
    for array in jax.tree.leaves(weights):
        checksum = zlib.crc32(np.ravel(array).view(np.uint8).data, checksum)
    if len(np.unique(multihost_utils.process_allgather(np.uint32(checksum)))) > 1:
        raise ValueError(
            "The circuit's parameters differ between the processes of `mesh`. Create it from the "
            "same key, and pass the same rows to `initialise` or `learn`, in every process."
        )


def put_sharded(arrays: PyTree, sharding: jax.sharding.Sharding) -> PyTree:
    """Shard `arrays`, which are equal in all processes, sending each device only its shard."""

    def put_array(array: Array | np.ndarray) -> Array:
        host_array = to_host(array)
        return jax.make_array_from_callback(host_array.shape, sharding, host_array.__getitem__)

    return jax.tree.map(put_array, arrays)


def to_host(array: Array | np.ndarray) -> np.ndarray:
    """Return the unsharded array. This is a collective if the array spans several processes."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def get_local_shard(array: Array | np.ndarray, is_sharded: bool) -> Any:
    """Inside `shard_map`, return this device's slice of the first axis of a replicated array."""
    if not is_sharded:
        return array
    size = len(array) // lax.axis_size(FOLD_AXIS)
    return lax.dynamic_slice_in_dim(jnp.asarray(array), lax.axis_index(FOLD_AXIS) * size, size)


def gather_shards(array: Array, is_sharded: bool) -> Array:
    """Invert `get_local_shard`."""
    return lax.all_gather(array, FOLD_AXIS, tiled=True) if is_sharded else array


def zero_replicas(plan: FoldPlan, array: Array) -> Array:
    """Zero `array` on all fold shards but the first, so that a sum counts it once."""
    return array if plan.shard_count == 1 else jnp.where(lax.axis_index(FOLD_AXIS) == 0, array, 0)


def sum_over_shards(plan: FoldPlan, arrays: PyTree) -> PyTree:
    """Sum `arrays` over the mesh's fold axis."""
    return arrays if plan.shard_count == 1 else lax.psum(arrays, FOLD_AXIS)
