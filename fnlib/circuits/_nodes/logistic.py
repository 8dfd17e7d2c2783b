"""The discretized logistic input family, for pixels and other ordered values."""

import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from fnlib._common import check_integer
from fnlib.circuits._nodes.inputs import Input, Shapes, Statistics, Weights
from fnlib.circuits._nodes.lookup import sum_by_index
from fnlib.jaxprs.boundary import create_float_range

INITIAL_LOG_SCALE = -1.0
_NEWTON_STEP_COUNT = 3
_STEP_FRACTIONS = 1, 1 / 2, 1 / 8
# EM's bounds on the scale, in bins. At the lower one, a bin holds all but 1e-7 of the mass.
_MIN_SCALE_IN_BINS = 1 / 32
_MAX_SCALE = 8.0
# Only values within this many bins of a unit's mean get pseudocounts, which would otherwise widen
# it in proportion to the square of the number of categories.
_SMOOTHING_RADIUS_IN_BINS = 256


@final
class DiscretizedLogistic(Input):
    """Represent the values 0 to `categories - 1` as a rounded logistic (Salimans et al., 2017).

    The values are equal bins of [-1, 1], in whose units `mean` and `exp(log_scale)` are the
    logistic's location and scale. The first and the last bin also hold the tails.

    Args:
        categories: The number of values, at least 2.
    """

    categories: int = eqx.field(static=True, converter=lambda n: check_integer("categories", n, 2))

    @property
    def states(self) -> int:
        return self.categories

    def shapes(self, units: int) -> Shapes:
        return {"mean": (units,), "log_scale": (units,)}

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, shape) if name == "mean" else np.full(shape, INITIAL_LOG_SCALE)

    def log_density(
        self, weights: Weights, x: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        x, inverse_scale = x[:, None], jnp.exp(-weights["log_scale"])
        lower, upper = (
            (2 * edge / self.categories - 1 - weights["mean"]) * inverse_scale
            for edge in (x, x + 1)
        )
        # This form of sigmoid(upper) - sigmoid(lower) does not cancel in either tail.
        has_lower, has_upper = x > 0, x < self.categories - 1
        log_width = jnp.log(-jnp.expm1(-2 / self.categories * inverse_scale))
        return (
            jnp.where(has_lower, jax.nn.log_sigmoid(-lower), 0)
            + jnp.where(has_upper, jax.nn.log_sigmoid(upper), 0)
            + jnp.where(has_lower & has_upper, log_width, 0)
        )

    def mode(self, weights: Weights) -> Float[Array, " unit"]:
        return self.log_table(weights).argmax(0).astype(weights["mean"].dtype)

    def log_peak(self, weights: Weights) -> Float[Array, " unit"]:
        return self.log_table(weights).max(0)

    def statistics(
        self, weights: Weights, x: Float[Array, " batch"], flows: Float[Array, "batch unit"]
    ) -> Statistics:
        return {"counts": sum_by_index(flows, x.astype(jnp.int32), self.categories)}

    def expected_statistics(self, weights: Weights) -> Statistics:
        return {"counts": jnp.exp(self.log_table(weights))}

    def maximise(
        self, weights: Weights, statistics: Statistics, smoothing: Float[Array, ""]
    ) -> Weights:
        """There is no closed form, so take Newton steps that never lower the likelihood."""
        distances = self._get_centers(weights["mean"].dtype) - jnp.clip(weights["mean"], -1, 1)
        is_near = jnp.abs(distances) < 2 * _SMOOTHING_RADIUS_IN_BINS / self.categories
        counts = statistics["counts"] + smoothing * is_near
        fractions = counts / jnp.maximum(counts.sum(0), jnp.finfo(counts.dtype).tiny)

        def compute_scores(weights: Weights) -> Float[Array, " unit"]:
            return (fractions * self.log_table(weights)).sum(0)

        def select_best(weights: Weights, candidates: Weights) -> Weights:
            bounds = math.log(2 * _MIN_SCALE_IN_BINS / self.categories), math.log(_MAX_SCALE)
            candidates = candidates | {"log_scale": jnp.clip(candidates["log_scale"], *bounds)}
            stacked = jax.tree.map(lambda old, new: jnp.vstack([old, new]), weights, candidates)
            scores = jax.vmap(compute_scores)(stacked)
            best = jnp.where(jnp.isnan(scores), -jnp.inf, scores).argmax(0, keepdims=True)
            return jax.tree.map(lambda array: jnp.take_along_axis(array, best, 0)[0], stacked)

        def take_newton_step(_: Array, weights: Weights) -> Weights:
            zeros = jnp.zeros_like(fractions, shape=(2, fractions.shape[1]))
            differentiate = jax.grad(lambda step: compute_scores(_move_scores(weights, step)).sum())
            gradient, apply_hessian = jax.linearize(differentiate, zeros)
            # The units are independent, so two products give all their 2 x 2 Hessians.
            basis = zeros + jnp.eye(2, dtype=zeros.dtype)[..., None]
            (a, b), (_, c) = jax.vmap(apply_hessian)(basis)
            step = jnp.stack([b * gradient[1] - c * gradient[0], b * gradient[0] - a * gradient[1]])
            steps = jnp.stack([step / (a * c - b * b) * part for part in _STEP_FRACTIONS], 1)
            return select_best(weights, _move_scores(weights, steps))

        weights = select_best(weights, self._match_moments(fractions))
        return lax.fori_loop(0, _NEWTON_STEP_COUNT, take_newton_step, weights)

    def _match_moments(self, fractions: Float[Array, "state unit"]) -> Weights:
        centers = self._get_centers(fractions.dtype)
        mean = (fractions * centers).sum(0)
        variance = (fractions * (centers - mean) ** 2).sum(0)
        return {"mean": mean, "log_scale": jnp.log(3 * variance / math.pi**2) / 2}

    def _get_centers(self, dtype: np.dtype) -> Float[Array, "state 1"]:
        return (2 * create_float_range(self.categories, dtype)[:, None] + 1) / self.categories - 1


def _move_scores(weights: Weights, step: Float[Array, "2 *any unit"]) -> Weights:
    """Map each z-score to `(1 + step[0]) * z + step[1]`. The likelihood is log-concave in it."""
    log_scale = weights["log_scale"] - jnp.log1p(step[0])
    return {"mean": weights["mean"] - step[1] * jnp.exp(log_scale), "log_scale": log_scale}
