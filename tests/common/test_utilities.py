import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib._common import check_integer, format_table, is_prng_key, partition_tree


@pytest.mark.parametrize("create", [int, np.int8, np.array, jnp.array])
def test_check_integer_converts_integer_scalars(create):
    result = check_integer("size", create(3))
    assert result == 3 and type(result) is int


@pytest.mark.parametrize("value", [True, np.True_, 2.0, "2", None, np.array([2])])
def test_check_integer_rejects_other_types(value):
    with pytest.raises(TypeError, match="size must be an integer, got"):
        check_integer("size", value)


def test_check_integer_enforces_minimum():
    assert check_integer("axis", -1, minimum=None) == -1
    with pytest.raises(ValueError, match="size must be at least 1, got 0"):
        check_integer("size", 0)


def test_is_prng_key_accepts_only_typed_keys():
    key = jax.random.key(0)
    assert is_prng_key(key) and is_prng_key(jax.typeof(key))
    assert not any(map(is_prng_key, [jax.random.PRNGKey(0), np.zeros(2), 1.0, None]))


def test_partition_tree_round_trips_through_pickle():
    tree = {"layer": eqx.nn.Linear(2, 3, key=jax.random.key(0)), "name": "a"}
    arrays, static = partition_tree(tree)
    assert len(arrays) == 2
    assert eqx.tree_equal(pickle.loads(pickle.dumps(static)).combine(arrays), tree)


def test_static_tree_compares_leaves_by_type_and_value():
    leaves = [1, 1.0, True, 0.0, -0.0, float("nan"), float("nan")]
    assert len({partition_tree([leaf])[1] for leaf in leaves}) == 6


def test_format_table_aligns_columns():
    assert format_table([["a", "1", "x"], ["bcd", "23", ""]], [1]) == "a     1  x\nbcd  23"
