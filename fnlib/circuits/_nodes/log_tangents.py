"""Probabilities that are differentiated as if they were their logarithms.

The engine stores a probability `p`, but defines its tangent as that of `log p`. The cotangent is
then the flow `p * d(log-likelihood)/dp`, which lies in [0, 1]. A product passes its flow unchanged
to all its inputs, and the cotangent of a weight is its expected count. Reverse-mode differentiation
of the forward pass is therefore the flow pass, and no layer needs a second implementation.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

type Counts = Float[Array, "*any choice unit"]
"""Unnormalized weights with logarithmic tangents, the form in which EM holds them.

Before EM's first step, a count too small for its dtype is stored as its logarithm. That makes the
sum of its column negative, which sends the step to the log domain. Later counts have a lower bound.
"""


def attach_tangent(value: Float[Array, "*shape"], log_value: Array) -> Float[Array, "*shape"]:
    """Return `value` with the tangent of `log_value`. XLA removes the primal of `log_value`."""
    return _select_primal(lax.stop_gradient(value), log_value.astype(value.dtype))


@jax.custom_jvp
def _select_primal(value: Array, log_value: Array) -> Array:
    return value


_select_primal.defjvp(lambda primals, tangents: (_select_primal(*primals), tangents[1]))


@jax.custom_jvp
def to_linear_tangent(value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return `value` with an ordinary tangent, as the operand of a linear operation needs."""
    return value


to_linear_tangent.defjvps(lambda tangent, result, _: tangent * result)


def logits_to_counts(logits: Float[Array, "*any choice unit"]) -> Counts:
    counts = jnp.exp(logits)
    return jnp.where((counts > jnp.finfo(counts.dtype).tiny) | (logits == -jnp.inf), counts, logits)


def counts_to_logits(counts: Counts) -> Float[Array, "*any choice unit"]:
    return attach_tangent(jnp.where(counts < 0, counts, jnp.log(counts)), counts)


def sum_counts(counts: Counts) -> Float[Array, "*any 1 unit"]:
    """Sum over the choices. The result is a positive constant, or NaN if a count is a logarithm."""
    totals = lax.stop_gradient(counts).sum(-2, keepdims=True)
    return jnp.where(totals < 0, jnp.nan, jnp.maximum(totals, jnp.finfo(totals.dtype).tiny))


def normalize_counts(counts: Counts, totals: Float[Array, "*any 1 unit"]) -> Counts:
    """Return probabilities whose tangents are those of `counts`."""
    return attach_tangent(counts * (1 / totals), counts)
