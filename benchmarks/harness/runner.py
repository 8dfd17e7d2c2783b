"""Warm implementations up in separate processes, and time one at a time."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

import cloudpickle

from benchmarks.harness.case import Implementation, Options
from benchmarks.harness.process_pool import ProcessPool, kill_process_trees
from benchmarks.harness.worker import Measurement

_OUT_OF_MEMORY = re.compile("out of memory|RESOURCE_EXHAUSTED|ALLOC_FAILED", re.IGNORECASE)
_MAX_LOG_CHARACTERS = 2000


def measure_in_subprocess(
    implementation: Implementation, options: Options, pool: ProcessPool
) -> Measurement | str:
    """Return the implementation's measurement, or an error message."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if options.device == "cpu":
        environment |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    connection, worker_connection = multiprocessing.Pipe()
    with connection, tempfile.TemporaryFile("w+", errors="replace") as log:
        with worker_connection:
            descriptor = worker_connection.fileno()
            command = [sys.executable, "-m", "benchmarks.harness.worker", str(descriptor)]
            worker = pool.start_process(
                command, env=environment, pass_fds=[descriptor], stdout=log, stderr=log
            )
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                connection.send_bytes(cloudpickle.dumps((implementation, options)))
                connection.recv()
                with pool.pause_others(worker):
                    connection.send("start")
                    if not connection.poll(options.timing_timeout):
                        kill_process_trees(worker)
                        return f"its timing took more than {options.timing_timeout:g} s"
                    return connection.recv()
        finally:
            exit_status = worker.wait()
        log.seek(0)
        return f"exit status {exit_status}\n{log.read()[-_MAX_LOG_CHARACTERS:]}"


def measure_implementations(
    implementations: Sequence[Implementation],
    options: Options,
    pool: ProcessPool,
    deadline: float | None,
) -> Iterator[tuple[int, Measurement | str]]:
    """Yield each index with its result on completion, until `time.monotonic()` is `deadline`."""
    executor = concurrent.futures.ThreadPoolExecutor(options.job_count)
    pending: dict[concurrent.futures.Future[Measurement | str], int] = {}

    def submit_index(index: int) -> None:
        future = executor.submit(measure_in_subprocess, implementations[index], options, pool)
        pending[future] = index

    for index in range(len(implementations)):
        submit_index(index)
    # Concurrent workers share the memory, so an out-of-memory failure is retried once.
    retryable = set(pending.values()) if options.job_count > 1 else set()
    try:
        while pending:
            timeout = None if deadline is None else max(0, deadline - time.monotonic())
            completed, _ = concurrent.futures.wait(
                pending, timeout, concurrent.futures.FIRST_COMPLETED
            )
            if not completed:
                return
            for future in sorted(completed, key=pending.__getitem__):
                index, result = pending.pop(future), future.result()
                if isinstance(result, str) and index in retryable and _OUT_OF_MEMORY.search(result):
                    retryable.remove(index)
                    submit_index(index)
                else:
                    yield index, result
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
