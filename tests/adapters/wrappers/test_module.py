"""`to_torch(equinox_module)` is an ordinary torch module."""

import copy
import dataclasses
import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from fnlib_torch import to_torch
from torch import distributed, nn
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("disable_optimizations")


@pytest.fixture(scope="module")
def mlp():
    return eqx.nn.MLP(3, 2, 4, 1, activation=jnp.tanh, key=jax.random.key(0))


@pytest.fixture
def modules_and_input(mlp, device):
    module = to_torch(mlp)
    reference = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    reference.load_state_dict(
        dict(zip(reference.state_dict(), module.state_dict().values(), strict=True))
    )
    x = torch.tensor([0.5, -1, 2], dtype=torch.float64)
    return [value.to(device, torch.float64) for value in (module, reference, x)]


def test_training_matches_torch_and_exports_to_equinox(mlp, modules_and_input):
    module, reference, x = modules_and_input
    before = np.array(mlp.layers[0].weight)
    for model in (module, reference):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    assert_close(list(module.parameters()), list(reference.parameters()))

    trained, expected = module.to_equinox(), reference(x).tolist()
    module.layers[0].weight.data.zero_()
    assert isinstance(trained, eqx.nn.MLP)
    with jax.enable_x64(True):
        np.testing.assert_allclose(trained(jnp.array(x.tolist())), expected, rtol=1e-12)
    np.testing.assert_array_equal(mlp.layers[0].weight, before)


def test_copies_are_independent_and_load_state_dicts(modules_and_input):
    module, reference, x = modules_and_input
    assert list(module.state_dict()) == [
        f"layers.{i}.{n}" for i in "01" for n in ("weight", "bias")
    ]
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    copies = [copy.deepcopy(module), torch.load(file, weights_only=False)]
    module.load_state_dict({name: 0 * w for name, w in module.state_dict().items()}, assign=True)
    assert module(x).tolist() == [0, 0]
    for value in copies:
        assert_close(value(x), reference(x))


def test_module_supports_functional_call_and_compile(modules_and_input):
    module, reference, x = modules_and_input

    def gradients(model):
        loss = lambda weights: torch.func.functional_call(model, weights, x).sum()  # noqa: E731
        return list(torch.func.grad(loss)(dict(model.named_parameters())).values())

    assert_close(gradients(module), gradients(reference))
    torch.compiler.reset()
    torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)(x).sum().backward()
    assert_close([weight.grad for weight in module.parameters()], gradients(reference))


def test_distributed_data_parallel_reduces_every_gradient(modules_and_input):
    module, reference, x = modules_and_input

    def halve(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer() / 2)
        return future

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(module.cpu())
        parallel.register_comm_hook(None, halve)
        for _ in range(2):
            parallel.zero_grad()
            parallel(x.cpu()).sum().backward()
    finally:
        distributed.destroy_process_group()
    expected = torch.autograd.grad(reference(x).sum() / 2, reference.parameters())
    assert_close([weight.grad for weight in module.parameters()], expected, check_device=False)


class MixedModule(eqx.Module):
    type: jax.Array
    table: dict
    order: np.ndarray
    key: jax.Array
    shift: float = 1.0

    def __call__(self, x):
        return (self.type * x)[self.order] + self.table["a.b"] + self.table["a_b"] + self.shift

    def noise(self, count):
        return jax.random.uniform(self.key, (count,)) * self.shift


def test_module_handles_buffers_reserved_names_and_methods(device):
    table = {"a.b": jnp.ones(2, jnp.bfloat16), "a_b": jnp.zeros(2)}
    mixed = MixedModule(jnp.array([1.0, 2.0]), table, np.array([1, 0]), jax.random.key(3))
    module = to_torch(mixed).to(device)
    assert [name for name, _ in module.named_parameters()] == ["type_", "table.a_b", "table.a_b_"]
    assert [name for name, _ in module.named_buffers()] == ["order", "key"]
    assert module(torch.ones(2, device=device)).tolist() == [4, 3]
    assert module.bind(MixedModule.noise)(3).tolist() == mixed.noise(3).tolist()
    module_copy, noise = copy.deepcopy((module, module.bind(MixedModule.noise)))
    module_copy.key += 1
    assert (
        noise(3).tolist()
        == module_copy.bind(MixedModule.noise)(3).tolist()
        != mixed.noise(3).tolist()
    )
    assert module.key.dtype == torch.int32  # DistributedDataParallel cannot send uint32.
    assert module.to_equinox().key == mixed.key
    assert module.to_equinox().table["a.b"].dtype == jnp.bfloat16


def test_sequence_retains_entries_without_arrays(mlp):
    first, last = mlp.layers
    module = to_torch(eqx.nn.Sequential([first, eqx.nn.Lambda(jnp.tanh), last, eqx.nn.Identity()]))
    assert [len(list(layer.parameters())) for layer in module.layers] == [2, 0, 2, 0]
    assert module.layers[-2].weight.shape == (2, 4)
    assert_close(module(torch.ones(3)), to_torch(mlp)(torch.ones(3)))


def test_adamw_skips_parameters_that_forward_does_not_read(mlp, device):
    module = to_torch(mlp).to(device)
    expected = [x.clone() for x in module.parameters()]
    module.bind(lambda mlp, x: mlp.layers[0](x))(torch.ones(3, device=device)).sum().backward()
    torch.optim.AdamW(module.parameters(), lr=0.1).step()
    assert list(map(torch.equal, module.parameters(), expected)) == [False, False, True, True]


class StaticFlag(eqx.Module):
    inference: bool = eqx.field(static=True)

    def __call__(self, x):
        return x if self.inference else x + 1


class ThreeModes(eqx.Module):
    dropout: eqx.nn.Dropout
    flags: list

    def __call__(self, x, key):
        return self.dropout(x, key=key), *(flag(x) for flag in self.flags)


def test_train_and_eval_set_inference_flags():
    module = to_torch(ThreeModes(eqx.nn.Dropout(0.5), [StaticFlag(False), StaticFlag(True)]))
    x, key = torch.ones(32), jax.random.key(0)

    def get_modes(module):
        return [not torch.equal(y, x) for y in module(x, key)]

    assert get_modes(module) == [True, True, False]
    assert get_modes(module.eval()) == [False, False, False]
    exported = to_torch(module.to_equinox())
    assert not exported.training
    assert get_modes(exported) == [False, False, False]
    assert get_modes(module.train()) == [True, True, True]
    module.flags[0].eval()
    assert get_modes(copy.deepcopy(module)) == [True, False, True]


def test_callable_pytree_becomes_module():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Scale:
        weight: jax.Array

        def __call__(self, x):
            return self.weight * x

    module = to_torch(Scale(jnp.ones(())))
    module(torch.tensor(3.0)).backward()
    assert module.weight.grad.item() == 3


@pytest.mark.parametrize(
    "wrap", [eqx.filter_jit, lambda m: eqx.filter_checkpoint(eqx.filter_jit(m))]
)
def test_mode_reaches_dropout_inside_filter_jit(wrap):
    key, x = jax.random.key(0), torch.ones(32)
    linear = eqx.nn.Linear(32, 32, key=key)
    module = to_torch(wrap(eqx.nn.Sequential([linear, eqx.filter_jit(eqx.nn.Dropout(0.5))])))
    assert len(module.state_dict()) == 2
    torch.testing.assert_close(module.eval()(x, key=key), to_torch(linear)(x))
    assert (module.train()(x, key=key) == 0).any()


@pytest.mark.parametrize("wrap", [jax.vmap, jax.tree_util.Partial])
def test_transformed_module_is_function_with_warning_and_bind_trains_it(wrap):
    model, x = eqx.nn.Linear(2, 2, key=jax.random.key(0)), torch.eye(2)
    with pytest.warns(UserWarning, match=r"wraps an Equinox module.*to_torch\(module\).bind"):
        fn = to_torch(wrap(model))
    np.testing.assert_allclose(fn(x), wrap(model)(x.numpy()), atol=1e-6)
    assert to_torch(model).bind(lambda m, x: jax.vmap(m)(x))(x).requires_grad


class Settings:
    scale = 2.0


class Scale(eqx.Module):
    weight: jax.Array
    leaf: Settings
    field: list = eqx.field(static=True)

    def __call__(self, x):
        return x * self.weight * self.leaf.scale * self.field[0]


def test_mutated_static_object_of_module_is_traced_again():
    settings, x = Settings(), torch.ones(())
    module = Scale(jnp.ones(()), settings, [1.0])
    model, other = to_torch(module), to_torch(Scale(jnp.ones(()), settings, [1.0]))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert model(x) == other(x) == compiled(x) == 2
    settings.scale = 3.0
    assert model(x) == 3
    module.field[0] = 5.0
    assert (model(x), other(x)) == (15, 3)
    with pytest.raises(RuntimeError, match=r"mutated.*torch.compiler.reset"):
        compiled(x)
    torch.compiler.reset()
    assert compiled(x) == 15
