"""Triangle multiplication: AlphaFold 2's algorithms 11 and 12, and AlphaFold 3's 12 and 13."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fnlib.kernels.selection import XLA
from fnlib.kernels.triangle_multiplication import api as kernel
from fnlib.layers._execution import can_use_library_kernels, map_chunks
from fnlib.layers._inputs import check_sizes
from fnlib.layers._linear import LayerNorm, Linear
from fnlib.layers._masks import sanitize_masked, to_multiplier
from fnlib.layers._options import Options
from fnlib.layers._pair_update import AbstractPairUpdate, add_residual


class GatedProjection(eqx.Module):
    value: Linear
    gate: Linear

    def __init__(self, channels: int, hidden: int, zero_init: bool, key: PRNGKeyArray) -> None:
        value_key, gate_key = jax.random.split(key)
        self.value = Linear(channels, hidden, key=value_key)
        self.gate = Linear(channels, hidden, zero_init=zero_init, key=gate_key)


class TriangleMultiplication(AbstractPairUpdate):
    """Update each edge from the other two edges of all its triangles.

    With gated projections `a` and `b` of the edges, edge `ij` gets `Σ_k a_ik ⊙ b_jk` from its
    outgoing edges, or `Σ_k a_ki ⊙ b_kj` from its incoming edges.

    Args:
        channels: The size of the pair tensor's last axis.
        hidden: The size of the projections. By default, `channels`.
        outgoing: Whether to use the outgoing edges instead of the incoming edges.
        zero_init: Whether the gates and the output start at zero, as in the papers.
        key: The PRNG key for the initial weights.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    norm: LayerNorm
    left: GatedProjection
    right: GatedProjection
    product_norm: LayerNorm
    gate: Linear
    output: Linear
    outgoing: bool = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        hidden: int | None = None,
        *,
        outgoing: bool = True,
        zero_init: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        hidden = channels if hidden is None else hidden
        check_sizes(channels=channels, hidden=hidden)
        keys = jax.random.split(key, 4)
        self.norm = LayerNorm(channels)
        self.left = GatedProjection(channels, hidden, zero_init, keys[0])
        self.right = GatedProjection(channels, hidden, zero_init, keys[1])
        self.product_norm = LayerNorm(hidden)
        self.gate = Linear(channels, channels, zero_init=zero_init, key=keys[2])
        self.output = Linear(hidden, channels, zero_init=zero_init, key=keys[3])
        self.outgoing = outgoing

    def _update(
        self,
        z: Float[Array, "n n channel"],
        mask: Float[Array, "n n"] | None,
        residual_scale: Float[Array, "#n #channel"] | None,
        options: Options,
        sanitize: bool = True,
    ) -> Float[Array, "n n channel"]:
        precision, weights = options.get("precision"), self._get_weights()
        mask = None if mask is None else to_multiplier(mask)
        # Library kernels process the whole tensor, so they cannot honor a budget or a chunk size.
        is_unbounded = options.get("budget") is None and options.get("chunk_size") is None
        if is_unbounded and can_use_library_kernels(z, options):
            implementation = kernel.select_implementation(z, weights, self.outgoing, precision)
            if implementation != XLA:
                z = sanitize_masked(z, mask) if sanitize else z
                mask = jnp.ones(z.shape[:2], z.dtype) if mask is None else mask
                args = z, mask, weights, self.outgoing, precision, implementation
                return add_residual(z, kernel.multiply_triangles(*args), residual_scale)

        # Incoming edges are columns instead of rows. With transposed chunks, both directions are
        # the same matrix product in each channel.
        axis = 0 if self.outgoing else 1

        def project_rows(rows: Array, mask: Array | None) -> Array:
            rows, mask = jax.tree.map(lambda x: x.swapaxes(0, axis), (rows, mask))
            rows = sanitize_masked(rows, mask) if sanitize else rows
            return kernel.project_factors(rows, mask, weights, precision)

        def update_rows(rows: Array, mask: Array | None, product: Array) -> Array:
            rows = sanitize_masked(rows, mask)
            update = kernel.project_product(rows, product, weights, precision)
            return add_residual(rows, update, residual_scale)

        factors = map_chunks(project_rows, axis, 2, options)(z, mask)
        multiply_channels = functools.partial(kernel.multiply_factors, precision=precision)
        product = map_chunks(multiply_channels, 1, 0, options)(factors)
        return map_chunks(update_rows, (0, 0, 1), 0, options)(
            z, mask if sanitize else None, product
        )

    def _get_weights(self) -> kernel.TriangleWeights:
        assert self.norm.bias is not None and self.product_norm.bias is not None
        return kernel.TriangleWeights(
            input_scale=self.norm.weight,
            input_offset=self.norm.bias,
            factor_value=jnp.concatenate([self.left.value.weight, self.right.value.weight]),
            factor_gate=jnp.concatenate([self.left.gate.weight, self.right.gate.weight]),
            product_scale=self.product_norm.weight,
            product_offset=self.product_norm.bias,
            output_value=self.output.weight,
            output_gate=self.gate.weight,
        )
