import dataclasses
import itertools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import fnlib.circuits as fc
from fnlib.circuits._algebra.log_weights import multiply_log_matrices
from fnlib.circuits._data.classes import adopt_classes
from tests.circuits import reference
from tests.circuits.reference import (
    DISCRETE,
    SharedCP,
    build_circuit,
    create_random_graph,
    create_random_rows,
    cycle_families,
)

KEY = jax.random.key(0)
LAYERS = [fc.CP(), fc.CP(rank=2), fc.CPTransposed(), fc.Tucker(), fc.Product()]
SPLITS = [(0, 1, 2, 3, 4), [(0, 3), (1,), (2, 4)]], [(2, 4), [(2,), (4,)]]
TREE = fc.region_graph({scope: [parts] for scope, parts in SPLITS})
MIRRORED = fc.region_graph({scope: [parts[::-1], parts] for scope, parts in SPLITS})


@pytest.mark.parametrize(("left", "right"), list(itertools.product(LAYERS, repeat=2)), ids=repr)
def test_product_matches_enumeration(left, right):
    first, second = (
        build_circuit(TREE, cycle_families(TREE), left),
        build_circuit(MIRRORED, cycle_families(TREE), right, 2, seed=1),
    )
    states = reference.enumerate_states(first)
    expected = reference.evaluate(first, states) + reference.evaluate(second, states)
    for pair in [(first, second), (second, first)]:
        product, log_scale = fc.multiply(*pair)
        assert_allclose(log_scale, logsumexp(expected), rtol=1e-5)
        assert_allclose(reference.evaluate(product, states) + log_scale, expected, rtol=1e-5)


def test_product_with_gaussians_and_outputs_can_be_saved(tmp_path):
    inputs = cycle_families(TREE, [fc.Gaussian(), fc.Bernoulli()])
    first = build_circuit(MIRRORED, inputs, fc.CP(), 2, outputs=2)
    second = build_circuit(MIRRORED, inputs, fc.CPTransposed(), seed=1)
    product, log_scale = fc.multiply(first, second)
    fc.save(tmp_path / "product", product)
    x = create_random_rows(first, 5, np.random.default_rng(0))
    expected = reference.evaluate(first, x) + reference.evaluate(second, x)[:, None]
    assert_allclose(fc.log_prob(fc.load(tmp_path / "product"), x) + log_scale, expected, rtol=1e-5)


def test_multiply_error_names_incompatibility():
    chain = build_circuit(fc.linear_tree(3))
    for other, message in [
        (
            build_circuit(fc.linear_tree(3, order=[0, 2, 1])),
            r"region \{0, 1, 2\} into \{0, 1\} \{2\}",
        ),
        (build_circuit(fc.linear_tree(3), fc.Gaussian()), "Variable 0 is"),
        (dataclasses.replace(chain, levels=((-1, 0, 1), None, None)), "has the categories"),
        (build_circuit(fc.linear_tree(4)), "3 and 4 variables"),
        (build_circuit(fc.linear_tree(3), layer=SharedCP()), "got SharedCP"),
    ]:
        with pytest.raises(ValueError, match=message):
            fc.multiply(chain, other)
    wide = build_circuit(fc.linear_tree(3), units=1000)
    with pytest.raises(ValueError, match="This product requires"):
        fc.multiply(wide, wide)


@pytest.mark.parametrize("seed", range(20))
def test_integral_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    graph = create_random_graph(5, rng)
    circuit = build_circuit(
        graph, cycle_families(graph), LAYERS[seed % 5], units=2, outputs=1 + seed % 2
    )
    removed = tuple(rng.choice(5, rng.integers(5), replace=False))
    joint = reference.evaluate(circuit, reference.enumerate_states(circuit))
    expected = logsumexp(joint.reshape(*circuit.plan.network.state_counts, -1), removed)
    marginal = fc.integrate(circuit, removed)
    actual = reference.evaluate(marginal, reference.enumerate_states(marginal))
    assert_allclose(actual.ravel(), expected.ravel(), atol=1e-5)


def test_results_on_deep_chain_have_few_stages():
    chain, rng = (
        build_circuit(fc.linear_tree(300), fc.Bernoulli(), units=2),
        np.random.default_rng(0),
    )
    removed = rng.random(300) < 0.5
    marginal, x = fc.integrate(chain, removed), create_random_rows(chain, 3, rng)
    assert max(len(c.plan.stages) for c in (marginal, fc.multiply(chain, chain).circuit)) < 8
    expected = reference.evaluate(chain, np.where(removed, np.nan, x))
    assert_allclose(fc.log_prob(marginal, x[:, ~removed]), expected, rtol=1e-5)


def test_integrate_selects_variables_by_name():
    circuit = build_circuit(fc.linear_tree(3), dict(zip("abc", DISCRETE, strict=False)))
    assert fc.integrate(circuit, "b").columns == ("a", "c")
    for variables, message in [
        (["z"], "no variable 'z'"),
        ([3], "no variable 3"),
        ([0, 0, 1], "True and False"),
        (range(3), "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            fc.integrate(circuit, variables)


@pytest.mark.parametrize("layer", LAYERS[:4], ids=repr)
def test_squared_circuit_sums_to_one(layer):
    rng = np.random.default_rng(0)
    monotone = build_circuit(TREE, cycle_families(TREE), layer, units=2)
    signed = jax.tree.map(lambda a: np.float32(rng.normal(size=a.shape)), fc.square(monotone))
    states, partial = (
        reference.enumerate_states(monotone),
        create_random_rows(monotone, 9, rng, missing=0.5),
    )
    completions = np.array([reference.match_states(states, row) for row in [*states, *partial]])
    for circuit, values in [
        (fc.square(monotone), np.exp(reference.evaluate(monotone, states))),
        (signed, reference.evaluate(signed, states, reference.Signed())),
    ]:
        expected = completions @ values**2 / (values**2).sum()
        actual = np.exp(fc.log_prob(circuit, np.concatenate([states, partial])))
        assert_allclose(actual, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_squared_circuit_fits_ring_better_than_monotone(tmp_path):
    rng = np.random.default_rng(0)
    angle, radius = rng.uniform(0, 2 * np.pi, 2000), rng.normal(1.5, 0.15, 2000)
    train, test = np.split(radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1), 2)
    monotone = build_circuit(fc.linear_tree(2), fc.Gaussian(), fc.CP(), units=4, seed=1)
    monotone, squared = (
        fc.fit(c, train, optimizer=optax.adam(0.03), epochs=150, key=KEY, progress=False).circuit
        for c in (monotone, fc.square(monotone))
    )
    fc.save(tmp_path / "squared", squared)
    squared = fc.load(tmp_path / "squared")

    assert squared.parameter_count == monotone.parameter_count
    assert min(weights["weight"].min() for weights in squared.node_weights()[2:]) < 0
    assert fc.log_prob(squared, test).mean() > fc.log_prob(monotone, test).mean() + 0.05
    grid = np.stack(np.meshgrid(*[np.linspace(-6, 6, 241)] * 2), -1)
    assert_allclose(np.exp(fc.log_prob(squared, grid)).sum() * 0.05**2, 1, rtol=1e-3)


def test_unsupported_operations_on_squared_circuit_raise():
    with pytest.raises(ValueError, match=r"region \{0, 1, 2, 3\} has 2"):
        fc.square(build_circuit(fc.quad_graph((2, 2))))
    squared, x = fc.square(build_circuit(fc.linear_tree(2))), np.zeros((1, 2))
    for call in [
        lambda: fc.mpe(squared, x),
        lambda: fc.marginals(squared, x),
        lambda: fc.sample(squared, 1, key=KEY),
        lambda: fc.fit(squared, x, optimizer=fc.EM(), key=KEY),
    ]:
        with pytest.raises(ValueError, match="is a squared circuit"):
            call()


@pytest.mark.optimized
@pytest.mark.parametrize("layer", [fc.CP(), fc.Tucker()], ids=repr)
def test_squared_circuit_is_exact_for_distant_units_and_tiny_weights(layer):
    rng = np.random.default_rng(0)
    circuit = build_circuit(fc.linear_tree(3), fc.Gaussian(), layer, units=2)
    complete = 15.0 * np.array(list(itertools.product((0, 1), repeat=3)))
    incomplete = np.where(np.arange(3) == 1, np.nan, complete)
    # The squared density is a sum of Gaussians, for which the trapezoidal rule converges quickly.
    grid = np.arange(-6, 21.1, 0.5)
    completions = np.where(np.isnan(incomplete[:, None]), grid[:, None], incomplete[:, None])
    volume = np.stack(np.meshgrid(grid, grid, grid), -1).reshape(-1, 3)
    compute_gradient = jax.jit(jax.grad(lambda circuit, x: fc.log_prob(circuit, x).sum()))
    for small_logit in [-40.0, -80.0, -np.inf]:
        weights = circuit.node_weights()
        for arrays in weights:
            if "mean" in arrays:
                arrays.update(mean=np.array([0.0, 15.0]), log_scale=np.zeros(2))
            else:
                logits = arrays["weight"] + rng.normal(size=arrays["weight"].shape)
                is_largest = logits == logits.max(-2, keepdims=True)
                arrays["weight"] = np.where(is_largest, 0, small_logit)
        monotone = circuit.with_node_weights(weights)
        log_normalizer = logsumexp(2 * reference.evaluate(monotone, volume)) + 3 * np.log(0.5)
        marginals = [logsumexp(2 * reference.evaluate(monotone, x)) for x in completions]
        expected = [*2 * reference.evaluate(monotone, complete), *marginals + np.log(0.5)]
        squared, rows = fc.square(monotone), np.concatenate([complete, incomplete])

        actual = fc.log_prob(squared, rows)

        assert_allclose(actual, expected - log_normalizer, rtol=1e-5, atol=1e-4)
        assert np.array_equal(fc.log_prob(squared, np.tile(complete, (2, 1)))[:8], actual[:8])
        if isinstance(layer, fc.CP):
            gradient = compute_gradient(squared, rows)
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_product_weighs_class_prior_by_evidence():
    first = dataclasses.replace(build_circuit(TREE, outputs=2), class_prior=(0.9, 0.1))
    second, states = build_circuit(TREE, seed=1), reference.enumerate_states(first)
    joint = reference.evaluate(first, states) + np.log(first.class_prior)
    log_masses = logsumexp(joint + reference.evaluate(second, states)[:, None], 0)
    expected = np.exp(log_masses - logsumexp(log_masses))
    for pair in [(first, second), (second, first)]:
        assert_allclose(fc.multiply(*pair).circuit.class_prior, expected, rtol=1e-5)
    assert fc.integrate(first, [0]).class_prior == first.class_prior


def test_log_matrix_product_does_not_underflow():
    rng = np.random.default_rng(0)
    left, right = rng.choice([0, -500, -900, -np.inf], (2, 6, 6), p=[0.1, 0.3, 0.2, 0.4])
    with np.errstate(divide="ignore"):
        expected = logsumexp(left[:, :, None] + right, 1)
    assert (np.isfinite(expected) & (expected < -800)).any()
    assert_allclose(multiply_log_matrices(left, right), expected, atol=1e-12)


def test_product_keeps_class_labels_only_if_they_name_its_outputs():
    labeled = adopt_classes(build_circuit(TREE, outputs=2), ["a", "b"])
    named = build_circuit(TREE, dict.fromkeys("vwxyz", fc.Categorical(3)))
    assert fc.multiply(named, labeled).circuit.schema.classes == ("a", "b")
    assert fc.multiply(labeled, labeled).circuit.schema is None
