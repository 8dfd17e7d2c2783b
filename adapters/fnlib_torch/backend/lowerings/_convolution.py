"""Convolutions, regular and transposed, in any number of dimensions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fnlib_torch.backend._specs import TensorSpec
from fnlib_torch.backend.lowerings._arithmetic import (
    check_same_dtype,
    get_precision,
    reduce_sum,
    repeat_per_axis,
    upcast,
)
from fnlib_torch.backend.lowerings._table import FLOATS, assume_true, register_lowering


@register_lowering("convolution", FLOATS)
def lower_convolution(out: TensorSpec, x: Array, weight: Array, *settings: Any) -> Array:
    _assume_finite(out, weight)
    return _convolve_images(out, x, weight, *settings)


@register_lowering("convolution_backward", FLOATS)
def lower_convolution_backward(
    out: Sequence[TensorSpec | None], grad: Array, x: Array, weight: Array, _: Any, *settings: Any
) -> list[Array]:
    spec = next(filter(None, out))
    _assume_finite(spec, grad, x, weight)
    y, pullback = jax.vjp(
        lambda x, weight: _convolve_images(spec, x, weight, None, *settings[:-1]), x, weight
    )
    bias_grad = reduce_sum(upcast(grad), [0, *range(2, grad.ndim)]).ravel()
    return [*pullback(grad.astype(y.dtype)), bias_grad]


def _assume_finite(out: TensorSpec, *operands: Array) -> None:
    """XLA:CPU multiplies by the zeros of padding and dilation, which turns infinities into NaN."""
    if out.device.type == "cpu":
        for operand in operands:
            assume_true(jnp.isfinite(operand))


def _convolve_images(
    out: TensorSpec,
    x: Float[Array, "batch channel *space"],
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    group_count: int,
) -> Float[Array, "batch feature *new_space"]:
    check_same_dtype(x, weight, bias)
    rank, kernel_size = x.ndim - 2, weight.shape[2:]
    stride, padding, dilation = (repeat_per_axis(v, rank) for v in (stride, padding, dilation))
    pad_widths, input_dilation = [(p, p) for p in padding], (1,) * rank
    if transposed:
        # Convolve the dilated input with each group's kernel, transposed and flipped.
        weight = weight.reshape(group_count, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(-1, *weight.shape[2:]), range(2, x.ndim))
        margins = [d * (k - 1) - p for d, k, p in zip(dilation, kernel_size, padding, strict=True)]
        extras = repeat_per_axis(output_padding, rank)
        pad_widths = [(m, m + extra) for m, extra in zip(margins, extras, strict=True)]
        stride, input_dilation = input_dilation, stride
    y = lax.conv_general_dilated(
        *((upcast(x), upcast(weight)) if out.device.type == "cpu" else (x, weight)),
        window_strides=stride,
        padding=pad_widths,
        lhs_dilation=input_dilation,
        rhs_dilation=dilation,
        feature_group_count=group_count,
        precision=get_precision(out.device, is_convolution=True),
    )
    return y if bias is None else y + bias.reshape(out.shape[1], *[1] * rank)
