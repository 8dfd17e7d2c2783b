"""The probability that the variables of a multivariate Gaussian lie in given intervals."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Bool, Float

from fnlib.circuits._nodes.gaussian import compute_normal_log_mass, standardize
from fnlib.circuits._nodes.inputs import Weights
from fnlib.circuits._nodes.logspace import log
from fnlib.circuits._nodes.multivariate.conditioning import multiply_matrices
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian
from fnlib.circuits._nodes.multivariate.joint_units import LatentRows
from fnlib.circuits._nodes.warp import Warp

# The nodes per segment. Nearly collinear variables need the larger number for float32 accuracy.
_NODE_COUNTS = 61, 21
_MAX_QUADRATURE_POINT_COUNT = 2**14
_QUASI_RANDOM_POINT_COUNT = 2**13
_MAX_VALUES_PER_BLOCK = 2**21


class _Restriction(NamedTuple):
    """A standard normal density times a piecewise constant weight."""

    starts: Float[Array, "interval *point"]
    ends: Float[Array, "interval *point"]
    inside_weight: Float[Array, "*point"]
    """Added to `base_weight` within the intervals."""
    base_weight: Float[Array, "*point"]

    def compute_interval_masses(self) -> Float[Array, "interval *point"]:
        return self.inside_weight * jnp.exp(compute_normal_log_mass(self.starts, self.ends))

    def compute_mass(self) -> Float[Array, "*point"]:
        return self.base_weight + self.compute_interval_masses().sum(0)

    def compute_sample(self, level: Float[Array, "*point"]) -> Float[Array, "*point"]:
        """Map a uniform `level` to a sample of the normalized density."""
        masses, info = self.compute_interval_masses(), jnp.finfo(self.starts.dtype)
        cumulative = self.base_weight + jnp.cumsum(masses, 0)
        target = level * cumulative[-1]
        is_chosen = (target >= cumulative - masses) & (target < cumulative)
        # The CDF is accurate in the left tail only, so intervals on the right are mirrored.
        signs = jnp.where(self.starts > 0, -1.0, 1.0)
        offset = (target - (cumulative - masses)) / jnp.maximum(self.inside_weight, info.eps**2)
        inside_level = special.ndtr(signs * self.starts) + signs * offset
        sample_level = jnp.where(
            is_chosen.any(0),
            jnp.where(is_chosen, inside_level, 0).sum(0),
            target / jnp.maximum(self.base_weight, info.eps**2),
        )
        sample = special.ndtri(jnp.clip(sample_level, math.sqrt(info.tiny), 1 - info.epsneg))
        return jnp.where((is_chosen & (signs < 0)).any(0), -sample, sample)

    def create_quadrature(
        self, breakpoints: Float[Array, "breakpoint point"], node_count: int
    ) -> tuple[Float[Array, "node point"], Float[Array, "node point"]]:
        """Return weights and nodes that integrate a function that is smooth between breakpoints."""
        limit = jnp.full_like(self.starts[:1], 40)
        edges = jnp.sort(jnp.concatenate([-limit, self.starts, self.ends, breakpoints, limit]), 0)
        starts, ends = edges[:-1, None], edges[1:, None]
        is_inside = ((self.starts <= starts) & (ends <= self.ends)).any(1, keepdims=True)
        segments = _Restriction(starts[None], ends[None], *jnp.array([1, 0], edges.dtype))
        masses = (self.base_weight + is_inside * self.inside_weight) * segments.compute_mass()
        rule = _create_tanh_sinh_rule(node_count)
        weights, levels = (jnp.asarray(array[:, None], edges.dtype) for array in rule)
        nodes = segments.compute_sample(jnp.minimum(levels, 1 - jnp.finfo(edges.dtype).eps))
        return lax.collapse(masses * weights, 0, 2), lax.collapse(nodes, 0, 2)


def compute_rectangle_log_prob(
    family: MultivariateGaussian,
    positions: Sequence[int],
    weights: Weights,
    x: Float[Array, "variable batch"],
    intervals: Float[Array, "variable interval 2"],
    is_constrained: Bool[Array, " variable"],
) -> Float[Array, "batch unit"]:
    """Return the log-probability of `intervals`, given the observed values of each row.

    Only the variables at `positions` may be constrained, and only those that a row does not observe
    count.
    """
    indices, units = np.array(positions), family.get_units(weights)
    warps = jax.tree.map(lambda array: array[indices], family.get_warps(x.dtype))
    lower, upper = intervals[indices, :, 0], intervals[indices, :, 1]
    probabilities = jnp.exp(units.log_weights[:, indices])
    is_inside = jax.vmap(Warp.find_point_masses)(warps, lower, upper).any(1)
    point_probability = (is_inside * probabilities[..., 1:]).sum(-1)
    marginals = {name: weights[name][indices].T[..., None] for name in ("mean", "log_scale")}
    starts, ends = (
        standardize(marginals, z) for z in jax.vmap(Warp.to_latent_interval)(warps, lower, upper)
    )
    node_count, point_count = _choose_quadrature(*lower.shape)
    max_unit_count = max(1, _MAX_VALUES_PER_BLOCK // (point_count * lower.size))

    def integrate_row(row: LatentRows, is_missing: Array) -> Float[Array, " unit"]:
        conditioner = units.condition(row.is_continuous)
        noise = units.estimate_noise(conditioner, jax.tree.map(lambda array: array[None], row))
        centers = multiply_matrices(units.factor[:, indices], noise)
        is_active = (is_constrained & is_missing)[indices]
        restrictions = _Restriction(
            starts - centers,
            ends - centers,
            jnp.where(is_active, probabilities[..., 0], 0),
            jnp.where(is_active, point_probability, 1),
        )
        roots = multiply_matrices(units.factor[:, indices], conditioner.root) * is_active[:, None]
        return lax.map(
            lambda unit: _integrate_unit(*unit, node_count),
            (restrictions, roots),
            batch_size=max_unit_count,
        )

    row_size = units.factor.size + point_count * lower.size * len(units.factor)
    masses = lax.map(
        lambda inputs: integrate_row(*inputs),
        (family.to_latent_rows(x), jnp.isnan(x).T),
        batch_size=max(1, _MAX_VALUES_PER_BLOCK // row_size),
    )
    return log(masses)


def _integrate_unit(
    restrictions: _Restriction, root: Float[Array, "variable noise"], node_count: int | None
) -> Float[Array, ""]:
    """Integrate `root @ noise` over the restrictions, whose first axis is the variable.

    Each variable is integrated given those before it (Genz, 1992): by quadrature with
    `node_count` nodes per segment, or else at quasi-random points. The last has a closed form.
    """
    starts, ends, inside_weights, base_weights = restrictions
    min_scale = jnp.finfo(root.dtype).eps
    centers, total = jnp.zeros((len(root), 1), root.dtype), jnp.ones(1, root.dtype)

    def restrict_variable(step: int) -> tuple[_Restriction, Array]:
        scale = jnp.sqrt((root[step] ** 2).sum() + min_scale**2)
        z_starts, z_ends = ((z[step, :, None] - centers[step]) / scale for z in (starts, ends))
        return _Restriction(z_starts, z_ends, inside_weights[step], base_weights[step]), scale

    for step in range(len(root) - 1):
        restriction, scale = restrict_variable(step)
        loadings = (root * root[step]).sum(1) / scale
        root = root - loadings[:, None] * root[step] / scale
        if node_count:
            # A later variable's probability changes fastest where its mean crosses an end.
            later_ends = jnp.concatenate([starts, ends], 1)[step + 1 :, :, None]
            slopes = jnp.where(jnp.abs(loadings) > min_scale, loadings, 1)[step + 1 :, None, None]
            crossings = lax.collapse((later_ends - centers[step + 1 :, None]) / slopes, 0, 2)
            weights, nodes = restriction.create_quadrature(lax.stop_gradient(crossings), node_count)
            centers = lax.collapse(centers[:, None] + loadings[:, None, None] * nodes, 1)
            total = (total * weights).ravel()
        else:
            levels = jnp.asarray(_create_sobol_points(len(root) - 1)[step], root.dtype)
            centers = centers + loadings[:, None] * restriction.compute_sample(levels)
            total = total * restriction.compute_mass() / (1 if step else len(levels))
    return (total * restrict_variable(-1)[0].compute_mass()).sum()


def _choose_quadrature(variable_count: int, interval_count: int) -> tuple[int | None, int]:
    """Return the nodes per segment, or None if no rule is affordable, and the number of points."""
    segment_counts = [2 * interval_count * count + 1 for count in range(2, variable_count + 1)]
    for node_count in _NODE_COUNTS:
        point_count = math.prod(count * node_count for count in segment_counts)
        if point_count <= _MAX_QUADRATURE_POINT_COUNT:
            return node_count, point_count
    return None, _QUASI_RANDOM_POINT_COUNT


def _create_tanh_sinh_rule(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return weights and nodes on [0, 1]. They cluster at the ends, where integrands are steep."""
    steps = np.linspace(-2.4, 2.4, node_count)
    nodes = 1 / (1 + np.exp(-np.pi * np.sinh(steps)))
    weights = np.cosh(steps) * nodes * (1 - nodes)
    return weights / weights.sum(), nodes


@functools.cache
def _create_sobol_points(variable_count: int) -> Float[np.ndarray, "variable point"]:
    from scipy.stats import qmc  # Importing `scipy.stats` takes longer than importing fnlib.

    points = qmc.Sobol(variable_count, scramble=False).random(_QUASI_RANDOM_POINT_COUNT)
    return points.T + 0.5 / _QUASI_RANDOM_POINT_COUNT
