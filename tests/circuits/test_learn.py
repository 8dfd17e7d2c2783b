import itertools

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import fnlib.circuits as fc
from fnlib.circuits._learning.ensemble import average_circuits
from fnlib.circuits._learning.mutual_information import compute_mutual_information
from fnlib.circuits._learning.row_weights import count_row_copies
from tests.circuits import reference

KEY = jax.random.key(0)


def sample_noisy_copies(parents, rows, rng, states=2):
    """Each variable is its parent's value, but for 15% of the rows."""
    x = rng.integers(states, size=(rows, len(parents)))
    for child, parent in enumerate(parents[1:], 1):
        x[:, child] = np.where(rng.random(rows) < 0.15, x[:, child], x[:, parent])
    return x


def test_mutual_information_uses_rows_that_observe_both_variables(monkeypatch):
    monkeypatch.setattr("fnlib.circuits._learning.mutual_information._COUNTS_PER_BLOCK", 100)
    bins = np.random.default_rng(0).integers(-1, 3, size=(90, 5))
    actual = compute_mutual_information(bins)
    for i, j in itertools.combinations(range(5), 2):
        joint = np.histogram2d(bins[:, i], bins[:, j], np.arange(4) - 0.5)[0]
        independent = np.outer(joint.sum(1), joint.sum(0)) / joint.sum()
        assert_allclose(actual[i, j], special.rel_entr(joint, independent).sum() / 90, atol=1e-6)


def test_chow_liu_maximizes_likelihood_and_has_exact_mpe():
    parents = [-1, 0, 0, 0, 0, 1, 2, 3, 4]  # The hub has to be split.
    x = sample_noisy_copies(parents, 3000, np.random.default_rng(0))
    x[:, 8] += x[:, 8] * (np.arange(3000) % 2)
    circuit = fc.chow_liu(x, smoothing=0)
    states = reference.enumerate_states(circuit)

    def compute_frequency(*columns):
        return (states[:, None, columns] == x[:, columns]).all(-1).mean(1)

    edges = (
        compute_frequency(child, parent) / compute_frequency(parent)
        for child, parent in enumerate(parents[1:], 1)
    )
    expected = compute_frequency(0) * np.prod(list(edges), 0)
    assert_allclose(np.exp(fc.log_prob(circuit, states)), expected, rtol=1e-4, atol=1e-12)
    rows = reference.create_random_rows(circuit, 20, np.random.default_rng(1), missing=0.7)
    best = [expected[reference.match_states(states, row)].max() for row in rows]
    assert_allclose(np.exp(reference.evaluate(circuit, fc.mpe(circuit, rows))), best, rtol=1e-4)


def test_chow_liu_tree_recovers_chain_with_missing_values():
    rng = np.random.default_rng(0)
    order = rng.permutation(7)
    x = np.empty((3000, 7))
    x[:, order] = np.cumsum(rng.normal(size=x.shape) * 1.3 ** np.arange(7), 1)
    graph = fc.chow_liu_tree(np.where(rng.random(x.shape) < 0.2, np.nan, x))
    rank = np.argsort(order)
    for region in range(len(graph.regions)):  # Each is an unbroken stretch of the true chain.
        assert np.ptp(rank[list(graph.scope(region))]) == len(graph.scope(region)) - 1
    with pytest.raises(ValueError, match="Column 0 is real"):
        fc.chow_liu(x)


def test_large_tree_has_few_stages():
    rng = np.random.default_rng(0)
    parents = [-1, *(rng.integers(max(0, v - 9), v) if v % 3 else 0 for v in range(1, 1058))]
    circuit = fc.hidden_chow_liu(sample_noisy_copies(parents, 200, rng), units=2, key=KEY)
    assert len(circuit.plan.stages) < 14


def test_hidden_markov_matches_forward_algorithm():
    circuit = fc.hidden_markov(20, fc.Gaussian(), units=3, key=KEY)
    x = np.random.default_rng(0).normal(size=20)
    weights, belief = circuit.node_weights()[::-1], np.ones(1)
    for step, (transition, emission) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        density = np.exp(reference.log_density(fc.Gaussian(), emission, x[step, None])[0])
        belief = special.softmax(transition["weight"], 0) @ belief * density
    assert_allclose(fc.log_prob(circuit, x), np.log(belief.sum()), rtol=1e-5)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    kind, price = rng.integers(3, size=1200), rng.normal(size=1200)
    columns = {
        "kind": np.array(["01", "ash", "élan $x$"])[kind],
        "size": pd.Categorical(np.array([30, 10, 20])[kind], [30, 20, 10, 5], ordered=True),
        "price": 1e3 + 10 * kind + price,
        "total": 2e3 + 20 * kind + 2 * price + rng.normal(0, 0.1, 1200),
    }
    return pd.DataFrame(columns, index=np.arange(1200)[::-1])


@pytest.fixture(scope="module")
def learned(frame):
    return fc.learn(frame[:600], effort=0.16, progress=False, key=KEY)


def test_learn_approaches_true_likelihood_and_reports_its_choices(learned, frame):
    optimum = -np.log(3) - np.log(2 * np.pi * np.e) - np.log(0.1)
    assert abs(fc.log_prob(learned.circuit, frame[600:]).mean() - optimum) < 0.25
    assert learned.history[learned.best_epoch].validation == learned.chosen.validation
    assert learned.column_types["kind"] == "category, 3 values, a function of 'size'"
    assert len(learned.members) > 1
    assert str(learned.chosen) in repr(learned) and learned.column_types["price"] in repr(learned)


def test_learned_circuit_imputes_with_calibrated_intervals(learned, frame, tmp_path):
    fc.save(tmp_path / "table", learned.circuit)
    circuit, expected = fc.load(tmp_path / "table"), frame.iloc[600:, ::-1]
    rows = expected.assign(
        kind=None, total=np.nan, size=expected["size"].where(expected.index % 2 > 0)
    )
    actual = fc.impute(circuit, rows)
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1)
    assert (actual["total"] - expected["total"]).std() < 0.12
    low, high = fc.compute_quantiles(circuit, rows, [0.05, 0.95])
    assert 0.86 < expected["total"].between(low["total"], high["total"]).mean() < 0.94


def test_average_does_not_extrapolate_correlations_from_an_erroneous_row():
    graph = fc.RegionGraph((3,), [fc.Region((0, 1, 2))])
    circuit = fc.build(graph, fc.MultivariateGaussian(), fc.Product(), units=1, key=KEY)
    # The second variable nearly equals the first, and the third is their amplified difference.
    leaf = {"mean": np.zeros((3, 1)), "log_scale": np.zeros((3, 1))}
    leaf["correlation"] = np.array([[100.0], [0], [100]])
    circuit = circuit.with_node_weights([leaf, {"weight": np.zeros((1, 1))}])
    rows = np.array([[1, 1.01, np.nan], [1, 0, np.nan]])
    assert_allclose(fc.impute(average_circuits([circuit]), rows)[:, 2], [1, 0], atol=0.02)


def test_learn_follows_row_weights():
    x = np.random.default_rng(0).integers(2, size=(400, 1))
    learned = fc.learn(x, weights=1 + 8 * x[:, 0], effort=0.01, progress=False, key=KEY)
    assert_allclose(np.exp(reference.evaluate(learned.circuit, [[1]])), 0.9, atol=0.04)


def test_learn_reproduces_frequency_table():
    cells = pd.DataFrame(itertools.product("ab", "cd", "efg"), columns=["x", "y", "z"])
    counts = np.array([0, 35, 118, 670, 4, 13, 89, 3, 57, 192, 140, 20])
    circuit = fc.learn(cells, weights=counts, effort=0.05, progress=False, key=KEY).circuit
    assert np.abs(np.exp(fc.log_prob(circuit, cells)) - counts / counts.sum()).sum() < 0.06


def test_only_heavy_rows_of_sparse_table_are_copied():
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(200, 3)), rng.choice([1.0, 9.0], 200, p=[0.8, 0.2])
    weights[:2] = 0, 400
    assert count_row_copies(rows, weights).tolist() == [0, 20, *[1] * 198]


def test_numeric_names_and_labels_are_not_indices():
    days = np.tile([20240101, 20240103, 20240105], 40)
    frame = pd.DataFrame({"kids": [1, 2, "3+"] * 40, 2020: days, 2021: days % 3 == 0})
    circuit = fc.chow_liu(frame)
    swapped = frame[[2021, "kids", 2020]][:3]
    assert_array_equal(fc.log_prob(circuit, swapped), fc.log_prob(circuit, frame[:3]))
    assert_array_equal(fc.marginals(circuit, swapped)[:, 1], np.eye(3))
    rows = [[1, 20240101, None], ["3+", None, None]]
    assert_allclose(fc.log_prob(circuit, [[1, 20240101, np.nan]]), fc.log_prob(circuit, rows)[:1])
    assert fc.mpe(circuit, rows)[:, :2].tolist() == [[1, 20240101], ["3+", 20240105]]
    assert set(fc.sample(fc.chow_liu(days[:, None]), 50, key=KEY)[:, 0]) == set(days)
    with pytest.raises(ValueError, match="cannot distinguish"):
        jax.jit(fc.log_prob)(circuit, np.ones(3))


def test_summary_counts_parameters_and_padding():
    graph = fc.quad_tree((3, 4), arity=4)
    circuit = reference.build_circuit(graph, layer=fc.CPTransposed())
    layers = fc.summary(circuit).layers
    assert sum(layer.parameters for layer in layers) == circuit.parameter_count
    edges = sum(len(node.inputs) for node in circuit.plan.network.nodes)
    assert any(layer.padding for layer in layers)
    assert_allclose(sum(r.folds * r.arity * (1 - r.padding) for r in layers), edges)


def test_plots_draw_their_data(learned, tmp_path):
    matplotlib.use("Agg")
    graph, history = fc.plot_graph(learned.circuit), fc.plot_history(learned)
    grid = fc.plot_images({"$a_": np.eye(6), "b": np.full((2, 6), np.nan)}, (2, 3))
    for figure in (graph, history, grid):
        figure.savefig(tmp_path / "picture.png")
    assert len(graph.axes[0].collections[1].get_offsets()) == len(learned.circuit.graph.regions)
    assert list(history.axes[0].lines[0].get_ydata()) == [epoch.train for epoch in learned.history]
    assert sum(len(axes.images) for axes in grid.axes) == 8
    with pytest.raises(ValueError, match="give shape="):
        fc.plot_images(np.eye(6))
