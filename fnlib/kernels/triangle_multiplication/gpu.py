"""Adapters for the triangle multiplication kernels of tokamax and cuEquivariance."""

import importlib
from typing import Any

import jax
from jax import lax
from jaxtyping import Array

from fnlib.kernels.dense.api import LAYER_NORM_EPSILON, resolve_precision
from fnlib.kernels.triangle_multiplication.reference import TriangleWeights


def multiply_triangles_tokamax(
    z: Array,
    mask: Array,
    weights: TriangleWeights,
    outgoing: bool,
    precision: lax.PrecisionLike = None,
    backend: Any = "mosaic",
) -> Array:
    """Compute `reference.multiply_triangles` with tokamax's Mosaic kernel."""
    import tokamax  # ty: ignore[import-not-found]

    def to_factor_layout(weight: Array) -> Array:
        factors = weight.T.reshape(z.shape[-1], 2, -1)
        # For incoming edges, tokamax follows AlphaFold 2 and swaps the two factors.
        return factors if outgoing else factors[:, ::-1]

    weights = jax.tree.map(lambda weight: weight.astype(z.dtype), weights)
    return tokamax.triangle_multiplication(
        z,
        mask != 0,
        to_factor_layout(weights.factor_value),
        to_factor_layout(weights.factor_gate),
        weights.output_value.T,
        weights.output_gate.T,
        weights.input_scale,
        weights.input_offset,
        weights.product_scale,
        weights.product_offset,
        "outgoing" if outgoing else "incoming",
        precision=resolve_precision(precision),
        epsilon=LAYER_NORM_EPSILON,
        implementation=backend,
    )


def multiply_triangles_cuequivariance(
    z: Array,
    mask: Array,
    weights: TriangleWeights,
    outgoing: bool,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Compute `reference.multiply_triangles` with cuEquivariance's kernels."""
    library = importlib.import_module("cuequivariance_jax")
    modes = importlib.import_module("cuequivariance_jax.triangle").Precision
    is_full_precision = resolve_precision(precision) in (lax.Precision.HIGHEST, "highest")
    weights = jax.tree.map(lambda weight: weight.astype(z.dtype), weights)
    return library.triangle_multiplicative_update(
        z,
        "outgoing" if outgoing else "incoming",
        mask=mask.astype(z.dtype),
        norm_in_weight=weights.input_scale,
        norm_in_bias=weights.input_offset,
        p_in_weight=weights.factor_value,
        g_in_weight=weights.factor_gate,
        norm_out_weight=weights.product_scale,
        norm_out_bias=weights.product_offset,
        p_out_weight=weights.output_value,
        g_out_weight=weights.output_gate,
        eps=LAYER_NORM_EPSILON,
        precision=modes.IEEE if is_full_precision and z.dtype == "float32" else modes.DEFAULT,
    )
