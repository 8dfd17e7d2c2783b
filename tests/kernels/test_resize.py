import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from fnlib.layers import resize

SETTINGS = [{"mode": mode} for mode in ("nearest", "nearest-exact", "area")] + [
    {"mode": mode, "align_corners": corners, "antialias": antialias}
    for mode, corners, antialias in itertools.product(("bilinear", "bicubic"), *[(False, True)] * 2)
]
parametrize_settings = pytest.mark.parametrize(
    "options", SETTINGS, ids=lambda o: "-".join(map(str, o.values()))
)


def create_image(*shape, dtype="float32"):
    return (np.random.default_rng(0).random(shape) * (256 if dtype == "uint8" else 1)).astype(dtype)


def interpolate_in_torch(x, size=None, scale=None, cotangent=None, **options):
    """Return torch's result or, given a cotangent, its gradient."""
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(x).requires_grad_(cotangent is not None)
    y = torch.nn.functional.interpolate(x, size, scale, **options)
    if cotangent is not None:
        (y,) = torch.autograd.grad(y, x, torch.from_numpy(cotangent))
    return y.numpy()


@parametrize_settings
def test_values_and_gradients_match_torch(options):
    rng = random.Random(str(options))
    targets = [
        {"size": (rng.randint(5, 9), rng.randint(20, 30))},
        {"scale": (rng.uniform(1.1, 3), rng.uniform(0.3, 0.9))},
    ]
    for target in targets:
        x = create_image(2, 3, rng.randint(10, 40), rng.randint(8, 19), dtype="float64")
        expected = interpolate_in_torch(x, **target, **options)
        cotangent = create_image(*expected.shape, dtype="float64")
        with jax.enable_x64():
            y, pullback = jax.vjp(lambda x, target=target: resize(x, **target, **options), x)
            (gradient,) = pullback(cotangent)
        np.testing.assert_allclose(y, expected, atol=1e-12, rtol=0, strict=True)
        expected = interpolate_in_torch(x, **target, **options, cotangent=cotangent)
        np.testing.assert_allclose(gradient, expected, atol=1e-11, rtol=0)


@pytest.mark.parametrize(
    ("size", "corners"), [(256, False), (256, True), (1024, False), (1024, True)]
)
def test_bicubic_is_as_accurate_as_torch_in_both_layouts(size, corners):
    x, options = create_image(1, 3, 500, 400), {"mode": "bicubic", "align_corners": corners}
    exact = interpolate_in_torch(x.astype("float64"), size, **options)
    tolerance = np.abs(interpolate_in_torch(x, size, **options) - exact).max() + 1e-5
    channels_last = resize(x.transpose(0, 2, 3, 1), size, axes=(1, 2), **options)
    for y in resize(x, size, **options), np.asarray(channels_last).transpose(0, 3, 1, 2):
        assert np.abs(np.asarray(y) - exact).max() <= min(tolerance, 2e-6)


@pytest.mark.parametrize(
    "options", [options for options in SETTINGS if options["mode"] != "area"], ids=str
)
def test_uint8_matches_torch_exactly(options):
    x = create_image(2, 3, 37, 22, dtype="uint8")
    expected = interpolate_in_torch(x, (13, 50), **options)
    np.testing.assert_array_equal(resize(x, (13, 50), **options), expected, strict=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_unit_lengths_and_near_integer_scales_match_torch(mode):
    for shape, target in [((1, 2), {"size": (5, 1)}), ((6, 7), {"scale": (1.15, 2.1)})]:
        x = create_image(1, 2, *shape)
        expected = interpolate_in_torch(x, **target, mode=mode)
        np.testing.assert_allclose(resize(x, **target, mode=mode), expected, atol=1e-5)


@parametrize_settings
def test_nan_spreads_no_further_than_in_torch(options):
    x = create_image(1, 2, 24, 15)
    x[0, 0, [0, 2, 13, 21], [3, 12, 7, 0]] = np.nan
    x[0, 1, 10, 7] = np.inf
    y, expected = (
        np.asarray(resize(x, (8, 45), **options)),
        interpolate_in_torch(x, (8, 45), **options),
    )
    is_nan = np.isnan(expected)
    assert np.isnan(y).any() or "nearest" in options["mode"]
    np.testing.assert_allclose(y[~is_nan], expected[~is_nan], atol=1e-5)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_coincident_sample_reads_one_input(mode):
    is_nan = np.isnan(resize(np.where(np.eye(14), np.nan, 0), (42,), mode=mode))
    np.testing.assert_array_equal(is_nan[:, 1::3], np.eye(14))


def test_wide_filter_matches_torch():
    x, options = create_image(1, 2, 150, 2), {"mode": "bicubic", "antialias": True}
    y, pullback = jax.vjp(lambda x: resize(x, (4, 70), **options), x)
    np.testing.assert_allclose(y, interpolate_in_torch(x, (4, 70), **options), atol=1e-5)
    expected = interpolate_in_torch(x, (4, 70), **options, cotangent=np.array(y))
    np.testing.assert_allclose(pullback(y)[0], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float64", "uint8"])
def test_lanczos_matches_torch(dtype):
    torch = pytest.importorskip("torch")
    if not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
        pytest.skip("this torch has no Lanczos filter")
    x, options = create_image(1, 2, 37, 9, dtype=dtype), {"mode": "lanczos", "antialias": True}
    with jax.enable_x64():
        y = resize(x, (13, 20), **options)
    np.testing.assert_allclose(y, interpolate_in_torch(x, (13, 20), **options), atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("shape", "size", "mode"),
    [
        ((2, 120, 350, 1), (51, 99), "bicubic"),
        ((2, 5, 6, 16), (9, 4), "bilinear"),
        ((2, 5, 6, 3), (10, 18), "nearest"),
        ((3, 21, 17, 1), (7, 30), "bilinear"),
        ((3, 21, 17, 1), (13, 9), "bilinear"),
        ((3, 21, 17, 1), (13, 9), "nearest"),
    ],
    ids=["tiled", "fused", "repeated", "fewer rows", "fewer rows and columns", "selected"],
)
def test_two_axis_kernels_match_sequential_passes(shape, size, mode):
    def resize_together(x):
        return resize(x, size, mode=mode, axes=(1, 2))

    def resize_sequentially(x):
        return resize(resize(x, size[0], mode=mode, axes=1), size[1], mode=mode, axes=2)

    x = create_image(*shape)
    x[0, [0, 2, -1], [3, 0, -2]] = np.nan
    (actual, pullback), (expected, expected_pullback) = (
        jax.vjp(resize_together, x),
        jax.vjp(resize_sequentially, x),
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_allclose(pullback(actual), expected_pullback(actual), atol=1e-5)


def test_nan_cotangent_reaches_only_used_inputs():
    _, pullback = jax.vjp(lambda x: resize(x, (2,)), jnp.zeros(8))
    np.testing.assert_array_equal(
        pullback(jnp.array([np.nan, 2]))[0], [0, np.nan, np.nan, 0, 0, 1, 1, 0]
    )


def test_resize_returns_known_values():
    x = jnp.array([0.0, 4.0, 8.0])
    np.testing.assert_allclose(resize(x, (6,)), [0, 1, 3, 5, 7, 8])
    np.testing.assert_allclose(resize(x, (5,), align_corners=True), [0, 2, 4, 6, 8])
    np.testing.assert_allclose(resize(x, (5,), mode="bicubic", align_corners=True)[1], 1.625)
    np.testing.assert_array_equal(resize(x, scale=(2,), mode="nearest"), [0, 0, 4, 4, 8, 8])
    np.testing.assert_array_equal(resize(np.uint8([0, 5, 9]), (1,), mode="area"), np.uint8([5]))


def test_any_axes_and_rank_match_torch():
    x = create_image(2, 3, 5, 6, 7)
    expected = interpolate_in_torch(x, (8, 3, 9), mode="trilinear")
    np.testing.assert_allclose(resize(x, (8, 3, 9)), expected, atol=1e-5)
    moved = resize(x.transpose(4, 0, 2, 1, 3), np.array([3, 9, 8]), axes=[-1, 0, 2])
    np.testing.assert_allclose(moved, expected.transpose(4, 0, 2, 1, 3), atol=1e-5)
    signal = x[:, :, 0, 0]
    expected = interpolate_in_torch(signal, 20, mode="linear")
    np.testing.assert_allclose(resize(signal, 20, axes=-1), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_rounded_once(dtype):
    x = jnp.asarray(create_image(3, 20, 20), dtype)
    expected = resize(x.astype(jnp.float32), (31, 9), mode="bicubic").astype(dtype)
    np.testing.assert_array_equal(resize(x, (31, 9), mode="bicubic"), expected, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_nearest_preserves_labels(dtype):
    labels = np.array([[2**31 - 1, 0], [0, 5]]).astype(dtype)
    expected = labels.repeat(3, 0).repeat(3, 1)
    np.testing.assert_array_equal(resize(labels, scale=3, mode="nearest"), expected, strict=True)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_int64_labels_are_never_truncated(dtype):
    labels = np.array([2**40 + 1, 1], dtype)
    with pytest.raises(ValueError, match="do not fit"):
        resize(labels, (4,), mode="nearest")
    np.testing.assert_array_equal(resize(labels % 7, (4,), mode="nearest"), labels.repeat(2) % 7)
    with jax.enable_x64():
        np.testing.assert_array_equal(resize(labels, (4,), mode="nearest"), labels.repeat(2))


def test_big_endian_input_is_accepted():
    np.testing.assert_array_equal(resize(np.array([0, 4, 8], ">f4"), (6,)), [0, 1, 3, 5, 7, 8])


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_resize_supports_strict_promotion(dtype):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        y = resize(np.array([0, 4, 8], dtype), (6,))
    np.testing.assert_array_equal(y, np.array([0, 1, 3, 5, 7, 8], dtype), strict=True)


def test_antialiasing_to_one_column_matches_transposed_torch():
    x = create_image(1, 1, 9, 3)
    expected = interpolate_in_torch(
        x.swapaxes(2, 3).copy(), (1, 4), mode="bilinear", antialias=True
    )
    np.testing.assert_allclose(resize(x, (4, 1), antialias=True), expected.swapaxes(2, 3), 1e-5)


def test_resize_supports_vmap_hessian_and_export():
    x = create_image(5, 6, 4)

    def fn(x):
        return resize(x, (7, 3), mode="bicubic")

    expected = resize(x, (7, 3), mode="bicubic", axes=(0, 2))
    np.testing.assert_allclose(jax.vmap(fn, 1, 1)(x), expected, atol=1e-6)
    matrix = jax.jacfwd(fn)(x[0]).reshape(21, 24)
    hessian = jax.hessian(lambda x: (fn(x) ** 2).sum() / 2)(x[0]).reshape(24, 24)
    np.testing.assert_allclose(hessian, np.asarray(matrix).T @ np.asarray(matrix), atol=1e-5)
    batch = jax.ShapeDtypeStruct(export.symbolic_shape("b, 6, 4"), jnp.float32)
    np.testing.assert_allclose(export.export(jax.jit(fn))(batch).call(x), fn(x), atol=1e-6)
    assert fn(x[:0]).shape == (0, 7, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "either size or scale"),
        ({"size": 2, "scale": 2}, ValueError, "either size or scale"),
        ({"size": 0}, ValueError, "the length 0"),
        ({"scale": 0.1}, ValueError, "the length 0.4"),
        ({"scale": float("nan")}, ValueError, "the length nan"),
        ({"size": (2.0, 2.0)}, TypeError, "use scale="),
        ({"size": (2, 2), "axes": 0}, ValueError, "one entry per axis"),
        ({"size": 2, "axes": (0, -2)}, ValueError, "repeated axis"),
        ({"size": 2, "axes": 2}, ValueError, "out of bounds"),
        ({"size": (2, 2, 2)}, ValueError, "the last 3 axes"),
        ({"size": 2, "x": np.ones(4)}, ValueError, "Choose the axes"),
        ({"scale": "2"}, TypeError, "scale must be a number"),
        ({"size": 2, "mode": "cubic"}, ValueError, "mode must be one of"),
        (
            {"size": 2, "mode": "nearest", "align_corners": True},
            ValueError,
            "align_corners=True requires",
        ),
        ({"size": 2, "mode": "nearest", "antialias": True}, ValueError, "antialias=True requires"),
        ({"size": 2, "x": np.ones((4, 4), "int32")}, TypeError, "floats or uint8"),
        ({"size": 2, "x": np.ones((0, 4))}, ValueError, "length above 0"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    resize(jnp.ones((4, 4)), (2, 2))  # Equal float sizes must not hit this cache entry.
    with pytest.raises(error, match=message):
        resize(**{"x": jnp.ones((4, 4)), **options})
