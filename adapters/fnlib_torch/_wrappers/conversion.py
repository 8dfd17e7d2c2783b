"""`to_torch`, which selects the wrapper for a JAX function or module."""

import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, overload

import equinox as eqx
import jax
from torch import nn

from fnlib_torch._bridge.devices import share_gpu
from fnlib_torch._bridge.function import JaxFunction
from fnlib_torch._bridge.trees import is_tensor_or_array
from fnlib_torch._wrappers.base import is_instance
from fnlib_torch._wrappers.module import Module


@overload
def to_torch(fn: eqx.Module) -> Module: ...
@overload
def to_torch(fn: Callable[..., Any]) -> Any: ...
def to_torch(fn: Any) -> Any:
    """Convert a JAX function to a function of tensors, or a JAX module to an `nn.Module`.

    The result takes and returns tensors in any pytree, and supports autograd, `torch.func` and
    `torch.compile`. Non-array arguments are static: each new value triggers a compilation.

    >>> import jax.numpy as jnp, torch
    >>> x = torch.zeros(2, requires_grad=True)
    >>> to_torch(jnp.sin)(x).sum().backward()
    >>> x.grad
    tensor([1., 1.])

    Args:
        fn: A pure JAX function, a circuit, an Equinox or Flax NNX module, or another callable
            pytree of arrays.

    Returns:
        A function if `fn` is one. Otherwise an `nn.Module` with copies of the arrays of `fn`.
        A transformed module, such as `jax.vmap(module)`, is a function, and causes a warning.

    Raises:
        TypeError: If `fn` is none of these.
    """
    share_gpu()
    if is_instance(fn, "fnlib.circuits", "Circuit"):
        from fnlib_torch._wrappers.circuit import Circuit

        return Circuit(fn)
    if is_instance(fn, "flax.nnx", "Module"):
        from fnlib_torch._wrappers.nnx import NnxModule

        return NnxModule(fn)
    if any(is_instance(x, "flax.nnx", "Module") for x in _iterate_wrapped(fn)):
        return _convert_transformed_module(fn, "a Flax NNX")
    if isinstance(fn, eqx.Module):
        return Module(fn)
    if not callable(fn) or isinstance(fn, nn.Module | type):
        raise TypeError(f"fn must be a JAX function or an Equinox or Flax NNX module, got {fn!r}.")
    if is_instance(fn, "flax.linen", "Module"):
        raise TypeError(
            f"fn is a Flax Linen module ({type(fn).__name__}), which does not own its parameters. "
            "Use to_torch(module.apply) and pass the variables as tensors."
        )
    has_arrays = any(map(is_tensor_or_array, jax.tree.leaves(fn)))
    if has_arrays and not isinstance(fn, jax.tree_util.Partial):
        return Module(fn)
    if any(map(_has_equinox_parameters, _iterate_wrapped(fn))):
        return _convert_transformed_module(fn, "an Equinox")
    return JaxFunction(fn)


def _iterate_wrapped(fn: Any) -> Iterator[Any]:
    """Yield what `fn` calls through transformations, partial applications and bound methods."""
    for _ in range(sys.getrecursionlimit()):  # `__wrapped__` can form a cycle.
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif isinstance(fn, types.MethodType):
            fn = fn.__self__
        elif hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif isinstance(fn, types.FunctionType) and fn.__code__.co_name == "vmap_f":
            # `jax.vmap` sets no `__wrapped__` if the docstring of its argument contains braces.
            fn = inspect.getclosurevars(fn).nonlocals.get("fun")
        else:
            return
        yield fn


def _has_equinox_parameters(value: Any) -> bool:
    return isinstance(value, eqx.Module) and any(map(eqx.is_inexact_array, jax.tree.leaves(value)))


def _convert_transformed_module(fn: Any, library: str) -> JaxFunction:
    warnings.warn(
        f"fn ({type(fn).__name__}) wraps {library} module, so to_torch returns a function whose "
        "parameters are constants. To train them, use to_torch(module).bind(f), where f takes the "
        "module first, such as `lambda module, x: jax.vmap(module)(x)`. If constants are intended, "
        "use to_torch(lambda *args: fn(*args)).",
        stacklevel=3,
    )
    return JaxFunction(fn)
