"""The interface of an input family. An input node has many units, and usually one variable."""

import abc
from typing import ClassVar, NoReturn

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fnlib.circuits._nodes.logspace import compute_max_shift, log
from fnlib.jaxprs.boundary import create_float_range

Weights = dict[str, Float[Array, "..."]]
Statistics = dict[str, Float[Array, "... unit"]]
Shapes = dict[str, tuple[int, ...]]

# Data is stored as float32, which represents all integers up to this value.
MAX_STATE_COUNT = 2**24


class Input(eqx.Module):
    """Define a family of distributions over one variable. Its fields are hashable settings."""

    is_multivariate: ClassVar[bool] = False
    """Whether a node has several variables. Its `x` then has a leading axis, and may hold NaN."""

    @property
    @abc.abstractmethod
    def states(self) -> int | None:
        """The variable takes the values 0 to `states - 1`, or any real value if this is None."""

    @abc.abstractmethod
    def shapes(self, units: int) -> Shapes:
        """Return the shape of each parameter of one node."""

    @abc.abstractmethod
    def log_density(
        self, weights: Weights, x: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        """Return each unit's log-probability of valid values `x`."""

    @abc.abstractmethod
    def mode(self, weights: Weights) -> Float[Array, " unit"]:
        """Return each unit's most probable value."""

    def log_peak(self, weights: Weights) -> Float[Array, " unit"]:
        """Return each unit's log-probability of its own mode."""
        return jnp.diagonal(self.log_density(weights, self.mode(weights)))

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Return a parameter's value before training."""
        return rng.standard_normal(shape, np.float32)

    def log_table(self, weights: Weights) -> Float[Array, "state unit"]:
        """Return a discrete family's log-probability of each value."""
        return self.log_density(weights, self._create_support(weights))

    def quantile(
        self, weights: Weights, level: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        """Return a real family's inverse distribution function."""
        self._raise_not_implemented("quantile", "Sampling")

    def moments(self, weights: Weights) -> tuple[Float[Array, " unit"], Float[Array, " unit"]]:
        """Return a real family's means and variances."""
        self._raise_not_implemented("moments", "A mean")

    def interval_log_prob(
        self, weights: Weights, lower: Float[Array, " batch"], upper: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        """Return a real family's log-probability of each closed interval [`lower`, `upper`]."""
        self._raise_not_implemented("interval_log_prob", "An event probability or a quantile")

    def log_overlap(self, weights: Weights) -> Float[Array, "unit unit"]:
        """Return the logarithm of the integral of each product of two units."""
        if self.states is None:
            self._raise_not_implemented("log_overlap", "A squared circuit")
        table = self.log_table(weights)
        shift = compute_max_shift(table, 0)
        scaled = jnp.exp(table - shift)
        return log(jnp.matmul(scaled.T, scaled, precision="highest")) + shift + shift.T

    def statistics(
        self, weights: Weights, x: Float[Array, " batch"], flows: Float[Array, "batch unit"]
    ) -> Statistics:
        """Return the sufficient statistics of `x`, with `flows` as each unit's row weights."""
        self._raise_not_implemented("statistics", "EM")

    def expected_statistics(self, weights: Weights) -> Statistics:
        """Return the expectation of `statistics` for one row under each unit's distribution."""
        if self.states is None:
            self._raise_not_implemented("expected_statistics", "EM")
        return self.statistics(
            weights, self._create_support(weights), jnp.exp(self.log_table(weights))
        )

    def maximise(
        self, weights: Weights, statistics: Statistics, smoothing: Float[Array, ""]
    ) -> Weights:
        """Return the maximum-likelihood parameters, after `smoothing` is added to each count."""
        self._raise_not_implemented("maximise", "EM")

    def _create_support(self, weights: Weights) -> Float[Array, " state"]:
        return create_float_range(self.states or 0, jnp.result_type(*weights.values()))

    def _raise_not_implemented(self, method: str, purpose: str) -> NoReturn:
        raise NotImplementedError(f"{purpose} needs the method {type(self).__name__}.{method}.")

    def __check_init__(self) -> None:
        if self.states is not None and self.states > MAX_STATE_COUNT:
            raise ValueError(
                f"{type(self).__name__} must have at most {MAX_STATE_COUNT:,} values, "
                f"got {self.states:,}."
            )
