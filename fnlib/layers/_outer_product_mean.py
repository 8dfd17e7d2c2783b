"""The outer product mean: AlphaFold 2's algorithm 10 and AlphaFold 3's algorithm 9."""

import functools
from typing import Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from fnlib.kernels.dense.api import contract, promote_to_float32
from fnlib.layers._execution import map_chunks, map_examples
from fnlib.layers._inputs import check_sizes, to_activations, to_mask
from fnlib.layers._linear import LayerNorm, Linear
from fnlib.layers._masks import sanitize_masked, to_multiplier
from fnlib.layers._options import Options, check_options

# Added to the number of sequences that two positions share, which may be zero.
_COUNT_EPSILON = 1e-3


class OuterProductMean(eqx.Module):
    """Map an MSA to a pair update: edge `ij` gets a projection of `mean_s(a_si ⊗ b_sj)`.

    Args:
        channels: The size of the MSA's last axis.
        pair_channels: The size of the result's last axis.
        hidden: The size of the projections `a` and `b`.
        zero_init: Whether the output starts at zero, as in the papers.
        key: The PRNG key for the initial weights.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    norm: LayerNorm
    left: Linear
    right: Linear
    output: Linear

    def __init__(
        self,
        channels: int,
        pair_channels: int,
        hidden: int = 32,
        *,
        zero_init: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        check_sizes(channels=channels, pair_channels=pair_channels, hidden=hidden)
        keys = jax.random.split(key, 3)
        self.norm = LayerNorm(channels)
        self.left = Linear(channels, hidden, key=keys[0])
        self.right = Linear(channels, hidden, key=keys[1])
        self.output = Linear(hidden**2, pair_channels, bias=True, zero_init=zero_init, key=keys[2])

    @eqx.filter_jit
    def __call__(
        self,
        msa: Float[ArrayLike, "*batch sequence n channel"],
        mask: Shaped[ArrayLike, "*#batch sequence n"] | None = None,
        **options: Unpack[Options],
    ) -> Float[Array, "*batch n n pair_channel"]:
        """Return the pair update, averaged over sequences whose `mask` is 1 at both positions."""
        check_options(options)
        msa = to_activations("msa", msa, "sequences", "N", self.norm.channels)
        mask = to_mask("mask", mask, msa, 2)
        mask = jnp.ones(msa.shape[:-1], msa.dtype) if mask is None else to_multiplier(mask)
        return map_examples(OuterProductMean._update, self, msa.ndim - 3, options, msa, mask)

    def _update(
        self,
        msa: Float[Array, "sequence n channel"],
        mask: Float[Array, "sequence n"],
        options: Options,
    ) -> Float[Array, "n n pair_channel"]:
        precision = options.get("precision")

        def project_columns(linear: Linear, columns: Array, column_mask: Array) -> Array:
            x = self.norm(sanitize_masked(columns, column_mask))
            return linear(x, precision) * column_mask[..., None]

        right = map_chunks(functools.partial(project_columns, self.right), 1, 1, options)(msa, mask)

        def update_rows(columns: Array, column_mask: Array) -> Array:
            left = project_columns(self.left, columns, column_mask)
            outer = contract("sia,sjb->iajb", left, right, precision).swapaxes(1, 2)
            total = self.output(lax.collapse(outer, 2), precision)
            count = contract("si,sj->ij", column_mask, mask, None, promote_to_float32(mask.dtype))
            return (total / (count[..., None] + _COUNT_EPSILON)).astype(total.dtype)

        return map_chunks(update_rows, 1, 0, options)(msa, mask)
