"""Derive JAX PRNG keys from torch's generators."""

import jax
import jax.numpy as jnp
import torch
from jaxtyping import Array, Int32, PRNGKeyArray

from fnlib_torch._bridge.devices import CPU, get_jax_device


def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> torch.Tensor:
    """Draw a seed on `device` from `generator`, or from the device's default generator."""
    source = device if generator is None else generator.device
    seed = torch.randint(2**31, (2,), dtype=torch.int32, device=source, generator=generator)
    return seed.to(device)


def to_key(seed: Int32[Array, "2"]) -> PRNGKeyArray:
    """Convert a seed from `draw_seed` to a typed key."""
    return jax.random.wrap_key_data(seed.astype("uint32"), impl="threefry2x32")


def draw_key() -> PRNGKeyArray:
    """Draw a key for parameter initialization. `torch.manual_seed` determines it."""
    with jax.default_device(get_jax_device(CPU)):
        return to_key(jnp.asarray(draw_seed(CPU).numpy()))
