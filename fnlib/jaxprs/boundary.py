"""A primitive that materializes an array, so that XLA fuses no operations across it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from fnlib._common import is_array
from fnlib.jaxprs.axis_rules import map_elementwise
from fnlib.jaxprs.linear import create_linear_primitive
from fnlib.jaxprs.primitives import Category, register_primitives


def boundary[Tree: PyTree](x: Tree) -> Tree:
    """Materialize each array in `x`, so that XLA fuses no operations across this point.

    It works under a plain `jax.jit`, copies nothing, and also applies to tangents and cotangents.

    Args:
        x: A pytree. Non-array leaves pass through.

    Returns:
        A pytree equal to `x`.

    Example:
        >>> scaled = jax.jit(lambda x, w: x * boundary(jnp.sin(w)))  # one sine for each weight
    """
    return jax.tree.map(lambda leaf: boundary_p.bind(leaf) if is_array(leaf) else leaf, x)


def create_float_range(length: int, dtype: DTypeLike) -> Float[Array, " length"]:
    """Return `jnp.arange(length, dtype=dtype)` in a form that XLA:CPU fuses into no reduction.

    In jaxlib 0.11, the reductions of all live executables share one buffer for a fused
    floating-point iota, so a later, longer range reads beyond the end of an earlier one.
    """
    values = jax.lax.iota(dtype, length)
    return boundary(values) if jax.__version_info__ < (0, 12, 2) else values


def _apply_barrier(x: Any) -> Any:
    return jax.lax.optimization_barrier(x)


def _apply_flat_barrier(x: Any) -> Any:
    # Flattening fixes the layout. Otherwise XLA may choose another and insert a copy afterwards.
    return _apply_barrier(x.ravel())


def _call_without_inlining(x: Any, barrier: Callable[[Any], Any]) -> Any:
    # XLA:CPU may remove a barrier before fusion, but it never fuses across a non-inlineable call.
    # The call's result aliases its operand, so nothing is copied or launched.
    # An inner axis of size 1 has several equivalent layouts, between which XLA would copy.
    operand = x.squeeze([axis for axis in range(1, x.ndim) if x.shape[axis] == 1])
    with set_xla_metadata(inlineable="false"):
        result = jax.jit(barrier)(operand)
    return result.reshape(x.shape)


def _apply_empty_loop(x: Any) -> Any:
    # Shape refinement of symbolic sizes inlines every call, but it keeps a loop that never runs.
    return jax.lax.while_loop(lambda _: _apply_barrier(False), _apply_barrier, x)


def _lower_on_cpu(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    module = ctx.module_context
    # Flattening would gather an array that is sharded over devices.
    is_single_device = getattr(module.axis_context, "num_devices", 0) == 1
    barrier = _apply_flat_barrier if is_single_device else _apply_barrier
    call = functools.partial(_call_without_inlining, barrier=barrier)
    implementation = _apply_empty_loop if module.shape_poly_state.dim_vars else call
    return mlir.lower_fun(implementation, multiple_results=False)(ctx, x)


boundary_p = create_linear_primitive("boundary", _apply_barrier)
mlir.register_lowering(boundary_p, _lower_on_cpu, "cpu")
register_primitives(boundary_p.name, Category.IDENTITY, map_elementwise)
