"""The choice among the three implementations of the sum-product semiring.

In order of decreasing speed and increasing range, they are scaled probabilities, the log domain
with scaled sums, and the termwise log domain. The first two return NaN for a row whose value they
cannot represent accurately, and the caller then repeats the work with a later one.
"""

from collections.abc import Callable

import equinox.internal as eqxi
import jax
from jax import lax
from jaxtyping import Array, Bool, PyTree

from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.forward import promote_to_float32
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import BUILT_IN_LAYERS
from fnlib.circuits._nodes.scaled import ScaledSumProduct, ShiftedSumProduct, TermwiseSumProduct
from fnlib.circuits._nodes.semirings import Semiring, SumProduct


def create_tiers(
    circuit: Circuit,
    settings: SumProduct,
    *,
    is_counting: bool = False,
    is_reverse_only: bool = False,
    needs_logarithms: bool = False,
) -> list[Semiring]:
    """Return the semirings that can evaluate `circuit`, fastest first. The last never underflows.

    Args:
        circuit: A squared circuit is evaluated in its own semirings, so it has one tier.
        settings: The precision and the compute dtype.
        is_counting: Whether sum weights and categorical tables are `Counts`.
        is_reverse_only: Whether the only derivative taken is one VJP.
        needs_logarithms: Whether each node's value must be an array of log-probabilities.
    """
    if circuit.squared:
        return [settings]
    if jax.debug_nans.value:  # It would report the NaNs with which the faster tiers mark underflow.
        return [TermwiseSumProduct(is_counting)]
    tiers: list[Semiring] = [
        ShiftedSumProduct(precision=settings.precision, is_counting=is_counting),
        TermwiseSumProduct(is_counting),
    ]
    # A user's layer may treat its input as an array, which `ScaledValues` is not.
    operations = circuit.plan.network.operations
    # The units of a multivariate input differ so much that their scaled products usually underflow.
    needs_logarithms |= any(isinstance(x, Input) and x.is_multivariate for x in operations)
    if not needs_logarithms and all(isinstance(x, (Input, *BUILT_IN_LAYERS)) for x in operations):
        dtype = settings.compute_dtype
        dtype = promote_to_float32(circuit.dtype) if dtype is None else dtype
        tiers.insert(0, ScaledSumProduct(settings.precision, dtype, is_counting, is_reverse_only))
    return tiers


def run_with_fallback(
    run_fast: Callable[[PyTree], PyTree],
    run_exact: Callable[[PyTree], PyTree],
    has_underflow: Callable[[PyTree], Bool[Array, ""]],
    arguments: PyTree,
) -> PyTree:
    """Return `run_fast(arguments)`, or `run_exact(arguments)` if that result has underflowed.

    The derivatives come from the same function as the result, so the NaNs of a discarded result
    reach none of them. Neither function may close over a differentiated value.
    """

    def detect_underflow(result: PyTree) -> Bool[Array, ""]:
        # Under `vmap`, a batched predicate would run both branches.
        return eqxi.unvmap_any(has_underflow(lax.stop_gradient(result)))

    def select_result(result: PyTree, arguments: PyTree) -> PyTree:
        return lax.cond(detect_underflow(result), run_exact, lambda _: result, arguments)

    @jax.custom_jvp
    def run(arguments: PyTree) -> PyTree:
        return select_result(run_fast(arguments), arguments)

    @run.defjvp
    def differentiate(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[PyTree, PyTree]:
        result, apply_jacobian = _linearize_guarded(run_fast, detect_underflow, *primals)

        # Rematerialization keeps the exact branch from allocating residuals when it is not taken.
        def apply_exact_jacobian(tangent: PyTree) -> PyTree:
            return jax.jvp(jax.checkpoint(run_exact), primals, (tangent,))[1]

        is_inexact = detect_underflow(result)
        tangent = lax.cond(is_inexact, apply_exact_jacobian, apply_jacobian, *tangents)
        return select_result(result, *primals), tangent

    return run(arguments)


def _linearize_guarded(
    function: Callable[[PyTree], PyTree],
    detect_underflow: Callable[[PyTree], Bool[Array, ""]],
    arguments: PyTree,
) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Return `jax.linearize(function, arguments)`, as a constant if the result has underflowed."""
    structures = []

    def linearize_flat(arguments: PyTree) -> tuple[PyTree, list[Array]]:
        result, apply_jacobian = jax.linearize(function, arguments)
        residuals, structure = jax.tree.flatten(apply_jacobian)
        structures.append(structure)
        return result, residuals

    guarded = jax.custom_jvp(linearize_flat)

    @guarded.defjvp
    def differentiate(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[PyTree, PyTree]:
        outputs = guarded(*primals)

        def compute_tangents(tangent: PyTree) -> PyTree:
            return jax.jvp(linearize_flat, primals, (tangent,))[1]

        def create_zeros(tangent: PyTree) -> PyTree:
            return jax.jvp(lambda _: lax.stop_gradient(outputs), primals, (tangent,))[1]

        is_inexact = detect_underflow(outputs[0])
        return outputs, lax.cond(is_inexact, create_zeros, compute_tangents, *tangents)

    result, residuals = guarded(arguments)
    return result, structures[0].unflatten(residuals)
