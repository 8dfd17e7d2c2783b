"""Select and run an implementation of triangle multiplication."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from fnlib.kernels.selection import (
    XLA,
    call_on_platform,
    get_accelerator,
    is_installed,
    select_kernel,
)
from fnlib.kernels.triangle_multiplication import gpu, reference
from fnlib.kernels.triangle_multiplication.reference import (
    TriangleWeights,
    multiply_factors,
    project_factors,
    project_product,
)

__all__ = [
    "TriangleWeights",
    "multiply_factors",
    "multiply_triangles",
    "project_factors",
    "project_product",
    "select_implementation",
]

_LIBRARY_KERNELS = {
    "cuequivariance": gpu.multiply_triangles_cuequivariance,
    "tokamax": gpu.multiply_triangles_tokamax,
}


def select_implementation(
    z: Float[Array, "n n channel"],
    weights: TriangleWeights,
    outgoing: bool,
    precision: lax.PrecisionLike,
) -> str:
    """Return the fastest implementation for arguments of these shapes and dtypes."""
    accelerator = get_accelerator()
    if accelerator is None or z.size == 0 or z.dtype == jnp.float64:
        return XLA
    is_available = {
        XLA: True,
        "cuequivariance": accelerator == "cuda" and is_installed("cuequivariance_ops_jax"),
        "tokamax": is_installed("tokamax"),
    }
    options = {"outgoing": outgoing, "precision": precision}
    kernels = {
        name: functools.partial(multiply_triangles, **options, implementation=name)
        for name in filter(is_available.get, is_available)
    }
    z, weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, z.dtype), (z, weights))
    args = z, jax.ShapeDtypeStruct(z.shape[:2], bool), weights
    reference_kernel = functools.partial(reference.multiply_triangles, outgoing=outgoing)
    key = "triangle_multiplication", outgoing, str(precision)
    return select_kernel(key, kernels, reference_kernel, args)


def multiply_triangles(
    z: Float[Array, "n n channel"],
    mask: Shaped[Array, "n n"],
    weights: TriangleWeights,
    outgoing: bool,
    precision: lax.PrecisionLike = None,
    implementation: str = XLA,
) -> Float[Array, "n n channel"]:
    """Compute the update of each edge from its outgoing or incoming edges, without chunking."""
    options = {"outgoing": outgoing, "precision": precision}
    xla_kernel = functools.partial(reference.multiply_triangles, **options)
    if implementation == XLA:
        return xla_kernel(z, mask, weights)
    kernel = functools.partial(_LIBRARY_KERNELS[implementation], **options)
    return call_on_platform(get_accelerator() or "cuda", kernel, xla_kernel, z, mask, weights)
