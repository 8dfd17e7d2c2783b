"""The transfer of batches from the host to the compiled training steps."""

import concurrent.futures
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Float, Int, PyTree

from fnlib.circuits._model.circuit import Circuit, check_monotone, replace_schema
from fnlib.circuits._model.fallback import create_tiers
from fnlib.circuits._model.forward import promote_to_float32
from fnlib.circuits._model.processes import create_global_batch
from fnlib.circuits._nodes.semirings import SumProduct
from fnlib.circuits._training.dataset import Dataset
from fnlib.circuits._training.em import EM, EMRule
from fnlib.circuits._training.gradient import GradientRule
from fnlib.circuits._training.steps import (
    Batch,
    Cursor,
    Objective,
    Rule,
    create_initial_state,
    run_step,
    run_steps,
)
from fnlib.jaxprs.liveness import get_nbytes
from fnlib.tuning import current_platform, format_bytes, free_memory, trim_heap

_MAX_STEPS_PER_CALL = 64
_MAX_CELLS_PER_CALL = 2**23
# Long enough to amortize a call's page faults, and short enough for the progress bar and Ctrl-C.
_SECONDS_PER_CALL = 8.0
# Rows times parameters per second on a slow machine. It sizes the calls until one has been timed.
_INITIAL_RATE = 1e10


class CallResult(NamedTuple):
    """The work of one call, summed over all processes."""

    steps: int
    rows: int
    log_likelihood: float


class Trainer:
    """Owns a copy of the circuit and the optimizer's state, and updates both in place."""

    def __init__(
        self,
        circuit: Circuit,
        optimizer_structure: Circuit,
        optimizer: optax.GradientTransformation | EM,
        objective: Objective,
        dataset: Dataset,
        batch_size: int | None,
    ) -> None:
        self.objective, self.dataset = objective, dataset
        row_counts, circuit = np.array(dataset.process_row_counts), replace_schema(circuit, None)
        is_full_batch = batch_size is None or batch_size >= row_counts.sum()
        if not is_full_batch and batch_size % len(row_counts):
            raise ValueError(
                f"`batch_size` must be a multiple of the {len(row_counts)} processes, "
                f"got {batch_size}."
            )
        self.batch_size = int(row_counts.max() if is_full_batch else batch_size // len(row_counts))
        """The number of rows per step and process."""
        starts = np.arange(0, row_counts.max(), self.batch_size)
        self._step_row_counts = np.clip(row_counts - starts[:, None], 0, self.batch_size).sum(1)

        self.rule: Rule
        if isinstance(optimizer, EM):
            if circuit.squared:
                check_monotone(circuit, "EM")
            row_count, step_row_count = int(row_counts.sum()), int(self._step_row_counts[0])
            self.rule = EMRule(optimizer, row_count, step_row_count, circuit, dataset.mean_length)
        else:
            self.rule = GradientRule(optimizer, circuit, optimizer_structure)
        _check_memory(circuit, create_initial_state.eval_shape(self.rule, circuit))
        self.state = create_initial_state(self.rule, circuit)
        self._dtypes = [array.dtype for array in jax.tree.leaves(circuit)]

        assert isinstance(objective.semiring, SumProduct)
        tiers = create_tiers(
            circuit, objective.semiring, is_counting=self.rule.is_counting, is_reverse_only=True
        )
        self._tiers = [Objective(tier, objective.budget) for tier in tiers]
        batch_count = dataset.limit_batch_count(self.batch_size, _MAX_CELLS_PER_CALL)
        self._capacity = min(_MAX_STEPS_PER_CALL, batch_count)
        self._queue_length = self._capacity
        work = self.batch_size * dataset.mean_length * circuit.parameter_count
        self._step_seconds = work / _INITIAL_RATE
        self._loops_on_device = should_loop_on_device()
        if self._loops_on_device:
            # Compiling leaves hundreds of MiB in the heap. Free them before the first gradient.
            batches = self._transfer(self._read_batches(np.arange(0)))
            self._advance(self._tiers[0], batches, self._create_cursor(), 0)
            trim_heap()

    def export_circuit(self) -> Circuit:
        """Return the current circuit. Its arrays may be donated by the next step."""
        arrays, structure = jax.tree.flatten(self.rule.export_circuit(self.state))
        return structure.unflatten(a.astype(d) for a, d in zip(arrays, self._dtypes, strict=True))

    def run(self, order: Int[np.ndarray, " row"], start: int = 0) -> Iterator[CallResult]:
        """Train on this process's rows in `order`, beginning with batch number `start`."""
        step_count = len(self._step_row_counts)
        with concurrent.futures.ThreadPoolExecutor(1) as executor:

            def prefetch(start: int) -> tuple[int, concurrent.futures.Future[Batch]]:
                length = min(self._capacity, max(4, int(_SECONDS_PER_CALL / self._step_seconds)))
                rows = order[start * self.batch_size : (start + length) * self.batch_size]
                return min(start + length, step_count), executor.submit(self._read_batches, rows)

            stop, future = prefetch(start)
            batches = self._transfer(future.result())
            while start < step_count:
                start_time, row_counts = time.perf_counter(), self._step_row_counts[start:stop]
                start = stop
                if start < step_count:
                    stop, future = prefetch(start)
                cursor = self._start_steps(batches, self._create_cursor(), len(row_counts))
                # The next batches are read and transferred while the device runs these steps.
                next_batches = self._transfer(future.result()) if start < step_count else batches
                means = self._finish_steps(batches, cursor, len(row_counts))
                batches = next_batches
                # Several processes must agree on the length of a call, so they do not time it.
                if len(self.dataset.process_row_counts) == 1:
                    self._step_seconds = (time.perf_counter() - start_time) / len(row_counts)
                yield CallResult(len(row_counts), int(row_counts.sum()), float(means @ row_counts))

    def _start_steps(self, batches: Batch, cursor: Cursor, stop: int) -> Cursor:
        if not self._loops_on_device:
            stop = min(stop, int(cursor.index) + self._queue_length)
        return self._advance(self._tiers[0], batches, cursor, stop)

    def _finish_steps(
        self, batches: Batch, cursor: Cursor, stop: int
    ) -> Float[np.ndarray, " step"]:
        """Wait for the steps up to `stop`, and return their mean log-likelihoods.

        Every batch takes the first tier in which it does not underflow. The result therefore does
        not depend on how steps are grouped into calls.
        """
        while True:
            cursor = jax.device_get(cursor)
            # Steps that are queued behind an underflow are wasted, so queue fewer after one.
            longer_queue = min(2 * self._queue_length, self._capacity)
            self._queue_length = 1 if cursor.has_underflow else longer_queue
            slower_tiers = iter(self._tiers[1:])
            while cursor.has_underflow:
                cursor = cursor._replace(has_underflow=np.zeros((), bool))
                cursor = self._advance(next(slower_tiers), batches, cursor, int(cursor.index) + 1)
                cursor = jax.device_get(cursor)
            if cursor.index == stop:
                return np.asarray(cursor.log_likelihoods[:stop], float)
            cursor = self._start_steps(batches, cursor, stop)

    def _advance(self, tier: Objective, batches: Batch, cursor: Cursor, stop: int) -> Cursor:
        """Dispatch the steps from `cursor`, which is on the host, to `stop` without waiting."""
        if self._loops_on_device:
            self.state, cursor = run_steps(self.rule, self.state, tier, batches, cursor, stop)
            return cursor
        for _ in range(int(cursor.index), stop):
            self.state, cursor = run_step(self.rule, self.state, tier, batches, cursor)
        return cursor

    def _create_cursor(self) -> Cursor:
        log_likelihoods = np.zeros(self._capacity, promote_to_float32(self.state.circuit.dtype))
        return Cursor(np.zeros((), np.int32), np.zeros((), bool), log_likelihoods)

    def _read_batches(self, rows: Int[np.ndarray, " row"]) -> Batch:
        return self.dataset.create_batches(rows, self._capacity, self.batch_size)

    def _transfer(self, batches: Batch) -> Batch:
        mesh = self.state.circuit.mesh
        return create_global_batch(mesh, batches, axis=1) if mesh else jax.device_put(batches)


def should_loop_on_device() -> bool:
    """Return whether steps run in a compiled loop, instead of being queued one by one."""
    return current_platform().name == "cpu"


def _check_memory(circuit: Circuit, state: PyTree) -> None:
    # The gradient is as large as the circuit.
    arrays = jax.tree.leaves((state, circuit))
    required_bytes, free_bytes = (
        sum(map(get_nbytes, arrays)) // circuit.plan.shard_count,
        free_memory(),
    )
    if required_bytes > free_bytes:
        raise ValueError(
            f"Training `circuit` takes at least {format_bytes(required_bytes)}, but only "
            f"{format_bytes(free_bytes)} is free. Use fewer units, or an optimizer with less state."
        )
