"""`log_prob` and `evaluate`: the value of a circuit on the user's data."""

from typing import final

import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Inexact

from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.decoding import add_outlier_log_prob
from fnlib.circuits._model.build import apply_mesh
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.forward import run_forward_pass
from fnlib.circuits._model.hmm import dispatch_on_model
from fnlib.circuits._model.sharding import ignore_ambient_mesh
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.circuits._nodes.semirings import Semiring, Signed, SumProduct
from fnlib.circuits._queries.batching import Query, Rows
from fnlib.circuits._queries.soft_evidence import Likelihoods, map_rows_with_evidence
from fnlib.circuits._queries.squared import compute_squared_log_prob, estimate_squared_width


def log_prob(
    circuit: Circuit,
    x: Data,
    *,
    observed: Data | None = None,
    likelihoods: Likelihoods | None = None,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
    compute_dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> Float[Array, "*batch"] | Float[Array, "*batch output"]:
    """Compute the exact log-probability of each row, with its unobserved variables summed out.

    >>> import jax, fnlib.circuits as fc
    >>> key = jax.random.key(0)
    >>> coins = fc.build(fc.linear_tree(2), fc.Bernoulli(), fc.CP(), units=3, key=key)
    >>> round(float(jnp.exp(log_prob(coins, [[0, None], [1, None]])).sum()), 5)
    1.0

    Args:
        circuit: The model.
        x: Flat rows, or points of the graph's shape, with any leading batch axes. Or a table
            or a dict, whose columns are matched by name. NaN marks an unobserved value. For
            an `HMM`, one sequence, an array of sequences or a list of them.
        observed: A mask with the shape of `x` or of one row, or a list of column names. Cells
            outside it are not read.
        likelihoods: Soft evidence. It maps discrete columns to a weight for each category: a
            mapping from labels, or an array with a last axis of categories.
        budget: A bound on working memory, as in `fnlib.chunking.chunk`.
        precision: The precision of matrix products, as in `jnp.matmul`. The default is float32.
        compute_dtype: The dtype of activations and of the operands of matrix products:
            `jnp.bfloat16`, or by default that of the parameters and at least float32. Accumulation
            and logarithms are never below float32.
        mesh: The devices to run on, as in `shard`. The default is the circuit's mesh.

    Returns:
        One value per row. If the circuit has several outputs, they form an additional last axis.

    Raises:
        ValueError: If an observed value is outside its family's range. Where `x` is traced, as
            under `jit`, that row's result is NaN.
    """
    return evaluate(
        circuit,
        x,
        SumProduct(precision, compute_dtype=compute_dtype),
        observed=observed,
        likelihoods=likelihoods,
        budget=budget,
        mesh=mesh,
    )


@dispatch_on_model
@ignore_ambient_mesh
def evaluate(
    circuit: Circuit,
    x: Data,
    semiring: Semiring,
    *,
    observed: Data | None = None,
    likelihoods: Likelihoods | None = None,
    budget: int | str | None = None,
    mesh: Mesh | None = None,
) -> Inexact[Array, "*batch"] | Inexact[Array, "*batch output"]:
    """Compute the logarithm of the circuit's value in any semiring.

    Args:
        circuit: The model.
        x: The data, as in `log_prob`.
        semiring: The arithmetic, such as `MaxProduct()`.
        observed: As in `log_prob`.
        likelihoods: As in `log_prob`.
        budget: As in `log_prob`.
        mesh: As in `log_prob`.

    Returns:
        An array with the shape that `log_prob` returns. It is complex for `Signed()`.

    Raises:
        ValueError: If `x` is invalid, or `circuit` is squared and has no value in `semiring`.
    """
    circuit = apply_mesh(circuit, mesh)
    values = map_rows_with_evidence(
        ValueQuery.create(circuit, semiring),
        circuit,
        x,
        observed,
        likelihoods,
        MemoryBudget.parse(budget),
    )
    return add_outlier_log_prob(circuit, x, observed, values)


@final
class ValueQuery(Query):
    """The circuit's outputs. A single output has no axis."""

    semiring: Semiring

    @classmethod
    def create(cls, circuit: Circuit, semiring: Semiring) -> "ValueQuery":
        if circuit.squared and not isinstance(semiring, SumProduct | Signed):
            raise ValueError(
                f"`semiring` must be SumProduct or Signed for a squared circuit, got {semiring!r}."
            )
        return cls(semiring)

    def get_row_width(self, circuit: Circuit) -> int:
        return estimate_squared_width(circuit.plan) if circuit.squared else 0

    def __call__(self, circuit: Circuit, rows: Rows, tile: int) -> Inexact[Array, "batch ..."]:
        x = jnp.asarray(rows.values)
        if circuit.squared and isinstance(self.semiring, SumProduct):
            values = compute_squared_log_prob(circuit, x, tile)
        else:
            values = run_forward_pass(circuit.plan, circuit.weights, self.semiring, x, tile)
        return values[:, 0] if circuit.outputs == 1 else values
