"""The Pairformer: AlphaFold 3's algorithm 17."""

import functools
from typing import Any, Unpack

import equinox as eqx
import jax
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from fnlib.layers._attention_pair_bias import AttentionPairBias
from fnlib.layers._execution import map_examples
from fnlib.layers._inputs import check_sizes, to_mask
from fnlib.layers._masks import sanitize_masked, to_pair_mask
from fnlib.layers._options import Options, check_options
from fnlib.layers._pair_block import PairBlock, split_example_keys
from fnlib.layers._transition import Transition


class PairformerBlock(eqx.Module):
    """Update the pair tensor, and then the single tensor from it. Defaults follow AlphaFold 3.

    Args:
        single_channels: The size of the single tensor's last axis.
        pair_channels: The size of the pair tensor's last axis.
        single_heads: The number of heads of the attention with pair bias.
        single_head_size: The size of each of those heads.
        factor: The size of both transitions' hidden layers, as a multiple of their channels.
        zero_init: Whether the block starts as the identity, as in the papers.
        key: The PRNG key for the initial weights.
        **pair_settings: `heads`, `head_size`, `hidden`, `gated` and `dropout`, for `PairBlock`.

    Raises:
        ValueError: If a size is not a positive integer or `dropout` is not in [0, 1).
    """

    pair: PairBlock
    attention: AttentionPairBias
    transition: Transition

    def __init__(
        self,
        single_channels: int = 384,
        pair_channels: int = 128,
        *,
        single_heads: int = 16,
        single_head_size: int = 24,
        factor: int = 4,
        zero_init: bool = False,
        key: PRNGKeyArray,
        **pair_settings: Any,
    ) -> None:
        keys = jax.random.split(key, 3)
        self.pair = PairBlock(
            pair_channels, factor=factor, zero_init=zero_init, key=keys[0], **pair_settings
        )
        self.attention = AttentionPairBias(
            single_channels,
            pair_channels,
            single_heads,
            single_head_size,
            zero_init=zero_init,
            key=keys[1],
        )
        self.transition = Transition(single_channels, factor, zero_init=zero_init, key=keys[2])

    @eqx.filter_jit
    def __call__(
        self,
        s: Float[ArrayLike, "*batch n single_channel"],
        z: Float[ArrayLike, "*batch n n pair_channel"],
        single_mask: Shaped[ArrayLike, "*#batch n"] | None = None,
        pair_mask: Shaped[ArrayLike, "*#batch n n"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
        mask_transitions: bool = True,
        **options: Unpack[Options],
    ) -> tuple[Float[Array, "*batch n single_channel"], Float[Array, "*batch n n pair_channel"]]:
        """Return the new `s` and `z`. Dropout is active if `key` is given.

        The default `pair_mask` is the outer product of `single_mask`.
        If `mask_transitions` is False, the transitions also update the masked positions.
        """
        inputs = _check_inputs(self, s, z, single_mask, pair_mask, key, options)
        update = functools.partial(PairformerBlock._update, mask_transitions=mask_transitions)
        return map_examples(update, self, inputs[0].ndim - 2, options, *inputs)

    def _update(
        self,
        s: Float[Array, "n single_channel"],
        z: Float[Array, "n n pair_channel"],
        single_mask: Float[Array, " n"] | None,
        pair_mask: Float[Array, "n n"] | None,
        key: PRNGKeyArray | None,
        options: Options,
        mask_transitions: bool,
    ) -> tuple[Float[Array, "n single_channel"], Float[Array, "n n pair_channel"]]:
        if pair_mask is None and single_mask is not None:
            pair_mask = to_pair_mask(single_mask, single_mask).astype(z.dtype)
        z = self.pair._update(z, pair_mask, key, options, mask_transitions)
        s = sanitize_masked(s, single_mask)
        s += self.attention._update(s, z, single_mask, options, sanitize=False)
        mask = single_mask if mask_transitions else None
        return self.transition._update(s, mask, options, residual=True), z


class PairformerStack(eqx.Module):
    """Apply `depth` Pairformer blocks in a scan, which compiles and tunes only one block.

    The backward pass saves each block's inputs and recomputes the rest.

    Args:
        single_channels: The size of the single tensor's last axis.
        pair_channels: The size of the pair tensor's last axis.
        depth: The number of blocks.
        key: The PRNG key for the initial weights.
        **settings: The other arguments of `PairformerBlock`.

    Raises:
        ValueError: If a size is not a positive integer or `dropout` is not in [0, 1).

    Attributes:
        blocks: One `PairformerBlock` whose arrays have a leading axis of length `depth`.
    """

    blocks: PairformerBlock

    def __init__(
        self,
        single_channels: int = 384,
        pair_channels: int = 128,
        *,
        depth: int = 48,
        key: PRNGKeyArray,
        **settings: Any,
    ) -> None:
        check_sizes(depth=depth)

        def create_block(key: PRNGKeyArray) -> PairformerBlock:
            return PairformerBlock(single_channels, pair_channels, key=key, **settings)

        self.blocks = jax.vmap(create_block)(jax.random.split(key, depth))

    @property
    def depth(self) -> int:
        return len(self.blocks.transition.norm.weight)

    @eqx.filter_jit
    def __call__(
        self,
        s: Float[ArrayLike, "*batch n single_channel"],
        z: Float[ArrayLike, "*batch n n pair_channel"],
        single_mask: Shaped[ArrayLike, "*#batch n"] | None = None,
        pair_mask: Shaped[ArrayLike, "*#batch n n"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
        mask_transitions: bool = True,
        **options: Unpack[Options],
    ) -> tuple[Float[Array, "*batch n single_channel"], Float[Array, "*batch n n pair_channel"]]:
        """Return the new `s` and `z` as `PairformerBlock` does, with new dropout in each block."""
        inputs = _check_inputs(self.blocks, s, z, single_mask, pair_mask, key, options)
        update = functools.partial(PairformerStack._update, mask_transitions=mask_transitions)
        return map_examples(update, self, inputs[0].ndim - 2, options, *inputs)

    def _update(
        self,
        s: Array,
        z: Array,
        single_mask: Array | None,
        pair_mask: Array | None,
        key: PRNGKeyArray | None,
        options: Options,
        mask_transitions: bool,
    ) -> tuple[Array, Array]:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def apply_block(
            state: tuple[Array, Array], inputs: tuple[PairformerBlock, Any]
        ) -> tuple[Any, None]:
            block, key = inputs
            masks = single_mask, pair_mask
            return block._update(*state, *masks, key, options, mask_transitions), None

        keys = None if key is None else jax.random.split(key, self.depth)
        return lax.scan(apply_block, (s, z), (self.blocks, keys))[0]


def _check_inputs(
    block: PairformerBlock,
    s: ArrayLike,
    z: ArrayLike,
    single_mask: ArrayLike | None,
    pair_mask: ArrayLike | None,
    key: PRNGKeyArray | None,
    options: Options,
) -> tuple[Any, ...]:
    """Validate a call and return the arguments of `_update`, each with all batch axes."""
    check_options(options)
    s, z = block.attention._check_inputs(s, z)
    masks = to_mask("single_mask", single_mask, s, 1), to_mask("pair_mask", pair_mask, z, 2)
    return s, z, *masks, split_example_keys(key, z)
