"""Execution of a query on any number of rows: in host batches, in tiles, and across devices."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.core
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, PyTree, Real

from fnlib.chunking import chunk
from fnlib.circuits._data.containers import Data, is_traced
from fnlib.circuits._data.encoding import Table, encode_traced
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.fallback import create_tiers, run_with_fallback
from fnlib.circuits._model.forward import promote_to_float32
from fnlib.circuits._model.processes import (
    create_global_batch,
    gather_from_processes,
    get_local_rows,
    get_row_multiple,
    is_multi_process,
)
from fnlib.circuits._model.sharding import DATA_AXIS, get_data_shard_count, get_weight_specs
from fnlib.circuits._model.tiling import MemoryBudget, Tiling, choose_tiling, get_max_row_count
from fnlib.circuits._nodes.semirings import SumProduct

MAX_SMALL_UNIT_COUNT = 8
"""Up to this many units, the termwise tier is about as fast as the middle one."""

type Extras = Callable[[tuple[int, ...]], PyTree]
"""Maps the data's batch shape to additional arrays with one entry per row."""


class Rows(NamedTuple):
    values: Real[Array | np.ndarray, "batch variable"]
    extras: PyTree = None


class Query(eqx.Module):
    """A function of a circuit and valid rows, as one device computes it.

    A `SumProduct` among its fields stands for the tiers of `create_tiers`, and is replaced by one
    of them before the query is called.
    """

    backward: ClassVar[bool] = False
    """Whether the query runs a backward pass. Its first result is then each row's evidence."""
    needs_logarithms: ClassVar[bool] = False
    """Whether the query reads the nodes' values as arrays of log-probabilities."""

    def get_row_width(self, circuit: Circuit) -> int:
        """Return the number of values held per row, in addition to the nodes' activations."""
        return 0

    @abc.abstractmethod
    def __call__(self, circuit: Circuit, rows: Rows, tile: int) -> PyTree:
        """Return arrays with one entry per row. `tile` is for `run_forward_pass`."""

    def has_underflow(self, result: PyTree) -> Bool[Array, ""]:
        log_probabilities = jax.tree.leaves(result[0] if self.backward else result)
        return jnp.stack([jnp.isnan(array).any() for array in log_probabilities]).any()

    def choose_tiling(
        self, circuit: Circuit, row_count: int, budget: MemoryBudget, training: bool = False
    ) -> Tiling:
        return choose_tiling(
            circuit.plan,
            -(-row_count // get_data_shard_count(circuit.mesh)),
            promote_to_float32(circuit.dtype).itemsize,
            budget,
            backward=self.backward or training,
            row_width=self.get_row_width(circuit),
        )


def map_rows(
    query: Query,
    circuit: Circuit,
    x: Data,
    observed: Data | None,
    budget: MemoryBudget,
    extras: Extras = lambda batch_shape: None,
) -> PyTree:
    """Apply `query` to every row of the user's data. The result has the data's batch axes."""
    if is_traced((x, observed)):
        values, invalid_mask = encode_traced(circuit, x, observed)
        batch_shape = invalid_mask.shape
        rows = Rows(values.reshape(-1, values.shape[-1]), extras(batch_shape))
        # Multiply by NaN instead of using jnp.where, so that invalid rows also get NaN gradients.
        nan_multiplier = jnp.where(invalid_mask, jnp.nan, 1).ravel()
        results = jax.tree.map(
            lambda result: result * nan_multiplier.reshape(-1, *[1] * (result.ndim - 1)),
            run_query(query, circuit, budget, rows),
        )
    else:
        table = Table(circuit, x, observed)
        batch_shape = table.batch_shape
        results = run_in_batches(query, circuit, table, budget, extras(batch_shape))
    if len(batch_shape) == 1:
        return results
    return jax.tree.map(lambda result: result.reshape(batch_shape + result.shape[1:]), results)


def run_in_batches(
    query: Query, circuit: Circuit, table: Table, budget: MemoryBudget, extras: PyTree = None
) -> PyTree:
    """Apply `query` to every row of `table`, with one batch on the devices at a time."""
    mesh, row_count, multiple = circuit.mesh, len(table), get_row_multiple(circuit.mesh)
    max_row_count = max(1, int(gather_from_processes(mesh, row_count).max()))
    itemsize, row_width = promote_to_float32(circuit.dtype).itemsize, query.get_row_width(circuit)
    batch_size = multiple * get_max_row_count(circuit.plan, itemsize, query.backward, row_width)

    def read_rows(indices: np.ndarray) -> Rows:
        return Rows(table.read(indices), jax.tree.map(lambda extra: extra[indices], extras))

    # Under a trace, one loop in the program replaces a copy of the circuit for each batch.
    if _is_tracing(query, circuit, extras) or (
        row_count <= batch_size and not is_multi_process(mesh)
    ):
        return run_query(query, circuit, budget, read_rows(np.arange(row_count)))
    batch_size = min(batch_size, math.ceil(max_row_count / multiple) * multiple)
    results = None
    for start in range(0, max_row_count, batch_size):
        indices = np.arange(start, min(start + batch_size, row_count))
        # Padding the last batch avoids compiling a second program.
        rows = jax.tree.map(functools.partial(_pad_rows, np, batch_size), read_rows(indices))
        batch = run_query(query, circuit, budget, create_global_batch(mesh, rows))
        if results is None:
            results = jax.tree.map(lambda a: np.empty((row_count, *a.shape[1:]), a.dtype), batch)
        for result, part in zip(*map(jax.tree.leaves, (results, batch)), strict=True):
            result[start : start + batch_size] = get_local_rows(mesh, part)[: len(indices)]
    return jax.device_put(results)


def run_query(
    query: Query, circuit: Circuit, budget: MemoryBudget, rows: Rows, training: bool = False
) -> PyTree:
    """Apply `query` to `rows` in the fastest tier that does not underflow.

    Outside a trace, a tier is compiled only when it is needed. Under a trace, the program selects
    one at run time. `training` states that the result will be differentiated.
    """
    is_tracing = _is_tracing(query, circuit, rows)
    *fast_queries, exact_query = _create_tier_queries(query, circuit, not is_tracing)
    if is_tracing and fast_queries:
        unit_count = max(signature.units for signature in circuit.plan.network.nodes_by_signature)
        query = exact_query
        for fast_query in reversed(
            fast_queries if unit_count > MAX_SMALL_UNIT_COUNT else fast_queries[:1]
        ):
            query = _FallbackQuery(fast_query, query)
        return _run_compiled(query, circuit, budget, rows, training)[0]
    for fast_query in fast_queries:
        result, has_underflow = _run_compiled(fast_query, circuit, budget, rows, training)
        if not has_underflow:
            return result
    return _run_compiled(exact_query, circuit, budget, rows, training)[0]


def run_in_tiles(
    tiling: Tiling, out_axes: PyTree, query: Query, circuit: Circuit, rows: Rows
) -> PyTree:
    def run_tile(query: Query, circuit: Circuit, rows: Rows) -> PyTree:
        return query(circuit, rows, tiling.fold_count)

    chunk_rows = functools.partial(chunk, run_tile, (None, None, 0), out_axes, check=False)
    max_bytes, tuner = tiling.budget
    if max_bytes is not None:
        run = chunk_rows(budget=max_bytes, max_size=tiling.row_count, tuner=tuner)
    else:
        run = chunk_rows(size=tiling.row_count) if len(rows.values) > tiling.row_count else run_tile
    return run(query, circuit, rows)


def run_on_devices(
    run_local: Callable[[Query, Circuit, Rows], PyTree],
    out_specs: PyTree,
    query: Query,
    circuit: Circuit,
    rows: Rows,
) -> PyTree:
    """Call `run_local` on each device's shard of the parameters and of the rows."""
    if circuit.mesh is None:
        return run_local(query, circuit, rows)

    def run_shard(query: Query, weights: PyTree, rows: Rows) -> PyTree:
        return run_local(query, circuit.with_weights(weights), rows)

    in_specs = PartitionSpec(), get_weight_specs(circuit.plan), PartitionSpec(DATA_AXIS)
    return jax.shard_map(
        run_shard, mesh=circuit.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )(query, circuit.weights, rows)


@final
class _FallbackQuery(Query):
    fast: Query
    exact: Query

    def choose_tiling(
        self, circuit: Circuit, row_count: int, budget: MemoryBudget, training: bool = False
    ) -> Tiling:
        return self.fast.choose_tiling(circuit, row_count, budget, training)

    def __call__(self, circuit: Circuit, rows: Rows, tile: int) -> PyTree:
        return run_with_fallback(
            lambda arguments: arguments[0].fast(*arguments[1:], tile),
            lambda arguments: arguments[0].exact(*arguments[1:], tile),
            self.fast.has_underflow,
            (self, circuit, rows),
        )


@functools.partial(jax.jit, static_argnames=("budget", "training"))
def _run_compiled(
    query: Query, circuit: Circuit, budget: MemoryBudget, rows: Rows, training: bool
) -> tuple[PyTree, Bool[Array, ""]]:
    row_count, shard_count = len(rows.values), get_data_shard_count(circuit.mesh)
    tiling = query.choose_tiling(circuit, row_count, budget, training)
    rows = jax.tree.map(
        functools.partial(_pad_rows, jnp, row_count + -row_count % shard_count), rows
    )
    run_local = functools.partial(run_in_tiles, tiling, 0)
    results = run_on_devices(run_local, PartitionSpec(DATA_AXIS), query, circuit, rows)
    results = jax.tree.map(lambda result: result[:row_count], results)
    return results, query.has_underflow(results)


def _create_tier_queries(query: Query, circuit: Circuit, is_reverse_only: bool) -> list[Query]:
    leaves, structure = jax.tree.flatten(query, lambda node: isinstance(node, SumProduct))
    settings = next((leaf for leaf in leaves if isinstance(leaf, SumProduct)), None)
    if settings is None:
        return [query]
    tiers = create_tiers(
        circuit, settings, is_reverse_only=is_reverse_only, needs_logarithms=query.needs_logarithms
    )
    return [structure.unflatten(tier if x is settings else x for x in leaves) for tier in tiers]


def _is_tracing(*arguments: PyTree) -> bool:
    """Return whether a jitted call on `arguments` would be traced, even if all are concrete."""
    trace_state = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return is_traced(arguments) or trace_state != jax.extend.core.get_opaque_trace_state()


def _pad_rows(xp: Any, row_count: int, array: Any) -> Any:
    """Repeat the last row, which, unlike a row of zeros, cannot be the only one that underflows."""
    padding = [(0, row_count - len(array))] + [(0, 0)] * (array.ndim - 1)
    if len(array) == row_count:
        return array
    return xp.pad(array, padding, "edge" if len(array) else "constant")
