"""A block of the diffusion transformer: AlphaFold 3's algorithms 23 and 24, and 7 for atoms."""

import functools
import math
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from fnlib.kernels.selection import XLA
from fnlib.layers._attention import GatedAttention
from fnlib.layers._conditioning import AdaptiveLayerNorm, ConditionedTransition, apply_adaptive_norm
from fnlib.layers._execution import map_chunks, map_examples
from fnlib.layers._inputs import check_sizes, to_activations, to_mask
from fnlib.layers._linear import Linear
from fnlib.layers._masks import PADDING, pad_axis, sanitize_masked, to_multiplier
from fnlib.layers._options import Options, check_options
from fnlib.layers._transition import select_swiglu_implementation


class DiffusionTransformerBlock(eqx.Module):
    """Apply conditioned attention with a pair bias, and a conditioned transition.

    The bias is an argument, because it is the same in every step of a diffusion rollout: compute
    it once with `project_bias`. The defaults are those of AlphaFold 3's token transformer.

    Args:
        channels: The size of the activations' last axis.
        condition_channels: The size of the conditioning's last axis.
        pair_channels: The size of the pair tensor's last axis.
        heads: The number of attention heads.
        head_size: The size of each head.
        factor: The size of the transition's hidden layer, as a multiple of `channels`.
        window: `(queries, keys)` for the atom transformer's local attention, in which each window
            of consecutive queries attends to the keys centered on it. None attends to all keys.
        key: The PRNG key for the initial weights.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    norm: AdaptiveLayerNorm
    key_norm: AdaptiveLayerNorm | None
    pair_bias: Linear
    attention: GatedAttention
    output_gate: Linear
    transition: ConditionedTransition
    window: tuple[int, int] | None = eqx.field(static=True)

    def __init__(
        self,
        channels: int = 768,
        condition_channels: int = 384,
        pair_channels: int = 128,
        *,
        heads: int = 16,
        head_size: int = 48,
        factor: int = 2,
        window: tuple[int, int] | None = None,
        key: PRNGKeyArray,
    ) -> None:
        check_sizes(channels=channels, condition_channels=condition_channels, factor=factor)
        check_sizes(pair_channels=pair_channels, heads=heads, head_size=head_size)
        if window is not None:
            query_count, key_count = window = tuple(window)
            check_sizes(**{"window[0]": query_count, "window[1]": key_count})
        keys = jax.random.split(key, 6)
        self.norm = AdaptiveLayerNorm(channels, condition_channels, keys[0])
        self.key_norm = AdaptiveLayerNorm(channels, condition_channels, keys[1]) if window else None
        self.pair_bias = Linear(pair_channels, heads, key=keys[2])
        self.attention = GatedAttention(
            channels, heads, head_size, query_bias=True, zero_init=False, key=keys[3]
        )
        self.output_gate = Linear(condition_channels, channels, bias=True, key=keys[4])
        self.transition = ConditionedTransition(channels, condition_channels, factor, keys[5])
        self.window = window

    @eqx.filter_jit
    def project_bias(
        self, z: Float[ArrayLike, "*batch query key channel"], precision: lax.PrecisionLike = None
    ) -> Float[Array, "*batch head query key"]:
        """Return the attention bias for a layer-normalized `z`, which may have a window axis."""
        z = to_activations("z", z, "queries", "keys", self.pair_bias.weight.shape[1])
        return jnp.moveaxis(self.pair_bias.project_to_channels_first(z, precision), 0, -3)

    @eqx.filter_jit
    def __call__(
        self,
        a: Float[ArrayLike, "*batch sample n channel"],
        s: Float[ArrayLike, "*batch #sample n condition_channel"],
        bias: Float[ArrayLike, "*batch_and_window head query key"],
        mask: Shaped[ArrayLike, "*#batch n"] | None = None,
        *,
        mask_transitions: bool = True,
        **options: Unpack[Options],
    ) -> Float[Array, "*batch sample n channel"]:
        """Return the new `a`. All samples share `bias` and `mask`, and may share `s`.

        With a `window`, masked positions must follow all valid ones.
        """
        check_options(options)
        a = to_activations("a", a, "samples", "N", len(self.output_gate.weight))
        *batch_shape, sample_count, n, _ = a.shape
        s = to_activations("s", s, "samples", n, self.output_gate.weight.shape[1])
        if list(s.shape[:-3]) != batch_shape or s.shape[-3] not in (1, sample_count):
            raise ValueError(
                f"`s` must have the batch axes of `a`, and 1 or {sample_count} samples, got the "
                f"shapes {s.shape} and {a.shape}."
            )
        bias, bias_shape = jnp.asarray(bias), (*batch_shape, *self._get_bias_shape(n))
        if bias.shape != bias_shape:
            raise ValueError(f"`bias` must have shape {bias_shape}, got {bias.shape}.")
        mask = to_mask("mask", mask, jax.ShapeDtypeStruct((*batch_shape, n, 1), a.dtype), 1)
        mask = jnp.ones((*batch_shape, n), a.dtype) if mask is None else mask
        update = functools.partial(type(self)._update, mask_transitions=mask_transitions)
        return map_examples(update, self, a.ndim - 3, options, a, s.astype(a.dtype), bias, mask)

    def _get_bias_shape(self, n: int) -> tuple[int, ...]:
        if self.window is None:
            return self.attention.heads, n, n
        return math.ceil(n / self.window[0]), self.attention.heads, *self.window

    def _update(
        self,
        a: Float[Array, "sample n channel"],
        s: Float[Array, "#sample n condition_channel"],
        bias: Array,
        mask: Float[Array, " n"],
        options: Options,
        mask_transitions: bool,
    ) -> Float[Array, "sample n channel"]:
        precision = options.get("precision")
        swiglu = select_swiglu_implementation(self.transition.gate, a, options)
        implementation = XLA if self.window else self.attention.select_implementation(a, options)

        def project_condition(s: Any) -> tuple[Any, ...]:
            s = sanitize_masked(s, mask)
            norms = self.norm, self.key_norm, self.transition.norm
            gates = self.output_gate, self.transition.output_gate
            return (
                [None if norm is None else norm.project_condition(s, precision) for norm in norms],
                [jax.nn.sigmoid(gate(s, precision)) for gate in gates],
            )

        shared_condition = project_condition(s) if len(s) == 1 else None

        def update_samples(a: Array, s: Array | None) -> Array:
            norms, gates = shared_condition or project_condition(s)
            a = sanitize_masked(a, mask)
            x = apply_adaptive_norm(a, norms[0])
            if self.window is None:
                a += gates[0] * self._attend_globally(x, bias, mask, precision, implementation)
            else:
                x_keys = apply_adaptive_norm(a, norms[1])
                a += gates[0] * self._attend_locally(x, x_keys, bias, mask, precision)
            update = gates[1] * self.transition(apply_adaptive_norm(a, norms[2]), precision, swiglu)
            return a + (update * to_multiplier(mask)[:, None] if mask_transitions else update)

        return map_chunks(update_samples, 0, 0, options)(a, None if len(s) == 1 else s)

    def _attend_globally(
        self, x: Array, bias: Array, mask: Array, precision: lax.PrecisionLike, implementation: str
    ) -> Array:
        keys_and_values = self.attention.project_keys_and_values(x, precision)
        bias = _sanitize_bias(bias, mask, mask)
        key_mask = jnp.broadcast_to(mask, x.shape[:2])
        return self.attention(x, keys_and_values, bias, key_mask, precision, implementation)

    def _attend_locally(
        self, x: Array, x_keys: Array, bias: Array, mask: Array, precision: lax.PrecisionLike
    ) -> Array:
        (sample_count, n, channels), (window_count, _, query_count, key_count) = x.shape, bias.shape
        # Windows are shifted to lie within the valid positions, first from the start.
        valid_count = (mask > 0).sum()
        starts = jnp.arange(window_count) * query_count + query_count // 2 + -key_count // 2
        starts = jnp.where(starts < 0, 0, jnp.minimum(starts, valid_count - key_count))
        indices = starts[:, None] + jnp.arange(key_count)
        is_valid = (indices >= 0) & (indices < valid_count)
        key_masks = jnp.where(is_valid, mask.at[indices].get(mode="clip"), PADDING)
        # Projecting before the gather does the work once per atom instead of once per window.
        keys_and_values = self.attention.project_keys_and_values(x_keys, precision)

        def attend_window(x: Array, bias: Array, indices: Array, *masks: Array) -> Array:
            key, value = (jnp.take(y, indices, 1, mode="clip") for y in keys_and_values)
            key_mask = jnp.broadcast_to(masks[1], key.shape[:2])
            bias = _sanitize_bias(bias, *masks)
            return self.attention(x, (key, value), bias, key_mask, precision, XLA)

        length = window_count * query_count
        windows = pad_axis(x, 1, length).reshape(sample_count, window_count, query_count, channels)
        query_masks = pad_axis(mask, 0, length).reshape(window_count, query_count)
        attend_windows = jax.vmap(attend_window, (1, 0, 0, 0, 0), 1)
        updates = attend_windows(windows, bias, indices, query_masks, key_masks)
        return lax.collapse(updates, 1, 3)[:, :n]


def _sanitize_bias(
    bias: Float[Array, "head query key"], query_mask: Array, key_mask: Array
) -> Float[Array, "head query key"]:
    return sanitize_masked(bias[..., None], jnp.minimum(query_mask[:, None], key_mask))[..., 0]
