"""The `state_dict` of a circuit."""

import copy
import dataclasses

import equinox as eqx
import jax
import pytest
import safetensors.torch
import torch
from fnlib_torch import Circuit, to_torch
from torch.testing import assert_close

import fnlib.circuits as fc
from tests.adapters.wrappers.format_1 import write_fixtures as fixtures

pytestmark = pytest.mark.usefixtures("disable_optimizations")

MISSING_ROW = torch.full((2,), torch.nan)


def create_classifier(class_prior=None, variable_count=2):
    graph, key = fc.linear_tree(variable_count), jax.random.key(0)
    circuit = fc.build(graph, fc.Bernoulli(), fc.CP(), units=2, outputs=2, key=key)
    return Circuit(dataclasses.replace(circuit, class_prior=class_prior))


def test_class_prior_survives_safetensors():
    source = torch.nn.Sequential(create_classifier((0.9, 0.1)))
    torch.nn.init.zeros_(next(source.parameters()))
    circuit = create_classifier()
    initial_state, bound = copy.deepcopy(circuit.state_dict()), circuit.bind(fc.class_log_posterior)
    compiled = torch.compile(circuit.class_log_posterior, backend="eager", fullgraph=True)
    queries = circuit.class_log_posterior, bound, compiled
    assert_close([query(MISSING_ROW).exp() for query in queries], [torch.tensor([0.5, 0.5])] * 3)

    state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
    torch.nn.Sequential(circuit).load_state_dict(state)
    assert_close(circuit.state_dict(), source[0].state_dict())
    assert_close([query(MISSING_ROW).exp() for query in queries], [torch.tensor([0.9, 0.1])] * 3)
    assert circuit.to_equinox().class_prior == (0.9, 0.1)

    circuit.load_state_dict(initial_state)
    assert circuit.to_equinox().class_prior is None


def test_missing_or_invalid_class_prior_is_reported():
    circuit = create_classifier((0.9, 0.1))
    parameters = dict(circuit.named_parameters())
    assert circuit.load_state_dict(parameters, strict=False).missing_keys == ["class_prior"]
    for prior in torch.ones(3), torch.zeros(2), torch.tensor([1, torch.nan]):
        with pytest.raises(ValueError, match="class_prior in state_dict"):
            circuit.load_state_dict(parameters | {"class_prior": prior})
    assert circuit.to_equinox().class_prior == (0.9, 0.1)


def test_state_dict_with_other_fold_order_is_rejected():
    with pytest.raises(ValueError, match="order the parameters differently"):
        create_classifier().load_state_dict(create_classifier(variable_count=3).state_dict())


def test_parameters_are_indexed_like_the_weights_of_the_circuit():
    circuit = fixtures.build_circuit("mixing")
    for actual, expected in zip(Circuit(circuit).weights, circuit.weights, strict=True):
        assert [actual[name].tolist() for name in expected] == [
            array.tolist() for array in expected.values()
        ]


@pytest.mark.parametrize("name", fixtures.NAMES)
def test_released_state_dict_loads_with_released_values(name):
    state, expected = torch.load(fixtures.PATH)[name]
    circuit = fixtures.build_circuit(name)
    for container in state, dict(state):
        model = torch.nn.Sequential(Circuit(circuit))
        model.load_state_dict(container)
        assert_close(fixtures.flatten_node_weights(model[0]), expected, rtol=0, atol=0)


class Density(eqx.Module):
    offset: jax.Array
    circuit: fc.Circuit


def test_class_prior_of_nested_circuit_is_loaded():
    source, target = (
        to_torch(Density(jax.numpy.zeros(1), create_classifier(prior).to_equinox()))
        for prior in ((0.9, 0.1), None)
    )
    query = target.bind(lambda model, x: fc.class_log_posterior(model.circuit, x))
    target.load_state_dict(dict(source.state_dict()))
    assert_close(query(MISSING_ROW).exp(), torch.tensor([0.9, 0.1]))


def test_state_dict_with_other_variable_order_is_rejected():
    first, second = (
        Circuit.build(fc.random_tree(6, key=jax.random.key(seed)), fc.Bernoulli(), fc.CP(), units=2)
        for seed in (1, 2)
    )
    with pytest.raises(ValueError, match="another circuit structure"):
        first.load_state_dict(second.state_dict())


def test_released_state_dict_loads_into_module_that_contains_a_circuit():
    state, expected = torch.load(fixtures.PATH)["loop"]
    state = {name.replace("0.", "circuit.", 1): tensor for name, tensor in state.items()}
    model = to_torch(Density(jax.numpy.zeros(1), fixtures.build_circuit("loop")))
    model.load_state_dict(state | {"offset": torch.ones(1)})
    assert_close(fixtures.flatten_node_weights(Circuit(model.to_equinox().circuit)), expected)


def test_released_state_dict_of_other_structure_is_rejected():
    state, _ = torch.load(fixtures.PATH)["classes"]
    with pytest.raises(ValueError, match="another circuit structure"):
        torch.nn.Sequential(create_classifier()).load_state_dict(state)
