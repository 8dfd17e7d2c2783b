"""Sequences that span lanes and tiles, whether or not their chain forgets its start."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnlib.circuits as fc
from fnlib.circuits._sequences.speculative_scan import run_speculative_scan
from tests.circuits.sequences import reference
from tests.circuits.sequences.reference import assert_arrays_close, compute_log_emissions

# This holds six lanes, so the 3,000 steps take two tiles.
BUDGET = 200_000
SEQUENCES = reference.create_sequences(2200, 3, 797)
MODELS = {
    "random": {},
    "sticky": {
        "transition": np.eye(3) * 0.9997 + 1e-4,
        "emissions": np.eye(3, 4) * 0.02 + 0.245,
    },
    "periodic": {
        "transition": np.roll(np.eye(3), 1, 1),
        "emissions": np.eye(3, 4) * 0.02 + 0.245,
    },
    # The first state is soon less probable than the last by more than float32 can represent.
    "left to right": {
        "initial": [1, 0, 0],
        "transition": [[0.99, 0.01, 0], [0, 0.5, 0.5], [0, 0, 1]],
        "emissions": [[0.25] * 4, [0.4, 0.3, 0.3, 0], [0.97, 0.01, 0.01, 0.01]],
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_long_sequences_match_float64_recursions(name):
    hmm = reference.create_hmm(**MODELS[name])
    arrays = fc.get_hmm_arrays(hmm)
    emissions = [compute_log_emissions(arrays, x) for x in SEQUENCES]
    expected = [reference.run_forward_backward(arrays, rows) for rows in emissions]

    log_probs = fc.log_prob(hmm, SEQUENCES, budget=BUDGET)
    np.testing.assert_allclose(log_probs, [posterior.log_prob for posterior in expected], 1e-6)
    posteriors = fc.compute_state_posteriors(hmm, SEQUENCES, budget=BUDGET)
    assert_arrays_close(posteriors, [posterior.states for posterior in expected], 1e-4)
    for rows, path in zip(emissions, fc.decode_states(hmm, SEQUENCES, budget=BUDGET), strict=True):
        score = reference.score_paths(arrays, rows, path[None])[0]
        assert score == pytest.approx(reference.compute_best_score(arrays, rows), abs=1e-3)


def test_em_step_sums_counts_over_tiles():
    hmm = reference.create_hmm(**MODELS["sticky"])
    trained = reference.run_em_step(hmm, SEQUENCES, budget=BUDGET).circuit
    counts = reference.compute_counts(fc.get_hmm_arrays(hmm), SEQUENCES)
    assert_arrays_close(fc.get_hmm_arrays(trained), reference.normalize_counts(counts), 1e-4)


def test_impossible_sequence_has_log_prob_minus_infinity_and_no_posterior():
    hmm = reference.create_hmm(emissions=[[0.5, 0.25, 0.25, 0]] * 3)
    sequences = [x % 3 for x in SEQUENCES]
    sequences[0][2000] = 3
    log_probs = fc.log_prob(hmm, sequences, budget=BUDGET)
    expected = [-np.inf, *(np.log([0.5, 0.25, 0.25])[x].sum() for x in sequences[1:])]
    np.testing.assert_allclose(log_probs, expected, 1e-6)
    with pytest.raises(ValueError, match="Sequence 0 has probability zero"):
        fc.compute_state_posteriors(hmm, sequences, budget=BUDGET)


def test_working_memory_of_a_gradient_does_not_grow_with_states_times_length():
    hmm = fc.build_hmm(fc.Categorical(4), units=64, key=reference.KEY)
    x = jax.ShapeDtypeStruct((2**18,), jnp.int32)
    with jax.debug_nans():  # This compiles only the last tier, which needs the most memory.
        compute = jax.jit(jax.grad(lambda hmm, x: fc.log_prob(hmm, x, budget="4MiB")))
        memory = compute.lower(hmm, x).compile().memory_analysis().temp_size_in_bytes
    assert memory < 4 * 2**20 + 32 * x.size


@pytest.mark.parametrize("reverse", [False, True])
def test_speculative_scan_matches_a_sequential_scan(reverse):
    def step(carry, inputs):
        carry = inputs[:, :1] * carry + inputs[:, 1:]
        return carry, 2 * carry

    @jax.jit
    def run(inputs):
        initial, guess = jnp.ones(1), jnp.zeros(1)
        return run_speculative_scan(step, initial, guess, inputs, jnp.equal, reverse=reverse)

    rng = np.random.default_rng(0)
    for reset_probability in (0, 0.01, 0.1, 0.5, 1):
        inputs = np.stack([rng.random(120) >= reset_probability, rng.integers(9, size=120)], 1)
        expected, carry = np.zeros(120), 1
        for index in range(120)[:: -1 if reverse else 1]:
            expected[index] = carry = inputs[index, 0] * carry + inputs[index, 1]
        results = run(inputs.reshape(20, 6, 2).swapaxes(0, 1).astype(np.float32))
        actual = [array.swapaxes(0, 1).ravel() for array in results[1:]]
        np.testing.assert_array_equal(actual, [expected, 2 * expected])
