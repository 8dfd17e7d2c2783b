"""Results stay exact where scaled probabilities underflow."""

import itertools

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fnlib.circuits as fc
from fnlib.circuits._training import trainer
from tests.circuits import reference
from tests.circuits.reference import SharedCP, build_circuit, create_random_graph

KEY = jax.random.key(0)
LAYERS = [fc.CP(), fc.CP(rank=2), fc.CPTransposed(), fc.Tucker(), SharedCP()]


def spread_logits(circuit, spread, rng):
    """Edit the arrays directly, so that no fnlib function sees the change."""
    return jax.tree.map(lambda a: np.float32(rng.uniform(-spread, 0, a.shape)), circuit)


def create_disagreeing_circuit(repeats=1):
    """Return a circuit in which the children of the row (0, 1) prefer different units."""
    circuit = build_circuit(
        fc.linear_tree(2), fc.Categorical(2), fc.CPTransposed(), units=2 * repeats
    )
    table = {"logits": np.tile([[0, -70.0], [-70, 0]], repeats)}
    return circuit.with_node_weights(
        [table, table, {"weight": np.tile([[0], [1.0]], (repeats, 1))}]
    )


def compute_mean_log_prob(circuit, x):
    return fc.log_prob(circuit, x).mean()


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_log_prob_matches_enumeration_at_any_logit_spread(layer):
    rng = np.random.default_rng(0)
    initial = build_circuit(create_random_graph(4, rng), fc.Categorical(2), layer)
    states = reference.enumerate_states(initial)
    rows = np.where(rng.random(states.shape) < 0.2, np.nan, states)
    jitted = jax.jit(fc.log_prob)
    for spread in (1, 20, 40, 60, 80, 100, 200, 500):
        dense = spread_logits(initial, spread, rng)
        for circuit in (dense, reference.zero_random_weights(dense, rng)):
            joint = reference.evaluate(circuit, states)
            expected = [special.logsumexp(joint[reference.match_states(states, r)]) for r in rows]
            for query in (fc.log_prob, jitted):
                assert_allclose(query(circuit, rows), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("layer", [fc.CP(), fc.CPTransposed()], ids=repr)
def test_gradients_and_marginals_match_float64_at_any_logit_spread(layer):
    rng = np.random.default_rng(1)
    initial = build_circuit(fc.quad_graph((2, 2)), fc.Categorical(2), layer)
    x = reference.create_random_rows(initial, 6, rng, missing=0.3)
    compute_gradient = jax.jit(jax.grad(compute_mean_log_prob))
    for spread in (1, 40, 100, 500):
        circuit = spread_logits(initial, spread, rng)
        direction = reference.create_direction(circuit, rng)
        slope = reference.compute_inner_product(compute_gradient(circuit, x), direction)
        assert_allclose(slope, reference.compute_slope(circuit, direction, x), atol=1e-3)

        states = reference.enumerate_states(circuit)
        is_completion = np.array([reference.match_states(states, row) for row in x])
        joint = np.where(is_completion, reference.evaluate(circuit, states), -np.inf)
        expected = special.softmax(joint, 1) @ states
        assert_allclose(fc.marginals(circuit, x)[..., 1], expected, atol=1e-3)


def test_constant_added_to_logits_changes_neither_value_nor_gradient():
    circuit = build_circuit(fc.linear_tree(2), fc.Categorical(3), fc.CPTransposed())
    x = np.array([[np.nan, 1], [np.nan, 2]])
    differentiate = jax.jit(jax.value_and_grad(compute_mean_log_prob))
    expected = jax.tree.leaves(differentiate(circuit, x))
    for node, offset in itertools.product((0, 1), (-200, -85, -60, 80, 88, 200)):
        weights = circuit.node_weights()
        weights[node] = {"logits": weights[node]["logits"] + offset}
        actual = jax.tree.leaves(differentiate(circuit.with_node_weights(weights), x))
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), actual, expected)


@pytest.mark.optimized
@pytest.mark.parametrize("compute_dtype", ["float32", "bfloat16"])
def test_log_prob_is_exact_when_children_disagree(compute_dtype):
    circuit, x = create_disagreeing_circuit(), np.array([[0, 1], [1, 1]])

    def query(circuit, x):
        return fc.log_prob(circuit, x, compute_dtype=compute_dtype)

    for transformed in (query, jax.jit(query), jax.vmap(query, (None, 0))):
        assert_allclose(transformed(circuit, x), reference.evaluate(circuit, x), atol=1e-5)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivative_is_exact_with_and_without_underflow(outer):
    circuit = create_disagreeing_circuit()
    direction = reference.create_direction(circuit, np.random.default_rng(0))

    def move(offset):
        return jax.tree.map(lambda a, d: np.float64(a) + offset * d, circuit, direction)

    curvature = jax.jit(outer(jax.grad(lambda offset, x: compute_mean_log_prob(move(offset), x))))
    for x in np.array([[[0, 1]], [[1, 1]]]):
        low, middle, high = (reference.evaluate(move(h), x).mean() for h in (-1e-3, 0, 1e-3))
        assert_allclose(curvature(0.0, x), (high - 2 * middle + low) / 1e-6, atol=1e-4)


@pytest.mark.parametrize("loops_on_device", [True, False])
def test_fit_repeats_only_the_batches_that_underflow(loops_on_device, monkeypatch):
    monkeypatch.setattr(trainer, "should_loop_on_device", lambda: loops_on_device)
    circuit = create_disagreeing_circuit()
    x = np.array([[0, 0], [1, 1], [0, 1], [1, 1], [1, 0], [0, 1], [0, 0]])
    options = {"batch_size": 1, "shuffle": False, "progress": False, "key": KEY}
    fitted = fc.fit(circuit, x, optimizer=optax.sgd(0.5), **options)

    expected, values = circuit, []
    compute_gradient = eqx.filter_jit(jax.grad(compute_mean_log_prob))
    for row in x[:, None]:
        values.append(reference.evaluate(expected, row))
        expected = jax.tree.map(lambda a, g: a + 0.5 * g, expected, compute_gradient(expected, row))
    assert_allclose(fitted.history[0].train, np.mean(values), rtol=1e-5)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), fitted.circuit, expected)


def test_em_counts_a_row_that_only_a_tiny_weight_explains():
    circuit = build_circuit(fc.linear_tree(1), fc.Categorical(2), units=2)
    table, prior = {"logits": [[0, -500.0], [-500, 0]]}, {"weight": [[0], [-200.0]]}
    circuit, x = circuit.with_node_weights([table, prior]), np.array([[0], [1], [1], [1]])
    fitted = fc.fit(
        circuit, x, optimizer=fc.EM(smoothing=0), batch_size=None, progress=False, key=KEY
    )
    assert_allclose(fitted.history[0].train, -150, rtol=1e-6)
    prior = special.softmax(fitted.circuit.node_weights()[1]["weight"][:, 0])
    assert_allclose(prior, [0.25, 0.75], rtol=1e-5)


def test_gradient_under_jit_is_exact_in_the_middle_tier():
    circuit, x = create_disagreeing_circuit(repeats=5), np.array([[0, 1], [1, 1]])
    direction = reference.create_direction(circuit, np.random.default_rng(0))
    gradient = jax.jit(jax.grad(compute_mean_log_prob))(circuit, x)
    slope = reference.compute_inner_product(gradient, direction)
    assert_allclose(slope, reference.compute_slope(circuit, direction, x), atol=1e-4)


def test_underflow_does_not_trigger_debug_nans():
    circuit, x = create_disagreeing_circuit(), np.array([[0, 1]])
    with jax.debug_nans(True):
        assert_allclose(fc.log_prob(circuit, x), reference.evaluate(circuit, x), atol=1e-5)


def test_compute_dtype_rejects_float16():
    with pytest.raises(ValueError, match="`compute_dtype` must be"):
        fc.log_prob(create_disagreeing_circuit(), [0, 0], compute_dtype="float16")
