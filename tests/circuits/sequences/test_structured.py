"""Monarch layers and block-sparse emissions, against their dense forms."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import fnlib.circuits as fc
from fnlib.circuits._sequences import block_sparse
from tests.circuits.sequences import reference
from tests.circuits.sequences.reference import KEY, assert_arrays_close, compute_log_emissions

OUTCOMES = np.indices((2, 2, 2)).reshape(3, -1).T


def expand_monarch(weights):
    """Return the (input, output) matrix, by following the one path between each pair of units."""
    first, second = (special.softmax(weights[name], 0) for name in ("first", "second"))
    p, q = len(first), len(second)
    matrix = np.zeros((p * q, p * q))
    for row, column, new_row, new_column in np.ndindex(p, q, p, q):
        output = new_row * q + new_column
        matrix[row * q + column, output] = first[row, column * p + new_row] * second[column, output]
    return matrix


def create_trees(scale):
    """Return a tree of Monarch layers, and the tree of dense sums with the same distribution."""
    monarch, dense = (
        fc.build(fc.linear_tree(3), fc.Categorical(2), layer, units=6, key=KEY)
        for layer in (fc.Monarch(), fc.CPTransposed())
    )
    monarch = jax.tree.map(lambda array: scale * np.asarray(array), monarch)
    weights = [
        {"weight": reference.to_log(expand_monarch(jax.tree.map(np.float64, node)))}
        if "first" in node
        else node
        for node in monarch.node_weights()
    ]
    return monarch, dense.with_node_weights(weights)


@pytest.mark.parametrize("scale", [1, 80], ids=["ordinary", "underflowing"])
def test_monarch_tree_matches_its_dense_form(scale):
    monarch, dense = create_trees(scale)
    expected = fc.log_prob(dense, OUTCOMES)
    np.testing.assert_allclose(fc.log_prob(monarch, OUTCOMES), expected, rtol=1e-5, atol=1e-5)


def test_monarch_tree_supports_sampling_files_and_algebra(tmp_path):
    monarch, dense = create_trees(2)
    fc.save(path := tmp_path / "monarch.safetensors", monarch)
    probabilities = np.exp(np.float64(fc.log_prob(dense, OUTCOMES)))
    counts = (fc.sample(fc.load(path), 4000, key=KEY)[:, None] == OUTCOMES).all(-1).sum(0)
    assert stats.chisquare(counts, 4000 * probabilities / probabilities.sum()).pvalue > 1e-3
    marginal = np.exp(fc.log_prob(fc.integrate(monarch, [0]), OUTCOMES[:4, 1:]))
    np.testing.assert_allclose(marginal, probabilities.reshape(2, 4).sum(0), rtol=1e-5)


def test_monarch_hmm_matches_its_dense_form_and_em_counts_both_factors():
    hmm = fc.build_hmm(fc.Categorical(4), units=6, transition=fc.Monarch(), key=KEY)
    arrays, sequences = fc.get_hmm_arrays(hmm), reference.create_sequences(30, 5)
    np.testing.assert_allclose(arrays.transition.T, expand_monarch(hmm.node_weights()[-2]), 1e-5)
    for x, path in zip(sequences, fc.decode_states(hmm, sequences), strict=True):
        rows = compute_log_emissions(arrays, x)
        score = reference.score_paths(arrays, rows, path[None])[0]
        assert score == pytest.approx(reference.compute_best_score(arrays, rows), 1e-6)

    trained = reference.run_em_step(hmm, sequences).circuit.node_weights()[-2]
    counts = reference.compute_counts(arrays, sequences).transition.T.reshape(2, 3, 2, 3)
    for name, expected in {"first": counts.sum(3), "second": counts.sum(0)}.items():
        expected = expected.reshape(-1, 6)
        actual = special.softmax(trained[name], 0)
        np.testing.assert_allclose(actual, expected / expected.sum(0), atol=1e-5)


def get_dense_arrays(hmm):
    """Expand four categories in three blocks of two states to an emission matrix."""
    arrays, emissions = fc.get_hmm_arrays(hmm), np.zeros((6, 4))
    emissions[:2, [0, 3]] = special.softmax(arrays.emissions["logits"][:2], 1)
    emissions[2:4, 1] = emissions[4:, 2] = 1
    return arrays._replace(emissions=emissions)


@pytest.mark.optimized
def test_block_sparse_hmm_matches_its_dense_form():
    hmm = fc.build_hmm(fc.BlockCategorical(4, blocks=3), units=6, key=KEY)
    arrays, sequences = get_dense_arrays(hmm), reference.create_sequences(700, 2, 300)
    # The budget splits the steps into two tiles of two lanes.
    fitted = reference.run_em_step(hmm, sequences, budget=130_000)
    emissions = [compute_log_emissions(arrays, x) for x in sequences]
    log_probs = [reference.run_forward_backward(arrays, rows).log_prob for rows in emissions]
    assert fitted.history[0].train == pytest.approx(np.mean(log_probs), 1e-6)
    expected = reference.normalize_counts(reference.compute_counts(arrays, sequences))
    assert_arrays_close(get_dense_arrays(fitted.circuit), expected)


def test_block_sparse_hmm_has_gradients_and_forecasts():
    hmm = fc.build_hmm(fc.BlockCategorical(4, blocks=3), units=6, key=KEY)
    arrays, x = get_dense_arrays(hmm), np.array([3, 1, 0, 2, 0])
    counts = reference.compute_counts(arrays, [x], infer=reference.enumerate_posterior)
    _, transition, emissions = (
        c - p * c.sum(-1, keepdims=True) for c, p in zip(counts, arrays, strict=True)
    )
    gradients = jax.grad(fc.log_prob)(hmm, x).node_weights()
    assert_arrays_close(gradients[1]["weight"].T, transition)
    assert_arrays_close(gradients[0]["logits"][:, :2].T, emissions[:2, [0, 3]])

    x = np.array([3, 1, np.nan])
    states = reference.enumerate_posterior(arrays, compute_log_emissions(arrays, x)).states
    assert_arrays_close(fc.marginals(hmm, x)[2], states[2] @ arrays.emissions)


@pytest.mark.parametrize("row_count", [1, 37])
def test_accelerator_form_of_block_counts_matches_numpy(row_count):
    rng = np.random.default_rng(0)
    left, right = rng.random((2, row_count, 3), np.float32)
    indices, expected = rng.integers(6, size=row_count, dtype=np.int32), rng.random((7, 3, 3))
    actual = jax.jit(block_sparse._add_sorted_rows)(np.float32(expected), left, right, indices)
    np.add.at(expected, indices, left[:, :, None] * right[:, None])
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_block_counts_need_no_atomic_additions_on_a_gpu():
    rows, indices = np.ones((37, 3), np.float32), np.zeros(37, np.int32)
    traced = jax.jit(block_sparse._sum_outer_products, static_argnums=3).trace(
        rows, rows, indices, 4
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count('stablehlo.scatter"') == text.count("unique_indices = true") == 1


def test_block_categorical_rejects_units_that_blocks_do_not_divide():
    with pytest.raises(ValueError, match="`units` must be a multiple of blocks=3, got 4"):
        fc.build_hmm(fc.BlockCategorical(4, blocks=3), units=4, key=KEY)
