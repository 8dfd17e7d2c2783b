"""Sizes fit the budget, and are tuned once."""

import gc
import pathlib
import re
import subprocess
import sys
import textwrap
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib.chunking import ChunkSizeTuner, NothingFitsError, Sum, chunk, share_budget
from fnlib.chunking._loop import size_search
from fnlib.tuning import working_memory
from tests.chunking.helpers import (
    add_tolerance,
    assert_close,
    compute_attention,
    compute_memory,
    create_normal,
    create_struct,
    to_loss,
)

Q, K = create_normal(509, 4), create_normal(1024, 4)
BUDGET = 2**19


@pytest.fixture(autouse=True)
def disable_timing(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "off")
    monkeypatch.delenv("FNLIB_CACHE_DIR", raising=False)


def sum_rows(*args):
    return sum(x.reshape(len(x), -1).sum(1) for x in jax.tree.leaves(args))


@pytest.mark.parametrize(
    "args", [(Q, Q), (Q[:, 0],), (Q[:5],), (Q.astype(np.int32),), ([Q],), ({"q": Q},)]
)
def test_tuner_misses_on_different_signature(args):
    tuner = ChunkSizeTuner()
    for arguments in [(Q,), args, (Q,), args]:
        tuner.tune(sum_rows, *arguments)
    assert (tuner.hits, tuner.misses) == (2, 2)


def test_tuner_key_depends_on_program_budget_and_max_size():
    tuner = ChunkSizeTuner()
    for k in (K, K + 1):
        size = tuner.tune(lambda q, k=k: compute_attention(q, k), Q, budget=BUDGET)
    assert (tuner.hits, tuner.misses) == (1, 1)
    assert tuner.tune(lambda q: compute_attention(q, K), Q, budget=BUDGET // 4) < size
    assert tuner.tune(lambda q: compute_attention(q, K), Q, budget=BUDGET, max_size=3) <= 3
    tuner.tune(lambda q: compute_attention(-q, K), Q, budget=BUDGET)
    assert (tuner.hits, tuner.misses) == (1, 4)
    chunk(lambda q: compute_attention(q, K), budget=BUDGET, tuner=tuner)(Q)
    assert (tuner.hits, tuner.misses) == (2, 4)


def test_tuner_hit_does_not_trace_or_retain_function():
    tuner, calls = ChunkSizeTuner(), []

    def fn(q):
        calls.append(q.shape)
        return 2 * q

    size = tuner.tune(fn, Q)
    calls.clear()
    assert tuner.tune(fn, jax.ShapeDtypeStruct(Q.shape, Q.dtype)) == size
    assert not calls
    reference = weakref.ref(fn)
    del fn
    gc.collect()
    assert reference() is None


@pytest.mark.optimized
def test_timed_size_fits_budget_and_has_reason(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    tuner = ChunkSizeTuner()
    chunked = chunk(compute_attention, (0, None), budget=BUDGET, tuner=tuner)
    assert_close(chunked(Q, K), compute_attention(Q, K))
    (choice,) = tuner.choices
    assert choice.reason.startswith("fastest of the sizes timed")
    assert choice.memory <= BUDGET


def test_tuner_selects_fastest_size(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    monkeypatch.setattr(
        size_search.SizeSearch, "measure_size", lambda self, size: size + 128**2 / size
    )
    assert ChunkSizeTuner().tune(compute_attention, Q, K, in_axes=(0, None), budget="1GiB") == 128


def test_tuning_stops_at_timeout(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    sizes, clock = [], [0.0]

    def measure_slowly(self, size):
        sizes.append(size)
        clock[0] += 0.6 * size_search.SEARCH_TIMEOUT_SECONDS
        return size

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr(size_search.SizeSearch, "measure_size", measure_slowly)
    tuner = ChunkSizeTuner()
    assert tuner.tune(compute_attention, Q, K, in_axes=(0, None), budget="1GiB") == min(sizes)
    assert len(sizes) == 2 and "timeout" in tuner.choices[0].reason


def test_debug_nans_ignores_generated_inputs(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    tuner = ChunkSizeTuner()
    chunked = chunk(
        lambda q, k: compute_attention(jnp.log(q - 1), k), (0, None), budget=BUDGET, tuner=tuner
    )
    with jax.debug_nans(True):
        assert np.isfinite(chunked(abs(Q) + 2, K)).all()
        assert "timed" in tuner.choices[0].reason
        with pytest.raises(FloatingPointError):
            chunked(Q, K)


def test_while_loop_is_never_timed(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")

    def loop_forever(q):
        return jax.lax.while_loop(lambda y: y[0, 0] > 0, jnp.abs, compute_attention(q, abs(K)))

    tuner = ChunkSizeTuner()
    tuner.tune(loop_forever, Q, budget=BUDGET)
    assert "never timed" in tuner.choices[0].reason


@pytest.mark.parametrize("batch", [None, 64])
def test_budget_holds_under_grad_and_vmap(batch):
    def transform(fn):
        gradient = jax.grad(to_loss(fn), 1)
        return jax.vmap(gradient, (None, 0)) if batch else gradient

    args = (Q[:61], create_normal(batch, 1024, 4)) if batch else (Q, K)
    tuner = ChunkSizeTuner()
    chunked = transform(chunk(compute_attention, (0, None), budget=BUDGET, tuner=tuner))
    assert_close(jax.jit(chunked)(*args), jax.jit(transform(compute_attention))(*args))
    assert [choice.memory <= BUDGET for choice in tuner.choices] == [True, True]

    # Both loops together, compiled only. The unchunked scores take 2 GiB or more.
    args = (
        (create_struct(1024, 4), create_struct(batch, 2**15, 4))
        if batch
        else (create_struct(2**15, 4),) * 2
    )
    chunked = transform(chunk(compute_attention, (0, None), budget=2**26))
    assert compute_memory(chunked, *args) <= add_tolerance(2**26)


def test_tuned_sum_matches_for_prime_length():
    chunked = chunk(lambda q, k: compute_attention(q, k).sum(0), (0, None), Sum, budget=BUDGET)
    assert_close(chunked(Q, K), compute_attention(Q, K).sum(0))


def test_prime_batch_is_split_into_multiple_examples():
    tuner, q = ChunkSizeTuner(), create_normal(1009, 1, 4)
    chunked = jax.vmap(chunk(compute_attention, (0, None), budget=BUDGET, tuner=tuner), (0, None))
    get_gradients = [
        jax.jit(jax.grad(to_loss(f), (0, 1)))(q, K) for f in (chunked, compute_attention)
    ]
    assert_close(*get_gradients)
    assert all(1 < choice.value < 1009 for choice in tuner.choices)


@pytest.mark.optimized
def test_share_budget_counts_intermediates_and_splits_batch():
    def apply_two_loops(x, w, budget):
        hidden = chunk(lambda x: jnp.tanh(x @ w), budget=budget, max_size=2)(x)
        return chunk(lambda hidden: hidden @ w.T, budget=budget, max_size=2)(hidden)

    def get_gradients(fn):
        return jax.grad(to_loss(jax.vmap(fn, (0, None))), (0, 1))

    x, w, hidden_bytes = create_normal(8, 64, 2), create_normal(2, 1024), 64 * 1024 * 4
    compiled = (
        jax.jit(get_gradients(share_budget(apply_two_loops, 5 * hidden_bytes)))
        .lower(x, w)
        .compile()
    )
    assert_close(compiled(x, w), get_gradients(lambda x, w: jnp.tanh(x @ w) @ w.T)(x, w), 1e-3)
    assert working_memory(compiled) <= 5.5 * hidden_bytes
    with pytest.raises(NothingFitsError, match="unchunked values"):
        share_budget(apply_two_loops, hidden_bytes // 2)(x[0], w)


def test_share_budget_never_splits_batch_of_rbg_keys():
    def fn(key, budget):
        return chunk(jnp.sum, out_axes=Sum, size=8, budget=budget)(jax.random.normal(key, (64, 64)))

    keys = jax.random.split(jax.random.key(0, impl="rbg"), 16)
    with pytest.raises(NothingFitsError):
        jax.vmap(share_budget(fn, 100_000))(keys)


def test_broadcast_inputs_are_not_copied():
    x, bias = (jax.ShapeDtypeStruct((3, rows, 64, 64), jnp.float32) for rows in (100, 1))
    chunked = chunk(lambda x, bias: (x @ bias).sum(1), size=2, batch_axes=2)
    assert compute_memory(chunked, x, bias) < 20 * 64 * 64 * 4


@pytest.mark.parametrize("size", [None, 64])
def test_nothing_fits_error_reports_sufficient_budget(size):
    with pytest.raises(NothingFitsError, match="smallest chunk size") as error:
        chunk(compute_attention, (0, None), size=size, budget=1000)(Q, K)
    required_bytes = int(re.search(r"\((\d+) bytes\)", str(error.value))[1])
    assert (
        chunk(compute_attention, (0, None), size=size, budget=required_bytes)(Q, K).shape == Q.shape
    )


@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="reads resident memory"
)
def test_resident_memory_stays_within_budget():
    script = """
        import jax
        from benchmarks.harness.memory import measure_temporary_mib
        from benchmarks.workloads.memory_programs import create_normal
        from fnlib.chunking import autochunk, chunk

        attend = lambda q, k: jax.nn.softmax(q @ k.T) @ k
        x = create_normal(0, 8, 2048, 4)  # The unchunked scores take 128 MiB.
        for fn in chunk(attend, (0, None), budget="8MiB"), autochunk(attend, "8MiB"):
            step = jax.jit(jax.vmap(jax.value_and_grad(lambda q, k: fn(q, k).var(), (0, 1))))
            print(measure_temporary_mib(lambda: step(x, x)))
    """
    command, root = (
        [sys.executable, "-c", textwrap.dedent(script)],
        pathlib.Path(__file__).parents[3],
    )
    peaks = subprocess.check_output(command, cwd=root, text=True).split()
    assert [float(peak) <= 8 + 32 for peak in peaks] == [True, True]
