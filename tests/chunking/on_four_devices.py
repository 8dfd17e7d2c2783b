"""Tests that need four devices. `test_devices.py` runs them in a separate process."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from fnlib import layers
from fnlib.chunking import ChunkSizeTuner, Sum, autochunk, chunk, share_budget
from fnlib.tuning import working_memory
from tests.chunking.helpers import assert_close, compute_attention, create_normal, to_loss
from tests.layers import reference

AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]


@pytest.fixture(autouse=True)
def disable_timing(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "off")


def create_mesh(shape, axis_type=AxisType.Auto):
    names, devices = ("a", "b")[: len(shape)], jax.devices()[: math.prod(shape)]
    return jax.make_mesh(shape, names, axis_types=(axis_type,) * len(shape), devices=devices)


def shard_array(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def create_sharded_struct(mesh, spec, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, P(*spec)))


def get_all_gather_sizes(compiled):
    """Return the number of elements in the result of each all-gather."""
    shapes = re.findall(r"= \w+\[([\d,]*)\]\S* all-gather", compiled.as_text())
    return [math.prod(map(int, shape.split(","))) for shape in shapes]


def compile_and_run(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile()
    return compiled(*args), compiled


@pytest.mark.parametrize(("axis_type", "size"), [(AxisType.Auto, None), (AxisType.Explicit, 7)])
def test_each_device_loops_over_local_rows(axis_type, size):
    def attend_and_sum(q, k):
        rows = compute_attention(q, k)
        return rows, jnp.square(rows).sum(0)

    def chunked(q, k):
        return chunk(lambda q: attend_and_sum(q, k), out_axes=(0, Sum), size=size)(q)

    mesh, q, k = create_mesh((4,), axis_type), create_normal(100, 4), create_normal(9, 4)
    with jax.set_mesh(mesh):
        step = jax.value_and_grad(to_loss(chunked), (0, 1))
        result, compiled = compile_and_run(step, shard_array(q, mesh, "a"), shard_array(k, mesh))
    assert_close(result, jax.jit(jax.value_and_grad(to_loss(attend_and_sum), (0, 1)))(q, k))
    assert result[1][0].sharding.shard_shape(q.shape) == (25, 4)
    assert not get_all_gather_sizes(compiled)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_sharded_vmap_with_keys_gathers_nothing(axis_type):
    def add_noise(rows, keys):
        return rows + jax.vmap(lambda key: jax.random.normal(key, (3,)))(keys)

    mesh, x, keys = (
        create_mesh((2, 2), axis_type),
        create_normal(6, 10, 3),
        jax.random.split(jax.random.key(0), 10),
    )
    args = shard_array(x, mesh, "b", "a"), shard_array(keys, mesh, "a")
    result, compiled = compile_and_run(jax.vmap(chunk(add_noise, size=3), (0, None)), *args)
    assert_close(result, jax.jit(jax.vmap(add_noise, (0, None)))(x, keys))
    assert result.sharding.shard_shape(x.shape) == (3, 5, 3)
    assert not get_all_gather_sizes(compiled)


def test_jit_in_shardings_are_respected(float64):
    q, k = create_normal(12, 4).astype(float), create_normal(9, 4).astype(float)
    shardings = [NamedSharding(create_mesh((3,)), spec) for spec in (P("a"), P())]
    result = jax.jit(
        chunk(compute_attention, (0, None), size=5, check=False), in_shardings=shardings
    )(q, k)
    assert_close(result, compute_attention(q, k), 1e-12)


@pytest.mark.parametrize("wrap", [functools.partial(chunk, in_axes=(0, None)), autochunk])
def test_tight_budget_works_in_shard_map_and_under_mesh(wrap):
    def fn(x, w):
        return jnp.sin(jnp.sin(x @ w.T) @ w / 999)

    def gradient(fn):
        return jax.jit(jax.grad(lambda x, w: fn(x, w).sum(), 1))

    mesh, x, w, bounded = (
        create_mesh((2,)),
        create_normal(1030, 4),
        create_normal(2048, 4),
        wrap(fn, budget="2MiB"),
    )
    expected = gradient(fn)(x, w)
    manual = jax.shard_map(bounded, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    assert_close(gradient(manual)(x, w), expected)
    with jax.set_mesh(mesh):
        assert_close(gradient(bounded)(shard_array(x, mesh, "a"), w), expected)


def test_budget_is_per_device():
    tuner, budget, mesh = ChunkSizeTuner(), 2**22, create_mesh((4,))
    gradient = jax.grad(
        lambda q, k: chunk(compute_attention, (0, None), budget=budget, tuner=tuner)(q, k).sum()
    )
    compiled = jax.jit(gradient).lower(
        create_sharded_struct(mesh, ["a"], 4096, 4), create_sharded_struct(mesh, [], 4096, 4)
    )
    assert budget / 8 < working_memory(compiled.compile()) <= budget


def test_row_sharded_block_gathers_no_pair_tensor():
    mesh, (_, (s, z), masks) = (
        create_mesh((4,), AxisType.Explicit),
        reference.create_example("block", n=8),
    )
    sizes = reference.BLOCK | {"hidden": 4}
    block = reference.create_layer(
        layers.PairformerBlock, reference.SINGLE, reference.PAIR, **sizes
    )
    args = block, shard_array(s, mesh, "a"), shard_array(z, mesh, "a"), *masks
    result, compiled = compile_and_run(lambda block, *xs: block(*xs, chunk_size=2), *args)
    reference.assert_close(result, reference.apply(block, s, z, *masks))
    assert result[1].sharding.shard_shape(z.shape) == (2, *z.shape[1:])
    assert max(get_all_gather_sizes(compiled)) <= 2 * 8 * 8  # The biases of two heads.


def test_layer_gradient_matches_with_sharded_batch_and_rows():
    mesh, (layer, (z,), (mask,)) = create_mesh((2, 2)), reference.create_example("ending", 2, n=8)
    gradient = jax.grad(to_loss(lambda layer, z: layer(z, mask, chunk_size=8)), (0, 1))
    result, compiled = compile_and_run(gradient, layer, shard_array(z, mesh, "a", "b"))
    assert_close(result, jax.jit(gradient)(layer, z))
    assert max(get_all_gather_sizes(compiled), default=0) <= 2 * 8 * 8


def test_layer_memory_decreases_with_device_count():
    layer, n = reference.create_layer(layers.TriangleMultiplication, 128), 1024
    pair = n * n * 128 * 4

    def compute_memory(devices, budget):
        z = create_sharded_struct(create_mesh((devices,)), ["a"], n, n, 128)
        used = working_memory(
            jax.jit(lambda z: layer(z, budget=budget, chunk_size=2)).lower(z).compile()
        )
        assert used <= budget
        return used

    assert compute_memory(4, 3 * pair) < 0.6 * compute_memory(2, 6 * pair)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Raise the budget"):
        compute_memory(4, pair // 2)


@pytest.mark.parametrize("manual", [False, True])
def test_each_device_splits_local_batch(manual):
    def call(layer, z):
        return layer(z, budget=200_000, chunk_size=1)

    mesh, (layer, (z,), _) = create_mesh((4,)), reference.create_example("outgoing", 64, n=16)
    specs = {"mesh": mesh, "in_specs": (P(), P("a")), "out_specs": P("a")}
    result, compiled = compile_and_run(
        jax.shard_map(call, **specs) if manual else call, layer, shard_array(z, mesh, "a")
    )
    reference.assert_close(result[63], reference.apply(layer, z[63], np.ones((16, 16))))
    assert working_memory(compiled) <= 200_000
    assert not get_all_gather_sizes(compiled)


def test_share_budget_counts_replicated_values_in_full():
    def fn(x, w, budget):
        return chunk(jnp.dot, (0, None), budget=budget)(x, jnp.tanh(w[:, None] * w))

    args = (
        create_sharded_struct(create_mesh((4,)), ["a"], 8, 8192),
        create_sharded_struct(create_mesh((4,)), [], 8192),
    )
    with pytest.raises(jax.errors.JaxRuntimeError, match="Raise the budget"):
        jax.jit(share_budget(fn, "200MiB")).lower(*args).compile()


def test_share_budget_accepts_collectives_and_closures():
    def total(x):
        def fn(budget):
            return jax.lax.psum(chunk(jnp.tanh, budget=budget)(x).sum(), "a")

        return share_budget(fn, "1MiB")()

    x, mapped = (
        create_normal(8, 3),
        jax.shard_map(total, mesh=create_mesh((4,)), in_specs=P("a"), out_specs=P()),
    )
    assert_close(jax.jit(mapped)(x), np.tanh(x).sum())


def test_lowered_program_identifies_function():
    def key(factor):
        lowered = jax.jit(chunk(lambda x: x * factor, size=2)).lower(
            create_sharded_struct(create_mesh((4,)), ["a"], 16)
        )
        return re.sub(r'backend_config = "\d+"', "", lowered.as_text())  # An address.

    assert key(2.0) == key(2.0) != key(3.0)


def test_callback_matches_on_sharded_input():
    def fn(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    assert_close(
        chunk(fn, size=2)(shard_array(create_normal(8, 3), create_mesh((4,)), "a")),
        np.sin(create_normal(8, 3)),
    )


def test_cross_device_sum_accumulates_in_float32():
    x = shard_array(np.float16([4e4] * 8 + [-4e4] * 7 + [0]), create_mesh((4,)), "a")
    assert chunk(jnp.sum, out_axes=Sum, size=1)(x) == np.float16(4e4)


def test_high_level_primitive_matches_under_explicit_mesh():
    mesh, x = create_mesh((4,), AxisType.Explicit), create_normal(16, 3)
    with jax.set_mesh(mesh):
        assert_close(chunk(jnp.frexp, size=3)(shard_array(x, mesh, "a")), np.frexp(x))
