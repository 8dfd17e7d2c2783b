"""The definition of the SwiGLU unit, in plain `jax.numpy`."""

import jax
from jax import lax
from jaxtyping import Array, Float

from fnlib.kernels.dense.api import project


def apply_swiglu(
    x: Float[Array, "row input"],
    gate_weight: Float[Array, "output input"],
    value_weight: Float[Array, "output input"],
    precision: lax.PrecisionLike = None,
) -> Float[Array, "row output"]:
    """Compute `silu(x @ gate_weight.T) * (x @ value_weight.T)`."""
    return project(x, value_weight, precision) * jax.nn.silu(project(x, gate_weight, precision))
