"""Matrix products and distances."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fnlib_torch.backend._specs import TensorSpec
from fnlib_torch.backend.lowerings._arithmetic import (
    cast,
    check_same_dtype,
    get_compute_dtype,
    get_precision,
    upcast,
)
from fnlib_torch.backend.lowerings._reductions import compute_norm
from fnlib_torch.backend.lowerings._table import FLOATS, NUMBERS, register_lowering


@register_lowering("mm bmm", (*NUMBERS, jnp.complexfloating))
def lower_matmul(out: TensorSpec, x: Array, y: Array) -> Array:
    check_same_dtype(x, y)
    accumulator = get_compute_dtype(x.dtype)
    return jnp.matmul(x, y, precision=get_precision(out.device), preferred_element_type=accumulator)


@register_lowering("addmm baddbmm", NUMBERS)
def lower_addmm(out: TensorSpec, bias: Array, x: Array, y: Array, beta: Any, alpha: Any) -> Array:
    check_same_dtype(bias, x)
    product = lower_matmul(out, x, y)
    product = product if alpha == 1 else product * cast(alpha, product.dtype)
    if beta == 0:  # Torch then ignores NaNs in the bias.
        return product
    return product + (upcast(bias) if beta == 1 else upcast(bias) * cast(beta, product.dtype))


@register_lowering("_cdist_forward", FLOATS)
def lower_cdist(
    out: TensorSpec,
    x: Float[Array, "*batch m d"],
    y: Float[Array, "*batch n d"],
    p: float,
    mode: Any,
) -> Float[Array, "*batch m n"]:
    check_same_dtype(x, y)
    differences = upcast(x)[..., None, :] - upcast(y)[..., None, :, :]
    return compute_norm(differences, p, [-1])[..., 0]


@register_lowering("_pdist_forward", FLOATS)
def lower_pdist(out: TensorSpec, x: Float[Array, "n d"], p: float) -> Float[Array, " pair"]:
    return lower_cdist(out, x, x, p, None)[np.triu_indices(len(x), 1)]
