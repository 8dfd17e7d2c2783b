"""Alternative ways to compute one equation. Each gives exactly the original's values."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray, eval_context

from fnlib.fusion._shapes import Shape
from fnlib.jaxprs import Atom, JaxprEqn, Var, bind_equation, evaluate_equations
from fnlib.jaxprs.avals import get_shape, get_size
from fnlib.jaxprs.boundary import boundary
from fnlib.jaxprs.primitives import get_elementwise_cost

type Substitution = Callable[[JaxprEqn, list[Any]], Any]
"""Computes the only output of an equation from the values of its inputs."""

MAX_SHORT_AXIS = 16
"""XLA:CPU unrolls an inner loop of up to this length, and then does not vectorize it."""


def apply_substitution(substitution: Substitution, eqn: JaxprEqn, inputs: list[Any]) -> Any:
    """Return the output of `eqn`, computed by `substitution`, with the original's weak type."""
    aval = cast(ShapedArray, eqn.outvars[0].aval)
    return lax.convert_element_type_p.bind(
        substitution(eqn, inputs), new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


def is_short_concatenation(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` concatenates or stacks so few arrays that a loop can compute all."""
    return eqn.primitive.name in ("concatenate", "stack") and 2 <= len(eqn.invars) <= 4


def get_concatenation_axis(eqn: JaxprEqn) -> int:
    return eqn.params["axis" if eqn.primitive.name == "stack" else "dimension"]


def concatenate_by_select(eqn: JaxprEqn, arrays: list[Any]) -> Any:
    """Concatenate arrays of one shape by selecting along a new axis, which needs no branch."""
    axis = get_concatenation_axis(eqn)
    shape = (*arrays[0].shape[:axis], len(arrays), *arrays[0].shape[axis:])
    broadcasts = [jnp.broadcast_to(jnp.expand_dims(array, axis), shape) for array in arrays]
    stacked = _select_by_offset(broadcasts, range(len(arrays)), axis)
    return stacked.reshape(get_shape(eqn.outvars[0]))


def concatenate_by_padding(eqn: JaxprEqn, arrays: list[Any]) -> Any:
    """Concatenate by padding each array to the full length, which XLA does with vector loads."""
    axis = get_concatenation_axis(eqn)
    *offsets, length = itertools.accumulate((array.shape[axis] for array in arrays), initial=0)

    def pad_array(array: Any, offset: Any) -> Any:
        widths = [(0, 0, 0)] * array.ndim
        widths[axis] = offset, length - offset - array.shape[axis], 0
        return lax.pad(array, jnp.zeros((), array.dtype), widths)

    return _select_by_offset(list(map(pad_array, arrays, offsets)), offsets, axis)


def get_widened_shape(eqn: JaxprEqn, operand: Atom) -> Shape | None:
    """Return the operand's shape with both of the result's last two axes, if that helps.

    It does if the last axis is short and the operand is broadcast along exactly one of the two,
    because they can then be merged into one long inner loop.
    """
    shape, result = get_shape(operand), get_shape(eqn.outvars[0])
    is_static = isinstance(get_size(eqn.outvars[0]), int)
    if get_elementwise_cost(eqn) is None or len(shape) < 3 or not is_static:
        return None
    if result[-2] == 1 or not 1 < result[-1] <= MAX_SHORT_AXIS or shape[-2:].count(1) != 1:
        return None
    widened = (*shape[:-2], *result[-2:])
    return widened if MAX_SHORT_AXIS * math.prod(widened) <= math.prod(result) else None


def widen_operands(eqn: JaxprEqn, inputs: list[Any]) -> Any:
    """Materialize small operands over the last two axes, so that the loop can merge those."""
    shapes = (get_widened_shape(eqn, atom) for atom in eqn.invars)
    pairs = zip(inputs, shapes, strict=True)
    widened = [boundary(jnp.broadcast_to(x, shape)) if shape else x for x, shape in pairs]
    return bind_equation(eqn, widened)[0]


def create_constant_substitution(eqns: Sequence[JaxprEqn], value: Var) -> Substitution:
    """Return a substitution that evaluates `eqns`, which read no input, at compile time."""

    def evaluate_constant(eqn: JaxprEqn, inputs: list[Any]) -> Any:
        with eval_context():
            lowered = jax.jit(lambda: evaluate_equations(eqns, {})[value]).lower()
            return _run_constant_program(_ConstantProgram(lowered.as_text(), lowered))

    return evaluate_constant


@dataclasses.dataclass(frozen=True)
class _ConstantProgram:
    text: str
    lowered: jax.stages.Lowered = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=16)  # The layers of a model share a few tables.
def _run_constant_program(program: _ConstantProgram) -> np.ndarray:
    return np.asarray(program.lowered.compile()())


def _select_by_offset(choices: Sequence[Any], offsets: Sequence[Any], axis: int) -> Any:
    """At each index along `axis`, select the last choice whose offset is at most that index."""
    index = lax.broadcasted_iota(jnp.int32, choices[0].shape, axis)
    result = choices[0]
    for choice, offset in zip(choices[1:], offsets[1:], strict=True):
        result = lax.select(index >= offset, choice, result)
    return result
