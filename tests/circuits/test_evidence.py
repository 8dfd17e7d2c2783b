"""Events, quantiles, soft evidence and row weights, against enumeration."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate

import fnlib.circuits as fc
from tests.circuits import reference

KEY = jax.random.key(0)
NAN = np.nan
FAMILIES = {"a": fc.Categorical(3), "b": fc.Bernoulli(), "c": fc.Categorical(4)}
CIRCUIT = fc.build(fc.linear_tree(3), FAMILIES, fc.CP(), units=3, key=KEY)
ROWS = np.array([[NAN, NAN, NAN], [2, NAN, NAN], [NAN, 1, 3]])
STATES, POSTERIORS = reference.compute_posteriors(CIRCUIT, ROWS)
WEIGHTS_OF_A = np.array([[0.1, 0, 3], [1, 1, 0.5], [0, 2, 1]])
LIKELIHOODS = {"a": WEIGHTS_OF_A, "c": {0: 5, 3: 1}}
STATE_LIKELIHOODS = (
    WEIGHTS_OF_A[:, STATES[:, 0].astype(int)] * np.array([5, 0, 0, 1])[STATES[:, 2].astype(int)]
)


def test_event_probability_matches_enumeration():
    event = {"a": [0, 2], "c": fc.Interval(1, 3, closed="left")}
    is_inside = (STATES[:, 0] != 1) & (STATES[:, 2] >= 1) & (STATES[:, 2] < 3)
    assert_allclose(
        fc.compute_probability(CIRCUIT, event, given=ROWS), POSTERIORS @ is_inside, 1e-5
    )
    prior = POSTERIORS[0] * (STATES[:, 1] == 1) * (STATES[:, 0] > 0)
    actual = fc.compute_probability(CIRCUIT, event, given={"b": 1, "a": fc.Interval(1)})
    assert_allclose(actual, prior @ is_inside / prior.sum(), rtol=1e-5)


@pytest.mark.optimized
def test_real_events_and_quantiles_match_numerical_integration():
    inputs = {"age": fc.Gaussian(), "class": fc.Categorical(3)}
    circuit = fc.build(fc.linear_tree(2), inputs, fc.CP(), units=3, key=KEY)
    grid = np.linspace(-10, 10, 20_001)
    density = np.exp(reference.evaluate(circuit, np.column_stack([grid, np.ones_like(grid)])))
    cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
    cdf /= cdf[-1]
    event = {"age": [fc.Interval(0.5, None), fc.Interval(-1, 0), fc.Interval(-2, -0.5)]}
    expected = 1 + np.interp([0.5, 0, -2], grid, cdf) @ [-1, 1, -1]
    assert_allclose(fc.compute_probability(circuit, event, given={"class": 1}), expected, 1e-5)
    quantiles = fc.compute_quantiles(circuit, {"class": 1}, [0.05, 0.95])
    assert_allclose([q["age"] for q in quantiles], np.interp([0.05, 0.95], cdf, grid), atol=1e-4)


def test_discrete_quantiles_match_enumeration():
    cdf = np.einsum("rs,svc->rvc", POSTERIORS, STATES[..., None] <= np.arange(4))
    assert_array_equal(fc.compute_quantiles(CIRCUIT, ROWS, 0.6), (cdf >= 0.6).argmax(-1))


def test_soft_evidence_matches_enumeration():
    joint = POSTERIORS * STATE_LIKELIHOODS
    posteriors, options = joint / joint.sum(1, keepdims=True), {"likelihoods": LIKELIHOODS}
    expected = reference.evaluate(CIRCUIT, ROWS) + np.log(joint.sum(1))
    assert_allclose(fc.log_prob(CIRCUIT, ROWS, **options), expected, atol=1e-5)
    expected = np.einsum("rs,svc->rvc", posteriors, STATES[..., None] == np.arange(4))
    assert_allclose(fc.marginals(CIRCUIT, ROWS, **options), expected, atol=1e-5)
    assert_allclose(fc.moments(CIRCUIT, ROWS, **options).mean, posteriors @ STATES, atol=1e-5)
    actual = fc.compute_probability(CIRCUIT, {"a": 2}, given=ROWS, **options)
    assert_allclose(actual, expected[:, 0, 2], atol=1e-5)
    actual = fc.conditional_log_prob(
        CIRCUIT, [NAN, 1, NAN], given=[], likelihoods={"a": WEIGHTS_OF_A[0], "c": LIKELIHOODS["c"]}
    )
    assert_allclose(np.exp(actual), expected[0, 1, 1], rtol=1e-5)

    scores = np.exp(reference.evaluate(CIRCUIT, STATES, reference.Max())) * STATE_LIKELIHOODS
    assert_array_equal(
        fc.mpe(CIRCUIT, ROWS, **options), STATES[(scores * (POSTERIORS > 0)).argmax(1)]
    )
    samples = fc.sample(CIRCUIT, 4000, likelihoods=LIKELIHOODS | {"a": WEIGHTS_OF_A[0]}, key=KEY)
    assert reference.compute_chi_squared_p_value(samples, STATES, posteriors[0]) > 1e-3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fc.compute_probability(CIRCUIT, {"d": 1}), r"event has the columns \['d'\]"),
        (
            lambda: fc.compute_probability(CIRCUIT, {"a": "x"}),
            "Column 'a' cannot have the value 'x'",
        ),
        (lambda: fc.compute_probability(CIRCUIT, {"a": fc.Interval(2, 1)}), "lower <= upper"),
        (lambda: fc.compute_quantiles(CIRCUIT, ROWS, [5, 95]), "levels must be"),
        (lambda: fc.log_prob(CIRCUIT, ROWS, likelihoods={"a": [1, 1]}), "3 categories"),
        (lambda: fc.log_prob(CIRCUIT, ROWS, likelihoods={"b": [1, -1]}), "non-negative"),
        (lambda: fc.log_prob(CIRCUIT, ROWS, likelihoods={"b": {2: 1}}), "the label 2"),
        (lambda: fc.fit(CIRCUIT, ROWS, weights=[1, 1], key=KEY), "expected 3, got 2"),
        (lambda: fc.fit(CIRCUIT, ROWS, weights=[1, NAN, 1], key=KEY), "nan in row 1"),
    ],
)
def test_invalid_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("optimizer", [fc.EM(smoothing=0), optax.sgd(0.5)], ids=["em", "sgd"])
def test_row_weights_equal_repeated_rows(optimizer):
    rows, counts = STATES[::3], np.array([3, 0, 1, 0, 2, 1, 0, 1])
    options = {
        "optimizer": optimizer,
        "epochs": 3,
        "batch_size": None,
        "progress": False,
        "key": KEY,
    }
    weighted = fc.fit(CIRCUIT, rows, weights=7 * counts, **options)
    repeated = fc.fit(CIRCUIT, rows.repeat(counts, 0), **options)
    assert_allclose(weighted.history[-1].train, repeated.history[-1].train, rtol=1e-5)
    actual, expected = (np.exp(reference.evaluate(f.circuit, STATES)) for f in (weighted, repeated))
    assert_allclose(actual, expected, atol=1e-6)
