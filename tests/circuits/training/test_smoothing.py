"""EM's smoothing prevents collapse, and leaves narrow units as narrow as their data."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fnlib.circuits as fc

KEY = jax.random.key(0)
ROW_COUNT = 512


def create_mixture(family, **parameters):
    circuit = fc.build(fc.linear_tree(1), family, fc.CP(), units=4, key=KEY)
    leaf, root = circuit.node_weights()
    return circuit.with_node_weights([leaf | parameters, {"weight": 0 * root["weight"]}])


def fit(circuit, x, **options):
    options = {"optimizer": fc.EM(), "batch_size": None, "progress": False, **options}
    return fc.fit(circuit, x[:, None], key=KEY, **options)


def get_scales(fitted):
    return np.exp(fitted.circuit.node_weights()[0]["log_scale"])


def draw_clusters(rng, frequencies=None):
    """Return the means, the scales and rows of four clusters, whose scales span six decades."""
    magnitude = 10 ** rng.uniform(-8, 8)
    means = magnitude * np.array([0, -1, 2, 5])
    scales = np.maximum(np.abs(means) * 1e-5, magnitude * 10 ** rng.uniform(-7, -1, 4))
    clusters = rng.choice(4, ROW_COUNT, p=frequencies)
    x = rng.normal(means[clusters], scales[clusters]).astype(np.float32)
    return means, np.array([x[clusters == k].std(dtype=float) for k in range(4)]), x


@pytest.mark.parametrize("smoothing", [0, 0.01])
@pytest.mark.parametrize("seed", range(20))
def test_step_on_narrow_and_wide_gaussians_matches_float64(seed, smoothing):
    rng = np.random.default_rng(seed)
    means, scales, x = draw_clusters(rng)
    means = rng.normal(means, scales).astype(np.float32)
    scales *= 10 ** rng.uniform(-0.2, 0.8, 4)
    log_densities = stats.norm.logpdf(x[:, None].astype(float), means, scales)
    row_weights = special.softmax(log_densities, 1)
    row_weights /= row_weights.sum(0)
    expected_means = x @ row_weights
    expected_scales = (row_weights * (x[:, None] - expected_means) ** 2).sum(0) ** 0.5

    circuit = create_mixture(fc.Gaussian(), mean=means, log_scale=np.log(scales))
    fitted = fit(circuit, x, optimizer=fc.EM(smoothing=smoothing))
    errors = (fitted.circuit.node_weights()[0]["mean"] - expected_means) / expected_scales
    assert np.abs(errors).max() < 0.02
    assert_allclose(get_scales(fitted), expected_scales, rtol=1e-3 + smoothing)
    scores = [epoch.train for epoch in fit(circuit, x, epochs=8).history]
    assert np.diff(scores).min() > -1e-4


@pytest.mark.parametrize("batch_size", [None, 32])
@pytest.mark.parametrize("seed", range(5))
def test_wide_gaussians_contract_to_frequent_and_rare_clusters(seed, batch_size):
    means, scales, x = draw_clusters(np.random.default_rng(seed), [0.03, 0.17, 0.3, 0.5])
    start = np.full(4, np.log(np.ptp(means) / 50))
    circuit = create_mixture(fc.Gaussian(), mean=means, log_scale=start)
    fitted = fit(circuit, x, epochs=40, batch_size=batch_size)
    assert_allclose(get_scales(fitted), scales, rtol=0.3 if batch_size else 0.05)


@pytest.mark.parametrize("batch_size", [None, 32])
@pytest.mark.parametrize("has_background", [False, True])
def test_gaussians_do_not_collapse_onto_repeated_values(has_background, batch_size):
    rng, values = np.random.default_rng(0), np.array([0, 1, 2.3, 4])
    x = rng.choice(values, ROW_COUNT)
    if has_background:
        x = np.where(x == 4, rng.normal(2, 3, ROW_COUNT), x)
    start = np.log([0.2, 0.2, 0.2, 3 if has_background else 0.2])
    circuit = create_mixture(fc.Gaussian(), mean=values + 0.1, log_scale=start)
    fitted = fit(circuit, x, epochs=60, batch_size=batch_size)
    spacings = np.array([np.abs(x[x != value] - value).min() for value in values[:3]])
    assert (get_scales(fitted)[:3] > np.minimum(spacings / 200, 5e-4)).all()
    assert (get_scales(fitted)[:3] < 0.01).all()
    assert np.ptp([epoch.train for epoch in fitted.history[-10:]]) < (0.1 if batch_size else 1e-4)


def test_smoothing_does_not_bias_large_poisson_rates():
    rates = np.array([1, 1e3, 1e6, 1e9])
    x = np.random.default_rng(0).poisson(rates.repeat(16))
    fitted = fit(create_mixture(fc.Poisson(), log_rate=np.log(rates)), x)
    errors = np.exp(fitted.circuit.node_weights()[0]["log_rate"]) - x.reshape(4, 16).mean(1)
    assert np.abs(errors / np.sqrt(rates)).max() < 0.1


def test_smoothing_does_not_widen_logistics_with_many_categories():
    means = np.array([-0.9, -0.3, 0.2, 0.8])
    x = np.random.default_rng(0).logistic((means.repeat(256) + 1) * 4096, 20).astype(int)
    circuit = create_mixture(fc.DiscretizedLogistic(8192), mean=means, log_scale=np.full(4, -4.0))
    assert_allclose(get_scales(fit(circuit, x, epochs=2)) * 4096, 20, rtol=0.2)


def test_multivariate_unit_stays_correlated_beside_uncorrelated_one():
    first, second = np.random.default_rng(0).normal(size=(2, 1000, 2))
    x = np.concatenate([first[:, :1] + [0, 1e-3] * first, 20 + second])
    graph = fc.RegionGraph((2,), [fc.Region((0, 1))])
    circuit = fc.build(graph, fc.MultivariateGaussian(), fc.Product(), units=2, key=KEY)
    leaf = {"mean": [[0, 20]] * 2, "log_scale": np.zeros((2, 2)), "correlation": np.zeros((1, 2))}
    circuit = circuit.with_node_weights([leaf, {"weight": np.zeros((2, 1))}])
    options = {"batch_size": None, "epochs": 10, "progress": False, "key": KEY}
    leaf, _ = fc.fit(circuit, x, optimizer=fc.EM(), **options).circuit.node_weights()
    assert_allclose(1 / leaf["correlation"][0, 0], 1e-3, rtol=0.2)


@pytest.mark.parametrize("wide_scales", [(1e4, 1e4), (1e4, 1)])
def test_multivariate_unit_stays_narrow_beside_wide_one(wide_scales):
    rng, scales = np.random.default_rng(0), np.array([(1, 1), wide_scales])
    means = np.array([(0, 0), (1e5, 50)])
    x = (means + scales * rng.normal(size=(500, 2, 2))).reshape(-1, 2)
    graph = fc.RegionGraph((2,), [fc.Region((0, 1))])
    circuit = fc.build(graph, fc.MultivariateGaussian(), fc.Product(), units=2, key=KEY)
    leaf = {"mean": means.T, "log_scale": np.log(10 * scales.T), "correlation": np.zeros((1, 2))}
    circuit = circuit.with_node_weights([leaf, {"weight": np.zeros((2, 1))}])
    options = {"batch_size": None, "epochs": 10, "progress": False, "key": KEY}
    leaf, _ = fc.fit(circuit, x, optimizer=fc.EM(), **options).circuit.node_weights()
    assert_allclose(np.exp(leaf["log_scale"]).T, scales, rtol=0.2)
