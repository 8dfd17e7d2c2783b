"""Define a primitive that is linear in its one operand and is expanded when it is lowered."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

type Params = dict[str, Any]


def create_linear_primitive(
    name: str,
    apply: Callable[..., Any],
    *,
    shape: Callable[..., tuple[int, ...]] = lambda shape: shape,
    transposed: Callable[..., Params] = dict,
    batched: Callable[..., Params] = lambda batch_axis: {},
) -> Primitive:
    """Create a primitive that supports `vmap` and derivatives of every order.

    Describe its axes with `fnlib.jaxprs.primitives.register_primitives`.

    Args:
        name: The primitive's name.
        apply: The linear map `apply(x, **params)`.
        shape: `shape(x.shape, **params)` returns the shape of the result.
        transposed: `transposed(**params)` returns the parameters of the transposed map.
        batched: `batched(batch_axis, **params)` returns the parameters for a batched `x`.
    """
    primitive = Primitive(name)

    def apply_transpose(cotangent: Any, x: Any, **params: Any) -> list[Any]:
        return [primitive.bind(cotangent, **transposed(**params))]

    def apply_batched(_: Any, operands: Any, axes: Any, /, **params: Any) -> tuple[Any, int | None]:
        (x,), (axis,) = operands, axes
        return primitive.bind(x, **(params if axis is None else batched(axis, **params))), axis

    primitive.def_impl(apply)
    primitive.def_abstract_eval(lambda x, **params: x.update(shape=shape(x.shape, **params)))
    mlir.register_lowering(primitive, mlir.lower_fun(apply, multiple_results=False))
    ad.deflinear2(primitive, apply_transpose)
    batching.fancy_primitive_batchers[primitive] = apply_batched
    return primitive
