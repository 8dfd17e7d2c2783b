"""Multivariate Gaussian inputs, against dense float64 formulas."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special

import fnlib.circuits as fc

KEY = jax.random.key(0)
NAN = np.nan
ROWS = np.array([[0.3, -1, 2], [NAN, 0.5, NAN], [1, NAN, 0], [NAN, NAN, NAN], [-1, NAN, 1]])


def build_mixture(inputs, variable_count=3, units=2):
    graph = fc.RegionGraph((variable_count,), [fc.Region(tuple(range(variable_count)))])
    circuit = fc.build(graph, inputs, fc.Product(), units=units, key=KEY)
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda array: 0.7 * rng.normal(size=array.shape), circuit.node_weights())
    return circuit.with_node_weights(weights)


MIXTURE = build_mixture(fc.MultivariateGaussian())


def condition_mixture(circuit, row):
    """Return each unit's log-weight times its evidence, and its conditional mean and covariance."""
    leaf, root = jax.tree.map(np.float64, circuit.node_weights())
    is_observed, units = ~np.isnan(row), []
    for unit, log_weight in enumerate(special.log_softmax(root["weight"][:, 0])):
        factor = np.eye(len(row))
        factor[np.tril_indices(len(row), -1)] = leaf["correlation"][:, unit]
        factor *= (np.exp(leaf["log_scale"][:, unit]) / np.linalg.norm(factor, axis=1))[:, None]
        mean, covariance = leaf["mean"][:, unit], factor @ factor.T
        if is_observed.any():
            observed_covariance = covariance[np.ix_(is_observed, is_observed)]
            deviation = (row - mean)[is_observed]
            log_weight -= deviation @ np.linalg.solve(observed_covariance, deviation) / 2
            log_weight -= np.linalg.slogdet(2 * np.pi * observed_covariance)[1] / 2
            gain = np.linalg.solve(observed_covariance, covariance[is_observed]).T
            mean, covariance = mean + gain @ deviation, covariance - gain @ covariance[is_observed]
        units.append((log_weight, mean, covariance))
    return map(np.array, zip(*units, strict=True))


@pytest.mark.optimized
def test_queries_match_dense_conditioning():
    log_probs, (means, variances) = fc.log_prob(MIXTURE, ROWS), fc.moments(MIXTURE, ROWS)
    modes, quantiles = fc.mpe(MIXTURE, ROWS), fc.compute_quantiles(MIXTURE, ROWS, 0.9)
    for index, row in enumerate(ROWS):
        log_weights, mean, covariance = condition_mixture(MIXTURE, row)
        weights, variance = special.softmax(log_weights), np.diagonal(covariance, 0, 1, 2)
        assert_allclose(log_probs[index], special.logsumexp(log_weights), atol=1e-5)
        assert_allclose(means[index], weights @ mean, atol=1e-5)
        expected_variance = weights @ (variance + mean**2) - (weights @ mean) ** 2
        assert_allclose(variances[index], expected_variance, atol=1e-4)
        missing = np.flatnonzero(np.isnan(row))
        peaks = log_weights - np.linalg.slogdet(covariance[:, missing][..., missing])[1] / 2
        assert_allclose(modes[index], mean[peaks.argmax()], atol=1e-5)
        z = (np.asarray(quantiles)[index] - mean)[:, missing] / np.sqrt(variance[:, missing])
        assert_allclose(weights @ special.ndtr(z), 0.9, atol=1e-5)


def integrate_normal(mean, covariance, lower, upper):
    """Return the probability of a box by adaptive quadrature over one variable at a time."""
    scale = np.sqrt(covariance[0, 0])
    start, end = np.clip((np.array([lower[0], upper[0]]) - mean[0]) / scale, -8, 8)
    if len(mean) == 1:
        return special.ndtr(end) - special.ndtr(start)
    slope = covariance[1:, 0] / scale
    remainder = covariance[1:, 1:] - np.outer(slope, slope)

    def compute_integrand(z):
        mass = integrate_normal(mean[1:] + slope * z, remainder, lower[1:], upper[1:])
        return mass * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)

    # The integrand may be nearly a step where the next variable's mean crosses an end.
    crossings = (np.array([[lower[1]], [upper[1]]]) - mean[1]) / slope[0] + [-0.01, 0, 0.01]
    points = crossings[(crossings > start) & (crossings < end)]
    return integrate.quad(compute_integrand, start, end, epsabs=1e-8, points=points)[0]


@pytest.mark.parametrize("correlation_factor", [1, 1000])
def test_probability_of_two_variables_matches_quadrature(correlation_factor):
    leaf, root = MIXTURE.node_weights()
    leaf = leaf | {"correlation": leaf["correlation"] * [[1], [correlation_factor], [1]]}
    circuit = MIXTURE.with_node_weights([leaf, root])
    event = {0: fc.Interval(None, 0.5), 2: [fc.Interval(-1, 0), fc.Interval(1, None)]}
    actual = fc.compute_probability(circuit, event, given=ROWS[[1, 3]])
    for row, probability in zip(ROWS[[1, 3]], actual, strict=True):
        log_weights, means, covariances = condition_mixture(circuit, row)
        masses = [
            integrate_normal(*normal, [-np.inf, -1], [0.5, 0])
            + integrate_normal(*normal, [-np.inf, 1], [0.5, np.inf])
            for normal in zip(means[:, ::2], covariances[:, ::2, ::2], strict=True)
        ]
        assert_allclose(probability, special.softmax(log_weights) @ masses, atol=1e-6)


@pytest.mark.slow
def test_probability_of_three_variables_matches_quadrature():
    lower, upper = [-np.inf, -1, 0], [0.5, 1, np.inf]
    event = dict(enumerate(map(fc.Interval, lower, upper)))
    log_weights, *normals = condition_mixture(MIXTURE, ROWS[3])
    masses = [integrate_normal(*normal, lower, upper) for normal in zip(*normals, strict=True)]
    expected = special.softmax(log_weights) @ masses
    assert_allclose(fc.compute_probability(MIXTURE, event), expected, atol=1e-6)


@pytest.mark.slow
def test_orthant_probability_of_four_variables_matches_closed_form():
    circuit = build_mixture(fc.MultivariateGaussian(), 4, units=1)
    leaf, root = circuit.node_weights()
    factor = np.linalg.cholesky((1 + np.eye(4)) / 2)
    ratios = (factor / np.diag(factor)[:, None])[np.tril_indices(4, -1)]
    leaf = leaf | {"mean": 0 * leaf["mean"], "correlation": ratios[:, None]}
    event = dict.fromkeys(range(4), fc.Interval(0, None))
    actual = fc.compute_probability(circuit.with_node_weights([leaf, root]), event)
    assert_allclose(actual, 1 / 5, atol=1e-4)


def test_rounded_density_sums_to_one_and_matches_events():
    marginals = [
        fc.WarpedGaussian(lower=0, upper=11, resolution=1, point_masses=[0]),
        fc.WarpedGaussian(
            lower=0, resolution=0.5, knots=[(0, 0), (0.75, 0.5), (1.25, 1.5), (3, 3)]
        ),
    ]
    circuit = build_mixture(list(map(fc.MultivariateGaussian, marginals)), 2)
    grid = np.stack(np.meshgrid([*range(12), NAN], [*np.arange(40) / 2, NAN], indexing="ij"), -1)
    masses = np.exp(fc.log_prob(circuit, grid)) * np.where(np.isnan(grid[..., 1]), 1, 0.5)
    joint, first, second = masses[:-1, :-1], masses[:-1, -1], masses[-1, :-1]
    assert_allclose([joint.sum(), first.sum(), second.sum()], 1, atol=2e-6)
    assert_allclose(joint.sum(1), first, atol=1e-6)
    assert_allclose(joint.sum(0), second, atol=0.01)
    assert_allclose(fc.compute_probability(circuit, {1: [0, 1]}), second[[0, 2]].sum(), atol=1e-6)


def test_rows_of_many_patterns_match_dense_conditioning():
    rng = np.random.default_rng(0)
    rows = np.where(rng.random((300, 3)) < 0.2, NAN, rng.normal(size=(300, 3)))
    expected = [special.logsumexp(next(condition_mixture(MIXTURE, row))) for row in rows]
    assert_allclose(fc.log_prob(MIXTURE, rows), expected, rtol=1e-5, atol=1e-5)


def test_gradient_matches_finite_difference():
    direction = jax.tree.map(np.cos, MIXTURE)
    gradient = jax.jit(jax.grad(lambda circuit: fc.log_prob(circuit, ROWS).sum()))(MIXTURE)

    def compute_reference(step):
        circuit = jax.tree.map(lambda a, b: a + step * b, MIXTURE, direction)
        return sum(special.logsumexp(next(condition_mixture(circuit, row))) for row in ROWS)

    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert_allclose(slope, (compute_reference(1e-3) - compute_reference(-1e-3)) / 2e-3, rtol=2e-3)


@pytest.mark.slow
def test_marginal_circuit_and_saved_circuit_are_equivalent(tmp_path):
    inputs = [fc.MultivariateGaussian(fc.WarpedGaussian(lower=-2, point_masses=[1]))] * 3
    fc.save(tmp_path / "circuit", circuit := build_mixture(inputs))
    assert fc.load(tmp_path / "circuit").plan == circuit.plan
    expected = fc.log_prob(circuit, ROWS, observed=[False, True, True])
    assert_allclose(fc.log_prob(fc.integrate(circuit, [0]), ROWS[:, 1:]), expected, atol=1e-5)


@pytest.mark.slow
def test_warped_marginals_agree_between_density_events_and_samples():
    count = fc.WarpedGaussian(lower=0.1, resolution=0.1, point_masses=[0])
    circuit = build_mixture([fc.MultivariateGaussian(count), fc.MultivariateGaussian()], 2)
    samples = np.asarray(fc.sample(circuit, 20_000, key=KEY))
    assert (
        samples[:, 0].min() == 0
        and np.abs(10 * samples[:, 0] - np.round(10 * samples[:, 0])).max() < 1e-4
    )
    event = {0: [0, fc.Interval(1, None, closed="neither")], 1: fc.Interval(0, None)}
    is_inside = ((samples[:, 0] == 0) | (samples[:, 0] > 1.05)) & (samples[:, 1] >= 0)
    assert_allclose(fc.compute_probability(circuit, event), is_inside.mean(), atol=0.01)
    grid = np.column_stack([np.arange(200) / 10, np.full(200, NAN)])
    masses = 0.1 * np.exp(fc.log_prob(circuit, grid))
    assert_allclose(masses.sum(), 1, atol=1e-5)
    assert_allclose(masses[0], (samples[:, 0] == 0).mean(), atol=0.01)
    assert_allclose(fc.moments(circuit, [NAN, NAN]).mean, samples.mean(0), atol=0.03)


def test_em_fits_nearly_collinear_columns_with_missing_values():
    rng = np.random.default_rng(0)
    start, duration = rng.normal(0, 1e6, 1000), rng.normal(900, 400, 1000)
    data = np.column_stack([start, start + duration, duration / 60 + rng.normal(0, 2, 1000)])
    train = np.where(rng.random(data.shape) < 0.15, NAN, data)
    circuit = fc.build(MIXTURE.graph, fc.MultivariateGaussian(), fc.Product(), units=1, key=KEY)
    em = fc.EM(smoothing=0)
    fitted = fc.fit(
        circuit, train, optimizer=em, epochs=40, batch_size=None, progress=False, key=KEY
    )
    assert np.diff([epoch.train for epoch in fitted.history]).min() > -0.02
    log_weights = [next(condition_mixture(fitted.circuit, row))[0] for row in data]
    optimum = -np.log([1e6, 400, 2]).sum() - 1.5 * np.log(2 * np.pi * np.e)
    assert np.mean(log_weights) > optimum - 0.1
