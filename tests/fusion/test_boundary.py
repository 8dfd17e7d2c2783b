import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from fnlib.fusion import boundary, report
from tests.fusion.helpers import create_arrays, requires_cpu


def apply_gate(x, w):
    return x * boundary(jnp.sin(w))


def apply_gate_in_scan(x, w):
    return jax.lax.scan(lambda x, w: (apply_gate(x, w), None), x, jnp.stack([w, -w, w]))[0]


@pytest.mark.parametrize(
    "fn",
    [
        apply_gate,
        jax.jit(lambda x, w: jax.jit(apply_gate)(x, w) + 1),
        apply_gate_in_scan,
        lambda x, w: jax.vmap(apply_gate, (1, 0))(x, w),
        jax.grad(lambda x, w: (apply_gate(x, w) ** 2).sum()),
    ],
    ids=["plain", "nested", "scan", "vmap", "grad"],
)
@requires_cpu
def test_boundary_prevents_recomputation_under_jit(fn):
    kernels = report(jax.jit(fn), *create_arrays((64, 250), 250)).kernels
    assert [kernel.loop_shape for kernel in kernels if "sine" in kernel.operations] == [(250,)]


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.reshape(1, 1, 32, 1, 500, 1)])
@requires_cpu
def test_boundary_adds_no_copy(view):
    kernels = report(
        lambda x: boundary(boundary(view(x)) * 2) + 1, *create_arrays((64, 250))
    ).kernels
    assert [kernel.operations[-1] for kernel in kernels] == ["multiply", "add"]


def test_boundary_prevents_fused_multiply_add():
    x = jnp.full(64, 1 + 2.0**-12)
    square = np.asarray(x) * np.asarray(x)
    np.testing.assert_array_equal(jax.jit(lambda x, y: boundary(x * x) - y)(x, square), 0)


@pytest.mark.parametrize("compiler", [jax.jit, lambda fn: fn])
def test_boundary_preserves_values_and_types(compiler):
    tree = {"a": jnp.array([jnp.nan, -0.0]), "b": (jnp.arange(3) > 1, None), "c": jnp.asarray(2.0)}
    result = compiler(boundary)(tree)
    assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, tree)
    jax.tree.map(np.testing.assert_array_equal, result, tree)
    assert compiler(boundary)(jax.random.key(3)) == jax.random.key(3)
    assert boundary(["name", 3]) == ["name", 3]


def test_boundary_derivatives_match_finite_differences():
    check_grads(apply_gate, create_arrays((3, 4), 4), order=2, atol=1e-2, rtol=1e-2)
