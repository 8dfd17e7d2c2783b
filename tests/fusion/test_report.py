import jax
import jax.numpy as jnp
import pytest

from fnlib.fusion import Problem, Report, boundary, fuse, report
from tests.fusion.helpers import create_arrays, get_loop_shapes, get_problems, requires_cpu


def apply_gate(x, w):
    wave = jnp.sin(w)
    scaled = x * wave
    return jax.nn.relu(scaled.ravel())


@requires_cpu
def test_report_describes_kernel():
    (kernel,) = report(apply_gate, *create_arrays((64, 250), 250)).kernels
    assert (kernel.kind, kernel.loop_shape) == ("loop", (16000,))
    assert {"sine", "multiply", "maximum"} <= set(kernel.operations)
    assert (kernel.bytes_read, kernel.bytes_written) == (4 * 16250, 4 * 16000)
    assert {line.file for line in kernel.lines} == {__file__}


@pytest.mark.parametrize("compiler", [lambda fn: fn, jax.jit, fuse(rewrites="forced")])
@requires_cpu
def test_report_lists_user_source_lines(compiler):
    kernels = report(compiler(apply_gate), *create_arrays((64, 250), 250)).kernels
    assert {line.text for kernel in kernels for line in kernel.lines} == {
        "wave = jnp.sin(w)",
        "scaled = x * wave",
        "return jax.nn.relu(scaled.ravel())",
    }


@requires_cpu
def test_findings_have_source_lines():
    result = report(apply_gate, *create_arrays((64, 250), 250))
    assert {finding.problem: finding.line.text for finding in result.findings} == {
        Problem.RECOMPUTED_PRODUCER: "wave = jnp.sin(w)",
        Problem.FLAT_LOOP: "scaled = x * wave",
    }


@requires_cpu
def test_report_prints_as_table():
    lines = str(report(apply_gate, *create_arrays((64, 250), 250))).splitlines()
    assert lines[0] == "1 kernel, 126.0 KiB moved"
    assert lines[2].split()[:4] == ["#", "kind", "loop", "shape"]
    assert lines[3].split()[:3] == ["1", "loop", "(16000,)"]
    assert lines[3].endswith("test_report.py:10,11,12")
    assert "sine of f32[250] runs up to 64 times (test_report.py:10)" in lines[5]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: boundary(x * 2) + 1, {Problem.LARGE_INTERMEDIATE}),
        (lambda x: jnp.sort(x * 2), {Problem.LARGE_INTERMEDIATE}),
        (lambda x: boundary(x * 2).ravel(), set()),
        (lambda x: boundary(x[:4] * 2) + 1, set()),
        (lambda x: (x * jnp.sin(x[0, 0])).ravel(), set()),
        (lambda x: jnp.sin(x) * x[0], set()),
    ],
    ids=["boundary", "sort", "output", "small", "scalar", "factored"],
)
@requires_cpu
def test_report_finds_large_intermediates(fn, expected):
    result = report(lambda x: fn(x) * 1, jax.ShapeDtypeStruct((1024, 512), jnp.float32))
    assert get_problems(result) == expected


@requires_cpu
def test_large_bytes_sets_threshold():
    text = jax.jit(lambda x: boundary(x * 2) + 1).lower(jnp.ones(16)).compile().as_text()
    assert get_problems(Report.from_hlo(text, large_bytes=64)) == {Problem.LARGE_INTERMEDIATE}


@requires_cpu
def test_slices_count_only_accessed_bytes():
    (kernel,) = report(lambda x: x[:2] * 2, *create_arrays((64, 250))).kernels
    assert (kernel.bytes_read, kernel.bytes_written) == (2000, 2000)
    update = jax.jit(lambda x, row: jax.lax.dynamic_update_slice(x, row, (3, 0)), donate_argnums=0)
    (kernel,) = report(update, *create_arrays((64, 250), (1, 250))).kernels
    assert (kernel.loop_shape, kernel.bytes_written) == ((1, 250), 1000)
    assert 1000 <= kernel.bytes_read < 1100


@requires_cpu
def test_reduction_loops_over_its_operand():
    assert get_loop_shapes(report(lambda x: x.argmax(1), *create_arrays((64, 250)))) == [(64, 250)]


def test_report_lists_control_flow_without_running():
    calls = []

    def fn(x, name):
        jax.debug.callback(calls.append, x)
        return jax.lax.while_loop(lambda x: x[0] < 9, getattr(jnp, name), x)

    result = report(fn, jnp.ones(4096), name="tanh")
    assert any("tanh" in kernel.operations for kernel in result.kernels)
    assert not calls


@pytest.mark.parametrize("compiler", [jax.jit, fuse])
def test_report_accepts_jitted_method(compiler):
    class Model:
        apply = compiler(lambda self, x: jnp.sin(x), static_argnums=0)

    result = report(Model().apply, jnp.ones(8))
    assert any("sine" in kernel.operations for kernel in result.kernels)


def test_report_handles_empty_programs():
    assert str(report(lambda: None)) == "0 kernels, 0 B moved"
    assert report(lambda x: jnp.sin(x) * x, jnp.ones((0, 3))).bytes_moved == 0


def test_report_rejects_non_callable():
    with pytest.raises(TypeError, match="must be callable"):
        report(jnp.ones(3))
