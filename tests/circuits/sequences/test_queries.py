"""Likelihoods, posteriors, paths and samples of an HMM, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fnlib.circuits as fc
from tests.circuits.sequences.reference import (
    KEY,
    assert_arrays_close,
    compute_counts,
    compute_log_emissions,
    create_hmm,
    create_sequences,
    enumerate_paths,
    enumerate_posterior,
)

NAN = np.nan
HMM = create_hmm()
ARRAYS = fc.get_hmm_arrays(HMM)
RAGGED = create_sequences(5, 1, 7, 2)
GAPS = np.array([[0, NAN, NAN, 3, 1], [2, 2, 1, NAN, NAN], [NAN, 1, 0, 0, 3]])


def infer(x):
    return enumerate_posterior(ARRAYS, compute_log_emissions(ARRAYS, x))


def test_log_prob_of_ragged_list_matches_enumeration():
    expected = [infer(x).log_prob for x in RAGGED]
    np.testing.assert_allclose(fc.log_prob(HMM, RAGGED), expected, rtol=1e-5)


def test_log_prob_accepts_every_form_of_data():
    expected = np.array([infer(x).log_prob for x in GAPS])
    is_observed, filled = ~np.isnan(GAPS), np.nan_to_num(GAPS, nan=-1).astype(int)
    results = [
        fc.log_prob(circuit=HMM, x=GAPS),
        fc.log_prob(HMM, GAPS[..., None]),
        fc.log_prob(HMM, list(GAPS[..., None])),
        fc.log_prob(HMM, filled, observed=is_observed),
        fc.log_prob(HMM, list(filled), observed=list(is_observed)),
        fc.log_prob(HMM, np.ma.masked_less(filled, 0)),
        fc.log_prob(HMM, [[0, None, None, 3, 1], [2, 2, 1], [None, 1, 0, 0, 3]]),
        [fc.log_prob(HMM, x) for x in GAPS],
    ]
    np.testing.assert_allclose(results, np.tile(expected, (len(results), 1)), rtol=1e-5)


def test_new_lengths_compile_nothing(caplog):
    fc.log_prob(HMM, create_sequences(3, 9))
    with jax.log_compiles():
        fc.log_prob(HMM, create_sequences(40, 2, 17))
        fc.log_prob(HMM, create_sequences(200)[0])
    assert "Compiling" not in caplog.text


def test_state_posteriors_match_enumeration():
    actual = fc.compute_state_posteriors(HMM, list(GAPS))
    assert_arrays_close(actual, [infer(x).states for x in GAPS])


def test_decode_states_matches_enumeration():
    for x, states in zip(RAGGED, fc.decode_states(HMM, RAGGED), strict=True):
        paths, scores = enumerate_paths(ARRAYS, compute_log_emissions(ARRAYS, x))
        np.testing.assert_array_equal(states, paths[scores.argmax()])


def test_decode_states_sums_out_missing_cells():
    # Maximizing over a missing cell would favour state 1, whose density is 100 times higher.
    hmm = fc.replace_hmm_arrays(
        fc.build_hmm(fc.Gaussian(), units=2, key=KEY),
        initial=[0.5, 0.5],
        transition=[[0.7, 0.3], [0.3, 0.7]],
        emissions={"mean": [0, 10], "log_scale": np.log([1, 0.01])},
    )
    np.testing.assert_array_equal(fc.decode_states(hmm, [0.1, NAN, -0.2, 10]), [0, 0, 0, 1])


def test_decode_states_ignores_padding():
    hmm = fc.replace_hmm_arrays(
        fc.build_hmm(fc.Categorical(2), units=2, key=KEY),
        initial=[0.5, 0.5],
        transition=[[0.5, 0.5], [0.01, 0.99]],
        emissions=[[0.55, 0.45], [0.45, 0.55]],
    )
    # With three more steps, the best path would start in the persistent state 1.
    x = np.array([[0, NAN, NAN, NAN], [1, NAN, 1, NAN]])
    for decode in (fc.decode_states, jax.jit(fc.decode_states)):
        np.testing.assert_array_equal(decode(hmm, x), [[0, -1, -1, -1], [1, 1, 1, -1]])


def test_mpe_maximizes_over_states_and_missing_cells():
    peaks = np.log(ARRAYS.emissions.max(1))
    for x, completed in zip(GAPS, fc.mpe(HMM, GAPS), strict=True):
        log_emissions = np.where(np.isnan(x)[:, None], peaks, compute_log_emissions(ARRAYS, x))
        paths, scores = enumerate_paths(ARRAYS, log_emissions)
        modes = ARRAYS.emissions.argmax(1)[paths[scores.argmax()]]
        np.testing.assert_array_equal(completed, np.where(np.isnan(x), modes, x))


def test_marginals_fill_gaps_and_forecast():
    expected = np.array([infer(x).states @ ARRAYS.emissions for x in GAPS])
    expected = np.where(np.isnan(GAPS)[..., None], expected, GAPS[..., None] == np.arange(4))
    np.testing.assert_allclose(fc.marginals(HMM, GAPS), expected, atol=1e-5)
    np.testing.assert_array_equal(fc.impute(HMM, GAPS), expected.argmax(-1))


def test_conditional_log_prob_scores_a_continuation():
    x = np.nan_to_num(GAPS)
    expected = [infer(row).log_prob - infer(row[:3]).log_prob for row in x]
    actual = fc.conditional_log_prob(HMM, x, given=np.arange(5) < 3)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.optimized
@pytest.mark.parametrize("is_conditional", [False, True])
def test_samples_follow_the_distribution(is_conditional):
    outcomes = np.indices((4, 4, 4)).reshape(3, -1).T
    if is_conditional:
        samples = fc.sample_conditional(HMM, np.tile([NAN, NAN, 2], (5000, 1)), key=KEY)
        outcomes = outcomes[outcomes[:, 2] == 2]
    else:
        samples = fc.sample(HMM, 5000, length=3, key=KEY)
    counts = (samples[:, None] == outcomes).all(-1).sum(0)
    expected = 5000 * special.softmax([infer(x).log_prob for x in outcomes])
    assert stats.chisquare(counts, expected).pvalue > 1e-3


def test_gradient_is_the_weighted_count_minus_its_expectation():
    weights = [1.0, -2.0, 0.0, 0.5]
    gradient = jax.grad(lambda hmm: fc.log_prob(hmm, RAGGED) @ np.array(weights))(HMM)
    counts = compute_counts(ARRAYS, RAGGED, weights, enumerate_posterior)
    expected = [c - p * c.sum(-1, keepdims=True) for c, p in zip(counts, ARRAYS, strict=True)]
    emission, transition, initial = gradient.node_weights()
    actual = initial["weight"][:, 0], transition["weight"].T, emission["logits"].T
    assert_arrays_close(actual, expected)


def test_jit_and_vmap_match_eager_calls_and_mark_invalid_sequences():
    x = np.array([GAPS[0], [0, 1, 9, 0, 0]])
    actual = jax.jit(jax.vmap(fc.log_prob, (None, 0)))(HMM, x)
    np.testing.assert_allclose(actual, [infer(x[0]).log_prob, NAN], rtol=1e-5)
    states = jax.jit(fc.decode_states)(HMM, x)
    np.testing.assert_array_equal(states, [fc.decode_states(HMM, x[0]), [-1] * 5])


def test_steps_with_several_variables_match_enumeration():
    hmm = fc.build_hmm({"size": fc.Gaussian(), "kind": fc.Categorical(3)}, units=2, key=KEY)
    arrays = fc.get_hmm_arrays(hmm)
    normal, table = arrays.emissions
    frame = pd.DataFrame({"kind": [0, 2, NAN, 1], "size": [0.5, NAN, -1.0, NAN]})
    log_emissions = compute_log_emissions(arrays._replace(emissions=table), frame["kind"])
    sizes = frame[["size"]].to_numpy()
    log_emissions += np.nan_to_num(stats.norm.logpdf(sizes, normal["mean"]))
    posterior = enumerate_posterior(arrays, log_emissions)
    actual = fc.log_prob(hmm, [frame, frame[:1]])
    np.testing.assert_allclose(actual[0], posterior.log_prob, rtol=1e-5)

    expected = np.where(np.isnan(sizes[:, 0]), posterior.states @ normal["mean"], sizes[:, 0])
    (means,) = fc.moments(hmm, [frame]).mean
    np.testing.assert_allclose(means["size"], expected, atol=1e-5)
    upper = fc.compute_quantiles(hmm, frame, 0.9)["size"][3]
    assert posterior.states[3] @ stats.norm.cdf(upper, normal["mean"]) == pytest.approx(0.9, 1e-4)

    x = frame[["size", "kind"]].to_numpy()
    gradient = jax.grad(lambda x: fc.log_prob(hmm, x))(jnp.asarray(x))
    np.testing.assert_allclose(
        gradient[:, 0],
        np.nan_to_num((posterior.states * (normal["mean"] - sizes)).sum(1)),
        atol=1e-5,
    )


def test_arrays_round_trip_and_are_validated():
    other = fc.build_hmm(fc.Categorical(4), units=3, key=jax.random.key(1))
    assert_arrays_close(fc.get_hmm_arrays(fc.replace_hmm_arrays(other, *ARRAYS)), ARRAYS, 1e-6)
    with pytest.raises(ValueError, match="`transition` must sum to 1 over its last axis"):
        fc.replace_hmm_arrays(HMM, transition=ARRAYS.transition.T)
    with pytest.raises(ValueError, match=r"`emissions` must have the shape \(3, 4\), got \(4, 3"):
        fc.replace_hmm_arrays(HMM, emissions=ARRAYS.emissions.T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fc.log_prob(HMM, [[0, 1], [2, 7]]), "Row 3 is step 1 of sequence 1"),
        (lambda: fc.log_prob(HMM, [[0, 1], []]), "at least one step"),
        (lambda: fc.log_prob(HMM, np.zeros((5, 1))), "ambiguous"),
        (lambda: fc.log_prob(HMM, np.zeros((5, 2, 3))), r"shape \(sequence, time\)"),
        (lambda: fc.log_prob(HMM, GAPS, observed=np.ones(3)), "one entry per step"),
        (lambda: fc.impute(HMM, GAPS, labels=0), "`labels` must be None for an HMM"),
        (lambda: fc.sample(HMM, 2, key=KEY), "length"),
        (lambda: fc.integrate(HMM, [0]), "got an HMM"),
        (lambda: fc.multiply(HMM, HMM), "got an HMM"),
        (lambda: fc.decode_states(HMM.emissions, GAPS), "from build_hmm"),
        (lambda: fc.build_hmm(fc.Bernoulli(), units=2, transition=fc.CP(), key=KEY), "in a sum"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
