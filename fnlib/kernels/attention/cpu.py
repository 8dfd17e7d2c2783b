"""Attention in the form that XLA:CPU runs fastest."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from fnlib.jaxprs.boundary import boundary
from fnlib.kernels.attention.reference import compute_mask_logits
from fnlib.kernels.dense.api import contract, promote_to_float32
from fnlib.tuning.platforms import CPU_PLATFORM


def attend(
    query: Float[Array, "row query head size"],
    key: Float[Array, "row key head size"],
    value: Float[Array, "row key head size"],
    bias: Float[Array, "head query key"],
    mask: Shaped[Array, "row key"] | None,
    precision: lax.PrecisionLike = None,
) -> Float[Array, "row query head size"]:
    """Compute `reference.attend` on tiles of queries, each of which acts as a separate head."""
    query_count = query.shape[1]
    tile_count = _select_tile_count(query_count, key.shape[1])
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    query, bias = _split_tiles(query, 2, tile_count), _split_tiles(bias, 1, tile_count)
    mask_logits = None if mask is None else compute_mask_logits(mask)
    result = _attend_tiles(query, key, value, bias, mask_logits, precision)
    return lax.collapse(result, 2, 4)[:, :, :query_count].swapaxes(1, 2)


def _select_tile_count(query_count: int, key_count: int) -> int:
    """Return enough tiles for `attention_tile`, and if possible a divisor of `query_count`."""
    max_tile_size = max(1, CPU_PLATFORM.attention_tile // max(key_count, 1))
    min_count = max(1, math.ceil(query_count / max_tile_size))
    return next((n for n in range(min_count, 2 * min_count) if query_count % n == 0), min_count)


def _split_tiles(x: Array, axis: int, tile_count: int) -> Array:
    tile_size = math.ceil(x.shape[axis] / tile_count)
    padding = [(0, tile_count * tile_size - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, padding).reshape(*x.shape[:axis], tile_count, tile_size, *x.shape[axis + 1 :])


def _broadcast_to_tiles(
    x: Float[Array, "row head key size"], tile_count: int
) -> Float[Array, "row head tile key size"]:
    return jnp.broadcast_to(x[:, :, None], (*x.shape[:2], tile_count, *x.shape[2:]))


def _broadcast_to_rows(x: Float[Array, "*shape"], row_count: int) -> Float[Array, "row *shape"]:
    """Broadcast a tangent, such that the transpose is the fastest available sum."""
    if 0 < row_count <= CPU_PLATFORM.longest_unrolled_sum:
        return jnp.stack([x] * row_count)
    return jnp.broadcast_to(x, (row_count, *x.shape))


def _compute_weights(
    query: Float[Array, "row head tile query size"],
    key: Float[Array, "row head key size"],
    bias: Float[Array, "head tile query key"],
    mask_logits: Float[Array, "row key"] | None,
    precision: lax.PrecisionLike,
) -> Float[Array, "row head tile query key"]:
    """Return the unnormalized softmax of the logits."""
    dtype, keys = promote_to_float32(query.dtype), _broadcast_to_tiles(key, query.shape[2])
    logits = contract("rhtqd,rhtkd->rhtqk", query, keys, precision, dtype) + bias.astype(dtype)
    if mask_logits is not None:
        logits += mask_logits[:, None, None, None, :]
    return jnp.exp(logits - lax.stop_gradient(logits).max(-1, keepdims=True, initial=-jnp.inf))


def _sum_values(
    weights: Float[Array, "... query key"],
    value: Float[Array, "... key size"],
    precision: lax.PrecisionLike,
) -> Float[Array, "... query size"]:
    subscripts = "...qk,...kd->...qd"
    return contract(subscripts, weights.astype(value.dtype), value, precision, weights.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(5,))
def _attend_tiles(
    query: Float[Array, "row head tile query size"],
    key: Float[Array, "row head key size"],
    value: Float[Array, "row head key size"],
    bias: Float[Array, "head tile query key"],
    mask_logits: Float[Array, "row key"] | None,
    precision: lax.PrecisionLike,
) -> Float[Array, "row head tile query size"]:
    weights = _compute_weights(query, key, bias, mask_logits, precision)
    total = _sum_values(weights, _broadcast_to_tiles(value, query.shape[2]), precision)
    # Normalizing after the product divides `size` values per query instead of one per key.
    return (total / weights.sum(-1, keepdims=True)).astype(value.dtype)


@_attend_tiles.defjvp
def _compute_attention_jvp(
    precision: lax.PrecisionLike, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Merge the tiles, whose copies of the keys and values would each need a gradient."""
    (query, key, value, bias, mask_logits), (d_query, d_key, d_value, d_bias, _) = primals, tangents
    shape, dtype = query.shape, promote_to_float32(query.dtype)
    weights = _compute_weights(query, key, bias, mask_logits, precision)
    weights = lax.collapse(weights / weights.sum(-1, keepdims=True), 2, 4)
    mean = _sum_values(weights, value, precision)

    def compute_logits(query: Array, key: Array) -> Array:
        return contract("rhqd,rhkd->rhqk", lax.collapse(query, 2, 4), key, precision, dtype)

    d_bias = _broadcast_to_rows(lax.collapse(d_bias, 1, 3).astype(dtype), len(query))
    d_weights = weights * (compute_logits(d_query, key) + compute_logits(query, d_key) + d_bias)
    d_total = _sum_values(d_weights, value, precision) + _sum_values(weights, d_value, precision)
    # Fused into the backward pass's large product, this small term would slow it by a third.
    d_mean = d_total - mean * boundary(d_weights.sum(-1, keepdims=True))
    return mean.reshape(shape).astype(value.dtype), d_mean.reshape(shape).astype(value.dtype)
