"""Resize images, volumes and signals, with the values of torch's `interpolate`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Shaped
from numpy.lib.array_utils import normalize_axis_tuple

from fnlib.kernels.resize.cpu import MIN_VECTORIZED_LENGTH
from fnlib.kernels.resize.primitive import resample_axes
from fnlib.kernels.resize.weights import MODES, AxisResampling

# The slowdown of a pass whose inner loop is too short to vectorize.
_SCALAR_COST = 3


def resize(
    x: Shaped[ArrayLike, "..."],
    size: int | Sequence[int] | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "bilinear",
    align_corners: bool = False,
    antialias: bool = False,
    axes: int | Sequence[int] | None = None,
) -> Shaped[Array, "..."]:
    """Resize some axes of `x`, as `torch.nn.functional.interpolate` does.

    Args:
        x: A floating-point or `uint8` array. The nearest-neighbor modes accept any dtype.
        size: The new length of each axis, or one length for all.
        scale: An alternative to `size`: torch's `scale_factor`, for each axis or for all.
        mode: `"nearest"`, `"nearest-exact"`, `"bilinear"`, `"bicubic"`, `"lanczos"` or `"area"`.
            Each applies to any number of axes.
        align_corners: Whether to align the centers of the first and last samples, instead of their
            outer edges.
        antialias: Whether to widen the filter when downsampling.
        axes: The axes to resize. The default is the last two, or as many trailing axes as `size` or
            `scale` has entries. Use `axes=(-3, -2)` for channels-last images.

    Returns:
        The resized array, with the dtype of `x`.

    Raises:
        TypeError: If `size` is not integers, `scale` is not numbers, or `mode` does not support the
            dtype of `x`.
        ValueError: If the arguments are inconsistent, or a resized axis is empty or symbolic.

    Example:
        >>> resize(jnp.ones((1, 3, 500, 400)), (256, 256), mode="bicubic").shape
        (1, 3, 256, 256)
    """
    if not isinstance(x, jax.Array):
        x = _to_jax_array(x)
    size, scale, axes = _to_hashable(size), _to_hashable(scale), _to_hashable(axes)
    # Check the types outside `jit`, whose cache does not distinguish 2.0 from 2.
    lengths = size if isinstance(size, tuple) else (size,)
    if size is not None and not all(type(length) is int for length in lengths):
        raise TypeError(f"size must be integers, got {size}. For a factor, use scale=.")
    factors = scale if isinstance(scale, tuple) else (scale,)
    if scale is not None and not all(type(factor) in (int, float) for factor in factors):
        raise TypeError(f"scale must be a number or one number per axis, got {scale!r}.")
    return _resize_jitted(x, size, scale, mode, bool(align_corners), bool(antialias), axes)


@functools.partial(jax.jit, static_argnums=range(1, 7))
def _resize_jitted(
    x: Any, size: Any, scale: Any, mode: str, align_corners: bool, antialias: bool, axes: Any
) -> Shaped[Array, "..."]:
    dtype = x.dtype
    _check_mode(mode, align_corners, antialias, dtype)
    # In these modes, a factor too close to 1 to change the length still shifts the samples.
    shifts_samples = mode == "nearest-exact" or (
        mode == "bicubic" and not antialias and dtype != jnp.uint8
    )
    passes = {}
    for axis, output_length, factor in _resolve_targets(x.shape, size, scale, axes):
        input_length = x.shape[axis]
        if align_corners:
            step = (input_length - 1) / (output_length - 1) if output_length > 1 else 0.0
        else:
            step = input_length / output_length if factor is None else 1 / factor
        if output_length != input_length or (step != 1 and shifts_samples):
            passes[axis] = AxisResampling(
                mode, input_length, output_length, step, align_corners, antialias
            )

    if mode.startswith("nearest"):
        order = _order_passes(x.shape, passes)
    elif dtype == jnp.uint8 and mode != "area":
        # Torch rounds to bytes after each pass, so the result depends on the order.
        order = sorted(passes, reverse=True)
    else:
        order = _order_passes(x.shape, passes)
        x = x.astype(jnp.float32) if dtype.itemsize < 4 else x
    x = resample_axes(x, {axis: passes[axis] for axis in order})
    return (jnp.round(x) if dtype == jnp.uint8 != x.dtype else x).astype(dtype)


def _order_passes(shape: Sequence[Any], passes: dict[int, AxisResampling]) -> list[int]:
    """Downsample first and upsample last, but run a scalar pass where the array is smallest."""

    def compute_rank(axis: int) -> float:
        inner_size = math.prod(shape[axis + 1 :])
        is_scalar = isinstance(inner_size, int) and inner_size < MIN_VECTORIZED_LENGTH
        resampling = passes[axis]
        growth = resampling.output_length / resampling.input_length
        # This rank gives the optimal order for a chain of filters with costs and selectivities.
        cost = max(growth, 1) if resampling.antialias else growth
        return (growth - 1) / (cost * (_SCALAR_COST if is_scalar else 1))

    return sorted(passes, key=compute_rank)


def _check_mode(mode: str, align_corners: bool, antialias: bool, dtype: np.dtype) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, got {mode!r}.")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError(
            "mode='lanczos' requires antialias=True and align_corners=False, "
            f"got {antialias=} and {align_corners=}."
        )
    if (align_corners or antialias) and mode not in ("bilinear", "bicubic", "lanczos"):
        option = "align_corners" if align_corners else "antialias"
        raise ValueError(f"{option}=True requires mode 'bilinear' or 'bicubic', got {mode!r}.")
    is_interpolable = dtype == jnp.uint8 or jnp.issubdtype(dtype, jnp.floating)
    if not (is_interpolable or mode.startswith("nearest")):
        raise TypeError(
            f"mode={mode!r} requires x to hold floats or uint8, got {dtype}. "
            "Convert x, or use mode='nearest' for labels."
        )


def _resolve_targets(
    shape: Sequence[Any], size: Any, scale: Any, axes: Any
) -> list[tuple[int, int, float | None]]:
    """Return each axis to resize, with its new length and the caller's factor, if any."""
    if (size is None) == (scale is None):
        raise ValueError(f"Expected either size or scale, got {size=} and {scale=}.")
    name, argument = ("scale", scale) if size is None else ("size", size)
    if axes is None:
        axes = range(-len(argument) if isinstance(argument, tuple) else -2, 0)
        if len(axes) > len(shape):
            raise ValueError(
                f"{name}={argument} resizes the last {len(axes)} axes, but x has shape {shape}. "
                "Choose the axes with axes=."
            )
    axes = normalize_axis_tuple(axes, len(shape), "axes")
    values = argument if isinstance(argument, tuple) else (argument,) * len(axes)
    if len(values) != len(axes):
        raise ValueError(f"{name} must have one entry per axis in axes={axes}, got {argument}.")
    targets = []
    for axis, value in zip(axes, values, strict=True):
        if not isinstance(shape[axis], int) or shape[axis] == 0:
            raise ValueError(f"Axis {axis} of x must have a static length above 0, got {shape}.")
        length = value if scale is None else shape[axis] * value
        if not 1 <= length < 2**31:
            raise ValueError(
                f"{name}={argument} gives axis {axis} the length {length}; expected 1 to 2**31 - 1."
            )
        targets.append((axis, math.floor(length), None if scale is None else float(value)))
    return targets


def _to_jax_array(x: Any) -> Shaped[Array, "..."]:
    if not isinstance(x, np.ndarray):
        return jnp.asarray(x)
    # JAX rejects big-endian arrays, which formats such as FITS produce.
    array = jnp.asarray(x.astype(x.dtype.newbyteorder("="), copy=False))
    if x.dtype.kind in "iu" and array.itemsize < x.itemsize and not np.array_equal(array, x):
        raise ValueError(
            f"x has {x.dtype.name} values that do not fit in {array.dtype}. "
            "Call resize under jax.enable_x64(True) to preserve them."
        )
    return array


def _to_hashable(value: Any) -> Any:
    """Convert lists and concrete arrays to tuples of Python numbers."""
    if value is None or (isinstance(value, tuple) and all(type(item) is int for item in value)):
        return value
    converted = np.asarray(value).tolist()
    return tuple(converted) if isinstance(converted, list) else converted
