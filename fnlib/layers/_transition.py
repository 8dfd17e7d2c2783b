"""The transition: AlphaFold 3's algorithm 11, and AlphaFold 2's algorithms 9 and 15."""

from typing import Unpack

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from fnlib.kernels.gated_linear_unit.api import apply_swiglu, select_implementation
from fnlib.kernels.selection import XLA
from fnlib.layers._execution import can_use_library_kernels, map_chunks, map_examples
from fnlib.layers._inputs import check_sizes, to_activations, to_mask
from fnlib.layers._linear import LayerNorm, Linear
from fnlib.layers._masks import sanitize_masked, to_multiplier
from fnlib.layers._options import Options, check_options


class Transition(eqx.Module):
    """Apply a two-layer perceptron to each vector of a single, pair or MSA tensor.

    Args:
        channels: The size of the input's last axis.
        factor: The size of the hidden layer, as a multiple of `channels`.
        gated: Whether to use AlphaFold 3's SwiGLU without biases instead of AlphaFold 2's ReLU
            with biases.
        zero_init: Whether the output starts at zero, as in the papers.
        key: The PRNG key for the initial weights.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    norm: LayerNorm
    hidden: Linear
    gate: Linear | None
    output: Linear

    def __init__(
        self,
        channels: int,
        factor: int = 4,
        *,
        gated: bool = True,
        zero_init: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        check_sizes(channels=channels, factor=factor)
        keys, hidden = jax.random.split(key, 3), factor * channels
        self.norm = LayerNorm(channels)
        self.hidden = Linear(channels, hidden, bias=not gated, key=keys[0])
        self.gate = Linear(channels, hidden, key=keys[1]) if gated else None
        self.output = Linear(hidden, channels, bias=not gated, zero_init=zero_init, key=keys[2])

    @eqx.filter_jit
    def __call__(
        self,
        x: Float[ArrayLike, "*batch channel"],
        mask: Shaped[ArrayLike, "*#batch"] | None = None,
        **options: Unpack[Options],
    ) -> Float[Array, "*batch channel"]:
        """Return the update to add to `x`. It is zero where `mask` is 0."""
        check_options(options)
        x = to_activations("x", x, self.norm.channels)
        mask = to_mask("mask", mask, x, 0)
        if x.ndim == 1:
            return self(x[None], None if mask is None else mask[None], **options)[0]
        return map_examples(Transition._update, self, max(0, x.ndim - 3), options, x, mask)

    def _update(
        self, x: Array, mask: Array | None, options: Options, residual: bool = False
    ) -> Array:
        """Return the update, chunked along axis 0, or with `residual` its sum with a finite `x`."""
        precision = options.get("precision")
        implementation = select_swiglu_implementation(self.gate, x, options)

        def update_rows(rows: Array, mask: Array | None) -> Array:
            y = self.norm(rows if residual else sanitize_masked(rows, mask))
            y = y.reshape(-1, rows.shape[-1])
            if self.gate is None:
                y = jax.nn.relu(self.hidden(y, precision))
            else:
                y = apply_swiglu(y, self.gate.weight, self.hidden.weight, precision, implementation)
            update = self.output(y, precision).reshape(rows.shape)
            if mask is not None:
                update *= to_multiplier(mask)[..., None]
            return rows + update if residual else update

        return map_chunks(update_rows, 0, 0, options)(x, mask)


def select_swiglu_implementation(gate: Linear | None, x: Array, options: Options) -> str:
    if gate is None or not can_use_library_kernels(x, options):
        return XLA
    return select_implementation(gate.weight.shape, x.dtype, options.get("precision"))
