"""The real input families, against SciPy and numerical integration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fnlib.circuits as fc
from fnlib.circuits._nodes.gaussian import compute_normal_log_mass

KEY = jax.random.key(0)
LOCATION_SCALE = {"mean": jnp.array([0.5, 2.0]), "log_scale": jnp.array([-0.5, 0.1])}
MEAN, SCALE = np.array([0.5, 2.0]), np.exp([-0.5, 0.1])
SCIPY_CASES = {
    "Gaussian": (fc.Gaussian(), LOCATION_SCALE, stats.norm(MEAN, SCALE)),
    "LogNormal": (fc.LogNormal(), LOCATION_SCALE, stats.lognorm(SCALE, scale=np.exp(MEAN))),
    "StudentT": (fc.StudentT(5), LOCATION_SCALE, stats.t(5, MEAN, SCALE)),
    "Poisson": (
        fc.Poisson(),
        {"log_rate": jnp.log(jnp.array([1.5, 30]))},
        stats.poisson([1.5, 30]),
    ),
}
HEAPED = fc.WarpedGaussian(
    lower=1,
    upper=30,
    resolution=0.5,
    point_masses=[0, 12],
    softness=(2, 1),
    knots=[(3, 3), (4.75, 4), (5.25, 6), (8, 8)],
)


def create_weights(family):
    logits = np.random.default_rng(0).normal(size=(1 + len(family.point_masses), 2))
    return LOCATION_SCALE | ({"logits": jnp.asarray(logits)} if family.point_masses else {})


@pytest.mark.parametrize("name", SCIPY_CASES)
def test_parametric_family_matches_scipy(name):
    family, weights, expected = SCIPY_CASES[name]
    x, levels = np.array([-1.0, 0, 1, 3, 20]), np.array([0.01, 0.3, 0.5, 0.95])
    is_count = name == "Poisson"

    @jax.jit
    def evaluate_family():
        intervals = family.interval_log_prob(weights, jnp.array(x[:-1]), jnp.array(x[1:]))
        quantiles = family.quantile(weights, jnp.array(levels))
        return family.log_density(weights, jnp.array(x)), intervals, quantiles

    log_density, intervals, quantiles = evaluate_family()
    log_pdf = expected.logpmf if is_count else expected.logpdf
    assert_allclose(log_density, log_pdf(x[:, None]), rtol=1e-5)
    masses = expected.cdf(x[1:, None]) - expected.cdf(x[:-1, None] - is_count)
    assert_allclose(np.exp(intervals), masses, rtol=2e-4, atol=1e-12)
    assert_allclose(quantiles, expected.ppf(levels[:, None]), rtol=1e-4, atol=1e-4)
    assert_allclose(family.moments(weights), expected.stats(), rtol=1e-5)


def test_normal_log_mass_matches_float64_in_tails_and_narrow_intervals():
    lower = np.array([-1e4, -40, -11, -3, -0.01, 0.3, 5, 10.6, 10.9, 200])[:, None]
    width = np.array([1e-6, 1e-3, 0.02, 0.1, 0.2, 1, 30, 1e5])
    actual = jax.jit(compute_normal_log_mass)(lower + 0 * width, lower + width, width)
    start = np.where(2 * lower + width > 0, -lower - width, lower)
    left, right = stats.norm.logcdf([start, start + width])
    assert_allclose(actual, right + np.log(-np.expm1(left - right)), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("name", ["LogNormal", "Poisson"])
def test_log_overlap_matches_numerical_integration(name):
    family, weights, expected = SCIPY_CASES[name]
    step = 1 if name == "Poisson" else 1e-3
    grid = np.arange(0, 200, step)[:, None]
    density = expected.pmf(grid) if name == "Poisson" else expected.pdf(grid)
    assert_allclose(np.exp(family.log_overlap(weights)), step * density.T @ density, rtol=1e-4)


@pytest.mark.parametrize(
    "family",
    [HEAPED, fc.WarpedGaussian(lower=0, resolution=1), fc.WarpedGaussian(0, 10, None, [-1, 4])],
    ids=["heaped", "count", "bounded"],
)
def test_warped_gaussian_methods_agree_with_its_density(family):
    weights, step = create_weights(family), family.resolution or 1 / 1024
    grid, levels = np.arange(-2, 40, step), (np.arange(4000) + 0.5) / 4000

    @jax.jit
    def evaluate_family():
        interval = family.interval_log_prob(weights, jnp.array([2.0]), jnp.array([5.0]))
        quantiles = family.quantile(weights, jnp.array(levels))
        moments = family.moments(weights)
        return family.log_density(weights, jnp.array(grid)), interval, quantiles, moments

    log_density, interval, quantiles, (mean, variance) = evaluate_family()
    is_point = np.isin(grid, family.point_masses) & (family.resolution is None)
    mass = np.exp(log_density) * np.where(is_point, 1, step)[:, None]
    assert_allclose(mass.sum(0), 1, atol=1e-3 if family.resolution is None else 1e-5)
    assert_allclose(np.exp(interval[0]), mass[(grid >= 2) & (grid <= 5)].sum(0), atol=1e-3)
    assert_allclose(mean, grid @ mass, rtol=2e-3)
    assert_allclose(variance, grid**2 @ mass - (grid @ mass) ** 2, rtol=1e-2)
    for unit in range(2):
        cdf = np.searchsorted(quantiles[:, unit], grid, "right") / len(levels)
        assert_allclose(cdf, mass[:, unit].cumsum(), atol=2e-3)


@pytest.mark.slow
@pytest.mark.optimized
def test_em_and_gradients_train_every_family(tmp_path):
    families = [fc.LogNormal(), fc.StudentT(), fc.Poisson(), HEAPED]
    source = fc.build(
        fc.RegionGraph((4,), [fc.Region((0, 1, 2, 3))]), families, fc.Product(), units=2, key=KEY
    )
    data = fc.sample(source, 2000, key=KEY)
    optimum = fc.log_prob(source, data).mean()
    start = fc.initialise(source, data, key=KEY)
    em = fc.EM(smoothing=0)
    fitted = fc.fit(start, data, optimizer=em, epochs=40, batch_size=None, progress=False, key=KEY)
    history = [epoch.train for epoch in fitted.history]
    assert np.diff(history).min() > -1e-4 and history[-1] > optimum - 0.01

    # A fixed point of EM is a stationary point of the likelihood.
    compute_gradient = jax.jit(jax.grad(lambda circuit: fc.log_prob(circuit, data).mean()))
    assert max(abs(leaf).max() for leaf in jax.tree.leaves(compute_gradient(start))) > 0.1
    assert max(abs(leaf).max() for leaf in jax.tree.leaves(compute_gradient(fitted.circuit))) < 0.02
    fc.save(tmp_path / "circuit", fitted.circuit)
    assert fc.load(tmp_path / "circuit").plan == fitted.circuit.plan


@pytest.mark.parametrize(
    "settings",
    [
        {"lower": 2, "upper": 1},
        {"resolution": 0},
        {"resolution": 1, "point_masses": [0.5]},
        {"softness": (1, -1)},
        {"knots": [(0, 0), (1, 3), (2, 2)]},
    ],
)
def test_warped_gaussian_rejects_invalid_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        fc.WarpedGaussian(**settings)


def fit_gaussian_column(column):
    rng = np.random.default_rng(0)
    data = np.stack([column, rng.normal(size=2000) + 6 * rng.integers(2, size=2000)], 1)
    circuit = fc.build(fc.linear_tree(2), fc.Gaussian(), fc.CPTransposed(), units=3, key=KEY)
    circuit = fc.initialise(circuit, data, key=KEY)
    circuit = fc.fit(circuit, data, optimizer=fc.EM(), epochs=20, progress=False, key=KEY).circuit
    return circuit, np.exp(circuit.node_weights()[0]["log_scale"])


@pytest.mark.parametrize(("mean", "scale"), [(1013, 0.1), (47.37, 1e-3), (1.7e9, 3600)])
def test_em_recovers_scale_of_gaussian_far_from_zero(mean, scale):
    circuit, _ = fit_gaussian_column(np.random.default_rng(1).normal(mean, scale, 2000))
    assert_allclose(fc.moments(circuit, [np.nan, np.nan]).variance[0] ** 0.5, scale, rtol=0.1)


@pytest.mark.parametrize("constant", [0, 40.75])
def test_em_gives_all_units_one_scale_on_constant_column(constant):
    _, scales = fit_gaussian_column(np.full(2000, constant))
    assert_allclose(scales, 0.1 * (constant or 1), rtol=1e-4)


def test_em_isolates_one_extreme_value():
    column = np.random.default_rng(1).normal(170, 6, 2000)
    column[500] = 999_999
    assert_allclose(fit_gaussian_column(column)[1].max(), 6, rtol=0.15)


def test_default_fit_learns_rarely_observed_unscaled_column():
    data = np.random.default_rng(0).normal(5e4, 1e4, (2047, 1))
    data[::2] = np.nan
    circuit = fc.build(fc.linear_tree(1), fc.Gaussian(), fc.CP(), units=2, key=KEY)
    circuit = fc.fit(circuit, data, epochs=10, progress=False, key=KEY).circuit
    assert fc.log_prob(circuit, data[1::2]).mean() > -0.5 * np.log(2 * np.pi * np.e * 1e8) - 0.2


def test_default_fit_learns_unscaled_columns():
    rng = np.random.default_rng(0)
    means, scales = np.array([44, 4200, 0.001]), np.array([5, 800, 1e-4])
    data = np.column_stack([rng.normal(means, scales, (500, 3)), rng.poisson(900, 500)])
    inputs = [fc.Gaussian()] * 3 + [fc.Poisson()]
    circuit = fc.build(fc.linear_tree(4), inputs, fc.CP(), units=3, key=KEY)
    circuit = fc.fit(circuit, data, epochs=60, progress=False, key=KEY).circuit
    mean, variance = fc.moments(circuit, np.full(4, np.nan))
    assert_allclose(mean, data.mean(0), rtol=0.02)
    assert_allclose(np.sqrt(variance[:3]), scales, rtol=0.15)
