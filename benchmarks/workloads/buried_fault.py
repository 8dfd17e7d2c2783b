"""A transformer's training step, with one line that goes wrong under jit.

As a script, it trains for two steps and prints the loss. The environment variable FAULT selects
the line, and LAYER_COUNT the depth.
"""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

FAULT = os.environ.get("FAULT", "cancellation")
LAYER_COUNT = int(os.environ.get("LAYER_COUNT", "6"))
BATCH_SIZE, LENGTH, WIDTH, HEAD_COUNT, VOCABULARY_SIZE = 4, 32, 64, 4, 128


def add_cancellation(x: Array, batch: dict[str, Array]) -> Array:
    """Add zero, or NaN if one of the products is contracted into the subtraction."""
    outer, inner = batch["outer"], batch["inner"]
    return x + jnp.sqrt(outer * outer - inner * inner)  # fault: cancellation


def add_bin_index(x: Array, batch: dict[str, Array]) -> Array:
    """Add a bin index, which is off by one if the division becomes a product with 1 / 41."""
    return x + jnp.floor(batch["position"] / 41.0)  # fault: division


FAULTS = {"cancellation": add_cancellation, "division": add_bin_index}


def normalize_features(x: Array, gain: Array) -> Array:
    centered = x - x.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5) * gain


def apply_block(x: Array, weights: dict[str, Array]) -> Array:
    hidden = normalize_features(x, weights["gain1"])
    query, key, value = (
        (hidden @ weights[name] + weights[f"{name}_bias"]).reshape(
            BATCH_SIZE, LENGTH, HEAD_COUNT, -1
        )
        for name in "qkv"
    )
    attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    x = x + attended.reshape(x.shape) @ weights["out"]
    hidden = jax.nn.gelu(normalize_features(x, weights["gain2"]) @ weights["up"])
    return x + hidden @ weights["down"]


def compute_loss(weights: dict[str, Any], batch: dict[str, Array]) -> Array:
    x = weights["embedding"][batch["tokens"][:, :-1]]
    for index, block_weights in enumerate(weights["blocks"]):
        x = apply_block(x, block_weights)
        if index == LAYER_COUNT // 2:
            x = FAULTS[FAULT](x, batch)
    log_probs = jax.nn.log_softmax(x @ weights["embedding"].T)
    return -jnp.take_along_axis(log_probs, batch["tokens"][:, 1:, None], -1).mean()


def train_step(state: tuple[Any, Any, Any], batch: dict[str, Array]) -> tuple[Any, Array]:
    """Take one step of Adam, without bias correction."""
    weights, mean, variance = state
    loss, gradients = jax.value_and_grad(compute_loss)(weights, batch)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
    variance = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, variance, gradients)
    weights = jax.tree.map(lambda w, m, v: w - 1e-3 * m / (v**0.5 + 1e-8), weights, mean, variance)
    return (weights, mean, variance), loss


def create_args() -> tuple[Any, dict[str, Any]]:
    generator = np.random.default_rng(0)

    def create_matrix(row_count: int, column_count: int) -> np.ndarray:
        return (generator.normal(size=(row_count, column_count)) / row_count**0.5).astype("f")

    def create_block() -> dict[str, np.ndarray]:
        return (
            {name: create_matrix(WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
            | {f"{name}_bias": np.zeros(WIDTH, "f") for name in "qkv"}
            | {"gain1": np.ones(WIDTH, "f"), "gain2": np.ones(WIDTH, "f")}
            | {"up": create_matrix(WIDTH, 4 * WIDTH), "down": create_matrix(4 * WIDTH, WIDTH)}
        )

    weights = {
        "embedding": create_matrix(VOCABULARY_SIZE, WIDTH),
        "blocks": [create_block() for _ in range(LAYER_COUNT)],
    }
    zeros, radii = jax.tree.map(np.zeros_like, weights), np.linspace(0.1, 0.9, WIDTH, dtype="f")
    batch = {
        "tokens": generator.integers(VOCABULARY_SIZE, size=(BATCH_SIZE, LENGTH + 1), dtype="i"),
        "outer": radii,
        "inner": radii,
        "position": np.float32(41),
    }
    return (weights, zeros, zeros), batch


args = create_args()

if __name__ == "__main__":
    state, batch = args
    jitted_step = jax.jit(train_step)
    for _ in range(2):
        state, loss = jitted_step(state, batch)
        print(f"loss: {loss:.4f}")
