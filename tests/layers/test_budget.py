import re

import jax
import jax.numpy as jnp
import pytest

from fnlib import layers
from fnlib.tuning import NothingFitsError, working_memory
from tests.layers.reference import create_layer

N, CHANNELS = 1024, 128
PAIR_BYTES = N * N * CHANNELS * 4


@pytest.fixture(autouse=True)
def choose_sizes_without_timing(monkeypatch, disable_optimizations):
    monkeypatch.setenv("FNLIB_TUNE", "off")


def create_abstract(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def compute_working_memory(fn, *args):
    return working_memory(jax.jit(fn).lower(*args).compile())


def test_block_at_1024_tokens_fits_in_four_pair_tensors():
    block, budget = create_layer(layers.PairformerBlock), 4 * PAIR_BYTES
    inputs = create_abstract(N, 384), create_abstract(N, N, CHANNELS), create_abstract(N)
    assert (
        compute_working_memory(lambda block, *xs: block(*xs, budget=budget), block, *inputs)
        <= budget
    )


def test_batch_runs_as_many_examples_as_fit():
    layer, budget = create_layer(layers.TriangleMultiplication, CHANNELS), 6 * PAIR_BYTES
    call = jax.vmap(lambda layer, z: layer(z, budget=budget), (None, 0))
    assert compute_working_memory(call, layer, create_abstract(3, N, N, CHANNELS)) <= budget


def test_backward_pass_fits_budget_that_error_suggests():
    layer, z = create_layer(layers.TriangleAttention, CHANNELS), create_abstract(N, N, CHANNELS)

    def compile_both_passes(budget):
        def step(layer, z, cotangent):
            update, backward = jax.vjp(lambda layer, z: layer(z, budget=budget), layer, z)
            return update, backward(cotangent)

        return compute_working_memory(step, layer, z, z)

    with pytest.raises(NothingFitsError, match="Raise the budget") as error:
        compile_both_passes(PAIR_BYTES // 2)
    required_bytes = int(re.search(r"\((\d+) bytes", str(error.value))[1])
    assert compile_both_passes(required_bytes) <= 1.1 * required_bytes < 1.5 * PAIR_BYTES
