import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from fnlib.tuning import program_digest, signature

X = np.zeros((2, 3), np.float32)


@dataclasses.dataclass
class Settings:
    value: object


def test_signature_is_equal_for_arrays_tracers_and_structs():
    keys = {
        signature([x]) for x in (X, X + 1, jnp.ones((2, 3)), jax.ShapeDtypeStruct((2, 3), "f4"))
    }
    jax.eval_shape(lambda x: keys.add(signature([x])), X)
    assert len(keys) == 1


def create_trees():
    arrays = [X, X.T, X[0], X.astype(np.int32), X[0, 0], jax.random.key(0)]
    structures = [(X,), (X, X), [X], {"a": X}, {"b": X}, {1: X, "a": X}, None, ()]
    values = [1, 1.0, True, 2, "1", float("nan"), slice(1), {1}, {2}, bytearray(1), np.float32]
    return [*arrays, *structures, *values, Settings(1), Settings(2), Settings(X), Settings(X.T)]


def test_signature_distinguishes_only_different_trees():
    keys = [signature(tree) for tree in create_trees()]
    assert len(set(keys)) == len(keys)
    assert keys == [signature(tree) for tree in create_trees()]


def test_program_digest_depends_on_structure_and_not_on_weights():
    def digest(fn):
        return program_digest(jax.make_jaxpr(fn)(X, X))

    assert digest(lambda a, b: (a + X) * 2.0) == digest(lambda x, y: (x + (X + 1)) * 3.0)
    different = [
        lambda a, b: a - b,
        lambda a, b: b - a,
        lambda a, b: a.sum(0),
        lambda a, b: a.sum(1),
        lambda a, b: jax.jit(lambda x: jnp.sin(x))(a),
        lambda a, b: jax.jit(lambda x: jnp.cos(x))(a),
    ]
    assert len(set(map(digest, different))) == len(different)
