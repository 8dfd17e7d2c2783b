"""The published algorithms for one example, index by index, and seeded inputs for the layers."""

import equinox as eqx
import jax
import numpy as np

from fnlib import layers

N, PAIR, SINGLE = 7, 6, 10
SMALL = {"heads": 2, "head_size": 3}
BLOCK = {**SMALL, "hidden": 5, "factor": 2, "single_heads": 3, "single_head_size": 2}


def create_layer(cls, *args, seed=0, **kwargs):
    """Return a layer with random values for all parameters, including biases and norms."""
    rng = np.random.default_rng(seed)
    shapes = eqx.filter_eval_shape(cls, *args, key=jax.random.key(0), **kwargs)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes)


def draw_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def draw_mask(*shape):
    """Return an asymmetric mask. With two or more axes, one row and one column are fully masked."""
    mask = np.random.default_rng(shape).random(shape) < 0.7
    mask[..., 1] = False
    if len(shape) > 1:
        mask[..., -1, :] = False
    return mask


def assert_close(actual, expected, tolerance=2e-5):
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        actual_leaf, expected_leaf = (
            np.asarray(actual_leaf, np.float64),
            np.asarray(expected_leaf, np.float64),
        )
        assert actual_leaf.shape == expected_leaf.shape
        # The minimum scale covers gradients that are zero up to rounding.
        scale = max(np.abs(expected_leaf).max(initial=0), 1)
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, rtol=0, atol=tolerance * scale, equal_nan=False
        )


def linear(layer, x):
    return x @ layer.weight.T + (0 if layer.bias is None else layer.bias)


def norm(layer, x):
    x = np.asarray(x, np.float64)
    centered = x - x.mean(-1, keepdims=True)
    return centered / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * layer.weight + layer.bias


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def attend(layer, token, tokens, bias, mask):
    """Return one token's attention over `tokens`. `bias` has shape (key, head)."""
    q = linear(layer.query, token).reshape(layer.heads, -1)
    k, v = (linear(f, tokens).reshape(len(tokens), *q.shape) for f in (layer.key, layer.value))
    weights = np.exp((q * k).sum(-1) / np.sqrt(q.shape[-1]) + bias) * mask[:, None]
    if not mask.any():
        weights[:] = 1
    mean = (weights[..., None] * v).sum(0) / weights.sum(0)[:, None]
    return linear(layer.output, sigmoid(linear(layer.gate, token)) * mean.ravel())


def map_pairs(n, fn):
    return np.array([[fn(i, j) for j in range(n)] for i in range(n)])


def triangle_attention(layer, z, mask):
    z = norm(layer.norm, z)
    b = linear(layer.pair_bias, z)
    b = b.swapaxes(0, 1) if layer.transpose_bias else b

    def edge(i, j):
        if layer.starting:
            return attend(layer.attention, z[i, j], z[i], b[j], mask[i])
        return attend(layer.attention, z[i, j], z[:, j], b[:, i], mask[:, j])

    return map_pairs(len(z), edge)


def triangle_multiplication(layer, z, mask):
    z = norm(layer.norm, z)
    a, b = (
        sigmoid(linear(side.gate, z)) * linear(side.value, z) * mask[..., None]
        for side in (layer.left, layer.right)
    )
    x = map_pairs(len(z), lambda i, j: sum(a[i] * b[j] if layer.outgoing else a[:, i] * b[:, j]))
    return sigmoid(linear(layer.gate, z)) * linear(layer.output, norm(layer.product_norm, x))


def transition(layer, x, mask):
    x = norm(layer.norm, x)
    hidden = linear(layer.hidden, x)
    if layer.gate is None:
        hidden = np.maximum(hidden, 0)
    else:
        hidden *= linear(layer.gate, x) * sigmoid(linear(layer.gate, x))
    return linear(layer.output, hidden) * mask[..., None]


def outer_product_mean(layer, msa, mask):
    a, b = (linear(side, norm(layer.norm, msa)) for side in (layer.left, layer.right))

    def edge(i, j):
        joint = mask[:, i] & mask[:, j]
        return linear(layer.output, (a[joint, i].T @ b[joint, j]).ravel()) / (joint.sum() + 1e-3)

    return map_pairs(msa.shape[1], edge)


def attention_pair_bias(layer, s, z, mask):
    s, b = norm(layer.norm, s), linear(layer.pair_bias, norm(layer.pair_norm, z))
    return np.array([attend(layer.attention, s[i], s, b[i], mask) for i in range(len(s))])


def pair_weighted_averaging(layer, msa, z, mask):
    x, logits = norm(layer.norm, msa), linear(layer.pair_logits, norm(layer.pair_norm, z))
    value = linear(layer.value, x).reshape(*x.shape[:2], logits.shape[-1], -1)
    weights = np.where(mask.any(1)[:, None, None], np.exp(logits) * mask[..., None], 1)
    mean = np.einsum("ijh,sjhd->sihd", weights / weights.sum(1, keepdims=True), value)
    return linear(layer.output, sigmoid(linear(layer.gate, x)) * mean.reshape(*x.shape[:2], -1))


def pair_block(block, z, mask):
    for layer in (block.outgoing, block.incoming, block.starting, block.ending, block.transition):
        z = z + apply(layer, z, mask)
    return z


def pairformer_block(block, s, z, single_mask, pair_mask):
    z = pair_block(block.pair, z, pair_mask)
    s = s + attention_pair_bias(block.attention, s, z, single_mask)
    return s + transition(block.transition, s, single_mask), z


def pairformer_stack(stack, s, z, *masks):
    for i in range(stack.depth):
        s, z = pairformer_block(jax.tree.map(lambda x, i=i: x[i], stack.blocks), s, z, *masks)
    return s, z


def apply(layer, *args):
    return {
        layers.TriangleAttention: triangle_attention,
        layers.TriangleMultiplication: triangle_multiplication,
        layers.Transition: transition,
        layers.OuterProductMean: outer_product_mean,
        layers.AttentionPairBias: attention_pair_bias,
        layers.PairWeightedAveraging: pair_weighted_averaging,
        layers.PairBlock: pair_block,
        layers.PairformerBlock: pairformer_block,
        layers.PairformerStack: pairformer_stack,
    }[type(layer)](layer, *args)


def create_example(name, *batch, n=N):
    """Return a layer, its activations and its masks."""
    s, z = draw_normal(*batch, n, SINGLE), draw_normal(*batch, n, n, PAIR)
    single_mask, pair_mask = draw_mask(*batch, n), draw_mask(*batch, n, n)
    pair, joint = ((z,), (pair_mask,)), ((s, z), (single_mask, pair_mask))
    attention, multiplication = layers.TriangleAttention, layers.TriangleMultiplication
    return {
        "starting": lambda: (create_layer(attention, PAIR, **SMALL), *pair),
        "ending": lambda: (create_layer(attention, PAIR, **SMALL, starting=False), *pair),
        "outgoing": lambda: (create_layer(multiplication, PAIR, 5), *pair),
        "incoming": lambda: (create_layer(multiplication, PAIR, 5, outgoing=False), *pair),
        "swiglu": lambda: (create_layer(layers.Transition, PAIR, 2), *pair),
        "relu": lambda: (create_layer(layers.Transition, PAIR, 2, gated=False), *pair),
        "outer": lambda: (
            create_layer(layers.OuterProductMean, SINGLE, PAIR, 3),
            (draw_normal(*batch, 4, n, SINGLE),),
            (draw_mask(*batch, 4, n),),
        ),
        "pair_bias": lambda: (
            create_layer(layers.AttentionPairBias, SINGLE, PAIR, **SMALL),
            (s, z),
            (single_mask,),
        ),
        "averaging": lambda: (
            create_layer(layers.PairWeightedAveraging, SINGLE, PAIR, **SMALL),
            (draw_normal(*batch, 4, n, SINGLE), z),
            (pair_mask,),
        ),
        "block": lambda: (create_layer(layers.PairformerBlock, SINGLE, PAIR, **BLOCK), *joint),
        "stack": lambda: (
            create_layer(layers.PairformerStack, SINGLE, PAIR, depth=2, **BLOCK),
            *joint,
        ),
    }[name]()


LAYER_NAMES = [
    "starting",
    "ending",
    "outgoing",
    "incoming",
    "swiglu",
    "relu",
    "outer",
    "pair_bias",
    "averaging",
]


def create_diffusion_example(window):
    """Return a diffusion block, its activations for two samples, and its mask."""
    block = create_layer(layers.DiffusionTransformerBlock, SINGLE, 4, PAIR, **SMALL, window=window)
    bias_shape = (2, N, N) if window is None else (-(-N // window[0]), 2, *window)
    inputs = draw_normal(2, N, SINGLE), draw_normal(1, N, 4), draw_normal(*bias_shape)
    return block, inputs, (np.arange(N) < N - 2,)
