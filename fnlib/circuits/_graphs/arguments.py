"""Validate the shapes and PRNG keys that users pass."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from fnlib._common import check_integer


def to_data_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    """Return the shape of one data point, given a shape or a number of variables."""
    if not isinstance(shape, Sequence):
        return (check_integer("The number of variables", shape),)
    if not shape:
        raise ValueError(f"shape must have at least one axis, got {shape!r}.")
    return tuple(check_integer(f"Each axis of shape={shape}", length) for length in shape)


def to_seed_words(key: Any) -> UInt32[Array | np.ndarray, " 2"]:
    """Convert a PRNG key of any type to two words, which are on the host unless `key` is traced."""
    try:
        words = jax.random.key_data(key)
    except (TypeError, ValueError):
        raise TypeError(f"key must be a PRNG key like jax.random.key(0), got {key!r}.") from None
    if words.ndim != 1:
        raise ValueError(f"key must be a single PRNG key, got shape {words.shape[:-1]}.")
    if len(words) != 2:
        words = jax.random.bits(key, (2,), jnp.uint32)
    return words if isinstance(words, jax.core.Tracer) else np.asarray(words)
