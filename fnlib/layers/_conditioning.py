"""Conditioned normalization and transition: AlphaFold 3's algorithms 26 and 25."""

import equinox as eqx
import jax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from fnlib.kernels.dense.api import normalize_channels
from fnlib.kernels.gated_linear_unit.api import apply_swiglu
from fnlib.layers._linear import LayerNorm, Linear


class AdaptiveLayerNorm(eqx.Module):
    """A layer norm whose scale and offset are projections of a conditioning tensor."""

    condition_norm: LayerNorm
    scale: Linear
    offset: Linear

    def __init__(self, channels: int, condition_channels: int, key: PRNGKeyArray) -> None:
        scale_key, offset_key = jax.random.split(key)
        self.condition_norm = LayerNorm(condition_channels, bias=False)
        self.scale = Linear(condition_channels, channels, bias=True, key=scale_key)
        self.offset = Linear(condition_channels, channels, key=offset_key)

    def project_condition(
        self, s: Float[Array, "*shape condition"], precision: lax.PrecisionLike
    ) -> tuple[Float[Array, "*shape channel"], Float[Array, "*shape channel"]]:
        """Return the scale and offset, which all samples of one conditioning share."""
        s = self.condition_norm(s)
        return jax.nn.sigmoid(self.scale(s, precision)), self.offset(s, precision)


def apply_adaptive_norm(a: Array, scale_and_offset: tuple[Array, Array]) -> Array:
    scale, offset = scale_and_offset
    return scale * normalize_channels(a) + offset


class ConditionedTransition(eqx.Module):
    norm: AdaptiveLayerNorm
    gate: Linear
    hidden: Linear
    output: Linear
    output_gate: Linear

    def __init__(
        self, channels: int, condition_channels: int, factor: int, key: PRNGKeyArray
    ) -> None:
        keys = jax.random.split(key, 5)
        self.norm = AdaptiveLayerNorm(channels, condition_channels, keys[0])
        self.gate = Linear(channels, factor * channels, key=keys[1])
        self.hidden = Linear(channels, factor * channels, key=keys[2])
        self.output = Linear(factor * channels, channels, key=keys[3])
        self.output_gate = Linear(condition_channels, channels, bias=True, key=keys[4])

    def __call__(
        self, x: Float[Array, "*shape channel"], precision: lax.PrecisionLike, implementation: str
    ) -> Float[Array, "*shape channel"]:
        """Return the ungated update for a normalized `x`."""
        vectors = x.reshape(-1, x.shape[-1])
        y = apply_swiglu(vectors, self.gate.weight, self.hidden.weight, precision, implementation)
        return self.output(y, precision).reshape(x.shape)
