"""Classical input families for counts, positive values and heavy tails."""

import math
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Float

from fnlib.circuits._nodes.gaussian import (
    LOG_SQRT_2PI,
    Gaussian,
    compute_normal_log_density,
    fit_normal,
    get_expected_powers,
    get_log_scale,
    get_scale,
    sum_deviation_powers,
)
from fnlib.circuits._nodes.inputs import Input, Shapes, Statistics, Weights
from fnlib.circuits._nodes.logspace import log

type Values = Float[Array, " batch"]
type UnitValues = Float[Array, "batch unit"]
type UnitMoments = tuple[Float[Array, " unit"], Float[Array, " unit"]]


class _LocationScale(Input):
    """A family with the parameters `mean` and `log_scale`."""

    @property
    def states(self) -> None:
        return None

    def shapes(self, units: int) -> Shapes:
        return Gaussian().shapes(units)

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return Gaussian().initial(name, shape, rng)

    def expected_statistics(self, weights: Weights) -> Statistics:
        return {"powers": get_expected_powers(weights)}

    def maximise(
        self, weights: Weights, statistics: Statistics, smoothing: Float[Array, ""]
    ) -> Weights:
        return fit_normal(weights, statistics["powers"], smoothing)


@final
class LogNormal(_LocationScale):
    """A positive value whose logarithm has mean `mean` and standard deviation `exp(log_scale)`."""

    def log_density(self, weights: Weights, x: Values) -> UnitValues:
        log_x = jnp.log(jnp.where(x > 0, x, 1))[:, None]
        density = compute_normal_log_density(weights, log_x) - log_x
        return jnp.where(x[:, None] > 0, density, -jnp.inf)

    def interval_log_prob(self, weights: Weights, lower: Values, upper: Values) -> UnitValues:
        ends = (log(jnp.maximum(end, 0)) for end in (lower, upper))
        return Gaussian().interval_log_prob(weights, *ends)

    def mode(self, weights: Weights) -> Float[Array, " unit"]:
        return jnp.exp(weights["mean"] - get_scale(weights) ** 2)

    def quantile(self, weights: Weights, level: Values) -> UnitValues:
        return jnp.exp(Gaussian().quantile(weights, level))

    def moments(self, weights: Weights) -> UnitMoments:
        variance = get_scale(weights) ** 2
        mean = jnp.exp(weights["mean"] + variance / 2)
        return mean, jnp.expm1(variance) * mean**2

    def log_overlap(self, weights: Weights) -> Float[Array, "unit unit"]:
        product, log_integral = Gaussian().multiply(weights, weights)
        return log_integral - product["mean"] + get_scale(product) ** 2 / 2

    def statistics(self, weights: Weights, x: Values, flows: UnitValues) -> Statistics:
        deviation = jnp.log(jnp.where(x > 0, x, 1))[:, None] - weights["mean"]
        return {"powers": sum_deviation_powers(deviation, flows)}


@final
class StudentT(_LocationScale):
    """A heavy-tailed real value with location `mean` and scale `exp(log_scale)`.

    Attributes:
        degrees_of_freedom: Above 2, so that the variance is finite. Lower gives heavier tails.
    """

    degrees_of_freedom: float = eqx.field(static=True, default=4.0, converter=float)

    def __check_init__(self) -> None:
        if not 2 < self.degrees_of_freedom < math.inf:
            raise ValueError(
                f"degrees_of_freedom must be finite and above 2, got {self.degrees_of_freedom}."
            )

    def log_density(self, weights: Weights, x: Values) -> UnitValues:
        nu, z = self.degrees_of_freedom, (x[:, None] - weights["mean"]) / get_scale(weights)
        constant = math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(nu * math.pi) / 2
        kernel = jnp.log(jnp.hypot(1, z / math.sqrt(nu)))
        return constant - get_log_scale(weights) - (nu + 1) * kernel

    def interval_log_prob(self, weights: Weights, lower: Values, upper: Values) -> UnitValues:
        start, end = ((x[:, None] - weights["mean"]) / get_scale(weights) for x in (lower, upper))
        # The CDF is accurate in the left tail only, so intervals on the right are mirrored.
        sign = jnp.where(start > 0, -1, 1)
        mass = sign * (self._compute_cdf(sign * end) - self._compute_cdf(sign * start))
        return log(jnp.maximum(mass, 0))

    def mode(self, weights: Weights) -> Float[Array, " unit"]:
        return weights["mean"]

    def quantile(self, weights: Weights, level: Values) -> UnitValues:
        return weights["mean"] + get_scale(weights) * invert_cdf(self._compute_cdf, level)[:, None]

    def moments(self, weights: Weights) -> UnitMoments:
        nu = self.degrees_of_freedom
        return weights["mean"], nu / (nu - 2) * get_scale(weights) ** 2

    def statistics(self, weights: Weights, x: Values, flows: UnitValues) -> Statistics:
        # The E-step for the precision of a Gaussian scale mixture. Dividing by the sum of the
        # precisions is the parameter-expanded M-step of Kent, Tyler and Vardi (1994).
        nu, deviation = self.degrees_of_freedom, x[:, None] - weights["mean"]
        precision = (nu + 1) / (nu + (deviation / get_scale(weights)) ** 2)
        return {"powers": sum_deviation_powers(deviation, flows * precision)}

    def _compute_cdf(self, z: Array) -> Array:
        nu, square = self.degrees_of_freedom, jnp.minimum(z**2, 1e30)
        # Each form is accurate where its last argument is not close to 1.
        tail = special.betainc(nu / 2, 0.5, nu / (nu + square)) / 2
        center = 0.5 - special.betainc(0.5, nu / 2, square / (nu + square)) / 2
        left = jnp.where(square < 1, center, tail)
        return jnp.where(z < 0, left, 1 - left)


@final
class Poisson(Input):
    """A count 0, 1, 2, ... with mean `exp(log_rate)`. Other values have probability zero."""

    @property
    def states(self) -> None:
        return None

    @property
    def resolution(self) -> float:
        return 1.0

    def shapes(self, units: int) -> Shapes:
        return {"log_rate": (units,)}

    def log_density(self, weights: Weights, x: Values) -> UnitValues:
        log_rate, x = weights["log_rate"], x[:, None]
        # The textbook terms cancel for large counts. Loader's (2000) form subtracts a deviance
        # from the probability of each count at its own maximum-likelihood rate.
        count = jnp.maximum(x, 1)
        log_ratio = log_rate - jnp.log(count)
        stirling = 1 / (12 * count) - 1 / (360 * count**3) + LOG_SQRT_2PI + jnp.log(count) / 2
        direct = special.gammaln(count + 1) + count - count * jnp.log(count)
        deviance = count * (jnp.expm1(log_ratio) - log_ratio)
        positive = -jnp.where(count < 16, direct, stirling) - deviance
        is_count = (x >= 0) & (x == jnp.floor(x))
        return jnp.where(is_count, jnp.where(x > 0, positive, -jnp.exp(log_rate)), -jnp.inf)

    def interval_log_prob(self, weights: Weights, lower: Values, upper: Values) -> UnitValues:
        rate = jnp.exp(weights["log_rate"])
        start = jnp.clip(jnp.round(lower), 0, 1e15)[:, None]
        stop = jnp.clip(jnp.round(upper) + 1, 0, 1e15)[:, None]
        left = _compute_count_cdf(stop, rate) - _compute_count_cdf(start, rate)
        right = special.gammainc(start, rate) - special.gammainc(stop, rate)
        return log(jnp.maximum(jnp.where(start > rate, right, left), 0))

    def mode(self, weights: Weights) -> Float[Array, " unit"]:
        return jnp.floor(jnp.exp(weights["log_rate"]))

    def quantile(self, weights: Weights, level: Values) -> UnitValues:
        rate, levels = jnp.broadcast_arrays(jnp.exp(weights["log_rate"]), level[:, None])
        count = invert_cdf(
            lambda x: _compute_count_cdf(jnp.minimum(jnp.floor(x) + 1, 1e15), rate), levels
        )
        return jnp.floor(count)

    def moments(self, weights: Weights) -> UnitMoments:
        return jnp.exp(weights["log_rate"]), jnp.exp(weights["log_rate"])

    def log_overlap(self, weights: Weights) -> Float[Array, "unit unit"]:
        root = jnp.exp(weights["log_rate"] / 2)
        return jnp.log(special.i0e(2 * root[:, None] * root)) - (root[:, None] - root) ** 2

    def statistics(self, weights: Weights, x: Values, flows: UnitValues) -> Statistics:
        return {"powers": jnp.stack([flows.sum(0), jnp.matmul(x, flows, precision="highest")])}

    def expected_statistics(self, weights: Weights) -> Statistics:
        rate = jnp.exp(weights["log_rate"])
        return {"powers": jnp.stack([jnp.ones_like(rate), rate])}

    def maximise(
        self, weights: Weights, statistics: Statistics, smoothing: Float[Array, ""]
    ) -> Weights:
        mass, total = statistics["powers"]
        # Pseudo-observations of 1 keep a rate positive. They would bias a large rate by many
        # standard deviations, so it gets none.
        mass, total = statistics["powers"] + jnp.where(total > mass, 0, smoothing)
        tiny = math.sqrt(jnp.finfo(mass.dtype).tiny)
        log_rate = jnp.log(jnp.maximum(total / jnp.maximum(mass, tiny), tiny))
        return {"log_rate": jnp.where(mass > tiny, log_rate, weights["log_rate"])}


def _compute_count_cdf(stop: Array, rate: Array) -> Array:
    """Return the Poisson probability of a count below `stop`."""
    return jnp.where(stop > 0, special.gammaincc(jnp.maximum(stop, 1), rate), 0)


def invert_cdf(compute_cdf: Callable[[Array], Array], level: Array) -> Array:
    """Return the smallest float whose CDF is at least `level`, by bisection on its bit pattern."""
    info = jnp.finfo(level.dtype)
    integer_dtype = np.dtype(f"int{info.bits}")

    def to_float(rank: Array) -> Array:
        magnitude = lax.bitcast_convert_type(jnp.abs(rank), level.dtype)
        return jnp.where(magnitude < info.tiny, 0, jnp.where(rank < 0, -magnitude, magnitude))

    def bisect_once(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, upper = bounds
        middle = (lower >> 1) + (upper >> 1) + (lower & upper & 1)
        is_reached = compute_cdf(to_float(middle)) >= level
        return jnp.where(is_reached, lower, middle), jnp.where(is_reached, middle, upper)

    limit = jnp.full(level.shape, np.array(info.max, level.dtype).view(integer_dtype))
    return to_float(lax.fori_loop(0, info.bits, bisect_once, (-limit, limit))[1])
