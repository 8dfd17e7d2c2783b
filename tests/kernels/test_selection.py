"""`select_kernel` accepts only kernels that run and match the reference."""

import functools
import sys

import jax
import jax.numpy as jnp
import pytest

from fnlib.kernels.attention import api as attention
from fnlib.kernels.gated_linear_unit import api as swiglu
from fnlib.kernels.selection import XLA, select_kernel
from fnlib.kernels.triangle_multiplication import api as multiplication
from fnlib.tuning import default_tuner
from tests.layers import reference


def scale(x, mask):
    return jnp.where(mask, 2 * x, 0)


def scale_slowly(x, mask):
    matrix = jnp.outer(x, x)
    return scale(x, mask) + 0 * (matrix @ matrix @ matrix).sum()


def raise_unsupported(x, mask):
    raise NotImplementedError("unsupported shape")


def scale_with_wrong_gradient(x, mask):
    return scale(x + jax.lax.stop_gradient(x), mask) / 2


def test_select_kernel_times_only_valid_kernels(monkeypatch):
    monkeypatch.delenv("FNLIB_TUNE", raising=False)
    args = jax.ShapeDtypeStruct((512,), jnp.float32), jax.ShapeDtypeStruct((512,), bool)
    invalid = {
        "unsupported": raise_unsupported,
        "unmasked": lambda x, mask: 2 * x,
        "detached": scale_with_wrong_gradient,
    }
    select = functools.partial(select_kernel, "scale", reference=scale, args=args)
    assert select({XLA: scale_slowly, **invalid}) == XLA
    reason = default_tuner.choices[-1].reason
    assert "unsupported raised NotImplementedError" in reason
    assert "unmasked has a relative error" in reason
    assert "detached has a relative error" in reason
    if jax.default_backend() == "cpu":  # On a GPU, launch overhead dominates at this size.
        assert select({XLA: scale_slowly, **invalid, "fast": scale}) == "fast"


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="requires a GPU")
def test_cudnn_attention_is_selected_for_bfloat16(monkeypatch):
    monkeypatch.delenv("FNLIB_TUNE", raising=False)
    implementation = attention.select_implementation((384, 384, 4, 32), jnp.bfloat16, None)
    assert implementation != XLA, default_tuner.choices[-1].reason


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="simulates an accelerator")
@pytest.mark.parametrize(
    ("name", "api"), [("starting", attention), ("incoming", multiplication), ("swiglu", swiglu)]
)
@pytest.mark.usefixtures("disable_optimizations")
def test_layer_works_if_installed_library_raises(name, api, monkeypatch):
    monkeypatch.delenv("FNLIB_TUNE", raising=False)
    monkeypatch.setattr(api, "get_accelerator", lambda: "cuda")
    monkeypatch.setattr(api, "is_installed", lambda package: package == "tokamax")
    monkeypatch.setitem(sys.modules, "tokamax", None)
    default_tuner.clear()
    layer, (z,), (mask,) = reference.create_example(name, n=2)
    z = z.astype(jnp.bfloat16)
    reference.assert_close(layer(z, mask), reference.apply(layer, z, mask), 0.05)
    assert "tokamax raised ModuleNotFoundError" in str(default_tuner)
