"""`fit` trains counts of any magnitude as quickly as standardized columns."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fnlib.circuits as fc

KEY = jax.random.key(0)
COLUMNS = (
    (fc.Poisson(), stats.poisson(1e9)),
    (fc.Poisson(), stats.poisson(3e4)),
    (fc.Poisson(), stats.poisson(0.01)),
    (fc.Binomial(10**5), stats.binom(10**5, 0.5)),
    (fc.Binomial(10**5), stats.binom(10**5, 1e-4)),
    (fc.Binomial(10**5), stats.binom(10**5, 0.999)),
    (fc.DiscretizedLogistic(8192), stats.poisson(300)),
)


def fit(circuit, x, **options):
    return fc.fit(circuit, x, key=KEY, progress=False, batch_size=32, **options).circuit


@pytest.mark.parametrize("optimizer", [None, fc.EM()])
def test_fit_reaches_entropy_of_unscaled_counts(optimizer):
    rng, (families, distributions) = np.random.default_rng(0), zip(*COLUMNS, strict=True)
    x = np.column_stack([distribution.rvs(256, rng) for distribution in distributions])
    graph = fc.RegionGraph((len(COLUMNS),), (fc.Region(tuple(range(len(COLUMNS)))),))
    circuit = fc.build(graph, families, fc.CP(), units=3, key=KEY)
    circuit = fit(circuit, x, optimizer=optimizer, epochs=30)
    masks = np.eye(len(COLUMNS), dtype=bool)
    actual = [fc.log_prob(circuit, x, observed=mask).mean() for mask in masks]
    expected = [d.logpmf(column).mean() for d, column in zip(distributions, x.T, strict=True)]
    assert_allclose(actual, expected, atol=0.05)


def test_default_fit_separates_rates_of_different_magnitudes():
    rates = np.array([1e3, 1e6])
    x = np.random.default_rng(0).poisson(rates.repeat(128))[:, None]
    circuit = fit(
        fc.build(fc.linear_tree(1), fc.Poisson(), fc.CP(), units=8, key=KEY), x, epochs=80
    )
    expected = special.logsumexp(stats.poisson.logpmf(x, rates), 1, b=0.5).mean()
    assert_allclose(fc.log_prob(circuit, x).mean(), expected, atol=0.3)


def test_trained_rates_are_the_starting_point():
    x = np.random.default_rng(0).poisson([[1e4], [1e5]] * 16)
    circuit = fc.build(fc.linear_tree(1), fc.Poisson(), fc.CP(), units=2, key=KEY)
    log_rates = np.log([1e5, 1e4])
    circuit = circuit.with_node_weights([{"log_rate": log_rates}, circuit.node_weights()[1]])
    assert_allclose(fit(circuit, x).node_weights()[0]["log_rate"], log_rates, atol=0.02)
