"""The contraction of a Tucker layer, with a derivative whose transpose is fast on XLA:CPU."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fnlib.jaxprs.boundary import boundary
from fnlib.tuning import current_platform


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def contract_bilinear(
    left: Float[Array, "batch left"],
    right: Float[Array, "batch right"],
    weight: Float[Array, "left*right output"],
    precision: lax.PrecisionLike,
) -> Float[Array, "batch output"]:
    """Multiply each row's flattened outer product by `weight`."""
    # With the batch last, every loop and every sum is vectorized.
    left, right, weight = boundary((left.T, right.T, weight.T))
    return _apply_weight(weight, left[:, None] * right, precision)


@contract_bilinear.defjvp
def _differentiate_bilinear(
    precision: lax.PrecisionLike, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Written for its transpose, which is two row-major products and two sums of slices."""
    (left, right, weight), (d_left, d_right, d_weight) = primals, tangents
    left_transposed, right_transposed, d_left, d_right = boundary(
        (left.T, right.T, d_left.T, d_right.T)
    )
    d_pairs = _multiply_pairs(left_transposed, d_right, 0) + _multiply_pairs(
        right_transposed, d_left, 1
    )
    d_half = jnp.matmul(
        left_transposed.T, boundary(d_weight.reshape(len(left_transposed), -1)), precision=precision
    )
    d_half = boundary(d_half).reshape(*right.shape, weight.shape[1])
    tangent = _apply_weight(weight.T, d_pairs, precision) + (right[..., None] * d_half).sum(1)
    return contract_bilinear(*primals, precision), tangent


def _apply_weight(
    weight: Float[Array, "output left*right"],
    pairs: Float[Array, "left right batch"],
    precision: lax.PrecisionLike,
) -> Float[Array, "batch output"]:
    return boundary(jnp.matmul(weight, boundary(lax.collapse(pairs, 0, 2)), precision=precision)).T


def _multiply_pairs(
    factor: Float[Array, "m batch"], tangent: Float[Array, "n batch"], axis: int
) -> Float[Array, "m n batch"] | Float[Array, "n m batch"]:
    """Return all pairwise products, with the index of `factor` along `axis`."""
    factor, tangent = jnp.expand_dims(factor, 1 - axis), jnp.expand_dims(tangent, axis)
    if (count := factor.shape[axis]) > current_platform().longest_unrolled_sum // 2:
        return factor * tangent
    return lax.concatenate([row * tangent for row in jnp.split(factor, count, axis)], axis)
