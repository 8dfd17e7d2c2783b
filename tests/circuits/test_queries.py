import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import fnlib.circuits as fc
from fnlib.circuits._queries.inverse_cdf import sample_from_columns, sample_index
from fnlib.tuning import working_memory
from tests.circuits import reference
from tests.circuits.reference import (
    SharedCP,
    build_circuit,
    create_random_graph,
    create_random_rows,
    cycle_families,
)
from tests.marks import mark_slow_except

KEY = jax.random.key(0)
LAYERS = [fc.CP(), fc.CP(rank=2), fc.CPTransposed(), fc.Tucker(), SharedCP()]
SMALL = build_circuit(fc.quad_tree((2, 2)))


@pytest.mark.parametrize("seed", mark_slow_except(range(len(LAYERS)), 0))
def test_every_query_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    graph = create_random_graph(4, rng)
    circuit = build_circuit(graph, cycle_families(graph), LAYERS[seed], seed=seed)
    circuit = reference.zero_random_weights(circuit, rng) if seed % 2 else circuit
    rows = create_random_rows(circuit, 8, rng, missing=0.6)
    rows[0], rows[1, 1:], rows[1, 0] = np.nan, np.nan, 1
    states, posterior = reference.compute_posteriors(circuit, rows)
    expected = np.einsum("rs,svc->rvc", posterior, states[..., None] == np.arange(3))

    assert_allclose(fc.marginals(circuit, rows), expected, atol=1e-6)

    best = np.asarray(fc.mpe(circuit, rows))
    assert_array_equal(np.where(np.isnan(rows), best, rows), best)
    of_best, of_any = (reference.evaluate(circuit, x, reference.Max()) for x in (best, rows))
    assert_allclose(of_best, of_any, atol=1e-5)

    draws = fc.sample_conditional(circuit, np.repeat(rows[:3, None], 3000, 1), key=KEY)
    for row in range(3):
        assert reference.compute_chi_squared_p_value(draws[row], states, posterior[row]) > 1e-3
    assert (
        reference.compute_chi_squared_p_value(
            fc.sample(circuit, 9000, key=KEY), states, posterior[0]
        )
        > 1e-3
    )


def test_moments_imputations_and_conditionals_match_enumeration():
    rng = np.random.default_rng(7)
    graph = create_random_graph(4, rng)
    circuit = build_circuit(graph, cycle_families(graph))
    complete = create_random_rows(circuit, 20, rng)
    given = rng.random(complete.shape) < 0.5
    rows = np.where(given, complete, np.nan)
    states, posterior = reference.compute_posteriors(circuit, rows)

    mean, variance = fc.moments(circuit, rows)
    assert_allclose(mean, posterior @ states, atol=1e-6)
    assert_allclose(variance, posterior @ states**2 - (posterior @ states) ** 2, atol=1e-6)
    modes = np.einsum("rs,svc->rvc", posterior, states[..., None] == np.arange(3)).argmax(-1)
    assert_array_equal(fc.impute(circuit, np.where(given, complete, -7), observed=given), modes)
    expected = [
        p[reference.match_states(states, x)][0] for p, x in zip(posterior, complete, strict=True)
    ]
    assert_allclose(np.exp(fc.conditional_log_prob(circuit, complete, given=given)), expected, 1e-5)


def test_real_variables_match_quadrature():
    circuit = build_circuit(fc.linear_tree(3), [fc.Gaussian(), fc.Categorical(3), fc.Gaussian()])
    weights = circuit.node_weights()
    weights[0] = {"mean": [9997.0, 10001.0, 10003.0], "log_scale": [0.0, -1.0, 0.5]}
    circuit = circuit.with_node_weights(weights)
    row, grid = [np.nan, np.nan, 0.3], np.linspace(9980, 10020, 4001)
    points = np.tile(row, (len(grid), 1))
    points[:, 0] = grid
    density = np.exp(reference.evaluate(circuit, points) - reference.evaluate(circuit, [row]))
    mean = integrate.simpson(density * grid, x=grid)
    below = integrate.cumulative_trapezoid(density, grid, initial=0)

    actual = fc.moments(circuit, row)
    assert_allclose(actual.mean[0], mean, atol=2e-3)
    assert_allclose(
        actual.variance[0], integrate.simpson(density * (grid - mean) ** 2, x=grid), 1e-4
    )
    assert_allclose(fc.impute(circuit, row)[::2], [mean, 0.3], atol=2e-3)
    assert fc.impute(circuit, row)[2] == 0.3
    draws = np.asarray(fc.sample_conditional(circuit, np.tile(row, (4000, 1)), key=KEY))
    assert stats.kstest(draws[:, 0], lambda x: np.interp(x, grid, below)).pvalue > 1e-3
    assert float(fc.mpe(circuit, row)[0]) in weights[0]["mean"]
    assert np.isnan(fc.marginals(circuit, row)).all(1).tolist() == [True, False, True]


def test_classes_follow_bayes_rule():
    circuit = build_circuit(fc.linear_tree(3), outputs=3)
    rows, prior = create_random_rows(circuit, 6, np.random.default_rng(0), missing=0.5), [1, 0, 3]
    with np.errstate(divide="ignore"):
        log_prior = np.log(prior)
    expected = special.softmax(reference.evaluate(circuit, rows) + log_prior, 1)
    assert_allclose(np.exp(fc.class_log_posterior(circuit, rows, prior=prior)), expected, 1e-5)
    counts = pd.Series([0, 2, 2, 2]).value_counts()
    assert_allclose(np.exp(fc.class_log_posterior(circuit, rows, prior=counts)), expected, 1e-5)

    states, posterior = reference.compute_posteriors(circuit, rows, log_prior)
    assert_allclose(fc.moments(circuit, rows, prior=prior).mean, posterior @ states, atol=1e-6)
    for options, logs in [({"prior": prior}, log_prior), ({"labels": 1}, [-np.inf, 0, -np.inf])]:
        _, (probabilities,) = reference.compute_posteriors(circuit, [np.full(3, np.nan)], logs)
        draws = fc.sample(circuit, 5000, key=KEY, **options)
        assert reference.compute_chi_squared_p_value(draws, states, probabilities) > 1e-3
    for options in [{"labels": 3}, {"prior": [1, 1]}, {"prior": [1, -1, 1]}, {"labels": [0, 1]}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            fc.moments(circuit, rows, **options)


@pytest.mark.parametrize("graph", [fc.quad_tree((6, 6)), fc.linear_tree(40)], ids=["tiles", "loop"])
def test_queries_are_exact_with_patches_and_loops(graph, monkeypatch):
    monkeypatch.setattr("fnlib.circuits._model.tiling._MAX_RESIDUAL_BYTES", 0)
    circuit = build_circuit(graph, fc.Categorical(2), units=3)
    row = create_random_rows(circuit, 1, np.random.default_rng(0))[0]
    missing = [0, 1, 7, 20, 35]
    states = np.tile(row, (32, 1))
    states[:, missing] = np.indices((2,) * 5).reshape(5, -1).T
    posterior = special.softmax(reference.evaluate(circuit, states))
    row[missing] = np.nan
    rows = np.tile(row, (6000, 1))

    assert_allclose(fc.marginals(circuit, rows)[-1, :, 1], posterior @ states, atol=1e-5)
    draws = fc.sample_conditional(circuit, rows, key=KEY)
    assert reference.compute_chi_squared_p_value(draws, states, posterior) > 1e-3


def test_sample_depends_only_on_key_and_row_index():
    graph = fc.quad_graph((2, 2))
    draws = fc.sample(build_circuit(graph), 300, key=KEY)
    assert_array_equal(fc.sample(build_circuit(graph, fold=False), 50, key=KEY), draws[:50])
    assert_array_equal(
        jax.jit(lambda c, k: fc.sample(c, 300, key=k))(build_circuit(graph), KEY), draws
    )
    assert (fc.sample(build_circuit(graph), 300, key=jax.random.key(1)) != draws).mean() > 0.3


def test_samples_do_not_depend_on_earlier_executables():
    for unit_count in (2, 11):
        circuit = build_circuit(fc.linear_tree(2), fc.Categorical(3), units=unit_count)
        states, (probabilities,) = reference.compute_posteriors(circuit, [np.full(2, np.nan)])
        draws = fc.sample(circuit, 20_000, key=KEY)
        assert reference.compute_chi_squared_p_value(draws, states, probabilities) > 1e-3


def test_results_have_the_shape_of_the_data():
    images = np.full((3, 5, 2, 2), np.nan)
    assert fc.mpe(SMALL, images).shape == fc.moments(SMALL, images).mean.shape == images.shape
    assert fc.marginals(SMALL, images).shape == (3, 5, 4, 3)
    assert fc.sample(SMALL, 0, key=KEY).shape == fc.impute(SMALL, np.zeros((0, 4))).shape == (0, 4)


def test_named_columns_need_no_pandas(monkeypatch):
    circuit = dataclasses.replace(SMALL, columns=tuple("abcd"))
    frame = fc.sample(circuit, 5, key=KEY)
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert_array_equal(fc.sample(circuit, 5, key=KEY), frame)


def test_impossible_or_invalid_evidence_raises_or_gives_nan():
    weights = SMALL.node_weights()
    weights[0] = {"logits": np.tile([[0], [0], [-np.inf]], 3)}
    circuit = SMALL.with_node_weights(weights)
    rows = np.array([[0, np.nan, 0, 0], [2, np.nan, 0, 0], [0.5, np.nan, 0, 0]])
    for query in (fc.marginals, fc.mpe):
        with pytest.raises(ValueError, match="Row 1 has probability zero"):
            query(circuit, rows[:2])
    marginals, best = jax.jit(lambda x: (fc.marginals(circuit, x), fc.mpe(circuit, x)))(rows)
    assert np.isnan(marginals).all((1, 2)).tolist() == [False, True, True]
    assert (best == -1).all(1).tolist() == [False, True, True]
    assert not (fc.sample(circuit, 2000, key=KEY)[:, 0] == 2).any()


def test_log_prob_is_exact_with_zero_weight_on_largest_unit():
    # Two chains that never meet. One falls 350 nats behind, and then is the only possible one.
    circuit = fc.hidden_markov(30, fc.Categorical(2), units=2, key=KEY)
    weights = circuit.node_weights()
    for node, arrays in zip(circuit.plan.network.nodes, weights, strict=True):
        if node.signature.units == 2 and node.inputs:
            arrays["weight"] = np.array([[0, -np.inf], [-np.inf, 0]])
        elif not node.inputs:
            arrays["logits"] = np.array([[0, -12], [-np.inf, 0]])
    circuit = circuit.with_node_weights(weights)
    x = np.eye(30)[:1]
    expected = reference.evaluate(circuit, x)
    assert -400 < expected < -300
    assert_allclose(fc.log_prob(circuit, x), expected, rtol=1e-6)
    assert_allclose(jax.jit(fc.log_prob)(circuit, x), expected, rtol=1e-6)
    sharp = jax.tree.map(lambda array: 200 * array, SMALL)
    states = reference.enumerate_states(sharp)
    assert_allclose(fc.log_prob(sharp, states), reference.evaluate(sharp, states), 1e-5, 1e-3)


@pytest.mark.parametrize("count", [1, 5, 300])
def test_sample_index_inverts_cumulative_sum(count):
    rng = np.random.default_rng(count)
    mass = rng.random(count) * (rng.random(count) < 0.7) + np.eye(count)[count // 2]
    levels = np.append(rng.random(500), [0, 1 - 2**-24])
    expected = np.searchsorted(np.cumsum(mass), levels * mass.sum(), "right")
    actual = jax.jit(sample_index)(np.tile(mass, (len(levels), 1)), levels)
    assert np.mean(actual == expected) > 0.99 and mass[actual].all()
    draws = jax.jit(sample_from_columns)(mass[:, None], np.zeros(9000, int), rng.random((2, 9000)))
    states = np.arange(count)[:, None]
    assert (
        count == 1
        or reference.compute_chi_squared_p_value(draws[:, None], states, mass / mass.sum()) > 1e-3
    )


def test_sample_memory_is_linear_in_node_count():
    circuit = build_circuit(fc.quad_tree((16, 16)), fc.Bernoulli(), units=8)
    compiled = jax.jit(lambda c, k: fc.sample(c, 1000, key=k)).lower(circuit, KEY).compile()
    assert working_memory(compiled) < 8 * len(circuit.plan.network.nodes) * 8 * 1000 * 4


def test_oversized_result_is_rejected():
    with pytest.raises(ValueError, match="Query fewer"):
        fc.sample(SMALL, 10**13, key=KEY)


def test_marginal_and_conditional_have_equal_gradients():
    def compute_both(circuit):
        conditional = fc.conditional_log_prob(circuit, [1, 2], given=[1, 0])
        return jnp.stack([fc.marginals(circuit, [1, None])[1, 2], jnp.exp(conditional)])

    for leaf in jax.tree.leaves(
        jax.jit(jax.jacrev(compute_both))(build_circuit(fc.linear_tree(2), units=2))
    ):
        assert leaf.any()
        assert_allclose(*leaf, atol=1e-6)


def test_posterior_means_have_gradients():
    circuit = build_circuit(fc.linear_tree(2), fc.Gaussian())

    def mean(x):
        return fc.moments(circuit, jnp.stack([x, jnp.nan])).mean[1]

    slope, low, high = jax.jit(lambda: (jax.grad(mean)(0.3), mean(0.29), mean(0.31)))()
    assert_allclose(slope, (high - low) / 0.02, atol=1e-3)
