"""The SwiGLU unit in tokamax's Mosaic kernel for GPUs and TPUs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fnlib.kernels.dense.api import resolve_precision


def apply_swiglu_tokamax(
    x: Array,
    gate_weight: Array,
    value_weight: Array,
    precision: lax.PrecisionLike = None,
    backend: Any = "mosaic",
) -> Array:
    """Compute `reference.apply_swiglu` without materializing the two projections."""
    import tokamax  # ty: ignore[import-not-found]

    weights = jnp.stack([gate_weight.T, value_weight.T], 1).astype(x.dtype)
    options = {"precision": resolve_precision(precision), "implementation": backend}
    return tokamax.gated_linear_unit(x, weights, activation=jax.nn.silu, **options)
