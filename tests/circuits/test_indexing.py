"""Gathers whose transposes use no atomic additions, and stages of mixed cardinality."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fnlib.circuits as fc
from fnlib.circuits._model.indexing import PADDING, take
from fnlib.circuits._nodes import lookup
from tests.circuits import reference

KEY = jax.random.key(0)


@pytest.mark.parametrize("seed", range(3))
def test_take_and_its_transpose_match_numpy(seed):
    rng = np.random.default_rng(seed)
    x, indices = np.float32(rng.normal(size=(2, 6, 3))), rng.integers(PADDING, 5, (4, 3))
    result, transpose = jax.vjp(jax.vmap(lambda x: take(x, indices, fill_value=7)), x)
    assert_array_equal(result, np.where((indices == PADDING)[..., None], 7, x[:, indices]))
    cotangent = np.float32(rng.normal(size=result.shape))
    expected = np.einsum("fai,bfau->biu", indices[..., None] == np.arange(6), cotangent)
    assert_allclose(transpose(cotangent)[0], expected, atol=1e-6)


@pytest.mark.parametrize("row_count", [4, 100])
def test_accelerator_form_of_sum_by_index_matches_numpy(row_count, monkeypatch):
    monkeypatch.setattr(lookup.lax, "platform_dependent", lambda x, cpu, default: default(x))
    rng = np.random.default_rng(0)
    values, indices = np.float32(rng.normal(size=(10, 3))), np.int32(rng.integers(4, size=10))
    expected = np.zeros((row_count, 3))
    np.add.at(expected, indices, values)
    assert_allclose(lookup.sum_by_index(values, indices, row_count), expected, atol=1e-6)


def test_distinct_cardinalities_share_stages_and_match_the_unfolded_circuit():
    families, graph = [fc.Categorical(count) for count in (2, 9, 16, 17, 40)], fc.linear_tree(5)
    folded, unfolded = (
        reference.build_circuit(graph, families, fold=fold) for fold in (True, False)
    )
    assert len(folded.plan.input_stages) == 2
    assert sum(array.size for array in jax.tree.leaves(folded)) == folded.parameter_count
    x = reference.create_random_rows(folded, 20, np.random.default_rng(0), missing=0.3)

    def run_queries(circuit):
        fitted = fc.fit(circuit, x, optimizer=fc.EM(0.5), epochs=2, progress=False, key=KEY).circuit
        queries = fc.marginals(circuit, x), fc.mpe(circuit, x), fc.sample(circuit, 20, key=KEY)
        return reference.evaluate(fitted, x), *queries

    assert_allclose(fc.log_prob(folded, x), reference.evaluate(folded, x), rtol=1e-5, atol=1e-5)
    for actual, expected in zip(run_queries(folded), run_queries(unfolded), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
