"""Conditional probabilities of some variables given others, and of the class."""

from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from fnlib.circuits._data.containers import Data, broadcast_batch_shapes, is_traced, to_mask
from fnlib.circuits._data.encoding import compute_dtype, compute_outlier_log_prob
from fnlib.circuits._model.circuit import Circuit, check_circuit
from fnlib.circuits._model.hmm import dispatch_on_model
from fnlib.circuits._model.sharding import ignore_ambient_mesh
from fnlib.circuits._nodes.logspace import compute_max_shift, log_sum_exp
from fnlib.circuits._nodes.semirings import SumProduct
from fnlib.circuits._queries.batching import Query, Rows
from fnlib.circuits._queries.likelihood import ValueQuery
from fnlib.circuits._queries.options import QueryOptions, run_conditional_query
from fnlib.circuits._queries.soft_evidence import Likelihoods, SoftEvidenceQuery, encode_likelihoods


@dispatch_on_model
@ignore_ambient_mesh
def conditional_log_prob(
    circuit: Circuit,
    x: Data,
    *,
    given: Data,
    observed: Data | None = None,
    likelihoods: Likelihoods | None = None,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
    mesh: Mesh | None = None,
) -> Float[Array, "*batch"] | Float[Array, "*batch output"]:
    """Compute the log-probability of each row's other observed values, given some of them.

    Args:
        circuit: The circuit.
        x: The rows, as in `log_prob`.
        given: The cells to condition on: a list of column names, or a mask like `observed`.
            `likelihoods` are conditioned on too. The other arguments are as in `log_prob`.

    Returns:
        One value for each row, and for each output if there are several.

    Raises:
        ValueError: If the given values of a row are impossible. Under `jit`, that row's result is
            NaN instead.
    """
    check_circuit(circuit)
    mask = to_mask(circuit, x, given, "given")

    def broadcast_mask(batch_shape: tuple[int, ...]) -> Array | np.ndarray:
        if broadcast_batch_shapes(batch_shape, mask.shape[:-1], "given") != batch_shape:
            raise ValueError(
                f"given has batch shape {mask.shape[:-1]}, but the data has {batch_shape}."
            )
        xp: Any = jnp if is_traced(mask) else np
        return xp.broadcast_to(mask, (*batch_shape, mask.shape[-1])).reshape(-1, mask.shape[-1])

    def create_extras(batch_shape: tuple[int, ...]) -> PyTree:
        encoded = encode_likelihoods(circuit, likelihoods, batch_shape) if likelihoods else {}
        return broadcast_mask(batch_shape), encoded

    value: Query = ValueQuery.create(circuit, SumProduct(precision))
    query = _Conditional(SoftEvidenceQuery(value) if likelihoods else value)
    options = QueryOptions(observed, budget=budget, mesh=mesh)
    values = run_conditional_query(query, circuit, x, options, create_extras)
    outliers = compute_outlier_log_prob(circuit, x, observed, per_cell=True)
    if outliers is None:
        return values
    log_prob = (outliers * (mask == 0)).sum(-1)
    return values + (log_prob if circuit.outputs == 1 else log_prob[..., None])


@ignore_ambient_mesh
def class_log_posterior(
    circuit: Circuit,
    x: Data,
    *,
    observed: Data | None = None,
    likelihoods: Likelihoods | None = None,
    prior: Data | None = None,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
    mesh: Mesh | None = None,
) -> Float[Array, "*batch output"]:
    """Compute `log p(class | x)` by Bayes' rule, for a circuit whose outputs are `p(x | class)`.

    Args:
        circuit: The circuit.
        x: The rows, as in `log_prob`.
        prior: Unnormalized weights for each class, or for each row and class, or a mapping from
            class to weight. The default is `circuit.class_prior`, or uniform without one. The other
            arguments are as in `log_prob`.

    Returns:
        One value for each row and class, in the order of `circuit.classes` if it has any.

    Raises:
        ValueError: If a row is impossible in every class. Under `jit`, that row's result is NaN
            instead.
    """
    check_circuit(circuit)
    query = _ClassPosterior(ValueQuery.create(circuit, SumProduct(precision)))
    options = QueryOptions(observed, likelihoods, prior=prior, budget=budget, mesh=mesh)
    return run_conditional_query(query, circuit, x, options)


@final
class _Conditional(Query):
    """Its extras are the mask of the given cells, and the likelihoods."""

    value: Query

    def get_row_width(self, circuit: Circuit) -> int:
        return 2 * self.value.get_row_width(circuit) + circuit.plan.top.activations

    def __call__(self, circuit: Circuit, rows: Rows, tile: int) -> tuple[Array, Array]:
        x = jnp.asarray(rows.values, compute_dtype(circuit))
        # One batch for the numerator and the denominator normalizes the weights only once.
        stacked = jnp.concatenate([x, jnp.where(rows.extras[0], x, jnp.nan)])
        extras = None, jax.tree.map(lambda array: jnp.tile(array, (2, 1)), rows.extras[1])
        joint, marginal = jnp.split(
            self.value(circuit, Rows(stacked, extras), max(1, tile // 2)), 2
        )
        log_evidence = marginal if circuit.outputs == 1 else marginal.max(1)
        return log_evidence, joint - jnp.where(marginal == -jnp.inf, 0, marginal)


@final
class _ClassPosterior(Query):
    """Its extras are the log-prior."""

    value: ValueQuery

    def get_row_width(self, circuit: Circuit) -> int:
        return self.value.get_row_width(circuit)

    def __call__(self, circuit: Circuit, rows: Rows, tile: int) -> tuple[Array, Array]:
        joint = self.value(circuit, rows, tile).reshape(rows.extras.shape) + rows.extras
        # Subtracting the maximum first keeps the digits that a large log-evidence would absorb.
        shift = compute_max_shift(joint, 1)
        log_normalizer = log_sum_exp(joint - shift, 1)
        return shift[:, 0] + log_normalizer, joint - shift - log_normalizer[:, None]
