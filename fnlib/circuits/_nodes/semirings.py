"""The semiring interface, and the semirings whose values are logarithms."""

import abc
import functools
import math
from collections.abc import Callable
from typing import ClassVar, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Complex, Float, Inexact, Real

from fnlib.circuits._nodes.discrete import Categorical
from fnlib.circuits._nodes.inputs import Input, Weights
from fnlib.circuits._nodes.log_tangents import counts_to_logits
from fnlib.circuits._nodes.logspace import (
    compute_log_normalizer,
    compute_max_shift,
    log,
    log_matmul,
    log_sum_exp,
    max_matmul,
)
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian

type Apply = Callable[["Semiring", Weights, Array], Array]

ATTACHED = "<attached>"
"""The key in a node's weights under which a query passes an additional array to that node."""
LOG_FACTOR = "<log factor>"
"""The key of a `(batch, unit)` array that is added to an input node's value."""
LOG_LIKELIHOOD = "<log likelihood>"
"""The key of the `(batch, state)` soft evidence from which a node's `LOG_FACTOR` was computed."""


class Semiring(eqx.Module):
    """Define the operations from which layers are composed.

    A layer passes its parameters as they are stored, and the semiring interprets them: as logits of
    weights that sum to one over the inputs or, in `Signed`, as the weights themselves.
    """

    zero: ClassVar[float] = -math.inf
    one: ClassVar[float] = 0.0
    zero_weight: ClassVar[float] = -math.inf

    @abc.abstractmethod
    def dense(
        self, x: Inexact[Array, "*any batch input"], weight: Float[Array, "*any input output"]
    ) -> Inexact[Array, "*any batch output"]:
        """Compute weighted sums over all units of `x`."""

    @abc.abstractmethod
    def mix(
        self, x: Inexact[Array, "arity batch unit"], weight: Float[Array, "arity unit"]
    ) -> Inexact[Array, "batch unit"]:
        """Compute weighted sums over the inputs, unit by unit."""

    def product(self, x: Inexact[Array, "arity batch unit"]) -> Inexact[Array, "batch unit"]:
        """Multiply the inputs, unit by unit."""
        return x.sum(0)

    def tucker(
        self, x: Inexact[Array, "arity batch unit"], weight: Float[Array, "unit**arity output"]
    ) -> Inexact[Array, "batch output"]:
        """Compute weighted sums over the Kronecker product of the inputs, in row-major order."""
        return self.dense(compute_outer_product(jnp.add, x), weight)

    def monarch(
        self,
        x: Inexact[Array, "batch p*q"],
        first: Float[Array, "p p*q"],
        second: Float[Array, "q p*q"],
    ) -> Inexact[Array, "batch p*q"]:
        """Arrange the units as a p x q grid. Sum within each column, and then within each row."""
        p, q = len(first), len(second)
        x = self.dense(
            x.reshape(-1, p, q).transpose(2, 0, 1), first.reshape(p, q, p).swapaxes(0, 1)
        )
        x = self.dense(x.transpose(2, 1, 0), second.reshape(q, p, q).swapaxes(0, 1))
        return x.swapaxes(0, 1).reshape(-1, p * q)

    def node(
        self, apply: Apply, weights: Weights, x: Inexact[Array, "arity batch unit"]
    ) -> Inexact[Array, "batch output"]:
        """Evaluate one node with its layer's `apply`."""
        return apply(self, weights, x)

    def input(
        self, family: Input, weights: Weights, x: Real[Array, " batch"]
    ) -> Inexact[Array, "batch unit"]:
        """Evaluate one input node. NaN in `x` marks an unobserved value."""
        weights, evidence = split_evidence(weights)
        value = self._evaluate_input(family, weights, x)
        return value + evidence[LOG_FACTOR] if evidence else value

    def _evaluate_input(self, family: Input, weights: Weights, x: Array) -> Array:
        if family.is_multivariate:
            return family.log_density(weights, x)
        if jnp.issubdtype(x.dtype, jnp.integer):
            return family.log_density(weights, x.astype(jnp.result_type(*weights.values())))
        missing_mask = jnp.isnan(x)
        density = family.log_density(weights, jnp.where(missing_mask, 0, x))
        return jnp.where(missing_mask[:, None], self.eliminate(family, weights), density)

    def eliminate(self, family: Input, weights: Weights) -> Float[Array, " unit"] | float:
        """Return the semiring's sum of an input node over all values of its variable."""
        return self.one


@final
class LinearSemiring(Semiring):
    """Plain probabilities and normalized weights, in which a layer of arity one is a linear map."""

    precision: lax.PrecisionLike = eqx.field(static=True)

    def dense(self, x: Array, weight: Array) -> Array:
        return jnp.matmul(x, weight, precision=self.precision)

    def mix(self, x: Array, weight: Array) -> Array:
        return (x * weight[:, None]).sum(0)

    def product(self, x: Array) -> Array:
        return functools.reduce(jnp.multiply, jnp.unstack(x))


class LogSumProduct(Semiring):
    """Sums of probabilities, term by term in the log domain. Nothing underflows."""

    is_counting: eqx.AbstractVar[bool]
    """Whether sum weights and categorical tables are `Counts`. Their normalizers are constants."""

    def dense(
        self, x: Float[Array, "*any batch input"], weight: Float[Array, "*any input output"]
    ) -> Float[Array, "*any batch output"]:
        return log_matmul(x, self._compute_log_weights(weight))

    def mix(
        self, x: Float[Array, "arity batch unit"], weight: Float[Array, "arity unit"]
    ) -> Float[Array, "batch unit"]:
        return log_sum_exp(x + self._compute_log_weights(weight)[:, None], 0)

    def input(
        self, family: Input, weights: Weights, x: Real[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        """An attached array of zeros is a probe: its cotangent is the node's flow."""
        weights, probe = split_attached(weights)
        if self.is_counting and isinstance(family, Categorical):
            weights = {"logits": counts_to_logits(weights["logits"])}
        value = super().input(family, weights, x)
        return value if probe is None else value + probe

    def _compute_log_weights(self, weight: Float[Array, "*any input output"]) -> Array:
        if not self.is_counting:
            return weight - compute_log_normalizer(weight)
        logits = counts_to_logits(weight)
        return logits - compute_log_normalizer(lax.stop_gradient(logits))


def _check_compute_dtype(compute_dtype: DTypeLike | None) -> np.dtype | None:
    if compute_dtype is None:
        return None
    if compute_dtype not in (jnp.bfloat16, jnp.float32, "bfloat16", "float32"):
        raise ValueError(
            f"`compute_dtype` must be jnp.bfloat16, jnp.float32 or None, got {compute_dtype!r}."
        )
    return jnp.dtype(compute_dtype)


@final
class SumProduct(LogSumProduct):
    """Compute probabilities, with unobserved variables summed out.

    Args:
        precision: The precision of matrix products, as in `jnp.matmul`.
        sparse: Has no effect: underflow is detected from the values at run time.
        compute_dtype: The dtype of activations and of the operands of matrix products, as in
            `log_prob`.

    Raises:
        ValueError: If `compute_dtype` is not bfloat16, float32 or None.
    """

    precision: lax.PrecisionLike = eqx.field(static=True, default="highest")
    sparse: bool = eqx.field(static=True, default=False)
    compute_dtype: np.dtype | None = eqx.field(
        static=True, default=None, converter=_check_compute_dtype
    )
    is_counting: bool = eqx.field(static=True, default=False, init=False, repr=False)


@final
class MaxProduct(Semiring):
    """Compute the probability of the best choice at every sum and every unobserved variable."""

    def dense(
        self, x: Float[Array, "*any batch input"], weight: Float[Array, "*any input output"]
    ) -> Float[Array, "*any batch output"]:
        return max_matmul(x, weight) - compute_log_normalizer(weight)

    def mix(
        self, x: Float[Array, "arity batch unit"], weight: Float[Array, "arity unit"]
    ) -> Float[Array, "batch unit"]:
        return (x + weight[:, None]).max(0) - compute_log_normalizer(weight)

    def eliminate(self, family: Input, weights: Weights) -> Float[Array, " unit"]:
        return family.log_peak(weights)

    def _evaluate_input(self, family: Input, weights: Weights, x: Array) -> Array:
        value = super()._evaluate_input(family, weights, x)
        is_multivariate = isinstance(family, MultivariateGaussian)
        return value + family.compute_log_peak(weights, x) if is_multivariate else value


@final
class Signed(Semiring):
    """Compute real values of either sign as complex logarithms, with the weights as stored."""

    zero_weight: ClassVar[float] = 0.0

    def dense(
        self, x: Complex[Array, "*any batch input"], weight: Float[Array, "*any input output"]
    ) -> Complex[Array, "*any batch output"]:
        shift = compute_max_shift(x.real, -1)
        sums = jnp.matmul(compute_signed_exp(x, shift), weight, precision="highest")
        return compute_signed_log(sums, shift)

    def mix(
        self, x: Complex[Array, "arity batch unit"], weight: Float[Array, "arity unit"]
    ) -> Complex[Array, "batch unit"]:
        shift = compute_max_shift(x.real, 0)
        return compute_signed_log((compute_signed_exp(x, shift) * weight[:, None]).sum(0), shift[0])

    def input(
        self, family: Input, weights: Weights, x: Real[Array, " batch"]
    ) -> Complex[Array, "batch unit"]:
        value = super().input(family, weights, x)
        return lax.complex(value, jnp.zeros_like(value))


def split_attached(weights: Weights) -> tuple[Weights, Array | None]:
    """Separate a node's parameters from the array attached to them, if there is one."""
    parameters = {name: array for name, array in weights.items() if name != ATTACHED}
    return parameters, weights.get(ATTACHED)


def split_evidence(weights: Weights) -> tuple[Weights, Weights]:
    """Separate an input node's parameters from its `LOG_FACTOR` and `LOG_LIKELIHOOD`."""
    evidence = {name: weights[name] for name in (LOG_FACTOR, LOG_LIKELIHOOD) if name in weights}
    return {name: array for name, array in weights.items() if name not in evidence}, evidence


def compute_outer_product(
    multiply: Callable[[Array, Array], Array], x: Inexact[Array, "arity batch unit"]
) -> Inexact[Array, "batch unit**arity"]:
    """Return each row's Kronecker product of the inputs under `multiply`."""

    def multiply_pair(left: Array, right: Array) -> Array:
        return lax.collapse(multiply(left[:, :, None], right[:, None, :]), 1)

    return functools.reduce(multiply_pair, jnp.unstack(x))


def compute_signed_exp(x: Complex[Array, "..."], shift: Float[Array, "..."]) -> Float[Array, "..."]:
    is_negative = jnp.round(lax.stop_gradient(x.imag) / math.pi) % 2
    return (1 - 2 * is_negative) * jnp.exp(x.real - shift)


def compute_signed_log(x: Float[Array, "..."], shift: Float[Array, "..."]) -> Complex[Array, "..."]:
    return lax.complex(log(jnp.abs(x)) + shift, math.pi * (x < 0).astype(x.dtype))
