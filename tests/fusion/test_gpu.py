"""`fuse` and `report` for XLA:GPU. Most of these compile for an H100 and need no GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.harness.h100 import compile_for_h100, is_cuda_plugin_installed
from fnlib.fusion import Problem, Report, fuse, report
from fnlib.fusion._rewrites import selection
from fnlib.tuning import Tuner
from tests.fusion.helpers import FixedTuner, create_arrays, get_problems

requires_plugin = pytest.mark.skipif(
    not is_cuda_plugin_installed(), reason="requires JAX's CUDA plugin"
)


def apply_gate(x, w):
    return (x * jnp.sin(w)).ravel() + 1


def rotate_twice(x):
    table = jnp.cos(jnp.arange(256.0)[:, None] * 1e4 ** (-jnp.arange(64) / 64))
    return x * table + x[::-1] * table[::-1]


def report_for_h100(fn, *args):
    return Report.from_hlo(compile_for_h100(fn, *args).as_text())


@requires_plugin
def test_report_describes_gpu_kernels():
    def fn(x, y, z):
        return jax.nn.softmax(x), y * 2, y + jnp.sin(y), z.sum(0), apply_gate(z[:9], z[9])

    x, y, z = (jax.ShapeDtypeStruct((rows, 256), "float32") for rows in (512, 1024, 2048))
    result = report_for_h100(fn, x, y, z)

    def find_kernel(opcode):
        return next(kernel for kernel in result.kernels if opcode in kernel.operations)

    softmax, siblings = (
        find_kernel("exponential"),
        max(result.kernels, key=lambda k: k.bytes_written),
    )
    assert (softmax.kind, softmax.loop_shape) == ("triton", (512, 256))
    assert (softmax.bytes_read, softmax.bytes_written) == (2**19, 2**19)
    assert (siblings.kind, siblings.bytes_read, siblings.bytes_written) == ("loop", 2**20, 2**21)
    assert {line.file for line in siblings.lines} == {__file__}
    assert Problem.FLAT_LOOP not in get_problems(result)


@requires_plugin
def test_report_lists_operations_of_nested_gpu_fusions():
    x = jax.ShapeDtypeStruct((1024, 1024), "float32")
    kernels = report_for_h100(lambda x: jnp.where(x < 1, x * x, x).mean(), x).kernels
    assert {kernel.kind for kernel in kernels} <= {"loop", "triton"}
    operations = [operation for kernel in kernels[1:] for operation in kernel.operations]
    assert operations == ["reduce", "multiply"]


@requires_plugin
def test_untimed_fuse_adds_no_gpu_kernel():
    args = create_arrays((64, 250), 250)
    fused, original = (report_for_h100(f, *args) for f in (fuse(apply_gate), apply_gate))
    assert (len(fused.kernels), fused.bytes_moved) == (len(original.kernels), original.bytes_moved)


@requires_plugin
@pytest.mark.parametrize(
    ("fn", "shapes", "candidates"),
    [(apply_gate, [(64, 250), 250], set()), (rotate_twice, [(32, 256, 64)], {"constants"})],
)
def test_gpu_rewrite_is_timed_only_if_cheaper(fn, shapes, candidates, monkeypatch):
    def compile_report(program):
        return report_for_h100(jax.extend.core.jaxpr_as_fun(program), *create_arrays(*shapes))

    monkeypatch.setenv("FNLIB_TUNE", "on")
    monkeypatch.setattr(selection, "_compile_report", compile_report)
    tuner = FixedTuner()
    selection._select_for_accelerator(jax.make_jaxpr(fn)(*create_arrays(*shapes)), tuner)
    timed = {name for names in tuner.candidate_lists for name in names}
    assert timed - {"original", "hoisted"} == candidates
    assert bool(timed) == bool(candidates)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="requires a GPU")
def test_tuned_fuse_on_gpu_is_never_more_expensive(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    (x,) = create_arrays((32, 256, 64))
    fused = fuse(rotate_twice, tuner=Tuner())
    np.testing.assert_allclose(fused(x), jax.jit(rotate_twice)(x), atol=1e-3)
    after, before = report(fused, x), report(rotate_twice, x)
    assert len(after.kernels) <= len(before.kernels) or after.bytes_moved < before.bytes_moved
