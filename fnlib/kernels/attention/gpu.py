"""Attention on accelerators: a blocked XLA form, and adapters for library kernels.

The adapters take a boolean mask in which each row has at least one key.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, DTypeLike

from fnlib.kernels.attention import reference
from fnlib.kernels.dense.api import resolve_precision
from fnlib.tuning.platforms import GPU_PLATFORM

# A block has a fixed number of rows, so its logits grow as the square of the sequence length.
# Short sequences use more rows, up to a fixed number of logits.
_BLOCK_ROWS = 32
_MIN_BLOCK_LOGITS = 2**24
# cuDNN accumulates logits before it subtracts their maximum, so -1e9 would erase the other terms.
_CUDNN_MASKED_LOGIT = -(2**14)
_CUDNN_HEAD_ALIGNMENT = 8


def attend_in_blocks(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    mask: Array | None,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Compute `reference.attend` on a few rows at a time, in both passes."""
    block_rows = max(_BLOCK_ROWS, _MIN_BLOCK_LOGITS // max(bias.size, 1))
    if len(query) <= block_rows:
        return reference.attend(query, key, value, bias, mask, precision)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend_row(row: tuple[Any, ...]) -> Array:
        query, key, value, mask = jax.tree.map(lambda x: x[None], row)
        return reference.attend(query, key, value, bias, mask, precision)[0]

    return lax.map(attend_row, (query, key, value, mask), batch_size=block_rows)


def is_cudnn_supported(dtype: DTypeLike) -> bool:
    """Return whether cuDNN attention can be traced for inputs of `dtype`."""
    return dtype in (jnp.bfloat16, jnp.float16) and _is_cudnn_installed()


def attend_cudnn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    mask: Array,
    precision: lax.PrecisionLike = None,
    backend: Literal["cudnn", "xla"] = GPU_PLATFORM.fused_attention,
) -> Array:
    """Attend with cuDNN's flash attention, for any length and under `vmap`."""
    del precision  # The inputs have 16 bits.
    (_, query_count, _, size), key_count = query.shape, key.shape[1]
    # cuDNN's backward pass requires even lengths if there is a bias.
    bias = jnp.pad(bias, [(0, 0), (0, query_count % 2), (0, key_count % 2)])
    mask = jnp.pad(mask, [(0, 0), (0, key_count % 2)])
    # cuDNN would add a mask to the bias, for every row. As an extra key feature it costs nothing.
    mask_logits = jnp.where(mask, 0, _CUDNN_MASKED_LOGIT).astype(key.dtype)[:, :, None, None]

    def append_feature(x: Array, feature: Array | int) -> Array:
        feature_padding = _CUDNN_HEAD_ALIGNMENT - size % _CUDNN_HEAD_ALIGNMENT
        x = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, feature_padding)])
        return jnp.where(jnp.arange(x.shape[-1]) == size, feature, x)

    kernel = functools.partial(jax.nn.dot_product_attention, scale=1.0, implementation=backend)
    operands = append_feature(query, 1), append_feature(key, mask_logits), append_feature(value, 0)
    result = _batch_sequentially(kernel)(*operands, bias[None].astype(query.dtype))
    return result[:, :query_count, :, :size]


def attend_tokamax(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    mask: Array,
    precision: lax.PrecisionLike = None,
    backend: Any = "mosaic",
) -> Array:
    """Attend with tokamax's Mosaic kernel for GPUs and TPUs."""
    import tokamax  # ty: ignore[import-not-found]

    options = {"scale": 1.0, "precision": resolve_precision(precision), "implementation": backend}
    bias, mask = bias[None], mask[:, None, None]
    return tokamax.dot_product_attention(query, key, value, bias, mask, **options)


def attend_cuequivariance(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    mask: Array,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Attend with cuEquivariance's triangle attention."""
    import cuequivariance_jax  # ty: ignore[import-not-found]

    operands = (x.swapaxes(1, 2)[None] for x in (query, key, value))
    bias, mask = bias[None, None], mask[None, :, None, None]
    result, _, _ = cuequivariance_jax.triangle_attention(
        *operands, bias, mask, 1.0, resolve_precision(precision)
    )
    return result[0].swapaxes(1, 2)


@functools.cache
def _is_cudnn_installed() -> bool:
    x = jax.ShapeDtypeStruct((1, 2, 1, _CUDNN_HEAD_ALIGNMENT), jnp.bfloat16)
    kernel = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    try:
        jax.eval_shape(kernel, x, x, x)
    except RuntimeError:
        return False
    return True


def _batch_sequentially(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """Make `vmap` loop over `kernel` and its backward pass.

    JAX's batching rule for cuDNN fails for a bias that the rows of each example share.
    """
    wrapped = jax.custom_vjp(sequential_vmap(kernel))
    wrapped.defvjp(
        sequential_vmap(lambda *args: jax.vjp(kernel, *args)),
        sequential_vmap(lambda pullback, cotangent: pullback(cotangent)),
    )
    return wrapped
