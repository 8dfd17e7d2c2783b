"""Describe the machine and format outcomes as text."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.harness.outcome import Outcome, Target

_REPORTED_PACKAGES = (
    "fnlib",
    "jax",
    "jaxlib",
    "torch",
    "libcirkit",
    "pyjuice",
    "openfold3",
    "cuequivariance",
    "tokamax",
)
_COLUMN_TITLES = {
    "first_call_s": "first call s",
    "median_ms": "median ms",
    "spread_ms": "IQR ms",
    "peak_mib": "peak MiB",
    "working_mib": "working MiB",
}
HEADER = f"{'':32}" + "".join(f"{title:>14}" for title in _COLUMN_TITLES.values())


def get_gpu_name() -> str | None:
    """Query the driver, because initializing JAX here would take memory from the workers."""
    if shutil.which("nvidia-smi") is None:
        return None
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True)
    return process.stdout.partition("\n")[0] if process.returncode == 0 else None


def get_cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", path.read_text()) if path.exists() else None
    return match[1] if match else platform.processor()


def describe_machine(device: str) -> dict[str, str]:
    machine = {
        "device": device,
        "cpu": f"{get_cpu_name()}, {os.cpu_count()} cores",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "gpu": get_gpu_name() or "none",
        "python": platform.python_version(),
    }
    if flags := os.environ.get("XLA_FLAGS"):
        machine["XLA_FLAGS"] = flags
    for package in _REPORTED_PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            machine[package] = distribution.version
    return machine


def format_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_target(target: Target) -> str:
    status = "met" if target.is_met else "MISSED"
    return f"  target {target.name} {target.bound}: {format_number(target.measured)}, {status}"


def format_outcome(outcome: Outcome) -> Iterator[str]:
    yield outcome.name + ("" if outcome.ratio is None else f"  ->  {outcome.ratio:.2f}x")
    for name, metrics in outcome.metrics.items():
        columns = "".join(f"{format_number(metrics[key]):>14}" for key in _COLUMN_TITLES)
        extras = "".join(
            f"  {key}={format_number(value)}"
            for key, value in metrics.items()
            if key not in _COLUMN_TITLES and key != "repeats"
        )
        yield f"  {name:30}{columns}{extras}"
    for name, modules in outcome.missing.items():
        yield f"  {name}: not run, missing {', '.join(modules)} (`make bench` installs the peers)"
    for name, error in outcome.errors.items():
        yield f"  {name}: FAILED: {error}"
    for name in outcome.unfinished:
        yield f"  {name}: not finished within the time limit"
    yield from map(format_target, outcome.targets)
