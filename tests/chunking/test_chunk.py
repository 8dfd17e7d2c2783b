"""`chunk` returns the results of the unchunked function."""

import collections
import dataclasses
import re

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from fnlib.chunking import Sum, autochunk, chunk
from tests.chunking.helpers import assert_close, create_normal, to_loss

X, W = create_normal(7, 3), create_normal(3, 4)


def apply_layer(x, w):
    return jnp.tanh(x @ w)


def apply_layer_with_sum(x, w):
    return apply_layer(x, w).T, apply_layer(x, w).sum(0)


@settings(max_examples=12)
@given(st.data())
def test_values_and_gradients_match_for_random_shapes_axes_and_sizes(data):
    batch = data.draw(st.lists(st.sampled_from([3, 5, 2, 7, 4, 1, 0]), min_size=1, max_size=3))
    broadcast_batch = [length if data.draw(st.booleans()) else 1 for length in batch]
    a_axis, b_axis, out_axis = (data.draw(st.integers(0, 2)) for _ in range(3))
    size = data.draw(st.sampled_from([2, 3, 4, 6, 1, 11, 1000]))
    pack = data.draw(st.sampled_from([tuple, list, lambda pair: dict(enumerate(pair))]))
    with_total, count = data.draw(st.booleans()), len(batch)

    def fn(pair, w, axes=1):
        a, b = (
            jnp.moveaxis(pair[i], range(axis, axis + axes), range(axes))
            for i, axis in enumerate([a_axis, b_axis])
        )
        y = jax.nn.softmax(a * b @ w)
        total = (y**2).sum(range(axes)) if with_total else None
        return {
            "rows": jnp.moveaxis(y, range(axes), range(out_axis, out_axis + axes)),
            "sum": total,
        }

    a = create_normal(*(2, 3)[:a_axis], *batch, *(2, 3)[a_axis:])
    b = create_normal(*(2, 3)[:b_axis], *broadcast_batch, *(2, 3)[b_axis:])
    in_axes, out_axes = (pack([a_axis, b_axis]), None), {"rows": out_axis, "sum": Sum}
    if not with_total:
        out_axes = out_axis
    chunked = chunk(fn, in_axes, out_axes, size, batch_axes=count)

    def compute_value_and_grad(f):
        return jax.jit(lambda *xs: (f(*xs), jax.grad(to_loss(f), (0, 1))(*xs)))(pack([a, b]), W)

    assert_close(
        compute_value_and_grad(chunked), compute_value_and_grad(lambda *xs: fn(*xs, axes=count))
    )


def stack_scaled(x):
    return jnp.stack([x, 2 * x, -x])


def differentiate_in_scan(f):
    def compute_loss(x, w):
        step = jax.checkpoint(lambda c, _: (c + 0.01 * to_loss(f)(x * c, w), None))
        return lax.scan(step, 1.0, length=2)[0]

    return jax.grad(compute_loss, (0, 1))


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), w)),
    "hessian": lambda f: jax.hessian(to_loss(f), 1),
    "grad of grad": lambda f: jax.grad(to_loss(jax.grad(to_loss(f), (0, 1))), (0, 1)),
    "vmap of grad": lambda f: (
        lambda x, w: jax.vmap(jax.grad(to_loss(f), 1), (0, None))(stack_scaled(x), w)
    ),
    "grad of vmap": lambda f: (
        lambda x, w: jax.grad(to_loss(jax.vmap(f, (None, 0))))(x, stack_scaled(w))
    ),
    "scan": differentiate_in_scan,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(("fn", "out_axes"), [(apply_layer, 0), (apply_layer_with_sum, (1, Sum))])
def test_transformation_matches_unchunked(name, fn, out_axes):
    transform, chunked = TRANSFORMS[name], chunk(fn, (0, None), out_axes, size=3)
    assert_close(jax.jit(transform(chunked))(X, W), jax.jit(transform(fn))(X, W))


def test_nested_chunks_may_close_over_tracers():
    def compute_loss(x, w, wrap):
        return wrap(lambda x: wrap(lambda column: apply_layer(x, column), 1, 1)(w), 0, 0)(x).sum()

    actual = jax.grad(compute_loss, (0, 1))(X, W, lambda f, i, o: chunk(f, i, o, size=3))
    assert_close(actual, jax.grad(compute_loss, (0, 1))(X, W, lambda f, *_: f))


def test_custom_vjp_rule_is_applied():
    clipped = jax.custom_vjp(lambda y: y)
    clipped.defvjp(lambda y: (y, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))

    def fn(x, w):
        return clipped(apply_layer(x, w))

    gradients = [jax.grad(to_loss(f), (0, 1))(X, W) for f in (chunk(fn, (0, None), size=3), fn)]
    assert_close(*gradients)


def test_equinox_module_works_as_function_and_argument():
    mlp = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    as_argument = chunk(lambda m, x: jax.vmap(m)(x), (None, 0), size=2)
    variants = [lambda m: chunk(eqx.filter_vmap(m), size=2)(X), lambda m: as_argument(m, X)]
    expected = eqx.filter_grad(to_loss(lambda m: jax.vmap(m)(X)))(mlp)
    for variant in variants:
        assert_close(eqx.filter_jit(eqx.filter_grad(to_loss(variant)))(mlp), expected)


def test_static_leaves_keywords_negative_axes_and_shared_outputs():
    Pair = collections.namedtuple("Pair", "x label")

    @dataclasses.dataclass
    class Settings:
        power: int

    def fn(pair, missing, settings, *, shift):
        return [Pair(pair.x**settings.power + shift[:, None], pair.label), missing, 2 * shift]

    args, shift = (Pair(X.T, "text"), None, Settings(2)), create_normal(3)
    actual = chunk(fn, -1, [-1, None, None], size=2)(*args, shift=shift)
    assert actual[0].label == "text"
    assert actual[1] is None
    assert_close([actual[0].x, actual[2]], [X.T**2 + shift[:, None], 2 * shift])


def test_arrays_in_dataframes_and_objects_are_read_on_each_call():
    pandas = pytest.importorskip("pandas")

    @dataclasses.dataclass
    class Box:
        weights: np.ndarray

    chunked = chunk(lambda frame, box: frame @ box.weights, size=3)
    for scale in (1, 2):
        assert_close(chunked(pandas.DataFrame(X * scale), Box(W * scale)), X @ W * scale**2)


def test_empty_batch_returns_empty_rows_and_zero_sums():
    chunked = chunk(lambda x: (x.reshape(len(x), -1).argmax(1), x.sum(0)), out_axes=(0, Sum))
    rows, total = chunked(X[:0])
    chex.assert_trees_all_equal((rows, total), (jnp.zeros(0, int), jnp.zeros(3)), strict=True)
    assert jax.vmap(chunked)(jnp.zeros((0, 7, 3)))[0].shape == (0, 7)


def test_remainder_compiles_one_body():
    chunked = chunk(lambda x, w: jnp.log(abs(x) @ abs(w)), (0, None), size=3)
    assert jax.jit(chunked).lower(X, W).as_text().count("stablehlo.log") == 1
    backward = jax.jit(jax.grad(lambda w: chunked(X, w).sum()))
    assert backward.lower(W).as_text().count("stablehlo.while") == 1
    assert_close(backward(W), jax.grad(lambda w: jnp.log(abs(X) @ abs(w)).sum())(W))


def test_bfloat16_sum_accumulates_in_float32():
    total = chunk(lambda x: x.sum(), out_axes=Sum, size=1)(jnp.ones(1024, jnp.bfloat16))
    assert (total, total.dtype) == (1024, jnp.bfloat16)


def test_x64_mode_and_disabled_jit_match_numpy():
    with jax.enable_x64():
        x = X.astype(np.float64)
        actual = jax.grad(lambda x: chunk(jnp.sin, size=3)(x).sum())(x)
        np.testing.assert_allclose(actual, np.cos(x), rtol=1e-14)
    with jax.disable_jit():
        assert_close(chunk(jnp.sin, size=4)(X), np.sin(X))


def test_debug_callback_runs_once_per_row():
    logged_rows = []

    def fn(x):
        jax.debug.callback(lambda rows: logged_rows.extend(rows.tolist()), x, ordered=True)
        return 2 * x

    assert_close(chunk(fn, size=3)(jnp.arange(7)), 2 * np.arange(7))
    jax.effects_barrier()
    assert logged_rows == list(range(7))


def test_collective_over_outer_vmap_matches_unchunked():
    def fn(x):
        return x - lax.pmean(x, "ensemble")

    actual, expected = (
        jax.vmap(f, axis_name="ensemble")(stack_scaled(X)) for f in (chunk(fn, size=3), fn)
    )
    assert_close(actual, expected)


def test_debug_print_runs_once_per_chunk_under_grad(capsys):
    def apply_and_print(x, w):
        jax.debug.print("chunk")
        return apply_layer(x, w), w.sum()

    chunked = chunk(apply_and_print, (0, None), (0, None), size=3)
    gradient = jax.grad(lambda w: chunked(X, w)[0].sum())(W)
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["chunk"] * 3
    assert_close(gradient, jax.grad(lambda w: apply_layer(X, w).sum())(W))


@pytest.mark.parametrize("scope", ["outside", "inside"])
@pytest.mark.parametrize("name", ["chunk", "autochunk"])
def test_scoped_x64_inside_jit_keeps_float64(name, scope, monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "off")
    x, w = create_normal(64, 4), create_normal(4, 512)

    def in_float64(function):
        def call(x):
            with jax.enable_x64():
                return function(x.astype("float64"))

        return call

    def compute_sum(x):
        return jnp.tanh(x @ w).sum()

    wrap = {"chunk": lambda f: chunk(f, 0, Sum, 5), "autochunk": lambda f: autochunk(f, "64KiB")}
    if scope == "inside":
        function = wrap[name](in_float64(compute_sum))
    else:
        function = in_float64(wrap[name](compute_sum))
    np.testing.assert_allclose(jax.jit(function)(x), np.tanh(x.astype(float) @ w).sum(), 1e-12)


@pytest.mark.optimized
def test_optimized_convolution_gradient_matches_and_uses_channels_last():
    def convolve(images, kernel):
        return jax.nn.gelu(lax.conv(images, kernel, (2, 1), "SAME")).mean((2, 3))

    args = create_normal(7, 3, 8, 6), create_normal(5, 3, 3, 2)
    chunked = jax.jit(jax.grad(to_loss(chunk(convolve, (0, None), size=3)), (0, 1)))
    assert_close(chunked(*args), jax.jit(jax.grad(to_loss(convolve), (0, 1)))(*args))
    if jax.default_backend() == "cpu":
        layouts = re.findall(r"dim_numbers = (.*?), window", chunked.lower(*args).as_text())
        assert set(layouts) == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: chunk(jnp.add)(X, X[:5]), ValueError, r"args\[0\] has 7, args\[1\] has 5"),
        (lambda: chunk(jnp.sin, 2)(X), ValueError, r"args\[0\] has rank 2"),
        (lambda: chunk(jnp.sin, batch_axes=3)(X), ValueError, "in_axes=0 with batch_axes=3"),
        (lambda: chunk(jnp.sin, None)(X), ValueError, "at least one positional array"),
        (lambda: chunk(jnp.sin, (0, 0))(X), ValueError, "in_axes must be one axis or a prefix"),
        (lambda: chunk(jnp.sin, Sum)(X), TypeError, "must contain integers or None, got Sum"),
        (lambda: chunk(jnp.sum)(X), ValueError, "out_axes=Sum"),
        (lambda: chunk(jnp.transpose)(X), ValueError, "must have length"),
        (lambda: chunk(jnp.sin, 0, Sum)(X), ValueError, "must not depend on the chunk size"),
        (lambda: chunk(lambda x: (x, len(x)))(X), ValueError, "must not depend on the chunk size"),
        (lambda: chunk(jnp.any, 0, Sum)(X), TypeError, "must be numeric, got bool"),
        (lambda: chunk(jnp.sum, 0, None, check=False)(X), ValueError, "out_axes is None"),
        (lambda: chunk(jnp.sin, size=0), ValueError, "size must be at least 1"),
        (lambda: chunk(jnp.sin, size=2.5), TypeError, "size must be an integer"),
        (lambda: chunk(jnp.sin, size=4, max_size=2), ValueError, "at most max_size=2, got 4"),
        (lambda: chunk(jnp.sin, budget="lots"), ValueError, "budget must be a number"),
        (lambda: chunk(X), TypeError, "fn must be a function"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
