"""Run a layer over its batch axes and chunks of rows, within a memory budget."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from fnlib.chunking import chunk, share_budget
from fnlib.jaxprs.meshes import with_automatic_sharding
from fnlib.layers._options import Options
from fnlib.tuning import parse_budget


def map_examples(
    update: Callable[..., Any], layer: Any, batch_ndim: int, options: Options, *args: Any
) -> Any:
    """Return `update(layer, *args, options)` for each example in the leading `batch_ndim` axes."""

    def update_example(layer: Any, *args: Any, budget: int | None = None) -> Any:
        return update(layer, *args, {**options, "budget": budget})

    fn, budget, is_sequential = update_example, options.get("budget"), False
    if budget is not None:
        # Inside `shard_map` a budget cannot account for `vmap`, so examples run one at a time.
        is_sequential = batch_ndim > 0 and bool(jax.sharding.get_abstract_mesh().manual_axes)
        if is_sequential:
            leaves = jax.tree.leaves(args)
            example_bytes = sum(math.prod(x.shape[batch_ndim:]) * x.dtype.itemsize for x in leaves)
            budget = max(1, parse_budget(budget) - 2 * example_bytes)  # Inputs and results.
        fn = share_budget(update_example, budget)
    for _ in range(batch_ndim):
        fn = _map_sequentially(fn) if is_sequential else jax.vmap(fn, (None, *[0] * len(args)))
    return with_automatic_sharding(fn)(layer, *args)


def map_chunks(fn: Callable[..., Any], in_axes: Any, out_axes: Any, options: Options) -> Any:
    """Return `fn`, transformed to run on one chunk of rows at a time."""
    size, budget = options.get("chunk_size"), options.get("budget")
    # No layer mixes rows, and verifying that would cost further traces.
    return chunk(fn, in_axes, out_axes, size=size, budget=budget, check=False)


def can_use_library_kernels(x: Array, options: Options) -> bool:
    """Return whether library kernels are candidates. They do not support sharded inputs."""
    return options.get("fused_attention") is not False and jax.typeof(x).sharding.mesh.size <= 1


def _map_sequentially(fn: Callable[..., Any]) -> Callable[..., Any]:
    def map_layer(layer: Any, *args: Any) -> Any:
        return jax.lax.map(jax.checkpoint(lambda example: fn(layer, *example)), args)

    return map_layer
