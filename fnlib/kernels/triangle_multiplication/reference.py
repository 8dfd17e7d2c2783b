"""The definition of triangle multiplication, as three stages that a caller can chunk.

Each stage treats the entries of one axis independently: rows, then channels, then rows again.
"""

from typing import NamedTuple

import jax
from jax import lax
from jaxtyping import Array, Float, Shaped

from fnlib.kernels.dense.api import (
    contract,
    normalize_channels,
    project,
    project_to_channels_first,
    to_channels_last,
)


class TriangleWeights(NamedTuple):
    """The weights of the update. The two `factor_` arrays stack the left and right projections."""

    input_scale: Float[Array, " channel"]
    input_offset: Float[Array, " channel"]
    factor_value: Float[Array, "2*hidden channel"]
    factor_gate: Float[Array, "2*hidden channel"]
    product_scale: Float[Array, " hidden"]
    product_offset: Float[Array, " hidden"]
    output_value: Float[Array, "channel hidden"]
    output_gate: Float[Array, "channel channel"]


def project_factors(
    rows: Float[Array, "row n channel"],
    mask: Shaped[Array, "row n"] | None,
    weights: TriangleWeights,
    precision: lax.PrecisionLike,
) -> Float[Array, "2 hidden row n"]:
    """Compute the gated left and right projections of the edges."""
    x = normalize_channels(rows, weights.input_scale, weights.input_offset)
    gate = jax.nn.sigmoid(project_to_channels_first(x, weights.factor_gate, precision))
    factors = gate * project_to_channels_first(x, weights.factor_value, precision)
    if mask is not None:
        factors *= mask
    return factors.reshape(2, len(weights.product_scale), *rows.shape[:-1])


def multiply_factors(
    factors: Float[Array, "2 hidden n n"], precision: lax.PrecisionLike
) -> Float[Array, "hidden n n"]:
    """Sum the products of the two factors over the third node of each triangle."""
    return contract("cik,cjk->cij", factors[0], factors[1], precision)


def project_product(
    rows: Float[Array, "row n channel"],
    product: Float[Array, "hidden row n"],
    weights: TriangleWeights,
    precision: lax.PrecisionLike,
) -> Float[Array, "row n channel"]:
    """Compute the gated update of `rows` from their part of the product."""
    x = normalize_channels(rows, weights.input_scale, weights.input_offset)
    y = normalize_channels(to_channels_last(product), weights.product_scale, weights.product_offset)
    gate = jax.nn.sigmoid(project(x, weights.output_gate, precision))
    return gate * project(y, weights.output_value, precision)


def multiply_triangles(
    z: Float[Array, "n n channel"],
    mask: Shaped[Array, "n n"],
    weights: TriangleWeights,
    outgoing: bool,
    precision: lax.PrecisionLike = None,
) -> Float[Array, "n n channel"]:
    """Compute the update of each edge from its outgoing or incoming edges."""
    # The incoming edges of `z` are the outgoing edges of its transpose.
    edges = (z, mask) if outgoing else (z.swapaxes(0, 1), mask.T)
    product = multiply_factors(project_factors(*edges, weights, precision), precision)
    return project_product(z, product, weights, precision)
