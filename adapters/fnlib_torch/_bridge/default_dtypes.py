"""Retain float32 as the default dtype when a function's only 64-bit inputs are integers.

torch indices are int64, which require JAX's 64-bit mode. That mode also makes `jnp.ones` and
similar functions return float64, which would promote results, change random values and break the
carry types of loops.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fnlib.jaxprs import walk_equations
from fnlib.jaxprs.runtime import allow_explicit_x64


def call_with_float32_default(fn: Callable[..., list[Array]], *arrays: Array) -> list[Array]:
    """Return `fn(*arrays)`, with float64 results only where `fn` requests that dtype."""

    @jax.jit
    def call_x32(*arrays: Array) -> list[Array]:
        with jax.enable_x64(False), allow_explicit_x64():
            return fn(*arrays)

    # Each jitted variant is traced once, and adds nothing to the program unless it is called.
    call_x64 = jax.jit(fn)
    try:
        jaxpr = call_x64.trace(*arrays).jaxpr
    except TypeError:
        with contextlib.suppress(TypeError, OverflowError):
            return call_x32(*arrays)
        raise
    avals = [var.aval for eqn, _ in walk_equations(jaxpr) for var in eqn.outvars]
    if not any(map(_is_double_precision, [*avals, *jaxpr.out_avals])):
        return call_x64(*arrays)
    # Some JAX functions cannot mix 64-bit inputs with 32-bit defaults.
    with contextlib.suppress(TypeError, OverflowError):
        x32_dtypes = _get_integer_dtypes(call_x32.eval_shape(*arrays))
        if x32_dtypes == _get_integer_dtypes(jaxpr.out_avals):
            return call_x32(*arrays)
    results = call_x64(*arrays)
    with contextlib.suppress(TypeError, OverflowError):  # `fn` may require 64-bit mode.
        x32_results = call_x32.eval_shape(*_to_x32_shapes(arrays))
        return [
            result.astype(x32_result.dtype) if _is_double_precision(result) else result
            for result, x32_result in zip(results, x32_results, strict=True)
        ]
    return results


def _to_x32_shapes(arrays: Sequence[Array]) -> list[jax.ShapeDtypeStruct]:
    with jax.enable_x64(False):
        dtypes = [jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays]
    return [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(arrays, dtypes, strict=True)]


def _get_integer_dtypes(avals: Sequence[Any]) -> list[Any]:
    return [aval.dtype for aval in avals if jnp.issubdtype(aval.dtype, jnp.integer)]


def _is_double_precision(aval: Any) -> bool:
    return str(getattr(aval, "dtype", None)) in ("float64", "complex128")
