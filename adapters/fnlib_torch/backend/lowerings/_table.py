"""The table of lowerings, and the two ways in which a lowering defers to torch.

A lowering is called as `fn(out, *args, **kwargs)`. `out` is the `TensorSpec` of the result, or a
tuple of them. The other arguments follow the operator's schema, with defaults filled in and arrays
for tensors, but without the keywords that `out` determines, such as `dtype`. The caller casts the
result to the dtype of `out`.

A lowering raises `UnsupportedError` for static arguments that it cannot handle, and calls
`assume_true` for preconditions on values.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Generator
from typing import Any

import jax.numpy as jnp
import torch
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool

type DTypes = tuple[DTypeLike, ...]

FLOATS = (jnp.floating,)
NUMBERS = (jnp.integer, *FLOATS)
REALS = (jnp.bool_, *NUMBERS)
ANY = (*REALS, jnp.complexfloating)


@dataclasses.dataclass(frozen=True)
class Lowering:
    """The JAX implementation of one operator overload.

    Attributes:
        fn: The implementation.
        dtypes: The supported dtypes of the first tensor. For others, torch computes the result or
            raises its own error.
        is_free: Whether the result is a view or a constant, which is recomputed wherever it is
            used, in torch and in XLA.
    """

    fn: Callable[..., Any]
    dtypes: DTypes
    is_free: bool = False


LOWERINGS: dict[Any, Lowering] = {}

_assumptions: contextvars.ContextVar[list[Array]] = contextvars.ContextVar("assumptions")


def register_lowering[Fn: Callable[..., Any]](
    names: str, dtypes: DTypes = REALS, is_free: bool = False
) -> Callable[[Fn], Fn]:
    """Register a lowering for the overloads in `names`, such as `"add.Tensor prims::neg"`."""

    def register_function(fn: Fn) -> Fn:
        for op in get_overloads(names):
            LOWERINGS[op] = Lowering(fn, dtypes, is_free)
        return fn

    return register_function


def get_overload(name: str) -> Any:
    """Return the operator `namespace::name.overload`. The defaults are `aten` and `default`."""
    namespace, _, name = name.rpartition("::")
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), name), overload or "default")


def get_overloads(names: str) -> frozenset[Any]:
    """Return the operators in `names`, which are separated by spaces."""
    return frozenset(map(get_overload, names.split()))


def assume_true(condition: Bool[ArrayLike, "..."]) -> None:
    """Rerun the segment in torch if any element of `condition` is false at run time.

    XLA has no run-time errors: it clamps indices and defines integer division by zero. The rerun
    raises the error that eager torch raises.
    """
    _assumptions.get().append(jnp.all(condition))


@contextlib.contextmanager
def collect_assumptions() -> Generator[list[Array]]:
    """Yield a list that receives one scalar flag for each call of `assume_true`."""
    token = _assumptions.set([])
    try:
        yield _assumptions.get()
    finally:
        _assumptions.reset(token)
