"""`autochunk` keeps the result and meets the budget, with no axis named."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from benchmarks.workloads import memory_programs as workloads
from fnlib.chunking import NothingFitsError, autochunk, chunk
from fnlib.layers import TriangleAttention, resize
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

KIB = 1024
KEY = jax.random.key(0)
X, Y = create_normal(251, 4), create_normal(307, 4)


@pytest.fixture(autouse=True)
def disable_timing(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "off")


def assert_fits_and_matches(fn, args, budget, transform=lambda f: f):
    unchunked, chunked = (
        jax.jit(transform(f)).lower(*args).compile() for f in (fn, autochunk(fn, budget))
    )
    assert working_memory(chunked) <= budget < working_memory(unchunked)
    assert_close(chunked(*args), unchunked(*args))


WORKLOADS = {
    "attention": (lambda: workloads.create_attention(250, head_count=2, width=4), 100),
    "pairformer": (lambda: workloads.create_pairformer_block(48, channels=8), 480),
    "loss": (lambda: workloads.create_language_model_loss(200, 1000, 4), 80),
    "kernel": (lambda: workloads.create_kernel_times_vector(509, 4), 64),
    "neighbours": (lambda: workloads.create_nearest_neighbours(211, 1000, 4), 80),
}


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.optimized
def test_workload_fits_budget(workload):
    create_workload, budget = WORKLOADS[workload]
    assert_fits_and_matches(*create_workload(), budget * KIB)


@pytest.mark.parametrize("workload", ["attention", "loss"])
def test_workload_gradient_fits_budget(workload):
    create_workload, budget = WORKLOADS[workload]
    fn, args = create_workload()
    assert_fits_and_matches(jax.grad(to_loss(fn), (0, 1)), args, 2 * budget * KIB)


def compute_reductions(x, y):
    scores = jnp.sin(x @ y.T)
    return scores.argmax(1), scores.max(0), scores.sum(0), (scores > 0.99).any(0), scores.min()


def normalize_kernel(x, y):
    kernel = jnp.exp(jnp.sin(x @ y.T))
    kernel /= kernel.sum(0)
    kernel /= kernel.sum(1, keepdims=True)
    return kernel.T @ x


def compute_contrastive_loss(x, y):
    logits = x @ y[: len(x)].T
    return (jax.nn.logsumexp(logits, 0) + jax.nn.logsumexp(logits, 1) - 2 * jnp.diag(logits)).mean()


def scan_layers(x, y):
    return lax.scan(
        lambda x, scale: (jax.jit(compute_attention)(x * scale, y), x[0]), x, jnp.arange(3.0)
    )


def apply_dropout_attention(x, y):
    weights = jax.nn.softmax(x @ y.T)
    return (weights * jax.random.bernoulli(KEY, 0.9, weights.shape)) @ y


def apply_selective_scan(x, y):
    """Apply a Mamba layer with 251 steps, 16 channels and 8 states."""
    inputs, modes = jnp.tile(x, (1, 4)), jnp.tile(y[:251], (1, 2))
    decay = jnp.exp(-abs(inputs)[:, :, None] * jnp.linspace(0.1, 1, 8))
    drive = inputs[:, :, None] * modes[:, None]

    def update_state(state, step):
        state = step[0] * state + step[1]
        return state, state @ step[2]

    return lax.scan(update_state, jnp.zeros((16, 8)), (decay, drive, modes))[1] / 100


def solve_sinkhorn(x, y):
    kernel = jnp.exp(jnp.sin(x @ y.T))
    return lax.fori_loop(0, 3, lambda _, u: 1 / (kernel @ (1 / (kernel.T @ u))), jnp.ones(len(x)))


def solve_conjugate_gradient(x, y):
    kernel = jnp.exp(-jnp.square(x[:, None] - x).sum(2)) + 10 * jnp.eye(len(x))
    return jax.scipy.sparse.linalg.cg(lambda v: kernel @ v, x[:, 0], maxiter=8)[0]


def attend_and_print(x, y):
    jax.debug.callback(lambda _: None, x.mean())
    return jax.nn.relu(jax.nn.softmax(x @ y.T)) @ y


PROGRAMS = {
    "dropout": apply_dropout_attention,
    "categorical": lambda x, y: jax.random.categorical(KEY, x @ y.T),
    "approx_max_k": lambda x, y: lax.approx_max_k(x @ y.T, 5),
    "bincount": lambda x, y: jnp.bincount(abs(x @ y.T).astype(int).ravel(), length=8),
    "scatter_add": lambda x, y: y[:8, 0].at[abs(x @ y.T).astype(int)].add(0.25),
    "searchsorted": lambda x, y: jnp.searchsorted(jnp.arange(9.0), x @ y.T).sum(1),
    "selective scan": apply_selective_scan,
    "sinkhorn loop": solve_sinkhorn,
    "conjugate gradient": solve_conjugate_gradient,
    "debug effect": attend_and_print,
    "several outputs and reductions": compute_reductions,
    "several regions": normalize_kernel,
    "contrastive loss": compute_contrastive_loss,
    "jit in scan": scan_layers,
    "cond": lambda x, y: lax.cond(x[0, 0] < 9, compute_attention, lambda x, y: x, x, y),
    "while": lambda x, y: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, compute_attention(c[1], y)), (0, x)
    ),
    "after a chunk": lambda x, y: compute_attention(chunk(jnp.sin, size=100)(x), y),
    "around a chunk": lambda x, y: chunk(compute_attention, (0, None))(x, y),
    "resize": lambda x, y: resize(x, (512,), axes=(1,)).max(1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_fits_budget(name):
    assert_fits_and_matches(PROGRAMS[name], (X, Y), 64 * KIB)


@pytest.mark.parametrize("function", [apply_dropout_attention, apply_selective_scan])
def test_dropout_and_scan_gradients_fit_budget(function):
    assert_fits_and_matches(jax.grad(to_loss(function), (0, 1)), (X, Y), 256 * KIB)


def test_custom_rule_is_split_despite_io_callback():
    def attend_and_log(x, y):
        jax.experimental.io_callback(lambda: None, None)
        return jax.nn.relu(x @ y.T) @ y

    assert_fits_and_matches(attend_and_log, (X, Y), 64 * KIB)
    with pytest.raises(NothingFitsError, match="Differentiate inside autochunk"):
        jax.grad(to_loss(autochunk(attend_and_log, 64 * KIB)))(X, Y)


def test_loss_gradients_share_one_loop():
    def loss(hidden, weights, labels):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ weights, labels).mean()

    args = create_normal(2, 256, 8), create_normal(8, 1001), np.zeros((2, 256), np.int32)
    plan = autochunk(jax.value_and_grad(loss, (0, 1)), "200KiB").plan(*args)
    assert sum("[2,256,1001]" in loop.where for loop in plan.loops) <= 2  # One is the loss's own.


@pytest.mark.optimized
@pytest.mark.parametrize("token_count", [8, 1024])
def test_loss_does_not_copy_table_that_exceeds_budget(token_count):
    def compute_loss(hidden, table):
        return jax.nn.log_softmax(hidden @ table.T)[:, 0].mean()

    args, budget = (create_struct(token_count, 512), create_struct(32_000, 512)), 16 * 2**20
    assert compute_memory(autochunk(compute_loss, budget), *args) <= budget


def test_custom_rules_apply_and_backward_pass_fits():
    halved = jax.custom_vjp(lambda s: s)
    halved.defvjp(lambda s: (s, None), lambda _, g: (g / 2,))
    rounded = jax.custom_jvp(lambda s: jnp.round(s))
    rounded.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))

    def fn(x, y):
        return jax.nn.softmax(halved(rounded(x[:, None, 0] * y[:, 0]))) @ y

    def gradient(f):
        return jax.jit(jax.grad(to_loss(f), (0, 1)))

    assert_close(gradient(autochunk(fn, 128 * KIB))(X, Y), gradient(fn)(X, Y))
    large = create_struct(2**14, 4)  # Compiled only. The unchunked scores take 1 GiB.
    assert compute_memory(gradient(autochunk(fn, 2**26)), large, large) <= add_tolerance(2**26)


def test_inner_layer_uses_outer_budget():
    layer = jax.eval_shape(lambda: TriangleAttention(4, 1, 4, key=jax.random.key(0)))
    plan = autochunk(lambda layer, z: layer(z), "256KiB").plan(layer, create_struct(64, 64, 4))
    assert plan.memory <= 256 * KIB < plan.memory_before


def test_plan_includes_outer_vmap():
    assert_fits_and_matches(
        compute_attention,
        (create_normal(5, 251, 4), Y),
        400 * KIB,
        lambda f: jax.vmap(f, (0, None)),
    )


def test_function_that_fits_is_unchanged():
    chunked = autochunk(compute_attention, "64MiB")
    assert "No loops are needed" in str(chunked.plan(X, Y))
    assert "while" not in jax.jit(chunked).lower(X, Y).as_text()
    np.testing.assert_array_equal(
        autochunk(compute_attention)(X, Y), jax.jit(compute_attention)(X, Y)
    )


def test_plan_reports_value_line_and_axis(capsys):
    chunked = autochunk(compute_attention, "64KiB", verbose=True)
    plan = chunked.plan(X, Y)
    (loop,) = plan.loops
    assert (loop.axis, loop.length) == (0, 251)
    assert plan.memory <= 64 * KIB < plan.memory_before
    assert "f32[251,307]" in str(plan)
    assert "softmax(queries @ keys.T)" in str(plan)
    chunked(X, Y)
    assert capsys.readouterr().out.strip() == str(plan)


def test_error_names_materialized_value():
    def select_median(x, y):
        return jnp.sort((x @ y.T).ravel())[1000:1010]

    with pytest.raises(NothingFitsError, match=r"needs .* be materialized .*test_autochunk\.py"):
        autochunk(select_median, "64KiB")(X, Y)


def test_ordered_effects_run_once_in_order():
    events = []

    def fn(x, y):
        jax.debug.callback(lambda: events.append("before"), ordered=True)
        result = jnp.sin((x + jax.random.normal(jax.random.key(0), x.shape)) @ y.T) @ y
        jax.debug.callback(lambda _: events.append("after"), result, ordered=True)
        return result

    assert_close(autochunk(fn, "64KiB")(X, Y), jax.jit(fn)(X, Y))
    jax.effects_barrier()
    assert events == ["before", "after"] * 2


def test_draw_from_rbg_keys_is_never_split():
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0, impl="rbg"), 256))
    draw_maxima = jax.vmap(lambda key: jax.random.bits(key, (256,)).max())
    with pytest.raises(NothingFitsError):
        autochunk(draw_maxima, "64KiB").plan(keys)


def test_decorated_method_passes_static_leaves():
    class Model(eqx.Module):
        y: jax.Array

        @autochunk
        def __call__(self, x, *, label):
            return {label: compute_attention(x, self.y), "note": "text"}

    actual = Model(jnp.asarray(Y))(X, label="out")
    assert actual["note"] == "text"
    assert_close(actual["out"], compute_attention(X, Y))
