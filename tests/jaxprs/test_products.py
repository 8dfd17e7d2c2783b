import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib.jaxprs.products import evaluate_with_fast_products, has_slow_products, transpose_blocked


@pytest.mark.parametrize("shape", [(32, 5), (2, 5, 48), (3, 7), (0, 16)])
def test_transpose_blocked_matches_numpy(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    np.testing.assert_array_equal(jax.jit(transpose_blocked)(x), x.mT)


@pytest.mark.parametrize(
    ("subscripts", "left", "right"),
    [
        ("km,kn->mn", (256, 48), (256, 144)),
        ("km,kn->mn", (250, 200), (250, 110)),
        ("km,nk->mn", (128, 300), (70, 128)),
        ("bkm,bkn->bmn", (2, 256, 256), (2, 256, 32)),
    ],
)
def test_products_become_row_major_and_keep_their_values(subscripts, left, right):
    x, y = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in (left, right))
    batch = tuple(range(x.ndim - 2))
    numbers = ((x.ndim - 2,), (subscripts.split(",")[1].index("k"),)), (batch, batch)
    program = jax.make_jaxpr(jax.jit(lambda x, y: jax.lax.dot_general(x, y, numbers)))(x, y)
    fast = jax.jit(lambda *args: evaluate_with_fast_products(program, *args))
    assert has_slow_products(program)
    assert not has_slow_products(jax.make_jaxpr(fast)(x, y))
    np.testing.assert_allclose(fast(x, y)[0], np.einsum(subscripts, x, y.astype(float)), atol=2e-4)


def test_product_is_unchanged_if_transpose_costs_more():
    x, y = jnp.ones((4096, 32)), jnp.ones((4096, 32))
    assert not has_slow_products(jax.make_jaxpr(lambda x, y: jnp.einsum("km,kn->mn", x, y))(x, y))
