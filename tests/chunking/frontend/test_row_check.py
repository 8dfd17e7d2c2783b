"""`chunk` rejects a function if and only if its result would depend on the chunk size."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fnlib.chunking import Sum, chunk
from fnlib.chunking._frontend import row_check
from tests.chunking.helpers import assert_close, create_normal

X = create_normal(7, 4)
KEY = jax.random.key(0)


@jax.custom_jvp
def center_rows(x):
    return x - x.mean(0)


center_rows.defjvp(lambda primals, tangents: (center_rows(*primals), center_rows(*tangents)))


def apply_callback(function, x):
    return jax.pure_callback(lambda x: function(np.asarray(x)), jax.typeof(x), x)


def shift_rows(x):
    return jnp.pad(x, ((1, 0), (0, 0)))[:-1]


def iterate_until_converged(x):
    return lax.while_loop(lambda y: (y < 3).any(), lambda y: jnp.where(y < 3, y + 1, y), x)


MIXING = {
    "softmax": lambda x: jax.nn.softmax(x, axis=0),
    "batch_norm": lambda x: x / x.std(0),
    "global_maximum": lambda x: x / x.max(),
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "sort": lambda x: jnp.sort(x, 0),
    "reverse": lambda x: x[::-1],
    "roll": lambda x: jnp.roll(x, 1, 0),
    "first_row": lambda x: x - x[0],
    "last_row": lambda x: x - x[-1],
    "set_row": lambda x: x.at[0].set(0),
    "set_row_beyond_chunk": lambda x: x.at[5].set(0),
    "take_row": lambda x: x - jnp.take(x, 0, axis=0),
    "gather": lambda x: x[x.argmax(1)],
    "stencil": lambda x: x - shift_rows(x),
    "diff": lambda x: jnp.diff(x, axis=0, prepend=0),
    "rare_branch": lambda x: jnp.where(x == 1234.5, shift_rows(x), x),
    "self_attention": lambda x: jax.nn.softmax(x @ x.T) @ x,
    "transposed": lambda x: jax.nn.softmax(x.T).T,
    "flattened": lambda x: jax.nn.softmax(x.ravel()).reshape(x.shape),
    "scatter_max": lambda x: x - jnp.zeros((1, 4)).at[jnp.zeros(len(x), int)].max(x),
    "convolution": lambda x: jnp.convolve(x[:, 0], jnp.ones(2), "same"),
    "fft": lambda x: jnp.fft.fft(x, axis=0),
    "barrier": lambda x: x - lax.optimization_barrier(x).mean(0),
    "after_callback": lambda x: jnp.cumsum(apply_callback(np.sin, x), 0),
    "recurrence": lambda x: lax.scan(lambda c, row: (c + row, c), jnp.zeros(4), x)[1],
    "scan": lambda x: lax.scan(lambda c, _: (c - c.mean(0), None), x, length=2)[0],
    "while": lambda x: lax.while_loop(lambda c: False, lambda c: c - c.mean(0), x),
    "cond": lambda x: lax.cond(True, lambda: x - x.mean(0), lambda: x),
    "checkpoint": jax.checkpoint(lambda x: x - x.mean(0)),
    "custom_jvp": center_rows,
    "nested_chunk": chunk(lambda columns: columns - columns.mean(0), 1, 1, size=2),
}

MIXING_WITHOUT_PROOF = {
    "associative_scan": lambda x: lax.associative_scan(jnp.add, x),
    "reshape": lambda x: x.reshape(4, -1).T,
    "tile": lambda x: jnp.tile(x, (2, 1)).reshape(len(x), -1),
    "shifted_index": lambda x: x[(jnp.arange(len(x)) + 1) % len(x)],
    "zero_last_row": lambda x: jnp.pad(x[:-1], ((0, 1), (0, 0))),
    "weak_callback": lambda x: apply_callback(lambda x: x + 1e-6 * np.roll(x, 1, 0), x),
    "rescale_if_large": lambda x: lax.cond(x.max() > 100, lambda: x / 2, lambda: x),
    "rare_predicate": lambda x: lax.cond((x == 42.5).any(), lambda: x / 2, lambda: x),
    "shared_trip_count": lambda x: lax.while_loop(lambda y: y.min() < 3, lambda y: y + 1, x),
    "periodic": lambda x: x.at[::2].mul(-1),
    "one_size_only": lambda x: x[::-1] if len(x) == 3 else x,
    "python_branch": lambda x: jnp.sin(x) if len(x) > 5 else jnp.cos(x),
}

PROVED = {
    "softmax": lambda x: jax.nn.softmax(x, axis=1),
    "layer_norm": lambda x: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True),
    "flatten": lambda x: jnp.tanh(x.reshape(-1, 2)).reshape(len(x), -1),
    "flatten_transposed": lambda x: jnp.tanh(x.T.ravel()).reshape(4, -1).T,
    "labels": lambda x: x[jnp.arange(len(x)), x.argmax(1)],
    "numpy_labels": lambda x: x[np.arange(len(x)), x.argmax(1)],
    "one_hot": lambda x: jnp.zeros_like(x).at[jnp.arange(len(x)), x.argmax(1)].set(1),
    "take_along_axis": lambda x: jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
    "map": lambda x: lax.map(jnp.cumsum, x),
    "scan_over_columns": lambda x: lax.scan(lambda c, y: (c + y, c), x[:, 0] * 0, x.T)[1].T,
    "batched_while": jax.vmap(lambda r: lax.while_loop(lambda c: c[0] < 3, lambda c: c + 1, r)),
    "solve": lambda x: jnp.linalg.solve(x[:, :, None] * x[:, None] + jnp.eye(4), x[..., None]),
    "window": lambda x: lax.reduce_window(x, -jnp.inf, jnp.logaddexp, (1, 3), (1, 1), "VALID"),
    "interp": lambda x: jnp.interp(x, jnp.linspace(-3, 3, 4), X[0]),
    "unused_statistic": lambda x: (x.mean(0), x * 2)[1],
    "constant": lambda x: jnp.ones(len(x)),
    "numpy_constant": lambda x: x + np.tile(X[0], (len(x), 1)),
    "nan": lambda x: jnp.where(x > 0, x, jnp.nan),
    "gradient": jax.grad(lambda x: jnp.sum(jax.nn.softmax(x) ** 2)),
    "shared_noise": lambda x: x * jax.random.normal(KEY, (4,)),
    "error_if": lambda x: eqx.error_if(x, x > 99, "too large"),
    "nested_chunk": chunk(jnp.sin, 1, 1, size=2),
}

VERIFIED = {
    "stacked_copies": lambda x: sum(jnp.split(jnp.sin(jnp.concatenate([x, 2 * x])), 2)),
    "python_loop": lambda x: jnp.stack([x[i] * 2 for i in range(len(x))]),
    "fori_loop": lambda x: lax.fori_loop(0, len(x), lambda i, y: y.at[i].set(x[i]), x * 0),
    "padded": lambda x: jnp.pad(x, 1)[1:-1, 2:] - x,
    "flat_index": lambda x: x.ravel()[4 * jnp.arange(len(x)) + x.argmax(1)],
    "callback": lambda x: apply_callback(np.sin, x),
    "convolution_per_row": lambda x: jax.vmap(jnp.convolve)(x, x),
    "reference": lambda x: jax.new_ref(2 * x)[...],
    "masked_iteration": iterate_until_converged,
    "fast_path": lambda x: lax.cond((x < 0).any(), jnp.abs, lambda x: x, x),
}

SUMS = {
    "sum": lambda x: x.sum(0),
    "gram": lambda x: 2 * x.T @ x / 3,
    "python_sum": lambda x: sum([x.sum(), -jnp.sin(x).sum()]),
    "count": lambda x: len(x),
    "mean_times_count": lambda x: x.mean() * len(x),
    "likelihood": lambda x: -0.5 * (x**2).sum() - len(x) * jnp.log(X[0, 0] ** 2),
    "histogram": lambda x: jnp.zeros(4).at[x.argmax(1)].add(1.0),
    "complex": lambda x: jnp.exp(1j * x).sum(0).conj().real,
    "zero": lambda x: jnp.zeros(3),
    "carry": lambda x: lax.scan(lambda c, row: (c + row, None), jnp.zeros(4), x)[0],
}

NOT_SUMS = {
    "mean": lambda x: x.mean(),
    "unbiased_mean": lambda x: x.sum() / (len(x) - 1),
    "maximum": lambda x: x.max(),
    "norm": lambda x: jnp.sqrt((x**2).sum()),
    "logsumexp": lambda x: jax.nn.logsumexp(x),
    "penalty": lambda x: x.sum() + 1.0,
    "concatenated_constant": lambda x: jnp.append(x.sum(0), 1.0),
    "ratio": lambda x: x.sum() / jnp.abs(x).sum(),
    "truncated": lambda x: x.sum().astype(int),
    "constant": lambda x: jnp.ones(3),
    "smoothed_histogram": lambda x: jnp.ones(4).at[x.argmax(1)].add(1.0),
    "carried_maximum": lambda x: lax.scan(lambda c, r: (jnp.maximum(c, r), None), X[0], x)[0],
}


@pytest.fixture
def forbid_verification(monkeypatch):
    monkeypatch.delattr(row_check, "find_size_dependent_output")


@pytest.mark.parametrize("name", MIXING)
def test_proof_rejects_row_mixing_with_source_line(name, forbid_verification):
    with pytest.raises(ValueError, match=r"test_row_check\.py:\d+.*mixes rows.*check=False"):
        jax.eval_shape(chunk(MIXING[name], size=3), X)


@pytest.mark.parametrize("name", MIXING_WITHOUT_PROOF)
def test_verification_rejects_row_mixing_with_source_line(name):
    with pytest.raises(ValueError, match=r"chunk size.*test_row_check\.py:\d+.*check=False"):
        jax.eval_shape(chunk(MIXING_WITHOUT_PROOF[name], size=3), X)


@pytest.mark.parametrize("size", [1, 3, 7, None])
def test_error_names_line_for_every_size(size):
    def apply_layer(x):
        y = jnp.tanh(x)
        y = jax.nn.softmax(y, axis=0)
        return y + 1

    line = inspect.getsourcelines(apply_layer)[1] + 2
    with pytest.raises(ValueError, match=rf"test_row_check\.py:{line} \(`y = jax.nn.softmax"):
        chunk(apply_layer, size=size)(X)


@pytest.mark.parametrize("name", PROVED)
def test_proof_accepts_row_wise_function(name, forbid_verification):
    function = PROVED[name]
    np.testing.assert_allclose(chunk(function, size=3)(X), jax.jit(function)(X), atol=1e-5)


@pytest.mark.parametrize("name", VERIFIED)
def test_verification_accepts_row_wise_function(name):
    function = VERIFIED[name]
    np.testing.assert_allclose(chunk(function, size=3)(X), jax.jit(function)(X), atol=1e-5)


def test_verification_generates_closed_over_tracers_and_prints_nothing(capsys):
    def compute(x, weights):
        def apply_rows(rows):
            jax.debug.print("chunk")
            return jnp.stack([row @ weights for row in rows])

        return chunk(apply_rows, size=4)(x)

    assert_close(jax.jit(compute)(X, X.T), X @ X.T)
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["chunk"] * 2


def test_unprovable_function_with_effects_is_rejected_without_running():
    calls = []

    def log_rows(x):
        return jax.experimental.io_callback(lambda x: calls.append(x) or x, jax.typeof(x), x)

    for options in ({"size": 3}, {"max_size": 3}, {"budget": X.nbytes // 2}):
        with pytest.raises(ValueError, match=r"io_callback.*has effects.*check=False"):
            chunk(log_rows, **options)(X)
    assert not calls


def test_unprovable_function_with_effects_runs_unchunked_if_it_fits():
    def center_rows(x):
        return jax.experimental.io_callback(lambda x: x - x.mean(0), jax.typeof(x), x)

    assert_close(chunk(center_rows)(X), X - X.mean(0))


def test_io_callback_without_results_does_not_prevent_test():
    row_counts = []

    def double_rows(x):
        jax.experimental.io_callback(lambda x: row_counts.append(len(x)), None, x)
        return jnp.stack([2 * row for row in x])

    assert_close(chunk(double_rows, size=3)(X), 2 * X)
    jax.effects_barrier()
    assert sum(row_counts) == len(X)


@pytest.mark.parametrize("name", SUMS)
def test_sum_over_rows_is_accepted(name):
    function = SUMS[name]
    actual = chunk(function, out_axes=Sum, size=3)(X)
    np.testing.assert_allclose(actual, jax.jit(function)(X), atol=1e-5)


@pytest.mark.parametrize("name", NOT_SUMS)
def test_other_reduction_is_rejected_as_sum(name):
    with pytest.raises(ValueError, match="would depend on the chunk size"):
        jax.eval_shape(chunk(NOT_SUMS[name], out_axes=Sum, size=3), X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x / len(x), "number of rows"),
        (lambda x: x / (len(x) + 1), "number of rows"),
        (lambda x: x / jnp.sqrt(len(x)), "number of rows"),
        (lambda x: x ** len(x), "number of rows"),
        (lambda x: x / max(len(x), 5), "number of rows"),
        (lambda x: x + jnp.arange(len(x))[:, None], "numbers the rows"),
        (lambda x: x + jnp.asarray(X)[: len(x)], r"test_row_check\.py.*numbers the rows"),
        (lambda x: x + X[: len(x)], r"test_row_check\.py.*numbers the rows"),
        (jnp.tril, "numbers the rows"),
        (lambda x: x + jnp.asarray(X)[jnp.arange(len(x))], "numbers the rows"),
        (lambda x: x + jax.random.normal(KEY, x.shape), "key that every chunk shares"),
        (lambda x: jax.vmap(jax.random.normal)(jax.random.split(KEY, len(x))), "key that every"),
        (lambda x: jax.random.categorical(KEY, x), "key that every"),
        (lambda x: jax.random.gamma(KEY, abs(x)), "key that every"),
    ],
)
def test_row_count_row_index_and_shared_key_are_rejected(function, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(chunk(function, size=3), X)


def test_shared_result_that_counts_rows_is_rejected():
    with pytest.raises(ValueError, match="number of rows"):
        jax.eval_shape(chunk(lambda x: (x, jnp.ones(2) / len(x)), 0, (0, None), size=3), X)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_rbg_keys_are_rejected(impl):
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0, impl=impl), 7))
    with pytest.raises(ValueError, match='"rbg" keys'):
        jax.eval_shape(chunk(jax.vmap(jax.random.normal), size=3), keys)


def test_per_row_keys_give_unchunked_values():
    def draw(keys, indices):
        folded = jax.vmap(jax.random.fold_in, (None, 0))(KEY, indices)
        return jax.vmap(jax.random.normal)(keys) + jax.vmap(jax.random.uniform)(folded), folded

    args = jax.random.split(KEY, 7), jnp.arange(7)
    (actual, actual_keys), (expected, expected_keys) = chunk(draw, size=3)(*args), draw(*args)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert (actual_keys == expected_keys).all()


def with_gradient_rule(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return identity


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: with_gradient_rule(lambda g: g / jnp.linalg.norm(g))(x * w),
        lambda x, w: x * with_gradient_rule(lambda g: g.clip(-1, 1))(w),
    ],
)
def test_custom_vjp_that_mixes_rows_is_rejected_only_when_differentiated(function):
    chunked = chunk(function, (0, None), size=3)
    assert_close(chunked(X, X[0]), X * X[0])
    with pytest.raises(ValueError, match=r"derivative would depend.*test_row_check\.py"):
        jax.grad(lambda w: chunked(X, w).sum())(X[0])


def test_custom_jvp_that_mixes_rows_is_rejected():
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (*primals, center_rows(*tangents)))
    with pytest.raises(ValueError, match="derivative would depend"):
        jax.jvp(chunk(identity, size=3), [X], [X])


def test_check_false_allows_mixing_that_cancels():
    def compute_shifted_softmax(x):
        weights = jnp.exp(x - x.max())
        return weights / weights.sum(1, keepdims=True)

    actual = chunk(compute_shifted_softmax, size=3, check=False)(X)
    np.testing.assert_allclose(actual, jax.nn.softmax(X), atol=1e-6)


# Each operation maps an array to one of the same shape, and mixes only along `axis`.
AXIS_OPERATIONS = [
    lambda x, axis: jnp.cumsum(x, axis),
    lambda x, axis: jnp.roll(x, 1, axis),
    lambda x, axis: jnp.flip(x, axis),
    lambda x, axis: jnp.sort(x, axis),
    lambda x, axis: jnp.diff(x, axis=axis, append=0),
    lambda x, axis: x - x.mean(axis, keepdims=True),
    lambda x, axis: lax.associative_scan(jnp.maximum, x, axis=axis),
    lambda x, axis: jnp.take_along_axis(x, (x > 0) * 1, axis),
    lambda x, axis: x.at[(*[slice(None)] * axis, 1)].mul(3),
    lambda x, axis: lax.reduce_window(x, 0.0, lax.add, (2 - axis, 1 + axis), (1, 1), "SAME"),
    lambda x, axis: jnp.repeat(x, 2, axis).take(jnp.arange(x.shape[axis]), axis),
    lambda x, axis: x + lax.broadcasted_iota(x.dtype, x.shape, axis),
]
WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda x: x + jnp.sin(f(x)),
    lambda f: lambda x: lax.fori_loop(0, 2, lambda _, y: f(y), x),
    lambda f: lambda x: lax.cond(True, f, jnp.sin, x),
    lambda f: lambda x: f(x.T.reshape(2, 2, -1).transpose(2, 0, 1).reshape(-1, 4)),
]


@pytest.mark.parametrize("seed", range(24))
def test_random_program_is_rejected_if_and_only_if_it_mixes_rows(seed):
    rng, mixes_rows = np.random.default_rng(seed), seed % 2
    axes = rng.permutation([1, 1, 1 - mixes_rows]).tolist()
    # Over all seeds, every operation is applied along the rows once.
    indices = [rng.integers(len(AXIS_OPERATIONS)) if axis else seed // 2 for axis in axes]
    steps = [
        rng.choice(WRAPPERS)(lambda x, i=index, axis=axis: AXIS_OPERATIONS[i % 12](x, axis))
        for index, axis in zip(indices, axes, strict=True)
    ]

    def apply_steps(x):
        for step in steps:
            x = step(x)
        return x

    chunked = chunk(apply_steps, size=int(rng.integers(1, 6)))
    if mixes_rows:
        with pytest.raises(ValueError, match="depend on the chunk size"):
            jax.eval_shape(chunked, X)
    else:
        assert_close(chunked(X), jax.jit(apply_steps)(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.lax.while_loop(lambda y: abs(y).max() > 65504, lambda y: y / 2, x),
        lambda x: jnp.stack([jnp.where(row == -999, x[i - 1], row) for i, row in enumerate(x)]),
    ],
    ids=["rescaling loop", "forward fill"],
)
def test_mixing_that_only_special_values_trigger_is_rejected(function):
    with pytest.raises(ValueError, match="would depend on the chunk size"):
        chunk(function, size=4)(np.ones((8, 4), np.float32))


def test_function_that_squeezes_the_row_axis_is_rejected_for_chunks_of_one_row():
    def normalize(x):
        return jax.nn.softmax(x.squeeze(), axis=1).reshape(x.shape)

    x = np.random.default_rng(0).normal(size=(6, 1, 3, 4)).astype(np.float32)
    np.testing.assert_allclose(chunk(normalize, size=2)(x), normalize(x), rtol=1e-6)
    with pytest.raises(ValueError, match="would depend on the chunk size"):
        chunk(normalize, size=1)(x)
