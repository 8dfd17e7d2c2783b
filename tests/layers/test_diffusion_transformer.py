"""`DiffusionTransformerBlock`. The adapter's tests compare it with OpenFold3's."""

import jax
import numpy as np
import pytest

from tests.layers import reference
from tests.layers.reference import (
    PAIR,
    N,
    assert_close,
    create_diffusion_example,
    draw_normal,
    linear,
    sigmoid,
)

VALID_COUNT = N - 2


def apply_adaptive_norm(layer, a, s):
    a, s = ((x - x.mean()) / np.sqrt(x.var() + 1e-5) for x in (a, s))
    s = s * layer.condition_norm.weight
    return sigmoid(linear(layer.scale, s)) * a + linear(layer.offset, s)


def compute_token(block, a, s, bias, index):
    """Return the new value of one valid token of one sample."""
    if block.window is None:
        keys, key_bias = range(VALID_COUNT), bias[:, index, :VALID_COUNT]
    else:
        window, offset = divmod(index, block.window[0])
        start = window * block.window[0] + (block.window[0] - block.window[1]) // 2
        start = np.clip(start, 0, VALID_COUNT - block.window[1])
        keys, key_bias = range(start, start + block.window[1]), bias[window, :, offset]
    x_keys = np.array([apply_adaptive_norm(block.key_norm or block.norm, a[k], s[k]) for k in keys])
    a, s, transition = a[index], s[index], block.transition
    x = apply_adaptive_norm(block.norm, a, s)
    update = reference.attend(block.attention, x, x_keys, key_bias.T, np.ones(len(keys), bool))
    a = a + sigmoid(linear(block.output_gate, s)) * update
    x = apply_adaptive_norm(transition.norm, a, s)
    gate = linear(transition.gate, x)
    update = linear(transition.output, gate * sigmoid(gate) * linear(transition.hidden, x))
    return a + sigmoid(linear(transition.output_gate, s)) * update


@pytest.mark.parametrize("window", [None, (2, 4)])
def test_block_matches_published_algorithm_despite_nan_padding(window):
    block, (a, s, bias), (mask,) = create_diffusion_example(window)
    expected = [[compute_token(block, x, s[0], bias, i) for i in range(VALID_COUNT)] for x in a]
    a[:, VALID_COUNT:] = s[:, VALID_COUNT:] = np.nan
    if window is None:
        bias[:, VALID_COUNT:] = bias[:, :, VALID_COUNT:] = np.nan
    else:
        bias[-1] = np.nan
    result = block(a, s, bias, mask, chunk_size=1)
    assert_close(result[:, :VALID_COUNT], np.array(expected))
    assert np.isfinite(result).all()


def test_project_bias_puts_heads_before_queries():
    block, z = create_diffusion_example(None)[0], draw_normal(3, N, N, PAIR)
    assert_close(block.project_bias(z), np.moveaxis(linear(block.pair_bias, z), -1, 1))


def test_block_rejects_mismatched_shapes():
    block, (a, s, bias), _ = create_diffusion_example(None)
    with pytest.raises(ValueError, match=r"`bias` must have shape \(2, 7, 7\)"):
        jax.eval_shape(block, a, s, bias[:1])
    with pytest.raises(ValueError, match="1 or 2 samples"):
        jax.eval_shape(block, a, s.repeat(3, 0), bias)
