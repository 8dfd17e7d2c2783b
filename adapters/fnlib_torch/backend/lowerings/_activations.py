"""Activation functions, softmax, and their gradients.

Torch has a fused kernel for each of these. A lowering, unlike a decomposition, keeps that kernel
available for segments that run in torch.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings._arithmetic import (
    cast,
    compute_maximum,
    compute_minimum,
    normalize_axes,
    reduce_sum,
    upcast,
)
from fnlib_torch.backend.lowerings._table import FLOATS, NUMBERS, register_lowering

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@register_lowering("relu", NUMBERS)
def lower_relu(out: TensorSpec, x: Array) -> Array:
    return jnp.where(x < 0, 0, x)


@register_lowering("threshold_backward", FLOATS)
def lower_threshold_backward(out: TensorSpec, grad: Array, x: Array, threshold: float) -> Array:
    return jnp.where(upcast(x) <= threshold, 0, grad)


@register_lowering("leaky_relu", FLOATS)
def lower_leaky_relu(out: TensorSpec, x: Array, slope: float) -> Array:
    return jnp.where(x > 0, x, upcast(x) * slope)


@register_lowering("hardtanh", FLOATS)
def lower_hardtanh(out: TensorSpec, x: Array, low: Any, high: Any) -> Array:
    return compute_minimum(compute_maximum(x, cast(low, x.dtype)), cast(high, x.dtype))


@register_lowering("elu", FLOATS)
def lower_elu(out: TensorSpec, x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    x = upcast(x)
    return jnp.where(x > 0, x * scale, jnp.expm1(x * input_scale) * (alpha * scale))


@register_lowering("silu", FLOATS)
def lower_silu(out: TensorSpec, x: Array) -> Array:
    x = upcast(x)
    return x / (1 + lax.exp(-x))


@register_lowering("sigmoid_backward", FLOATS)
def lower_sigmoid_backward(out: TensorSpec, grad: Array, y: Array) -> Array:
    y = upcast(y)
    return upcast(grad) * (1 - y) * y


@register_lowering("tanh_backward", FLOATS)
def lower_tanh_backward(out: TensorSpec, grad: Array, y: Array) -> Array:
    y = upcast(y)
    return upcast(grad) * (1 - y * y)


def _compute_gelu_gate(x: Array, approximate: str) -> Array:
    """Return `2 * cdf(x) - 1` for the standard normal distribution, or its approximation."""
    if approximate == "none":
        return lax.erf(x * math.sqrt(0.5))
    if approximate == "tanh":
        return jnp.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x**3))
    raise UnsupportedError(f"approximate={approximate!r} is not 'none' or 'tanh'")


@register_lowering("gelu", FLOATS)
def lower_gelu(out: TensorSpec, x: Array, approximate: str) -> Array:
    x = upcast(x)
    return 0.5 * x * (1 + _compute_gelu_gate(x, approximate))


@register_lowering("gelu_backward", FLOATS)
def lower_gelu_backward(out: TensorSpec, grad: Array, x: Array, approximate: str) -> Array:
    x = upcast(x)
    gate = _compute_gelu_gate(x, approximate)
    if approximate == "none":
        density = lax.exp(-0.5 * x * x) * (0.5 * _GELU_SCALE)
    else:
        density = (1 - gate * gate) * (0.5 * _GELU_SCALE + 1.5 * _GELU_SCALE * _GELU_CUBIC * x**2)
    return upcast(grad) * (0.5 * (1 + gate) + x * density)


@register_lowering("_softmax", FLOATS)
def lower_softmax(out: TensorSpec, x: Array, dim: int, half_to_float: bool) -> Array:
    axes, x = normalize_axes(x, dim), upcast(x)
    shifted = x - x.max(axes, keepdims=True)
    if out.device.type == "cpu":
        # XLA:CPU's `exp` returns no subnormals, but a product does. Unlike `compute_exp`, this form
        # fuses into the library's reduction. The maximum stops XLA from merging the two factors.
        root = lax.exp(shifted * 0.5)
        weights = root * jnp.maximum(root, 0)
    else:
        weights = lax.exp(shifted)
    return weights / reduce_sum(weights, axes)


@register_lowering("_softmax_backward_data", FLOATS)
def lower_softmax_backward(out: TensorSpec, grad: Array, y: Array, dim: int, _: Any) -> Array:
    grad, y = upcast(grad), upcast(y)
    return y * (grad - reduce_sum(grad * y, normalize_axes(y, dim)))


@register_lowering("_log_softmax", FLOATS)
def lower_log_softmax(out: TensorSpec, x: Array, dim: int, half_to_float: bool) -> Array:
    axes, x = normalize_axes(x, dim), upcast(x)
    shifted = x - x.max(axes, keepdims=True)
    return shifted - jnp.log(reduce_sum(jnp.exp(shifted), axes))


@register_lowering("_log_softmax_backward_data", FLOATS)
def lower_log_softmax_backward(out: TensorSpec, grad: Array, y: Array, dim: int, _: Any) -> Array:
    grad = upcast(grad)
    return grad - jnp.exp(upcast(y)) * reduce_sum(grad, normalize_axes(y, dim))
