"""The operations of one time step, in each kind of semiring.

A message is a vector over the states and a scale. It is rescaled in every step, so that its
accuracy does not depend on the length of the sequence. As in the rest of the engine, tangents are
logarithmic and scales are constants, so the cotangent of a message is its flow.
"""

import abc
from typing import ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree, Real

from fnlib.circuits._model.flows import LeafFlows
from fnlib.circuits._model.forward import compute_root_values, pad_parameters
from fnlib.circuits._model.hmm import HMM, SumNode
from fnlib.circuits._nodes.log_tangents import attach_tangent, to_linear_tangent
from fnlib.circuits._nodes.logspace import compute_max_shift, log
from fnlib.circuits._nodes.scaled import (
    ScaledSumProduct,
    ScaledValues,
    compute_row_max,
    rescale_sums,
)
from fnlib.circuits._nodes.semirings import ATTACHED, LinearSemiring, Semiring, SumProduct
from fnlib.circuits._queries.backtracking import BacktrackingSemiring, count_layer_draws
from fnlib.circuits._sequences.streams import Stream
from fnlib.circuits._training.counts import compute_leaf_statistics

# Two evaluations of a sum over thousands of states differ by about ten units in the last place.
_TOLERANCE_ULPS = 64
_LOW_PRECISION_TOLERANCE_ULPS = 4

type States = Float[Array, "step state"]


class Message(NamedTuple):
    """The semiring product of `values` and `scale`."""

    values: Float[Array, "*step state"]
    scale: Float[Array, "*step"]


class Arithmetic(eqx.Module):
    """Evaluates the nodes of an `HMM` on a batch of steps."""

    semiring: eqx.AbstractVar[Semiring]
    one: eqx.AbstractClassVar[float]

    @abc.abstractmethod
    def evaluate_emissions(
        self, hmm: HMM, x: Real[Array, "step variable"]
    ) -> tuple[States, Float[Array, " step"]]:
        """Return each state's emission probability, and the logarithm of a common factor."""

    @abc.abstractmethod
    def multiply(self, emissions: States, messages: States) -> States: ...

    @abc.abstractmethod
    def apply_sum(
        self, node: SumNode, products: States, context: PyTree, result: Message | None = None
    ) -> Message:
        """Apply a prepared node. A known `result` spares a derivative the forward computation."""

    @abc.abstractmethod
    def to_log(self, values: Array) -> Array: ...

    @abc.abstractmethod
    def is_close(self, new: States, old: States) -> Bool[Array, "step state"]:
        """Return whether two messages differ by rounding only."""

    def prepare_node(self, node: SumNode) -> SumNode:
        """Do the work on a node's weights that all steps share."""
        return node

    def create_contexts(self, hmm: HMM, tile: Stream) -> tuple[PyTree, PyTree]:
        """Return the per-step arguments of the transition node and of the initial node."""
        return None, None

    def count_inputs(self, hmm: HMM, x: Array, flows: States) -> dict[int, PyTree]:
        """Return each input stage's part of `StageCounts`."""
        counts = {}
        for index, stage in hmm.plan.input_stages.items():
            # A product passes its flow unchanged to each of its inputs.
            variables = jnp.asarray(hmm.plan.get_variables(stage))
            weights = pad_parameters(stage, hmm.weights[index])
            leaf_flows = jnp.broadcast_to(flows, (len(variables), *flows.shape))
            leaves = LeafFlows(stage.operation, weights, variables, leaf_flows)
            counts[index] = compute_leaf_statistics(leaves, x)
        return counts

    def create_flow_guess(self, like: Float[Array, " state"]) -> Float[Array, " state"]:
        return jnp.full_like(like, 1 / len(like))


class ScaledArithmetic(Arithmetic):
    """Scaled probabilities. A message that may have underflowed is NaN."""

    semiring: ScaledSumProduct  # ty: ignore[incompatible-mutable-override]
    one: ClassVar[float] = 1.0

    def evaluate_emissions(self, hmm: HMM, x: Array) -> tuple[States, Array]:
        emissions = hmm.emissions
        values = compute_root_values(emissions.plan, emissions.weights, self.semiring, x, 1)
        assert isinstance(values, ScaledValues)
        return values

    def prepare_node(self, node: SumNode) -> SumNode:
        weights = jax.tree.map(self.semiring.normalize_weights, node.weights)
        return SumNode(node.layer, jax.tree.map(lambda a: a.astype(self.semiring.dtype), weights))

    def multiply(self, emissions: States, messages: States) -> States:
        return emissions * messages

    def apply_sum(
        self, node: SumNode, products: States, context: PyTree, result: Message | None = None
    ) -> Message:
        # Sums have weights of at most one, so only the last of them has to check for underflow.
        sums = self._apply_linear_map(node, to_linear_tangent(products), context)
        if result is None:
            row_max = compute_row_max(products)
            result = Message(rescale_sums(sums, row_max).astype(sums.dtype), row_max)
        else:
            sums = attach_tangent(result.values * result.scale[:, None], sums)
        return Message(attach_tangent(result.values, log(sums)), result.scale)

    def to_log(self, values: Array) -> Array:
        return jnp.log(values.astype(jnp.promote_types(values.dtype, jnp.float32)))

    def is_close(self, new: States, old: States) -> Array:
        return jnp.abs(new - old) <= get_tolerance(new.dtype) * old

    def _apply_linear_map(self, node: SumNode, products: States, context: PyTree) -> States:
        semiring = LinearSemiring(self.semiring.precision)
        return node.layer.apply(semiring, node.weights, products[None])


class LogArithmetic(Arithmetic):
    """Any semiring whose values are real logarithms."""

    semiring: Semiring
    one: ClassVar[float] = 0.0

    def evaluate_emissions(self, hmm: HMM, x: Array) -> tuple[States, Array]:
        emissions = hmm.emissions
        values = compute_root_values(emissions.plan, emissions.weights, self.semiring, x, 1)
        assert not isinstance(values, ScaledValues)
        return _subtract_max(values)

    def multiply(self, emissions: States, messages: States) -> States:
        return emissions + messages

    def apply_sum(
        self, node: SumNode, products: States, context: PyTree, result: Message | None = None
    ) -> Message:
        products, shift = _subtract_max(products)
        return Message(self._apply_layer(node, products[None], context), shift)

    def to_log(self, values: Array) -> Array:
        return values

    def is_close(self, new: States, old: States) -> Array:
        tolerance = get_tolerance(new.dtype)
        return jnp.isclose(new, old, rtol=tolerance / 16, atol=tolerance)

    def _apply_layer(self, node: SumNode, inputs: Array, context: PyTree) -> States:
        return self.semiring.node(node.layer.apply, node.weights, inputs)


class BacktrackingArithmetic(LogArithmetic):
    """Flows are one-hot: a path that is sampled with `key` or, without a key, the best one.

    With a key, the stream's extras are the steps' indices, on which alone the noise depends.
    """

    key: Array | None

    def create_contexts(self, hmm: HMM, tile: Stream) -> tuple[PyTree, PyTree]:
        if (key := self.key) is None:
            return None, None
        network = hmm.plan.network
        counts = [count_layer_draws(network, node.signature) for node in network.nodes[-2:]]

        def draw_uniforms(index: Array) -> Array:
            return jax.random.uniform(jax.random.fold_in(key, index), (max(counts),))

        # A step uses only one of the two nodes, so they share its numbers.
        uniforms = jnp.vectorize(draw_uniforms, signature="()->(d)")(tile.extras)
        return uniforms[..., : counts[0]], uniforms[..., : counts[1]]

    def create_flow_guess(self, like: Array) -> Array:
        return jnp.zeros_like(like).at[0].set(1)

    def _apply_layer(self, node: SumNode, inputs: Array, context: PyTree) -> States:
        weights = node.weights if context is None else node.weights | {ATTACHED: context.T}
        return BacktrackingSemiring(self.semiring).node(node.layer.apply, weights, inputs)


@final
class ViterbiArithmetic(BacktrackingArithmetic):
    """Maximizes over the states only. Missing cells are summed out, so they favour no state."""

    def evaluate_emissions(self, hmm: HMM, x: Array) -> tuple[States, Array]:
        return LogArithmetic(SumProduct()).evaluate_emissions(hmm, x)


def create_arithmetic(semiring: Semiring) -> Arithmetic:
    if isinstance(semiring, ScaledSumProduct):
        return ScaledArithmetic(semiring)
    return LogArithmetic(semiring)


def get_tolerance(dtype: jnp.dtype) -> float:
    """Return the relative difference up to which two results count as equal."""
    limits = jnp.finfo(dtype)
    return float(limits.eps) * (
        _TOLERANCE_ULPS if limits.bits >= 32 else _LOW_PRECISION_TOLERANCE_ULPS
    )


def _subtract_max(values: States) -> Message:
    shift = compute_max_shift(values, -1)
    return Message(values - shift, shift[:, 0])
