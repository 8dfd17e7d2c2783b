"""The posterior of each variable given the observed values, for all variables in one pass."""

from typing import Any, NamedTuple

from jax import lax
from jax.sharding import Mesh
from jaxtyping import PyTree

from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.decoding import check_result_size, decode_statistic, fill_missing_cells
from fnlib.circuits._data.marginal_tables import label_marginals
from fnlib.circuits._model.circuit import Circuit, check_monotone
from fnlib.circuits._model.hmm import dispatch_on_model
from fnlib.circuits._model.sharding import ignore_ambient_mesh
from fnlib.circuits._nodes.semirings import SumProduct
from fnlib.circuits._queries.expectations import Expectation, Imputation, Marginals, MeanAndVariance
from fnlib.circuits._queries.options import QueryOptions, run_conditional_query
from fnlib.circuits._queries.soft_evidence import Likelihoods


class Moments(NamedTuple):
    """The result of `moments`."""

    mean: Data
    variance: Data


@dispatch_on_model
@ignore_ambient_mesh
def marginals(
    circuit: Circuit,
    x: Data,
    *,
    observed: Data | None = None,
    likelihoods: Likelihoods | None = None,
    labels: Data | None = None,
    prior: Data | None = None,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
    mesh: Mesh | None = None,
) -> Any:
    """Compute the posterior of each discrete variable, given each row's observed values.

    Args:
        circuit: A circuit with at least one discrete variable.
        x: The rows, as in `log_prob`.
        observed: A mask, or a list of column names, as in `log_prob`.
        likelihoods: Soft evidence, as in `log_prob`.
        labels: For a circuit with several outputs, the class of each row or of all rows.
        prior: Instead of `labels`, the class weights, as in `class_log_posterior`.
        budget: As in `log_prob`.
        precision: As in `log_prob`.
        mesh: As in `log_prob`.

    Returns:
        Probabilities of shape `(*batch, variable, category)`, padded with zeros. An observed
        variable is one-hot, and a real variable is NaN. If `x` has named columns, `result[name]`
        is that column's distribution by label, and `result.to_dict()` holds all of them.

    Raises:
        ValueError: If a row is impossible. Under `jit`, that row's result is NaN instead.
    """
    check_monotone(circuit, "marginals")
    state_counts = circuit.plan.network.state_counts
    if not state_counts.any():
        raise ValueError("circuit has only real variables. Use moments or compute_quantiles.")
    check_result_size(circuit, x, len(state_counts) * int(state_counts.max()))
    options = QueryOptions(observed, likelihoods, labels, prior, budget, precision, mesh)
    return label_marginals(circuit, x, _compute_expectation(Marginals, circuit, x, options))


@dispatch_on_model
@ignore_ambient_mesh
def moments(
    circuit: Circuit,
    x: Data,
    *,
    observed: Data | None = None,
    likelihoods: Likelihoods | None = None,
    labels: Data | None = None,
    prior: Data | None = None,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
    mesh: Mesh | None = None,
) -> Moments:
    """Compute the mean and the variance of each variable, given each row's observed values.

    Args:
        circuit: The circuit.
        x: The rows, as in `log_prob`. The other arguments are as in `marginals`.

    Returns:
        The means and the variances, each in the form of `x`. A text column is NaN.

    Raises:
        ValueError: If a row is impossible. Under `jit`, that row's result is NaN instead.
    """
    check_monotone(circuit, "moments")
    options = QueryOptions(observed, likelihoods, labels, prior, budget, precision, mesh)
    mean, variance = _compute_expectation(MeanAndVariance, circuit, x, options)
    return Moments(
        decode_statistic(circuit, x, mean, is_location=True),
        decode_statistic(circuit, x, variance, is_location=False),
    )


@dispatch_on_model
@ignore_ambient_mesh
def impute(
    circuit: Circuit,
    x: Data,
    *,
    observed: Data | None = None,
    likelihoods: Likelihoods | None = None,
    labels: Data | None = None,
    prior: Data | None = None,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
    mesh: Mesh | None = None,
) -> Data:
    """Fill each missing cell with its posterior mode if it is discrete, or else its mean.

    These minimize the expected error rate and squared error of each cell. For values that are
    jointly plausible, use `mpe` or `sample_conditional`.

    Args:
        circuit: The circuit.
        x: The rows, as in `log_prob`. The other arguments are as in `marginals`.

    Returns:
        A completed copy of `x`. A mean is rounded to its column's resolution.

    Raises:
        ValueError: If a row is impossible. Under `jit`, that row's result is NaN instead.
    """
    check_monotone(circuit, "impute")
    options = QueryOptions(observed, likelihoods, labels, prior, budget, precision, mesh)
    values, is_filled = _compute_expectation(Imputation, circuit, x, options)
    return fill_missing_cells(circuit, x, observed, values, is_filled)


def _compute_expectation(
    query_class: type[Expectation], circuit: Circuit, x: Data, options: QueryOptions
) -> PyTree:
    query = query_class(SumProduct(options.precision))
    return run_conditional_query(query, circuit, x, options)
