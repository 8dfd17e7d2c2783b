"""Linear maps and layer normalization. Both compute in the dtype of their input."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from fnlib.kernels.dense.api import normalize_channels, project, project_to_channels_first


class Linear(eqx.Module):
    weight: Float[Array, "output input"]
    bias: Float[Array, " output"] | None

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        bias: bool = False,
        zero_init: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        shape = (output_size, input_size)
        self.weight = (
            jnp.zeros(shape) if zero_init else jax.random.normal(key, shape) / math.sqrt(input_size)
        )
        self.bias = jnp.zeros(output_size) if bias else None

    def __call__(
        self, x: Float[Array, "... input"], precision: lax.PrecisionLike
    ) -> Float[Array, "... output"]:
        y = project(x.reshape(-1, x.shape[-1]), self.weight, precision)
        if self.bias is not None:
            y += self.bias.astype(x.dtype)
        return y.reshape(*x.shape[:-1], len(self.weight))

    def project_to_channels_first(
        self, x: Float[Array, "... input"], precision: lax.PrecisionLike
    ) -> Float[Array, "output ..."]:
        """Apply a map without a bias, and return the channel axis first."""
        return project_to_channels_first(x, self.weight, precision)


class LayerNorm(eqx.Module):
    weight: Float[Array, " channel"]
    bias: Float[Array, " channel"] | None

    def __init__(self, channels: int, bias: bool = True) -> None:
        self.weight = jnp.ones(channels)
        self.bias = jnp.zeros(channels) if bias else None

    @property
    def channels(self) -> int:
        return self.weight.shape[-1]

    def __call__(self, x: Float[Array, "... channel"]) -> Float[Array, "... channel"]:
        return normalize_channels(x, self.weight, self.bias)
