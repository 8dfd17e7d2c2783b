"""The definition of attention, in plain `jax.numpy`."""

import jax
from jax import lax
from jaxtyping import Array, Float, Shaped

from fnlib.kernels.dense.api import contract, promote_to_float32

# Finite, so that a fully masked row attends uniformly instead of returning NaN.
_MASKED_LOGIT = -1e9


def compute_mask_logits(mask: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the logit offset of each key. A mask of -1 gives a lower offset than one of 0."""
    return _MASKED_LOGIT * (1 - lax.stop_gradient(mask).astype(promote_to_float32(mask.dtype)))


def attend(
    query: Float[Array, "row query head size"],
    key: Float[Array, "row key head size"],
    value: Float[Array, "row key head size"],
    bias: Float[Array, "head query key"],
    mask: Shaped[Array, "row key"] | None,
    precision: lax.PrecisionLike = None,
) -> Float[Array, "row query head size"]:
    """Compute `softmax(query · key + bias) · value` within each row."""
    dtype = promote_to_float32(query.dtype)
    logits = contract("rqhd,rkhd->rhqk", query, key, precision, dtype) + bias.astype(dtype)
    if mask is not None:
        logits += compute_mask_logits(mask)[:, None, None]
    return contract("rhqk,rkhd->rqhd", jax.nn.softmax(logits).astype(value.dtype), value, precision)
