"""Move transposes past the operations that follow them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from fnlib.jaxprs import JaxprEqn, bind_equation, evaluate_jaxpr, inline_calls, trace_function
from fnlib.jaxprs.avals import get_shape
from fnlib.jaxprs.primitives import get_elementwise_cost, is_reshape

type AxisOrder = tuple[int, ...]

_REDUCTIONS = {f"reduce_{name}" for name in ("and", "max", "min", "or", "prod", "sum")}
# The parameters that have one entry per axis.
_PER_AXIS_PARAMS = {
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "reduce_window_sum": (
        *("window_dimensions", "window_strides", "padding"),
        *("base_dilation", "window_dilation"),
    ),
}


def sink_transposes(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Defer each transpose in `fn` as long as possible, so that inverse transposes cancel.

    Code written for channels-first arrays then runs on channels-last arrays without a copy.

    Args:
        fn: A function of arrays with static shapes.

    Returns:
        A function that computes the same values.

    Example:
        >>> center = lambda x: x - x.mean((0, 2, 3), keepdims=True)
        >>> nhwc = sink_transposes(lambda x: center(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1))
    """

    @functools.wraps(fn, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        traced = trace_function(fn, args, kwargs)
        outputs = evaluate_jaxpr(inline_calls(traced.jaxpr), *traced.inputs, hook=_bind_deferred)
        return traced.unflatten(list(map(_resolve_transpose, outputs)))

    return transformed


@dataclasses.dataclass(frozen=True)
class _DeferredTranspose:
    """A value that is stored as `array = value.transpose(order)`."""

    array: Any
    order: AxisOrder


def _defer_transpose(array: Any, order: Sequence[int]) -> Any:
    return array if list(order) == sorted(order) else _DeferredTranspose(array, tuple(order))


def _resolve_transpose(x: Any) -> Any:
    return _transpose_to(x, range(len(x.order))) if isinstance(x, _DeferredTranspose) else x


def _transpose_to(x: Any, order: Sequence[int]) -> Any:
    if isinstance(x, _DeferredTranspose):
        x, order = x.array, [x.order.index(axis) for axis in order]
    return lax.transpose(x, tuple(order)) if np.ndim(x) else x


def _bind_deferred(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    deferred = [x for x in inputs if isinstance(x, _DeferredTranspose)]
    if name == "transpose":
        identity = tuple(range(len(params["permutation"])))
        x = deferred[0] if deferred else _DeferredTranspose(inputs[0], identity)
        return [_defer_transpose(x.array, [params["permutation"].index(axis) for axis in x.order])]
    if not deferred:
        return bind_equation(eqn, inputs)
    largest = max(deferred, key=lambda x: x.array.size)
    order, shape = largest.order, get_shape(eqn.outvars[0]) if eqn.outvars else ()

    def bind_in_memory_order(**new_params: Any) -> Any:
        return bind_equation(eqn, [_transpose_to(x, order) for x in inputs], **new_params)[0]

    if get_elementwise_cost(eqn) is not None and largest.array.size == math.prod(shape):
        return [_defer_transpose(bind_in_memory_order(), order)]
    if name in _PER_AXIS_PARAMS:
        keys = [key for key in _PER_AXIS_PARAMS[name] if params[key] is not None]
        permuted = {key: tuple(params[key][axis] for axis in order) for key in keys}
        return [_defer_transpose(bind_in_memory_order(**permuted), order)]
    if name == "concatenate" and len(deferred) == len(inputs):
        result = bind_in_memory_order(dimension=order.index(params["dimension"]))
        return [_defer_transpose(result, order)]
    if name in _REDUCTIONS:
        retained = [axis for axis in order if axis not in params["axes"]]
        result = bind_in_memory_order(axes=tuple(sorted(map(order.index, params["axes"]))))
        return [_defer_transpose(result, [sorted(retained).index(axis) for axis in retained])]
    if is_reshape(eqn) and (new_order := _reshape_order(get_shape(eqn.invars[0]), shape, order)):
        result = largest.array.reshape([shape[axis] for axis in new_order])
        return [_defer_transpose(result, new_order)]
    return bind_equation(eqn, list(map(_resolve_transpose, inputs)))


def _reshape_order(
    old_shape: Sequence[int], new_shape: Sequence[int], order: AxisOrder
) -> list[int] | None:
    """Return the memory order of the axes after a reshape, or None if the reshape needs a copy."""
    if 0 in old_shape:
        return None
    # Old axes that are adjacent both logically and in memory, as ranges of row-major strides.
    ranges: list[tuple[int, int]] = []
    for axis in (axis for axis in order if old_shape[axis] > 1):
        low, high = math.prod(old_shape[axis + 1 :]), math.prod(old_shape[axis:])
        ranges.append((low, ranges.pop()[1] if ranges and ranges[-1][0] == high else high))
    new_order = [axis for axis, length in enumerate(new_shape) if length == 1]
    for low, high in ranges:
        new_order += [
            axis
            for axis in range(len(new_shape))
            if low <= math.prod(new_shape[axis + 1 :]) < math.prod(new_shape[axis:]) <= high
        ]
    return new_order if len(new_order) == len(new_shape) else None
