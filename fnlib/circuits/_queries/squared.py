"""Squared circuits (Loconte et al., 2024): p(x) = c(x)² / Z, where c has signed weights."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Complex, Float, Real
from scipy import special

from fnlib.circuits._data.encoding import compute_dtype
from fnlib.circuits._graphs.regions import format_scope
from fnlib.circuits._model.circuit import Circuit, check_monotone
from fnlib.circuits._model.fold_plan import FoldPlan
from fnlib.circuits._model.forward import run_forward_pass
from fnlib.circuits._model.sharding import sum_over_shards
from fnlib.circuits._nodes.inputs import Input, Weights
from fnlib.circuits._nodes.layers import Layer
from fnlib.circuits._nodes.semirings import (
    LinearSemiring,
    Semiring,
    Signed,
    compute_signed_exp,
    compute_signed_log,
)

# If no weight is smaller than this, the terms that underflow in `Signed.dense` are negligible.
_MIN_SAFE_WEIGHT = 1e-20
# Bounds the derivative with respect to a zero weight, which can exceed the floating-point range.
_MAX_LOG_DERIVATIVE = 20.0


def square(circuit: Circuit) -> Circuit:
    """Return the distribution that is proportional to the square of `circuit`'s.

    The result's sum parameters are the weights themselves, rounded to the circuit's dtype, and not
    logits. Gradient training can make them negative, which subtracts probability mass.

    Args:
        circuit: A monotone circuit in which every region has one partition.

    Returns:
        The squared circuit, which is normalized for any weights.

    Raises:
        ValueError: If a region has several partitions, which makes the normalizer intractable.
    """
    check_monotone(circuit, "square")
    graph, network = circuit.graph, circuit.plan.network
    for index, region in enumerate(graph.regions):
        if len(region.partitions) > 1:
            raise ValueError(
                f"square requires one partition per region, but region "
                f"{format_scope(graph.scope(index))} has {len(region.partitions)}. Build the "
                "circuit on a tree."
            )
    if any(len(node.variables) > 1 for node in network.nodes):
        raise ValueError("square requires univariate inputs, but circuit has a multivariate one.")
    weights = circuit.node_weights()
    for node, arrays in zip(network.nodes, weights, strict=True):
        if isinstance(network.operations[node.signature.operation], Layer):
            for name, logits in arrays.items():
                arrays[name] = special.softmax(logits.astype(np.float64), -2)
    return dataclasses.replace(circuit, squared=True).with_node_weights(weights)


def compute_squared_log_prob(
    circuit: Circuit, x: Real[Array, "batch variable"], tile: int
) -> Float[Array, "batch output"]:
    """Return each row's normalized log-probability, with its NaN entries integrated out."""
    plan, weights = circuit.plan, circuit.weights

    def compute_joint(semiring: Semiring, tile: int, x: Array) -> Array:
        return 2 * run_forward_pass(plan, weights, semiring, x, tile).real

    def compute_marginal(x: Array) -> Array:
        # Each value is a matrix, so one patch at a time already fills the cache.
        return run_forward_pass(plan, weights, Gram(), x, 1).real[:, :: circuit.outputs + 1]

    values = lax.cond(
        _has_unsafe_weight(circuit),
        jax.checkpoint(functools.partial(compute_joint, ExactSigned(), 1)),
        functools.partial(compute_joint, Signed(), tile),
        x,
    )
    if not jnp.issubdtype(x.dtype, jnp.integer):
        # Complete rows never take the marginal's value, which rounds differently.
        is_incomplete = jnp.isnan(x).any(1, keepdims=True)
        marginals = lax.cond(
            is_incomplete.any(),
            compute_marginal,
            lambda x: jnp.zeros_like(values),
            jnp.where(is_incomplete, x, jnp.nan),
        )
        values = jnp.where(is_incomplete, marginals, values)
    return values - compute_marginal(jnp.full((1, x.shape[1]), jnp.nan, compute_dtype(circuit)))


def estimate_squared_width(plan: FoldPlan) -> int:
    """Estimate the number of elements in the Gram matrices of one row."""
    unit_count = max(signature.units for signature in plan.network.nodes_by_signature)
    return 2 * unit_count * (plan.top.activations + (plan.patch.activations if plan.patch else 0))


class SquaredSemiring(Semiring):
    """The base of the semirings for squared circuits, which have no mixing layers."""

    def mix(self, x: Array, weight: Array) -> Array:
        raise ValueError("A circuit with a mixing layer cannot be squared.")


@final
class ExactSigned(SquaredSemiring):
    """`Signed` with a separate scale for each output, so that zero weights cause no underflow."""

    def dense(
        self, x: Complex[Array, "*any batch input"], weight: Float[Array, "*any input output"]
    ) -> Complex[Array, "*any batch output"]:
        log_scales = lax.stop_gradient(x.real)
        scaled_weight, shift = _scale_weight(weight, log_scales)
        signs = compute_signed_exp(x, _replace_infinities(log_scales))
        return compute_signed_log((signs[..., None] * scaled_weight).sum(-2), shift)

    def input(
        self, family: Input, weights: Weights, x: Real[Array, " batch"]
    ) -> Complex[Array, "batch unit"]:
        return Signed().input(family, weights, x)


@final
class Gram(SquaredSemiring):
    """The integrals of all products of two units of a node, as flat matrices of signed values.

    Sums factor each matrix into its diagonal, which stays in the log domain, and correlations of
    magnitude at most 1. So units whose scales differ by any amount do not underflow.
    """

    def dense(
        self, x: Complex[Array, "*any batch input**2"], weight: Float[Array, "*any input output"]
    ) -> Complex[Array, "*any batch output**2"]:
        return _sum_gram_products([x], weight)

    def monarch(self, x: Complex[Array, "batch unit**2"], first: Array, second: Array) -> Array:
        identity = jnp.eye(first.shape[1], dtype=first.dtype)
        return self.dense(x, LinearSemiring("highest").monarch(identity, first, second))

    def tucker(
        self, x: Complex[Array, "arity batch unit**2"], weight: Float[Array, "unit**arity output"]
    ) -> Complex[Array, "batch output**2"]:
        return _sum_gram_products(jnp.unstack(x), weight)

    def input(
        self, family: Input, weights: Weights, x: Real[Array, " batch"]
    ) -> Complex[Array, "batch unit**2"]:
        log_density = Signed().input(family, weights, x).real
        log_products = _add_pairs(log_density, log_density)
        value = jnp.where(jnp.isnan(x)[:, None], family.log_overlap(weights).ravel(), log_products)
        return lax.complex(value, jnp.zeros_like(value))


def _sum_gram_products(
    grams: Sequence[Complex[Array, "*any batch unit**2"]], weight: Float[Array, "*any input output"]
) -> Complex[Array, "*any batch output**2"]:
    """Compute `weight.T @ kron(*grams) @ weight` without materializing the Kronecker product."""
    *batch_shape, pair_count = grams[0].shape
    unit_count = math.isqrt(pair_count)
    log_norms = [lax.stop_gradient(gram.real[..., :: unit_count + 1]) / 2 for gram in grams]
    scaled_weight, shift = _scale_weight(weight, functools.reduce(_add_pairs, log_norms))
    product = scaled_weight
    for index, (gram, log_norm) in enumerate(zip(grams, log_norms, strict=True)):
        finite_norm = _replace_infinities(log_norm)
        # Cancellation can shrink a diagonal entry below the Cauchy-Schwarz bound.
        log_bound = jnp.maximum(
            _add_pairs(finite_norm, finite_norm), lax.stop_gradient(gram.real) - 1
        )
        correlation = compute_signed_exp(gram, log_bound)
        product = jnp.einsum(
            "...ij,...ljr->...lir",
            correlation.reshape(*batch_shape, unit_count, unit_count),
            product.reshape(*batch_shape, unit_count**index, unit_count, -1),
            precision="highest",
        )
    product = product.reshape(scaled_weight.shape)
    gram = jnp.einsum("...io,...ip->...op", scaled_weight, product, precision="highest")
    return compute_signed_log(lax.collapse(gram, gram.ndim - 2), _add_pairs(shift, shift))


def _scale_weight(
    weight: Float[Array, "*any input output"], log_scales: Float[Array, "*any batch input"]
) -> tuple[Float[Array, "*any batch input output"], Float[Array, "*any batch output"]]:
    """Factor `weight * exp(log_scales)` into entries of magnitude at most 1 and `exp(shift)`."""
    weight, log_scales = weight[..., None, :, :], log_scales[..., None]
    magnitude = jnp.abs(lax.stop_gradient(weight))
    is_zero = magnitude < jnp.finfo(weight.dtype).tiny
    log_terms = jnp.where(is_zero, -jnp.inf, log_scales + jnp.log(magnitude))
    shift = _replace_infinities(log_terms.max(-2, keepdims=True))
    max_exponent = jnp.where(
        is_zero, _MAX_LOG_DERIVATIVE, math.log(jnp.finfo(weight.dtype).max) - 1
    )
    return weight * jnp.exp(jnp.minimum(log_scales - shift, max_exponent)), shift.squeeze(-2)


def _add_pairs(
    left: Float[Array, "*any left"], right: Float[Array, "*any right"]
) -> Float[Array, "*any left*right"]:
    return lax.collapse(left[..., :, None] + right[..., None, :], left.ndim - 1)


def _replace_infinities(log_scales: Float[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(log_scales == -jnp.inf, 0, log_scales)


def _has_unsafe_weight(circuit: Circuit) -> Bool[Array, ""]:
    count = sum(
        (jnp.abs(weight) < _MIN_SAFE_WEIGHT).any().astype(jnp.int32)
        for stage, weights in zip(circuit.plan.stages, circuit.weights, strict=True)
        if isinstance(stage.operation, Layer)
        for weight in weights.values()
    )
    # All devices must take the same branch, because the forward pass has collectives.
    return sum_over_shards(circuit.plan, count) > 0
