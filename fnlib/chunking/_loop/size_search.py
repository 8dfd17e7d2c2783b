"""Select a job's block from compiled memory and from timing the first steps of its loop."""

import bisect
import contextlib
import functools
import math
import time
from typing import Any

import jax
from jaxtyping import Array

from fnlib._common import is_prng_key
from fnlib.chunking._loop.job import Job
from fnlib.chunking._loop.loop import count_steps, run_loop
from fnlib.chunking._loop.memory import ESTIMATE_SAFETY_FACTOR
from fnlib.chunking._loop.primitive import can_defer
from fnlib.jaxprs.liveness import estimate_peak_bytes, get_nbytes
from fnlib.tuning import (
    Choice,
    NothingFitsError,
    can_time,
    current_platform,
    format_bytes,
    free_memory,
    made_up,
    measure,
    outside_any_trace,
    search_size,
    timing_enabled,
    working_memory,
)
from fnlib.tuning.scratch import estimate_library_scratch

SEARCH_TIMEOUT_SECONDS = 10.0

_MAX_UNCHUNKED_BYTES = 2**20
_MIN_MEASURED_SECONDS = 0.025
_MAX_STALLED_SIZES = 2
_SCRATCH_TOLERANCE_BYTES = 32 * 2**20


def predict_block_index(job: Job, budget: int) -> int:
    """Return the index in `job.blocks` of the block that shapes predict to be fastest."""
    # Each step reads the shared operands and writes the reduced results, which it must amortize.
    arrays = zip([*job.in_avals, *job.out_avals], job.in_axes + job.out_axes, strict=True)
    shared_bytes = sum(get_nbytes(aval) for aval, axes in arrays if set(axes) == {None})
    # About half of the values that shapes count are removed by fusion.
    target = min(budget, 2 * (current_platform().chunk_bytes + shared_bytes))
    count = bisect.bisect(job.blocks, target, key=lambda b: estimate_peak_bytes(job.trace_block(b)))
    return max(0, count - 1)


class SizeSearch:
    """One search, which compiles each size at most once and stops timing after `timeout`."""

    def __init__(self, job: Job, budget: int, timeout: float) -> None:
        self._job, self._budget, self._timeout = job, budget, timeout
        self._deadline = time.perf_counter() + timeout
        # If the job cannot be compiled on its own, its memory is estimated from shapes.
        self._can_compile = can_defer(job.sample)
        self._blocks = {math.prod(block): block for block in job.blocks}
        self._array_bytes = sum(map(get_nbytes, [*job.in_avals, *job.out_avals]))
        self._executables: dict[int, jax.stages.Compiled] = {}
        self._memory: dict[int, int] = {}
        self._timings: dict[int, dict[int, float]] = {}
        self._arrays: tuple[Any, Any] | None = None

    def select_size(self) -> Choice:
        """Return the fastest size that fits the budget, or raise `NothingFitsError`."""
        sizes = list(self._blocks)
        estimate = estimate_peak_bytes(self._job.sample)
        if estimate <= min(self._budget // 2, _MAX_UNCHUNKED_BYTES):
            reason = f"the largest size needs only {format_bytes(estimate)}"
            return Choice(sizes[-1], reason, estimate)
        with outside_any_trace() if self._can_compile else contextlib.nullcontext():
            start = predict_block_index(self._job, self._budget)
            skip_reason = self._get_skip_reason()
            # This bound holds even if the compiler copies every operand and result.
            bound = ESTIMATE_SAFETY_FACTOR * self._estimate_memory(sizes[start]) + self._array_bytes
            if bound <= self._budget and (
                skip_reason or not current_platform().tunes_ample_budgets
            ):
                reason = skip_reason or "larger chunks gain little on this device"
                usage = f"needs at most {format_bytes(bound)} of {format_bytes(self._budget)}"
                return Choice(sizes[start], f"chosen from shapes, as {reason}; {usage}", bound)
            # A loop may need a copy that a single chunk does not, so try the largest size last.
            size = next(filter(self._fits_budget, [*sizes[start::-1], sizes[-1]]), None)
            if size is None:
                memory = self._compute_memory(sizes[0])
                raise NothingFitsError(
                    f"budget is {format_bytes(self._budget)}, but the smallest chunk size "
                    f"({sizes[0]}) needs {format_bytes(memory)} ({memory} bytes) of working "
                    "memory. Raise the budget, or split more axes with batch_axes."
                )
            if skip_reason:
                choice = Choice(size, f"chosen from shapes, as {skip_reason}")
            else:
                # The search tolerates a plateau only while ascending, so start one size lower.
                choice = search_size(
                    sizes,
                    self.measure_size,
                    start=max(0, sizes.index(size) - 1),
                    patience=_MAX_STALLED_SIZES,
                    tie=min,
                    timeout=self._deadline - time.perf_counter(),
                )
        memory = self._compute_memory(int(choice.value))
        usage = f"needs {format_bytes(memory)} of {format_bytes(self._budget)}"
        return Choice(choice.value, f"{choice.reason}; {usage}", memory)

    def measure_size(self, size: int) -> float | None:
        """Return the loop's seconds, extrapolated from its first steps, or None if too large."""
        if not self._fits_budget(size) or self._compute_memory(size) > free_memory():
            return None
        total_steps = count_steps(self._job, self._blocks[size])
        timings = self._timings.setdefault(size, {})

        def measure_steps(step_count: int) -> None:
            run = functools.partial(self._run_steps, size, step_count)
            seconds = measure(run, _MIN_MEASURED_SECONDS / 3, runs=1)
            timings[step_count] = min(seconds, timings.get(step_count, math.inf))

        if not timings:
            measure_steps(1)  # The first call includes one-time initialization.
        if time.perf_counter() > self._deadline and timings[1] > _MIN_MEASURED_SECONDS:
            return timings[1] * total_steps
        measure_steps(1)
        # The first step also allocates the loop's buffers, so later steps must outweigh it.
        target = timings[1] + max(timings[1] / 2, _MIN_MEASURED_SECONDS)
        steps = max(timings)
        if steps > 1:
            measure_steps(steps)
        while steps < total_steps and timings[steps] < target:
            growth = (target - timings[1]) / max(timings[steps] - timings[1], timings[1] * 0.75)
            predicted_steps = 1 + math.ceil(1.2 * growth * max(steps - 1, 1))
            steps = min(total_steps, max(steps + 1, predicted_steps))
            measure_steps(steps)
        seconds_per_step = (timings[steps] - timings[1]) / max(steps - 1, 1)
        return max(timings[steps], timings[1] + seconds_per_step * (total_steps - 1))

    def _get_skip_reason(self) -> str | None:
        """Return why sizes are not timed, or None if they are."""
        if len(self._blocks) == 1:
            return "there is one size"
        if not timing_enabled():
            return "timing is off"
        if self._timeout <= 0:
            return "tuning reached its timeout"
        if not (self._can_compile and can_time(self._job.sample)):
            return "effects, while loops and shard_map bodies are never timed"
        if 2 * self._array_bytes > free_memory():
            return "generated inputs would not fit in free memory"
        return None

    def _fits_budget(self, size: int) -> bool:
        return self._compute_memory(size) <= self._budget and not self._has_excess_scratch(size)

    def _has_excess_scratch(self, size: int) -> bool:
        """Return whether the next smaller size needs much less library scratch memory.

        The loops of a program share their buffers, but scratch memory adds to the largest of them.
        """
        smaller_sizes = [other for other in self._blocks if other < size]
        tolerance = max(_SCRATCH_TOLERANCE_BYTES, self._budget // 10)
        if not (smaller_sizes and self._can_compile and self._compute_memory(size) > tolerance):
            return False

        def estimate_scratch(size: int) -> int:
            return estimate_library_scratch(self._compile_loop(size).as_text() or "")

        scratch = estimate_scratch(size)
        return scratch > tolerance and estimate_scratch(smaller_sizes[-1]) < 0.75 * scratch

    def _estimate_memory(self, size: int) -> int:
        return estimate_peak_bytes(self._job.trace_block(self._blocks[size]))

    def _compute_memory(self, size: int) -> int:
        if size not in self._memory:
            self._memory[size] = (
                working_memory(self._compile_loop(size))
                if self._can_compile
                else self._estimate_memory(size)
            )
        return self._memory[size]

    def _compile_loop(self, size: int) -> jax.stages.Compiled:
        if size not in self._executables:
            job, block = self._job, self._blocks[size]

            def run_steps(step_count: Array, operands: Any, previous_results: Any) -> Any:
                # JAX ignores the donation of an unused argument, and with `keep_unused=True` it
                # never frees the executable. So the step count formally depends on the results.
                for x in previous_results:
                    if x.size and not is_prng_key(x):
                        step_count += 0 * (x[(0,) * x.ndim] != 0)
                return run_loop(job, block, operands, step_count), step_count

            # Each run reuses the previous results' buffers, because page faults would add noise.
            jitted = jax.jit(run_steps, donate_argnums=2)
            self._executables[size] = jitted.lower(1, job.in_avals, job.out_avals).compile()
        return self._executables[size]

    def _run_steps(self, size: int, step_count: int) -> None:
        inputs, results = self._arrays or made_up((self._job.in_avals, self._job.out_avals))
        results, _ = self._compile_loop(size)(step_count, inputs, results)
        self._arrays = inputs, jax.block_until_ready(results)
