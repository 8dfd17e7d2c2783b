"""Time a torch function at each chunk size of a search, within the available host memory."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

import psutil
import torch

from fnlib.tuning import free_host_memory, measure, timing_enabled
from fnlib_torch._openfold.arguments import copy_arguments

_RESOLUTION_SECONDS = 1e-3  # Shorter calls count as equally fast.
_TIMEOUT_SECONDS = 15.0  # After this long, a search no longer repeats measurements to break ties.
_USABLE_MEMORY_FRACTION = 0.8
_SAMPLING_INTERVAL_SECONDS = 0.005


class ChunkSizeProber:
    """Runs the probes of one search, which must try its sizes in ascending order."""

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], gpus: Sequence[torch.device]
    ) -> None:
        self._fn, self._args, self._gpus = fn, args, gpus
        self._seconds_by_size: dict[int, float] = {}
        self._peak_bytes_by_size: dict[int, int] = {}
        self._process = psutil.Process()
        self._initial_resident_bytes = self._process.memory_info().rss
        self._available_bytes = _USABLE_MEMORY_FRACTION * free_host_memory()
        self._start_time = time.perf_counter()

    def measure_seconds(self, size: int) -> float | None:
        """Return the duration of a call with `chunk_size=size`, or None if that does not fit."""
        previous_seconds = self._seconds_by_size.get(size)
        if previous_seconds is None:
            if self._estimate_peak_bytes(size) > self._available_bytes:
                return None
        elif (
            previous_seconds == _RESOLUTION_SECONDS
            or time.perf_counter() - self._start_time > _TIMEOUT_SECONDS
        ):
            return previous_seconds
        try:
            seconds = self._time_call(size) if previous_seconds else self._time_new_size(size)
        except (RuntimeError, MemoryError):
            if not self._seconds_by_size:
                raise
        else:
            self._seconds_by_size[size] = min(seconds, previous_seconds or math.inf)
            return self._seconds_by_size[size]
        # Only outside the handler has the traceback released the failed call's tensors.
        torch.cuda.empty_cache()
        return None

    def _time_new_size(self, size: int) -> float:
        seconds = self._time_call(size)
        if seconds == _RESOLUTION_SECONDS:
            return seconds
        # The first call at each size may compile or autotune kernels for its shapes.
        seconds = min(seconds, self._time_call(size))
        # A slow measurement ends the search, so repeat it unless it is too slow to be noise.
        best_seconds = min(self._seconds_by_size.values(), default=math.inf)
        if 1.2 * best_seconds < seconds < max(3 * best_seconds, 0.1):
            seconds = min(seconds, self._time_call(size))
        return seconds

    def _estimate_peak_bytes(self, size: int) -> float:
        """Return an upper bound on host memory, because exhausting that kills the process."""
        peaks = self._peak_bytes_by_size
        if not peaks:
            return 0
        *smaller_sizes, last_size = sorted(peaks)
        size_ratio = size / last_size
        growth = peaks[last_size] / max(peaks[smaller_sizes[-1]], 1) if smaller_sizes else 0
        # A constant term can hide a growing one, so assume at least linear growth.
        return peaks[last_size] * min(max(size_ratio, growth), size_ratio**2)

    def _time_call(self, size: int) -> float:
        args = copy_arguments(self._args)
        with torch.no_grad(), self._track_peak_memory(size):
            self._synchronize_gpus()
            seconds = measure(lambda: self._call_and_synchronize(args, size), seconds=0, runs=1)
        return max(seconds, _RESOLUTION_SECONDS) if timing_enabled() else _RESOLUTION_SECONDS

    def _call_and_synchronize(self, args: Sequence[Any], size: int) -> None:
        self._fn(*args, chunk_size=size)
        self._synchronize_gpus()

    def _synchronize_gpus(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)

    @contextlib.contextmanager
    def _track_peak_memory(self, size: int) -> Generator[None]:
        stop_event = threading.Event()

        def sample_memory() -> None:
            growth = self._process.memory_info().rss - self._initial_resident_bytes
            self._peak_bytes_by_size[size] = max(growth, self._peak_bytes_by_size.get(size, 0))

        def sample_until_stopped() -> None:
            while not stop_event.wait(_SAMPLING_INTERVAL_SECONDS):
                sample_memory()

        sampler = threading.Thread(target=sample_until_stopped, daemon=True)
        sampler.start()
        try:
            yield
        finally:
            stop_event.set()
            sampler.join()
        sample_memory()
