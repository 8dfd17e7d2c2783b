"""Deep trees, in both drivers of the tree pass."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import fnlib.circuits as fc
from fnlib.circuits._model import tree_pass
from tests.circuits import reference

KEY = jax.random.key(0)


def create_deep_tree(rng, variable_count=48):
    """Return a tree with uneven arity, in which nodes have zero, one or two leaves of their own."""
    regions, roots = [], []

    def add_region(region):
        regions.append(region)
        return len(regions) - 1

    variables = list(range(variable_count))
    while variables:
        leaf_count = rng.integers(0 if len(roots) > 1 else 1, 3)
        parts = [add_region(fc.Region((variables.pop(),))) for _ in variables[:leaf_count]]
        child_count = min(len(roots), rng.choice([0, 1, 1, 1, 2, 3])) if leaf_count else 2
        parts += [roots.pop() for _ in range(child_count)]
        roots.append(add_region(fc.Region(partitions=(tuple(parts),))))
    add_region(fc.Region(partitions=(tuple(roots),)))
    return fc.RegionGraph((variable_count,), tuple(regions))


@pytest.fixture(params=["loop", "levels"])
def tree(request, monkeypatch):
    monkeypatch.setattr(tree_pass, "should_unroll", lambda _: request.param == "levels")
    rng = np.random.default_rng(1)
    graph = create_deep_tree(rng)
    inputs = reference.cycle_families(graph, [fc.Categorical(3), fc.Gaussian(), fc.Categorical(5)])
    # Distinct unit counts keep the drivers from sharing a compiled program.
    circuit = reference.build_circuit(graph, inputs, fc.CPTransposed(), units=len(request.param))
    recurrences = [getattr(stage, "recurrence", None) for stage in circuit.plan.stages]
    assert any(recurrence and tree_pass.is_forest(recurrence) for recurrence in recurrences)
    return circuit, reference.create_random_rows(circuit, 9, rng, missing=0.2)


def fit_once(circuit, x, optimizer, **options):
    return fc.fit(
        circuit, x, optimizer=optimizer, batch_size=None, progress=False, key=KEY, **options
    )


@pytest.mark.optimized
def test_flow_pass_gradient_matches_float64_differences(tree):
    circuit, x = tree
    fitted = fit_once(circuit, x, optax.sgd(1.0))
    assert_allclose(fitted.history[0].train, reference.evaluate(circuit, x).mean(), rtol=1e-6)
    gradient = jax.tree.map(np.subtract, fitted.circuit, circuit)
    for seed in range(3):
        direction = reference.create_direction(circuit, np.random.default_rng(seed))
        slope = reference.compute_inner_product(gradient, direction)
        assert_allclose(slope, reference.compute_slope(circuit, direction, x), atol=1e-4)


def test_em_step_in_bfloat16_is_close_to_float32(tree):
    circuit, x = tree
    full, half = (fit_once(circuit, x, fc.EM(0.5), compute_dtype=d) for d in (None, "bfloat16"))
    expected = reference.evaluate(full.circuit, x)
    assert expected.mean() > full.history[0].train
    assert half.circuit.dtype == np.float32
    assert 0 < np.abs(reference.evaluate(half.circuit, x) / expected - 1).max() < 5e-3


def test_forward_mode_derivative_matches_float64_differences():
    rng = np.random.default_rng(1)
    circuit = reference.build_circuit(create_deep_tree(rng), fc.Categorical(3), fc.CPTransposed())
    x, direction = (
        reference.create_random_rows(circuit, 4, rng),
        reference.create_direction(circuit, rng),
    )
    tangent = jax.tree.map(np.float32, direction)
    _, slope = jax.jvp(lambda circuit: fc.log_prob(circuit, x).mean(), (circuit,), (tangent,))
    assert_allclose(slope, reference.compute_slope(circuit, direction, x), atol=1e-4)
