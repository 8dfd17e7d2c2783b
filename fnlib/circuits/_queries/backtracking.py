"""Backtracking: a semiring whose backward pass follows one random or best path from the root.

Instead of a gradient, each node receives a one-hot vector of its chosen unit, or zeros if it is not
on the path. A product forwards that vector, a sum chooses one input, and an input node emits a
value for its variable. Sampling thus works on folded circuits and for any layer.
"""

import functools
import math
from collections.abc import Callable
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.flows import attach_arrays
from fnlib.circuits._model.fold_plan import FoldPlan, InputStage, Stage
from fnlib.circuits._model.forward import run_forward_pass
from fnlib.circuits._model.layer_graph import LayerGraph, NodeSignature
from fnlib.circuits._model.sharding import get_local_shard, sum_over_shards, zero_replicas
from fnlib.circuits._nodes.inputs import Input, Weights
from fnlib.circuits._nodes.layers import Layer
from fnlib.circuits._nodes.logspace import compute_max_shift, log_sum_exp
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian
from fnlib.circuits._nodes.semirings import (
    LOG_LIKELIHOOD,
    Apply,
    Semiring,
    compute_outer_product,
    split_attached,
    split_evidence,
)
from fnlib.circuits._queries.inverse_cdf import sample_from_columns, sample_index
from fnlib.jaxprs.boundary import create_float_range

Uniforms = Float[Array, "*any batch"] | None
"""Uniform random numbers, or None to choose the maximum."""


def choose_states(
    circuit: Circuit,
    upward: Semiring,
    x: Float[Array, "batch variable"],
    log_prior: Float[Array, "batch output"],
    keys: PRNGKeyArray | None,
    tile: int,
) -> tuple[Float[Array, " batch"], Float[Array, "batch variable"]]:
    """Return each row's value in `upward` and a state: sampled with `keys`, or else the best."""
    plan, weights, root_uniform = circuit.plan, circuit.weights, None
    if keys is not None:
        indices, count = _compute_uniform_indices(plan)
        min_uniform = jnp.finfo(x.dtype).epsneg
        noise = jax.vmap(lambda k: jax.random.uniform(k, (count + 1,), x.dtype), out_axes=1)(keys)
        noise = jnp.maximum(noise, min_uniform)  # A real variable's quantile at zero is infinite.
        root_uniform = noise[count]
        weights = attach_arrays(
            weights, lambda i: noise[get_local_shard(indices[i], plan.stages[i].sharded)]
        )
    values, backtrack = jax.vjp(
        lambda x: run_forward_pass(plan, weights, BacktrackingSemiring(upward), x, tile), x
    )
    values += log_prior
    (chosen,) = backtrack(
        zero_replicas(plan, _to_one_hot(_choose_index(values, root_uniform), values))
    )
    return log_sum_exp(values, 1), sum_over_shards(plan, chosen)


class UniformStream:
    """Yields a node's uniform numbers in order. Without any, it only counts the requests."""

    def __init__(self, numbers: Float[Array, "draw batch"] | None) -> None:
        self.numbers, self.offset = numbers, 0

    def take(self, shape: tuple[int, ...]) -> Uniforms:
        start, self.offset = self.offset, self.offset + math.prod(shape[:-1])
        return None if self.numbers is None else self.numbers[start : self.offset].reshape(shape)


@final
class BacktrackingSemiring(Semiring):
    """Computes the values of `upward`, and chooses in proportion to them in the backward pass."""

    upward: Semiring
    noise: UniformStream | None = None

    def node(self, apply: Apply, weights: Weights, x: Array) -> Array:
        weights, numbers = split_attached(weights)
        return apply(BacktrackingSemiring(self.upward, UniformStream(numbers)), weights, x)

    def dense(self, x: Array, weight: Array) -> Array:
        value = self.upward.dense(lax.stop_gradient(x), weight)
        return self._attach_choice(_backtrack_dense, value, x, weight)

    def mix(self, x: Array, weight: Array) -> Array:
        return self._attach_choice(
            _backtrack_mix, self.upward.mix(lax.stop_gradient(x), weight), x, weight
        )

    def tucker(self, x: Array, weight: Array) -> Array:
        value = self.upward.tucker(lax.stop_gradient(x), weight)
        return self._attach_choice(_backtrack_tucker, value, x, weight)

    def input(self, family: Input, weights: Weights, x: Float[Array, " batch"]) -> Array:
        weights, uniforms = split_attached(weights)
        value = self.upward.input(family, weights, lax.stop_gradient(x))
        return _route_choice(
            functools.partial(_backtrack_input, family), value, x, weights, uniforms
        )

    def _attach_choice(
        self, backtrack: Callable[..., Array], value: Array, x: Array, weight: Array
    ) -> Array:
        assert self.noise is not None
        return _route_choice(backtrack, value, x, weight, self.noise.take(value.shape[:-1]))


@final
class Prior(Semiring):
    """The upward pass when nothing is observed. Every unit is normalized, so its value is one."""

    def dense(self, x: Array, weight: Array) -> Array:
        return _create_ones(x[..., :1] + weight[..., :1, :])

    def mix(self, x: Array, weight: Array) -> Array:
        return _create_ones(x[0])

    def input(self, family: Input, weights: Weights, x: Array) -> Array:
        return _create_ones(super().input(family, weights, x))


def _create_ones(like: Array) -> Array:
    # Under `vmap`, `zeros_like` would give all folds one value, and so the sum of their choices.
    return jnp.where(False, like, Prior.one)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _route_choice(
    backtrack: Callable[..., Array],
    value: Array,
    x: Array,
    weights: Array | Weights,
    uniforms: Uniforms,
) -> Array:
    """`value`, whose cotangent reaches `x` as `backtrack(cotangent, x, weights, uniforms)`."""
    return value


_route_choice.defvjp(
    lambda backtrack, value, *residuals: (value, residuals),
    lambda backtrack, residuals, chosen: (None, backtrack(chosen, *residuals), None, None),
)


def _backtrack_dense(chosen: Array, x: Array, weight: Array, uniforms: Uniforms) -> Array:
    batch_shape = chosen.shape[:-2]
    columns = jnp.broadcast_to(weight.mT, (*batch_shape, *weight.mT.shape[-2:]))
    take = jnp.vectorize(_gather_rows, signature="(o,i),(b)->(b,i)")
    scores = x + take(columns, _get_hot_index(chosen))
    return _sum_to(
        x.shape, _to_one_hot(_choose_index(scores, uniforms), scores) * _get_path_mask(chosen)
    )


def _backtrack_mix(chosen: Array, x: Array, weight: Array, uniforms: Uniforms) -> Array:
    scores = jnp.where(chosen > 0, x + weight[:, None], -jnp.inf).max(-1).T
    return _to_one_hot(_choose_index(scores, uniforms), scores).T[..., None] * chosen


def _backtrack_tucker(chosen: Array, x: Array, weight: Array, uniforms: Uniforms) -> Array:
    product = _choose_index(
        compute_outer_product(jnp.add, x) + _gather_rows(weight.T, _get_hot_index(chosen)), uniforms
    )
    units = jnp.stack(jnp.unravel_index(product, (x.shape[-1],) * len(x)))
    return _to_one_hot(units, x) * _get_path_mask(chosen)


def _backtrack_input(
    family: Input, chosen: Array, x: Array, weights: Weights, uniforms: Uniforms
) -> Array:
    unit, (weights, evidence) = _get_hot_index(chosen), split_evidence(weights)
    if isinstance(family, MultivariateGaussian):
        value = family.complete_rows(weights, x, unit, uniforms)
    elif evidence:
        scores = family.log_table(weights).T[unit] + evidence[LOG_LIKELIHOOD]
        value = _choose_index(scores, None if uniforms is None else uniforms[0])
    elif uniforms is None:
        value = family.mode(weights)[unit]
    elif family.states is None:
        value = jnp.take_along_axis(family.quantile(weights, uniforms[0]), unit[:, None], 1)[:, 0]
    else:
        value = sample_from_columns(jnp.exp(family.log_table(weights)), unit, uniforms)
    return jnp.where(_get_path_mask(chosen)[:, 0] > 0, value, 0).astype(x.dtype)


def _choose_index(scores: Float[Array, "*any choice"], uniforms: Uniforms) -> Int[Array, "*any"]:
    if uniforms is not None:
        return sample_index(jnp.exp(scores - compute_max_shift(scores, -1)), uniforms)
    return _get_hot_index((scores == scores.max(-1, keepdims=True)).astype(scores.dtype))


def _get_hot_index(chosen: Float[Array, "*any unit"]) -> Int[Array, "*any"]:
    return (chosen * create_float_range(chosen.shape[-1], chosen.dtype)).max(-1).astype(jnp.int32)


def _get_path_mask(chosen: Float[Array, "*any unit"]) -> Float[Array, "*any 1"]:
    return chosen.max(-1, keepdims=True)


def _to_one_hot(index: Int[Array, "*any"], like: Float[Array, "*any choice"]) -> Array:
    return jax.nn.one_hot(index, like.shape[-1], dtype=like.dtype)


def _gather_rows(table: Float[Array, "row column"], index: Int[Array, " batch"]) -> Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _sum_to(shape: tuple[int, ...], array: Array) -> Array:
    """Apply the transpose of a broadcast from `shape`."""
    like = jax.ShapeDtypeStruct(shape, array.dtype)
    return jax.linear_transpose(lambda x: jnp.broadcast_to(x, array.shape), like)(array)[0]


def _compute_uniform_indices(
    plan: FoldPlan,
) -> tuple[list[Int[np.ndarray, "*patch fold draw"]], int]:
    """Return each node's indices into a row's uniform numbers, independently of the folding."""
    draws = [_count_draws(plan, stage) for stage in plan.stages]
    counts = np.zeros(len(plan.network.nodes), int)
    for stage, count in zip(plan.stages, draws, strict=True):
        counts[stage.nodes] = count
    starts = np.cumsum(counts) - counts
    pairs = zip(plan.stages, draws, strict=True)
    return [starts[s.nodes][..., None] + np.arange(count) for s, count in pairs], int(counts.sum())


def _count_draws(plan: FoldPlan, stage: Stage) -> int:
    if isinstance(stage, InputStage):
        if isinstance(stage.operation, MultivariateGaussian):
            return 2 * len(stage.operation.marginals)
        return 1 if stage.operation.states is None else 2
    signature = plan.network.nodes[stage.nodes.flat[0]].signature
    return count_layer_draws(plan.network, signature._replace(arity=stage.wiring.slots.shape[1]))


def count_layer_draws(network: LayerGraph, signature: NodeSignature) -> int:
    """Return the number of uniform numbers that one node of a layer uses per row."""
    layer, noise = network.operations[signature.operation], UniformStream(None)
    assert isinstance(layer, Layer)
    shapes = network.get_shapes(signature)
    weights = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    x = jax.ShapeDtypeStruct((signature.arity, 1, signature.input_units), np.float32)
    jax.eval_shape(functools.partial(layer.apply, BacktrackingSemiring(Prior(), noise)), weights, x)
    return noise.offset
