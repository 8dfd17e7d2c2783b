"""`fit`, files and checkpoints for an HMM, against enumeration and against hmmlearn."""

import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnlib.circuits as fc
from tests.circuits.sequences import reference
from tests.circuits.sequences.reference import KEY, assert_arrays_close, run_em_step

HMM = reference.create_hmm()
ARRAYS = fc.get_hmm_arrays(HMM)
RAGGED = reference.create_sequences(5, 1, 7, 2, 4)

# hmmlearn has no wheel for Python 3.15. With older versions its absence is an error.
requires_hmmlearn = pytest.mark.skipif(
    sys.version_info >= (3, 15) and not importlib.util.find_spec("hmmlearn"),
    reason="requires hmmlearn",
)


def test_em_step_on_weighted_padded_data_matches_enumeration():
    sequences, weights = [x.astype(float) for x in RAGGED], [1, 2, 0.5, 0, 3]
    sequences[2][3] = np.nan
    padded = np.array([np.pad(x, (0, 9 - len(x)), constant_values=np.nan) for x in sequences])
    fitted = run_em_step(HMM, padded, weights=weights)
    counts = reference.compute_counts(ARRAYS, sequences, weights, reference.enumerate_posterior)
    assert_arrays_close(fc.get_hmm_arrays(fitted.circuit), reference.normalize_counts(counts))
    expected = np.average(fc.log_prob(HMM, sequences), weights=weights)
    assert fitted.history[0].train == pytest.approx(expected, 1e-5)


def test_em_step_is_exact_where_scaled_probabilities_underflow():
    transition, emissions = np.eye(3), [[1, 1e-20, 0, 0], [1e-25, 1, 0, 0], [0.25] * 4]
    hmm = reference.create_hmm(initial=[0.5, 0.5, 0], transition=transition, emissions=emissions)
    sequences = [np.array([0, 0, 0, 0, 1, 1, 1, 1, 1]), np.array([1, 1, 0])]
    counts = reference.compute_counts(fc.get_hmm_arrays(hmm), sequences)
    trained = fc.get_hmm_arrays(run_em_step(hmm, sequences).circuit)
    assert_arrays_close(trained.initial, counts.initial / 2)
    assert_arrays_close(trained.emissions[:2], reference.normalize_counts([counts[2][:2]] * 3)[2])


def test_minibatch_em_step_blends_counts_with_those_of_a_sequence_of_mean_length():
    sequences = reference.create_sequences(6, 6, 6, 6)
    optimizer = fc.EM(step_size=lambda step: 0.25 * (step == 0), smoothing=0)
    options = {"batch_size": 2, "shuffle": False, "progress": False, "key": KEY}
    trained = fc.fit(HMM, sequences, optimizer=optimizer, **options).circuit
    parts = zip(
        ARRAYS, (1, 6 / 3, 6 / 3), reference.compute_counts(ARRAYS, sequences[:2]), strict=True
    )
    counts = [0.75 * mass * old + 0.25 * new / 2 for old, mass, new in parts]
    assert_arrays_close(fc.get_hmm_arrays(trained), reference.normalize_counts(counts))


def test_gradient_steps_on_ragged_batches_follow_the_mean_gradient():
    options = {"batch_size": 3, "shuffle": False, "progress": False, "key": KEY}
    trained = fc.fit(HMM, RAGGED, optimizer=optax.sgd(0.5), **options).circuit
    expected = ARRAYS
    for batch in (RAGGED[:3], RAGGED[3:]):
        pairs = zip(reference.compute_counts(expected, batch), expected, strict=True)
        scaled = [
            p * np.exp(0.5 * (c - p * c.sum(-1, keepdims=True)) / len(batch)) for c, p in pairs
        ]
        expected = reference.normalize_counts(scaled)
    assert_arrays_close(fc.get_hmm_arrays(trained), expected)


def test_checkpoint_resumes_and_loads_as_an_hmm(tmp_path):
    path = tmp_path / "run.safetensors"
    options = {"optimizer": fc.EM(), "batch_size": 2, "validation": RAGGED, "progress": False}
    expected = fc.fit(HMM, RAGGED, epochs=3, key=KEY, **options)
    fc.fit(HMM, RAGGED, epochs=1, key=KEY, checkpoint=path, **options)
    resumed = fc.fit(HMM, RAGGED, epochs=3, key=KEY, checkpoint=path, **options)
    assert_arrays_close(resumed.circuit, expected.circuit, 0)
    log_prob = fc.log_prob(fc.load(path), RAGGED).mean()
    assert log_prob == pytest.approx(expected.history[expected.best_epoch].validation, 1e-6)
    regrouped = np.split(np.concatenate(RAGGED), [4, 6, 13, 15])
    with pytest.raises(ValueError, match="different training data"):
        fc.fit(HMM, regrouped, epochs=4, key=KEY, checkpoint=path, **options)


def test_file_stores_each_tied_parameter_once(tmp_path):
    fc.save(path := tmp_path / "hmm.safetensors", HMM)
    loaded = fc.load(path)
    assert isinstance(loaded, fc.HMM)
    assert loaded.parameter_count == 3 + 3 * 3 + 3 * 4
    assert_arrays_close(fc.get_hmm_arrays(loaded), ARRAYS, 0)


@pytest.mark.optimized
def test_em_recovers_gaussian_states_far_from_the_origin():
    rng = np.random.default_rng(0)
    states = np.cumsum(rng.random(256) < 0.1) % 2
    x = 500 + 40 * states + rng.normal(0, 4, 256)
    hmm = fc.initialise(fc.build_hmm(fc.Gaussian(), units=2, key=KEY), x, key=KEY)
    hmm = fc.fit(hmm, x, optimizer=fc.EM(), epochs=30, key=KEY, progress=False).circuit
    arrays = fc.get_hmm_arrays(hmm)
    np.testing.assert_allclose(np.sort(arrays.emissions["mean"]), [500, 540], atol=1)
    np.testing.assert_allclose(arrays.transition.diagonal(), 0.9, atol=0.07)


def test_bfloat16_em_step_is_close_to_float32():
    sequences = reference.create_sequences(400, 40)
    trained = run_em_step(HMM, sequences, compute_dtype=jnp.bfloat16).circuit
    expected = reference.normalize_counts(reference.compute_counts(ARRAYS, sequences))
    assert_arrays_close(fc.get_hmm_arrays(trained), expected, 0.01)


@requires_hmmlearn
@pytest.mark.parametrize("is_categorical", [True, False])
def test_queries_and_em_step_match_hmmlearn(is_categorical, float64):
    from hmmlearn import hmm as hmmlearn

    lengths, rng = [130, 30, 1, 90], np.random.default_rng(0)
    families = fc.Categorical(4) if is_categorical else [fc.Gaussian()] * 2
    hmm = fc.build_hmm(families, units=5, key=jax.random.key(1))
    if is_categorical:
        x = rng.integers(4, size=(sum(lengths), 1))
        peer = hmmlearn.CategoricalHMM(5, n_iter=1, init_params="")
    else:
        x = rng.normal(size=(sum(lengths), 2))
        peer = hmmlearn.GaussianHMM(5, n_iter=1, init_params="", covars_prior=0)

    def list_parameters(hmm):
        initial, transition, emissions = fc.get_hmm_arrays(hmm)
        parameters = {"startprob_": initial, "transmat_": transition}
        if is_categorical:
            return parameters | {"emissionprob_": emissions}
        mean, log_scale = (np.stack([e[name] for e in emissions], 1) for name in emissions[0])
        return parameters | {"means_": mean, "_covars_": np.exp(2 * log_scale)}

    vars(peer).update(list_parameters(hmm))
    sequences = np.split(x, np.cumsum(lengths)[:-1])
    assert fc.log_prob(hmm, sequences).sum() == pytest.approx(peer.score(x, lengths), 1e-12)
    posteriors = np.concatenate(fc.compute_state_posteriors(hmm, sequences))
    np.testing.assert_allclose(posteriors, peer.predict_proba(x, lengths), atol=1e-10)
    path = np.concatenate(fc.decode_states(hmm, sequences))
    if is_categorical:  # Repeated symbols cause ties between paths.
        arrays, paths = fc.get_hmm_arrays(hmm), np.split(path, np.cumsum(lengths)[:-1])
        rows = (reference.compute_log_emissions(arrays, part[:, 0]) for part in sequences)
        scores = [
            reference.score_paths(arrays, r, p[None]) for r, p in zip(rows, paths, strict=True)
        ]
        assert np.sum(scores) == pytest.approx(peer.decode(x, lengths)[0], 1e-12)
    else:
        np.testing.assert_array_equal(path, peer.predict(x, lengths))
    actual = list_parameters(run_em_step(hmm, sequences).circuit)
    peer.fit(x, lengths)
    assert_arrays_close(actual, {name: vars(peer)[name] for name in actual}, 1e-9)
