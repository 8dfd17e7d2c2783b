"""Rewrite matrix products and convolutions into the layouts that XLA:CPU executes fastest.

XLA:CPU uses its optimized matrix kernels only if the left operand is contracted along its last
axis. Other products, including every weight gradient, run at half the speed or less. Inside a loop
it also leaves the gradient of a convolution kernel in a layout that is about 20 times slower.
If it fuses a product with a reduction, it repacks the entire right operand in every iteration.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.core
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped

from fnlib.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    apply_recursively,
    bind_equation,
    evaluate_jaxpr,
    walk_equations,
)
from fnlib.jaxprs.avals import is_sharded
from fnlib.jaxprs.boundary import boundary_p
from fnlib.jaxprs.liveness import get_nbytes

_BLOCK_SIZE = 16
_MIN_MULTIPLICATIONS = 2**20
# Transposing one element costs what the optimized kernels save on this many multiplications.
_TRANSPOSE_COST = 96
_MIN_UNFUSED_MATRIX_BYTES = 4 * 2**20

_materialize = boundary_p.bind


def transpose_blocked(x: Shaped[Array, "*batch m n"]) -> Shaped[Array, "*batch n m"]:
    """Compute `x.mT` unfused and in cache-sized blocks, which is several times faster."""
    *batch, row_count, column_count = x.shape
    x = _materialize(x)
    if row_count % _BLOCK_SIZE == 0:
        blocks = x.reshape(*batch, row_count // _BLOCK_SIZE, _BLOCK_SIZE, column_count)
        blocks = _materialize(blocks.mT).swapaxes(-3, -2)
        return _materialize(blocks.reshape(*batch, column_count, row_count))
    if column_count % _BLOCK_SIZE == 0:
        blocks = x.reshape(*batch, row_count, column_count // _BLOCK_SIZE, _BLOCK_SIZE)
        x = _materialize(blocks.swapaxes(-3, -2))
    return _materialize(x.mT.reshape(*batch, column_count, row_count))


def has_slow_products(program: ClosedJaxpr) -> bool:
    """Return whether `evaluate_with_fast_products` would rewrite any equation."""
    return any(
        _select_operand_to_transpose(eqn) is not None
        or _is_slow_convolution(eqn)
        or _has_large_matrix(eqn)
        for eqn, _ in walk_equations(program)
    )


def evaluate_with_fast_products(program: ClosedJaxpr, *args: Any) -> list[Array]:
    """Evaluate `program`, transposing operands wherever the faster kernel outweighs the copy."""
    transposes: dict[int, tuple[Array, Array]] = {}

    def transpose_once(x: Array) -> Array:
        if not isinstance(x, jax.core.Tracer):
            return transpose_blocked(jnp.asarray(x))
        if id(x) not in transposes:  # The gradients of several weights may share an operand.
            transposes[id(x)] = x, transpose_blocked(x)
        return transposes[id(x)][1]

    def rewrite_product(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        if _is_slow_convolution(eqn):
            return [_convolve_channels_last(eqn, *inputs)]
        if (operand_index := _select_operand_to_transpose(eqn)) is None:
            outputs = bind_equation(eqn, inputs)
            return list(map(_materialize, outputs)) if _has_large_matrix(eqn) else outputs
        (left, right), ((_, (right_axis,)), batch) = inputs, eqn.params["dimension_numbers"]
        last_axis = left.ndim - 1
        if operand_index == 0:
            numbers = ((last_axis,), (right_axis,)), batch
            (result,) = bind_equation(eqn, [transpose_once(left), right], dimension_numbers=numbers)
            # Otherwise XLA folds a later transpose into the product, which reverts this rewrite.
            return [_materialize(result)]
        operands = [right if right_axis == last_axis else transpose_once(right), left]
        numbers = ((last_axis,), (last_axis - 1,)), batch
        return [transpose_blocked(*bind_equation(eqn, operands, dimension_numbers=numbers))]

    return evaluate_jaxpr(program, *args, hook=apply_recursively(rewrite_product))


def _select_operand_to_transpose(eqn: JaxprEqn) -> int | None:
    """Return 0 for the left operand, 1 for the right operand and the result, or None."""
    if eqn.primitive is not lax.dot_general_p:
        return None
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    left, right, result = avals
    contracted, batch = ([tuple(axes) for axes in pair] for pair in eqn.params["dimension_numbers"])
    if not (
        left.ndim == right.ndim >= 2
        and batch == [tuple(range(left.ndim - 2))] * 2
        and contracted[0] == (left.ndim - 2,)
        and left.dtype == right.dtype == jnp.float32
        and math.prod(result.shape) * left.shape[-2] >= _MIN_MULTIPLICATIONS
        and not left.sharding.mesh.explicit_axes
    ):
        return None
    depth, (m, n) = left.shape[-2], result.shape[-2:]
    costs = depth * m, m * n + (0 if contracted[1] == (right.ndim - 1,) else depth * n)
    # In a backward pass the right operand comes from the forward pass, and is often shared.
    operand_index = int(costs[1] < 1.5 * costs[0])
    gain = depth * m * n * (2 if m >= 4 * n else 1)  # Tall, narrow results are the slowest.
    return operand_index if _TRANSPOSE_COST * costs[operand_index] <= gain else None


def _has_large_matrix(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is an unbatched product that must not be fused with its consumers."""
    if eqn.primitive is not lax.dot_general_p or any(eqn.params["dimension_numbers"][1]):
        return False
    return get_nbytes(eqn.invars[1].aval) >= _MIN_UNFUSED_MATRIX_BYTES


def _get_channels_last_numbers(rank: int) -> lax.ConvDimensionNumbers:
    """Return the dimension numbers for NHWC inputs and results and HWIO kernels."""
    activations = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(
        activations, (rank - 1, rank - 2, *range(rank - 2)), activations
    )


def _is_slow_convolution(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not lax.conv_general_dilated_p or any(map(is_sharded, eqn.invars)):
        return False
    numbers = eqn.params["dimension_numbers"]
    return numbers != _get_channels_last_numbers(len(numbers.lhs_spec))


def _convolve_channels_last(eqn: JaxprEqn, inputs: Array, kernel: Array) -> Array:
    old = eqn.params["dimension_numbers"]
    new = _get_channels_last_numbers(len(old.lhs_spec))

    def convert_layout(x: Array, source: Sequence[int], target: Sequence[int]) -> Array:
        return lax.transpose(x, [source[target.index(axis)] for axis in range(x.ndim)])

    # Without the boundaries, XLA folds the transposes back into the dimension numbers.
    operands = [
        _materialize(convert_layout(inputs, old.lhs_spec, new.lhs_spec)),
        _materialize(convert_layout(kernel, old.rhs_spec, new.rhs_spec)),
    ]
    (result,) = bind_equation(eqn, operands, dimension_numbers=new, out_sharding=None)
    return convert_layout(_materialize(result), new.out_spec, old.out_spec)
