"""Conditional quantiles of each numeric variable."""

from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from fnlib.circuits._data.categories import decode_numbers, get_category_values
from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.decoding import decode_quantiles
from fnlib.circuits._model.circuit import Circuit, check_monotone
from fnlib.circuits._model.hmm import dispatch_on_model
from fnlib.circuits._model.sharding import ignore_ambient_mesh
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian
from fnlib.circuits._nodes.parametric import invert_cdf
from fnlib.circuits._nodes.semirings import SumProduct
from fnlib.circuits._nodes.warped_gaussian import compute_warped_cdf
from fnlib.circuits._queries.expectations import (
    Expectation,
    Leaves,
    Points,
    average_units,
    compute_marginals,
    sum_by_variable,
)
from fnlib.circuits._queries.options import QueryOptions, run_conditional_query
from fnlib.circuits._queries.soft_evidence import Likelihoods


@dispatch_on_model
@ignore_ambient_mesh
def compute_quantiles(
    circuit: Circuit,
    x: Data,
    levels: ArrayLike,
    *,
    observed: Data | None = None,
    likelihoods: Likelihoods | None = None,
    labels: Data | None = None,
    prior: Data | None = None,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
    mesh: Mesh | None = None,
) -> Data | tuple[Data, ...]:
    """Compute quantiles of each missing numeric cell, given the observed values of its row.

    The quantile at level `p` is the smallest value whose conditional CDF is at least `p`, so
    `levels=[0.05, 0.95]` gives 90% prediction intervals.

    Args:
        circuit: The circuit.
        x: The rows, as in `log_prob`.
        levels: One level, or a sequence of levels, strictly between 0 and 1. The other arguments
            are as in `marginals`.

    Returns:
        A result in the form of `x`, or a tuple with one for each level. An observed cell has its
        own value, rounded like the others, and a text column is NaN.

    Raises:
        ValueError: If a level is out of range, or a row is impossible.
    """
    check_monotone(circuit, "compute_quantiles")
    array = np.asarray(levels, float)
    if array.ndim > 1 or not array.size or not ((array > 0) & (array < 1)).all():
        raise ValueError(f"levels must be numbers strictly between 0 and 1, got {levels!r}.")
    query = _QuantileQuery(SumProduct(precision), array.ravel())
    options = QueryOptions(observed, likelihoods, labels, prior, budget, precision, mesh)
    quantiles = run_conditional_query(query, circuit, x, options)
    results = tuple(decode_quantiles(circuit, x, values) for values in quantiles)
    return results if array.ndim else results[0]


@final
class _QuantileQuery(Expectation):
    levels: Float[np.ndarray, " level"]

    def compute_result(self, circuit: Circuit, x: Points, leaves: Leaves) -> tuple[Points, ...]:
        is_discrete, levels = (
            circuit.plan.network.state_counts > 0,
            jnp.asarray(self.levels, x.dtype),
        )
        quantiles = jnp.zeros((len(levels), *x.shape), x.dtype)
        if not is_discrete.all():
            real = {i: group for i, group in leaves.items() if group.family.states is None}
            quantiles = _find_real_quantiles(circuit, x, real, levels)
        if is_discrete.any():
            values = get_category_values(circuit)
            is_state = np.arange(values.shape[1]) < circuit.plan.network.state_counts[:, None]
            order = np.argsort(np.where(is_state, values, np.inf), 1, kind="stable")
            probabilities = jnp.take_along_axis(
                compute_marginals(circuit, x, leaves), order[None], 2
            )
            cdf = jnp.cumsum(probabilities, 2)
            ranks = (cdf >= levels[:, None, None, None] * cdf[..., -1:]).argmax(-1)
            codes = jnp.asarray(order)[np.arange(x.shape[1]), ranks]
            quantiles = jnp.where(is_discrete, codes, quantiles)
            is_text = is_discrete & np.isnan(values[:, 0])
            x, quantiles = (jnp.where(is_text, jnp.nan, array) for array in (x, quantiles))
        return tuple(decode_numbers(circuit, jnp.where(jnp.isnan(x), quantiles, x)))


def _find_real_quantiles(
    circuit: Circuit, x: Points, leaves: Leaves, levels: Float[Array, " level"]
) -> Float[Array, "level batch variable"]:
    """Invert the CDF of each variable, which is the mixture of its input units by their flows."""
    x, leaves = lax.stop_gradient((x, leaves))
    parameters = {
        index: jax.vmap(family.compute_conditionals)(weights, x.T[variables])
        if isinstance(family, MultivariateGaussian)
        else weights
        for index, (family, weights, variables, _) in leaves.items()
    }

    def compute_cdf(thresholds: Float[Array, "variable batch"]) -> Float[Array, "variable batch"]:
        terms = {}
        for index, group in leaves.items():
            family, upper = group.family, thresholds[group.variables]
            if isinstance(family, MultivariateGaussian):
                evaluate = jax.vmap(jax.vmap(compute_warped_cdf), (None, 0, 0))
                cdf = evaluate(family.get_warps(x.dtype), parameters[index], upper)
            else:
                lower = jnp.full_like(upper, -jnp.inf)
                cdf = jnp.exp(jax.vmap(family.interval_log_prob)(parameters[index], lower, upper))
            terms[index] = average_units(group, cdf)
        return sum_by_variable(circuit.plan, terms)

    # The flows of a variable sum to one only up to rounding error.
    mass = compute_cdf(jnp.full_like(x.T, jnp.inf))
    quantiles = lax.map(lambda level: invert_cdf(compute_cdf, level * mass), levels).mT
    # On a grid, the CDF first reaches the level at the lower edge of a cell.
    families = circuit.plan.network.families
    steps = np.array([getattr(family, "resolution", None) or 0 for family in families], x.dtype)
    rounded = jnp.round(quantiles / np.where(steps > 0, steps, 1) + 0.25) * steps
    return jnp.where(steps > 0, rounded, quantiles)
