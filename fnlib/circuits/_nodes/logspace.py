"""Log-domain arithmetic whose values and derivatives are free of NaN at probability zero."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fnlib.jaxprs.boundary import boundary

_MAX_NARROW_UNIT_COUNT = 32
_NARROW_ROW_GROUP = 16
_TERMS_PER_STEP = 8
MIN_COUNT = math.exp(-50)
"""The lower bound on an EM count that is not exactly zero."""


def compute_max_shift(x: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """Return the maximum over `axis` as a finite constant, to subtract before `exp`."""
    return jnp.maximum(lax.stop_gradient(x).max(axis, keepdims=True), jnp.finfo(x.dtype).min)


@jax.custom_jvp
def log(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return the logarithm, with derivative zero at zero."""
    return jnp.log(x)


log.defjvps(lambda tangent, _, x: tangent * compute_reciprocal(x))


@jax.custom_jvp
def compute_reciprocal(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return `1 / x`, or zero where `x` is so small that a sum of reciprocals could overflow."""
    return jnp.where(x > jnp.finfo(x.dtype).tiny * 2**12, 1 / x, 0)


# The default rule squares the reciprocal first, which overflows for x below 1e-19.
compute_reciprocal.defjvps(lambda tangent, result, x: -(tangent * result) * result)


def log_sum_exp(x: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    shift = compute_max_shift(x, axis)
    return (log(jnp.exp(x - shift).sum(axis, keepdims=True)) + shift).squeeze(axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def compute_log_normalizer(
    logits: Float[Array, "*any choice unit"], is_shifted: bool = True
) -> Float[Array, "*any 1 unit"]:
    """Return the log-sum-exp over the choices. It is finite even if all logits are -inf.

    Without `is_shifted`, it saves the pass that finds the maximum, and is NaN wherever the
    exponentials overflow or lose accuracy to underflow.
    """
    limits = jnp.finfo(logits.dtype)
    if not is_shifted:
        totals = boundary(jnp.exp(logits).sum(-2, keepdims=True))
        is_accurate = (totals >= logits.shape[-2] * limits.tiny / limits.eps) & jnp.isfinite(totals)
        return jnp.where(is_accurate, jnp.log(totals), jnp.nan)
    shift = jnp.maximum(_reduce_choices(jnp.max, lax.stop_gradient(logits)), limits.min)
    return jnp.log(sum_exponentials(jnp.exp(logits - shift))) + shift


@compute_log_normalizer.defjvp
def _differentiate_log_normalizer(
    is_shifted: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # Recomputing the exponential is cheaper than storing a second copy of a large table.
    (logits,), (tangent,) = primals, tangents
    normalizer = compute_log_normalizer(logits, is_shifted)
    return normalizer, (jnp.exp(logits - normalizer) * tangent).sum(-2, keepdims=True)


@jax.custom_jvp
def softmax(logits: Float[Array, "*any choice unit"]) -> Float[Array, "*any choice unit"]:
    """Return probabilities over the choices. They are all zero if all logits are -inf."""
    exponentials = jnp.exp(logits - compute_max_shift(logits, -2))
    return exponentials * (1 / sum_exponentials(exponentials))


@softmax.defjvp
def _differentiate_softmax(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # In this form the backward pass reads only the result.
    (logits,), (tangent,) = primals, tangents
    weights = softmax(logits)
    return weights, weights * (tangent - (weights * tangent).sum(-2, keepdims=True))


def sum_exponentials(exponentials: Float[Array, "*any choice unit"]) -> Float[Array, "*any 1 unit"]:
    """Sum `exp(x - max(x))`, which is at least 1. If all `x` are -inf, return 0.5 instead of 0."""
    return jnp.maximum(_reduce_choices(jnp.sum, exponentials), 0.5)


def _reduce_choices(
    reduce: Callable[..., Array], x: Float[Array, "*any choice unit"]
) -> Float[Array, "*any 1 unit"]:
    """Reduce a narrow table in two stages, because XLA:CPU is slow along short contiguous axes."""
    *batch_shape, choice_count, unit_count = x.shape
    width = math.gcd(choice_count, _NARROW_ROW_GROUP)
    if unit_count <= _MAX_NARROW_UNIT_COUNT and choice_count >= _NARROW_ROW_GROUP**2 // 2:
        x = boundary(reduce(x.reshape(*batch_shape, choice_count // width, width * unit_count), -2))
        x = x.reshape(*batch_shape, width, unit_count)
    return reduce(x, -2, keepdims=True)


def log_counts(counts: Float[Array, "..."], logits: Float[Array, "..."]) -> Float[Array, "..."]:
    """Convert counts to logits, which are -inf exactly where the previous `logits` are."""
    return jnp.where(logits == -jnp.inf, -jnp.inf, jnp.log(jnp.maximum(counts, MIN_COUNT)))


def max_matmul(
    x: Float[Array, "*any batch input"], logits: Float[Array, "*any input output"]
) -> Float[Array, "*any batch output"]:
    """Multiply two matrices in the max-plus semiring."""
    if x.shape[-1] <= _TERMS_PER_STEP:
        return _compute_terms(x, logits).max(-2)
    return _reduce_terms(jnp.maximum, -jnp.inf, x, logits)


def log_matmul(
    x: Float[Array, "*any batch input"], logits: Float[Array, "*any input output"]
) -> Float[Array, "*any batch output"]:
    """Return `log(exp(x) @ exp(logits))`. Each output has its own shift, so none underflows."""
    if x.shape[-1] <= _TERMS_PER_STEP:
        return log_sum_exp(_compute_terms(x, logits), -2)
    shift = max_matmul(lax.stop_gradient(x), lax.stop_gradient(logits))
    shift = jnp.maximum(shift, jnp.finfo(shift.dtype).min)
    sums = _reduce_terms(lambda total, term: total + jnp.exp(term - shift), 0, x, logits)
    return log(sums) + shift


def _compute_terms(x: Array, logits: Array) -> Float[Array, "*any batch input output"]:
    return x[..., None] + logits[..., None, :, :]


def _reduce_terms(
    combine: Callable[[Array, Array], Array], initial: float, x: Array, logits: Array
) -> Float[Array, "*any batch output"]:
    """Reduce `x[..., i] + logits[..., i, :]` over `i` without materializing all terms."""

    @jax.checkpoint
    def add_term(result: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return combine(result, pair[0][..., None] + pair[1][..., None, :]), None

    result = jnp.full_like(x[..., :1] + logits[..., :1, :], initial)
    pairs = jnp.moveaxis(x, -1, 0), jnp.moveaxis(logits, -2, 0)
    return lax.scan(add_term, result, pairs, unroll=_TERMS_PER_STEP)[0]
