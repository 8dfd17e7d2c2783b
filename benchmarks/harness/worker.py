"""Measure one implementation. This runs as a subprocess, to isolate its memory and threads."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

import cloudpickle
import numpy as np

from benchmarks.harness import memory
from benchmarks.harness.arrays import block_until_ready, flatten_leaves, to_numpy
from benchmarks.harness.case import Implementation, Options

_MAX_REPEATS = 2000


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, float]
    value: list[np.ndarray]


def measure_implementation(
    implementation: Implementation, options: Options, wait_for_exclusive_access: Callable[[], None]
) -> Measurement:
    run = implementation.setup()
    is_cuda = options.device == "cuda"
    baseline_bytes = memory.get_device_bytes()[0] if is_cuda else 0
    start = time.perf_counter()
    result = block_until_ready(run.call())
    first_call_seconds = time.perf_counter() - start
    value = [to_numpy(leaf) for leaf in flatten_leaves(run.value(result))]
    del result
    if options.job_count > 1:
        # The second call may also compile, which must not happen while other workers are paused.
        block_until_ready(run.call())
    wait_for_exclusive_access()

    # This call is also the warm-up.
    resident_growth = memory.measure_resident_growth(run.call)
    milliseconds: list[float] = []
    deadline = time.perf_counter() + options.min_seconds
    while len(milliseconds) < options.min_repeats or (
        time.perf_counter() < deadline and len(milliseconds) < _MAX_REPEATS
    ):
        start = time.perf_counter()
        block_until_ready(run.call())
        milliseconds.append((time.perf_counter() - start) * 1e3 / run.step_count)

    peak_bytes = memory.get_device_bytes()[1] if is_cuda else memory.get_peak_resident_bytes()
    lower_quartile, upper_quartile = np.percentile(milliseconds, [25, 75])
    metrics = {
        "first_call_s": first_call_seconds,
        "median_ms": statistics.median(milliseconds),
        "spread_ms": float(upper_quartile - lower_quartile),
        "repeats": len(milliseconds),
        "peak_mib": peak_bytes / memory.MIB,
        "working_mib": (peak_bytes - baseline_bytes if is_cuda else resident_growth) / memory.MIB,
    }
    # JSON cannot store the result of comparing a NumPy scalar with its target.
    metrics |= {name: np.asarray(metric).item() for name, metric in run.metrics().items()}
    return Measurement(metrics, value)


def main(connection: Connection) -> None:
    """Receive an implementation, report when it is warm, and send its measurement."""

    def wait_for_exclusive_access() -> None:
        connection.send("ready")
        connection.recv()

    measurement = measure_implementation(*connection.recv(), wait_for_exclusive_access)
    connection.send_bytes(cloudpickle.dumps(measurement))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
