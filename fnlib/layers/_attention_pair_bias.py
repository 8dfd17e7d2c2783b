"""Attention with pair bias: AlphaFold 3's algorithm 24, in the trunk's unconditioned form."""

from typing import Unpack

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from fnlib.layers._attention import GatedAttention
from fnlib.layers._execution import map_chunks, map_examples
from fnlib.layers._inputs import check_sizes, to_activations, to_mask
from fnlib.layers._linear import LayerNorm, Linear
from fnlib.layers._masks import sanitize_masked, to_pair_mask
from fnlib.layers._options import Options, check_options


class AttentionPairBias(eqx.Module):
    """Apply gated self-attention to tokens, with logits `q_i · k_j / √d + b_ij`.

    The bias `b` is a projection of the pair tensor.

    Args:
        channels: The size of the single tensor's last axis.
        pair_channels: The size of the pair tensor's last axis.
        heads: The number of attention heads.
        head_size: The size `d` of each head.
        zero_init: Whether the gate and the output start at zero, as in the papers.
        key: The PRNG key for the initial weights.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    norm: LayerNorm
    pair_norm: LayerNorm
    pair_bias: Linear
    attention: GatedAttention

    def __init__(
        self,
        channels: int,
        pair_channels: int,
        heads: int = 16,
        head_size: int = 24,
        *,
        zero_init: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        check_sizes(
            channels=channels, pair_channels=pair_channels, heads=heads, head_size=head_size
        )
        bias_key, attention_key = jax.random.split(key)
        self.norm = LayerNorm(channels)
        self.pair_norm = LayerNorm(pair_channels)
        self.pair_bias = Linear(pair_channels, heads, key=bias_key)
        self.attention = GatedAttention(
            channels, heads, head_size, query_bias=True, zero_init=zero_init, key=attention_key
        )

    @eqx.filter_jit
    def __call__(
        self,
        s: Float[ArrayLike, "*batch n channel"],
        z: Float[ArrayLike, "*batch n n pair_channel"],
        mask: Shaped[ArrayLike, "*#batch n"] | None = None,
        **options: Unpack[Options],
    ) -> Float[Array, "*batch n channel"]:
        """Return the update to add to `s`. No token attends to one whose `mask` is 0."""
        check_options(options)
        s, z = self._check_inputs(s, z)
        mask = to_mask("mask", mask, s, 1)
        return map_examples(AttentionPairBias._update, self, s.ndim - 2, options, s, z, mask)

    def _check_inputs(self, s: ArrayLike, z: ArrayLike) -> tuple[Array, Array]:
        s = to_activations("s", s, "N", self.norm.channels)
        z = to_activations("z", z, "N", "N", self.pair_norm.channels)
        if s.shape[:-1] != z.shape[:-2]:
            raise ValueError(
                f"`s` and `z` must have the same batch axes and N, got the shapes {s.shape} "
                f"and {z.shape}."
            )
        return s, z

    def _update(
        self,
        s: Float[Array, "n channel"],
        z: Float[Array, "n n pair_channel"],
        mask: Float[Array, " n"] | None,
        options: Options,
        sanitize: bool = True,
    ) -> Float[Array, "n channel"]:
        precision = options.get("precision")
        x = self.norm(sanitize_masked(s, mask))
        implementation = self.attention.select_implementation(x[None], options)
        keys_and_values = self.attention.project_keys_and_values(x[None], precision)
        key_mask = None if mask is None else mask[None]

        def attend_rows(tokens: Array, rows: Array, row_mask: Array | None) -> Array:
            if sanitize and row_mask is not None and mask is not None:
                rows = sanitize_masked(rows, to_pair_mask(row_mask, mask))
            bias = self.pair_bias.project_to_channels_first(self.pair_norm(rows), precision)
            args = keys_and_values, bias, key_mask, precision, implementation
            return self.attention(tokens[None], *args)[0]

        return map_chunks(attend_rows, 0, 0, options)(x, z, mask)
