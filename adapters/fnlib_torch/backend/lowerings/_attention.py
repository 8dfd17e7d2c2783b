"""Scaled dot-product attention, with the semantics of torch's CPU kernel."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings._arithmetic import reduce_sum, upcast
from fnlib_torch.backend.lowerings._products import lower_matmul
from fnlib_torch.backend.lowerings._table import FLOATS, assume_true, register_lowering

Queries = Float[Array, "batch head query width"]
Keys = Float[Array, "batch group key width"]
Scores = Float[Array, "batch head query key"]


def _repeat_groups(x: Keys, head_count: int) -> Float[Array, "batch head key width"]:
    return jnp.repeat(upcast(x), head_count // x.shape[1], axis=1)


def _get_scale(query: Queries, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _compute_scores(
    out: TensorSpec,
    query: Queries,
    key: Keys,
    is_causal: bool,
    mask: Array | None,
    scale: float | None,
) -> Scores:
    if mask is not None and mask.dtype == bool:
        raise UnsupportedError("its mask is boolean")
    key = _repeat_groups(key, query.shape[1])
    # Scaling the scores would fuse with subtracting their maximum, and leave a nonzero remainder.
    scores = lower_matmul(out, upcast(query) * _get_scale(query, scale), key.mT)
    if is_causal:
        scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    return scores if mask is None else scores + upcast(mask)


@register_lowering("_scaled_dot_product_flash_attention_for_cpu", FLOATS)
def lower_attention(
    out: Sequence[TensorSpec],
    query: Queries,
    key: Keys,
    value: Keys,
    dropout: float,
    is_causal: bool,
    attn_mask: Array | None,
    scale: float | None,
) -> tuple[Queries, Float[Array, "batch head query"]]:
    if dropout:
        raise UnsupportedError("it applies dropout")
    scores = _compute_scores(out[0], query, key, is_causal, attn_mask, scale)
    # A query whose keys are all masked gives zeros.
    shift = scores.max(-1, keepdims=True)
    shift = jnp.where(shift == -np.inf, 0, shift)
    weights = jnp.exp(scores - shift)
    normalizer = reduce_sum(weights, [3])
    normalizer = jnp.where(normalizer == 0, 1, normalizer)
    weighted_sum = lower_matmul(out[0], weights, _repeat_groups(value, query.shape[1]))
    assume_true(jnp.isfinite(weighted_sum))  # Torch's kernel skips some non-finite scores.
    return weighted_sum / normalizer, (shift + jnp.log(normalizer))[..., 0]


@register_lowering("_scaled_dot_product_flash_attention_for_cpu_backward", FLOATS)
def lower_attention_backward(
    out: Sequence[TensorSpec],
    grad: Queries,
    query: Queries,
    key: Keys,
    value: Keys,
    result: Queries,
    logsumexp: Float[Array, "batch head query"],
    dropout: float,
    is_causal: bool,
    attn_mask: Array | None,
    scale: float | None,
) -> tuple[Queries, Keys, Keys]:
    spec, head_count, grad = out[0], query.shape[1], upcast(grad)
    scores = _compute_scores(spec, query, key, is_causal, attn_mask, scale)
    weights = jnp.exp(scores - logsumexp[..., None])
    weight_grad = lower_matmul(spec, grad, _repeat_groups(value, head_count).mT)
    centered_grad = weight_grad - reduce_sum(grad * upcast(result), [3])
    score_grad = weights * centered_grad * _get_scale(query, scale)

    def sum_groups(x: Array) -> Keys:
        return x.reshape(*key.shape[:2], -1, *x.shape[2:]).sum(2)

    query_grad = lower_matmul(spec, score_grad, _repeat_groups(key, head_count))
    # If torch computed `logsumexp`, its rounding of very large scores can overflow the weights.
    assume_true(jnp.isfinite(query_grad))
    return (
        query_grad,
        sum_groups(lower_matmul(spec, score_grad.mT, upcast(query))),
        sum_groups(lower_matmul(spec, weights.mT, grad)),
    )
