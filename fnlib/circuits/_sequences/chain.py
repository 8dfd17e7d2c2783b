"""The forward pass and the flow pass of an `HMM` over a stream of steps.

The circuit of a sequence is a chain with its root at the first step. Its forward pass therefore
runs from the last step to the first, and is the textbook's backward recursion. Its flow pass runs
the other way, and yields the posterior of each step's state.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, Real

from fnlib.circuits._model.hmm import HMM, SumNode, get_sum_nodes
from fnlib.circuits._nodes.logspace import compute_reciprocal
from fnlib.circuits._sequences.arithmetic import Arithmetic, Message, States, get_tolerance
from fnlib.circuits._sequences.speculative_scan import run_speculative_scan
from fnlib.circuits._sequences.streams import Stream

type LogTerms = Float[Array, "tile time lane"]
"""Numbers whose sum over a sequence is its log-probability. NaN marks underflow."""


class StepValues(NamedTuple):
    """The forward pass's results. The leading axes are (time, lane), or one axis of steps."""

    is_start: Bool[Array, "*step"]
    emissions: Float[Array, "*step state"]
    products: Float[Array, "*step state"]
    """The emissions times the next step's message."""
    results: tuple[Message, Message]
    """Of the transition node, whose values are one at a start, and of the initial node."""
    contexts: tuple[PyTree, PyTree]

    @property
    def first_message(self) -> Float[Array, " state"]:
        """What the previous tile receives."""
        return self.results[0].values[0, 0]


class TileFlows(NamedTuple):
    """Both passes' results for one tile, with one leading axis of steps."""

    x: Real[Array, "step variable"]
    extras: PyTree
    values: StepValues
    flows: States
    """The posterior of each step's state."""
    previous_flows: States
    """That of the previous step, which is the flow into the transition node."""


class _TileLoop(NamedTuple):
    is_valid: Bool[Array, ""] | bool
    """Whether each tile so far has confirmed the message that its predecessor assumed."""
    message: Float[Array, " state"]
    """The message that the last tile assumed."""
    flow: Float[Array, " state"]
    per_step: PyTree
    sums: PyTree


def compute_log_terms(arithmetic: Arithmetic, hmm: HMM, stream: Stream) -> LogTerms:
    """Run the forward pass."""
    stream = stream.with_previous_values()
    chain, tile_count = _Chain(arithmetic, hmm, stream), stream.is_used.sum()

    def evaluate_tile(count: Array, state: PyTree) -> PyTree:
        (message, log_terms), index = state, tile_count - 1 - count
        values, tile_terms = chain.pass_messages(_get_tile(stream, index), message)
        return values.first_message, log_terms.at[index].set(tile_terms)

    log_terms = jnp.zeros(stream.is_start.shape, chain.log_dtype)
    return lax.fori_loop(0, tile_count, evaluate_tile, (chain.ones, log_terms))[1]


def map_tile_flows(
    function: Callable[[TileFlows], tuple[PyTree, PyTree]],
    arithmetic: Arithmetic,
    hmm: HMM,
    stream: Stream,
) -> tuple[LogTerms, PyTree, PyTree]:
    """Run both passes one tile at a time, and apply `function` to each tile's results.

    A tile needs a message from the next one, which is guessed from that tile's first lane. If a
    guess turns out wrong, a separate forward pass computes all of them, and the work is repeated.

    Args:
        function: Returns arrays with one entry per step, and arrays to sum over the tiles.
        arithmetic: The arithmetic.
        hmm: The model.
        stream: The steps.

    Returns:
        The log terms, the per-step arrays in the layout of `stream`, and the sums.
    """
    stream = stream.with_previous_values()
    chain, (max_tile_count, *tile_shape) = _Chain(arithmetic, hmm, stream), stream.is_start.shape

    @jax.jit
    def process_tile(tile: Stream, message: Array, flow: Array) -> PyTree:
        values, log_terms = chain.pass_messages(tile, message)
        previous_flows, flows = chain.pass_flows(values, flow)
        arrays = TileFlows(jnp.asarray(tile.values), tile.extras, values, flows, previous_flows)
        per_step, sums = function(_flatten_steps(arrays))
        per_step = jax.tree.map(lambda a: a.reshape(*tile_shape, *a.shape[1:]), per_step)
        return values.first_message, flows[-1, -1], (log_terms, per_step), sums

    first_arguments = _get_tile(stream, 0), chain.ones, chain.flow_guess
    if max_tile_count == 1:
        *_, per_step, sums = process_tile(*first_arguments)
        return *jax.tree.map(lambda array: array[None], per_step), sums

    def accumulate_tile(is_retry: Array, messages: Array, index: Array, loop: _TileLoop) -> PyTree:
        next_tile = _get_tile(stream, index + 1)
        message = lax.cond(
            is_retry | (index + 1 == tile_count) | next_tile.is_start[0, 0],
            lambda: messages[index],
            lambda: chain.guess_first_message(next_tile),
        )
        actual, flow, per_step, sums = process_tile(_get_tile(stream, index), message, loop.flow)
        is_confirmed = (arithmetic.is_close(actual, loop.message) | jnp.isnan(actual)).all()
        return _TileLoop(
            loop.is_valid & is_confirmed,
            message,
            flow,
            jax.tree.map(lambda array, part: array.at[index].set(part), loop.per_step, per_step),
            jax.tree.map(jnp.add, loop.sums, sums),
        )

    def process_tiles(state: tuple[Array, _TileLoop]) -> tuple[Array, _TileLoop]:
        is_retry, ones = state[0] > 0, jnp.tile(chain.ones, (max_tile_count, 1))
        messages = lax.cond(is_retry, lambda: _pass_boundaries(chain, stream, ones), lambda: ones)
        sums = jax.tree.map(jnp.zeros_like, state[1].sums)
        loop = _TileLoop(True, chain.ones, chain.flow_guess, state[1].per_step, sums)
        accumulate = functools.partial(accumulate_tile, is_retry, messages)
        return state[0] + 1, lax.fori_loop(0, tile_count, accumulate, loop)

    tile_count = stream.is_used.sum()
    *_, per_step, sums = process_tile.eval_shape(*first_arguments)
    per_step = jax.tree.map(lambda a: jnp.zeros((max_tile_count, *a.shape), a.dtype), per_step)
    sums = jax.tree.map(jnp.zeros_like, sums)
    _, loop = lax.while_loop(
        lambda state: (state[0] < 2) & jnp.logical_not(state[1].is_valid),
        process_tiles,
        (jnp.asarray(0), _TileLoop(False, chain.ones, chain.flow_guess, per_step, sums)),
    )
    return *loop.per_step, loop.sums


def differentiate_sums(
    arithmetic: Arithmetic, hmm: HMM, tile: TileFlows, step_weights: Float[Array, " step"]
) -> HMM:
    """Return the weighted cotangents of the sum weights, which are zero for the other weights."""
    values, is_start = tile.values, tile.values.is_start[:, None]

    def apply_sums(hmm: HMM) -> list[States]:
        nodes = map(arithmetic.prepare_node, get_sum_nodes(hmm))
        return [
            arithmetic.apply_sum(node, values.products, context, result).values
            for node, context, result in zip(nodes, values.contexts, values.results, strict=True)
        ]

    flows = jnp.where(is_start, 0, tile.previous_flows), is_start
    seeds = [(part * step_weights[:, None]).astype(tile.flows.dtype) for part in flows]
    return jax.vjp(apply_sums, hmm)[1](seeds)[0]


class _Chain:
    """The two passes over one tile, given what crosses its boundaries.

    The scans do only the sequential work. The rest is computed for all steps at once.
    """

    def __init__(self, arithmetic: Arithmetic, hmm: HMM, stream: Stream) -> None:
        self._arithmetic, self._hmm = arithmetic, hmm
        self._nodes = tuple(map(arithmetic.prepare_node, get_sum_nodes(hmm)))
        x = jax.ShapeDtypeStruct((1, stream.values.shape[-1]), stream.values.dtype)
        emissions, log_scale = jax.eval_shape(arithmetic.evaluate_emissions, hmm, x)
        self.ones = jnp.full(emissions.shape[1], arithmetic.one, emissions.dtype)
        self.flow_guess = arithmetic.create_flow_guess(self.ones)
        self.log_dtype = log_scale.dtype

    def pass_messages(
        self, tile: Stream, incoming: Float[Array, " state"]
    ) -> tuple[StepValues, Float[Array, "time lane"]]:
        """Return the values and the log terms, given the next tile's first message."""
        arithmetic, (transition, initial), is_start = self._arithmetic, self._nodes, tile.is_start
        contexts = arithmetic.create_contexts(self._hmm, tile)

        def restore_lanes(arrays: PyTree) -> PyTree:
            return jax.tree.map(lambda a: a.reshape(*is_start.shape, *a.shape[1:]), arrays)

        def run_step(message: States, inputs: PyTree) -> tuple[States, PyTree]:
            is_start, emissions, context = inputs
            products = arithmetic.multiply(emissions, message)
            values, scale = arithmetic.apply_sum(transition, products, context)
            return jnp.where(is_start[:, None], arithmetic.one, values), scale

        x = _flatten_steps(jnp.asarray(tile.values))
        emissions, log_scale = restore_lanes(arithmetic.evaluate_emissions(self._hmm, x))
        inputs = is_start, emissions, contexts[0]
        next_messages, messages, scale = run_speculative_scan(
            run_step, incoming, self.ones, inputs, arithmetic.is_close, reverse=True
        )
        products = arithmetic.multiply(emissions, next_messages)
        root = restore_lanes(
            arithmetic.apply_sum(initial, *_flatten_steps((products, contexts[1])))
        )
        log_root = arithmetic.to_log(root.values[..., 0]) + arithmetic.to_log(root.scale)
        log_terms = log_scale + jnp.where(is_start, log_root, arithmetic.to_log(scale))
        # The scan does not propagate a message that is entirely NaN to the root.
        log_terms = jnp.where(jnp.isnan(messages[..., 0]), jnp.nan, log_terms)
        results = Message(messages, scale), root
        return StepValues(jnp.asarray(is_start), emissions, products, results, contexts), log_terms

    def guess_first_message(self, tile: Stream) -> Float[Array, " state"]:
        """Evaluate only the first lane, as if the sequence ended there."""
        lane = jax.tree.map(lambda array: array[:, :1] if array.ndim else array, tile)
        return self.pass_messages(lane, self.ones)[0].first_message

    def pass_flows(self, values: StepValues, incoming: Float[Array, " state"]) -> PyTree:
        """Return the flows into each step and its own, given the previous tile's last flows."""
        arithmetic, (transition, initial) = self._arithmetic, self._nodes

        def propagate(node: SumNode, flows: States, products: States, *arguments: PyTree) -> States:
            def apply_sum(products: States) -> States:
                return arithmetic.apply_sum(node, products, *arguments).values

            return jax.vjp(apply_sum, products)[1](flows)[0]

        def run_step(previous_flows: States, inputs: PyTree) -> tuple[States, None]:
            is_start, start_flows, *arguments = inputs
            flows = propagate(transition, previous_flows, *arguments)
            flows = jnp.where(is_start[:, None], start_flows, flows)
            # Otherwise rounding errors in the total would accumulate along the sequence.
            totals = flows.sum(1, self.log_dtype, keepdims=True)
            return (flows * compute_reciprocal(totals)).astype(flows.dtype), None

        is_start, _, products, (results, root), (contexts, root_contexts) = values
        arguments = _flatten_steps((jnp.ones_like(root.values), products, root_contexts, root))
        start_flows = propagate(initial, *arguments).reshape(products.shape)
        tolerance = get_tolerance(incoming.dtype)
        is_close = functools.partial(jnp.isclose, rtol=tolerance, atol=tolerance**2)
        inputs = is_start, start_flows, products, contexts, results
        return run_speculative_scan(
            run_step, incoming, self.flow_guess, inputs, is_close, reverse=False
        )[:2]


def _pass_boundaries(
    chain: _Chain, stream: Stream, ones: Float[Array, "tile state"]
) -> Float[Array, "tile state"]:
    """Return the exact message that each tile receives from the next one."""
    tile_count = stream.is_used.sum()

    def pass_tile(count: Array, messages: Array) -> Array:
        index = tile_count - count
        tile = _get_tile(stream, index)
        message = lax.cond(
            tile.is_start[0, 0],
            lambda: chain.ones,
            lambda: chain.pass_messages(tile, messages[index])[0].first_message,
        )
        return messages.at[index - 1].set(message)

    return lax.fori_loop(1, tile_count, pass_tile, ones)


def _get_tile(stream: Stream, index: Int[Array, ""] | int) -> Stream:
    return jax.tree.map(lambda array: jnp.asarray(array)[index], stream)


def _flatten_steps[T](arrays: T) -> T:
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2), arrays)
