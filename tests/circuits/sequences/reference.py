"""Hidden Markov models in float64 NumPy: by enumeration, and by the textbook's recursions."""

import itertools
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

import fnlib.circuits as fc

KEY = jax.random.key(0)
STATE_COUNT, CATEGORY_COUNT = 3, 4


class Posterior(NamedTuple):
    log_prob: float
    states: np.ndarray  # (time, state)
    transitions: np.ndarray  # (state, next state), summed over time


def create_hmm(**arrays):
    hmm = fc.build_hmm(fc.Categorical(CATEGORY_COUNT), units=STATE_COUNT, key=KEY)
    return fc.replace_hmm_arrays(hmm, **arrays)


def create_sequences(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(CATEGORY_COUNT, size=length) for length in lengths]


def to_log(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(probabilities, float))


def compute_log_emissions(arrays, x):
    """Return the (time, state) log-probabilities of categorical `x`, which are 0 at NaN."""
    x = np.asarray(x, float)
    return np.where(
        np.isnan(x)[:, None], 0, to_log(arrays.emissions).T[np.nan_to_num(x).astype(int)]
    )


def score_paths(arrays, log_emissions, paths):
    transitions = to_log(arrays.transition)[paths[:, :-1], paths[:, 1:]].sum(1)
    emissions = log_emissions[np.arange(paths.shape[1]), paths].sum(1)
    return to_log(arrays.initial)[paths[:, 0]] + transitions + emissions


def enumerate_paths(arrays, log_emissions):
    """Return all paths of states, and the joint log-probability of each with the observations."""
    length, state_count = log_emissions.shape
    paths = np.array(list(itertools.product(range(state_count), repeat=length)))
    return paths, score_paths(arrays, log_emissions, paths)


def enumerate_posterior(arrays, log_emissions):
    paths, scores = enumerate_paths(arrays, log_emissions)
    one_hot, weights = np.eye(len(arrays.initial))[paths], special.softmax(scores)
    transitions = np.einsum("p,pti,ptj->ij", weights, one_hot[:, :-1], one_hot[:, 1:])
    return Posterior(special.logsumexp(scores), np.tensordot(weights, one_hot, 1), transitions)


def run_forward_backward(arrays, log_emissions):
    log_transition, add = to_log(arrays.transition), np.logaddexp.reduce
    alpha, beta = log_emissions.copy(), np.zeros_like(log_emissions)
    alpha[0] += to_log(arrays.initial)
    for time in range(1, len(alpha)):
        alpha[time] += add(alpha[time - 1][:, None] + log_transition, 0)
        beta[-1 - time] = add(log_transition + log_emissions[-time] + beta[-time], 1)
    log_prob = add(alpha[-1])
    pairs = alpha[:-1, :, None] + log_transition + (log_emissions + beta)[1:, None]
    return Posterior(log_prob, np.exp(alpha + beta - log_prob), np.exp(pairs - log_prob).sum(0))


def compute_best_score(arrays, log_emissions):
    scores = to_log(arrays.initial) + log_emissions[0]
    for row in log_emissions[1:]:
        scores = (scores[:, None] + to_log(arrays.transition)).max(0) + row
    return scores.max()


def compute_counts(arrays, sequences, weights=None, infer=run_forward_backward):
    """Return the expected counts of categorical `sequences`, in the form of `arrays`."""
    counts = [np.zeros(np.shape(array)) for array in arrays]
    for x, weight in zip(sequences, weights or [1] * len(sequences), strict=True):
        posterior = infer(arrays, compute_log_emissions(arrays, x))
        one_hot = np.asarray(x, float)[:, None] == np.arange(counts[2].shape[1])
        parts = posterior.states[0], posterior.transitions, posterior.states.T @ one_hot
        counts = [total + weight * part for total, part in zip(counts, parts, strict=True)]
    return fc.HMMArrays(*counts)


def normalize_counts(counts):
    return fc.HMMArrays(*(array / array.sum(-1, keepdims=True) for array in counts))


def run_em_step(hmm, sequences, **options):
    optimizer = fc.EM(smoothing=0)
    options = {"batch_size": None, "key": KEY, "progress": False} | options
    return fc.fit(hmm, sequences, optimizer=optimizer, **options)


def assert_arrays_close(actual, expected, tolerance=2e-5):
    for actual_array, expected_array in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=0, atol=tolerance)
