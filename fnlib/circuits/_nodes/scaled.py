"""The sum-product semiring on scaled probabilities: one logarithm per row and node.

A node's value is `values * exp(log_scale)`, with `values` in [0, 1]. Products and mixtures may
flush a unit to zero, which is an absolute error of at most the dtype's smallest normal number. Each
sum checks that its outputs are far above that error, and so restores full relative accuracy. An
output that fails the check becomes NaN, which propagates to the root of its row.
"""

import functools
from typing import NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Real

from fnlib.circuits._nodes.bilinear import contract_bilinear
from fnlib.circuits._nodes.discrete import Categorical
from fnlib.circuits._nodes.inputs import Input, Weights
from fnlib.circuits._nodes.log_tangents import (
    attach_tangent,
    normalize_counts,
    sum_counts,
    to_linear_tangent,
)
from fnlib.circuits._nodes.logspace import (
    compute_log_normalizer,
    compute_max_shift,
    log,
    softmax,
    sum_exponentials,
)
from fnlib.circuits._nodes.lookup import lookup_rows
from fnlib.circuits._nodes.semirings import (
    LinearSemiring,
    LogSumProduct,
    Semiring,
    compute_outer_product,
    split_attached,
)

_MAX_UNROLLED_ARITY = 8
# A sum over this many flushed inputs still has an error below one unit in the last place.
_UNDERFLOW_MARGIN = 128


class ScaledValues(NamedTuple):
    """The probabilities `values * exp(log_scale)`."""

    values: Float[Array, "*any batch unit"]
    """In [0, 1], with logarithmic tangents."""
    log_scale: Float[Array, "*any batch"]
    """A constant under differentiation."""

    def to_log(self) -> Float[Array, "*any batch unit"]:
        """Return log-probabilities, with NaN where `values` may have lost accuracy."""
        values = self.values.astype(self.log_scale.dtype)
        log_values = jnp.log(mask_underflow(lax.stop_gradient(values)))
        return attach_tangent(log_values + self.log_scale[..., None], values)


def mask_underflow(sums: Float[Array, "..."]) -> Float[Array, "..."]:
    """Replace with NaN each sum so small that flushed terms could exceed its rounding error."""
    limits = jnp.finfo(sums.dtype)
    return jnp.where(sums >= _UNDERFLOW_MARGIN * limits.tiny / limits.eps, sums, jnp.nan)


def compute_row_max(values: Float[Array, "*any unit"]) -> Float[Array, "*any"]:
    """Return each row's largest value as a constant, in at least float32."""
    return _widen_constant(values).max(-1)


def rescale_sums(
    sums: Float[Array, "*any unit"], row_max: Float[Array, "*any"]
) -> Float[Array, "*any unit"]:
    """Check weighted averages of some inputs, and divide them by the largest of those inputs."""
    return mask_underflow(_widen_constant(sums)) * (1 / row_max)[..., None]


def _widen_constant(values: Array) -> Array:
    return lax.stop_gradient(values).astype(jnp.promote_types(values.dtype, jnp.float32))


@final
class TermwiseSumProduct(LogSumProduct):
    """`SumProduct` for either form of the parameters."""

    is_counting: bool = eqx.field(static=True)


@final
class ScaledSumProduct(Semiring):
    """Sums of probabilities whose operands and results are `ScaledValues`, not arrays."""

    precision: lax.PrecisionLike = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)
    """The dtype of activations, flows and the operands of matrix products."""
    is_counting: bool = eqx.field(static=True)
    is_reverse_only: bool = eqx.field(static=True)
    """Whether the only derivative taken is one VJP, which permits a hand-written flow pass."""

    def from_log(self, x: Float[Array, "*any batch unit"]) -> ScaledValues:
        shift = compute_max_shift(x, -1)
        values = jnp.exp(lax.stop_gradient(x) - shift).astype(self.dtype)
        return ScaledValues(attach_tangent(values, x), shift[..., 0])

    def normalize_weights(
        self, weight: Float[Array, "*any input output"]
    ) -> Float[Array, "*any input output"]:
        """Return weights that sum to one over the inputs, with ordinary tangents."""
        if self.is_counting:
            return to_linear_tangent(normalize_counts(weight, sum_counts(weight)))
        return softmax(weight)

    def dense(self, x: ScaledValues, weight: Array) -> ScaledValues:  # ty: ignore[incompatible-method-override]
        # Normalize the weights or the result, whichever is smaller.
        if self.is_counting or weight.shape[-2] <= x.values.shape[-2]:
            matrix, totals = self.normalize_weights(weight), jnp.ones((), weight.dtype)
        else:
            matrix = jnp.exp(weight - compute_max_shift(weight, -2))
            totals = sum_exponentials(matrix)
        operands = to_linear_tangent(x.values), matrix.astype(self.dtype)
        sums, row_max = jnp.matmul(*operands, precision=self.precision), compute_row_max(x.values)
        values = rescale_sums(lax.stop_gradient(sums * (1 / totals)), row_max)
        values = attach_tangent(values.astype(self.dtype), log(sums) - log(totals))
        log_scale = jnp.broadcast_to(x.log_scale + jnp.log(row_max), values.shape[:-1])
        return ScaledValues(values, log_scale)

    def tucker(self, x: ScaledValues, weight: Array) -> ScaledValues:  # ty: ignore[incompatible-method-override]
        if len(x.values) == 1:
            return self.dense(self.product(x), weight)
        factors, row_max = to_linear_tangent(x.values), compute_row_max(x.values).prod(0)
        left = compute_outer_product(jnp.multiply, factors[:-1])
        matrix = self.normalize_weights(weight).astype(self.dtype)
        sums = contract_bilinear(left, factors[-1], matrix, self.precision)
        values = attach_tangent(rescale_sums(sums, row_max).astype(self.dtype), log(sums))
        return ScaledValues(values, x.log_scale.sum(0) + jnp.log(row_max))

    def monarch(self, x: ScaledValues, first: Array, second: Array) -> ScaledValues:  # ty: ignore[incompatible-method-override]
        # Weights are at most one, so the final check also covers terms that the first sum flushes.
        matrices = (self.normalize_weights(weight).astype(self.dtype) for weight in (first, second))
        sums = LinearSemiring(self.precision).monarch(to_linear_tangent(x.values), *matrices)
        row_max = compute_row_max(x.values)
        values = attach_tangent(rescale_sums(sums, row_max).astype(self.dtype), log(sums))
        return ScaledValues(values, x.log_scale + jnp.log(row_max))

    def product(self, x: ScaledValues) -> ScaledValues:  # ty: ignore[incompatible-method-override]
        factors = _widen_constant(x.values)
        if len(factors) <= _MAX_UNROLLED_ARITY:
            values = functools.reduce(jnp.multiply, jnp.unstack(factors))
        else:
            values = factors.prod(0)
        values = attach_tangent(values.astype(self.dtype), x.values.sum(0))
        return ScaledValues(values, x.log_scale.sum(0))

    def mix(self, x: ScaledValues, weight: Array) -> ScaledValues:  # ty: ignore[incompatible-method-override]
        shift = compute_max_shift(x.log_scale, 0)
        factors = jnp.exp(x.log_scale - shift)[..., None] * self.normalize_weights(weight)[:, None]
        sums = (to_linear_tangent(x.values) * factors).sum(0)
        return ScaledValues(attach_tangent(sums.astype(self.dtype), log(sums)), shift[0])

    def input(  # ty: ignore[incompatible-method-override]
        self, family: Input, weights: Weights, x: Real[Array, " batch"]
    ) -> ScaledValues:
        if not isinstance(family, Categorical):
            return self.from_log(TermwiseSumProduct(self.is_counting).input(family, weights, x))
        weights, probe = split_attached(weights)
        table, missing_mask = weights["logits"], jnp.isnan(x)
        rows = lookup_rows(table, jnp.where(missing_mask, 0, x).astype(jnp.int32), self.dtype)
        log_scale = jnp.zeros(x.shape, table.dtype)
        if self.is_counting:
            values = normalize_counts(rows, sum_counts(table))
        else:
            normalizer = compute_log_normalizer(table, False)
            # Rows in which `x` is missing must fail too, or their gradient alone would be NaN.
            log_scale = jnp.where(jnp.isnan(normalizer).any(), jnp.nan, log_scale)
            log_values = rows - normalizer
            values = attach_tangent(jnp.exp(lax.stop_gradient(log_values)), log_values)
        if not jnp.issubdtype(x.dtype, jnp.integer):
            values = jnp.where(missing_mask[:, None], 1, values)
        values = values.astype(self.dtype)
        if probe is not None:
            values = attach_tangent(values, values + probe)
        return ScaledValues(values, log_scale)


@final
class ShiftedSumProduct(LogSumProduct):
    """The log domain, with each dense sum computed on scaled probabilities.

    Products cannot underflow here. A sum returns NaN only if its weights span too wide a range.
    """

    precision: lax.PrecisionLike = eqx.field(static=True)
    is_counting: bool = eqx.field(static=True)

    def dense(self, x: Array, weight: Array) -> Array:
        semiring = self._create_scaled_semiring(x.dtype)
        return semiring.dense(semiring.from_log(x), weight).to_log()

    def tucker(self, x: Array, weight: Array) -> Array:
        semiring = self._create_scaled_semiring(x.dtype)
        return semiring.tucker(semiring.from_log(x), weight).to_log()

    def _create_scaled_semiring(self, dtype: np.dtype) -> ScaledSumProduct:
        return ScaledSumProduct(self.precision, dtype, self.is_counting, is_reverse_only=False)
