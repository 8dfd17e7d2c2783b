"""Call the `Runner` in a worker process, and record the calls that are probes."""

import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from fnlib.bisector._diagnosis import Probe
from fnlib.bisector._function.runner import Runner, Variant
from fnlib.bisector._function.worker import Worker, WorkerError
from fnlib.bisector._options import CompilerOptions
from fnlib.bisector._search import Outcome

type Result = list[Any] | WorkerError
"""The flat outputs of a run, or its failure."""

# XLA:GPU caches autotuning results for the life of a process, whatever these options say.
_PROCESS_WIDE_OPTIONS = frozenset({"xla_gpu_autotune_level", "xla_gpu_deterministic_ops"})


class Prefetcher:
    """Runs the entire program in a second worker, in the order of submission.

    A second process is needed because compilations within one process share a thread pool.
    """

    def __init__(self, worker: Worker, timeout: float) -> None:
        self._worker, self._timeout = worker, timeout
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._futures: dict[tuple[Any, ...], Future[list[Any]]] = {}

    def submit(self, method: Callable[..., Any], *args: Any) -> None:
        """Start a method of `Runner`, unless the same call has been submitted."""
        if (call := (method, *args)) not in self._futures:
            self._futures[call] = self._executor.submit(self._worker.call, self._timeout, *call)

    def get_result(self, method: Callable[..., Any], *args: Any) -> Result | None:
        """Wait for the result of a call. Return None if it was not submitted."""
        future = self._futures.get((method, *args))
        try:
            return future.result() if future else None
        except WorkerError as error:
            return error

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        # A call may be restarting the process at this moment, so one kill is not enough.
        while wait([f for f in self._futures.values() if f.running()], timeout=0.01).not_done:
            self._worker.kill()
        self._worker.close()


@dataclasses.dataclass
class Session:
    worker: Worker
    timeout: float
    progress: Callable[[Probe], None] | None
    prefetcher: Prefetcher | None = None
    probes: list[Probe] = dataclasses.field(default_factory=list)
    elapsed_seconds: float = 0.0
    """The duration of the last call."""

    def call(self, method: Callable[..., Any], *args: Any) -> Any:
        """Return the result of a method of `Runner`, or its `WorkerError`."""
        start = time.monotonic()
        try:
            return self.worker.call(self.timeout, method, *args)
        except WorkerError as error:
            return error
        finally:
            self.elapsed_seconds = time.monotonic() - start

    def prefetch(self, method: Callable[..., Any], *args: Any) -> None:
        """Announce a likely call of `Runner.run_jitted` or `Runner.run_in_float64`."""
        if self.prefetcher:
            self.prefetcher.submit(method, *args)

    def run_jitted(self, variant: Variant) -> Result:
        return self._run_unless_prefetched(variant.options, Runner.run_jitted, variant)

    def run_in_float64(self) -> Result:
        return self._run_unless_prefetched({}, Runner.run_in_float64)

    def run_window(self, window: range, options: CompilerOptions) -> Result:
        return self._call_with_options(options, Runner.run_window, window, options)

    def record_probe(self, setting: str, outcome: Outcome, result: Result) -> Outcome:
        detail = str(result) if isinstance(result, WorkerError) else ""
        self.probes.append(Probe(setting, outcome, detail, self.elapsed_seconds))
        if self.progress:
            self.progress(self.probes[-1])
        return outcome

    def _run_unless_prefetched(
        self, options: CompilerOptions, method: Callable[..., Any], *args: Any
    ) -> Result:
        start = time.monotonic()
        if self.prefetcher and (result := self.prefetcher.get_result(method, *args)) is not None:
            self.elapsed_seconds = time.monotonic() - start
            return result
        return self._call_with_options(options, method, *args)

    def _call_with_options(
        self, options: CompilerOptions, method: Callable[..., Any], *args: Any
    ) -> Result:
        if _PROCESS_WIDE_OPTIONS.isdisjoint(options):
            return self.call(method, *args)
        self.worker.close()
        result = self.call(method, *args)
        self.worker.close()
        return result
