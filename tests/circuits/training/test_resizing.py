"""Pruning and growing, by their effect on the distribution."""

import jax
import numpy as np
import pytest

import fnlib.circuits as fc

KEY = jax.random.key(0)
OUTCOMES = np.indices((2, 2, 2)).reshape(3, -1).T
GRAPH = fc.region_graph({(0, 1, 2): [[(0,), (1, 2)], [(0, 1), (2,)]], (1, 2): [[(1,), (2,)]]})


def enumerate_outputs(circuit):
    """Return the probability of each of `OUTCOMES`, computed node by node in NumPy."""
    network, values = circuit.plan.network, []
    for node, logits in zip(network.nodes, circuit.node_weights(), strict=True):
        weights = {name: np.exp(a) / np.exp(a).sum(-2, keepdims=True) for name, a in logits.items()}
        x = np.array([values[index] for index in node.inputs])
        match network.operations[node.signature.operation]:
            case fc.Categorical():
                values.append(weights["logits"][OUTCOMES[:, node.variable]])
            case fc.Product():
                values.append(x.prod(0))
            case fc.Mixing():
                values.append((x * weights["weight"][:, None]).sum(0))
            case fc.CP():
                product = (x @ weights["weight"]).prod(0)
                values.append(product @ weights["up"] if "up" in weights else product)
            case fc.Tucker():
                values.append((x[0, :, :, None] * x[1, :, None]).reshape(8, -1) @ weights["weight"])
            case _:
                values.append(x.prod(0) @ weights["weight"])
    return values[-1]


@pytest.mark.parametrize("layer", [fc.CP(), fc.CP(2), fc.CPTransposed(), fc.Tucker()], ids=repr)
def test_growing_without_noise_preserves_the_distribution(layer):
    circuit = fc.build(GRAPH, fc.Categorical(2), layer, units=2, key=KEY)
    grown = fc.grow_circuit(circuit, OUTCOMES, units=5, noise=0, key=KEY)
    expected = fc.build(GRAPH, fc.Categorical(2), layer, units=5, key=KEY)
    assert grown.parameter_count == expected.parameter_count
    np.testing.assert_allclose(enumerate_outputs(grown), enumerate_outputs(circuit), rtol=1e-5)


def create_hmm():
    """Return a model that never emits 2 from its states 0 and 2, and nothing else from state 1."""
    return fc.replace_hmm_arrays(
        fc.build_hmm(fc.Categorical(3), units=3, key=KEY),
        [0.2, 0.5, 0.3],
        [[0.3, 0.6, 0.1], [0.1, 0.8, 0.1], [0.1, 0.5, 0.4]],
        [[0.9, 0.1, 0], [0, 0, 1], [0.2, 0.8, 0]],
    )


def test_pruning_removes_the_state_that_the_data_does_not_use():
    initial, transition, emissions = fc.get_hmm_arrays(
        fc.prune_circuit(create_hmm(), OUTCOMES, units=2)
    )
    np.testing.assert_allclose(initial, [0.4, 0.6], rtol=1e-5)
    np.testing.assert_allclose(transition, [[0.75, 0.25], [0.2, 0.8]], rtol=1e-5)
    np.testing.assert_allclose(emissions, [[0.9, 0.1, 0], [0.2, 0.8, 0]], rtol=1e-5)


def test_growing_splits_the_busiest_state_into_distinct_copies():
    grown = fc.grow_circuit(create_hmm(), np.ones_like(OUTCOMES), units=4, key=KEY)
    emissions = fc.get_hmm_arrays(grown).emissions
    np.testing.assert_allclose(emissions[:2], [[0.9, 0.1, 0], [0, 0, 1]], rtol=1e-5)
    np.testing.assert_allclose(emissions[2:], [[0.2, 0.8, 0]] * 2, atol=0.2)
    assert abs(emissions[2, 0] - emissions[3, 0]) > 1e-3


def test_resizing_rejects_monarch_layers():
    circuit = fc.build(GRAPH, fc.Categorical(2), fc.Monarch(), units=4, key=KEY)
    with pytest.raises(ValueError, match=r"whose units can be removed, got Monarch\(\)"):
        fc.prune_circuit(circuit, OUTCOMES, units=2)
