import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fnlib.circuits as fc
from tests.circuits import reference
from tests.circuits.reference import (
    DISCRETE,
    SharedCP,
    build_circuit,
    create_random_graph,
    create_random_rows,
    cycle_families,
)
from tests.marks import mark_slow_except

KEY = jax.random.key(0)
EXACT = fc.EM(smoothing=0)


def fit(circuit, x, optimizer=EXACT, **options):
    options = {"batch_size": None, "progress": False, **options}
    return fc.fit(circuit, x, optimizer=optimizer, key=KEY, **options)


@pytest.mark.parametrize("seed", mark_slow_except(range(4), 0))
def test_full_batch_em_never_lowers_the_likelihood(seed):
    rng = np.random.default_rng(seed)
    graph = create_random_graph(5, rng)  # Its regions and leaves are shared among partitions.
    layer = [fc.CP(rank=2), fc.CPTransposed(), fc.Tucker(), SharedCP()][seed]
    circuit = build_circuit(
        graph, cycle_families(graph, [fc.Gaussian(), *DISCRETE]), layer, units=2
    )
    x = create_random_rows(circuit, 60, rng, missing=0.25)
    fitted = fit(circuit, x, epochs=25)
    scores = [epoch.train for epoch in fitted.history]
    assert_allclose(scores[0], reference.evaluate(circuit, x).mean(), rtol=1e-5)
    assert np.diff([*scores, reference.evaluate(fitted.circuit, x).mean()]).min() > -1e-5
    assert scores[-1] > scores[1] + 0.01


def test_step_matches_closed_form_mixture_update():
    graph = fc.RegionGraph((3,), (fc.Region((0, 1, 2)),))
    circuit = build_circuit(graph, [fc.Gaussian(), fc.Categorical(3), fc.Binomial(4)])
    x = create_random_rows(circuit, 50, np.random.default_rng(0))
    weights, families = circuit.node_weights(), circuit.plan.network.families
    logs = sum(map(reference.log_density, families, weights, x.T))
    shares = special.softmax(logs + weights[-1]["weight"].T, 1)
    mass = shares.sum(0)
    mean = x[:, 0] @ shares / mass

    real, table, counts, _, top = fit(circuit, x).circuit.node_weights()
    assert_allclose(real["mean"], mean, atol=1e-5)
    variance = (shares * (x[:, :1] - mean) ** 2).sum(0) / mass
    assert_allclose(np.exp(2 * real["log_scale"]), variance, rtol=1e-4)
    assert_allclose(special.expit(counts["logit"]), x[:, 2] @ shares / mass / 4, rtol=1e-5)
    assert_allclose(special.softmax(top["weight"][:, 0]), mass / 50, rtol=1e-5)
    observed_rows = (x[:, 1] == np.arange(3)[:, None]) @ shares
    assert_allclose(special.softmax(table["logits"], 0), observed_rows / mass, rtol=1e-5)
    table = fit(circuit, x, fc.EM(smoothing=2)).circuit.node_weights()[1]
    assert_allclose(
        special.softmax(table["logits"], 0), (observed_rows + 2) / (mass + 6), rtol=1e-5
    )


@pytest.mark.slow
def test_tiles_of_rows_and_patches_count_each_row_once(monkeypatch, tmp_path):
    circuit = build_circuit(fc.quad_tree((6, 6)), fc.Bernoulli(), units=2)
    x = create_random_rows(circuit, 301, np.random.default_rng(0), missing=0.1)
    untiled = fit(circuit, x).circuit
    monkeypatch.setattr("fnlib.circuits._model.tiling._MAX_RESIDUAL_BYTES", 0)
    tiled = fit(circuit, x, budget="300KiB", checkpoint=tmp_path / "run").circuit
    assert any((tmp_path / "run.tuning").iterdir())
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), untiled, tiled)


def test_mini_batches_learn_classes_far_from_the_origin():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=999)
    x = 5000 + 10 * labels[:, None] + rng.choice([-3, 3], (999, 1)) + rng.normal(size=(999, 2))
    circuit = build_circuit(
        fc.linear_tree(2), fc.Gaussian(), fc.CPTransposed(), units=12, outputs=2
    )
    start = fc.initialise(circuit, x, key=KEY)
    best = -np.log(2) - np.log(2 * np.pi * np.e)
    for step_size in (None, optax.constant_schedule(0.2)):
        fitted = fit(start, x, fc.EM(step_size), batch_size=100, epochs=10, labels=labels)
        assert fitted.history[-1].train > best - 0.1


def test_em_on_long_chain_does_not_underflow():
    rng = np.random.default_rng(0)
    x = np.cumsum(rng.random((64, 1024)) < 0.05, 1) % 2
    circuit = fc.initialise(fc.hidden_markov(1024, fc.Bernoulli(), units=2, key=KEY), x, key=KEY)
    assert len(circuit.plan.stages) < 8
    scores = [epoch.train for epoch in fit(circuit, x, epochs=15).history]
    assert np.diff(scores).min() > 0
    assert scores[-1] > 1.1 * 1024 * (0.05 * np.log(0.05) + 0.95 * np.log(0.95))


def test_em_handles_constant_columns_empty_columns_and_zero_weights():
    rng = np.random.default_rng(0)
    circuit = build_circuit(
        fc.linear_tree(4), [fc.Gaussian(), fc.Gaussian(), fc.Bernoulli(), fc.Binomial(3)]
    )
    circuit = reference.zero_random_weights(circuit, rng)
    x = np.tile([0.0, np.nan, 1, np.nan], (20, 1))
    trained = fit(circuit, x, epochs=20).circuit
    assert np.isfinite(fc.log_prob(trained, [[0, 1, 1, 2], [0, 0, 0, 0]])).all()
    for before, after in zip(*map(jax.tree.leaves, (circuit, trained)), strict=True):
        assert (np.isfinite(before) == np.isfinite(after)).all()


@pytest.mark.parametrize(
    "options",
    [{"step_size": 0}, {"step_size": 1.5}, {"step_size": lambda step: 3}, {"smoothing": -1}],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fc.EM(**options)


@pytest.mark.parametrize("scale", [1e-14, 1, 1e12])
def test_em_is_scale_invariant_with_constant_column(scale):
    rng = np.random.default_rng(0)
    heavy = rng.random(400) < 0.3
    x = np.stack([heavy, scale * rng.normal(4 + 20 * heavy), np.full(400, 0.5)], 1)
    circuit = build_circuit(
        fc.linear_tree(3), [fc.Bernoulli(), fc.Gaussian(), fc.Gaussian()], units=4
    )
    start = fc.initialise(circuit, x, key=KEY)
    trained = fit(start, x, fc.EM(), batch_size=100, epochs=20).circuit
    mean, variance = fc.moments(trained, [[0, None, 0.5], [None, 24 * scale, 0.7]])
    assert_allclose([mean[0, 1] / scale, variance[0, 1] ** 0.5 / scale], [4, 1], atol=0.3)
    assert mean[1, 0] > 0.99


def test_means_that_the_user_set_are_the_starting_point():
    rng, centers = np.random.default_rng(0), np.array([100.0, 150, 200])
    x = rng.choice(centers, (64, 1)) + rng.normal(size=(64, 1))
    circuit = build_circuit(fc.linear_tree(1), fc.Gaussian())
    leaf, root = circuit.node_weights()
    fitted = fit(circuit.with_node_weights([leaf | {"mean": centers}, root]), x).circuit
    assert_allclose(fitted.node_weights()[0]["mean"], centers, atol=1)


@pytest.mark.parametrize(("mean", "scale"), [(1.7e9, 5), (0, 1e-25), (0, 1e25)])
def test_column_that_float32_cannot_resolve_is_refused(mean, scale):
    x = np.random.default_rng(0).normal([0.1, mean], [0, scale], (64, 2))
    with pytest.raises(ValueError, match=r"Column 1 .* float32 cannot resolve"):
        fit(build_circuit(fc.linear_tree(2), fc.Gaussian()), x)


def test_resumed_run_keeps_the_dtype_of_16_bit_parameters(tmp_path):
    circuit = jax.tree.map(lambda array: array.astype("bfloat16"), build_circuit(fc.linear_tree(1)))
    x = np.array([[0], [1], [1]])
    first, resumed = (fit(circuit, x, validation=x, checkpoint=tmp_path / "run") for _ in range(2))
    assert resumed.circuit.dtype == circuit.dtype
    jax.tree.map(np.testing.assert_array_equal, first.circuit, resumed.circuit)
