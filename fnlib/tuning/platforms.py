"""Defaults that depend on the kind of device."""

import dataclasses
from typing import Literal

import jax


@dataclasses.dataclass(frozen=True)
class Platform:
    """Hold the defaults that fnlib uses for a kind of device before it has timed anything.

    Attributes:
        name: JAX's name of the platform.
        chunk_bytes: The working memory at which a loop body is expected to run fastest.
        attention_tile: The maximum number of logits that one attention head computes at a time.
        tunes_ample_budgets: Whether chunk sizes are timed if a chunk of `chunk_bytes` easily fits.
        row_major_products: Whether products and convolutions are rewritten into XLA:CPU's layouts.
        longest_unrolled_sum: The maximum number of slices for which separate additions are faster
            than a sum over a leading axis.
        fused_attention: The `implementation` of `jax.nn.dot_product_attention` for 16-bit inputs.
    """

    name: str
    chunk_bytes: int
    attention_tile: int
    tunes_ample_budgets: bool
    row_major_products: bool = False
    longest_unrolled_sum: int = 0
    fused_attention: Literal["xla", "cudnn"] = "xla"


# A CPU is fastest when a chunk fits in its cache, and an accelerator when it launches few kernels.
# XLA:CPU allocates a head's logits on every call, and page faults quadruple the time as they
# approach 256 KiB.
CPU_PLATFORM = Platform(
    "cpu",
    chunk_bytes=8 * 2**20,
    attention_tile=3 * 2**14,
    tunes_ample_budgets=True,
    row_major_products=True,
    longest_unrolled_sum=64,
)
# On an accelerator one more size can take a minute to compile, and large sizes are equally fast.
_ACCELERATOR = Platform("tpu", chunk_bytes=2**30, attention_tile=2**31, tunes_ample_budgets=False)
GPU_PLATFORM = dataclasses.replace(_ACCELERATOR, name="gpu", fused_attention="cudnn")
_PLATFORMS = {platform.name: platform for platform in (CPU_PLATFORM, GPU_PLATFORM)}


def default_device() -> jax.Device:
    """Return the device on which JAX creates arrays, respecting `jax.default_device`."""
    setting = jax.default_device.value
    return setting if isinstance(setting, jax.Device) else jax.local_devices(backend=setting)[0]


def current_platform() -> Platform:
    """Return the `Platform` of the default device."""
    name = default_device().platform
    return _PLATFORMS.get(name) or dataclasses.replace(_ACCELERATOR, name=name)
