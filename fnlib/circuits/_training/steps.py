"""The compiled part of training: optimizer steps on batches that are on the devices."""

import functools
from typing import ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PyTree, Real

from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.hmm import dispatch_on_model
from fnlib.circuits._model.sharding import get_weight_specs
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.circuits._nodes.scaled import ScaledSumProduct, ShiftedSumProduct
from fnlib.circuits._nodes.semirings import Semiring, SumProduct
from fnlib.circuits._queries.batching import Rows, run_query
from fnlib.circuits._queries.likelihood import ValueQuery

PADDING_LABEL = -1
"""The label of the rows that pad a short batch."""

GPU_COMPILER_OPTIONS = {
    # A deep tree has dozens of distinct matrix shapes, and XLA would autotune Triton for each.
    "xla_gpu_enable_triton_gemm": False,
    # cuBLAS then reads each level's weights in place, without a kernel that copies the slice.
    "xla_gpu_enable_dynamic_slice_fusion": True,
}


class Batch(NamedTuple):
    rows: Real[Array | np.ndarray, "*step batch variable"]
    labels: Int[Array | np.ndarray, "*step batch"]
    weights: Float[Array | np.ndarray, "*step batch"] | None = None
    """With a mean of one over the data set."""


def weight_rows(values: Float[Array, " batch"], weights: Array | np.ndarray | None) -> Array:
    """Multiply log-likelihoods by `weights`. An impossible row of weight zero gives zero."""
    if weights is None:
        return values
    return jnp.where((weights > 0) | jnp.isnan(values), values, 0) * weights


class State(NamedTuple):
    """The parameters, in the form that the rule updates, and the rule's other arrays."""

    circuit: Circuit
    """It has no schema, so that column names never cause another compilation."""
    optimizer: list[Array]


class Cursor(NamedTuple):
    """The position of training within a stack of batches."""

    index: Int[Array | np.ndarray, ""]
    """The next batch."""
    has_underflow: Bool[Array | np.ndarray, ""]
    """Whether that batch has underflowed. No step changes the state while this is set."""
    log_likelihoods: Float[Array | np.ndarray, " step"]
    """The mean for each earlier batch, before its step."""


class Objective(eqx.Module):
    """A batch's mean log-likelihood. Each row counts under the output that its label selects."""

    semiring: Semiring
    """`SumProduct`, or one of its tiers, which gives NaN if any row underflows."""
    budget: MemoryBudget = eqx.field(static=True)

    def __call__(self, circuit: Circuit, batch: Batch) -> Float[Array, ""]:
        return compute_mean_log_likelihood(circuit, self, batch)

    @property
    def can_underflow(self) -> bool:
        return isinstance(self.semiring, ScaledSumProduct | ShiftedSumProduct)

    def with_fallback(self) -> "Objective":
        """Return the objective that selects its own tier, and has derivatives of every order."""
        if not isinstance(semiring := self.semiring, ScaledSumProduct | ShiftedSumProduct):
            return self
        return Objective(SumProduct(semiring.precision), self.budget)


@dispatch_on_model
def compute_mean_log_likelihood(
    circuit: Circuit, objective: Objective, batch: Batch
) -> Float[Array, ""]:
    query, rows = ValueQuery(objective.semiring), Rows(batch.rows)
    values = run_query(query, circuit, objective.budget, rows, training=True)
    is_label = batch.labels[:, None] == jnp.arange(circuit.outputs)
    values = values.reshape(is_label.shape)
    values = jnp.where(is_label | jnp.isnan(values), values, 0).sum(1)
    return weight_rows(values, batch.weights).sum() / is_label.sum()


class Rule(Protocol):
    """A training algorithm, as a pytree."""

    is_counting: ClassVar[bool]
    """Whether the state holds sum weights and categorical tables as `Counts`, not logits."""

    def create_state(self, circuit: Circuit) -> State: ...

    def apply_step(
        self, state: State, objective: Objective, batch: Batch
    ) -> tuple[State, Float[Array, ""]]:
        """Return the next state, and the batch's mean log-likelihood before the step."""
        ...

    def export_circuit(self, state: State) -> Circuit:
        """Return the circuit that `state` represents."""
        ...

    def unflatten_state(self, state: list[Array]) -> PyTree:
        """Return the optimizer's state as a pytree, in which some subtrees may be circuits."""
        ...


@jax.jit
def create_initial_state(rule: Rule, circuit: Circuit) -> State:
    """Return a state whose arrays are all new, so that they can be donated."""
    # A weak type would change in the first step, and the second call would compile again.
    state = jax.tree.map(
        lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), rule.create_state(circuit)
    )
    return _constrain_sharding(state)


def take_step(
    rule: Rule, state: State, objective: Objective, batches: Batch, cursor: Cursor
) -> tuple[State, Cursor]:
    """Take one step on the batch at `cursor`, unless that batch underflows."""
    batch = jax.tree.map(lambda array: array[cursor.index], batches)
    updated, log_likelihood = rule.apply_step(state, objective, batch)
    has_underflow = jnp.asarray(False)
    if objective.can_underflow:
        has_underflow = cursor.has_underflow | jnp.isnan(log_likelihood)
        updated = jax.tree.map(functools.partial(jnp.where, has_underflow), state, updated)
    log_likelihoods = jnp.asarray(cursor.log_likelihoods).at[cursor.index].set(log_likelihood)
    cursor = Cursor(cursor.index + ~has_underflow, has_underflow, log_likelihoods)
    return _constrain_sharding(updated), cursor


run_step = jax.jit(take_step, donate_argnames="state", compiler_options=GPU_COMPILER_OPTIONS)


@functools.partial(jax.jit, donate_argnames="state")
def run_steps(
    rule: Rule, state: State, objective: Objective, batches: Batch, cursor: Cursor, stop: int
) -> tuple[State, Cursor]:
    """Repeat `take_step` until `cursor` reaches `stop` or a batch underflows.

    XLA:CPU maps its working memory anew in every call, so there many steps should share one. On a
    GPU the loop's condition would synchronize with the host.
    """
    return lax.while_loop(
        lambda carry: (carry[1].index < stop) & ~carry[1].has_underflow,
        lambda carry: take_step(rule, carry[0], objective, batches, carry[1]),
        (state, cursor),
    )


def _constrain_sharding(state: State) -> State:
    """On a mesh, shard each optimizer array that has a parameter's shape like that parameter."""
    circuit, mesh = state.circuit, state.circuit.mesh
    if mesh is None:
        return state

    def constrain(spec: PartitionSpec, arrays: PyTree) -> PyTree:
        return lax.with_sharding_constraint(arrays, NamedSharding(mesh, spec))

    specs = get_weight_specs(circuit.plan)
    weights = tuple(map(constrain, specs, circuit.weights))
    # Moments are in the order of the parameters, which distinguishes equal shapes.
    layout = [(a.shape, s) for s, w in zip(specs, weights, strict=True) for a in jax.tree.leaves(w)]
    moments, offset = [], 0
    for array in state.optimizer:
        indices = (index % len(layout) for index in range(offset, offset + len(layout)))
        match = next((index for index in indices if layout[index][0] == array.shape), None)
        moments.append(constrain(PartitionSpec() if match is None else layout[match][1], array))
        offset = offset if match is None else match + 1
    return State(circuit.with_weights(weights), moments)
