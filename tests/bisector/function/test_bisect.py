import json
import os
import subprocess
import sys
import threading
from unittest.mock import Mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fnlib.bisector import Verdict, bisect, isolate
from fnlib.bisector._function.program import TracedProgram
from fnlib.bisector._function.workarounds import create_option_candidate, select_workaround
from tests.bisector import faults
from tests.bisector.faults import LEG_LINE, X, compute_leg

OFFSETS = np.float32([12345.678, 0.7654321, 3.1415, 2.5, 1.25, 7.75, 8.5, 9.125])
NESTED_ARGS = ({"a": X, "b": X}, 2.0)


def run_nested_fault(tree, scale):
    """Call `compute_leg` in a cond in a checkpoint in a scan in a jit, beside correct outputs."""

    def step(total, row):
        @jax.checkpoint
        def add_leg(a, b):
            return lax.cond(row > 0, compute_leg, jnp.add, a + OFFSETS, b + OFFSETS)

        return total + add_leg(tree["a"], tree["b"]), jnp.log(-row)

    total, nans = jax.jit(lambda rows: lax.scan(step, jnp.zeros(8), rows))(tree["a"][:2])
    return {"total": total * scale, "nans": nans, "rest": (None, total.size)}


@pytest.fixture(scope="module")
def diagnosis():
    faults.require_fused_multiply_add()
    return bisect(run_nested_fault, *NESTED_ARGS)


def test_bisect_traces_nested_rounding_fault_to_line_and_pass(diagnosis):
    assert diagnosis.verdict is Verdict.ROUNDING
    assert (diagnosis.culprit.file, diagnosis.culprit.line) == (faults.__file__, LEG_LINE)
    assert diagnosis.culprit.text == "return jnp.sqrt(a * a - b * b)"
    assert diagnosis.first_bad == diagnosis.last_good + 1
    assert faults.get_fusion_pass() in diagnosis.passes
    assert diagnosis.difference.element.startswith("result['total'][")
    kernels = diagnosis.kernels
    assert kernels.after.count("fusion(") == 1 < kernels.before.count("fusion(")


def test_workaround_works_as_callable_as_source_line_and_under_jit(diagnosis):
    namespace = {"jax": jax, "fn": run_nested_fault}
    exec(diagnosis.workaround.line, namespace)
    for fixed in (diagnosis.workaround, namespace["fixed"]):
        np.testing.assert_array_equal(fixed(*NESTED_ARGS)["total"], 0)
    # XLA:CPU can emit a small loop as one kernel despite boundaries. Then only options help.
    nested_total = np.asarray(jax.jit(diagnosis.workaround.function)(*NESTED_ARGS)["total"])
    assert diagnosis.workaround.holds_under_jit == (not nested_total.any())
    assert diagnosis.workaround.holds_under_jit != ("compiler_options" in diagnosis.workaround.line)


def test_diagnosis_formats_as_json_and_text(diagnosis):
    fields = json.loads(diagnosis.to_json())
    assert (fields["verdict"], fields["culprit"]["line"]) == ("rounding", LEG_LINE)
    assert len(fields["probes"]) == len(diagnosis.probes)
    assert f"faults.py:{LEG_LINE}" in str(diagnosis)
    boundary = f"last good: {diagnosis.last_good}, first bad: {diagnosis.first_bad}"
    assert str(diagnosis).endswith(boundary)


def test_reproducer_runs_standalone(diagnosis, tmp_path):
    assert diagnosis.reproducer.confirmed
    assert "fnlib" not in diagnosis.reproducer.script
    assert "faults.py" not in diagnosis.reproducer.script
    (tmp_path / "bug.py").write_text(diagnosis.reproducer.script)
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    process = subprocess.run(
        [sys.executable, "bug.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert "elements differ" in process.stdout


def test_bisect_reports_small_error_in_gradient_as_miscompiled_without_remedy():
    faults.require_platform("cpu", "a GPU takes minutes to try every pass and option")
    faulty_identity = faults.create_faulty_identity(faults.add_one_percent)
    lock = threading.Lock()  # A closure does not have to be picklable.
    model = eqx.nn.Linear(8, 3, key=jax.random.key(0))

    def compute_loss(model, x):
        with lock:
            return jnp.max(jax.nn.relu(model(faulty_identity(x))) + model(x))

    diagnosis = bisect(eqx.filter_grad(compute_loss), model, X)
    assert (diagnosis.verdict, diagnosis.culprit.operation) == (Verdict.MISCOMPILED, "faulty")
    assert (diagnosis.passes, diagnosis.workaround) == ((), None)
    assert not diagnosis.reproducer.confirmed


def test_bisect_locates_compile_error():
    faulty_identity = faults.create_faulty_identity(faults.raise_error)
    diagnosis = bisect(lambda x: faulty_identity(x + 1) * 2, X)
    assert (diagnosis.verdict, diagnosis.culprit.operation) == (Verdict.CRASHED, "faulty")
    assert "no kernel" in diagnosis.reason


@pytest.mark.slow
def test_bisect_locates_operation_that_crashes_without_jit():
    diagnosis = bisect(lambda x: jax.pure_callback(lambda _: os.abort(), x, x + 1) * 2, X)
    assert (diagnosis.verdict, diagnosis.culprit.operation) == (Verdict.CRASHED, "pure_callback")


def test_bisect_with_check_handles_static_and_donated_arguments():
    faults.require_fused_multiply_add()
    fn = jax.jit(lambda a, b, size: compute_leg(a, b)[:size], static_argnums=2, donate_argnums=0)
    a = jnp.array(X)
    diagnosis = bisect(fn, a, X, 6, check=lambda y: np.testing.assert_array_equal(y, 0))
    assert diagnosis.culprit.line == LEG_LINE
    np.testing.assert_array_equal(diagnosis.workaround(a, X, 6), np.zeros(6))


def test_bisect_agrees_for_correct_function_with_any_output_type():
    def fn(x, key):
        return [jnp.log(x - 0.5), 1 / (x - x), x.argmax(), x[:0], x * 1j, key, "text"]

    diagnosis = bisect(fn, X, jax.random.key(0))
    assert diagnosis.verdict is Verdict.AGREES
    assert diagnosis.culprit is diagnosis.workaround is None


def test_bisect_traces_fault_in_large_program_by_compiling_small_windows():
    faults.require_fused_multiply_add()

    def fn(a, b):
        total = a
        for index in range(260):
            total = jnp.sin(total) + (compute_leg(a, b) if index == 170 else b)
        return total

    diagnosis = bisect(fn, X, X)
    assert (diagnosis.verdict, diagnosis.culprit.line) == (Verdict.ROUNDING, LEG_LINE)
    assert np.isfinite(diagnosis.workaround(X, X)).all()
    windows = [
        probe.setting.split()[1] for probe in diagnosis.probes if "equations" in probe.setting
    ]
    assert all(len(range(*map(int, window.split(":")))) <= 6 for window in windows)


def test_bisect_names_no_line_when_float64_misses_reference_too():
    diagnosis = bisect(lambda x: x + 1, X, reference=lambda x: x + 2)
    assert (diagnosis.verdict, diagnosis.culprit) == (Verdict.WRONG_WITHOUT_JIT, None)


def test_bisect_names_operation_that_loses_precision_without_jit():
    def fn(x, offset):
        shifted = jnp.sin(x) + offset
        return (shifted - offset) * 2

    diagnosis = bisect(fn, X, np.float32(1e6), reference=2 * np.sin(X))
    assert diagnosis.verdict is Verdict.WRONG_WITHOUT_JIT
    assert diagnosis.culprit.text == "shifted = jnp.sin(x) + offset"
    assert diagnosis.culprit.operation == "add"
    assert float(diagnosis.difference.float64) == pytest.approx(
        float(diagnosis.difference.expected)
    )


def test_bisect_accepts_model_as_reference_and_pytree_from_check():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    diagnosis = bisect(lambda m: m, model, reference=model, check=lambda m: {"bias": m.bias > 9})
    assert (diagnosis.verdict, diagnosis.difference) == (Verdict.WRONG_WITHOUT_JIT, None)


def test_bisect_is_inconclusive_for_random_function():
    def fn(x):
        return jax.experimental.io_callback(lambda: np.random.default_rng().random(8, "f"), x)

    diagnosis = bisect(fn, X)
    assert (diagnosis.verdict, diagnosis.culprit) == (Verdict.INCONCLUSIVE, None)
    assert "flaky" in diagnosis.reason


def test_select_workaround_notes_remaining_rounding_error():
    program = TracedProgram.from_function(lambda x: x, (X,))
    candidate = create_option_candidate(program, {"xla_disable_hlo_passes": "cse"})
    classifier = Mock(is_correct=lambda _: False, is_correct_up_to_rounding=lambda _: True)
    workaround, notes = select_workaround(Mock(classifier=classifier), [candidate])
    assert "cse" in workaround.line
    assert "beyond tolerance" in notes[0]


def test_precision_workaround_raises_precision_under_outer_jit():
    program = TracedProgram.from_function(jnp.dot, (X, X))
    candidate = create_option_candidate(program, {"jax_default_matmul_precision": "highest"})
    namespace = {"jax": jax, "fn": jnp.dot}
    exec(candidate.workaround.line, namespace)
    for fixed in (candidate.workaround.function, namespace["fixed"]):
        assert "HIGHEST" in jax.jit(fixed).lower(X, X).as_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bisect(X), "fn must be callable"),
        (lambda: bisect(jnp.sin, X, rtol=-1), "rtol"),
        (lambda: bisect(jnp.sin, X, timeout=0), "timeout"),
        (lambda: bisect(jnp.sin, X, check=True), "check"),
        (lambda: jax.jit(lambda x: bisect(jnp.sin, x))(X), "outside any jit"),
        (lambda: isolate(compute_leg, "faults.py"), "model.py:12"),
        (lambda: isolate(compute_leg, "faults.py:1")(X, X), "No operation"),
        (lambda: isolate(compute_leg, f"faults.py:{LEG_LINE}", text="a")(X, X), "text='a'"),
    ],
)
def test_invalid_argument_raises_error_that_names_it(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_isolate_preserves_values_and_gradients():
    isolated = isolate(compute_leg, f"bisector/faults.py:{LEG_LINE}")
    actual, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(fn)))(X + 1, X) for fn in (isolated, compute_leg)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_isolate_follows_moved_line_by_its_text():
    faults.require_fused_multiply_add()
    isolated = isolate(compute_leg, "faults.py:1", text="return jnp.sqrt(a * a - b * b)")
    np.testing.assert_array_equal(jax.jit(isolated)(X, X), 0)
