"""The input family for numeric columns with bounds, rounding, point masses or heaping."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, Bool, Float

from fnlib.circuits._nodes.gaussian import (
    LOG_SQRT_2PI,
    MAX_Z_SCORE,
    compute_normal_log_density,
    compute_normal_log_mass,
    fit_normal,
    get_expected_powers,
    get_scale,
    standardize,
    sum_deviation_powers,
)
from fnlib.circuits._nodes.inputs import Input, Shapes, Statistics, Weights
from fnlib.circuits._nodes.logspace import compute_log_normalizer, log_counts, log_sum_exp
from fnlib.circuits._nodes.lookup import sum_by_index
from fnlib.circuits._nodes.warp import Warp
from fnlib.circuits._nodes.windows import map_selected_rows

# Below this width in standard deviations, the posterior within a cell is taken to be uniform.
_NARROW_CELL_WIDTH = 0.03
# The z-scores that delimit the strata over which moments are integrated.
_STRATUM_WIDTH = 0.25
_STRATUM_EDGES = _STRATUM_WIDTH * np.arange(-20, 21)


def _to_optional_float(value: Any) -> float | None:
    return None if value is None else float(value)


def _to_floats(values: Iterable[Any]) -> tuple[float, ...]:
    return tuple(map(float, values))


@final
class WarpedGaussian(Input):
    """A monotone function of a latent Gaussian, optionally rounded and mixed with point masses.

    `log_density` is in the variable's own units. With a `resolution` it is the probability of the
    nearest grid point divided by `resolution`. Without one, a point mass gives its probability.

    >>> tip = WarpedGaussian(lower=0.01, resolution=0.01, point_masses=[0])
    >>> percentage = WarpedGaussian(lower=0, upper=100)

    Attributes:
        lower: The smallest value, apart from point masses.
        upper: The largest value, apart from point masses.
        resolution: Values are multiples of this. 1 gives integers.
        point_masses: Values to which each unit gives a probability of their own, such as 0.
        softness: The warp is logarithmic within `softness[0]` of `lower`, and linear beyond. The
            second entry does the same for `upper`, in units of the first if there is a `lower`.
            The default is a quarter of the range if both bounds are given, and 1 otherwise.
        knots: Increasing pairs `(value, displaced value)` of a piecewise linear map that is applied
            first. Widening the cell of a round number gives it more probability in every unit.
    """

    lower: float | None = eqx.field(static=True, default=None, converter=_to_optional_float)
    upper: float | None = eqx.field(static=True, default=None, converter=_to_optional_float)
    resolution: float | None = eqx.field(static=True, default=None, converter=_to_optional_float)
    point_masses: tuple[float, ...] = eqx.field(
        static=True, default=(), converter=lambda values: _to_floats(sorted(set(values)))
    )
    softness: tuple[float, ...] = eqx.field(static=True, default=(), converter=_to_floats)
    knots: tuple[tuple[float, ...], ...] = eqx.field(
        static=True, default=(), converter=lambda pairs: tuple(map(_to_floats, pairs))
    )

    def __check_init__(self) -> None:
        if self.resolution is not None and not 0 < self.resolution < math.inf:
            raise ValueError(f"resolution must be positive and finite, got {self.resolution}.")
        if self.softness and (len(self.softness) != 2 or not min(self.softness) > 0):
            raise ValueError(f"softness must be two positive numbers, got {self.softness}.")
        bounds = [bound for bound in (self.lower, self.upper) if bound is not None]
        if len(bounds) == 2 and not bounds[0] < bounds[1]:
            raise ValueError(f"lower must be less than upper, got {self.lower} and {self.upper}.")
        for value in (*bounds, *self.point_masses):
            cells = value / self.resolution if self.resolution else 0 * value
            if not math.isfinite(cells) or abs(cells - round(cells)) > 1e-3:
                raise ValueError(
                    "lower, upper and point_masses must be finite multiples of "
                    f"resolution={self.resolution}, got {value}."
                )
        if self.knots:
            (first, *_), (last, *_), warp = self.knots[0], self.knots[-1], self.warp
            if not (
                all(a < c and b < d for (a, b), (c, d) in itertools.pairwise(self.knots))
                and warp.lower <= first == self.knots[0][1]
                and warp.upper >= last == self.knots[-1][1]
            ):
                raise ValueError(
                    "knots must increase in both entries, lie within the bounds, and leave the "
                    f"first and the last value unchanged, got {self.knots}."
                )

    def __repr__(self) -> str:
        settings = [
            f"{name}={value:g}"
            for name in ("lower", "upper", "resolution")
            if (value := getattr(self, name)) is not None
        ]
        settings += [f"point_masses={self.point_masses}"] if self.point_masses else []
        settings += [f"knots=<{len(self.knots)} pairs>"] if self.knots else []
        return f"WarpedGaussian({', '.join(settings)})"

    @property
    def warp(self) -> Warp:
        """The settings as float64 NumPy arrays."""
        resolution, knots = self.resolution or 0.0, np.reshape(self.knots, (-1, 2))
        lower = -np.inf if self.lower is None else self.lower - resolution / 2
        upper = np.inf if self.upper is None else self.upper + resolution / 2
        softness = self.softness or ((upper - lower) / 4 if upper - lower < np.inf else 1, 1)
        fields = lower, upper, softness, resolution, self.point_masses
        return Warp._make(np.array(x, float) for x in (*fields, knots[:, 0], np.diff(knots)[:, 0]))

    @property
    def states(self) -> None:
        return None

    def shapes(self, units: int) -> Shapes:
        logits = {"logits": (1 + len(self.point_masses), units)} if self.point_masses else {}
        return {"mean": (units,), "log_scale": (units,)} | logits

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return np.zeros(shape) if name == "log_scale" else super().initial(name, shape, rng)

    def log_density(
        self, weights: Weights, x: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        warp = self.warp.astype(x.dtype)
        return jnp.logaddexp(*self._compute_log_terms(warp, weights, x)) - jnp.log(warp.cell_width)

    def interval_log_prob(
        self, weights: Weights, lower: Float[Array, " batch"], upper: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        return compute_warped_log_mass(self.warp.astype(lower.dtype), weights, lower, upper)

    def mode(self, weights: Weights) -> Float[Array, " unit"]:
        """Return the median of each unit's most probable component."""
        warp = self.warp.astype(weights["mean"].dtype)
        return select_value(warp, get_log_weights(weights).argmax(0), weights["mean"])

    def quantile(
        self, weights: Weights, level: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        warp, probabilities = self.warp.astype(level.dtype), jnp.exp(get_log_weights(weights))
        points, info = warp.point_masses, jnp.finfo(level.dtype)
        ends = jnp.exp(compute_warped_log_mass(warp, weights, points - jnp.inf, points))
        level = level[:, None, None]
        is_passed = level > ends
        is_hit = ~is_passed & (level > ends - probabilities[1:])
        component = (is_hit * jnp.arange(1, points.size + 1)[:, None]).max(1, initial=0)
        remainder = level[:, 0] - (is_passed * probabilities[1:]).sum(1)
        latent_level = jnp.clip(remainder / probabilities[0], info.tiny, 1 - info.epsneg)
        latent = weights["mean"] + get_scale(weights) * special.ndtri(latent_level)
        return select_value(warp, component, latent)

    def moments(self, weights: Weights) -> tuple[Float[Array, " unit"], Float[Array, " unit"]]:
        warp, normals = (
            self.warp.astype(weights["mean"].dtype),
            (weights["mean"], get_scale(weights)),
        )
        moments = _integrate_normals(warp, normals, is_rounded=bool(self.resolution))
        return _add_point_masses(warp, weights, *moments)

    def statistics(
        self, weights: Weights, x: Float[Array, " batch"], flows: Float[Array, "batch unit"]
    ) -> Statistics:
        warp = self.warp.astype(x.dtype)
        continuous, point = self._compute_log_terms(warp, weights, x)
        component = warp.find_component(x)
        point_flows = jnp.where(
            component[:, None] > 0, flows * special.expit(point - continuous), 0
        )
        deviation, variance = self._compute_latent_posterior(warp, weights, x)
        powers = sum_deviation_powers(deviation, flows - point_flows, variance)
        if not self.point_masses:
            return {"powers": powers}
        counts = sum_by_index(point_flows, component, len(weights["logits"]))
        return {"powers": powers, "counts": counts.at[0].set(powers[0])}

    def expected_statistics(self, weights: Weights) -> Statistics:
        probabilities = jnp.exp(get_log_weights(weights))
        counts = {"counts": probabilities} if self.point_masses else {}
        return {"powers": probabilities[0] * get_expected_powers(weights)} | counts

    def maximise(
        self, weights: Weights, statistics: Statistics, smoothing: Float[Array, ""]
    ) -> Weights:
        fitted = fit_normal(weights, statistics["powers"], smoothing)
        if self.point_masses:
            fitted["logits"] = log_counts(statistics["counts"] + smoothing, weights["logits"])
        return fitted

    def _compute_log_terms(self, warp: Warp, weights: Weights, x: Array) -> tuple[Array, Array]:
        """Return the continuous and the point-mass term of each value's probability or density."""
        log_weights, component = get_log_weights(weights), warp.find_component(x)
        if self.resolution:
            continuous = compute_normal_log_mass(*_standardize_cells(warp, weights, x))
            is_possible = warp.contains(warp.round(x))
        else:
            latent, slope = warp.to_latent_with_slope(x[:, None])
            continuous = compute_normal_log_density(weights, latent) + jnp.log(slope)
            is_possible = warp.contains(x) & (component == 0)
        return (
            jnp.where(is_possible[:, None], log_weights[0] + continuous, -jnp.inf),
            jnp.where(component[:, None] > 0, log_weights[component], -jnp.inf),
        )

    def _compute_latent_posterior(
        self, warp: Warp, weights: Weights, x: Array
    ) -> tuple[Array, Array | float]:
        """Return the latent value's mean, relative to each unit's, and variance, given `x`."""
        if not self.resolution:
            return warp.to_latent(x)[:, None] - weights["mean"], 0.0
        lower, upper, width = _standardize_cells(warp, weights, x)
        # The moments of a truncated standard normal, clipped against rounding error in the tails.
        log_mass = compute_normal_log_mass(lower, upper, width)
        left, right = (jnp.exp(-0.5 * z**2 - LOG_SQRT_2PI - log_mass) for z in (lower, upper))
        mean = jnp.clip(left - right, lower, upper)
        variance = 1 + (lower - mean) * left - (upper - mean) * right
        max_variance = jnp.minimum(1, width**2 / 12)
        is_uniform = (width < _NARROW_CELL_WIDTH) | (lower > 300) | (upper < -300)
        scale, center = get_scale(weights), warp.to_latent(warp.round(x))[:, None]
        return (
            jnp.where(is_uniform, center - weights["mean"], scale * mean),
            scale**2 * jnp.where(is_uniform, max_variance, jnp.clip(variance, 0, max_variance)),
        )


def _standardize_cells(
    warp: Warp, weights: Weights, x: Float[Array, " batch"]
) -> tuple[Array, Array, Array]:
    """Return the z-scores of the ends of each value's cell, and their difference."""
    cells, scale = warp.locate_cells(x[:, None]), get_scale(weights)
    center = standardize(weights, cells.center)
    below, above = cells.below / scale, cells.above / scale
    lower, upper = (
        jnp.clip(z, -MAX_Z_SCORE, MAX_Z_SCORE) for z in (center - below, center + above)
    )
    return lower, upper, below + above


def get_log_weights(weights: Weights) -> Float[Array, "component unit"]:
    """Return the log-probability of the continuous component, and then of each point mass."""
    if "logits" not in weights:
        return jnp.zeros((1, weights["mean"].shape[-1]), weights["mean"].dtype)
    return weights["logits"] - compute_log_normalizer(weights["logits"])


def select_value(warp: Warp, component: Array, latent: Array) -> Array:
    """Return the point mass that `component` names, or the value of `latent` for component 0."""
    points = jnp.pad(warp.point_masses, (1, 0))
    return jnp.where(component > 0, points[component], warp.to_value(latent))


def compute_warped_log_mass(
    warp: Warp, weights: Weights, lower: Float[Array, " batch"], upper: Float[Array, " batch"]
) -> Float[Array, "batch unit"]:
    """Return the log-probability of [`lower`, `upper`]. Means and scales may differ by row."""
    ends = warp.to_latent_interval(lower[:, None], upper[:, None])
    log_weights = get_log_weights(weights)
    continuous = log_weights[0] + compute_normal_log_mass(*(standardize(weights, z) for z in ends))
    if not warp.point_masses.size:
        return continuous
    points = jnp.where(warp.find_point_masses(lower, upper)[..., None], log_weights[1:], -jnp.inf)
    return log_sum_exp(jnp.concatenate([continuous[:, None], points], 1), 1)


def compute_warped_cdf(warp: Warp, weights: Weights, x: Float[Array, " batch"]) -> Array:
    """Return each unit's probability of a value up to `x`. Means and scales may differ by row."""
    probabilities, lower = jnp.exp(get_log_weights(weights)), jnp.full_like(x, -jnp.inf)
    z = standardize(weights, warp.to_latent_interval(lower, x)[1][:, None])
    points = (warp.find_point_masses(lower, x)[..., None] * probabilities[1:]).sum(1)
    return probabilities[0] * special.ndtr(z) + points


def compute_warped_moments(
    warp: Warp, weights: Weights, is_needed: Bool[Array, "batch unit"]
) -> tuple[Float[Array, "batch unit"], Float[Array, "batch unit"]]:
    """Return the means and variances before rounding, for means and scales that differ by row.

    The quadrature is expensive, so the results are valid only where `is_needed`.
    """
    warp = warp._replace(resolution=jnp.zeros_like(warp.resolution))
    normals = weights["mean"].ravel(), get_scale(weights).ravel()
    integrate = functools.partial(_integrate_normals, is_rounded=False)
    mean, variance = map_selected_rows(integrate, warp, normals, is_needed.ravel())
    return _add_point_masses(warp, weights, *(x.reshape(is_needed.shape) for x in (mean, variance)))


def _integrate_normals(
    warp: Warp, normals: tuple[Array, Array], *, is_rounded: bool
) -> tuple[Float[Array, " unit"], Float[Array, " unit"]]:
    """Return the mean and variance of the value, for each latent mean and scale in `normals`."""
    location, scale = normals
    edges = np.asarray(_STRATUM_EDGES, scale.dtype)[:, None]
    if is_rounded:
        # With edges at the ends of grid cells, the sum is exact for a unit that spans few cells.
        values = warp.to_value(location + scale * edges)
        starts, ends = warp.to_latent_interval(values[:1], values)
        edges = jnp.clip((jnp.concatenate([starts, ends[1:]]) - location) / scale, -6, 6)
    masses = jnp.diff(special.ndtr(edges), axis=0)
    masses = masses / jnp.maximum(masses.sum(0), 0.5)
    # The factor cancels the midpoint rule's bias in the variance (Sheppard's correction).
    midpoints = (edges[1:] + edges[:-1]) / 2 * (1 - _STRATUM_WIDTH**2 / 24)
    median = warp.to_value(location)
    deviations = warp.to_value(location + scale * midpoints) - median
    shift, square = (masses * deviations).sum(0), (masses * deviations**2).sum(0)
    return median + shift, square - shift**2


def _add_point_masses(
    warp: Warp, weights: Weights, continuous_mean: Array, continuous_variance: Array
) -> tuple[Array, Array]:
    probabilities = jnp.exp(get_log_weights(weights))
    points = jnp.where(jnp.isfinite(warp.point_masses), warp.point_masses, 0)[:, None]
    mean = probabilities[0] * continuous_mean + (probabilities[1:] * points).sum(0)
    variance = probabilities[0] * (continuous_variance + (continuous_mean - mean) ** 2)
    return mean, variance + (probabilities[1:] * (points - mean[..., None, :]) ** 2).sum(-2)
