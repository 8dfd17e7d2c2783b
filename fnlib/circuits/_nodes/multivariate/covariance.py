"""The M-step of a multivariate Gaussian, in square-root form."""

import math

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from fnlib.circuits._nodes.inputs import Statistics
from fnlib.circuits._nodes.multivariate.conditioning import Factor, multiply_matrices

PRIOR_ROWS_PER_VARIABLE = 50
"""A unit gets this many pseudo-observations for each variable and each unit of `smoothing`."""
# In each whitened direction, their variance is at most this multiple of that of the unit's data,
_MAX_PRIOR_VARIANCE_RATIO = 100
# or of this fraction of its old variance, so that a unit with few rows does not collapse.
_MIN_RETAINED_VARIANCE_FRACTION = 0.1
# The smallest factor by which these bounds scale a standard deviation, for repeated values.
_MIN_PRIOR_SCALE_FACTOR = 1e-4


def fit_covariance(
    mean: Float[Array, "unit variable"],
    root: Factor,
    statistics: Statistics,
    smoothing: Float[Array, ""],
) -> tuple[Float[Array, "unit variable"], Factor]:
    """Return each unit's new mean, and the Cholesky factor of its new covariance.

    Args:
        mean: The current means.
        root: The current Cholesky factors. The statistics are moments of `root⁻¹ (x - mean)`.
        statistics: As `MultivariateGaussian.statistics` returns them.
        smoothing: Scales the shrinkage towards the covariance that is typical of all units.
    """
    mass, size, info = statistics["mass"], mean.shape[1], jnp.finfo(mean.dtype)
    identity, is_used = jnp.eye(size, dtype=mean.dtype), mass > math.sqrt(info.tiny)
    divisor = jnp.where(is_used, mass, jnp.inf)
    shift = (statistics["first"] / divisor).T[..., None]
    square = jnp.moveaxis(statistics["second"] / divisor, -1, 0)
    # The jitter exceeds the rounding error of the subtraction, so the result is positive definite.
    covariance = square * (1 + 4 * size * info.eps * identity) - shift * shift.mT
    new_mean = mean + multiply_matrices(root, shift)[..., 0]

    def whiten_covariance(other_root: Array) -> Array:
        whitened = solve_triangular(root, jnp.broadcast_to(other_root, root.shape), lower=True)
        return multiply_matrices(whitened, whitened.mT)

    prior_mass = PRIOR_ROWS_PER_VARIABLE * size * smoothing
    prior_weight = (prior_mass / (divisor + prior_mass))[:, None, None]
    prior = _limit_prior(whiten_covariance(_pool_covariances(root, mass)), covariance)
    covariance += prior_weight * (prior - covariance)
    # A smaller variance is rounding error, of the data's grid or of floating-point numbers.
    min_variance = (statistics["rounding"] / divisor).T + (info.eps * new_mean) ** 2
    min_variance += (256 * info.eps) ** 2 * (root**2).sum(-1) + math.sqrt(info.tiny) ** 1.5
    covariance += whiten_covariance(jnp.sqrt(min_variance)[..., None] * identity)
    new_root = multiply_matrices(
        root, jnp.linalg.cholesky(covariance * (1 + 4 * info.eps * identity))
    )
    is_valid = is_used & jnp.isfinite(new_root).all((1, 2))
    return new_mean, jnp.where(is_valid[:, None, None], new_root, root)


def _limit_prior(
    prior: Float[Array, "unit noise noise"], covariance: Float[Array, "unit noise noise"]
) -> Float[Array, "unit noise noise"]:
    """Shrink the whitened `prior` in the directions in which a unit's data is far narrower."""
    prior_variance, variance = (jnp.diagonal(x, axis1=1, axis2=2) for x in (prior, covariance))
    variance = jnp.maximum(variance, _MIN_RETAINED_VARIANCE_FRACTION)
    factor = jnp.sqrt(_MAX_PRIOR_VARIANCE_RATIO * variance / prior_variance)
    factor = jnp.clip(factor, _MIN_PRIOR_SCALE_FACTOR, 1)
    return prior * factor[:, :, None] * factor[:, None]


def _pool_covariances(root: Factor, mass: Float[Array, " unit"]) -> Float[Array, "variable noise"]:
    """Return a square root of the units' mean covariance shape, at their geometric mean size.

    The arithmetic mean would be dominated by the few wide units that cover the tails.
    """
    mass = jnp.maximum(mass, jnp.finfo(mass.dtype).tiny)
    fraction = mass / mass.sum()

    def average_covariances(weights: Float[Array, " unit"]) -> Array:
        stacked = (jnp.sqrt(weights)[:, None, None] * root.mT).reshape(-1, root.shape[-1])
        return jnp.linalg.qr(stacked, mode="r").T

    mean_root = jnp.broadcast_to(average_covariances(fraction), root.shape)
    sizes = (solve_triangular(mean_root, root, lower=True) ** 2).sum((1, 2)) / root.shape[-1]
    return average_covariances(fraction / sizes) * jnp.exp((fraction * jnp.log(sizes)).sum() / 2)
