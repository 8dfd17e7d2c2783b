"""Arguments and results of `to_torch(fn)`."""

import collections
import copy
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from fnlib_torch import to_torch
from fnlib_torch._bridge import storage, tensors
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("disable_optimizations")

identity = to_torch(lambda x: x)
double = to_torch(lambda x: x * 2)
Pair = collections.namedtuple("Pair", "left right")


def test_function_accepts_pytrees_and_static_leaves(device):
    @to_torch
    def fn(pair, weights, *, power, name=None):
        total = pair.left**power + weights["a"][0] * pair.right
        return {"total": total, "parts": [Pair(pair.left, None)], "name": name}

    x, y = torch.tensor([1.0, 2.0], device=device), torch.tensor([3.0, 4.0], device=device)
    result = fn(Pair(x, 0.5), {"a": [y, None]}, power=3, name="cube")
    assert result.pop("name") == "cube"
    assert_close(result, {"total": x**3 + y / 2, "parts": [Pair(x, None)]})


def test_static_values_differ_by_type_and_sign():
    scale, x = to_torch(lambda x, by: x / by), torch.ones(1)
    assert [scale(x, by).item() for by in (0.0, -0.0)] == [np.inf, -np.inf]
    assert scale(x, np.sqrt(2)).dtype == torch.float32
    add = to_torch(lambda x, y: x + y)
    assert [add(x.int(), y).dtype for y in (1, 1.0)] == [torch.int32, torch.float32]


def test_result_structure_may_depend_on_shapes():
    rows = to_torch(lambda x: list(x))
    assert [len(rows(torch.ones(n))) for n in (2, 3, 2)] == [2, 3, 2]


def test_function_accepts_jax_arrays_numpy_arrays_and_keys(device):
    noisy = to_torch(lambda x, shift, key: x + shift + jax.random.uniform(key, x.shape))
    for seed in (0, 1):
        key, shift = jax.random.key(seed), np.float32([seed, 2])
        expected = torch.tensor(np.array(shift + jax.random.uniform(key, (2,))), device=device)
        assert_close(noisy(torch.zeros(2, device=device), shift, key), expected)


def test_closures_and_callbacks_may_use_default_jax_devices(device):
    committed, uncommitted = jax.device_put(np.ones(5000), jax.devices(device)[0]), jnp.ones(5000)

    @to_torch
    def fn(x):
        return jax.pure_callback(
            lambda x: np.asarray(jnp.square(x)), x, x + committed + uncommitted
        )

    assert (fn(torch.ones(5000, device=device)) == 9).all()


DTYPES = (
    "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float8_e4m3fn float8_e5m2 bfloat16 "
    "float16 float32 float64 complex64 complex128"
)


@pytest.mark.parametrize("name", DTYPES.split())
def test_round_trip_preserves_bits_of_every_dtype(name, device):
    dtype = getattr(torch, name)
    modulus = 2 if dtype == torch.bool else 60  # No NaNs
    bits = torch.arange(6 * dtype.itemsize, dtype=torch.uint8, device=device).remainder(modulus)
    result = identity(bits.view(dtype).view(2, 3))
    assert (result.dtype, result.device.type) == (dtype, device)
    assert torch.equal(result.flatten().view(torch.uint8), bits)
    assert not jax.enable_x64.value


def test_x64_inputs_compute_in_64_bits(device):
    assert double(torch.tensor(2**40 + 1, device=device)).item() == 2**41 + 2
    assert double(torch.tensor(0.1, dtype=torch.float64, device=device)).item() == 0.2


def test_numpy_constant_works_with_and_without_x64():
    scale, order = np.array([0.1, 0.2]), np.array([1, 0])
    jitted = jax.jit(lambda x: (x * scale)[order])
    for dtype in (torch.float32, torch.float64, torch.float32):
        expected = torch.tensor([0.2, 0.1], dtype=dtype)
        assert torch.equal(to_torch(jitted)(torch.ones(2, dtype=dtype)), expected)
    np.testing.assert_array_equal(jitted(np.ones(1)), np.float32([0.2, 0.1]))


def test_int64_indices_do_not_promote_float32_results(device):
    def loss(logits, labels):
        selected = jax.nn.one_hot(labels, 3) * logits
        return selected.sum(), selected.astype(jnp.float64), labels + 1

    logits = torch.ones(2, 3, device=device, requires_grad=True)
    results = to_torch(loss)(logits, torch.tensor([0, 2], device=device))
    assert [result.dtype for result in results] == [torch.float32, torch.float64, torch.int64]
    results[0].backward()
    assert logits.grad.tolist() == [[1, 0, 0], [0, 0, 1]]


def test_int64_indices_preserve_loop_types_and_random_values():
    def fn(x, indices, key):
        total, _ = jax.lax.scan(
            lambda total, v: (total + v * jnp.ones(()), None), x[0], x[indices % 3]
        )
        return total + jax.random.normal(key), indices + 1

    key = jax.random.key(0)
    total, indices = to_torch(fn)(torch.ones(3), torch.tensor([0, 2**40]), key)
    assert total.item() == pytest.approx(3 + jax.random.normal(key).item())
    assert indices.tolist() == [1, 2**40 + 1]
    assert to_torch(lambda i: (i.astype(int), jnp.ones(1)))(indices)[0].tolist() == indices.tolist()
    samples = to_torch(lambda i, key: jax.random.bernoulli(key, 0.5, (32,))[i])(
        torch.arange(32), key
    )
    assert samples.tolist() == jax.random.bernoulli(key, 0.5, (32,)).tolist()
    largest = to_torch(lambda x: (x.max() + 2**40, jnp.ones(1)))(indices)
    assert largest[0].item() == 2**41 + 1
    assert to_torch(lambda x: jnp.ones(1) * (x.max() > 0))(indices).dtype == torch.float32


LAYOUTS = {
    "transposed": lambda x: x.t(),
    "stepped": lambda x: x[::2, 1::3],
    "stride 0": lambda x: x[:1].expand(5, -1),
    "unaligned": lambda x: x.flatten()[1:],
    "axes of one": lambda x: x[None, :1].permute(2, 0, 1),
    "scalar": lambda x: x[1, 2],
    "empty": lambda x: x[:0],
    "conjugate bit": lambda x: torch.complex(x, x).conj(),
    "negative bit": lambda x: torch.complex(x, x).conj().imag,
    "negative bfloat16": lambda x: torch._neg_view(x.bfloat16()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_function_accepts_any_tensor_layout(layout, device):
    x = LAYOUTS[layout](torch.arange(24.0, device=device).view(4, 6))
    assert_close(double(x), x * 2)
    row_major = tensors.to_row_major(x)  # The conversion that CUDA tensors use.
    if x.numel():
        assert_close(torch.from_dlpack(tensors.to_array_view(row_major) * 2), x * 2)


def test_contiguous_tensor_is_not_copied(device):
    x = torch.ones(1024, dtype=torch.float64, device=device)
    assert tensors.to_numpy(host := x.cpu()).ctypes.data == host.data_ptr()
    assert tensors.to_array_view(tensors.to_row_major(x)).unsafe_buffer_pointer() == x.data_ptr()


def test_cached_view_reads_current_values_and_retains_no_memory(device):
    x, compute_sum = torch.ones(1024, device=device), jax.jit(jnp.sum)
    view, reference = tensors.to_array_view(x), StorageWeakRef(x.untyped_storage())
    for value in (1, 2):
        assert x.fill_(value).sum().item() == compute_sum(view)
        assert tensors.to_array_view(x) is view
    del x
    assert reference.expired()


def test_input_can_be_overwritten_after_call_returns(device):
    slow = to_torch(lambda x: (x @ x @ x).sum() * 0 + x)
    x = torch.zeros(300, 300, device=device)
    for value in range(20):
        result = slow(x.fill_(value))
        x.fill_(-1)
        assert (result == value).all()


def test_results_share_no_memory(device):
    constant = jnp.ones(4)
    aliases = to_torch(lambda x: (x, x, x.reshape(2, 2), constant, jnp.ones(4)))
    x = torch.ones(4, device=device)
    for _ in range(2):
        for result in aliases(x):
            assert result.add_(1).flatten().tolist() == [2] * 4
    assert x.tolist() == constant.tolist() == [1] * 4


def test_function_survives_deepcopy_and_pickle():
    assert copy.deepcopy(double) is double
    assert pickle.loads(pickle.dumps(double))(torch.ones(1)).item() == 2


def test_invalid_calls_raise_descriptive_errors():
    with pytest.raises(TypeError, match="fn must be a JAX function"):
        to_torch(torch.nn.ReLU())
    with pytest.raises(TypeError, match="hashable value, got set"):
        identity({1})
    with pytest.raises(RuntimeError, match="cpu and meta"):
        identity([torch.ones(1), torch.ones(1, device="meta")])
    with pytest.raises(TypeError, match="returned a tensor"):
        to_torch(lambda x: torch.ones(1))(torch.ones(1))


@pytest.mark.parametrize("is_layout_known", [True, False])
@pytest.mark.parametrize("length", [0, 4, 2**16])
def test_result_is_resizable(length, is_layout_known, device, monkeypatch):
    if not is_layout_known:
        monkeypatch.setattr(storage, "find_cpu_allocator", lambda: None)
    x = torch.arange(2.0 * length, device=device).view(2, length)
    assert_close(double(x).resize_(2 * length + 100)[: 2 * length], 2 * x.flatten())
    out = double(x).resize_(0)
    assert_close(torch.cat([x, x], out=out), torch.cat([x, x]))


def test_argument_remains_resizable(device):
    x = torch.ones(4, device=device)
    double(x)
    assert x.resize_(100)[:4].tolist() == [1] * 4


def test_large_cpu_result_is_not_copied_and_is_freed_with_its_tensor():
    array = jnp.ones(2**16, device=jax.devices("cpu")[0])
    address = array.unsafe_buffer_pointer()
    assert storage.to_resizable(torch.from_dlpack(array)).data_ptr() == address

    array = np.ones(2**16)
    tensor, reference = storage.to_resizable(torch.from_numpy(array)), weakref.ref(array)
    del array
    assert reference() is not None
    del tensor
    assert reference() is None


@pytest.mark.parametrize("is_compiled", [False, True])
def test_mutated_static_argument_is_traced_again(is_compiled):
    class Config:
        def __init__(self):
            self.scales = [2.0]

    traced_scales, config, x = [], Config(), torch.ones(1)

    @to_torch
    def scale_input(x, config):
        traced_scales.append(config.scales[0])
        return x * config.scales[0]

    def fn(x, config):
        return scale_input(x, config)

    fn = torch.compile(fn, backend="aot_eager") if is_compiled else fn
    for scale in (2.0, 2.0, 3.0, 2.0):
        config.scales[0] = scale
        assert fn(x, config).item() == scale
    assert traced_scales == [2.0, 3.0]
