"""`python -m benchmarks compile`: compile the main workloads for an H100, without a GPU."""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks.harness import h100, report
from benchmarks.harness.memory import MIB
from benchmarks.harness.outcome import compare_to_upper_bound
from benchmarks.workloads.h100 import Workload, create_workloads
from benchmarks.workloads.hidden_tree import create_tree

_COLUMN_TITLES = {
    "kernel_launches": "launches",
    "max_kernel_launches": "slow path",
    "moved_mib": "moved MiB",
    "temporary_mib": "temporary MiB",
}


def measure_workload(workload: Workload) -> dict[str, float]:
    """Compile `workload` and return its metrics by name."""
    with h100.assume_h100():
        compiled = workload.compile()
    metrics = h100.summarize_executable(compiled)
    return {
        "kernel_launches": metrics.kernel_launches,
        "max_kernel_launches": metrics.max_kernel_launches,
        "moved_mib": metrics.bytes_moved / MIB,
        "max_moved_mib": metrics.max_bytes_moved / MIB,
        "temporary_mib": metrics.temporary_bytes / MIB,
        "dynamic_loop_count": metrics.dynamic_loop_count,
    }


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks compile", description=__doc__)
    add = parser.add_argument
    add("-k", "--cases", type=re.compile, default="", help="only workloads whose name matches")
    add("--data", type=Path, help="a directory with mnist.npz, for the hidden tree's structure")
    add("--tree", type=Path, help="an .npy file with each pixel's parent, and -1 for the root")
    add("--json", type=Path, default=Path("benchmark-results.json"), help="the output file")
    arguments = parser.parse_args(argv)
    if not h100.is_cuda_plugin_installed():
        parser.error('JAX\'s CUDA plugin is missing: pip install "jax[cuda13]"')
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if a target is missed. Unlike timings, these metrics are deterministic."""
    arguments = parse_arguments(argv)
    parents = np.load(arguments.tree) if arguments.tree else create_tree(arguments.data)
    workloads = [
        workload for workload in create_workloads(parents) if arguments.cases.search(workload.name)
    ]
    if not workloads:
        sys.exit(f"no workload matches {arguments.cases.pattern!r}")
    width = max(len(workload.name) for workload in workloads)
    print(f"Compiled for an H100 by jax {jax.__version__}, without autotuning. Nothing is timed.")
    print(" " * width + "".join(f"{title:>15}" for title in _COLUMN_TITLES.values()))
    results, are_targets_met = {}, True
    for workload in workloads:
        metrics = measure_workload(workload)
        targets = [
            compare_to_upper_bound(name, metrics[name], bound)
            for name, bound in workload.upper_bounds.items()
        ]
        are_targets_met &= all(target.is_met for target in targets)
        columns = "".join(f"{report.format_number(metrics[name]):>15}" for name in _COLUMN_TITLES)
        loop_count = metrics["dynamic_loop_count"]
        note = f"  ({loop_count} loops of unknown length, counted once)" if loop_count else ""
        lines = [f"{workload.name:{width}}{columns}{note}", *map(report.format_target, targets)]
        print("\n".join(lines), flush=True)
        results[workload.name] = {"metrics": metrics, "targets": targets}
        document = {"jax": jax.__version__, "results": results}
        arguments.json.write_text(json.dumps(document, indent=1, default=dataclasses.asdict))
    return int(not are_targets_met)
