"""MSA pair-weighted averaging: AlphaFold 3's algorithm 10."""

from typing import Unpack

import equinox as eqx
import jax
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from fnlib.kernels.attention.api import compute_mask_logits
from fnlib.kernels.dense.api import contract, promote_to_float32
from fnlib.layers._execution import map_chunks, map_examples
from fnlib.layers._inputs import check_sizes, to_activations, to_mask
from fnlib.layers._linear import LayerNorm, Linear
from fnlib.layers._masks import sanitize_masked
from fnlib.layers._options import Options, check_options


class PairWeightedAveraging(eqx.Module):
    """Update each MSA sequence with gated averages over its tokens, weighted by the pair tensor.

    Args:
        channels: The size of the MSA's last axis.
        pair_channels: The size of the pair tensor's last axis.
        heads: The number of heads.
        head_size: The size of each head.
        zero_init: Whether the gate and the output start at zero, as in the paper.
        key: The PRNG key for the initial weights.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    norm: LayerNorm
    pair_norm: LayerNorm
    pair_logits: Linear
    value: Linear
    gate: Linear
    output: Linear

    def __init__(
        self,
        channels: int,
        pair_channels: int,
        heads: int = 8,
        head_size: int = 8,
        *,
        zero_init: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        check_sizes(
            channels=channels, pair_channels=pair_channels, heads=heads, head_size=head_size
        )
        keys, hidden = jax.random.split(key, 4), heads * head_size
        self.norm = LayerNorm(channels)
        self.pair_norm = LayerNorm(pair_channels)
        self.pair_logits = Linear(pair_channels, heads, key=keys[0])
        self.value = Linear(channels, hidden, key=keys[1])
        self.gate = Linear(channels, hidden, zero_init=zero_init, key=keys[2])
        self.output = Linear(hidden, channels, zero_init=zero_init, key=keys[3])

    @eqx.filter_jit
    def __call__(
        self,
        msa: Float[ArrayLike, "*batch sequence n channel"],
        z: Float[ArrayLike, "*batch n n pair_channel"],
        mask: Shaped[ArrayLike, "*#batch n n"] | None = None,
        **options: Unpack[Options],
    ) -> Float[Array, "*batch sequence n channel"]:
        """Return the update to add to `msa`. Token `i` excludes token `j` if `mask[i, j]` is 0."""
        check_options(options)
        msa = to_activations("msa", msa, "sequences", "N", self.norm.channels)
        z = to_activations("z", z, "N", "N", self.pair_norm.channels)
        if (*msa.shape[:-3], msa.shape[-2]) != z.shape[:-2]:
            raise ValueError(
                f"`msa` and `z` must have the same batch axes and N, got the shapes {msa.shape} "
                f"and {z.shape}."
            )
        mask = to_mask("mask", mask, z, 2)
        return map_examples(PairWeightedAveraging._update, self, z.ndim - 3, options, msa, z, mask)

    def _update(
        self,
        msa: Float[Array, "sequence n channel"],
        z: Float[Array, "n n pair_channel"],
        mask: Float[Array, "n n"] | None,
        options: Options,
    ) -> Float[Array, "sequence n channel"]:
        precision = options.get("precision")
        token_mask = None if mask is None else mask.max(0, initial=0)

        def compute_weights(rows: Array, row_mask: Array | None) -> Array:
            x = self.pair_norm(sanitize_masked(rows, row_mask))
            logits = self.pair_logits.project_to_channels_first(x, precision)
            logits = logits.astype(promote_to_float32(logits.dtype))
            if row_mask is not None:
                logits += compute_mask_logits(row_mask)
            return jax.nn.softmax(logits).astype(msa.dtype)

        weights = map_chunks(compute_weights, 0, 1, options)(z, mask)

        def update_sequences(sequences: Array) -> Array:
            x = self.norm(sanitize_masked(sequences, token_mask))
            head_count = len(weights)
            value = self.value(x, precision)
            value = value.reshape(*x.shape[:2], head_count, value.shape[-1] // head_count)
            mean = contract("hij,sjhd->sihd", weights, value, precision)
            gate = jax.nn.sigmoid(self.gate(x, precision))
            return self.output(gate * lax.collapse(mean, 2), precision)

        return map_chunks(update_sequences, 0, 0, options)(msa)
