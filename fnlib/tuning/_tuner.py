"""A bounded, thread-safe cache of tuning decisions."""

import dataclasses
import itertools
import json
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from fnlib._common import check_integer
from fnlib.tuning._cache import Choice, DiskCache, key_digest
from fnlib.tuning._processes import agree_on_value
from fnlib.tuning._signatures import signature
from fnlib.tuning._timing import (
    can_time,
    format_timings,
    made_up,
    measure,
    outside_any_trace,
    timing_enabled,
    update_timings,
)
from fnlib.tuning.platforms import default_device

# Concurrent timings interfere. The lock is reentrant because a candidate may tune a part of itself.
_DECISION_LOCK = threading.RLock()
_MIN_ROUNDS, _MAX_ROUNDS = 3, 10
_BENCHMARK_SECONDS = 0.3
_MEASUREMENT_SECONDS = 0.002


class Tuner:
    """Cache tuning decisions, so that each is made once. A tuner may be shared by threads.

    Args:
        max_entries: How many of the most recently used choices are retained.
        directory: Where choices are stored for other processes. None uses `FNLIB_CACHE_DIR`, and
            stores nothing on disk if that is not set.

    Attributes:
        hits: The number of lookups that found a cached choice.
        misses: The number of lookups that made a new choice.

    Raises:
        ValueError: If `max_entries` is less than 1.
    """

    def __init__(
        self, max_entries: int = 1024, directory: str | os.PathLike[str] | None = None
    ) -> None:
        self.max_entries = check_integer("max_entries", max_entries)
        self.directory = directory
        self.hits = 0
        self.misses = 0
        self._entries: OrderedDict[Hashable, Choice] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def choices(self) -> list[Choice]:
        """The choices in memory, from least to most recently used."""
        with self._lock:
            return list(self._entries.values())

    def choose(
        self,
        key: Hashable,
        decide: Callable[[], Choice],
        valid: Callable[[Choice], bool] = lambda choice: True,
    ) -> Choice:
        """Look up a choice, and make it on a miss.

        Args:
            key: Identifies the decision. On disk only its `repr` is compared.
            decide: Makes the choice.
            valid: Returns whether a cached choice still applies. If not, the lookup is a miss.

        Returns:
            The cached or the new choice.
        """
        key = key, timing_enabled()
        if choice := self._lookup(key, valid):
            return choice
        with _DECISION_LOCK:
            if choice := self._lookup(key, valid):  # Another thread may have decided meanwhile.
                return choice
            directory = self._get_directory()
            disk_cache = DiskCache(directory, self.max_entries) if directory else None
            choice = disk_cache.load(key) if disk_cache else None
            is_hit = choice is not None and valid(choice)
            choice = _agree_on_choice(key, choice if choice and is_hit else decide(), valid)
            self._store(key, choice, is_hit)
            if disk_cache and not is_hit:
                disk_cache.store(key, choice)
            return choice

    def fastest(
        self,
        key: Hashable,
        candidates: Mapping[Any, Callable[..., PyTree]],
        args: Sequence[PyTree],
        margin: float = 0.05,
    ) -> Choice:
        """Select the fastest of several equivalent JAX functions.

        Args:
            key: Identifies this set of candidates.
            candidates: Functions by string or integer name. They must not close over tracers. The
                first is the default, which is selected if timing is disabled or unsafe.
            args: The arguments, of which only shapes and dtypes are used. They may be tracers.
            margin: The relative speedup that another candidate needs to replace the default.

        Returns:
            A choice whose `value` is the name of a candidate.

        Raises:
            ValueError: If `candidates` is empty.
        """
        if not candidates:
            raise ValueError(f"candidates must have at least one function, got {candidates!r}.")
        key = key, tuple(candidates), signature(args), default_device().device_kind
        return self.choose(key, lambda: _benchmark_candidates(candidates, args, margin))

    def clear(self) -> None:
        """Remove the choices in memory and reset the counters. Files on disk are retained."""
        with self._lock:
            self._entries.clear()
            self.hits = self.misses = 0

    def __repr__(self) -> str:
        header = f"{type(self).__name__}: {self.hits} hits, {self.misses} misses"
        lines = (f"  {choice.value}: {choice.reason}" for choice in self.choices)
        return "\n".join([header, *lines])

    def __reduce__(self) -> tuple[Any, ...]:
        # Models that reference a tuner are copied and pickled, but locks and keys cannot be.
        return type(self), (self.max_entries, self.directory)

    def _get_directory(self) -> str | os.PathLike[str] | None:
        return self.directory or os.environ.get("FNLIB_CACHE_DIR")

    def _lookup(self, key: Hashable, valid: Callable[[Choice], bool]) -> Choice | None:
        with self._lock:
            choice = self._entries.get(key)
            if choice is None or not valid(choice):
                return None
            self._entries.move_to_end(key)
            self.hits += 1
            return choice

    def _store(self, key: Hashable, choice: Choice, is_hit: bool) -> None:
        with self._lock:
            self.hits += is_hit
            self.misses += not is_hit
            self._entries[key] = choice
            self._entries.move_to_end(key)
            if len(self._entries) > self.max_entries:
                self._entries.popitem(last=False)


default_tuner = Tuner()


def _agree_on_choice(key: Hashable, choice: Choice, valid: Callable[[Choice], bool]) -> Choice:
    """Return the first valid choice of any process in the job, whose caches may differ."""
    if not jax.distributed.is_initialized():
        return choice
    proposal = json.dumps(dataclasses.asdict(choice))
    names = (f"fnlib/choice/{key_digest(key)}/{attempt}" for attempt in itertools.count())
    proposals = (Choice(**json.loads(agree_on_value(name, proposal))) for name in names)
    return next(proposed for proposed in proposals if proposed == choice or valid(proposed))


def _benchmark_candidates(
    candidates: Mapping[Any, Callable[..., PyTree]], args: Sequence[PyTree], margin: float
) -> Choice:
    default = next(iter(candidates))
    if len(candidates) == 1 or not timing_enabled():
        return Choice(default, "the default; nothing was timed")
    timings: dict[Any, float] = {}
    with outside_any_trace():
        inputs = made_up(args)
        traces = {name: jax.jit(fn).trace(*inputs) for name, fn in candidates.items()}
        if not all(can_time(trace.jaxpr) for trace in traces.values()):
            return Choice(default, "the default; effects and while loops are never timed")
        executables = {name: trace.lower().compile() for name, trace in traces.items()}

        def measure_candidate(name: Any) -> float:
            return measure(
                lambda: jax.block_until_ready(executables[name](*inputs)),
                _MEASUREMENT_SECONDS,
                runs=1,
            )

        # Every candidate needs several rounds, because a process's first calls incur page faults.
        deadline = time.perf_counter() + _BENCHMARK_SECONDS
        for round_count in range(1, _MAX_ROUNDS + 1):
            update_timings(timings, executables, measure_candidate)
            if round_count >= _MIN_ROUNDS and time.perf_counter() >= deadline:
                break
    best = min(timings, key=timings.__getitem__)
    exceeds_margin = timings[best] * (1 + margin) < timings[default]
    return Choice(best if exceeds_margin else default, f"timed ({format_timings(timings.items())})")
