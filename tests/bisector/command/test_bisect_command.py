"""`bisect_command` on real programs, and its decisions on a mock program."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fnlib.bisector import Verdict, bisect_command
from tests.bisector.command.mock_program import PYTHON, write_mock_program
from tests.bisector.faults import get_fusion_pass, require_fused_multiply_add, require_platform

pytestmark = pytest.mark.usefixtures("working_directory")

# It sets its own flags, uses the persistent cache and donates. Only the second call is faulty.
FUSION_FAULT = """
import os
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_compilation_cache_dir", "compiled")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
assert jax.device_count() == 2 or jax.default_backend() != "cpu"
x = np.asarray(jax.jit(lambda x: x + 1)(np.linspace(0.11, 0.93, 8, dtype="f")))
def compute_loss(a, b):
    return {"leg": jnp.sqrt(a * a - b * b)}
step = jax.jit(compute_loss, donate_argnums=0)
for values in (np.floor(x), x):
    print("loss:", np.sum(np.asarray(step(jax.device_put(values), values)["leg"])))
"""

PASS_FAULT = """
import jax, jax.numpy as jnp, numpy as np
def count_bins(unused, x):
    ratio = x / 41.0
    return jnp.floor(ratio)
x = np.float32([41, 50])
assert jax.jit(count_bins).lower(0, x).compile()(0, x).tolist() == [1, 1]
"""

TF32_FAULT = """
import jax, jax.numpy as jnp, numpy as np
def project(x, weights):
    hidden = jnp.tanh(x)
    return hidden @ weights
x, weights = np.random.default_rng(0).normal(size=(2, 256, 256)).astype("f")
np.testing.assert_allclose(jax.jit(project)(x, weights), np.tanh(x) @ weights, atol=1e-3)
"""


@pytest.mark.slow
def test_cli_traces_fusion_fault_in_unmodified_program():
    require_fused_multiply_add()
    Path("train.py").write_text(FUSION_FAULT)
    arguments = ["--cmd", f"{PYTHON} train.py", "--bad-on", "loss: nan", "--json", "out.json"]
    arguments += ["--protect", "."]
    # The bisector must not initialize JAX, which would take GPU memory from the probes.
    code = (
        "from fnlib.cli import main; from fnlib.jaxprs import jax_internals; status = main();"
        "assert not jax_internals.xla_bridge.backends_are_initialized(); raise SystemExit(status)"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, "bisect", *arguments, "--reproducer", "bug.py"],
        capture_output=True,
        text=True,
    )
    print(process.stdout, process.stderr)
    assert (process.returncode, process.stderr.splitlines()[-1]) == (1, "wrote bug.py")
    fields = json.loads(Path("out.json").read_text())
    assert process.stdout.startswith("no limit: bad")
    assert process.stdout.endswith(f"first bad: {fields['last_good'] + 1}\n")
    assert (fields["verdict"], fields["passes"]) == ("rounding", [get_fusion_pass()])
    culprit, difference = fields["culprit"], fields["difference"]
    assert (Path(culprit["file"]).name, culprit["line"]) == ("train.py", 10)
    assert culprit["operation"].startswith("mul")
    assert difference["element"].startswith("compute_loss: result['leg'][")
    assert (difference["jitted"], difference["float64"]) == ("nan", "0.0")
    assert fields["reproducer"]["confirmed"]
    assert fields["reproducer"]["script"] == Path("bug.py").read_text()
    assert fields["workaround"] is None, "the program overwrites XLA_FLAGS"


@pytest.mark.slow
def test_bisect_command_traces_pass_fault_to_line_and_classifies_it():
    require_platform("cpu", "a GPU's division is approximate with or without the pass")
    Path("bins.py").write_text(PASS_FAULT)
    diagnosis = bisect_command(f"{PYTHON} bins.py", include_data=True)
    assert (diagnosis.verdict, diagnosis.passes) == (Verdict.ROUNDING, ("algsimp",))
    assert (diagnosis.culprit.operation, diagnosis.culprit.text) == ("div", "ratio = x / 41.0")
    assert (diagnosis.difference.jitted, diagnosis.difference.float64) == ("0.0", "1.0")
    assert diagnosis.reproducer.confirmed
    assert diagnosis.workaround.line.startswith("XLA_FLAGS=")


def test_bisect_command_traces_tf32_to_its_product():
    require_platform("gpu", "only GPUs use TF32")
    Path("project.py").write_text(TF32_FAULT)
    diagnosis = bisect_command(f"{PYTHON} project.py", progress=print)
    print(diagnosis)
    assert diagnosis.verdict is Verdict.ROUNDING
    assert diagnosis.culprit.text == "return hidden @ weights"
    assert diagnosis.workaround.line.startswith("JAX_DEFAULT_MATMUL_PRECISION=highest")


def test_concurrent_processes_with_different_steps_get_no_culprit():
    body = """
    for name in "ab":
        report(step={"fusion": name, "instruction": name, "kind": "loop", "module": ""})
    sys.exit(limit >= 40)
    """
    diagnosis = bisect_command(write_mock_program(body))
    assert (diagnosis.verdict, diagnosis.first_bad) == (Verdict.INCONCLUSIVE, 40)
    assert diagnosis.culprit is None
    assert "concurrent" in diagnosis.reason


def test_compile_errors_are_skips_that_leave_a_range():
    body = "report(unfinished_count=int(40 <= limit <= 42)); sys.exit(limit >= 40)"
    diagnosis = bisect_command(write_mock_program(body))
    assert (diagnosis.last_good, diagnosis.first_bad) == (39, 43)
    assert (diagnosis.verdict, diagnosis.culprit) == (Verdict.INCONCLUSIVE, None)


def test_compile_error_is_bad_when_unlimited_run_has_one():
    body = "report(unfinished_count=int(limit >= 40)); sys.exit(limit >= 40)"
    diagnosis = bisect_command(write_mock_program(body))
    assert (diagnosis.last_good, diagnosis.first_bad) == (39, 40)


def test_flaky_program_is_inconclusive():
    body = "sys.exit(limit == 100 and len(open('runs').read()) < 5)"
    diagnosis = bisect_command(write_mock_program(body))
    assert (diagnosis.verdict, diagnosis.culprit) == (Verdict.INCONCLUSIVE, None)
    assert "limit 100 had two different outcomes" in diagnosis.reason


def test_fault_without_fusion_leads_to_pass_and_function():
    body = """
    if directory := config.get("options", {}).get("xla_dump_to"):
        for name in ("cse", "algsimp"):
            open(f"{directory}/module_0.jit_f.0.simplification.after_{name}.before_x.txt", "w")
    sys.exit("algsimp" not in options or config.get("options_start", 0) > 1)
    """
    diagnosis = bisect_command(write_mock_program(body) + " # it's a comment")
    assert (diagnosis.last_good, diagnosis.first_bad, diagnosis.passes) == (None, 0, ("algsimp",))
    assert "jit_second" in diagnosis.reason
    assert diagnosis.workaround().returncode == 0
    # No call was captured, so nothing supports "rounding" or "miscompiled".
    assert diagnosis.verdict is Verdict.INCONCLUSIVE
    assert "not compared with float64" in diagnosis.notes[0]


@pytest.mark.parametrize(
    ("option", "variable"),
    [
        ("xla_gpu_enable_command_buffer", "XLA_FLAGS="),
        ("highest", "JAX_DEFAULT_MATMUL_PRECISION=highest"),
    ],
)
def test_gpu_fault_without_fusion_leads_to_option(option, variable):
    body = f"""
    report(platform="gpu")
    options += os.environ.get("JAX_DEFAULT_MATMUL_PRECISION", "")
    sys.exit({option!r} not in options or config.get("options_start", 0) > 0)
    """
    diagnosis = bisect_command(write_mock_program(body))
    assert [option in str(remedy) for remedy in diagnosis.remedies] == [True]
    assert diagnosis.workaround.line.startswith(variable)


def test_program_that_always_fails_gets_no_remedy():
    diagnosis = bisect_command(write_mock_program("sys.exit(1)"))
    assert diagnosis.verdict is Verdict.INCONCLUSIVE
    assert (diagnosis.passes, diagnosis.workaround) == ((), None)
