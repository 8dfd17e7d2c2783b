"""Expectation maximization, full-batch or stepwise (Cappé and Moulines, 2009).

Sum weights and categorical tables are held as running `Counts`, so a step takes no exponential or
logarithm of a parameter. Other input families keep their parameters. The running statistics of an
input unit are its expected statistics times a running mass, which is the only additional state.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.fold_plan import FoldPlan, InputStage, Stage
from fnlib.circuits._model.forward import pad_parameters, promote_to_float32
from fnlib.circuits._model.indexing import PADDING, take
from fnlib.circuits._nodes.discrete import Categorical
from fnlib.circuits._nodes.inputs import Input, Statistics, Weights
from fnlib.circuits._nodes.log_tangents import (
    Counts,
    counts_to_logits,
    logits_to_counts,
    sum_counts,
)
from fnlib.circuits._nodes.logspace import MIN_COUNT, compute_log_normalizer
from fnlib.circuits._training.counts import (
    StageCounts,
    compute_expected_counts,
    compute_prior_counts,
)
from fnlib.circuits._training.steps import PADDING_LABEL, Batch, Objective, State

type Schedule = Callable[[Int[Array, ""]], Any]


@dataclasses.dataclass(frozen=True)
class EM:
    """Train by expectation maximization. Pass an instance to `fit` as its `optimizer`.

    Each step moves the expected counts towards those of one batch, and sets every parameter to its
    maximum-likelihood value for them. With `batch_size=None` and no smoothing, the likelihood never
    decreases. A weight that is exactly zero stays zero.

    Args:
        step_size: The weight of a batch's counts, in (0, 1], or an optax schedule. The default
            decays from 0.5 to the batch's fraction of the data, and is 1 for a full batch.
        smoothing: The pseudocount of each category and each edge, relative to the entire data set.
        momentum: In [0, 1). If positive, the counts of sums and categorical inputs are a moving
            average over the batches with this decay. That takes another copy of the parameters.
        rescale_flows: Whether a unit's old parameters are weighted by its probability under the
            circuit, and not by its running count. With `momentum`, this is the Anemone optimizer
            (Liu et al., 2025). It is not available for an `HMM`.

    Raises:
        ValueError: If `step_size`, `smoothing` or `momentum` is out of range.
    """

    step_size: float | Schedule | None = None
    smoothing: float = 0.01
    momentum: float = dataclasses.field(default=0.0, kw_only=True)
    rescale_flows: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if callable(self.step_size):
            if not 0 <= (first := cast(Schedule, self.step_size)(jnp.asarray(0))) <= 1:
                raise ValueError(f"The schedule `step_size` must start in [0, 1], got {first}.")
        elif not (self.step_size is None or 0 < self.step_size <= 1):
            raise ValueError(f"`step_size` must be in (0, 1], got {self.step_size}.")
        if not 0 <= self.smoothing < math.inf:
            raise ValueError(f"`smoothing` must be finite and at least 0, got {self.smoothing}.")
        if not 0 <= self.momentum < 1:
            raise ValueError(f"`momentum` must be in [0, 1), got {self.momentum}.")


class EMRule(eqx.Module):
    """`EM` on one data set. Its settings are traced, so changing them compiles nothing."""

    schedule: jax.tree_util.Partial
    smoothing: float
    """The pseudocount per row of data."""
    batch_size: float
    mean_length: float
    """The number of times that a row uses a tied node: its number of steps."""
    momentum: float
    momentum_structure: Any = eqx.field(static=True)
    """The tree structure of the circuit if there is momentum, whose sums have it too."""
    rescales_flows: bool = eqx.field(static=True)
    is_counting: ClassVar[bool] = True

    def __init__(
        self, em: EM, row_count: int, batch_size: int, circuit: Circuit, mean_length: float = 1.0
    ) -> None:
        if em.rescale_flows and circuit.is_sequence_model:
            raise ValueError("`rescale_flows` must be False for an HMM, got True.")
        if callable(em.step_size):
            self.schedule = jax.tree_util.Partial(em.step_size)
        else:
            is_default = em.step_size is None
            first, last = (0.5, batch_size / row_count) if is_default else [em.step_size] * 2
            self.schedule = jax.tree_util.Partial(_decay_step_size, float(first), float(last))
        self.smoothing, self.batch_size = em.smoothing / row_count, float(batch_size)
        self.mean_length, self.rescales_flows = mean_length, bool(em.rescale_flows)
        self.momentum = float(em.momentum)
        self.momentum_structure = jax.tree.structure(circuit) if em.momentum else None

    def unflatten_state(self, state: list[Array]) -> PyTree:
        if self.momentum_structure is None:
            return state
        return [*state[:3], self.momentum_structure.unflatten(state[3:])]

    def create_state(self, circuit: Circuit) -> State:
        """Set the counts as if the data came from `circuit` and used all units equally."""
        plan, dtype = circuit.plan, promote_to_float32(circuit.dtype)

        def normalize(logits: Array) -> Counts:
            # A node with one unit is the root, which even a sequence uses only once.
            unit_mass = self.mean_length / logits.shape[-1] if logits.shape[-1] > 1 else 1
            log_mass = jnp.log(unit_mass).astype(dtype)
            return logits_to_counts(logits - compute_log_normalizer(logits) + log_mass)

        signatures = plan.network.nodes_by_signature
        unit_count = max(signature.units for signature in signatures if not signature.arity)
        shape = _get_leaf_indices(plan)[-1] + 1, unit_count
        masses = jnp.full(shape, self.mean_length / unit_count, dtype)
        counts, state = _map_counted_parameters(normalize, -math.inf, circuit), [0, masses]
        if self.momentum_structure is not None:
            state += [jnp.zeros((), dtype), *map(jnp.zeros_like, jax.tree.leaves(counts))]
        return State(counts, list(map(jnp.asarray, state)))

    def export_circuit(self, state: State) -> Circuit:
        return _convert_counts_to_logits(state.circuit)

    def apply_step(
        self, state: State, objective: Objective, batch: Batch
    ) -> tuple[State, Float[Array, ""]]:
        circuit = state.circuit
        step_index, masses, *averages = self.unflatten_state(state.optimizer)
        total, counts = compute_expected_counts(circuit, objective, batch)
        row_count = (batch.labels != PADDING_LABEL).sum().astype(total.dtype)
        if averages:
            counts, averages = self._apply_momentum(counts, row_count, *averages)
        old_counts: Any = list(circuit.weights)
        for index, stage in circuit.plan.input_stages.items():
            leaves, (_, new_mass) = _get_leaf_indices(circuit.plan)[stage.nodes], counts[index]
            old_counts[index] = None, masses[leaves, : new_mass.shape[-1]]
        if self.rescales_flows:
            log_probability, old_counts = compute_prior_counts(circuit, objective, batch)
            total = jnp.where(jnp.isnan(log_probability), jnp.nan, total)
        step_size = jnp.clip(self.schedule(step_index), 0, 1) * row_count / self.batch_size
        step_size = step_size.astype(total.dtype)
        blend = _Blend(1 - step_size, step_size / row_count, step_size * self.smoothing)
        weights = []
        stages = zip(circuit.plan.stages, circuit.weights, old_counts, counts, strict=True)
        for stage, stored, old, new in stages:
            if not isinstance(stage, InputStage):
                weights.append(jax.tree.map(blend.update_counts, stored, old, new))
                continue
            (_, mass), (statistics, new_mass) = old, new
            refit = functools.partial(_refit_input, stage.operation, blend)
            weights.append(_map_folds(refit, stage, 0, stored, mass, statistics))
            rows = masses.at[_get_leaf_indices(circuit.plan)[stage.nodes], : mass.shape[-1]]
            masses = rows.set(blend.interpolate(mass, new_mass), unique_indices=True)
        optimizer_state = jax.tree.leaves([step_index + 1, masses, *averages])
        return State(circuit.with_weights(weights), optimizer_state), total / row_count

    def _apply_momentum(
        self, counts: StageCounts, row_count: Array, row_sum: Array, sums: Circuit
    ) -> tuple[StageCounts, list[PyTree]]:
        """Return moving averages of `counts`, and the decaying sums of rows and counts behind them.

        The statistics of other families than `Categorical` are relative to the current parameters,
        so they cannot be summed over steps.
        """

        def add_counts(old: Array, new: Array) -> Array:
            return self.momentum * old + new

        row_sum = add_counts(row_sum, row_count)
        scale, averages, new_sums = row_count / row_sum, [], []
        for stage, old, new in zip(sums.plan.stages, sums.weights, counts, strict=True):
            if not isinstance(stage, InputStage):
                old = jax.tree.map(add_counts, old, new)
                new = jax.tree.map(lambda array: scale * array, old)
            elif isinstance(stage.operation, Categorical):
                add_node = functools.partial(jax.tree.map, add_counts)
                old = _map_folds(add_node, stage, 0, old, {"logits": new[0]["counts"]})
                pad = functools.partial(pad_parameters, stage, fill_value=0)
                table = scale * (jax.vmap(pad) if stage.nodes.ndim > 1 else pad)(old)["logits"]
                new = {"counts": table}, table.sum(-2)
            new_sums.append(old)
            averages.append(new)
        return tuple(averages), [row_sum, sums.with_weights(new_sums)]


def _map_counted_parameters(
    function: Callable[[Array], Array], fill_value: float, circuit: Circuit
) -> Circuit:
    """Apply `function` to each node's parameters that EM holds as counts, in at least float32.

    It sees padding as `fill_value`.
    """

    def map_stage(stage: Stage, stored: Weights) -> Weights:
        is_counted = isinstance(stage.operation, Categorical) or not isinstance(stage, InputStage)
        map_node = functools.partial(jax.tree.map, function if is_counted else lambda array: array)
        return _map_folds(map_node, stage, fill_value, stored) if stored else stored

    return circuit.with_weights(list(map(map_stage, circuit.plan.stages, circuit.weights)))


convert_logits_to_counts = jax.jit(functools.partial(_map_counted_parameters, logits_to_counts, 0))
_convert_counts_to_logits = jax.jit(functools.partial(_map_counted_parameters, counts_to_logits, 0))


class _Blend(NamedTuple):
    """The coefficients with which one step combines the running counts and a batch's counts."""

    old_weight: Float[Array, ""]
    new_weight: Float[Array, ""]
    smoothing: Float[Array, ""]

    def interpolate(self, old: Array, new: Array) -> Array:
        return self.old_weight * old + self.new_weight * new

    def update_counts(self, stored: Counts, old: Counts, new: Array) -> Counts:
        """Blend `old`, which is `stored` on some scale, with `new`, and retain exact zeros."""
        counts = self.interpolate(jnp.maximum(old, 0), new) + self.smoothing
        return jnp.where(stored == 0, 0, jnp.maximum(counts, MIN_COUNT))


def _refit_input(
    family: Input,
    blend: _Blend,
    weights: Weights,
    mass: Float[Array, " unit"],
    statistics: Statistics,
) -> Weights:
    if isinstance(family, Categorical):
        counts = weights["logits"]
        # A total is NaN only in the first step, where it equals the mass.
        old_scale = jnp.nan_to_num(mass / sum_counts(counts), nan=1)
        return {"logits": blend.update_counts(counts, old_scale * counts, statistics["counts"])}
    expected = family.expected_statistics(weights)
    pooled = {name: blend.interpolate(mass * expected[name], statistics[name]) for name in expected}
    return family.maximise(weights, pooled, blend.smoothing)


def _map_folds(
    function: Callable[..., Weights],
    stage: Stage,
    fill_value: float,
    stored: Weights,
    *arguments: PyTree,
) -> Weights:
    """Map `function` over a stage's nodes, whose parameters it sees padded with `fill_value`."""

    def map_patch(stored: Weights, *arguments: PyTree) -> Weights:
        weights = jax.vmap(function)(pad_parameters(stage, stored, fill_value), *arguments)
        for name, parameter in stage.parameters.items():
            if parameter.slots is not None:
                rows = jax.lax.collapse(weights[name], 0, 2)
                weights[name] = take(rows, np.flatnonzero(parameter.slots != PADDING))
        return weights

    return (jax.vmap(map_patch) if stage.nodes.ndim > 1 else map_patch)(stored, *arguments)


def _decay_step_size(first: float, last: float, step_index: Int[Array, ""]) -> Float[Array, ""]:
    return jnp.maximum(last, first * (1 + step_index / 100) ** -0.7)


def _get_leaf_indices(plan: FoldPlan) -> Int[np.ndarray, " node"]:
    """Return each input node's index among the input nodes."""
    return np.cumsum([not node.inputs for node in plan.network.nodes], dtype=np.int32) - 1
