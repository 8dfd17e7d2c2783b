"""`interpolate` and its gradient, lowered to `resize`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import fnlib_torch.backend.lowerings.interpolate_operator  # noqa: F401  (defines operators)
from fnlib.kernels.resize.api import resize
from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings._table import FLOATS, register_lowering


@register_lowering("fnlib::upsample", (*FLOATS, jnp.uint8))
def lower_upsample(
    out: TensorSpec,
    x: Array,
    size: Sequence[int],
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> Array:
    for old_length, new_length, scale in zip(x.shape[2:], size, scales or (), strict=False):
        if new_length in (old_length, 2 * old_length) and scale != new_length / old_length:
            raise UnsupportedError("torch's kernels disagree for a scale that rounds to 1 or 2")
    # Resizing in memory order saves two transposes of a channels-last image.
    order = out.order
    resized = resize(
        x.transpose(order),
        None if scales else size,
        scale=scales,
        mode="bilinear" if mode.endswith("linear") else mode,
        align_corners=align_corners,
        antialias=antialias,
        axes=[order.index(axis) for axis in range(2, x.ndim)],
    )
    return resized.transpose(np.argsort(order))


@register_lowering("fnlib::upsample_backward", FLOATS)
def lower_upsample_backward(
    out: TensorSpec, grad: Array, old_size: Sequence[int], *settings: Any
) -> Array:
    zeros = jnp.zeros(out.shape, grad.dtype)
    return jax.vjp(lambda x: lower_upsample(out, x, grad.shape[2:], *settings), zeros)[1](grad)[0]
