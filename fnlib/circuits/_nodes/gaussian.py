"""The Gaussian input family, and the normal distribution's formulas that other families share."""

import math
from typing import final

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Bool, Float

from fnlib.circuits._nodes.inputs import Input, Shapes, Statistics, Weights
from fnlib.circuits._nodes.logspace import log

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
MAX_Z_SCORE = 1e10
"""Larger z-scores are clipped, so that their squares and derivatives are finite."""
# The variance of a pseudo-observation, as a fraction of the variance of the variable.
_PRIOR_VARIANCE_FRACTION = 0.01
# Its upper bound, as a multiple of the variance of the unit's own data.
_MAX_PRIOR_VARIANCE_RATIO = 100
# The fraction of its variance that a unit retains in a step that this bound affects.
_MIN_RETAINED_VARIANCE_FRACTION = 0.01
# A batch shows that a variable is constant only if it has this many observed values.
_MIN_CONSTANT_ROW_COUNT = 8


@final
class Gaussian(Input):
    """A real value with mean `mean` and standard deviation `exp(log_scale)`."""

    @property
    def states(self) -> None:
        return None

    def shapes(self, units: int) -> Shapes:
        return {"mean": (units,), "log_scale": (units,)}

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return np.zeros(shape) if name == "log_scale" else super().initial(name, shape, rng)

    def log_density(
        self, weights: Weights, x: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        return compute_normal_log_density(weights, x[:, None])

    def interval_log_prob(
        self, weights: Weights, lower: Float[Array, " batch"], upper: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        return compute_normal_log_mass(*(standardize(weights, x[:, None]) for x in (lower, upper)))

    def mode(self, weights: Weights) -> Float[Array, " unit"]:
        return weights["mean"]

    def quantile(
        self, weights: Weights, level: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        return weights["mean"] + get_scale(weights) * special.ndtri(level)[:, None]

    def moments(self, weights: Weights) -> tuple[Float[Array, " unit"], Float[Array, " unit"]]:
        return weights["mean"], get_scale(weights) ** 2

    def multiply(
        self, first: Weights, second: Weights
    ) -> tuple[Weights, Float[Array, "first second"]]:
        """Return the normalized product of each pair of units, and the log of its integral."""
        left, right = get_log_scale(first)[:, None], get_log_scale(second)
        joint = jnp.logaddexp(2 * left, 2 * right) / 2
        difference = second["mean"] - first["mean"][:, None]
        mean = first["mean"][:, None] + difference * jnp.exp(2 * (left - joint))
        log_integral = -0.5 * (difference * jnp.exp(-joint)) ** 2 - joint - LOG_SQRT_2PI
        return {"mean": mean, "log_scale": left + right - joint}, log_integral

    def log_overlap(self, weights: Weights) -> Float[Array, "unit unit"]:
        return self.multiply(weights, weights)[1]

    def statistics(
        self, weights: Weights, x: Float[Array, " batch"], flows: Float[Array, "batch unit"]
    ) -> Statistics:
        is_used = (flows > 0).any(1)
        is_repeated = jnp.where(is_used, x, jnp.inf).min() == jnp.where(is_used, x, -jnp.inf).max()
        is_constant = is_repeated & (is_used.sum() >= _MIN_CONSTANT_ROW_COUNT)
        return {
            "powers": sum_deviation_powers(x[:, None] - weights["mean"], flows),
            "varying_mass": jnp.where(is_constant, 0, flows.sum(0)),
        }

    def expected_statistics(self, weights: Weights) -> Statistics:
        # "varying_mass" describes the current batch only.
        varying_mass = jnp.zeros_like(weights["mean"])
        return {"powers": get_expected_powers(weights), "varying_mass": varying_mass}

    def maximise(
        self, weights: Weights, statistics: Statistics, smoothing: Float[Array, ""]
    ) -> Weights:
        fitted = fit_normal(weights, statistics["powers"], smoothing)
        mean, scale = fitted["mean"], get_scale(fitted)
        if len(mean) == 1:
            return fitted
        # On a constant variable all units collapse, and any deviation from the constant would be
        # overwhelming evidence for the widest unit. They get one positive scale instead.
        info, magnitude = jnp.finfo(mean.dtype), jnp.abs(mean).max()
        tolerance = 2 * (info.eps * magnitude + math.sqrt(info.tiny))
        is_constant = (
            (smoothing > 0)
            & (jnp.ptp(mean) <= 4 * tolerance)
            & ((statistics["varying_mass"] == 0).all() | (scale <= tolerance).all())
            & (jnp.abs(statistics["powers"][1]) <= 4 * tolerance * statistics["powers"][0]).all()
        )
        default = math.sqrt(_PRIOR_VARIANCE_FRACTION) * jnp.where(magnitude > 0, magnitude, 1)
        log_scale = jnp.where(is_constant, jnp.log(default), fitted["log_scale"])
        return {"mean": mean, "log_scale": log_scale}


def get_log_scale(weights: Weights) -> Float[Array, "*batch unit"]:
    """Return `log_scale`, clipped so that the variance does not underflow."""
    log_scale = weights["log_scale"]
    return jnp.maximum(log_scale, math.log(jnp.finfo(log_scale.dtype).tiny) / 2)


def get_scale(weights: Weights) -> Float[Array, "*batch unit"]:
    return jnp.exp(get_log_scale(weights))


def standardize(weights: Weights, x: Float[Array, "batch #unit"]) -> Float[Array, "batch unit"]:
    """Return the z-scores of `x`. Infinite values have a finite score and zero gradients."""
    is_finite = jnp.isfinite(x)
    z = (jnp.where(is_finite, x, 0) - weights["mean"]) * jnp.exp(-get_log_scale(weights))
    return jnp.clip(jnp.where(is_finite, z, x), -MAX_Z_SCORE, MAX_Z_SCORE)


def compute_normal_log_density(
    weights: Weights, x: Float[Array, "batch #unit"]
) -> Float[Array, "batch unit"]:
    log_scale = get_log_scale(weights)
    deviation, inverse_scale = x - weights["mean"], jnp.exp(-log_scale)
    # Where the square overflows, its gradient would be 0 * inf.
    overflows = jnp.isinf((deviation * inverse_scale) ** 2)
    z = jnp.where(overflows, 0, deviation) * inverse_scale
    return jnp.where(overflows, -jnp.inf, -0.5 * z**2 - log_scale - LOG_SQRT_2PI)


def compute_normal_log_mass(
    lower: Float[Array, "..."], upper: Float[Array, "..."], width: Float[Array, "..."] | None = None
) -> Float[Array, "..."]:
    """Return the log-probability that a standard normal lies in [`lower`, `upper`].

    `width` is the difference of the ends, if the caller has it with more digits.
    """
    lower, upper = (jnp.clip(z, -MAX_Z_SCORE, MAX_Z_SCORE) for z in (lower, upper))
    info, width = jnp.finfo(lower.dtype), upper - lower if width is None else width
    width = jnp.clip(width, 0, 2 * MAX_Z_SCORE)
    # By symmetry, the interval is [near, far] with `far >= abs(near)`.
    near, far = jnp.maximum(lower, -upper), jnp.maximum(upper, -lower)
    mass = (lax.erfc(near * math.sqrt(0.5)) - lax.erfc(far * math.sqrt(0.5))) / 2

    # A difference cancels if the density is nearly constant, and there a Taylor series is accurate.
    center = (near + far) / 2
    is_narrow = width * (1 + center) < 2 * float(info.eps) ** (1 / 6)
    narrow_width = jnp.where(is_narrow, width, 0)
    narrow_mass = narrow_width * (1 + ((narrow_width * center) ** 2 - narrow_width**2) / 24)

    # Where `erfc` would underflow, an asymptotic series gives the mass relative to the density.
    def compute_mills_ratio(z: Array) -> Array:
        inverse = 1 / z
        return inverse * (1 - inverse**2 * (1 - 3 * inverse**2 * (1 - 5 * inverse**2)))

    tail_start = 1.15 * math.sqrt(-math.log(info.tiny))
    is_tail, start = near > tail_start, jnp.maximum(near, tail_start)
    decay = jnp.exp(-width * (start + width / 2))
    tail_mass = compute_mills_ratio(start) - decay * compute_mills_ratio(start + width)

    log_density = -0.5 * jnp.where(is_narrow, center, near) ** 2 - LOG_SQRT_2PI
    mass = jnp.where(is_narrow, narrow_mass, jnp.where(is_tail, tail_mass, mass))
    return log(mass) + jnp.where(is_narrow | is_tail, log_density, 0)


def sum_deviation_powers(
    deviation: Float[Array, "batch unit"],
    flows: Float[Array, "batch unit"],
    variance: Float[Array, "batch unit"] | float = 0.0,
) -> Float[Array, "5 unit"]:
    """Sum the powers 0, 1 and 2 of the deviations from each unit's mean, weighted by `flows`.

    Moments about zero would cancel in float32. `variance` is that of an uncertain observation.
    The last two rows repeat the powers 0 and 2. Stepwise EM adds no earlier statistics to them or
    to the power 1, so these three describe the current batch only.
    """
    deviation = jnp.where(flows > 0, deviation, 0)
    square = jnp.where(flows > 0, deviation**2 + variance, 0)
    powers = jnp.stack([flows, flows * deviation, flows * square]).sum(1)
    return jnp.concatenate([powers, powers[::2]])


def get_expected_powers(weights: Weights) -> Float[Array, "5 unit"]:
    """Return `sum_deviation_powers` for one expected draw from each unit, and an empty batch."""
    variance = get_scale(weights) ** 2
    zeros = jnp.zeros_like(variance)
    return jnp.stack([zeros + 1, zeros, variance, zeros, zeros])


def fit_normal(
    weights: Weights, powers: Float[Array, "5 unit"], smoothing: Float[Array, ""]
) -> Weights:
    """Return the mean and log scale for `powers`, with `smoothing` pseudo-observations.

    They keep a unit from collapsing onto one value. They must not widen a unit whose data is
    merely narrow, so beyond a small factor they can only slow down or stop its contraction.
    """
    mass, old_variance = powers[0], get_scale(weights) ** 2
    is_used = mass > math.sqrt(jnp.finfo(powers.dtype).tiny)
    shift, square = powers[1:3] / jnp.where(is_used, mass, jnp.inf)
    mean = weights["mean"] + shift
    min_variance = _compute_rounding_variance(mean, square)
    variance = jnp.maximum(square - shift**2, min_variance)

    prior_variance = _PRIOR_VARIANCE_FRACTION * _compute_trimmed_variance(mass, mean, variance)
    prior_weight = smoothing / jnp.where(is_used, mass + smoothing, jnp.inf)
    smoothed = variance + prior_weight * (prior_variance - variance)
    # Contracting gradually, a unit stops near the distance from a repeated value to the next one.
    retained_fraction = jnp.where(
        _is_centered_on_one_value(weights, powers), 1, _MIN_RETAINED_VARIANCE_FRACTION
    )
    max_variance = jnp.maximum(
        variance * (1 + prior_weight * _MAX_PRIOR_VARIANCE_RATIO), retained_fraction * old_variance
    )
    variance = jnp.maximum(jnp.minimum(smoothed, max_variance), min_variance)
    log_scale = jnp.where(is_used, jnp.log(variance) / 2, weights["log_scale"])
    return {"mean": mean, "log_scale": log_scale}


def _compute_rounding_variance(
    mean: Float[Array, " unit"], square: Float[Array, " unit"]
) -> Float[Array, " unit"]:
    """Return the rounding error of a variance computed from the mean squared deviation `square`."""
    info = jnp.finfo(mean.dtype)
    return 4 * info.eps * square + (info.eps * mean) ** 2 + info.tiny


def _is_centered_on_one_value(
    weights: Weights, powers: Float[Array, "5 unit"]
) -> Bool[Array, " unit"]:
    """Return whether each unit's rows in the current batch have one value, which is at its mean."""
    _, first, _, mass, second = powers
    shift, square = (power / jnp.where(mass > 0, mass, jnp.inf) for power in (first, second))
    is_repeated = square - shift**2 <= _compute_rounding_variance(weights["mean"], square)
    # A batch may have only one row for a unit, and that is rarely within 1% of its scale.
    return is_repeated & (jnp.abs(shift) <= 0.01 * get_scale(weights))


def _compute_trimmed_variance(
    mass: Float[Array, " unit"], mean: Float[Array, " unit"], variance: Float[Array, " unit"]
) -> Float[Array, ""]:
    """Return the variance of the mixture of all units, without those that hold only outliers."""

    def compute_quantile(values: Array, level: float) -> Array:
        mass_below = ((values <= values[:, None]) * mass).sum(1)
        return jnp.where(mass_below >= level * mass.sum(), values, values.max()).min()

    square = variance + (mean - compute_quantile(mean, 0.5)) ** 2
    inlier_mass = jnp.where(square <= 100 * compute_quantile(square, 0.99), mass, 0)
    fraction = inlier_mass / jnp.maximum(inlier_mass.sum(), jnp.finfo(mass.dtype).tiny)
    return (fraction * (variance + (mean - (fraction * mean).sum()) ** 2)).sum()
