"""Multi-process meshes: each process has its own rows, and all make the same calls."""

import functools

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float, PyTree

from fnlib.circuits._model.sharding import DATA_AXIS, FOLD_AXIS, get_data_shard_count


def is_multi_process(mesh: Mesh | None) -> bool:
    if mesh is None or not mesh.is_multi_process:
        return False
    if mesh.size != jax.process_count() * len(mesh.local_devices):
        raise ValueError(
            f"mesh must have equally many devices from each of the {jax.process_count()} "
            f"processes, but {len(mesh.local_devices)} of its {mesh.size} are from this one."
        )
    return True


def gather_from_processes(mesh: Mesh | None, *values: float) -> Float[np.ndarray, "process value"]:
    """Return the `values` of every process."""
    local_values = np.array(values, np.float64)
    if not is_multi_process(mesh):
        return local_values[None]
    # Transfer the bits as uint32, because JAX would round float64 to float32.
    words = multihost_utils.process_allgather(local_values.view(np.uint32))
    return np.asarray(words).view(np.float64)


def get_process_index(mesh: Mesh | None) -> int:
    """Return this process's row in the result of `gather_from_processes`."""
    return jax.process_index() if is_multi_process(mesh) else 0


def get_row_multiple(mesh: Mesh | None) -> int:
    """Return the number that must divide this process's row count in a batch."""
    if mesh is not None and is_multi_process(mesh):
        return len(mesh.local_devices)
    return get_data_shard_count(mesh)


def create_global_batch(mesh: Mesh | None, arrays: PyTree, axis: int = 0) -> PyTree:
    """Concatenate the rows of all processes along `axis`, into arrays on the mesh."""
    if mesh is None:
        return arrays
    mesh_axes = (DATA_AXIS, FOLD_AXIS) if is_multi_process(mesh) else DATA_AXIS
    sharding = NamedSharding(mesh, PartitionSpec(*[None] * axis, mesh_axes))
    return jax.tree.map(functools.partial(jax.make_array_from_process_local_data, sharding), arrays)


def get_local_rows(mesh: Mesh | None, array: jax.Array) -> np.ndarray:
    """Return the rows of a global batch's result that belong to this process."""
    if mesh is None or not is_multi_process(mesh):
        return np.asarray(array)
    resharded = jax.device_put(array, NamedSharding(mesh, PartitionSpec((DATA_AXIS, FOLD_AXIS))))
    shards = sorted(resharded.addressable_shards, key=lambda shard: shard.index[0].start)
    return np.concatenate([shard.data for shard in shards])
