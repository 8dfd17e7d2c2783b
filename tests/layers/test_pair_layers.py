import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib import layers
from tests.layers import reference
from tests.layers.reference import (
    LAYER_NAMES,
    PAIR,
    SINGLE,
    N,
    assert_close,
    create_example,
    create_layer,
    draw_normal,
)


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_layer_matches_published_algorithm(name):
    layer, inputs, masks = create_example(name)
    assert_close(layer(*inputs, *masks, chunk_size=3), reference.apply(layer, *inputs, *masks))


@pytest.mark.parametrize("name", ["ending", "swiglu", "outer", "pair_bias"])
@pytest.mark.usefixtures("disable_optimizations")
def test_layer_broadcasts_mask_over_batch_axes(name):
    layer, inputs, _ = create_example(name, 2, 3)
    (mask,) = create_example(name, 3)[2]
    result = layer(*inputs, mask, chunk_size=N)
    for i, j in np.ndindex(2, 3):
        assert_close(result[i, j], reference.apply(layer, *(x[i, j] for x in inputs), mask[j]))


@pytest.mark.parametrize("n", [0, 1])
@pytest.mark.usefixtures("disable_optimizations")
def test_block_handles_zero_or_one_token_without_mask(n):
    block = create_example("block")[0]
    s, z = draw_normal(n, SINGLE), draw_normal(n, n, PAIR)
    masks = np.ones(n, bool), np.ones((n, n), bool)
    assert_close(block(s, z, chunk_size=1), reference.apply(block, s, z, *masks) if n else (s, z))


@pytest.mark.usefixtures("disable_optimizations")
def test_stack_results_ignore_large_padding():
    stack, (s, z), _ = create_example("stack")
    is_real = np.arange(N) < 5
    s[~is_real], z[~is_real], z[:, ~is_real] = 1e6, -1e6, 1e6 * draw_normal(N, N - 5, PAIR)
    new_s, new_z = stack(s, z, is_real, chunk_size=N)
    expected = reference.apply(stack, s[:5], z[:5, :5], np.ones(5, bool), np.ones((5, 5), bool))
    assert_close((new_s[:5], new_z[:5, :5]), expected)
    assert np.isfinite(new_z).all()


@pytest.mark.parametrize("name", ["ending", "incoming"])
@pytest.mark.usefixtures("disable_optimizations")
def test_derivatives_match_finite_differences(name):
    layer, (x,), (mask,) = create_example(name, n=11)
    mask[..., 0] = mask[0] = True  # A fully masked row is a step function of its logits.
    direction = jax.tree.map(lambda leaf: draw_normal(*leaf.shape, seed=1), (layer, x))

    def evaluate_at(step):
        point = jax.tree.map(lambda a, b: a + step * b.astype(np.float64), (layer, x), direction)
        return reference.apply(*point, mask)

    expected = (evaluate_at(1e-6) - evaluate_at(-1e-6)) / 2e-6
    cotangent = draw_normal(*expected.shape, seed=2)

    @jax.jit
    def compute_derivatives(*point):
        def call(layer, x):
            return layer(x, mask, chunk_size=3)

        return *jax.jvp(call, point, direction), jax.vjp(call, *point)[1](cotangent)

    value, tangent, gradient = compute_derivatives(layer, x)
    assert_close(value, evaluate_at(0))
    assert_close(tangent, expected)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert_close(slope, np.vdot(expected, cotangent), 1e-4)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("block", jnp.bfloat16, 0.05),
        ("outer", jnp.bfloat16, 0.02),
        ("starting", jnp.float16, 0.005),
        ("incoming", jnp.float64, 1e-12),
    ],
)
@pytest.mark.usefixtures("disable_optimizations")
def test_layer_computes_in_input_dtype(name, dtype, tolerance):
    layer, inputs, masks = create_example(name)
    inputs = [x.astype(dtype) for x in inputs]
    with jax.enable_x64(dtype == jnp.float64):
        result = layer(*inputs, *masks, chunk_size=N)
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(result))
    assert_close(result, reference.apply(layer, *inputs, *masks), tolerance)


@pytest.mark.usefixtures("disable_optimizations")
def test_fused_attention_matches_reference():
    layer, (z,), (mask,) = create_example("starting")
    z = z.astype(jnp.bfloat16)
    result = layer(z, mask, chunk_size=4, fused_attention=True)
    assert_close(result, reference.apply(layer, z, mask), 0.05)
    with pytest.raises(TypeError, match="bfloat16"):
        layer(z.astype(np.float32), fused_attention=True)


@pytest.mark.usefixtures("disable_optimizations")
def test_dropout_mask_is_shared_by_rows_or_columns():
    block = create_layer(layers.PairBlock, PAIR, **reference.SMALL, dropout=0.5)
    z, mask = draw_normal(2, N, N, PAIR), np.ones((N, N), bool)
    key = jax.random.key(1)
    scales = np.stack(
        [block._draw_dropout_scales(z[0], subkey) for subkey in jax.random.split(key)], 1
    )
    assert set(np.unique(scales)) == {0, 2}
    assert 0.8 < scales.mean() < 1.2
    assert len(np.unique(scales.reshape(8, -1), axis=0)) == 8

    expected, (first, second, third, fourth) = z[1], scales[:, 1]
    for layer, scale in [
        (block.outgoing, first[None]),
        (block.incoming, second[None]),
        (block.starting, third[None]),
        (block.ending, fourth[:, None]),
        (block.transition, 1),
    ]:
        expected = expected + scale * reference.apply(layer, expected, mask)
    assert_close(block(z, key=key, chunk_size=3)[1], expected)


@pytest.mark.usefixtures("disable_optimizations")
def test_zero_init_gives_identity():
    # Each shape of weight compiles its own random draw, so all are of one shape here.
    sizes = {"heads": 4, "head_size": 1, "single_heads": 4, "single_head_size": 1, "factor": 1}
    stack = layers.PairformerStack(4, 4, depth=2, zero_init=True, key=jax.random.key(0), **sizes)
    stack, inputs = jax.device_get(stack), (draw_normal(N, 4), draw_normal(N, N, 4))
    assert not np.allclose(*stack.blocks.pair.starting.attention.query.weight)
    assert_close(reference.apply(stack, *inputs, *create_example("stack")[2]), inputs, 0)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((draw_normal(N, N, 5),), {}, ValueError, r"`z` must have shape \(..., N, N, 6\)"),
        ((draw_normal(N, 3, PAIR),), {}, ValueError, "`z` must have shape"),
        ((draw_normal(N, PAIR),), {}, ValueError, "`z` must have shape"),
        ((np.ones((N, N, PAIR), int),), {}, TypeError, "floating-point"),
        ((draw_normal(N, N, PAIR), np.ones(N)), {}, ValueError, r"`mask` must have shape \(7, 7\)"),
        ((draw_normal(N, N, PAIR), np.ones((N, 1))), {}, ValueError, "`mask` must have shape"),
        ((draw_normal(N, N, PAIR), np.ones((2, N, N))), {}, ValueError, "`mask` must have shape"),
        ((draw_normal(N, N, PAIR),), {"chunk": 3}, TypeError, "chunk_size"),
        ((draw_normal(N, N, PAIR),), {"chunk_size": 0}, ValueError, "size"),
        ((draw_normal(N, N, PAIR),), {"budget": 100}, ValueError, "Raise the budget"),
    ],
)
def test_invalid_calls_raise_descriptive_errors(args, options, error, message):
    with pytest.raises(error, match=message):
        create_example("outgoing")[0](*args, **options)


def test_block_rejects_tensors_of_different_lengths():
    with pytest.raises(ValueError, match="same batch axes and N"):
        create_example("block")[0](draw_normal(N + 1, SINGLE), draw_normal(N, N, PAIR))


@pytest.mark.parametrize("setting", [{"heads": 0}, {"factor": 1.5}, {"dropout": 1}, {"depth": 0}])
def test_constructor_rejects_invalid_sizes(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        create_layer(layers.PairformerStack, **setting)


@pytest.mark.parametrize("name", [*LAYER_NAMES, "block"])
@pytest.mark.usefixtures("disable_optimizations")
def test_nonfinite_padding_changes_no_result_or_gradient(name):
    layer, inputs, masks = create_example(name)
    is_real = np.arange(N) < N - 2
    is_real_by_shape = {
        (N,): is_real,
        (N, N): np.outer(is_real, is_real),
        (4, N): np.outer(np.arange(4) < (3 if name == "outer" else 4), is_real),
    }

    def fill_padding(x, values):
        return np.where(is_real_by_shape[x.shape[:-1]][..., None], x, values).astype(np.float32)

    @jax.jit
    def run_both_passes(layer, inputs):
        def call(layer, inputs):
            return layer(*inputs, *(is_real_by_shape[x.shape] for x in masks), chunk_size=N)

        results, pullback = jax.vjp(call, layer, inputs)
        results = jax.tree.map(lambda x: x * is_real_by_shape[x.shape[:-1]][..., None], results)
        return results, pullback(results)

    garbage = [np.nan, np.inf, -np.inf, 3e38, 3e38]
    corrupted = [fill_padding(x, np.resize(garbage, x.shape)) for x in inputs]
    expected = run_both_passes(layer, [fill_padding(x, 0) for x in inputs])
    assert_close(run_both_passes(layer, corrupted), expected, 0)
    assert np.isnan(run_both_passes(layer, [x * np.nan for x in inputs])[0][0]).any()


@pytest.mark.usefixtures("disable_optimizations")
def test_alignment_padding_changes_no_result_at_masked_positions():
    block, inputs, masks = create_example("block")
    padded_inputs = [np.pad(x, [(0, 2)] * (x.ndim - 1) + [(0, 0)]) for x in inputs]
    padded_masks = [np.pad(x.astype(int), (0, 2), constant_values=-1) for x in masks]
    s, z = block(*padded_inputs, *padded_masks, chunk_size=N + 2)
    assert_close((s[:N], z[:N, :N]), reference.apply(block, *inputs, *masks))
