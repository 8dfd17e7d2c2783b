"""Sampling from discrete distributions by inverting their cumulative sums."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fnlib.circuits._model.schedule import get_category_bucket
from fnlib.jaxprs.boundary import create_float_range

# Up to this length, a product with a triangular matrix is the fastest cumulative sum.
_MAX_TRIANGULAR_LENGTH = 128


def sample_index(
    masses: Float[Array, "*any choice"], uniform: Float[Array, "*any"]
) -> Int[Array, "*any"]:
    """Invert the distribution function at `uniform`. Rounding never selects a zero mass."""
    offsets = _compute_exclusive_cumsum(masses)
    is_reached = offsets <= uniform[..., None] * (offsets[..., -1:] + masses[..., -1:])
    # XLA:CPU vectorizes a maximum over floats, but not one over integers.
    indices = create_float_range(masses.shape[-1], masses.dtype)
    return jnp.where(is_reached & (masses > 0), indices, 0).max(-1).astype(jnp.int32)


def sample_from_columns(
    masses: Float[Array, "choice unit"],
    units: Int[Array, " batch"],
    uniforms: Float[Array, "2 batch"],
) -> Int[Array, " batch"]:
    """Sample from `masses[:, units]` in two stages: a block of choices, then one choice in it."""
    blocks = _split_into_blocks(masses.T)
    block = sample_index(blocks.sum(-1)[units], uniforms[0])
    return block * blocks.shape[-1] + sample_index(blocks[units, block], uniforms[1])


def _compute_exclusive_cumsum(masses: Float[Array, "*any choice"]) -> Float[Array, "*any choice"]:
    length = masses.shape[-1]
    if length <= _MAX_TRIANGULAR_LENGTH:
        return jnp.matmul(masses, np.tri(length, k=-1, dtype=masses.dtype).T, precision="highest")
    blocks = _split_into_blocks(masses)
    sums = _compute_exclusive_cumsum(blocks) + _compute_exclusive_cumsum(blocks.sum(-1))[..., None]
    return sums.reshape(*masses.shape[:-1], math.prod(blocks.shape[-2:]))[..., :length]


def _split_into_blocks(masses: Float[Array, "*any choice"]) -> Float[Array, "*any block offset"]:
    # The size depends only on the bucket, so a fold's padding does not change its samples.
    *batch_shape, length = masses.shape
    size = math.isqrt(get_category_bucket(length))
    padded = jnp.pad(masses, [(0, 0)] * len(batch_shape) + [(0, -length % size)])
    return padded.reshape(*batch_shape, -(-length // size), size)
