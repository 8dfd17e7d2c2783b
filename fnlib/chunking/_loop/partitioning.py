"""Run a job on several devices, each of which loops over its own shard of the grid."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from fnlib._common import is_prng_key
from fnlib.chunking._loop.job import GridAxes, Job
from fnlib.chunking._loop.loop import get_accumulator_dtype
from fnlib.jaxprs import jax_internals
from fnlib.jaxprs.digest import compute_exact_digest
from fnlib.jaxprs.meshes import disable_mesh
from fnlib.tuning import key_digest


def run_partitioned(
    job: Job,
    create_runner: Callable[[Job], Callable[..., Sequence[Array]]],
    devices: Sequence[jax.Device],
    operands: Sequence[Array],
) -> list[Array]:
    """Call `create_runner(shard_job)(*shards)` on each device, and return the global results.

    The grid is sharded like the operands. An operand that is sharded along another axis is
    resharded along the grid. An operand without an axis along a grid dimension is replicated over
    it, and such a result is summed over it.
    """
    # The partitioner sees a PRNG key as its raw data.
    key_dtypes = _get_key_dtypes(operands)
    arrays = _unwrap_keys(operands)
    result_types = jax.eval_shape(lambda *results: _unwrap_keys(results), *job.out_avals)

    # The partitioner calls these functions on another thread, which has default settings.
    def partition(_: Any, sharded_arrays: Sequence[Any], __: Any) -> Any:
        mesh, specs = _infer_mesh(devices, sharded_arrays)
        mesh_axes = _assign_mesh_axes(job, mesh, sharded_arrays, specs)
        shard_counts = [math.prod(mesh.shape[name] for name in names) for names in mesh_axes]
        grid = tuple(length // count for length, count in zip(job.grid, shard_counts, strict=True))
        with disable_mesh(), jax.enable_x64(job.x64):
            run_shard = create_runner(job.with_grid(grid))

        def create_sharding(array: Any, axes: GridAxes) -> NamedSharding:
            names_by_axis = dict(zip(axes, mesh_axes, strict=True))
            return NamedSharding(mesh, PartitionSpec(*map(names_by_axis.get, range(array.ndim))))

        def reduce_result(result: Array, axes: GridAxes, result_type: Any) -> Array:
            reduced = [names for names, axis in zip(mesh_axes, axes, strict=True) if axis is None]
            if any(reduced):
                accumulator = result.astype(get_accumulator_dtype(result.dtype))
                result = jax.lax.psum(accumulator, sum(reduced, ()))
            return result.astype(result_type.dtype)

        def run_local(*shards: Array) -> list[Array]:
            with disable_mesh(), jax.enable_x64(job.x64):
                results = _unwrap_keys(run_shard(*map(_wrap_key, shards, key_dtypes)))
                return list(map(reduce_result, results, job.out_axes, result_types))

        result_shardings = list(map(create_sharding, result_types, job.out_axes))
        return mesh, run_local, result_shardings, tuple(map(create_sharding, arrays, job.in_axes))

    # Only the result types of this function are used. The partitioner replaces it with `run_local`.
    call = custom_partitioning(lambda *_: [jnp.zeros(y.shape, y.dtype) for y in result_types])
    operand_factors = _format_factors(arrays, job.in_axes, "a")
    result_factors = _format_factors(result_types, job.out_axes, "b")
    rule = f"{operand_factors} -> {result_factors}"
    call.def_partition(partition, sharding_rule=rule, decode_shardings=False)
    # JAX's persistent cache is queried before partitioning, so the program must identify the job.
    with set_xla_metadata(fnlib_work=key_digest((compute_exact_digest(job.sample), repr(job)))):
        results = call(*arrays)
    return list(map(_wrap_key, results, _get_key_dtypes(job.out_avals)))


def _format_factors(arrays: Sequence[Any], grid_axes: Sequence[GridAxes], prefix: str) -> str:
    """Format one side of a Shardy rule, which proposes one sharding for axes with one factor.

    Non-grid axes of equal length in chunked arrays share a factor, so that their sharding
    propagates to the results, which would otherwise be gathered.
    """
    terms = []
    for index, (array, axes) in enumerate(zip(arrays, grid_axes, strict=True)):
        group = f"{prefix}{index}" if set(axes) <= {None} else "chunked"
        counters = collections.defaultdict(itertools.count)
        factors = [
            f"grid{axes.index(axis)}" if axis in axes else f"{group}_{size}_{next(counters[size])}"
            for axis, size in enumerate(array.shape)
        ]
        terms.append(" ".join(factors))
    return ", ".join(terms)


def _assign_mesh_axes(
    job: Job, mesh: Mesh, arrays: Sequence[Any], specs: Sequence[PartitionSpec]
) -> list[tuple[str, ...]]:
    """Return the mesh axes that shard each grid dimension. Larger operands have priority."""
    aligned, resharded = [], []
    for index in sorted(range(len(arrays)), key=lambda index: -arrays[index].size):
        dims = {axis: dim for dim, axis in enumerate(job.in_axes[index]) if axis is not None}
        for axis, entry in enumerate(specs[index]):
            for name in [entry] if isinstance(entry, str) else entry or ():
                if axis in dims:
                    aligned.append((name, dims[axis]))
                else:
                    resharded += [(name, dim) for dim in dims.values()]
    mesh_axes: list[tuple[str, ...]] = [()] * len(job.grid)
    for name, dim in aligned + resharded:
        shard_count = math.prod(mesh.shape[other] for other in (*mesh_axes[dim], name))
        if name not in sum(mesh_axes, ()) and job.grid[dim] % shard_count == 0:
            mesh_axes[dim] += (name,)
    return mesh_axes


def _infer_mesh(
    devices: Sequence[jax.Device], arrays: Sequence[Any]
) -> tuple[Mesh, list[PartitionSpec]]:
    """Express the shardings on a mesh with prime axis sizes, as the caller's may be unknown."""
    shardings = [array.sharding._to_xla_hlo_sharding(array.ndim) for array in arrays]
    for shape in _enumerate_prime_factorizations(len(devices)):
        mesh = Mesh(np.reshape(devices, shape), tuple(f"axis{i}" for i in range(len(shape))))
        try:
            return mesh, [jax_internals.parse_flatten_op_sharding(s, mesh)[0] for s in shardings]
        except (AssertionError, ValueError):  # The factors are in a different order.
            continue
    raise ValueError(f"The inputs of chunk must be sharded on one mesh, got {shardings}.")


def _enumerate_prime_factorizations(count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield ()
    for factor in range(2, count + 1):
        if count % factor == 0 and all(factor % smaller for smaller in range(2, factor)):
            for others in _enumerate_prime_factorizations(count // factor):
                yield factor, *others


def _get_key_dtypes(arrays: Sequence[Any]) -> list[Any]:
    return [array.dtype if is_prng_key(array) else None for array in arrays]


def _unwrap_keys(arrays: Sequence[Any]) -> list[Any]:
    return [jax.random.key_data(array) if is_prng_key(array) else array for array in arrays]


def _wrap_key(data: Array, key_dtype: Any) -> Array:
    return data if key_dtype is None else jax.random.wrap_key_data(data, impl=key_dtype._impl)
