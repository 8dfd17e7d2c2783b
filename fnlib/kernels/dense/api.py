"""Dense building blocks. Each computes in the dtype of its input and casts weights to it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, DTypeLike, Float

from fnlib.jaxprs.products import transpose_blocked

LAYER_NORM_EPSILON = 1e-5


def promote_to_float32(dtype: DTypeLike) -> jnp.dtype:
    """Return the dtype for statistics and softmaxes, which is at least float32."""
    return jnp.promote_types(dtype, jnp.float32)


def resolve_precision(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    """Replace None with the precision that is as accurate as the dtype on every device."""
    return lax.Precision.HIGHEST if precision is None else precision


def contract(
    subscripts: str,
    x: Array,
    y: Array,
    precision: lax.PrecisionLike,
    dtype: DTypeLike | None = None,
) -> Array:
    """Compute an einsum with results of `dtype`, in full precision if `precision` is None."""
    precision = resolve_precision(precision)
    return jnp.einsum(subscripts, x, y, precision=precision, preferred_element_type=dtype)


def project(
    x: Float[Array, "... input"], weight: Float[Array, "output input"], precision: lax.PrecisionLike
) -> Float[Array, "... output"]:
    """Compute `x @ weight.T` as one two-dimensional product."""
    y = contract("ni,oi->no", x.reshape(-1, x.shape[-1]), weight.astype(x.dtype), precision)
    return y.reshape(*x.shape[:-1], len(weight))


def project_to_channels_first(
    x: Float[Array, "... input"], weight: Float[Array, "output input"], precision: lax.PrecisionLike
) -> Float[Array, "output ..."]:
    """Compute `project` with the channel axis first, which the product does without a transpose."""
    y = contract("oi,ni->on", weight.astype(x.dtype), x.reshape(-1, x.shape[-1]), precision)
    return y.reshape(len(weight), *x.shape[:-1])


def normalize_channels(
    x: Float[Array, "... channel"],
    scale: Float[Array, " channel"] | None = None,
    offset: Float[Array, " channel"] | None = None,
) -> Float[Array, "... channel"]:
    """Apply layer normalization to the last axis, with statistics in at least float32."""
    y = x.reshape(-1, x.shape[-1]).astype(promote_to_float32(x.dtype))
    y -= y.mean(-1, keepdims=True)
    y *= lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + LAYER_NORM_EPSILON)
    if scale is not None:
        y *= scale.astype(y.dtype)
    if offset is not None:
        y += offset.astype(y.dtype)
    return y.astype(x.dtype).reshape(x.shape)


def to_channels_last(x: Float[Array, "channel *rest"]) -> Float[Array, "*rest channel"]:
    """Move axis 0 to the end."""
    matrix = lax.platform_dependent(
        lax.collapse(x, 1), cpu=transpose_blocked, default=jnp.transpose
    )
    return matrix.reshape(*x.shape[1:], len(x))
