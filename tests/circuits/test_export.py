"""Every query and training step lowers for accelerators."""

import jax
import numpy as np
import optax
import pytest

import fnlib.circuits as fc
from fnlib.circuits._model.fallback import create_tiers
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.circuits._training.em import EMRule
from fnlib.circuits._training.gradient import GradientRule
from fnlib.circuits._training.steps import Batch, Cursor, Objective, create_initial_state, take_step
from tests.circuits.reference import DISCRETE, build_circuit, cycle_families

KEY = jax.random.key(0)


def queries(circuit, x):
    plain = [fc.log_prob, fc.marginals, fc.moments, fc.impute, fc.mpe, fc.class_log_posterior]
    return (
        [query(circuit, x) for query in plain],
        fc.conditional_log_prob(circuit, x, given=x > 0),
        fc.sample_conditional(circuit, x, key=KEY),
        fc.sample(circuit, 3, key=KEY),
        fc.evaluate(circuit, x, fc.Signed()),
    )


def steps(circuit, x):
    batch = Batch(x[None], np.zeros((1, len(x)), np.int32))
    rules = EMRule(fc.EM(), 10, 5, circuit), GradientRule(optax.adam(0.1), circuit, circuit)
    cursor, results = Cursor(np.int32(0), np.bool_(False), np.zeros(1, np.float32)), []
    for rule in rules:
        tier = create_tiers(circuit, fc.SumProduct(), is_counting=rule.is_counting)[0]
        state, objective = create_initial_state(rule, circuit), Objective(tier, MemoryBudget())
        results.append(take_step(rule, state, objective, batch, cursor))
    return results


GRAPH = fc.quad_graph((2, 2))
CASES = {
    "queries": (
        queries,
        lambda: build_circuit(GRAPH, cycle_families(GRAPH, [fc.Gaussian(), *DISCRETE])),
    ),
    "steps": (steps, lambda: build_circuit(fc.linear_tree(20), layer=fc.Tucker())),
    "squared": (fc.log_prob, lambda: fc.square(build_circuit(fc.linear_tree(2)))),
}


@pytest.mark.parametrize("name", CASES)
def test_circuit_function_lowers_for_cuda_and_tpu(name):
    function, circuit = CASES[name][0], CASES[name][1]()
    leaves, tree = jax.tree.flatten(circuit)
    flat = jax.jit(lambda leaves, x: jax.tree.leaves(function(tree.unflatten(leaves), x)))
    x = np.zeros((5, circuit.graph.variables), np.float32)
    exported = jax.export.export(flat, platforms=("cuda", "tpu"))(leaves, x)
    assert exported.platforms == ("cuda", "tpu")
    assert "callback" not in exported.mlir_module()
