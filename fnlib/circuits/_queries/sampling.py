"""Joint assignments of a circuit's variables: samples, and the most probable explanation."""

import functools
import math
from typing import ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt32

from fnlib._common import check_integer
from fnlib.circuits._data.classes import compute_log_prior
from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.decoding import check_result_size, decode_samples, fill_missing_cells
from fnlib.circuits._data.encoding import compute_dtype
from fnlib.circuits._graphs.arguments import to_seed_words
from fnlib.circuits._model.build import apply_mesh
from fnlib.circuits._model.circuit import Circuit, check_monotone
from fnlib.circuits._model.hmm import dispatch_on_model
from fnlib.circuits._model.processes import gather_from_processes, get_process_index
from fnlib.circuits._model.sharding import ignore_ambient_mesh
from fnlib.circuits._nodes.semirings import MaxProduct, Semiring, SumProduct
from fnlib.circuits._queries.backtracking import Prior, choose_states
from fnlib.circuits._queries.batching import Query, Rows
from fnlib.circuits._queries.options import QueryOptions, run_conditional_query
from fnlib.circuits._queries.soft_evidence import Likelihoods


@dispatch_on_model
@ignore_ambient_mesh
def sample(
    circuit: Circuit,
    count: int,
    *,
    key: PRNGKeyArray,
    length: int | None = None,
    likelihoods: Likelihoods | None = None,
    labels: Data | None = None,
    prior: Data | None = None,
    budget: int | str | None = None,
    mesh: Mesh | None = None,
) -> Data:
    """Draw independent samples.

    >>> import jax, fnlib.circuits as fc
    >>> key = jax.random.key(0)
    >>> dice = fc.build(fc.linear_tree(3), fc.Categorical(6), fc.CP(), units=2, key=key)
    >>> sample(dice, 5, key=key).shape
    (5, 3)

    Args:
        circuit: The circuit.
        count: The number of rows.
        key: The PRNG key. Row `i` depends only on it and on `i`.
        length: For an `HMM`, the number of steps in each of `count` sequences. The other arguments
            are as in `marginals`.

    Returns:
        Flat rows, or a table like the training data if the circuit has named columns.

    Raises:
        ValueError: If the result would not fit in memory.
    """
    check_monotone(circuit, "sample")
    if length is not None:
        raise ValueError(f"`length` must be None unless `circuit` is an HMM, got {length}.")
    shape = check_integer("count", count, 0), circuit.graph.variables
    unobserved = np.broadcast_to(np.float32(np.nan), shape)
    check_result_size(circuit, unobserved, shape[1])
    options = QueryOptions(None, likelihoods, labels, prior, budget, mesh=mesh)
    upward = SumProduct() if likelihoods else Prior()
    values, _ = _complete_rows(
        _Completion(upward, to_seed_words(key)), circuit, unobserved, options
    )
    return decode_samples(circuit, values)


@dispatch_on_model
@ignore_ambient_mesh
def sample_conditional(
    circuit: Circuit,
    x: Data,
    *,
    observed: Data | None = None,
    likelihoods: Likelihoods | None = None,
    key: PRNGKeyArray,
    labels: Data | None = None,
    prior: Data | None = None,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
    mesh: Mesh | None = None,
) -> Data:
    """Fill the missing cells of each row with one exact sample, given its observed values.

    Args:
        circuit: The circuit.
        x: The rows, as in `log_prob`. Repeat a row for several samples.
        key: The PRNG key. The other arguments are as in `marginals`.

    Returns:
        A completed copy of `x`.

    Raises:
        ValueError: If a row is impossible. Under `jit`, that row's result is NaN instead.
    """
    check_monotone(circuit, "sample_conditional")
    query = _Completion(SumProduct(precision), to_seed_words(key))
    options = QueryOptions(observed, likelihoods, labels, prior, budget, precision, mesh)
    return fill_missing_cells(circuit, x, observed, *_complete_rows(query, circuit, x, options))


@dispatch_on_model
@ignore_ambient_mesh
def mpe(
    circuit: Circuit,
    x: Data,
    *,
    observed: Data | None = None,
    likelihoods: Likelihoods | None = None,
    labels: Data | None = None,
    prior: Data | None = None,
    budget: int | str | None = None,
    mesh: Mesh | None = None,
) -> Data:
    """Fill the missing cells of each row with the most probable explanation.

    Like the Viterbi algorithm, this maximizes jointly over the missing cells and all latent
    variables. For a deterministic circuit, such as that of `chow_liu`, it is also the mode of the
    missing cells alone. For other circuits that mode is NP-hard, and this approximates it.

    Args:
        circuit: The circuit.
        x: The rows, as in `log_prob`. The other arguments are as in `marginals`.

    Returns:
        A completed copy of `x`.

    Raises:
        ValueError: If a row is impossible. Under `jit`, that row's result is NaN instead.
    """
    check_monotone(circuit, "mpe")
    options = QueryOptions(observed, likelihoods, labels, prior, budget, mesh=mesh)
    values, is_filled = _complete_rows(_Completion(MaxProduct(), None), circuit, x, options)
    return fill_missing_cells(circuit, x, observed, values, is_filled)


def _complete_rows(
    query: "_Completion", circuit: Circuit, x: Data, options: QueryOptions
) -> PyTree:
    circuit = apply_mesh(circuit, options.mesh)

    def create_extras(batch_shape: tuple[int, ...]) -> PyTree:
        """Return each row's log-prior, and its index among the rows of all processes."""
        count = math.prod(batch_shape)
        counts = gather_from_processes(circuit.mesh, count)
        offset = int(counts[: get_process_index(circuit.mesh)].sum())
        log_prior = compute_log_prior(circuit, options.labels, options.prior, batch_shape)
        return log_prior, offset + np.arange(count, dtype=np.uint32)

    return run_conditional_query(query, circuit, x, options, create_extras)


@final
class _Completion(Query):
    """Returns each row's log-evidence, then the completed rows and the mask of filled cells."""

    upward: Semiring
    seed: UInt32[Array | np.ndarray, " 2"] | None
    backward: ClassVar[bool] = True
    needs_logarithms: ClassVar[bool] = True

    def get_row_width(self, circuit: Circuit) -> int:
        return 8 * len(circuit.plan.network.nodes)

    def __call__(self, circuit: Circuit, rows: Rows, tile: int) -> PyTree:
        x, (log_prior, row_indices) = jnp.asarray(rows.values, compute_dtype(circuit)), rows.extras
        keys = None
        if self.seed is not None:
            key = jax.random.wrap_key_data(jnp.asarray(self.seed), impl="threefry2x32")
            keys = jax.vmap(functools.partial(jax.random.fold_in, key))(row_indices)
        circuit, x = lax.stop_gradient((circuit, x))
        evidence, chosen = choose_states(circuit, self.upward, x, log_prior, keys, tile)
        is_missing = jnp.isnan(x)
        return evidence, (jnp.where(is_missing, chosen, x), is_missing.astype(x.dtype))
