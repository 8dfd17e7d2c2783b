"""Ordinary JAX code that ignores memory. Each `create_` workload returns a function and inputs."""

import jax
import jax.numpy as jnp
import numpy as np


def create_normal(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def create_attention(
    length: int, head_count: int = 8, width: int = 64, dropout_rate: float = 0.0
) -> tuple:
    def compute_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) / width**0.5
        causal = jnp.tril(jnp.ones((length, length), bool))
        weights = jax.nn.softmax(jnp.where(causal, scores, -1e9))
        if dropout_rate:
            weights *= jax.random.bernoulli(jax.random.key(0), 1 - dropout_rate, weights.shape)
        return jnp.einsum("bhqk,bhkd->bhqd", weights, v)

    inputs = tuple(create_normal(seed, 1, head_count, length, width) for seed in range(3))
    return compute_attention, inputs


def create_language_model_loss(
    token_count: int, vocabulary_size: int = 32_000, width: int = 256
) -> tuple:
    def compute_loss(hidden: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
        log_probs = jax.nn.log_softmax(hidden @ table.T).reshape(-1, vocabulary_size)
        return -log_probs[jnp.arange(token_count), labels.ravel()].mean()

    shape = 4, token_count // 4
    labels = jnp.asarray(np.random.default_rng(2).integers(vocabulary_size, size=shape))
    table = create_normal(1, vocabulary_size, width) / 16
    return compute_loss, (create_normal(0, *shape, width), table, labels)


def compute_squared_distances(x: jax.Array, y: jax.Array) -> jax.Array:
    return (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T


def create_kernel_times_vector(point_count: int, width: int = 16) -> tuple:
    def apply_kernel(x: jax.Array, v: jax.Array) -> jax.Array:
        return jnp.exp(-compute_squared_distances(x, x) / width) @ v

    return apply_kernel, (create_normal(0, point_count, width), create_normal(1, point_count))


def create_sinkhorn(point_count: int, width: int = 16, iteration_count: int = 5) -> tuple:
    def solve_scaling(x: jax.Array, y: jax.Array) -> jax.Array:
        kernel = jnp.exp(-compute_squared_distances(x, y) / width)

        def update_scaling(_: int, u: jax.Array) -> jax.Array:
            return 1 / (kernel @ (1 / (kernel.T @ u)))

        return jax.lax.fori_loop(0, iteration_count, update_scaling, jnp.ones(point_count))

    return solve_scaling, tuple(create_normal(seed, point_count, width) for seed in range(2))


def create_selective_scan(length: int, channel_count: int = 1024, state_count: int = 16) -> tuple:
    """The state-space recurrence of a Mamba layer."""

    def apply_scan(x: jax.Array, a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        step_sizes = jax.nn.softplus(x)[:, :, None]
        decay, drive = jnp.exp(-step_sizes * jnp.exp(a)), step_sizes * x[:, :, None] * b[:, None]

        def update_state(state: jax.Array, step: tuple) -> tuple:
            state = step[0] * state + step[1]
            return state, state @ step[2]

        return jax.lax.scan(update_state, jnp.zeros_like(a), (decay, drive, c))[1]

    shapes = [(length, channel_count), (channel_count, state_count), *[(length, state_count)] * 2]
    return apply_scan, tuple(create_normal(seed, *shape) for seed, shape in enumerate(shapes))


def create_nearest_neighbours(
    query_count: int, point_count: int, width: int = 64, neighbour_count: int = 10
) -> tuple:
    def find_nearest(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        negated, indices = jax.lax.top_k(-compute_squared_distances(x, y), neighbour_count)
        return -negated, indices

    return find_nearest, (
        create_normal(0, query_count, width),
        create_normal(1, point_count, width),
    )


def apply_layer_norm(z: jax.Array) -> jax.Array:
    return (z - z.mean(-1, keepdims=True)) * jax.lax.rsqrt(z.var(-1, keepdims=True) + 1e-5)


def apply_triangle_multiplication(z: jax.Array, w: jax.Array, subscripts: str) -> jax.Array:
    z = apply_layer_norm(z)
    a, b = (jax.nn.sigmoid(z @ w[i]) * (z @ w[i + 1]) for i in (0, 2))
    return jax.nn.sigmoid(z @ w[4]) * (apply_layer_norm(jnp.einsum(subscripts, a, b)) @ w[5])


def attend_rows(z: jax.Array, bias: jax.Array, w: jax.Array, head_count: int = 4) -> jax.Array:
    """Apply gated attention within each row of a normalized `z`."""
    q, k, v = ((z @ w[i]).reshape(*z.shape[:2], head_count, -1) for i in range(3))
    scores = jnp.einsum("iqhd,ikhd->ihqk", q, k) / q.shape[-1] ** 0.5 + bias
    attended = jnp.einsum("ihqk,ikhd->iqhd", jax.nn.softmax(scores), v).reshape(z.shape)
    return (jax.nn.sigmoid(z @ w[3]) * attended) @ w[4]


def apply_triangle_attention(z: jax.Array, w: jax.Array, head_count: int = 4) -> jax.Array:
    z = apply_layer_norm(z)
    return attend_rows(z, (z @ w[5, :, :head_count]).transpose(2, 0, 1), w, head_count)


def create_pairformer_block(length: int, channels: int = 128) -> tuple:
    """The five pair updates of a Pairformer block."""

    def apply_block(z: jax.Array, w: list[jax.Array], up: jax.Array, down: jax.Array) -> jax.Array:
        z += apply_triangle_multiplication(z, w[0], "ikc,jkc->ijc")
        z += apply_triangle_multiplication(z, w[1], "kic,kjc->ijc")
        z += apply_triangle_attention(z, w[2])
        z += apply_triangle_attention(z.swapaxes(0, 1), w[3]).swapaxes(0, 1)
        normalized = apply_layer_norm(z)
        return z + (jax.nn.silu(normalized @ up[0]) * (normalized @ up[1])) @ down

    scale = channels**-0.5
    w = [create_normal(seed, 6, channels, channels) * scale for seed in range(4)]
    up, down = create_normal(4, 2, channels, 4 * channels), create_normal(5, 4 * channels, channels)
    return apply_block, (create_normal(6, length, length, channels), w, up * scale, down * scale)
