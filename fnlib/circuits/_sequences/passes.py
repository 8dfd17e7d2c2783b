"""The compiled programs over a stream, each run in the fastest tier that does not underflow."""

import functools
from collections.abc import Callable, Sequence

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from fnlib.circuits._data.containers import is_traced
from fnlib.circuits._data.encoding import compute_dtype
from fnlib.circuits._model.fallback import create_tiers
from fnlib.circuits._model.hmm import HMM
from fnlib.circuits._nodes.semirings import MaxProduct, Semiring, SumProduct
from fnlib.circuits._queries.batching import MAX_SMALL_UNIT_COUNT
from fnlib.circuits._sequences.arithmetic import (
    Arithmetic,
    BacktrackingArithmetic,
    ViterbiArithmetic,
    create_arithmetic,
)
from fnlib.circuits._sequences.block_sparse import exploit_sparsity
from fnlib.circuits._sequences.chain import (
    LogTerms,
    TileFlows,
    compute_log_terms,
    differentiate_sums,
    map_tile_flows,
)
from fnlib.circuits._sequences.streams import Stream

type Program = Callable[[Arithmetic, HMM, Stream], tuple[LogTerms, PyTree]]
type StepArrays = Float[Array, "tile time lane state"]


def evaluate_stream(semiring: Semiring, hmm: HMM, stream: Stream) -> LogTerms:
    """Return the log terms. Their cotangent must be constant within each sequence."""
    # Gradients are summed over the tiles, which needs at least float32.
    dtype = compute_dtype(hmm)
    return _evaluate(semiring, jax.tree.map(lambda array: array.astype(dtype), hmm), stream)


def compute_posteriors(semiring: Semiring, hmm: HMM, stream: Stream) -> tuple[LogTerms, StepArrays]:
    """Return the log terms, and the posterior of each step's state."""
    return _run_in_tiers(_compute_posteriors, _list_tiers(semiring, hmm), hmm, stream)


def compute_log_priors(semiring: Semiring, hmm: HMM, stream: Stream) -> tuple[LogTerms, StepArrays]:
    """Return the log terms, and each state's unnormalized log-posterior given the other steps."""
    return _run_in_tiers(_compute_log_priors, _list_tiers(semiring, hmm), hmm, stream)


def choose_states(
    semiring: Semiring, key: Array | None, hmm: HMM, stream: Stream
) -> tuple[LogTerms, Array]:
    """Return the log terms, and a path of states: sampled with `key`, or else the best one."""
    tiers = _list_tiers(semiring, hmm, needs_logarithms=True)
    tiers = [BacktrackingArithmetic(tier.semiring, key) for tier in tiers]
    return _run_in_tiers(_choose_states, tiers, *lax.stop_gradient((hmm, stream)))


def find_viterbi_path(hmm: HMM, stream: Stream) -> tuple[LogTerms, Array]:
    """Return the log terms, and the most probable path of states given the observed cells."""
    return _choose_states(ViterbiArithmetic(MaxProduct(), None), *lax.stop_gradient((hmm, stream)))


def _list_tiers(semiring: Semiring, hmm: HMM, needs_logarithms: bool = False) -> list[Arithmetic]:
    if not isinstance(semiring, SumProduct):
        return [create_arithmetic(semiring)]
    tiers = create_tiers(hmm, semiring, is_reverse_only=True, needs_logarithms=needs_logarithms)
    if len(tiers) > 2 and hmm.state_count <= MAX_SMALL_UNIT_COUNT:
        del tiers[1]
    return list(map(create_arithmetic, tiers))


def _run_in_tiers(
    program: Program, tiers: Sequence[Arithmetic], hmm: HMM, stream: Stream
) -> tuple[LogTerms, PyTree]:
    """Outside a trace, a tier is compiled only when it is needed."""
    result = program(tiers[0], hmm, stream)
    if len(tiers) == 1:
        return result
    run_next_tier = functools.partial(_run_in_tiers, program, tiers[1:], hmm, stream)
    has_underflow = _has_nan(result[0])
    if is_traced(has_underflow):
        # Under `vmap`, a batched predicate would run both branches.
        return lax.cond(eqxi.unvmap_any(has_underflow), run_next_tier, lambda: result)
    return run_next_tier() if has_underflow else result


@jax.jit
def _has_nan(array: Array) -> Array:
    return jnp.isnan(array).any()


@jax.jit
def _compute_likelihood(arithmetic: Arithmetic, hmm: HMM, stream: Stream) -> tuple[LogTerms, None]:
    return compute_log_terms(exploit_sparsity(arithmetic, hmm, stream), hmm, stream), None


@jax.jit
def _compute_posteriors(arithmetic: Arithmetic, hmm: HMM, stream: Stream) -> PyTree:
    return map_tile_flows(lambda tile: (tile.flows, None), arithmetic, hmm, stream)[:2]


@jax.jit
def _compute_log_priors(arithmetic: Arithmetic, hmm: HMM, stream: Stream) -> PyTree:
    def remove_emissions(tile: TileFlows) -> tuple[Array, None]:
        log_priors = jnp.log(tile.flows) - arithmetic.to_log(tile.values.emissions)
        return jnp.where(tile.flows > 0, log_priors, -jnp.inf), None

    return map_tile_flows(remove_emissions, arithmetic, hmm, stream)[:2]


@jax.jit
def _choose_states(arithmetic: Arithmetic, hmm: HMM, stream: Stream) -> PyTree:
    def get_states(tile: TileFlows) -> tuple[Array, None]:
        return lax.argmax(tile.flows, 1, jnp.int32), None

    return map_tile_flows(get_states, arithmetic, hmm, stream)[:2]


@jax.jit
def _compute_gradients(arithmetic: Arithmetic, hmm: HMM, stream: Stream) -> PyTree:
    """Differentiate the sum of the log terms, weighted by the stream's extras."""
    arithmetic = exploit_sparsity(arithmetic, hmm, stream)

    def differentiate_tile(tile: TileFlows) -> tuple[Array | None, HMM]:
        flows = (tile.flows * tile.extras[:, None]).astype(tile.flows.dtype)
        _, propagate = jax.vjp(lambda *a: arithmetic.evaluate_emissions(*a)[0], hmm, tile.x)
        input_gradients, x_gradient = propagate(flows)
        sum_gradients = differentiate_sums(arithmetic, hmm, tile, tile.extras)
        x_gradient = x_gradient if jnp.issubdtype(tile.x.dtype, jnp.floating) else None
        return x_gradient, jax.tree.map(jnp.add, input_gradients, sum_gradients)

    log_terms, *gradients = map_tile_flows(differentiate_tile, arithmetic, hmm, stream)
    return log_terms, gradients


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _evaluate(semiring: Semiring, hmm: HMM, stream: Stream) -> LogTerms:
    return _run_in_tiers(_compute_likelihood, _list_tiers(semiring, hmm), hmm, stream)[0]


def _differentiate_evaluation(
    semiring: Semiring, residuals: tuple[HMM, Stream], cotangent: LogTerms
) -> tuple[HMM, Stream]:
    hmm, stream = residuals[0], residuals[1]._replace(extras=cotangent)
    tiers = _list_tiers(semiring, hmm)
    _, (x_gradient, gradients) = _run_in_tiers(_compute_gradients, tiers, hmm, stream)
    return gradients, Stream(x_gradient, None, None)  # ty: ignore[invalid-argument-type]


_evaluate.defvjp(
    lambda semiring, *arguments: (_evaluate(semiring, *arguments), arguments),
    _differentiate_evaluation,
)
