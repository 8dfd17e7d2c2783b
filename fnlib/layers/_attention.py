"""Gated multi-head attention with a bias, the core of all attention layers."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from fnlib.kernels.attention.api import CUDNN, attend, select_implementation
from fnlib.kernels.selection import XLA
from fnlib.layers._execution import can_use_library_kernels
from fnlib.layers._linear import Linear
from fnlib.layers._options import Options


class GatedAttention(eqx.Module):
    query: Linear
    key: Linear
    value: Linear
    gate: Linear
    output: Linear
    heads: int = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        heads: int,
        head_size: int,
        *,
        query_bias: bool,
        zero_init: bool,
        key: PRNGKeyArray,
    ) -> None:
        keys, hidden = jax.random.split(key, 5), heads * head_size
        self.query = Linear(channels, hidden, bias=query_bias, key=keys[0])
        self.key = Linear(channels, hidden, key=keys[1])
        self.value = Linear(channels, hidden, key=keys[2])
        self.gate = Linear(channels, hidden, zero_init=zero_init, key=keys[3])
        self.output = Linear(hidden, channels, zero_init=zero_init, key=keys[4])
        self.heads = heads

    def select_implementation(self, x: Float[Array, "row n channel"], options: Options) -> str:
        """Return the kernel for self-attention within the rows of `x`."""
        if options.get("fused_attention"):
            if x.dtype not in (jnp.bfloat16, jnp.float16):
                raise TypeError(
                    f"`fused_attention=True` requires bfloat16 or float16 inputs, got {x.dtype}."
                )
            return CUDNN
        # The logits of a single row are no larger than the bias, so a fused kernel saves nothing.
        if len(x) == 1 or not can_use_library_kernels(x, options):
            return XLA
        shape = len(x), x.shape[1], self.heads, len(self.query.weight) // self.heads
        return select_implementation(shape, x.dtype, options.get("precision"))

    def project_keys_and_values(
        self, x: Float[Array, "row key channel"], precision: lax.PrecisionLike
    ) -> tuple[Float[Array, "row key head size"], Float[Array, "row key head size"]]:
        key, value = self.key(x, precision), self.value(x, precision)
        return self._split_heads(key), self._split_heads(value)

    def __call__(
        self,
        x: Float[Array, "row query channel"],
        keys_and_values: tuple[Array, Array],
        bias: Float[Array, "head query key"],
        mask: Float[Array, "row key"] | None,
        precision: lax.PrecisionLike,
        implementation: str,
    ) -> Float[Array, "row query channel"]:
        query = self._split_heads(self.query(x, precision))
        query /= math.sqrt(query.shape[-1])
        attended = attend(query, *keys_and_values, bias, mask, precision, implementation)
        gate = jax.nn.sigmoid(self.gate(x, precision))
        return self.output(gate * attended.reshape(gate.shape), precision)

    def _split_heads(self, x: Float[Array, "... hidden"]) -> Float[Array, "... head size"]:
        return x.reshape(*x.shape[:-1], self.heads, x.shape[-1] // self.heads)
