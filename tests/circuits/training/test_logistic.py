"""The discretized logistic family and its numerical M-step, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import optimize, stats

import fnlib.circuits as fc

FAMILY = fc.DiscretizedLogistic(16)
EDGES = np.r_[-np.inf, np.linspace(-1, 1, 17)[1:-1], np.inf]


def compute_probabilities(mean, log_scale):
    distribution = stats.logistic(mean, np.exp(log_scale))
    # Each form is accurate in one tail, and rounds to zero far in the other.
    from_left, from_right = np.diff(distribution.cdf(EDGES)), -np.diff(distribution.sf(EDGES))
    return np.where(EDGES[1:] < mean, from_left, from_right)


def test_log_table_matches_scipy_in_both_tails():
    weights = {"mean": np.float32([0.3, -2, 0.9]), "log_scale": np.float32([-1, 1, -4.5])}
    expected = np.log(list(map(compute_probabilities, *np.float64([*weights.values()])))).T
    np.testing.assert_allclose(jax.jit(FAMILY.log_table)(weights), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.optimized
def test_em_finds_the_maximum_likelihood_estimate(tmp_path):
    key, rng = jax.random.key(0), np.random.default_rng(0)
    skewed = np.digitize(rng.logistic(-0.8, 0.3, 500), EDGES[1:-1])
    x = np.stack([skewed, np.zeros(500, int)], 1)
    circuit = fc.build(fc.linear_tree(2), FAMILY, fc.CPTransposed(), units=1, key=key)
    options = {"batch_size": None, "epochs": 2, "key": key, "progress": False}
    fc.save(tmp_path / "model", fc.fit(circuit, x, optimizer=fc.EM(smoothing=0), **options).circuit)
    skewed_weights, constant_weights, _ = fc.load(tmp_path / "model").node_weights()
    expected = optimize.minimize(
        lambda p: -np.log(compute_probabilities(*p)[skewed]).mean(), [0, 0]
    )
    actual = skewed_weights["mean"][0], skewed_weights["log_scale"][0]
    np.testing.assert_allclose(actual, expected.x, atol=2e-3)
    constant = compute_probabilities(constant_weights["mean"][0], constant_weights["log_scale"][0])
    assert constant[0] > 1 - 1e-5
