"""`to_torch(nnx_module)` trains like the NNX module itself."""

import copy
import functools
import pickle

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from fnlib_torch import to_torch
from torch.utils.checkpoint import checkpoint

nnx = pytest.importorskip("flax.nnx")
linen = pytest.importorskip("flax.linen")

X = np.random.default_rng(0).standard_normal((8, 3), np.float32)


@pytest.fixture
def model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )


def assert_close(tensor, array):
    np.testing.assert_allclose(tensor.detach().cpu(), array, rtol=1e-4, atol=1e-5)


@jax.default_matmul_precision("highest")
def test_values_gradients_and_state_match_nnx(model, device):
    module, x = to_torch(model).to(device), torch.tensor(X, device=device)
    assert [name for name, _ in module.named_parameters()] == [
        f"layers.{name}" for name in ("0.bias", "0.kernel", "1.bias", "1.scale")
    ]
    for _ in range(2):  # Each call draws a new dropout mask and updates the statistics.
        module.zero_grad()
        (loss := module(x).sin().sum()).backward()
        expected, gradients = nnx.value_and_grad(lambda m: jax.numpy.sin(m(X)).sum())(model)
        assert_close(loss, expected)
        assert_close(module.layers[0].kernel.grad, gradients["layers"][0]["kernel"][...])
        assert_close(module.layers[1].mean, model.layers[1].mean[...])

    model.eval()
    module.eval()
    for module_copy in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(module_copy(x), model(X))
    assert_close(module(x), module.to_nnx()(X))


def test_modules_whose_parameters_would_be_constants_are_reported(model):
    with pytest.warns(UserWarning, match=r"to_torch\(module\).bind"):
        to_torch(model.__call__)
    with pytest.raises(TypeError, match=r"module\.apply"):
        to_torch(linen.Dense(2))


@pytest.mark.parametrize(
    "wrap", [nnx.jit, nnx.vmap, nnx.remat, jax.jit, jax.vmap, eqx.filter_jit, functools.partial]
)
def test_transformed_module_causes_warning(wrap, model):
    for fn in (wrap(model), wrap(jax.vmap(model.__call__))):
        with pytest.warns(UserWarning, match=r"wraps a Flax NNX module.*to_torch\(module\).bind"):
            to_torch(fn)


def test_mutated_static_attribute_is_traced_again():
    class Settings:
        scale = 2.0

    class Scale(nnx.Module):
        def __init__(self):
            self.weight, self.settings = nnx.Param(jax.numpy.ones(())), Settings()

        def __call__(self, x):
            return x * self.weight[...] * self.settings.scale

    model = to_torch(module := Scale())
    assert model(torch.ones(())) == 2
    module.settings.scale = 3.0
    assert model(torch.ones(())) == 3


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_with_advanced_rng_is_rejected(use_reentrant):
    dropout, x = to_torch(nnx.Dropout(0.5, rngs=nnx.Rngs(1))), torch.ones(8, requires_grad=True)
    with pytest.raises(RuntimeError, match="RNG count"):
        checkpoint(dropout, x, use_reentrant=use_reentrant).sum().backward()
    dropout.eval()
    checkpoint(dropout, x, use_reentrant=use_reentrant).sum().backward()
    assert x.grad.tolist() == [1] * 8
