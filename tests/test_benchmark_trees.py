import numpy as np
import pytest
from scipy import special

import fnlib.circuits as fc
from benchmarks import circuit_trees
from benchmarks.harness import Options
from benchmarks.workloads import hidden_tree
from benchmarks.workloads.circuit_models import create_logits

PARENTS = np.array([2, 2, -1, 2, 0])
ROWS = np.random.default_rng(0).integers(256, size=(4, len(PARENTS)))


def enumerate_log_likelihoods(unit_count):
    states = np.indices([unit_count] * len(PARENTS)).reshape(len(PARENTS), -1)
    log_joint = 0
    for pixel, parent in enumerate(PARENTS):
        emissions = create_logits("input", [[pixel]], 256, unit_count)
        transitions = create_logits("sum", [[pixel]], unit_count, 1 if parent < 0 else unit_count)
        parent_states = 0 if parent < 0 else states[parent]
        log_joint += special.log_softmax(emissions, 0)[ROWS[:, [pixel]], states[pixel]]
        log_joint += special.log_softmax(transitions, 0)[states[pixel], parent_states]
    return special.logsumexp(log_joint, 1)


def test_fnlib_tree_matches_enumeration():
    circuit = hidden_tree.build_fnlib_tree(PARENTS, 3)
    np.testing.assert_allclose(fc.log_prob(circuit, ROWS), enumerate_log_likelihoods(3), rtol=1e-5)


def test_baseline_rejects_directory_without_fnlib(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # Restores sys.path after the test.
    monkeypatch.setenv("FNLIB_BASELINE", str(tmp_path))
    (baseline,) = next(circuit_trees.create_cases(Options())).peers
    with pytest.raises(ValueError, match="FNLIB_BASELINE"):
        baseline.setup()
