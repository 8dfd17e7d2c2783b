"""The operators that torch runs much faster than XLA, which therefore split segments.

`python -m benchmarks torch_operators` measures both.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from fnlib_torch import _torch_internals
from fnlib_torch.backend._calls import OperatorCall
from fnlib_torch.backend._specs import TensorSpec
from fnlib_torch.backend.lowerings import get_overloads

type Predicate = Callable[[OperatorCall], bool]

# Up to this size, an operator takes less time than splitting a segment adds.
_MAX_SMALL_ELEMENTS = 2**12
# Below this many rows, copying a weight matrix takes a large share of the time of its product.
_MIN_ROWS_FOR_COPY = 64
_GATHERS = get_overloads("embedding index_select index.Tensor gather")
_PRODUCTS = get_overloads("mm addmm")


def _is_large(call: OperatorCall) -> bool:
    return max(x.size for x in (*call.inputs, call.result)) > _MAX_SMALL_ELEMENTS


def _has_long_sequences(call: OperatorCall) -> bool:
    query, key = call.inputs[:2] if len(call.outputs) == 2 else call.inputs[1:3]
    return query.shape[2] * key.shape[2] > 256**2


def _uses_bfloat16_instructions(call: OperatorCall) -> bool:
    is_large = call.result.size > _MAX_SMALL_ELEMENTS
    return is_large and call.result.dtype == jnp.bfloat16 and _torch_internals.has_cpu_bfloat16()


def _has_many_indices(call: OperatorCall) -> bool:
    return call.inputs[1].size > 16 * _MAX_SMALL_ELEMENTS


def _index_by_overload(predicates: dict[str, Predicate]) -> dict[Any, Predicate]:
    return {op: fn for names, fn in predicates.items() for op in get_overloads(names)}


_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_FASTER_IN_TORCH = {
    "cpu": _index_by_overload(
        {
            "convolution convolution_backward": _is_large,
            "mm bmm addmm baddbmm": _uses_bfloat16_instructions,
            "sort sort.stable cumsum cumprod _fft_r2c _fft_c2r _fft_c2c": _is_large,
            "topk": lambda call: True,
            "scatter.src scatter_add scatter_reduce.two": _has_many_indices,
            "max_pool2d_with_indices_backward max_pool3d_with_indices_backward": _is_large,
            f"{_ATTENTION} {_ATTENTION}_backward": _has_long_sequences,
        }
    ),
    # `topk` is lowered to a full sort. Products and convolutions use cuBLAS and cuDNN either way.
    "cuda": _index_by_overload({"topk": lambda call: True}),
}


def is_faster_in_torch(call: OperatorCall) -> bool:
    predicate = _FASTER_IN_TORCH[call.result.device.type].get(call.op)
    return predicate is not None and predicate(call)


def is_cheaper_than_copy(call: OperatorCall, copied_inputs: Sequence[TensorSpec]) -> bool:
    """Return whether copying `copied_inputs` to aligned memory would dominate the call's time."""
    copied_elements = sum(x.size for x in copied_inputs)
    if copied_elements <= 16 * _MAX_SMALL_ELEMENTS:
        return False
    if call.op in _PRODUCTS:
        return min(call.result.shape) < _MIN_ROWS_FOR_COPY
    return call.op in _GATHERS and call.result.size < copied_elements
