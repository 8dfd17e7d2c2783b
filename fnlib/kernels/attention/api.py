"""Select and run an implementation of attention."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, DTypeLike, Float, Shaped

from fnlib.kernels.attention import cpu, gpu, reference
from fnlib.kernels.attention.reference import compute_mask_logits
from fnlib.kernels.dense.api import contract
from fnlib.kernels.selection import (
    XLA,
    call_on_platform,
    get_accelerator,
    is_installed,
    select_kernel,
)

__all__ = ["CUDNN", "attend", "compute_mask_logits", "get_aligned_length", "select_implementation"]

CUDNN = "cudnn"

_LIBRARY_KERNELS = {
    CUDNN: gpu.attend_cudnn,
    "cuequivariance": gpu.attend_cuequivariance,
    "tokamax": gpu.attend_tokamax,
}
_LENGTH_ALIGNMENT = 8
_MAX_PROBE_ROWS = 64


def get_aligned_length(length: int) -> int:
    """Return the length to which a caller should pad its queries and keys for full speed."""
    return length + -length % _LENGTH_ALIGNMENT


def select_implementation(
    shape: tuple[int, int, int, int], dtype: DTypeLike, precision: lax.PrecisionLike
) -> str:
    """Return the fastest implementation for self-attention on `(row, length, head, size)`."""
    accelerator = get_accelerator()
    if accelerator is None or 0 in shape or dtype == jnp.float64:
        return XLA
    is_available = {
        XLA: True,
        CUDNN: accelerator == "cuda" and gpu.is_cudnn_supported(dtype),
        "cuequivariance": accelerator == "cuda" and is_installed("cuequivariance_ops_jax"),
        "tokamax": is_installed("tokamax"),
    }
    kernels = {
        name: functools.partial(attend, precision=precision, implementation=name)
        for name in filter(is_available.get, is_available)
    }
    row_count, length, head_count, _ = shape
    x = jax.ShapeDtypeStruct((min(row_count, _MAX_PROBE_ROWS), *shape[1:]), dtype)
    bias = jax.ShapeDtypeStruct((head_count, length, length), dtype)
    args = x, x, x, bias, jax.ShapeDtypeStruct(x.shape[:2], bool)
    return select_kernel(("attention", str(precision)), kernels, reference.attend, args)


def attend(
    query: Float[Array, "row query head size"],
    key: Float[Array, "row key head size"],
    value: Float[Array, "row key head size"],
    bias: Float[Array, "head query key"],
    mask: Shaped[Array, "row key"] | None,
    precision: lax.PrecisionLike = None,
    implementation: str = XLA,
) -> Float[Array, "row query head size"]:
    """Compute `softmax(query · key + bias) · value` within each row.

    Args:
        query: The queries, already scaled.
        key: The keys.
        value: The values.
        bias: Added to the logits of every row.
        mask: 1 for the keys to attend to and 0 for the others. A row without any attends
            uniformly to its keys, except for those where the mask is -1.
        precision: The precision of the matrix products. None is the dtype's full precision.
        implementation: A result of `select_implementation`, or `CUDNN`. A library kernel is
            replaced by the XLA form when the program is lowered for another platform.

    Returns:
        The weighted mean of the values for each query.
    """
    args = query, key, value, bias, mask
    xla_kernel = functools.partial(_attend_xla, precision=precision)
    is_unsupported = implementation == CUDNN and not gpu.is_cudnn_supported(query.dtype)
    if implementation == XLA or is_unsupported or query.size == 0:
        return xla_kernel(*args)
    kernel = functools.partial(_LIBRARY_KERNELS[implementation], precision=precision)
    library_kernel = functools.partial(attend_with_library, kernel)
    return call_on_platform(get_accelerator() or "cuda", library_kernel, xla_kernel, *args)


def attend_with_library(
    kernel: functools.partial[Array],
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    mask: Array | None,
) -> Array:
    """Call a library `kernel`, and give fully masked rows the result that the reference does."""
    if mask is None:
        return kernel(query, key, value, bias, jnp.ones(key.shape[:2], bool))
    is_fully_masked = ~(mask > 0).any(-1, keepdims=True)
    result = kernel(query, key, value, bias, (mask > 0) | is_fully_masked)
    uniform_weights = jax.nn.softmax(compute_mask_logits(mask)).astype(value.dtype)
    mean = contract("rk,rkhd->rhd", uniform_weights, value, None)
    return jnp.where(is_fully_masked[:, :, None, None], mean[:, None], result)


def _attend_xla(*args: Array | None, precision: lax.PrecisionLike) -> Array:
    cpu_kernel = functools.partial(cpu.attend, precision=precision)
    default_kernel = functools.partial(gpu.attend_in_blocks, precision=precision)
    return call_on_platform("cpu", cpu_kernel, default_kernel, *args)
