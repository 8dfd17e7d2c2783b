import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fnlib.circuits as fc
from fnlib.circuits._data.inference import create_schema_circuit, select_variables
from fnlib.circuits._learning.derived_columns import attach_derived_columns, find_derived_columns
from fnlib.circuits._learning.trials import WeightedRows
from tests.circuits import reference

FAMILIES = [fc.Bernoulli(), fc.Categorical(3), fc.Categorical(6), fc.Categorical(6)]


def create_rows(seed, row_count=2000):
    """Columns 0 and 3 are functions of column 2, and column 1 is only correlated with it."""
    rng = np.random.default_rng(seed)
    zone = rng.integers(6, size=row_count)
    noisy = np.where(rng.random(row_count) < 0.1, rng.integers(3, size=row_count), zone % 3)
    return np.stack([zone > 3, noisy, zone, rng.permutation(6)[zone]], 1).astype(np.float32)


def find_parents(rows, requested=(None,) * 4):
    derived = find_derived_columns(FAMILIES, requested, WeightedRows(rows, None))
    return {column.variable: column.parent for column in derived}


@pytest.mark.parametrize("seed", range(3))
def test_functions_are_found_despite_missing_values_and_a_typo(seed):
    rows = create_rows(seed)
    rows[0, 0] = 1 - rows[0, 0]
    rows[np.random.default_rng(seed).random(rows.shape) < 0.1 * seed] = np.nan
    assert find_parents(rows) == {0: 2, 3: 2}


def test_requested_parametric_family_is_not_replaced():
    assert find_parents(create_rows(0), [FAMILIES[0], None, None, FAMILIES[3]]) == {3: 2}


def test_function_is_rejected_if_it_could_hold_by_chance():
    assert find_parents(create_rows(0, row_count=12)) == {}


def test_parent_is_rejected_if_its_missing_values_depend_on_the_column():
    rows = create_rows(0)
    rows[(rows[:, 0] == 1) & (np.arange(len(rows)) % 2 > 0), 2:] = np.nan
    assert find_parents(rows) == {3: 2}


def test_attached_circuit_is_the_product_of_the_circuit_and_the_conditional_tables():
    rows, variables = create_rows(0), [1, 2]
    template = create_schema_circuit(rows, FAMILIES)
    families = select_variables(template, variables).plan.network.families
    graph = fc.RegionGraph((2,), [fc.Region((0, 1))])
    circuit = fc.build(graph, families, fc.Product(), units=4, key=jax.random.key(0))
    derived = find_derived_columns(FAMILIES, [None] * 4, WeightedRows(rows, None))
    attached = attach_derived_columns(circuit, variables, derived, template)
    states = reference.enumerate_states(attached)
    is_seen = (states[:, None, [0, 2, 3]] == rows[:, [0, 2, 3]]).all(-1).any(1)
    actual = np.exp(fc.log_prob(attached, states))
    assert_allclose(actual.sum(), 1, rtol=1e-5)
    expected = np.exp(reference.evaluate(circuit, states[:, variables]))
    assert_allclose(actual, expected * is_seen, rtol=1e-3, atol=1e-5)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(attached))
    pruned = fc.prune_circuit(attached, rows, units=2)
    assert reference.evaluate(pruned, rows[:50]).min() > -10
