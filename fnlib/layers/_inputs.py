"""Validate a layer's arguments."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from fnlib._common import is_integer


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not is_integer(size) or size < 1:
            raise ValueError(f"`{name}` must be a positive integer, got {size!r}.")


def to_activations(name: str, x: ArrayLike, *axes: int | str) -> Array:
    """Check that `x` is real and ends in `axes`. Axes with the same name must have one length."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"`{name}` must have a floating-point dtype, got {x.dtype}.")
    trailing_shape = x.shape[-len(axes) :]
    lengths = {a: n for a, n in zip(axes, trailing_shape, strict=False) if isinstance(a, str)}
    if trailing_shape != tuple(lengths.get(axis, axis) for axis in axes):
        expected = ", ".join(map(str, axes))
        raise ValueError(f"`{name}` must have shape (..., {expected}), got {x.shape}.")
    return x


def to_mask(
    name: str, mask: ArrayLike | None, x: Array | jax.ShapeDtypeStruct, min_ndim: int
) -> Array | None:
    """Check that `mask` has one entry for each vector in `x`, and broadcast its batch axes."""
    if mask is None:
        return None
    mask, shape = jnp.asarray(mask), x.shape[:-1]
    is_compatible = min_ndim <= mask.ndim <= len(shape) and all(
        length == expected or (length == 1 and axis >= min_ndim)
        for axis, (length, expected) in enumerate(zip(mask.shape[::-1], shape[::-1], strict=False))
    )
    if not is_compatible:
        raise ValueError(f"`{name}` must have shape {shape}, got {mask.shape}.")
    return jnp.broadcast_to(mask, shape).astype(x.dtype)
