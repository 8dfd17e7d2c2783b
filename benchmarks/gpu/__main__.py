"""`python -m benchmarks.gpu`: run the tests and the benchmarks on a GPU, within a time limit."""

import argparse
import collections
import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks.gpu import checkout, selection
from benchmarks.harness import report
from benchmarks.harness.case import Case, Options, load_cases
from benchmarks.harness.process_pool import ProcessPool
from benchmarks.harness.session import run_cases

# XLA's GEMM autotuning takes about a minute per program. Without it, cuBLAS selects the kernels,
# as it does for torch.
_NO_AUTOTUNING_FLAGS = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
_CONCURRENCY_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OMP_NUM_THREADS": "2",
    "TORCHINDUCTOR_COMPILE_THREADS": "2",
}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add, core_count = parser.add_argument, os.cpu_count() or 1
    add("--time-limit", type=float, default=570, help="stop the run after this many seconds")
    add("--out", type=Path, default=Path("build/gpu"), help="the output directory")
    add("--jobs", type=int, default=max(1, core_count * 5 // 8), help="concurrent warm-ups")
    add("--test-jobs", type=int, default=max(1, core_count * 3 // 8), help="0 skips the tests")
    add("-k", "--cases", type=re.compile, default="", help="only cases whose name matches")
    add("--autotune", action="store_true", help="enable XLA's GEMM autotuning")
    add("--device", choices=["cpu", "cuda"], default="cuda", help="cpu is a dry run")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and report.get_gpu_name() is None:
        parser.error("nvidia-smi finds no GPU")
    return arguments


def select_cases(options: Options, pattern: re.Pattern) -> list[tuple[str, Case]]:
    return [
        (suite, case)
        for suite, case_pattern, peer_pattern in selection.BENCHMARKS
        for case in load_cases(suite, options, case_pattern, peer_pattern)
        if pattern.search(case.name)
    ]


def start_tests(pool: ProcessPool, job_count: int, log_path: Path) -> psutil.Popen:
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.gpu.plugin", f"-n{job_count}"]
    command += ["--maxschedchunk=1", "-q", "--tb=short", "--continue-on-collection-errors"]
    command += [f"--ignore-glob={pattern}" for pattern in selection.EXCLUDED_TESTS]
    with log_path.open("w") as log:
        return pool.start_process(command, stdout=log, stderr=log)


def summarize_tests(log_path: Path, exit_status: int | None) -> bool:
    """Print the test counts and failures. Return whether some passed and none failed."""
    results = re.findall(r"^(PASSED|FAILED|SKIPPED): (.*)", log_path.read_text(), re.MULTILINE)
    counts = collections.Counter(status for status, _ in results)
    totals = [f"{count} {status.lower()}," for status, count in counts.items()]
    print("\n== tests:", *totals, "timed out" if exit_status is None else f"exit {exit_status}")
    for status, name in results:
        if status == "FAILED":
            print(f"  FAILED: {name}")
    return counts["PASSED"] > 0 and not counts["FAILED"] and not exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if a test or an implementation failed."""
    arguments = parse_arguments(argv)
    deadline = time.monotonic() + arguments.time_limit
    options = Options(
        arguments.device, min_seconds=0.2, job_count=arguments.jobs, timing_timeout=20
    )
    arguments.out.mkdir(parents=True, exist_ok=True)
    log_path, output_path = arguments.out / "tests.log", arguments.out / "benchmarks.json"
    os.environ.update(_CONCURRENCY_ENVIRONMENT)
    # Without an explicit platform, JAX silently falls back to the CPU if CUDA fails to initialize.
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if arguments.device == "cuda" else "cpu"
    if not arguments.autotune:
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{_NO_AUTOTUNING_FLAGS} {flags}".strip()

    with tempfile.TemporaryDirectory() as directory, contextlib.closing(ProcessPool()) as pool:
        checkout.make_importable(Path(directory))
        tests = start_tests(pool, arguments.test_jobs, log_path) if arguments.test_jobs else None
        cases = select_cases(options, arguments.cases)
        outcomes = run_cases(cases, options, pool, deadline, output_path)
        tests_passed = True
        if tests is not None:
            with contextlib.suppress(psutil.TimeoutExpired):
                tests.wait(max(0, deadline - time.monotonic()))
            tests_passed = summarize_tests(log_path, tests.returncode)
    return int(not tests_passed or any(outcome.errors for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
