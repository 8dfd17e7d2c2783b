import jax
import jax.numpy as jnp
import numpy as np

from fnlib.tuning import working_memory


def create_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def create_struct(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def compute_attention(queries, keys):
    return jax.nn.softmax(queries @ keys.T) @ keys


def add_tolerance(budget):
    """Return the memory limit of an entire program: the budget plus 10% or 32 MiB."""
    return budget + max(budget // 10, 32 * 2**20)


def to_loss(function):
    """Return a scalar function that gives each inexact result element a different gradient."""

    def compute_loss(*args):
        leaves = jax.tree.leaves(function(*args))
        return sum(jnp.sin(x).sum() for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact))

    return compute_loss


def assert_close(actual, expected, tolerance=1e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        scale = np.abs(np.asarray(b, complex)).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False)


def compute_memory(function, *args):
    return working_memory(jax.jit(function).lower(*args).compile())
