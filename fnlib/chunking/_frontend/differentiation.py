"""Run a check when, and only if, a function is differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


def watch_differentiation(
    operands: Sequence[Any], callback: Callable[[list[int]], None]
) -> list[Any]:
    """Return `operands`, such that JAX calls `callback` when it differentiates through them.

    `callback` receives the indices of the operands that have tangents. It runs after the current
    trace has ended, so it must not use its tracers.
    """
    indices = [i for i, x in enumerate(operands) if jnp.issubdtype(x.dtype, jnp.inexact)]
    identity = jax.custom_jvp(lambda *values: values)

    def apply_jvp(primals: Any, tangents: Any) -> Any:
        pairs = zip(indices, tangents, strict=True)
        callback([index for index, tangent in pairs if not isinstance(tangent, SymbolicZero)])
        return primals, tangents

    identity.defjvp(apply_jvp, symbolic_zeros=True)
    watched = dict(zip(indices, identity(*(operands[index] for index in indices)), strict=True))
    return [watched.get(index, operand) for index, operand in enumerate(operands)]
