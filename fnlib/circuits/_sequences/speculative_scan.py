"""A scan over one long sequence that advances many parts of it at once.

The sequence is split into lanes. All lanes start from a guess of their incoming carry, and are then
recomputed from their predecessor's result until they agree with their previous values. A Markov
chain forgets its start, so this usually takes a few steps (Maleki, Musuvathi and Mytkowicz, 2014).
If it does not, the lanes are recomputed one after another, at the cost of an ordinary scan.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

# After this many sweeps over all lanes, another one follows only if the last one made progress.
_MIN_SWEEP_COUNT = 3
_MIN_PROGRESS_FRACTION = 1 / 16

type Carries = Float[Array, "lane unit"]


class _ScanState(NamedTuple):
    carries: Float[Array, "time lane unit"]
    outputs: PyTree[Array, "time lane ..."]
    assumed: Carries
    """The incoming carry from which each lane was last computed."""


def run_speculative_scan(
    step: Callable[[Carries, PyTree], tuple[Carries, PyTree]],
    initial: Float[Array, " unit"],
    guess: Float[Array, " unit"],
    inputs: PyTree[Array, "time lane ..."],
    is_close: Callable[[Carries, Carries], Bool[Array, "lane unit"]],
    *,
    reverse: bool,
) -> tuple[Float[Array, "time lane unit"], Float[Array, "time lane unit"], PyTree]:
    """Scan `step` over the concatenation of the lanes of `inputs`. It has no derivative.

    A carry that is entirely NaN marks a failure. It appears in the result, but is not propagated.

    Args:
        step: Maps the carries and inputs of any number of lanes to their carries and outputs.
        initial: The carry that enters the sequence.
        guess: The carry that is first assumed to enter the other lanes. Only speed depends on it.
        inputs: Element `[t, lane]` has the position `lane * lane_length + t` in the sequence.
        is_close: Whether two carries agree up to rounding, for each unit.
        reverse: Whether to scan from the last position to the first.

    Returns:
        The incoming carry, the outgoing carry and the output of each step.
    """
    lane_length, lane_count = jax.tree.leaves(inputs)[0].shape[:2]

    def get_incoming(last_carries: Carries) -> Carries:
        parts = (last_carries[1:], initial[None]) if reverse else (initial[None], last_carries[:-1])
        return jnp.concatenate(parts)

    def has_converged(new: Carries, old: Carries) -> Bool[Array, " lane"]:
        is_equal = is_close(new, old) | (jnp.isnan(new) & jnp.isnan(old))
        return is_equal.all(1) | jnp.isnan(new).all(1)

    def get_latest_incoming(state: _ScanState) -> Carries:
        return get_incoming(state.carries[0 if reverse else -1])

    def find_stale_lanes(state: _ScanState) -> Bool[Array, " lane"]:
        return ~has_converged(get_latest_incoming(state), state.assumed)

    def recompute_lanes(state: _ScanState, first_lane: Array | int, width: int) -> _ScanState:
        def read(array: Array, time: Array) -> Array:
            starts = time, first_lane, *[0] * (array.ndim - 2)
            return lax.dynamic_slice(array, _to_indices(starts), (1, width, *array.shape[2:]))[0]

        def write(array: Array, values: Array, time: Array) -> Array:
            starts = time, first_lane, *[0] * (array.ndim - 2)
            return lax.dynamic_update_slice(array, values[None], _to_indices(starts))

        def run_step(loop: PyTree) -> PyTree:
            index, _, carry, results = loop
            time = lane_length - 1 - index if reverse else index
            new = step(carry, jax.tree.map(lambda array: read(array, time), inputs))
            is_done = has_converged(new[0], read(results[0], time)).all()
            results = jax.tree.map(lambda array, row: write(array, row, time), results, new)
            return index + 1, is_done, new[0], results

        incoming = lax.dynamic_slice_in_dim(get_latest_incoming(state), first_lane, width)
        *_, (carries, outputs) = lax.while_loop(
            lambda loop: (loop[0] < lane_length) & jnp.logical_not(loop[1]),
            run_step,
            (0, False, incoming, (state.carries, state.outputs)),
        )
        assumed = lax.dynamic_update_slice_in_dim(state.assumed, incoming, first_lane, 0)
        return _ScanState(carries, outputs, assumed)

    def should_sweep(loop: PyTree) -> Bool[Array, ""]:
        state, sweep_count, previous_stale_count = loop
        stale_count = find_stale_lanes(state).sum()
        has_progress = previous_stale_count - stale_count > _MIN_PROGRESS_FRACTION * lane_count
        return (stale_count > 0) & ((sweep_count < _MIN_SWEEP_COUNT) | has_progress)

    def sweep_lanes(loop: PyTree) -> PyTree:
        state, sweep_count, _ = loop
        return recompute_lanes(state, 0, lane_count), sweep_count + 1, find_stale_lanes(state).sum()

    def recompute_next_lane(state: _ScanState) -> _ScanState:
        is_stale = find_stale_lanes(state)
        lane = lane_count - 1 - is_stale[::-1].argmax() if reverse else is_stale.argmax()
        return recompute_lanes(state, lane, 1)

    def record_step(carry: Carries, step_inputs: PyTree) -> tuple[Carries, PyTree]:
        result = step(carry, step_inputs)
        return result[0], result

    assumed = get_incoming(jnp.broadcast_to(guess, (lane_count, *guess.shape)))
    state = _ScanState(*lax.scan(record_step, assumed, inputs, reverse=reverse)[1], assumed)
    if lane_count > 1:
        state, *_ = lax.while_loop(should_sweep, sweep_lanes, (state, 0, 0))
        state = lax.while_loop(lambda s: find_stale_lanes(s).any(), recompute_next_lane, state)
    carries, boundary = state.carries, get_latest_incoming(state)[None]
    incoming = jnp.concatenate((carries[1:], boundary) if reverse else (boundary, carries[:-1]))
    return incoming, carries, state.outputs


def _to_indices(starts: tuple[Array | int, ...]) -> list[Array]:
    # Unsigned indices spare `dynamic_slice` the wrapping of negative ones.
    return [jnp.asarray(start).astype(jnp.uint32) for start in starts]
