"""The monotone map between a numeric column and the latent Gaussian variable that models it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

# The smallest distance to a bound, in units of its softness. Its logarithm is finite.
_MIN_DISTANCE = 1e-30
_MAX_EXTENT = 1e15


class Cells(NamedTuple):
    """The latent values of some values, and the extent of their grid cells on either side."""

    center: Float[Array, "..."]
    slope: Float[Array, "..."]
    """The derivative of `center` by the value."""
    below: Float[Array, "..."]
    above: Float[Array, "..."]


class Warp(NamedTuple):
    """The settings of a `WarpedGaussian` as arrays, so that `vmap` can apply many at once.

    A value is first displaced by a piecewise linear function. Each finite bound is then sent to
    infinity by an inverse softplus, which is logarithmic near the bound and linear far from it.
    """

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    softness: Float[Array, " 2"]
    resolution: Float[Array, ""]
    """0 for a continuous variable."""
    point_masses: Float[Array, " point"]
    """In increasing order, padded with infinity."""
    knots: Float[Array, " knot"]
    displacements: Float[Array, " knot"]

    def astype(self, dtype: np.dtype) -> "Warp":
        return jax.tree.map(lambda array: jnp.asarray(np.asarray(array, dtype)), self)

    def to_latent(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        """Map values to latent values. The result is finite even at a bound."""
        x = jnp.clip(x, self.lower, self.upper)
        if self.knots.size:
            x = x + jnp.interp(x, self.knots, self.displacements)
        return unbound(jnp, x, self.lower, self.upper, self.softness)

    def to_latent_edge(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        """Map the ends of intervals to latent values, which are infinite at and beyond a bound."""
        is_inside = (x > self.lower) & (x < self.upper)
        latent = self.to_latent(jnp.where(is_inside, x, 0))
        return jnp.where(is_inside, latent, jnp.where(x <= self.lower, -jnp.inf, jnp.inf))

    def to_latent_with_slope(self, x: Float[Array, "..."]) -> tuple[Array, Array]:
        """Return `to_latent(x)` and its derivative, which is positive."""
        latent, slope = jax.jvp(self.to_latent, (x,), (jnp.ones_like(x),))
        return latent, jnp.maximum(slope, _MIN_DISTANCE)

    def to_latent_interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Return the latent interval of the values in [`lower`, `upper`], after rounding both."""
        start, end = self.to_latent_edge(self._find_cell_ends(lower, upper))
        return start, end

    def locate_cells(self, x: Float[Array, "..."]) -> Cells:
        """Round `x` and return its cells. The outermost cells have a huge, but finite, extent."""
        x = self.round(x)
        center, slope = self.to_latent_with_slope(x)
        start, end = self.to_latent_edge(self._find_cell_ends(x, x))
        half_width = slope * self.resolution / 2
        error = 4 * jnp.finfo(x.dtype).eps * (jnp.abs(center) + jnp.abs(x * slope))
        # The slope gives an extent with more digits, unless the warp is measurably curved.
        extents = jnp.clip(jnp.stack([center - start, end - center]), 0, _MAX_EXTENT)
        is_linear = jnp.abs(extents - half_width) <= error
        return Cells(center, slope, *jnp.where(is_linear, half_width, extents))

    def compute_cell_width(self, latent: Float[Array, "..."]) -> Float[Array, "..."]:
        """Return the latent width of a grid cell near `latent`, averaged over heaped values."""
        linear_slope = jnp.where(jnp.isfinite(self.lower), self.softness[0], 1)
        linear_slope *= jnp.where(jnp.isfinite(self.upper), self.softness[1], 1)
        slope = jax.jvp(self._bound, (latent,), (jnp.ones_like(latent),))[1]
        return self.resolution / jnp.maximum(slope, jnp.minimum(self.cell_width / 2, linear_slope))

    def to_value(self, latent: Float[Array, "..."]) -> Float[Array, "..."]:
        """Invert `to_latent`, and round to the resolution."""
        x = self._bound(latent)
        if self.knots.size:
            x = x - jnp.interp(x, self.knots + self.displacements, self.displacements)
        margin = self.resolution / 2
        return self.round(jnp.clip(x, self.lower + margin, self.upper - margin))

    def round(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return jnp.where(self.resolution > 0, jnp.round(x / self.cell_width) * self.cell_width, x)

    def find_component(self, x: Float[Array, "..."]) -> Int[Array, "..."]:
        """Return 0 for the continuous component, or 1 + the index of the point mass at `x`."""
        matches = jnp.abs(x[..., None] - self.point_masses) <= 0.499 * self.resolution
        return (matches * jnp.arange(1, self.point_masses.size + 1)).max(-1, initial=0)

    def find_point_masses(self, lower: Array, upper: Array) -> Bool[Array, "... point"]:
        """Return which point masses lie in [`lower`, `upper`], after rounding both."""
        margin, points = self.resolution / 2, self.point_masses
        is_above = points >= self.round(lower)[..., None] - margin
        return is_above & (points <= self.round(upper)[..., None] + margin) & jnp.isfinite(points)

    def contains(self, x: Float[Array, "..."]) -> Bool[Array, "..."]:
        return (x >= self.lower) & (x <= self.upper)

    @property
    def cell_width(self) -> Float[Array, ""]:
        """The width over which a probability is spread to give a density."""
        return jnp.where(self.resolution > 0, self.resolution, 1)

    def _find_cell_ends(self, lower: Array, upper: Array) -> Float[Array, "2 ..."]:
        """Return the start of the cell of `lower`, and the end of the cell of `upper`."""
        margin = self.resolution / 2
        ends = jnp.stack(
            jnp.broadcast_arrays(self.round(lower) - margin, self.round(upper) + margin)
        )
        # Rounding error must not leave a sliver between the outermost grid cell and the bound.
        ends = jnp.where(ends < self.lower + margin, -jnp.inf, ends)
        return jnp.where(ends > self.upper - margin, jnp.inf, ends)

    def _bound(self, latent: Float[Array, "..."]) -> Float[Array, "..."]:
        """Invert `unbound`."""
        has_lower, has_upper = jnp.isfinite(self.lower), jnp.isfinite(self.upper)
        lower, top = _get_anchors(jnp, self.lower, self.upper, self.softness)
        x = jnp.where(has_upper, top - self.softness[1] * jax.nn.softplus(-latent), latent)
        return jnp.where(has_lower, lower + self.softness[0] * jax.nn.softplus(x), x)


def stack_warps(warps: Sequence[Warp]) -> Warp:
    """Stack NumPy `warps` along a new first axis, padding their point masses and knots."""
    point_count = max(warp.point_masses.size for warp in warps)
    knot_count = max(warp.knots.size for warp in warps)

    def pad_knots(array: Any) -> Any:
        if not array.size:
            return np.zeros(knot_count)
        return np.pad(array, (0, knot_count - array.size), mode="edge")

    def pad_warp(warp: Warp) -> Warp:
        padding = (0, point_count - warp.point_masses.size)
        points: Any = np.pad(warp.point_masses, padding, constant_values=np.inf)
        return warp._replace(
            point_masses=points,
            knots=pad_knots(warp.knots),
            displacements=pad_knots(warp.displacements),
        )

    return jax.tree.map(lambda *arrays: np.stack(arrays), *map(pad_warp, warps))


def unbound(xp: Any, x: Any, lower: Any, upper: Any, softness: Any) -> Any:
    """Map (`lower`, `upper`) to the real line. `xp` is `numpy` or `jax.numpy`."""
    finite_lower, top = _get_anchors(xp, lower, upper, softness)
    x = xp.where(xp.isfinite(lower), _invert_softplus(xp, (x - finite_lower) / softness[0]), x)
    return xp.where(xp.isfinite(upper), -_invert_softplus(xp, (top - x) / softness[1]), x)


def _get_anchors(xp: Any, lower: Any, upper: Any, softness: Any) -> tuple[Any, Any]:
    """Return `lower`, and `upper` after the lower bound is removed. Infinities become finite."""
    finite_lower, finite_upper = (xp.where(xp.isfinite(x), x, 0) for x in (lower, upper))
    top = _invert_softplus(xp, (finite_upper - finite_lower) / softness[0])
    return finite_lower, xp.where(xp.isfinite(lower), top, finite_upper)


def _invert_softplus(xp: Any, x: Any) -> Any:
    x = xp.maximum(x, _MIN_DISTANCE)
    return x + xp.log(-xp.expm1(-x))
