"""The base class of the triangle layers, which map a pair tensor to an update of it."""

import abc
from typing import Unpack

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float, Shaped

from fnlib.layers._execution import map_examples
from fnlib.layers._inputs import to_activations, to_mask
from fnlib.layers._linear import LayerNorm
from fnlib.layers._options import Options, check_options


class AbstractPairUpdate(eqx.Module):
    norm: eqx.AbstractVar[LayerNorm]

    @eqx.filter_jit
    def __call__(
        self,
        z: Float[ArrayLike, "*batch n n channel"],
        mask: Shaped[ArrayLike, "*#batch n n"] | None = None,
        **options: Unpack[Options],
    ) -> Float[Array, "*batch n n channel"]:
        """Return the update to add to `z`. `mask` is 0 for the pairs to exclude."""
        check_options(options)
        z = to_activations("z", z, "N", "N", self.norm.channels)
        mask = to_mask("mask", mask, z, 2)
        return map_examples(type(self)._update, self, z.ndim - 3, options, z, mask, None)

    @abc.abstractmethod
    def _update(
        self,
        z: Float[Array, "n n channel"],
        mask: Float[Array, "n n"] | None,
        residual_scale: Float[Array, "#n #channel"] | None,
        options: Options,
        sanitize: bool = True,
    ) -> Float[Array, "n n channel"]:
        """Return one example's update, or `z + residual_scale * update` if there is a scale.

        Adding inside each chunk saves a pair tensor and a pass over memory. All chunks share
        `residual_scale`, which implements row-wise and column-wise dropout. `sanitize` may be
        False if `z` is the result of another layer.
        """


def add_residual(rows: Array, update: Array, residual_scale: Array | None) -> Array:
    return update if residual_scale is None else rows + residual_scale * update
