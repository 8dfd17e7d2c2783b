"""The likelihood of sequences under an `HMM`, and the posterior of their hidden states."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from fnlib.circuits._data.containers import Data, is_traced, to_mask
from fnlib.circuits._data.decoding import check_result_size
from fnlib.circuits._data.encoding import compute_dtype
from fnlib.circuits._model.circuit import replace_schema
from fnlib.circuits._model.hmm import HMM, check_hmm, register_overload
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.circuits._nodes.semirings import MaxProduct, Semiring, SumProduct
from fnlib.circuits._queries.conditional import conditional_log_prob
from fnlib.circuits._queries.likelihood import evaluate
from fnlib.circuits._sequences import passes
from fnlib.circuits._sequences.data import (
    Sequences,
    check_options,
    find_padding,
    get_common_length,
    list_step_indices,
    trim_padding,
)
from fnlib.circuits._sequences.streams import (
    Layout,
    Stream,
    choose_layout,
    round_step_count,
)

type Budget = int | str | None


def decode_states(
    hmm: HMM, x: Data, *, observed: Data | None = None, budget: int | str | None = None
) -> Any:
    """Find the most probable path of hidden states for each sequence (the Viterbi path).

    Args:
        hmm: A model from `build_hmm`.
        x: One sequence, an array of sequences or a list of them. NaN marks an unobserved value,
            which is summed out. Unobserved steps at the end are padding.
        observed: A mask of the steps or of the cells, in the form of `x`.
        budget: A bound on working memory, as in `log_prob`.

    Returns:
        An integer for each step, as an array or, if `x` is a list, as a list of arrays. Padding
        has the state -1, and does not affect the path.

    Raises:
        ValueError: If `x` is invalid, or a sequence is impossible. Under `jit`, that sequence's
            states are -1 instead.
    """
    check_hmm(hmm)
    sequences = Sequences.parse(hmm, x, observed)
    run_pass = functools.partial(passes.find_viterbi_path, hmm)
    states = infer_steps(run_pass, hmm, sequences, budget, fill_value=-1, skips_padding=True)
    return sequences.split_steps(states)


def compute_state_posteriors(
    hmm: HMM,
    x: Data,
    *,
    observed: Data | None = None,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
) -> Any:
    """Compute the distribution of each step's hidden state, given its entire sequence.

    Args:
        hmm: A model from `build_hmm`.
        x: The sequences, as in `decode_states`. Unobserved values are summed out.
        observed: A mask, as in `decode_states`.
        budget: A bound on working memory, as in `log_prob`. It does not cover the result.
        precision: The precision of matrix products, as in `log_prob`.

    Returns:
        Probabilities of the shape `(*batch, time, state)` or, if `x` is a list, a list of arrays.

    Raises:
        ValueError: If `x` is invalid, the result would not fit in memory, or a sequence is
            impossible. Under `jit`, that sequence's result is NaN instead.
    """
    check_hmm(hmm)
    sequences, semiring = Sequences.parse(hmm, x, observed), SumProduct(precision)
    check_result_size(hmm, sequences.steps, 2 * hmm.state_count)
    posteriors = infer_steps(
        lambda stream: passes.compute_posteriors(semiring, hmm, stream), hmm, sequences, budget
    )
    return sequences.split_steps(posteriors)


def infer_path(
    semiring: Semiring, key: Array | None, hmm: HMM, sequences: Sequences, budget: Budget
) -> Any:
    """Return each step's state on a path that is sampled with `key`, or else on the best one."""

    def choose_states(stream: Stream) -> tuple[Array, Array]:
        layout = Layout(*stream.is_start.shape)
        indices = layout.pack(np.arange(math.prod(layout), dtype=np.uint32), 0)
        return passes.choose_states(semiring, key, hmm, stream._replace(extras=indices))

    return infer_steps(choose_states, hmm, sequences, budget, fill_value=-1)


def infer_steps(
    run_pass: Callable[[Stream], tuple[Array, Array]],
    hmm: HMM,
    sequences: Sequences,
    budget: Budget,
    fill_value: float = math.nan,
    skips_padding: bool = False,
) -> Any:
    """Run a pass that conditions on `sequences`, and return its result for each step.

    With `skips_padding`, trailing unobserved steps have `fill_value` and affect no other step.

    Raises:
        ValueError: If a sequence is impossible. Under `jit`, its steps have `fill_value` instead.
    """
    values, is_invalid = sequences.encode(hmm)
    layout, stream = _create_stream(hmm, values, sequences.lengths, budget)
    if skips_padding:
        xp: Any = jnp if is_traced(values) else np
        is_padding = find_padding(sequences.lengths, ~xp.isnan(values).all(1))
        stream = stream._replace(is_start=stream.is_start | layout.pack(is_padding, True))
    log_terms, result = (layout.unpack(array, len(values)) for array in run_pass(stream))
    if skips_padding:
        result = (jnp if is_traced(result) else np).where(is_padding, fill_value, result)
    log_probs = sequences.sum_steps(_mask_invalid_steps(log_terms, is_invalid))
    if is_traced(log_probs):
        is_possible = jnp.repeat(log_probs > -jnp.inf, sequences.lengths)
        return jnp.where(is_possible.reshape(-1, *[1] * (result.ndim - 1)), result, fill_value)
    _check_possible(log_probs)
    return result


def compute_log_probs(
    semiring: Semiring, hmm: HMM, sequences: Sequences, budget: Budget
) -> Float[Any, " sequence"]:
    """Return each sequence's value in `semiring`, in float64 on the host unless it is traced."""
    values, is_invalid = sequences.encode(hmm)
    if isinstance(semiring, SumProduct) and not is_traced(values) and values.dtype.kind == "f":
        # Unobserved steps at the end of a sequence, such as padding, sum to one.
        cell_counts = (~np.isnan(values)).sum(1)
        lengths, dtype = trim_padding(hmm, sequences.lengths, cell_counts, values.dtype)
        values = values[list_step_indices(sequences.starts, lengths)].astype(dtype, copy=False)
        sequences = Sequences(values, None, lengths, None)
    layout, stream = _create_stream(hmm, values, sequences.lengths, budget)
    log_terms = layout.unpack(passes.evaluate_stream(semiring, hmm, stream), len(values))
    return sequences.sum_steps(_mask_invalid_steps(log_terms, is_invalid))


@register_overload(evaluate)
def _evaluate_sequences(
    circuit: HMM,
    x: Data,
    semiring: Semiring,
    *,
    observed: Data | None = None,
    budget: Budget = None,
    **options: Any,
) -> Array:
    check_options(options)
    if not isinstance(semiring, SumProduct | MaxProduct):
        raise ValueError(
            f"`semiring` must be SumProduct or MaxProduct for an HMM, got {semiring!r}."
        )
    sequences = Sequences.parse(circuit, x, observed)
    return _restore_values(
        circuit, sequences, compute_log_probs(semiring, circuit, sequences, budget)
    )


@register_overload(conditional_log_prob)
def _compute_conditional_log_prob(
    circuit: HMM,
    x: Data,
    *,
    given: Data,
    observed: Data | None = None,
    budget: Budget = None,
    precision: lax.PrecisionLike = "highest",
    **options: Any,
) -> Array:
    check_options(options)
    sequences, semiring = Sequences.parse(circuit, x, observed), SumProduct(precision)
    mask = to_mask(circuit, sequences.steps, sequences.flatten_mask(given, "given"), "given")
    values, _ = sequences.encode(circuit)
    xp: Any = jnp if is_traced((values, mask)) else np
    evidence = Sequences(xp.where(mask, values, np.nan), None, sequences.lengths, None)
    log_evidence = compute_log_probs(semiring, replace_schema(circuit, None), evidence, budget)
    if not is_traced(log_evidence):
        _check_possible(log_evidence)
    log_probs = compute_log_probs(semiring, circuit, sequences, budget) - log_evidence
    return _restore_values(circuit, sequences, log_probs)


def _check_possible(log_probs: Float[np.ndarray, " sequence"]) -> None:
    if len(impossible := np.flatnonzero(log_probs == -np.inf)):
        raise ValueError(
            f"Sequence {impossible[0]} has probability zero, so it cannot be conditioned on. "
            "Drop the sequences whose log_prob is -inf, or train with smoothing."
        )


def _create_stream(
    hmm: HMM, values: Any, lengths: np.ndarray, budget: Budget
) -> tuple[Layout, Stream]:
    # Traced data has its own compilation in any case, so its layout can fit it exactly.
    step_count = len(values) if is_traced(values) else round_step_count(len(values))
    period = get_common_length(lengths) if is_traced(values) else 1
    layout = choose_layout(hmm, step_count, step_count, MemoryBudget.parse(budget), period)
    return layout, layout.create_stream(values, lengths)


def _mask_invalid_steps(log_terms: Any, is_invalid: Array | None) -> Any:
    # Multiply by NaN instead of using jnp.where, so that invalid steps also get NaN gradients.
    return log_terms if is_invalid is None else log_terms * jnp.where(is_invalid, jnp.nan, 1)


def _restore_values(hmm: HMM, sequences: Sequences, values: Float[Any, " sequence"]) -> Array:
    with np.errstate(over="ignore"):
        return jax.device_put(sequences.restore_batch(values).astype(compute_dtype(hmm)))
