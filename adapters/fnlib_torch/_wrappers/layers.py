"""The pair layers as torch modules.

Each takes the arguments of its namesake in `fnlib.layers`, except `key`. Weights and dropout masks
come from torch's generator, and dropout is active in training mode.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fnlib import layers
from fnlib_torch._bridge.devices import CPU, get_jax_device
from fnlib_torch._bridge.random import draw_key, draw_seed, to_key
from fnlib_torch._wrappers.module import Module


class _PairLayer(Module):
    equinox_type: ClassVar[Any]
    has_dropout: ClassVar[bool] = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with jax.default_device(get_jax_device(CPU)):
            super().__init__(self.equinox_type(*args, **kwargs, key=draw_key()))
        self._forward = self._wrap_function(_call_layer, _infer_layer_result)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        seed = draw_seed(self._get_device()) if self.has_dropout and self.training else None
        return super().forward(seed, *args, **kwargs)


def _call_layer(layer: Any, seed: Array | None, /, *args: Any, **kwargs: Any) -> Any:
    key = {} if seed is None else {"key": to_key(seed)}
    return layer(*args, **kwargs, **key)


def _infer_layer_result(layer: Any, seed: Array | None, /, *args: Any, **kwargs: Any) -> Any:
    """Return arrays with the types of the layer's results, also for symbolic sizes."""
    inputs = [*args, *(kwargs[name] for name in ("s", "z", "x", "msa") if name in kwargs)]
    if isinstance(layer, layers.PairformerBlock | layers.PairformerStack):
        return inputs[0], inputs[1]
    if isinstance(layer, layers.OuterProductMean):
        *batch, _, n, _ = inputs[0].shape
        return jnp.zeros((*batch, n, n, layer.output.weight.shape[0]), inputs[0].dtype)
    return inputs[0]


class TriangleAttention(_PairLayer):
    """Wrap `fnlib.layers.TriangleAttention`, which maps `(z, mask)` to an update of `z`."""

    equinox_type = layers.TriangleAttention


class TriangleMultiplication(_PairLayer):
    """Wrap `fnlib.layers.TriangleMultiplication`, which maps `(z, mask)` to an update of `z`."""

    equinox_type = layers.TriangleMultiplication


class Transition(_PairLayer):
    """Wrap `fnlib.layers.Transition`, which maps `(x, mask)` to an update of `x`."""

    equinox_type = layers.Transition


class OuterProductMean(_PairLayer):
    """Wrap `fnlib.layers.OuterProductMean`, which maps `(msa, mask)` to an update of `z`."""

    equinox_type = layers.OuterProductMean


class AttentionPairBias(_PairLayer):
    """Wrap `fnlib.layers.AttentionPairBias`, which maps `(s, z, mask)` to an update of `s`."""

    equinox_type = layers.AttentionPairBias


class PairBlock(_PairLayer):
    """Wrap `fnlib.layers.PairBlock`, which maps `(z, mask)` to the new `z`."""

    equinox_type = layers.PairBlock
    has_dropout = True


class PairformerBlock(_PairLayer):
    """Wrap `fnlib.layers.PairformerBlock`, which maps `(s, z, *masks)` to the new `s` and `z`."""

    equinox_type = layers.PairformerBlock
    has_dropout = True


class PairformerStack(_PairLayer):
    """Wrap `fnlib.layers.PairformerStack`. Axis 0 of each parameter indexes the blocks."""

    equinox_type = layers.PairformerStack
    has_dropout = True
