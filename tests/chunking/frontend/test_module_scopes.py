"""Inside Flax and Haiku modules, chunking changes neither parameters nor results."""

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest

from fnlib.chunking import autochunk, chunk
from tests.chunking.helpers import assert_close, create_normal, to_loss

X, KEY = create_normal(7, 3), jax.random.key(0)
WRAPPERS = [lambda f: chunk(f, size=3), chunk, autochunk]


def create_flax_model(wrap):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            shared, scale = nn.Dense(3), self.param("scale", nn.initializers.normal(1), (3,))
            block = wrap(lambda x: nn.Dense(3)(jnp.tanh(shared(x) * scale)))
            return nn.Dense(2)(block(block(wrap(shared)(x))))

    model = Model()
    return model.init, model.apply


def create_haiku_model(wrap):
    def apply_model(x):
        shared = hk.Linear(3)
        block = wrap(lambda x: hk.Linear(3)(jnp.tanh(shared(x))))
        return hk.Linear(2)(block(block(wrap(shared)(x))))

    return hk.without_apply_rng(hk.transform(apply_model))


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("create_model", [create_flax_model, create_haiku_model])
def test_parameters_and_gradients_match_unchunked_model(create_model, wrap):
    (init, apply), (reference_init, reference_apply) = create_model(wrap), create_model(lambda f: f)
    parameters = init(KEY, X)
    assert_close(parameters, reference_init(KEY, X))
    actual, expected = (jax.jit(jax.grad(to_loss(f))) for f in (apply, reference_apply))
    assert_close(actual(parameters, X), expected(parameters, X))


def test_long_lived_wrapper_reads_current_haiku_parameters():
    chunked = chunk(lambda x: x * hk.get_parameter("scale", (), init=jnp.ones), size=3)
    model = hk.without_apply_rng(hk.transform(chunked))
    for scale in (2.0, 3.0):
        assert_close(model.apply({"~": {"scale": jnp.asarray(scale)}}, X), scale * X)


def test_keys_drawn_inside_do_not_depend_on_size_and_are_not_reused():
    def draw(get_key, size):
        inside = chunk(lambda x: x + jax.random.normal(get_key(), (3,)), size=size)(0 * X)
        return inside, jax.random.normal(get_key(), (3,))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, size):
            return draw(lambda: self.make_rng("noise"), size)

    haiku_model = hk.transform(lambda size: draw(hk.next_rng_key, size))
    for apply in (
        lambda size: Model().apply({}, size, rngs={"noise": KEY}),
        lambda size: haiku_model.apply({}, KEY, size),
    ):
        inside, after = apply(3)
        assert_close((inside, after), apply(None))
        assert (inside == inside[0]).all() and (inside[0] != after).all()


def test_state_update_inside_chunk_raises():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return chunk(nn.BatchNorm(use_running_average=False), size=3)(x)

    with pytest.raises(ValueError, match=r"must not update module state.*batch_stats"):
        Model().apply(Model().init(KEY, X), X, mutable="batch_stats")
