"""`fnlib.layers.resize`, with the signature of `torch.nn.functional.interpolate`."""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jaxtyping import Array

from fnlib.kernels.resize.api import resize
from fnlib_torch._bridge.function import JaxFunction

# For torch's filtering modes: the mode of `resize`, and the number of spatial axes.
_FILTER_MODES = {
    "linear": ("bilinear", 1),
    "bilinear": ("bilinear", 2),
    "trilinear": ("bilinear", 3),
    "bicubic": ("bicubic", 2),
    "lanczos": ("lanczos", 2),
}
_MODES = ("nearest", "nearest-exact", "area", *_FILTER_MODES)


def interpolate(
    input: torch.Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """Resize the spatial axes of a tensor, as `torch.nn.functional.interpolate` does.

    Args:
        input: A tensor with a batch axis, a channel axis and one to three spatial axes.
        size: The new length of each spatial axis, or one length for all.
        scale_factor: An alternative to `size`: a factor for each spatial axis, or one for all.
        mode: One of torch's modes.
        align_corners: Whether to align the centers of the first and last samples.
        recompute_scale_factor: Whether to space samples by the rounded size, not by the factor.
        antialias: Whether to widen the filter when downsampling.

    Returns:
        A tensor with the dtype and memory format of `input`.

    Raises:
        ValueError: If the arguments are inconsistent.
        NotImplementedError: If `mode` is unknown or does not support the rank of `input`.

    Example:
        >>> interpolate(torch.ones(1, 3, 50, 40), (32, 32), mode="bicubic").shape
        torch.Size([1, 3, 32, 32])
    """
    axis_count = input.ndim - 2
    resize_mode = _to_resize_mode(mode, axis_count, align_corners)
    if (size is None) == (scale_factor is None):
        raise ValueError(f"Expected either size or scale_factor, got {size=} and {scale_factor=}.")
    if size is not None:
        if recompute_scale_factor:
            raise ValueError(f"recompute_scale_factor=True requires scale_factor, got {size=}.")
        size = tuple([operator.index(n) for n in _repeat_per_axis("size", size, axis_count)])
    else:
        factors = _repeat_per_axis("scale_factor", scale_factor, axis_count)
        scale_factor = tuple([float(factor) for factor in factors])
        if recompute_scale_factor:
            pairs = zip(input.shape[2:], scale_factor, strict=True)
            size, scale_factor = tuple([int(length * factor) for length, factor in pairs]), None
    settings = size, scale_factor, resize_mode, bool(align_corners), bool(antialias)
    # Resizing in the tensor's memory format avoids a copy of the input and of the result.
    if axis_count > 1 and _is_channels_last(input):
        return _resize_tensor(input.movedim(1, -1), 1, *settings).movedim(-1, 1)
    return _resize_tensor(input, 2, *settings)


def _to_resize_mode(mode: str, axis_count: int, align_corners: bool | None) -> str:
    if mode not in _MODES:
        raise NotImplementedError(f"mode must be one of {_MODES}, got {mode!r}.")
    if mode not in _FILTER_MODES and align_corners is not None:
        raise ValueError(f"align_corners requires a mode in {list(_FILTER_MODES)}, got {mode!r}.")
    resize_mode, required_count = _FILTER_MODES.get(mode, (mode, axis_count))
    if axis_count != required_count or axis_count not in (1, 2, 3):
        expected = required_count + 2 if mode in _FILTER_MODES else "3, 4 or 5"
        raise NotImplementedError(
            f"mode={mode!r} requires an input with {expected} axes, got {axis_count + 2}."
        )
    return resize_mode


def _repeat_per_axis(name: str, value: Any, axis_count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * axis_count
    if len(value) != axis_count:
        raise ValueError(
            f"{name} must have {axis_count} entries, one per spatial axis; got {value}."
        )
    return value


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.shape[1] > 1 and x.stride(1) == 1 and x.stride(-1) >= x.shape[1]


def _resize_array(
    x: Array, first_axis: int, size: Any, scale: Any, mode: str, corners: bool, antialias: bool
) -> Array:
    axes = tuple(range(first_axis, first_axis + x.ndim - 2))
    return resize(
        x, size, scale=scale, mode=mode, align_corners=corners, antialias=antialias, axes=axes
    )


def _evaluate_abstractly(x: Array, first_axis: int, size: Any, *settings: Any) -> Array:
    if size is None:
        return _resize_array(x, first_axis, size, *settings)
    return jnp.zeros((*x.shape[:first_axis], *size, *x.shape[first_axis + len(size) :]), x.dtype)


_resize_tensor = JaxFunction(_resize_array, _evaluate_abstractly)
