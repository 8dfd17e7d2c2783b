"""Condition a multivariate normal on a different subset of its variables in each row.

A unit's standardized value is `factor @ noise`, where `noise` is standard normal. Observing a
variable is a step of Potter's square-root Kalman filter. This form stays accurate in float32 for
correlations within 1e-8 of one, which a covariance matrix cannot represent.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from fnlib.circuits._nodes.windows import Pattern

type Factor = Float[Array, "unit variable noise"]


class Conditioner(NamedTuple):
    """The posterior of the noise, for one pattern of observed variables."""

    gain: Float[Array, "unit noise variable"]
    """Maps the standardized values to the posterior mean."""
    root: Float[Array, "unit noise noise"]
    """A square root of the posterior covariance."""
    whitener: Float[Array, "unit variable variable"]
    """Maps the standardized values to each one's z-score, given the observed ones before it."""
    inverse_scale: Float[Array, "unit variable"]
    """The reciprocal of the standard deviation by which each z-score is divided."""


def multiply_matrices(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")


def create_conditioner(
    factor: Factor, error_scale: Float[Array, "unit variable"], is_observed: Pattern
) -> Conditioner:
    """Observe each variable in turn, with an error whose standard deviation is `error_scale`."""
    identity = jnp.eye(factor.shape[1], dtype=factor.dtype)

    def observe_variable(state: tuple[Array, Array], inputs: PyTree) -> PyTree:
        (gain, root), (row, error_scale, one_hot, is_observed) = state, inputs
        residual = (row[:, :, None] * root).sum(1, keepdims=True)
        innovation = one_hot - (row[:, :, None] * gain).sum(1, keepdims=True)
        variance = (residual**2).sum(2, keepdims=True) + jnp.finfo(factor.dtype).eps ** 2
        total_scale = jnp.sqrt(variance + error_scale**2)
        direction = jnp.where(is_observed, (root * residual).sum(2, keepdims=True) / total_scale, 0)
        gain += direction * (innovation / total_scale)
        root -= direction * (residual / (total_scale + error_scale))
        inverse_scale = lax.rsqrt(variance)
        return (gain, root), ((innovation * inverse_scale)[:, 0], inverse_scale[:, 0, 0])

    zeros = jnp.zeros_like(factor)
    inputs = factor.swapaxes(0, 1), error_scale.T[..., None, None], identity, is_observed
    state, (whitener, inverse_scale) = lax.scan(observe_variable, (zeros, zeros + identity), inputs)
    return Conditioner(*state, whitener.swapaxes(0, 1), inverse_scale.T)
