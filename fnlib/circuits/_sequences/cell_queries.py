"""Queries about the missing cells of sequences, such as forecasts and gaps.

Given the other steps, one step is a mixture of the emission distributions. Each query is therefore
the circuit query of the same name on `hmm.emissions`, with a prior over the states for each row.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from fnlib._common import check_integer
from fnlib.circuits._data.classes import LogPrior
from fnlib.circuits._data.containers import Data, is_traced
from fnlib.circuits._data.decoding import check_result_size
from fnlib.circuits._graphs.arguments import to_seed_words
from fnlib.circuits._model.hmm import HMM, register_overload
from fnlib.circuits._nodes.semirings import MaxProduct, Semiring, SumProduct
from fnlib.circuits._queries.backtracking import Prior
from fnlib.circuits._queries.posterior import impute, marginals, moments
from fnlib.circuits._queries.quantiles import compute_quantiles
from fnlib.circuits._queries.sampling import mpe, sample, sample_conditional
from fnlib.circuits._sequences.data import Sequences, check_options
from fnlib.circuits._sequences.passes import compute_log_priors
from fnlib.circuits._sequences.queries import Budget, infer_path, infer_steps
from fnlib.circuits._sequences.streams import round_step_count

_MAX_PRIOR_VALUES_PER_CALL = 2**24
_MIN_STEPS_PER_CALL = 2**12

type Rows = slice | np.ndarray
type BlockQuery = Callable[[int, Rows, Data, Data | None], PyTree]
"""Maps a block's index, its rows among all steps, its data and its mask to a result."""


def _compute_expectation(
    query: Callable[..., PyTree],
    circuit: HMM,
    x: Data,
    *,
    observed: Data | None = None,
    budget: Budget = None,
    precision: lax.PrecisionLike = "highest",
    **options: Any,
) -> PyTree:
    check_options(options)
    sequences, emissions = Sequences.parse(circuit, x, observed), circuit.emissions
    category_count = circuit.plan.network.state_counts.max() if query is marginals else 0
    row_width = 2 * circuit.state_count + circuit.graph.variables * int(category_count)
    check_result_size(circuit, sequences.steps, row_width)
    run_pass = functools.partial(compute_log_priors, SumProduct(precision), circuit)
    log_priors = infer_steps(run_pass, circuit, sequences, budget)

    def query_block(index: int, rows: Rows, x: Data, observed: Data | None) -> PyTree:
        prior = LogPrior(log_priors[rows])
        return query(emissions, x, observed=observed, prior=prior, budget=budget)

    return _map_blocks(query_block, circuit, sequences)


for _query in (impute, marginals, moments):
    register_overload(_query)(functools.partial(_compute_expectation, _query))


@register_overload(compute_quantiles)
def _compute_quantiles(circuit: HMM, x: Data, levels: ArrayLike, **options: Any) -> PyTree:
    query = functools.partial(compute_quantiles, levels=levels)
    return _compute_expectation(query, circuit, x, **options)


@register_overload(mpe)
def _find_explanation(
    circuit: HMM, x: Data, *, observed: Data | None = None, budget: Budget = None, **options: Any
) -> Data:
    check_options(options)
    return _complete_steps(MaxProduct(), None, circuit, x, observed, budget)


@register_overload(sample_conditional)
def _sample_missing_cells(
    circuit: HMM,
    x: Data,
    *,
    key: PRNGKeyArray,
    observed: Data | None = None,
    budget: Budget = None,
    precision: lax.PrecisionLike = "highest",
    **options: Any,
) -> Data:
    check_options(options)
    return _complete_steps(SumProduct(precision), key, circuit, x, observed, budget)


@register_overload(sample)
def _sample_sequences(
    circuit: HMM,
    count: int,
    *,
    key: PRNGKeyArray,
    length: int | None = None,
    budget: Budget = None,
    **options: Any,
) -> Data:
    check_options(options)
    shape = check_integer("count", count), check_integer("length", length), circuit.graph.variables
    unobserved = np.broadcast_to(np.float32(np.nan), shape)
    check_result_size(circuit, unobserved, 4 * shape[-1])
    samples = _complete_steps(Prior(), key, circuit, unobserved, None, budget)
    return samples[..., 0] if shape[-1] == 1 else samples


def _complete_steps(
    semiring: Semiring,
    key: PRNGKeyArray | None,
    hmm: HMM,
    x: Data,
    observed: Data | None,
    budget: Budget,
) -> Data:
    """Choose a path of states, and then each missing cell given its step's state."""
    sequences, emissions, path_key = Sequences.parse(hmm, x, observed), hmm.emissions, None
    if key is not None:
        key = jax.random.wrap_key_data(jnp.asarray(to_seed_words(key)), impl="threefry2x32")
        key, path_key = jax.random.split(key)
    states = infer_path(semiring, path_key, hmm, sequences, budget)
    xp: Any = jnp if is_traced(states) else np

    def complete_block(index: int, rows: Rows, x: Data, observed: Data | None) -> Data:
        is_chosen = states[rows][:, None] == np.arange(hmm.state_count)
        prior = LogPrior(xp.where(is_chosen, np.float32(0), np.float32(-np.inf)))
        if key is None:
            return mpe(emissions, x, observed=observed, prior=prior, budget=budget)
        block_key = jax.random.fold_in(key, index)
        return sample_conditional(
            emissions, x, observed=observed, prior=prior, budget=budget, key=block_key
        )

    return _map_blocks(complete_block, hmm, sequences)


def _map_blocks(query_block: BlockQuery, hmm: HMM, sequences: Sequences) -> PyTree:
    """Apply a query to all steps, and give each of its arrays or tables the form of the data."""

    def run_block(index: int, rows: Rows) -> PyTree:
        observed = sequences.observed
        observed = observed[rows] if isinstance(observed, np.ndarray | Array) else observed
        return query_block(index, rows, sequences.steps[rows], observed)

    def join_arrays(*parts: Any) -> Any:
        xp: Any = jnp if is_traced(parts) else np
        array = xp.concatenate(parts)[: len(sequences.steps)]
        return sequences.split_steps(array if sequences.has_variable_axis else array[:, 0])

    def join_tables(*tables: Any) -> Any:
        return list(tables) if sequences.batch_shape is None else tables[0]

    results = [run_block(*block) for block in enumerate(_split_rows(hmm, sequences))]
    return jax.tree.map(join_tables if sequences.is_table else join_arrays, *results)


def _split_rows(hmm: HMM, sequences: Sequences) -> Iterator[Rows]:
    """Yield each table's rows, or else equal blocks, of which the last repeats its last row."""
    if sequences.is_table:
        yield from map(slice, sequences.starts.tolist(), np.cumsum(sequences.lengths).tolist())
        return
    step_count = len(sequences.steps)
    size = max(_MIN_STEPS_PER_CALL, _MAX_PRIOR_VALUES_PER_CALL // hmm.state_count)
    size = min(size, round_step_count(step_count))
    for start in range(0, step_count, size):
        yield np.minimum(np.arange(start, start + size), step_count - 1)
