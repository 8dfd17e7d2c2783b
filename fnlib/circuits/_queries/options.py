"""The keyword arguments that all conditional queries share."""

import functools
from typing import NamedTuple

from jax import lax
from jax.sharding import Mesh
from jaxtyping import PyTree

from fnlib.circuits._data.classes import compute_log_prior
from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.decoding import check_evidence
from fnlib.circuits._model.build import apply_mesh
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.circuits._queries.batching import Extras, Query
from fnlib.circuits._queries.soft_evidence import Likelihoods, map_rows_with_evidence


class QueryOptions(NamedTuple):
    """See `log_prob` and `marginals` for the meaning of each field."""

    observed: Data | None = None
    likelihoods: Likelihoods | None = None
    labels: Data | None = None
    prior: Data | None = None
    budget: int | str | None = None
    precision: lax.PrecisionLike = "highest"
    mesh: Mesh | None = None


def run_conditional_query(
    query: Query, circuit: Circuit, x: Data, options: QueryOptions, extras: Extras | None = None
) -> PyTree:
    """Run a query that returns each row's log-evidence and a result, and return the results.

    `extras` defaults to each row's log-prior over the classes.

    Raises:
        ValueError: If a row has probability zero.
    """
    extras = extras or functools.partial(compute_log_prior, circuit, options.labels, options.prior)
    circuit, budget = apply_mesh(circuit, options.mesh), MemoryBudget.parse(options.budget)
    arguments = query, circuit, x, options.observed, options.likelihoods, budget, extras
    return check_evidence(*map_rows_with_evidence(*arguments))
