"""Input families over the values 0, 1, 2, ..."""

import abc
import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import special

from fnlib._common import check_integer
from fnlib.circuits._nodes.inputs import Input, Shapes, Statistics, Weights
from fnlib.circuits._nodes.logspace import compute_log_normalizer, log_counts, softmax
from fnlib.circuits._nodes.lookup import lookup_rows, sum_by_index


@final
class Categorical(Input):
    """The values 0 to `categories - 1`, with probabilities `softmax(logits)`."""

    categories: int = eqx.field(static=True, converter=lambda n: check_integer("categories", n))

    @property
    def states(self) -> int:
        return self.categories

    def shapes(self, units: int) -> Shapes:
        return {"logits": (self.categories, units)}

    def log_density(
        self, weights: Weights, x: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        logits = weights["logits"]
        return lookup_rows(logits, x.astype(jnp.int32), logits.dtype) - compute_log_normalizer(
            logits
        )

    def mode(self, weights: Weights) -> Float[Array, " unit"]:
        return weights["logits"].argmax(0).astype(weights["logits"].dtype)

    def log_peak(self, weights: Weights) -> Float[Array, " unit"]:
        return weights["logits"].max(0) - compute_log_normalizer(weights["logits"])[0]

    def log_table(self, weights: Weights) -> Float[Array, "state unit"]:
        return weights["logits"] - compute_log_normalizer(weights["logits"])

    def statistics(
        self, weights: Weights, x: Float[Array, " batch"], flows: Float[Array, "batch unit"]
    ) -> Statistics:
        return {"counts": sum_by_index(flows, x.astype(jnp.int32), self.categories)}

    def expected_statistics(self, weights: Weights) -> Statistics:
        return {"counts": softmax(weights["logits"])}

    def maximise(
        self, weights: Weights, statistics: Statistics, smoothing: Float[Array, ""]
    ) -> Weights:
        return {"logits": log_counts(statistics["counts"] + smoothing, weights["logits"])}


@final
class BlockCategorical(Input):
    """Represent the values 0 to `categories - 1`, of which each unit emits only one block.

    Value `c` belongs to block `c % blocks`, and the units form `blocks` equal consecutive groups
    (Chiu and Rush, 2020). An observed step of an `HMM` then has `units // blocks` possible states,
    and only those are computed. Row `c // blocks` of `logits` holds the logits of value `c`.

    Args:
        categories: The number of values.
        blocks: The number of blocks, at most `categories`. It must divide the number of units.
    """

    categories: int = eqx.field(static=True, converter=lambda n: check_integer("categories", n))
    blocks: int = eqx.field(static=True, converter=lambda n: check_integer("blocks", n))

    def __check_init__(self) -> None:
        if self.blocks > self.categories:
            raise ValueError(
                f"`blocks` must be at most categories={self.categories}, got {self.blocks}."
            )

    @property
    def states(self) -> int:
        return self.categories

    def shapes(self, units: int) -> Shapes:
        if units % self.blocks:
            raise ValueError(f"`units` must be a multiple of blocks={self.blocks}, got {units}.")
        return {"logits": (-(-self.categories // self.blocks), units)}

    def compute_log_probabilities(self, weights: Weights) -> Float[Array, "row unit"]:
        """Normalize `logits`, without the entries of the last row that stand for no value."""
        logits = weights["logits"]
        values = np.arange(len(logits))[:, None] * self.blocks + self._get_unit_blocks(weights)
        logits = jnp.where(values < self.categories, logits, -jnp.inf)
        return logits - compute_log_normalizer(logits)

    def log_density(
        self, weights: Weights, x: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        table = self.compute_log_probabilities(weights)
        rows, blocks = jnp.divmod(x.astype(jnp.int32), self.blocks)
        is_emitted = blocks[:, None] == self._get_unit_blocks(weights)
        return jnp.where(is_emitted, lookup_rows(table, rows, table.dtype), -jnp.inf)

    def mode(self, weights: Weights) -> Float[Array, " unit"]:
        table = self.compute_log_probabilities(weights)
        return (table.argmax(0) * self.blocks + self._get_unit_blocks(weights)).astype(table.dtype)

    def log_peak(self, weights: Weights) -> Float[Array, " unit"]:
        return self.compute_log_probabilities(weights).max(0)

    def statistics(
        self, weights: Weights, x: Float[Array, " batch"], flows: Float[Array, "batch unit"]
    ) -> Statistics:
        rows, blocks = jnp.divmod(x.astype(jnp.int32), self.blocks)
        flows = jnp.where(blocks[:, None] == self._get_unit_blocks(weights), flows, 0)
        return {"counts": sum_by_index(flows, rows, len(weights["logits"]))}

    def expected_statistics(self, weights: Weights) -> Statistics:
        return {"counts": jnp.exp(self.compute_log_probabilities(weights))}

    def maximise(
        self, weights: Weights, statistics: Statistics, smoothing: Float[Array, ""]
    ) -> Weights:
        return {"logits": log_counts(statistics["counts"] + smoothing, weights["logits"])}

    def _get_unit_blocks(self, weights: Weights) -> Int[np.ndarray, " unit"]:
        return np.arange(self.blocks, dtype=np.int32).repeat(
            weights["logits"].shape[1] // self.blocks
        )


class _Trials(Input):
    """The number of successes in `states - 1` trials, each with probability `sigmoid(logit)`."""

    @property
    @abc.abstractmethod
    def states(self) -> int: ...

    def shapes(self, units: int) -> Shapes:
        return {"logit": (units,)}

    def log_density(
        self, weights: Weights, x: Float[Array, " batch"]
    ) -> Float[Array, "batch unit"]:
        logit, trials, x = weights["logit"], self.states - 1, x[:, None]
        log_success, log_failure = jax.nn.log_sigmoid(logit), jax.nn.log_sigmoid(-logit)
        if trials == 1:
            return jnp.where(x > 0, log_success, log_failure)
        # The terms of the usual formula are large and cancel. Loader's (2000) form subtracts a
        # deviance from each count's log-probability at its maximum-likelihood rate.
        successes = np.arange(trials + 1)
        one_side = special.xlogy(successes, successes / trials) - special.gammaln(successes + 1)
        max_log_probs = jnp.asarray(
            math.lgamma(trials + 1) + one_side + one_side[::-1], logit.dtype
        )
        deviance = _compute_deviance(x, trials, log_success) + _compute_deviance(
            trials - x, trials, log_failure
        )
        return max_log_probs[x.astype(jnp.int32)] - deviance

    def mode(self, weights: Weights) -> Float[Array, " unit"]:
        return jnp.minimum(
            jnp.floor(self.states * jax.nn.sigmoid(weights["logit"])), self.states - 1
        )

    def statistics(
        self, weights: Weights, x: Float[Array, " batch"], flows: Float[Array, "batch unit"]
    ) -> Statistics:
        outcomes = jnp.stack([x, self.states - 1 - x])
        return {"outcomes": jnp.matmul(outcomes, flows, precision="highest")}

    def expected_statistics(self, weights: Weights) -> Statistics:
        logits = jnp.stack([weights["logit"], -weights["logit"]])
        return {"outcomes": (self.states - 1) * jax.nn.sigmoid(logits)}

    def maximise(
        self, weights: Weights, statistics: Statistics, smoothing: Float[Array, ""]
    ) -> Weights:
        logits = jnp.stack([weights["logit"], -weights["logit"]])
        log_successes, log_failures = log_counts(statistics["outcomes"] + smoothing, logits)
        return {"logit": log_successes - log_failures}


def _compute_deviance(
    count: Float[Array, "batch 1"], trials: int, log_rate: Float[Array, " unit"]
) -> Float[Array, "batch unit"]:
    """Return `count * log(count / expected) + expected - count`."""
    log_ratio = log_rate - jnp.log(jnp.maximum(count, 1) / trials)
    per_count = jnp.expm1(log_ratio) - jnp.where(count > 0, log_ratio, -1)
    return jnp.maximum(count, 1) * per_count


@final
class Bernoulli(_Trials):
    """0 or 1, the latter with probability `sigmoid(logit)`."""

    @property
    def states(self) -> int:
        return 2


@final
class Binomial(_Trials):
    """0 to `trials` successes, each with probability `sigmoid(logit)`."""

    trials: int = eqx.field(static=True, converter=lambda n: check_integer("trials", n))

    @property
    def states(self) -> int:
        return self.trials + 1
