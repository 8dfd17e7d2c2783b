"""The effect of each loop rewrite on XLA's kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from fnlib.fusion import Problem, fuse, report
from tests.fusion.helpers import (
    FixedTuner,
    create_arrays,
    get_loop_shapes,
    get_problems,
    requires_cpu,
)

fuse_forced = fuse(rewrites="forced")


def add_products(x, w1, w2):
    return x * w1.reshape(1, 1, 1, -1) + x * w2.reshape(1, 1, 1, -1)


def add_flat_products(x, w1, w2):
    return (x * w1.reshape(1, 1, 1, -1)).ravel() + (x * w2.reshape(1, 1, 1, -1)).ravel()


def assert_matches_jit(fused, fn, args):
    np.testing.assert_allclose(fused(*args), jax.jit(fn)(*args), rtol=1e-5, atol=1e-5)


def export_symbolic(jitted, *specs):
    scope = export.SymbolicScope()
    shapes = (export.symbolic_shape(spec, scope=scope) for spec in specs)
    return export.export(jitted)(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))


@pytest.mark.parametrize("compiler", [jax.jit, fuse, fuse_forced])
@requires_cpu
def test_broadcast_products_stay_one_kernel(compiler):
    args = create_arrays((1, 3, 32, 32), 32, 32)
    assert get_loop_shapes(report(compiler(add_products), *args)) == [(1, 3, 32, 32)]


@requires_cpu
def test_flattened_products_loop_over_factored_shape():
    args = create_arrays((1, 3, 32, 32), 32, 32)
    assert get_loop_shapes(report(jax.jit(add_flat_products), *args)) == [(3072,)]
    assert get_loop_shapes(report(fuse_forced(add_flat_products), *args)) == [(1, 3, 32, 32)]
    assert_matches_jit(fuse_forced(add_flat_products), add_flat_products, args)


@pytest.mark.parametrize("shape", [(1, 3, 32, 32), (1, 5, 7, 9)])
@requires_cpu
def test_factoring_supports_symbolic_sizes(shape):
    args = create_arrays(shape, shape[-1], shape[-1])

    def get_exported_loop_shapes(jitted):
        call = export_symbolic(jitted, "1, s0, s1, s2", "s2", "s2").call
        assert_matches_jit(call, jitted.__wrapped__, args)
        return get_loop_shapes(report(call, *args))

    assert get_exported_loop_shapes(fuse_forced(add_products)) == [shape]
    assert get_exported_loop_shapes(jax.jit(add_flat_products)) == [(np.prod(shape),)]
    assert get_exported_loop_shapes(fuse_forced(add_flat_products)) == [shape]
    assert get_exported_loop_shapes(fuse(add_flat_products)) == [(shape[1] * shape[2], shape[3])]


def regroup_axes(x, column, row):
    s0, s1, s2 = x.shape
    return (x.reshape(s0 * s1, s2) * column).reshape(s0, s1 * s2) + row[:, None]


@requires_cpu
def test_loop_uses_common_refinement():
    args = create_arrays((4, 5, 6), 6, 4)
    assert get_loop_shapes(report(fuse_forced(regroup_axes), *args)) == [(4, 5, 6)]
    call = export_symbolic(fuse_forced(regroup_axes), "s0, s1, s2", "s2", "s0").call
    assert get_loop_shapes(report(call, *args)) == [(4, 5, 6)]
    assert_matches_jit(call, regroup_axes, args)


@pytest.mark.parametrize(
    ("fn", "shapes", "loop"),
    [
        (lambda x, w, v: (x * w).reshape(4, 30) * v, [(20, 6), 6, 30], (4, 5, 6)),
        (lambda x, w: (x * w).reshape(2, -1), [(2, 5, 7, 3), 3], (2, 5, 7, 3)),
        (lambda x, w: (x.transpose(0, 2, 3, 1) * w).ravel(), [(2, 3, 5, 7), 3], (2, 5, 7, 3)),
        (lambda x, w: x.swapaxes(0, 1).reshape(5, 12) * w, [(3, 5, 4), 12], (5, 3, 4)),
        (lambda x, w: jax.nn.relu(x * w).ravel() + 1, [(5, 4), 4], (5, 4)),
        (lambda x, w: x * jnp.repeat(w, 3), [12, 4], (4, 3)),
        (lambda x, w: x * jnp.tile(w, 3), [12, 4], (3, 4)),
        (lambda x, w, v: (x * w).reshape(4, 6) * v, [(6, 4), 4, 6], (4, 6)),
    ],
    ids=[
        *("regrouped", "channels last", "to channels last", "merged heads", "relu", "repeat"),
        *("tile", "no common refinement"),
    ],
)
@requires_cpu
def test_factoring_finds_expected_loop_shape(fn, shapes, loop):
    args = create_arrays(*shapes)
    assert get_loop_shapes(report(fuse_forced(fn), *args)) == [loop]
    assert_matches_jit(fuse_forced(fn), fn, args)


def test_shapes_without_common_refinement_are_unchanged():
    def fn(x, w, v):
        return (x * w).reshape(4, 6) * v

    assert "boundary" not in str(jax.make_jaxpr(fuse_forced(fn))(*create_arrays((6, 4), 4, 6)))


@requires_cpu
def test_expensive_producer_is_computed_once():
    def fn(x, w):
        return x * jnp.sin(w)

    args = create_arrays((64, 250), 250)
    assert get_problems(report(fn, *args)) == {Problem.RECOMPUTED_PRODUCER}
    result = report(fuse_forced(fn), *args)
    assert not result.findings
    assert [np.prod(k.loop_shape) for k in result.kernels if "sine" in k.operations] == [250]


@requires_cpu
def test_hoisted_producer_is_shared_by_consumers():
    def fn(x, y, w):
        wave = jnp.sin(w)
        return x * wave, y + wave, wave.sum()

    result = report(fuse_forced(fn), *create_arrays((64, 250), (32, 250), 250))
    assert not result.findings
    assert all(np.prod(k.loop_shape) == 250 for k in result.kernels if "sine" in k.operations)


@requires_cpu
def test_cheap_producer_is_not_hoisted():
    assert (
        len(report(fuse_forced(lambda x, w: x * (w + 1)), *create_arrays((64, 250), 250)).kernels)
        == 1
    )


@requires_cpu
def test_constant_table_is_computed_at_compile_time():
    def rotate(x, base):
        angles = jnp.arange(16)[:, None] * base ** (-jnp.arange(8) / 8)
        return x * jnp.cos(angles)

    args = create_arrays((4, 16, 8))
    for base in (10000.0, 10000.5, 2.0):
        fused = fuse_forced(lambda x, base=base: rotate(x, base))
        (kernel,) = report(fused, *args).kernels
        assert "cosine" not in kernel.operations
        np.testing.assert_allclose(fused(*args), rotate(*args, base), rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("name", ["padded", "selected"])
@requires_cpu
def test_concatenation_rewrite_is_bit_exact(name):
    def fn(x):
        return jnp.concatenate([-x[..., 32:], x[..., :32]], -1)

    x = create_arrays((256, 64))[0].at[0, :4].set(jnp.array([jnp.nan, jnp.inf, -0.0, 0.0]))
    fused = fuse(fn, tuner=FixedTuner(name))
    (kernel,) = report(fused, x).kernels
    assert "concatenate" not in kernel.operations
    assert np.asarray(fused(x)).tobytes() == np.asarray(fn(x)).tobytes()


@pytest.mark.parametrize("shape", [(32, 32, 32, 3), (32, 3072)])
@requires_cpu
def test_short_last_axis_is_widened(shape):
    def fn(x, mean, scale):
        return ((x - mean) * scale).reshape(shape)

    args = create_arrays((32, 32, 32, 3), 3, 3)
    fused = fuse(fn, tuner=FixedTuner("widened"))
    assert get_loop_shapes(report(fused, *args))[-1] == (32, 32, 96)
    assert_matches_jit(fused, fn, args)


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x, w: jax.lax.scan(lambda x, _: (f(x, w), None), x, length=3)[0],
        lambda f: lambda x, w: jax.lax.cond(w[0] > 0, f, lambda x, w: x, x, w),
    ],
    ids=["jit", "checkpoint", "scan", "cond"],
)
@requires_cpu
def test_rewrites_apply_inside_nested_jaxprs(wrap):
    fn = wrap(lambda x, w: (x.reshape(64, 250) * jnp.sin(w) * jnp.cos(jnp.arange(250.0))).ravel())
    args = create_arrays(16000, 250)
    result = report(fuse_forced(fn), *args)
    assert (64, 250) in get_loop_shapes(result)
    assert not result.findings
    assert_matches_jit(fuse_forced(fn), fn, args)


def test_producer_is_found_beyond_loop_size_limit():
    def fn(x, w):
        x = x * jnp.sin(w)
        for _ in range(300):
            x = -x
        return x

    assert "boundary" in str(jax.make_jaxpr(fuse_forced(fn))(*create_arrays((8, 8), 8)))
