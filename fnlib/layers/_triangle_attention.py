"""Triangle attention: AlphaFold 2's algorithms 13 and 14, and AlphaFold 3's 14 and 15."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fnlib.kernels.attention.api import get_aligned_length
from fnlib.layers._attention import GatedAttention
from fnlib.layers._execution import map_chunks
from fnlib.layers._inputs import check_sizes
from fnlib.layers._linear import LayerNorm, Linear
from fnlib.layers._masks import PADDING, pad_axis, sanitize_masked
from fnlib.layers._options import Options
from fnlib.layers._pair_update import AbstractPairUpdate, add_residual


class TriangleAttention(AbstractPairUpdate):
    """Let each edge attend to the edges that share one of its nodes, biased by the third edge.

    Around the starting node, edge `ij` attends to `ik` with logits `q_ij · k_ik / √d + b_jk`.
    Around the ending node, it attends to `kj` with logits `q_ij · k_kj / √d + b_ki`.

    Args:
        channels: The size of the pair tensor's last axis.
        heads: The number of attention heads.
        head_size: The size `d` of each head.
        starting: Whether to attend around the starting node instead of the ending node.
        transpose_bias: Whether to use the reverse of the third edge: `b_kj` or `b_ik`.
        zero_init: Whether the gate and the output start at zero, as in the papers.
        key: The PRNG key for the initial weights.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    norm: LayerNorm
    pair_bias: Linear
    attention: GatedAttention
    starting: bool = eqx.field(static=True)
    transpose_bias: bool = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        heads: int = 4,
        head_size: int = 32,
        *,
        starting: bool = True,
        transpose_bias: bool = False,
        zero_init: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        check_sizes(channels=channels, heads=heads, head_size=head_size)
        bias_key, attention_key = jax.random.split(key)
        self.norm = LayerNorm(channels)
        self.pair_bias = Linear(channels, heads, key=bias_key)
        self.attention = GatedAttention(
            channels, heads, head_size, query_bias=False, zero_init=zero_init, key=attention_key
        )
        self.starting = starting
        self.transpose_bias = transpose_bias

    def _update(
        self,
        z: Float[Array, "n n channel"],
        mask: Float[Array, "n n"] | None,
        residual_scale: Float[Array, "#n #channel"] | None,
        options: Options,
        sanitize: bool = True,
    ) -> Float[Array, "n n channel"]:
        precision, n = options.get("precision"), len(z)
        implementation = self.attention.select_implementation(z, options)
        padded_length = get_aligned_length(n)
        # The ending node reads columns instead of rows. Only chunks are transposed, never all of z.
        axis = 0 if self.starting else 1

        def project_bias(rows: Array, mask: Array | None) -> Array:
            x = self.norm(sanitize_masked(rows, mask) if sanitize else rows)
            return self.pair_bias.project_to_channels_first(x, precision)

        bias = map_chunks(project_bias, 0, 1, options)(z, mask if sanitize else None)
        if self.starting == self.transpose_bias:
            bias = bias.swapaxes(1, 2)
        bias = pad_axis(pad_axis(bias, 1, padded_length), 2, padded_length)

        def attend_rows(rows: Array, mask: Array | None) -> Array:
            rows, mask = jax.tree.map(lambda x: x.swapaxes(0, axis), (rows, mask))
            rows = sanitize_masked(rows, mask) if sanitize else rows
            if padded_length > n:
                mask = jnp.ones(rows.shape[:2], rows.dtype) if mask is None else mask
                mask = pad_axis(mask, 1, padded_length, PADDING)
            x = self.norm(pad_axis(rows, 1, padded_length))
            keys_and_values = self.attention.project_keys_and_values(x, precision)
            update = self.attention(x, keys_and_values, bias, mask, precision, implementation)
            return add_residual(rows, update[:, :n], residual_scale).swapaxes(0, axis)

        return map_chunks(attend_rows, axis, axis, options)(z, mask)
