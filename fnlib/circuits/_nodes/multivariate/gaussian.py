"""The input family over several real variables."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, Float, Int, PyTree

from fnlib.circuits._nodes.gaussian import Gaussian, get_scale
from fnlib.circuits._nodes.inputs import Input, Shapes, Statistics, Weights
from fnlib.circuits._nodes.logspace import log_counts
from fnlib.circuits._nodes.multivariate.conditioning import Conditioner, Factor, multiply_matrices
from fnlib.circuits._nodes.multivariate.covariance import fit_covariance
from fnlib.circuits._nodes.multivariate.joint_units import JointUnits, LatentRows
from fnlib.circuits._nodes.warp import Warp, stack_warps
from fnlib.circuits._nodes.warped_gaussian import WarpedGaussian, get_log_weights, select_value
from fnlib.circuits._nodes.windows import gather_rows, map_windows, reduce_windows

type Rows = Float[Array, "variable batch"]
"""NaN marks an unobserved value."""

# EM keeps each standard deviation above this many grid cells.
_MIN_SCALE_IN_CELLS = 0.2
# The exponential of this is finite in float32.
_MAX_LOG_ODDS = 80.0


def _to_marginals(marginals: Input | Iterable[Any]) -> tuple[WarpedGaussian, ...]:
    def to_marginal(marginal: Any) -> WarpedGaussian:
        if isinstance(marginal, tuple):  # The settings of a `WarpedGaussian`, as a file has them.
            return WarpedGaussian(*marginal)
        if not isinstance(marginal, Gaussian | WarpedGaussian):
            raise TypeError(f"marginals must be Gaussian or WarpedGaussian, got {marginal!r}.")
        return WarpedGaussian() if isinstance(marginal, Gaussian) else marginal

    return tuple(map(to_marginal, [marginals] if isinstance(marginals, Input) else marginals))


@final
class MultivariateGaussian(Input):
    """Real variables that are jointly Gaussian, with a full covariance matrix in each unit.

    Pass one instance for each variable to `build`. Those that share a leaf region of the graph
    become one input node, whose marginals and conditionals are exact.

    >>> import jax, fnlib.circuits as fc
    >>> graph = fc.RegionGraph((3,), [fc.Region((0, 1, 2))])
    >>> positive = MultivariateGaussian(fc.WarpedGaussian(lower=0))
    >>> inputs = [MultivariateGaussian(), MultivariateGaussian(), positive]
    >>> fc.build(graph, inputs, fc.Product(), units=4, key=jax.random.key(0))
    Circuit(shape=(3,), MultivariateGaussian + Dense, 4 units, 40 parameters)

    Attributes:
        marginals: The family of each variable on its own: `Gaussian` or `WarpedGaussian`. In the
            latter case it is the latent values that are jointly Gaussian.
    """

    marginals: tuple[WarpedGaussian, ...] = eqx.field(
        static=True, default=(Gaussian(),), converter=_to_marginals
    )
    is_multivariate: ClassVar[bool] = True

    def __repr__(self) -> str:
        return f"MultivariateGaussian({len(self.marginals)} variables)"

    @property
    def states(self) -> None:
        return None

    @property
    def is_plain(self) -> bool:
        """Whether every marginal is an ordinary Gaussian."""
        return all(map(_is_identity, self.marginals))

    def get_warps(self, dtype: np.dtype) -> Warp:
        """Return the warps of all variables, stacked."""
        return stack_warps([marginal.warp for marginal in self.marginals]).astype(dtype)

    def shapes(self, units: int) -> Shapes:
        size, point_count = len(self.marginals), max(len(m.point_masses) for m in self.marginals)
        shapes: Shapes = {"mean": (size, units), "log_scale": (size, units)}
        shapes["correlation"] = (size * (size - 1) // 2, units)
        return shapes | ({"logits": (size, 1 + point_count, units)} if point_count else {})

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        is_zero = name in ("log_scale", "correlation")
        return np.zeros(shape) if is_zero else super().initial(name, shape, rng)

    def log_density(self, weights: Weights, x: Rows) -> Float[Array, "batch unit"]:
        """Return the log-density of the observed values of each row."""
        warps, units, rows = (
            self.get_warps(x.dtype),
            self.get_units(weights),
            self.to_latent_rows(x),
        )
        is_rounded = tuple(bool(marginal.resolution) for marginal in self.marginals)
        # The continuous component of these variables can round to one of their point masses.
        overlapping = np.flatnonzero(list(map(_has_point_mass_on_grid, self.marginals)))

        def sum_log_terms(units: JointUnits, conditioner: Conditioner, inputs: PyTree) -> Array:
            rows, log_odds = inputs
            terms = units.compute_log_terms(conditioner, rows, is_rounded)
            total = jnp.where(rows.is_continuous.T, terms, 0).sum(1)
            for index, variable in enumerate(overlapping):
                total += jnp.log1p(jnp.exp(terms[:, variable] + log_odds[:, index].T))
            return total.T

        is_contained = jax.vmap(lambda warp, x: warp.contains(warp.round(x)))(warps, x).T
        log_jacobian = jnp.where(np.array(is_rounded), 0, jnp.log(rows.cells.slope))
        log_factors = jnp.where(
            rows.is_continuous, jnp.where(is_contained, log_jacobian, -jnp.inf), 0
        )
        log_factors = jnp.where(jnp.isnan(x.T), 0, log_factors - jnp.log(warps.cell_width))
        log_density, log_odds = log_factors.sum(1, keepdims=True), None
        if "logits" in weights:
            tables = jnp.moveaxis(units.log_weights, 0, -1)
            selected = tables[np.arange(len(tables)), rows.component]
            log_density += jnp.where(jnp.isnan(x.T)[..., None], 0, selected).sum(1)
            is_overlap = ((rows.component > 0) & is_contained)[:, overlapping, None]
            log_odds = jnp.minimum(tables[overlapping, 0] - selected[:, overlapping], _MAX_LOG_ODDS)
            log_odds = jnp.where(is_overlap, log_odds, -jnp.inf)
        return log_density + map_windows(
            JointUnits.condition, sum_log_terms, units, (rows, log_odds), rows.is_continuous
        )

    def compute_log_peak(self, weights: Weights, x: Rows) -> Float[Array, "batch unit"]:
        """Return the largest log-density of the latent values that each row does not observe."""
        patterns = jnp.where(jnp.isnan(x.T), -1, self.to_latent_rows(x).is_continuous)
        return map_windows(
            JointUnits.compute_missing_log_peak,
            lambda _, peaks, x: jnp.broadcast_to(peaks, (len(x), len(peaks))),
            self.get_units(weights),
            x.T,
            patterns,
        )

    def mode(self, weights: Weights) -> Float[Array, "variable unit"]:
        unit_count, dtype = weights["mean"].shape[1], weights["mean"].dtype
        x = jnp.full((len(self.marginals), unit_count), jnp.nan, dtype)
        return self.complete_rows(weights, x, jnp.arange(unit_count), None)

    def complete_rows(
        self, weights: Weights, x: Rows, indices: Int[Array, " batch"], uniform: Array | None
    ) -> Rows:
        """Sample each row from the conditional of its unit in `indices`, or take the latent mode.

        `uniform` has two numbers for each variable and row, or is None for the mode.
        """
        warps, size = self.get_warps(x.dtype), len(self.marginals)

        def complete_row(unit: JointUnits, row: LatentRows, uniform: Array | None) -> Array:
            unit, row = jax.tree.map(lambda array: array[None], (unit, row))
            conditioner = unit.condition(row.is_continuous[0])
            noise, component = unit.estimate_noise(conditioner, row), unit.log_weights[0].argmax(1)
            if uniform is not None:
                noise += multiply_matrices(conditioner.root, special.ndtri(uniform[:size, None]))
                cumulative = jnp.cumsum(jnp.exp(unit.log_weights[0]), 1)
                component = (cumulative < uniform[size:, None] * cumulative[:, -1:]).sum(1)
            latent = unit.mean + unit.scale * multiply_matrices(unit.factor, noise)[..., 0]
            return jax.vmap(select_value)(warps, component, latent[0])

        units = gather_rows(self.get_units(weights), indices)
        return jax.vmap(complete_row, (0, 0, 1), 1)(units, self.to_latent_rows(x), uniform)

    def compute_conditionals(self, weights: Weights, x: Rows) -> Weights:
        """Return each variable's `WarpedGaussian` parameters given each row's observed values.

        The means and scales have the shape `(variable, batch, unit)`.
        """
        units, rows = self.get_units(weights), self.to_latent_rows(x)
        mean, log_scale = map_windows(
            JointUnits.condition, JointUnits.compute_conditionals, units, rows, rows.is_continuous
        )
        conditionals = {"mean": mean.swapaxes(0, 1), "log_scale": log_scale.swapaxes(0, 1)}
        return self.get_marginal_weights(weights) | conditionals

    def statistics(
        self, weights: Weights, x: Rows, flows: Float[Array, "batch unit"]
    ) -> Statistics:
        """Sum the posterior moments of the noise, which need no precision to cancel."""
        units, rows = self.get_units(weights), self.to_latent_rows(x)

        def prepare_pattern(is_continuous: Array) -> tuple[Conditioner, Array]:
            conditioner = units.condition(is_continuous)
            return conditioner, multiply_matrices(conditioner.root, conditioner.root.mT)

        def add_window(sums: tuple[Array, Array], prepared: PyTree, indices: Array) -> PyTree:
            selected = flows.at[indices].get(mode="fill", fill_value=0).T[:, None]
            noise = units.estimate_noise(prepared[0], gather_rows(rows, indices))
            second = multiply_matrices(selected * noise, noise.mT)
            second += selected.sum(-1, keepdims=True) * prepared[1]
            return sums[0] + (selected * noise).sum(-1), sums[1] + second

        zeros = jnp.zeros_like(units.mean), jnp.zeros_like(units.factor)
        first, second = reduce_windows(prepare_pattern, add_window, zeros, rows.is_continuous)
        statistics = {
            "mass": flows.sum(0),
            "first": first.T,
            "second": jnp.moveaxis(second, 0, -1),
            "rounding": flows.sum(0) * (_MIN_SCALE_IN_CELLS * units.cell_width.T) ** 2,
        }
        if "logits" in weights:
            components = jnp.arange(weights["logits"].shape[1])[:, None]
            is_chosen = (rows.component.T[:, None] == components) & ~jnp.isnan(x)[:, None]
            statistics["counts"] = multiply_matrices(is_chosen.astype(x.dtype), flows)
        return statistics

    def expected_statistics(self, weights: Weights) -> Statistics:
        zeros = jnp.zeros_like(weights["mean"])
        second = jnp.eye(len(zeros), dtype=zeros.dtype)[..., None] + zeros
        statistics = {"mass": zeros[0] + 1, "first": zeros, "second": second, "rounding": zeros}
        if "logits" in weights:
            log_weights = jax.vmap(get_log_weights)(self.get_marginal_weights(weights))
            statistics["counts"] = jnp.exp(log_weights)
        return statistics

    def maximise(
        self, weights: Weights, statistics: Statistics, smoothing: Float[Array, ""]
    ) -> Weights:
        root = get_scale(weights).T[..., None] * get_factor(weights)
        mean, root = fit_covariance(weights["mean"].T, root, statistics, smoothing)
        fitted = _to_weights(mean, root)
        if "logits" in weights:
            fitted["logits"] = log_counts(statistics["counts"] + smoothing, weights["logits"])
        return fitted

    def select_variables(self, weights: Any, indices: Sequence[int]) -> tuple[Input, Any]:
        """Return the family and the parameters of the marginal of the variables `indices`."""
        marginals, rows = [self.marginals[index] for index in indices], np.array(indices)
        root = (get_scale(weights).T[..., None] * get_factor(weights))[:, rows]
        selected = _to_weights(weights["mean"].T[:, rows], jnp.linalg.qr(root.mT, mode="r").mT)
        if point_count := max(len(marginal.point_masses) for marginal in marginals):
            selected["logits"] = weights["logits"][rows, : 1 + point_count]
        family = join_marginals(marginals)
        if family.is_multivariate:
            return family, selected
        return family, {name: selected[name][0] for name in family.shapes(1)}

    def get_marginal_weights(self, weights: Weights) -> Weights:
        """Return each variable's `WarpedGaussian` parameters, with -inf for padding logits."""
        marginal = {"mean": weights["mean"], "log_scale": weights["log_scale"]}
        if "logits" in weights:
            counts = np.array([len(marginal.point_masses) for marginal in self.marginals])
            is_used = np.arange(weights["logits"].shape[1]) <= counts[:, None]
            marginal["logits"] = jnp.where(is_used[..., None], weights["logits"], -jnp.inf)
        return marginal

    def get_units(self, weights: Weights) -> JointUnits:
        mean, warps = weights["mean"], self.get_warps(weights["mean"].dtype)
        cell_width = jax.vmap(Warp.compute_cell_width)(warps, mean)
        log_weights = jax.vmap(get_log_weights)(self.get_marginal_weights(weights))
        log_weights = jnp.moveaxis(log_weights, -1, 0)
        return JointUnits(
            mean.T, get_scale(weights).T, get_factor(weights), cell_width.T, log_weights
        )

    def to_latent_rows(self, x: Rows) -> LatentRows:
        warps, is_missing = self.get_warps(x.dtype), jnp.isnan(x)
        x = jnp.where(is_missing, 0, x)
        component = jnp.where(is_missing, 0, jax.vmap(Warp.find_component)(warps, x))
        cells = jax.vmap(Warp.locate_cells, out_axes=1)(warps, x)
        return LatentRows(cells, component.T, (~is_missing & (component == 0)).T)


def join_marginals(marginals: Sequence[WarpedGaussian]) -> Input:
    """Return the joint family of `marginals`, which is univariate if there is only one."""
    if len(marginals) > 1:
        return MultivariateGaussian(marginals)
    return Gaussian() if _is_identity(marginals[0]) else marginals[0]


def _has_point_mass_on_grid(marginal: WarpedGaussian) -> bool:
    warp = marginal.warp
    return bool(marginal.resolution and warp.contains(warp.point_masses).any())


def _is_identity(marginal: WarpedGaussian) -> bool:
    return dataclasses.astuple(marginal) == dataclasses.astuple(WarpedGaussian())


def get_factor(weights: Weights) -> Factor:
    """Return the Cholesky factor of each unit's correlation matrix.

    The parameter "correlation" holds its strict lower triangle, with each row divided by its
    diagonal entry. Any real values give a valid matrix.
    """
    size, unit_count = weights["mean"].shape
    identity = jnp.broadcast_to(
        jnp.eye(size, dtype=weights["mean"].dtype), (unit_count, size, size)
    )
    factor = identity.at[:, *np.tril_indices(size, -1)].set(weights["correlation"].T)
    return factor * jax.lax.rsqrt((factor**2).sum(-1, keepdims=True))


def _to_weights(mean: Float[Array, "unit variable"], root: Factor) -> Weights:
    """Convert means and lower triangular square roots of covariances to parameters."""
    ratios = root / jnp.diagonal(root, axis1=1, axis2=2)[..., None]
    signs = jnp.sign(jnp.diagonal(root, axis1=1, axis2=2))
    ratios = ratios * signs[..., None] * signs[:, None]
    return {
        "mean": mean.T,
        "log_scale": jnp.log(jnp.linalg.norm(root, axis=-1)).T,
        "correlation": ratios[:, *np.tril_indices(mean.shape[1], -1)].T,
    }
