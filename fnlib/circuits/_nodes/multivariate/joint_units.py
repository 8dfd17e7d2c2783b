"""The units of a multivariate Gaussian input, evaluated on rows that share a pattern."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fnlib.circuits._nodes.gaussian import LOG_SQRT_2PI, MAX_Z_SCORE, compute_normal_log_mass
from fnlib.circuits._nodes.multivariate.conditioning import (
    Conditioner,
    Factor,
    create_conditioner,
    multiply_matrices,
)
from fnlib.circuits._nodes.warp import Cells
from fnlib.circuits._nodes.windows import Pattern


class LatentRows(NamedTuple):
    """Rows in terms of the latent Gaussian and of the component of each variable."""

    cells: Cells
    """Of the shape `(batch, variable)`."""
    component: Int[Array, "batch variable"]
    is_continuous: Bool[Array, "batch variable"]
    """Whether a value is observed and is not a point mass."""


class JointUnits(NamedTuple):
    """The latent Gaussian of each unit."""

    mean: Float[Array, "unit variable"]
    scale: Float[Array, "unit variable"]
    factor: Factor
    cell_width: Float[Array, "unit variable"]
    """The latent width of a grid cell near the mean, or 0 for a continuous variable."""
    log_weights: Float[Array, "unit variable component"]

    def condition(self, is_continuous: Pattern) -> Conditioner:
        """Condition on values whose rounding error has the variance of a uniform one."""
        # The bound lets EM move a unit that is far narrower than the grid.
        error_scale = jnp.minimum(self.cell_width / math.sqrt(12), self.scale) / self.scale
        return create_conditioner(self.factor, error_scale, is_continuous)

    def standardize(self, rows: LatentRows) -> Float[Array, "unit variable batch"]:
        deviations = (rows.cells.center.T - self.mean[..., None]) * (1 / self.scale)[..., None]
        return jnp.clip(deviations, -MAX_Z_SCORE, MAX_Z_SCORE)

    def estimate_noise(
        self, conditioner: Conditioner, rows: LatentRows
    ) -> Float[Array, "unit noise batch"]:
        """Return the posterior mean of the noise."""
        return multiply_matrices(conditioner.gain, self.standardize(rows))

    def compute_conditionals(
        self, conditioner: Conditioner, rows: LatentRows
    ) -> tuple[Float[Array, "batch variable unit"], Float[Array, "batch variable unit"]]:
        """Return the posterior mean and log scale of each latent value."""
        shift = multiply_matrices(self.factor, self.estimate_noise(conditioner, rows))
        variance = (multiply_matrices(self.factor, conditioner.root) ** 2).sum(-1)
        log_scale = jnp.log(self.scale) + jnp.log(variance + jnp.finfo(shift.dtype).eps ** 2) / 2
        return self.mean.T + self.scale.T * shift.T, jnp.broadcast_to(log_scale.T, shift.T.shape)

    def compute_missing_log_peak(self, pattern: Int[Array, " variable"]) -> Float[Array, " unit"]:
        """Return the largest log-density of the missing values, given the continuous ones.

        `pattern` is -1 for a missing value, 0 for a point mass and 1 for a continuous value.
        """
        factor = multiply_matrices(self.factor, self.condition(pattern > 0).root)
        inverse_scale = create_conditioner(factor, 0 * self.scale, pattern < 0).inverse_scale
        peaks = jnp.log(inverse_scale / self.scale) - LOG_SQRT_2PI + self.log_weights.max(-1)
        return jnp.where(pattern < 0, peaks, 0).sum(1)

    def compute_log_terms(
        self, conditioner: Conditioner, rows: LatentRows, is_rounded: tuple[bool, ...]
    ) -> Float[Array, "unit variable batch"]:
        """Return each value's latent log-density, or its cell's log-probability if it is rounded.

        Each is conditional on the continuous values before it. By the chain rule, their product
        sums to one over the grid exactly.
        """
        z = multiply_matrices(conditioner.whitener, self.standardize(rows))
        inverse_scale = (conditioner.inverse_scale / self.scale)[..., None]
        log_density = jnp.log(inverse_scale) - LOG_SQRT_2PI - 0.5 * z**2
        if not any(is_rounded):
            return log_density
        below, above = rows.cells.below.T * inverse_scale, rows.cells.above.T * inverse_scale
        log_mass = compute_normal_log_mass(z - below, z + above, below + above)
        if all(is_rounded):
            return log_mass
        return jnp.where(jnp.array(is_rounded)[:, None], log_mass, log_density)
