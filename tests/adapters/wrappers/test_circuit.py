"""A circuit as a torch module. The queries' mathematics is tested with `fnlib.circuits`."""

import copy
import itertools
import pickle

import jax
import numpy as np
import pytest
import torch
from fnlib_torch import Circuit, to_torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import fnlib.circuits as fc

pytestmark = pytest.mark.usefixtures("disable_optimizations")

STATES = torch.tensor(list(itertools.product(range(3), repeat=2)))
FIRST = torch.tensor([True, False])


@pytest.fixture
def circuit(device):
    torch.manual_seed(0)
    return Circuit.build(fc.linear_tree(2), fc.Categorical(3), fc.CP(), units=2).to(device)


def test_adam_trains_circuit_and_exports_it(circuit, device):
    x, data = STATES.to(device), STATES[[0, 4, 8] * 3].to(device)
    optimizer = torch.optim.Adam(circuit.parameters(), lr=0.2)
    for _ in range(60):
        optimizer.zero_grad()
        (-circuit(data).mean()).backward()
        optimizer.step()
    table = circuit(x).detach()
    assert table.exp().sum().item() == pytest.approx(1, abs=1e-5)
    assert table[[0, 4, 8]].exp().sum() > 0.6
    trained = circuit.to_equinox()
    np.testing.assert_allclose(fc.log_prob(trained, STATES.numpy()), table.cpu(), atol=1e-5)
    for circuit_copy in (
        to_torch(trained),
        copy.deepcopy(circuit),
        pickle.loads(pickle.dumps(circuit)),
    ):
        assert_close(circuit_copy.to(device).log_prob(x), table)


@torch.no_grad()
def test_queries_match_joint_table(circuit, device):
    x, first = STATES.to(device), FIRST.to(device)
    joint = circuit(x).exp().view(3, 3)
    given, rows = joint / joint.sum(1, keepdim=True), x[::3]
    assert_close(circuit(rows, first).exp(), joint.sum(1))
    assert_close(circuit.conditional_log_prob(x, given=first).exp(), given.flatten())
    assert_close(circuit.marginals(rows, first)[:, 1], given)
    assert_close(circuit.moments(rows, first).mean[:, 1], given @ torch.arange(3.0, device=device))
    assert circuit.impute(rows, first)[:, 1].tolist() == given.argmax(1).tolist()
    expected = fc.mpe(circuit.to_equinox(), STATES[::3].numpy(), observed=FIRST.numpy())
    assert circuit.mpe(rows, first).tolist() == expected.tolist()


def test_events_and_quantiles_match_joint_table(circuit, device):
    joint, rows = circuit(STATES.to(device)).exp().view(3, 3), STATES[::3].to(device).float()
    given, rows[:, 1] = joint / joint.sum(1, keepdim=True), torch.nan
    event = {1: fc.Interval(1, None)}
    assert_close(circuit.compute_probability(event, given=rows), given[:, 1:].sum(1))
    actual = circuit.compute_probability(event, given={0: torch.tensor([0, 2])})
    expected = joint[::2, 1:].sum() / joint[::2].sum()
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(p, list(circuit.parameters())) for p in (actual, expected)))
    quantiles = circuit.compute_quantiles(rows, [0.2, 0.8])
    for level, quantile in zip([0.2, 0.8], quantiles, strict=True):
        assert quantile[:, 1].tolist() == (given.cumsum(1) < level).sum(1).tolist()


@torch.no_grad()
def test_samples_follow_distribution_and_torch_generators(circuit, device):
    def draw(seed):
        torch.manual_seed(seed)
        return circuit.sample(4000)

    samples = draw(0)
    assert torch.equal(samples, draw(0)) and not torch.equal(samples, circuit.sample(4000))
    frequencies = (3 * samples[:, 0] + samples[:, 1]).bincount(minlength=9) / 4000
    assert_close(frequencies, circuit(STATES.to(device)).exp(), atol=0.03, rtol=0)
    filled = [
        circuit.sample_conditional(
            samples, FIRST.tolist(), generator=torch.Generator().manual_seed(n)
        )
        for n in (0, 0, 1)
    ]
    assert torch.equal(*filled[:2]) and not torch.equal(*filled[1:])
    assert torch.equal(filled[0][:, 0], samples[:, 0])


@pytest.mark.parametrize("query", ["log_prob", "marginals", "mpe"])
@torch.no_grad()
def test_invalid_data_raises(query, circuit, device):
    for value in (-1, 2**32 + 1):
        x = torch.tensor([[0, 0], [value, 1], [2, 2]], device=device)
        with pytest.raises(ValueError, match=f"Column 0 has the value {value}(.0)? in row 1"):
            getattr(circuit, query)(x, FIRST.to(device))


@torch.no_grad()
def test_extreme_weights_match_jax(circuit, device):
    circuit(STATES.to(device))
    for weight in circuit.parameters():
        weight.data *= 300
    exported = circuit.to_equinox()
    expected = fc.log_prob(exported, STATES.numpy())
    for query in (torch.vmap(circuit), circuit):
        np.testing.assert_allclose(query(STATES.to(device)).cpu(), expected, rtol=1e-5, atol=1e-4)


def test_class_posterior_and_float64_match_log_prob():
    built = fc.build(
        fc.linear_tree(2), fc.Gaussian(), fc.CP(), units=2, outputs=2, key=jax.random.key(0)
    )
    circuit = to_torch(built).double()
    x = torch.tensor([[0.3, -1.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(circuit, x)
    large = torch.tensor([[3 * 10**9, 0]])
    assert_close(circuit(large), circuit(large.double()))
    prior = torch.tensor([0.25, 0.75], dtype=torch.float64)
    assert_close(
        circuit.class_log_posterior(x, prior=prior), (circuit(x) + prior.log()).log_softmax(1)
    )


def test_dynamic_graph_compiles_once_for_all_batch_sizes(circuit, device):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(circuit, backend=backend, fullgraph=True, dynamic=True)
    expected = circuit(STATES.to(device)).detach()
    with torch.no_grad():
        for rows in (9, 5):
            assert_close(compiled(STATES[:rows].to(device, copy=True)), expected[:rows])
    assert backend.frame_count == 1
