"""EM with momentum and flow rescaling on a mixture model, against NumPy."""

import jax
import numpy as np
import pytest
from scipy import special

import fnlib.circuits as fc

KEY = jax.random.key(0)
ROWS = np.random.default_rng(0).integers([2, 3], size=(22, 2))
MIXTURE = fc.build(
    fc.linear_tree(2), [fc.Categorical(2), fc.Categorical(3)], fc.CPTransposed(), units=3, key=KEY
)
OPTIONS = {"batch_size": 8, "shuffle": False, "progress": False, "key": KEY}


def list_probabilities(circuit):
    return [special.softmax(*node.values(), 0) for node in circuit.node_weights()]


def train_reference(step_size, momentum, rescale_flows):
    parameters = list_probabilities(MIXTURE)
    counts = [parameters[0] / 3, parameters[1] / 3, parameters[2]]
    sums, row_sum = [0, 0, 0], 0
    for x in np.split(ROWS, [8, 16]):
        first, second, prior = (array / array.sum(0) for array in counts)
        if rescale_flows:
            counts = [first * prior.T, second * prior.T, prior]
        flows = special.softmax(np.log(first[x[:, 0]] * second[x[:, 1]] * prior.T), 1)
        new = np.eye(2)[x[:, 0]].T @ flows, np.eye(3)[x[:, 1]].T @ flows, flows.sum(0)[:, None]
        sums = [momentum * old + part for old, part in zip(sums, new, strict=True)]
        row_sum, weight = momentum * row_sum + len(x), step_size * len(x) / 8
        counts = [
            (1 - weight) * c + weight * s / row_sum for c, s in zip(counts, sums, strict=True)
        ]
    return [array / array.sum(0) for array in counts]


@pytest.mark.parametrize(
    ("momentum", "rescale_flows"),
    [(0.6, False), pytest.param(0.6, True, marks=pytest.mark.optimized)],
)
def test_em_matches_reference(momentum, rescale_flows):
    optimizer = fc.EM(0.4, 0, momentum=momentum, rescale_flows=rescale_flows)
    actual = list_probabilities(fc.fit(MIXTURE, ROWS, optimizer=optimizer, **OPTIONS).circuit)
    for pair in zip(actual, train_reference(0.4, momentum, rescale_flows), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-6)


def test_checkpoint_restores_momentum(tmp_path):
    options = OPTIONS | {"optimizer": fc.EM(0.4, momentum=0.6)}
    expected = fc.fit(MIXTURE, ROWS, epochs=2, **options).circuit
    for epochs in (1, 2):
        actual = fc.fit(
            MIXTURE, ROWS, epochs=epochs, checkpoint=tmp_path / "run", **options
        ).circuit
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_em_rejects_momentum_of_one():
    with pytest.raises(ValueError, match=r"`momentum` must be in \[0, 1\), got 1"):
        fc.EM(momentum=1)
