"""Layer, group and batch normalization. The gradient of group normalization is decomposed."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax
from jaxtyping import Array

from fnlib_torch.backend._specs import TensorSpec
from fnlib_torch.backend.lowerings._arithmetic import reduce_mean, reduce_sum, upcast
from fnlib_torch.backend.lowerings._table import FLOATS, register_lowering

type Specs = Sequence[TensorSpec]


def _compute_moments(x: Array, axes: Sequence[int], device: torch.device) -> tuple[Array, Array]:
    mean = reduce_mean(x, axes, device)
    return mean, reduce_mean(jnp.square(_center_for_reduction(x, mean)), axes, device)


def _center_for_reduction(x: Array, mean: Array) -> Array:
    """Return `x - mean` in a form that XLA does not share, through memory, with the result's."""
    return x + -mean


def _apply_affine(
    x: Array, weight: Array | None, bias: Array | None, shape: Sequence[int]
) -> Array:
    x = x if weight is None else x * upcast(weight).reshape(shape)
    return x if bias is None else x + upcast(bias).reshape(shape)


def _get_channel_shape(x: Array) -> tuple[int, ...]:
    return x.shape[1], *[1] * (x.ndim - 2)


def _compute_batch_moments(x: Array, device: torch.device) -> tuple[Array, Array]:
    mean, variance = _compute_moments(upcast(x), [0, *range(2, x.ndim)], device)
    return mean.ravel(), variance.ravel()


@register_lowering("native_layer_norm", FLOATS)
def lower_layer_norm(
    out: Specs, x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> list[Array]:
    x = upcast(x)
    mean, variance = _compute_moments(x, range(x.ndim - len(shape), x.ndim), out[0].device)
    scale = lax.rsqrt(variance + eps)
    return [_apply_affine((x - mean) * scale, weight, bias, shape), mean, scale]


@register_lowering("native_layer_norm_backward", FLOATS)
def lower_layer_norm_backward(
    out: Specs, grad: Array, x: Array, shape: Sequence[int], mean: Array, scale: Array, *rest: Any
) -> list[Array]:
    weight, _bias, _output_mask = rest
    batch_axes, axes = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    grad, scale = upcast(grad), upcast(scale)
    normalized = (upcast(x) - upcast(mean)) * scale
    normalized_grad = _apply_affine(grad, weight, None, shape)
    mean_grad = reduce_sum(normalized_grad, axes) / math.prod(shape)
    variance_grad = reduce_sum(normalized_grad * normalized, axes) / math.prod(shape)
    return [
        (normalized_grad - mean_grad - normalized * variance_grad) * scale,
        reduce_sum(grad * normalized, batch_axes).reshape(shape),
        reduce_sum(grad, batch_axes).reshape(shape),
    ]


@register_lowering("native_group_norm", FLOATS)
def lower_group_norm(
    out: Specs, x: Array, weight: Array | None, bias: Array | None, *settings: Any
) -> list[Array]:
    *_, group_count, eps = settings
    grouped = upcast(x).reshape(len(x), group_count, -1, *x.shape[2:])
    mean, variance = _compute_moments(grouped, range(2, grouped.ndim), out[0].device)
    scale = lax.rsqrt(variance + eps)
    normalized = ((grouped - mean) * scale).reshape(x.shape)
    y = _apply_affine(normalized, weight, bias, _get_channel_shape(x))
    return [y, mean.reshape(out[1].shape), scale.reshape(out[2].shape)]


@register_lowering("_native_batch_norm_legit_no_training", FLOATS)
def lower_batch_norm_inference(
    out: Specs, x: Array, weight: Any, bias: Any, mean: Array, variance: Array, _: Any, eps: float
) -> list[Array]:
    shape, mean, scale = _get_channel_shape(x), upcast(mean), lax.rsqrt(upcast(variance) + eps)
    factor = _apply_affine(scale, weight, None, scale.shape)
    y = _apply_affine(upcast(x) - mean.reshape(shape), factor, bias, shape)
    # In inference on a CPU, the saved statistics are empty.
    return [y, mean.ravel()[: out[1].size], scale.ravel()[: out[2].size]]


@register_lowering("_native_batch_norm_legit.no_stats", FLOATS)
def lower_batch_norm_without_running_stats(
    out: Specs, x: Array, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> list[Array]:
    moments = _compute_batch_moments(x, out[0].device)
    return lower_batch_norm_inference(out, x, weight, bias, *moments, momentum, eps)


@register_lowering("_native_batch_norm_legit_functional", FLOATS)
def lower_batch_norm(out: Specs, x: Array, weight: Any, bias: Any, *rest: Any) -> list[Array]:
    running_mean, running_variance, training, momentum, eps = rest
    mean, variance = running_mean, running_variance
    if training:
        mean, variance = _compute_batch_moments(x, out[0].device)
        count = x.size // x.shape[1]
        unbiased_variance = variance * (count / (count - 1))
        running_mean = (1 - momentum) * upcast(running_mean) + momentum * mean
        running_variance = (1 - momentum) * upcast(running_variance) + momentum * unbiased_variance
    results = lower_batch_norm_inference(out, x, weight, bias, mean, variance, momentum, eps)
    return [*results, running_mean, running_variance]


@register_lowering("native_batch_norm_backward", FLOATS)
def lower_batch_norm_backward(
    out: Specs, grad: Array, x: Array, weight: Array | None, *rest: Any
) -> list[Array]:
    running_mean, running_variance, mean, scale, training, eps, _output_mask = rest
    if not training:
        mean, scale = running_mean, lax.rsqrt(upcast(running_variance) + eps)
    axes, shape, count = [0, *range(2, x.ndim)], _get_channel_shape(x), x.size // x.shape[1]
    grad, x = upcast(grad), upcast(x)
    mean, scale = upcast(mean).reshape(shape), upcast(scale).reshape(shape)
    bias_grad = reduce_sum(grad, axes)
    weight_grad = reduce_sum(grad * _center_for_reduction(x, mean), axes) * scale
    if training:
        grad = grad - bias_grad / count - (x - mean) * (weight_grad * scale / count)
    input_grad = grad * _apply_affine(scale, weight, None, shape)
    return [input_grad, weight_grad.ravel(), bias_grad.ravel()]
