"""Operations on masks, whose entries are 1 (valid), 0 (masked) or -1 (alignment padding).

A fully masked row attends uniformly to its masked keys but not to alignment padding. Adding that
padding therefore changes no result, not even at masked positions.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

PADDING = -1

# The sum of squares in a layer norm cannot overflow float32 below this magnitude.
_MAX_MASKED_MAGNITUDE = 1e15


def sanitize_masked(
    x: Float[Array, "*shape channel"], mask: Float[Array, "*shape"] | None
) -> Float[Array, "*shape channel"]:
    """Replace NaN, infinite and huge values at masked positions with zero.

    Multiplying by the mask would not remove them from results or gradients. Other masked values
    are retained, because a masked edge still contributes to the attention bias.
    """
    if mask is None:
        return x
    limit = min(_MAX_MASKED_MAGNITUDE, float(jnp.finfo(x.dtype).max))
    return jnp.where((mask > 0)[..., None] | (abs(x) <= limit), x, 0)


def to_multiplier(mask: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return `mask` with alignment padding as 0."""
    return jnp.where(mask < 0, 0, mask)


def to_pair_mask(rows: Float[Array, " i"], columns: Float[Array, " j"]) -> Float[Array, "i j"]:
    """Return the outer product of two masks, in which alignment padding takes precedence."""
    is_padding = jnp.minimum(rows[:, None], columns) < 0
    return jnp.where(is_padding, PADDING, jnp.outer(rows, columns))


def pad_axis(x: Array, axis: int, length: int, value: int = 0) -> Array:
    """Append `value` along `axis` until it has `length`."""
    padding = [(0, length - n if i == axis % x.ndim else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, padding, constant_values=value)
