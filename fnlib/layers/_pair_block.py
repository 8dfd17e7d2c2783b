"""The pair half of AlphaFold 3's algorithm 17."""

import functools
from typing import Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from fnlib.layers._execution import map_examples
from fnlib.layers._inputs import to_activations, to_mask
from fnlib.layers._options import Options, check_options
from fnlib.layers._transition import Transition
from fnlib.layers._triangle_attention import TriangleAttention
from fnlib.layers._triangle_multiplication import TriangleMultiplication


class PairBlock(eqx.Module):
    """Apply the four triangle layers and a transition, each with a residual connection.

    This is the pair half of a Pairformer block. Template and MSA stacks use it on its own.

    Args:
        channels: The size of the pair tensor's last axis.
        heads: The number of heads of the triangle attention.
        head_size: The size of each head.
        hidden: The size of the triangle multiplication's projections. By default, `channels`.
        factor: The size of the transition's hidden layer, as a multiple of `channels`.
        gated: Whether the transition uses SwiGLU instead of ReLU.
        dropout: The dropout rate of the four triangle updates, in calls that pass a `key`.
        zero_init: Whether the block starts as the identity, as in the papers.
        key: The PRNG key for the initial weights.

    Raises:
        ValueError: If a size is not a positive integer or `dropout` is not in [0, 1).
    """

    outgoing: TriangleMultiplication
    incoming: TriangleMultiplication
    starting: TriangleAttention
    ending: TriangleAttention
    transition: Transition
    dropout: float = eqx.field(static=True)

    def __init__(
        self,
        channels: int = 128,
        *,
        heads: int = 4,
        head_size: int = 32,
        hidden: int | None = None,
        factor: int = 4,
        gated: bool = True,
        dropout: float = 0.25,
        zero_init: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        if not 0 <= dropout < 1:
            raise ValueError(f"`dropout` must be at least 0 and less than 1, got {dropout}.")
        keys = jax.random.split(key, 5)
        multiplication = functools.partial(
            TriangleMultiplication, channels, hidden, zero_init=zero_init
        )
        attention = functools.partial(
            TriangleAttention, channels, heads, head_size, zero_init=zero_init
        )
        self.outgoing = multiplication(key=keys[0])
        self.incoming = multiplication(outgoing=False, key=keys[1])
        self.starting = attention(key=keys[2])
        # OpenFold3's trained blocks bias the ending node with b_ik.
        self.ending = attention(starting=False, transpose_bias=True, key=keys[3])
        self.transition = Transition(
            channels, factor, gated=gated, zero_init=zero_init, key=keys[4]
        )
        self.dropout = float(dropout)

    @eqx.filter_jit
    def __call__(
        self,
        z: Float[ArrayLike, "*batch n n channel"],
        mask: Shaped[ArrayLike, "*#batch n n"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
        mask_transitions: bool = True,
        **options: Unpack[Options],
    ) -> Float[Array, "*batch n n channel"]:
        """Return the new pair tensor. Dropout is active if `key` is given.

        If `mask_transitions` is False, the transition also updates the masked positions.
        """
        check_options(options)
        z = to_activations("z", z, "N", "N", self.transition.norm.channels)
        mask = to_mask("mask", mask, z, 2)
        update = functools.partial(PairBlock._update, mask_transitions=mask_transitions)
        return map_examples(update, self, z.ndim - 3, options, z, mask, split_example_keys(key, z))

    def _update(
        self,
        z: Float[Array, "n n channel"],
        mask: Float[Array, "n n"] | None,
        key: PRNGKeyArray | None,
        options: Options,
        mask_transitions: bool,
    ) -> Float[Array, "n n channel"]:
        layers = (self.outgoing, self.incoming, self.starting, self.ending)
        for layer, scale in zip(layers, self._draw_dropout_scales(z, key), strict=True):
            z = layer._update(z, mask, scale, options, sanitize=layer is self.outgoing)
        return self.transition._update(
            z, mask if mask_transitions else None, options, residual=True
        )

    def _draw_dropout_scales(
        self, z: Float[Array, "n n channel"], key: PRNGKeyArray | None
    ) -> list[Float[Array, "#n #channel"]]:
        """Return the scales that all rows, or all columns, of each triangle layer share."""
        if key is None or self.dropout == 0:
            return [jnp.ones((1, 1), z.dtype)] * 4
        is_retained = jax.random.bernoulli(key, 1 - self.dropout, (4, *z.shape[1:]))
        return list((is_retained / (1 - self.dropout)).astype(z.dtype))


def split_example_keys(
    key: PRNGKeyArray | None, z: Float[Array, "*batch n n channel"]
) -> Array | None:
    """Return one key for each example in `z`."""
    if key is None or z.ndim == 3:
        return key
    return jax.random.split(key, z.shape[:-3])
