"""The strategy that runs a job with its tuned block, on one device or on several."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
from jaxtyping import Array

from fnlib.chunking._loop.blocks import Block
from fnlib.chunking._loop.job import Job
from fnlib.chunking._loop.loop import run_loop
from fnlib.chunking._loop.partitioning import run_partitioned
from fnlib.chunking._loop.size_search import SEARCH_TIMEOUT_SECONDS, SizeSearch
from fnlib.tuning import (
    Choice,
    NothingFitsError,
    Tuner,
    default_budget,
    default_device,
    format_bytes,
    program_digest,
)


class ReservedMemory(NamedTuple):
    """The bytes that a program needs with its smallest chunks, summed over all devices.

    Attributes:
        local_bytes: The total if no rows move between devices.
        resharding_bytes: The total if rows are sharded and must be resharded between loops.
        replicated_bytes: The part of either total that every device stores in full.
    """

    local_bytes: int
    resharding_bytes: int
    replicated_bytes: int

    def compute_device_bytes(self, shard_grid: Block, grid: Block) -> int:
        """Return the bytes on a device that computes `shard_grid` of a loop's `grid`."""
        total = self.local_bytes if shard_grid[-1:] == grid[-1:] else self.resharding_bytes
        sharded_bytes = (total - self.replicated_bytes) * math.prod(shard_grid) // math.prod(grid)
        return self.replicated_bytes + sharded_bytes


@dataclasses.dataclass(frozen=True)
class SizingStrategy:
    """Runs a job with its fastest block that fits the budget. Its `repr` is part of cache keys.

    Attributes:
        budget: The bytes of working memory, or None for the default budget.
        tuner: Caches the selected sizes.
        call_digest: Identifies the signature of the call that created the job.
        reserved: The part of the budget that the enclosing program uses.
        timeout: The seconds after which a search stops timing sizes.
    """

    budget: int | None
    tuner: Tuner = dataclasses.field(repr=False)
    call_digest: str = ""
    reserved: ReservedMemory | None = None
    timeout: float = dataclasses.field(default=SEARCH_TIMEOUT_SECONDS, repr=False)

    def __call__(
        self, job: Job, operands: Sequence[Array], devices: Sequence[jax.Device]
    ) -> list[Array]:
        if job.is_empty:
            return run_loop(job, job.blocks[0], operands)

        def create_runner(shard_job: Job) -> Callable[..., list[Array]]:
            if self.reserved is None:
                block = self._select_block(shard_job)
            else:
                reserved_bytes = self.reserved.compute_device_bytes(shard_job.grid, job.grid)
                block = self._select_block_with_reserve(shard_job, reserved_bytes)
            return lambda *shards: run_loop(shard_job, block, shards, is_partial=bool(devices))

        if devices:
            return run_partitioned(job, create_runner, devices, operands)
        return create_runner(job)(*operands)

    def compute_key(self, job: Job) -> Hashable:
        """Return everything that the choice of a size depends on."""
        avals = tuple(map(str, job.in_avals))
        return program_digest(job.sample), avals, repr(job), default_device().device_kind

    def choose_size(self, key: Hashable, get_job: Callable[[], Job]) -> Choice:
        """Return the size cached for `key`, or search for the best size of `get_job()`."""
        budget = self.budget or default_budget()

        def search() -> Choice:
            job = get_job()
            with jax.enable_x64(job.x64):
                return SizeSearch(job, budget, self.timeout).select_size()

        # The default budget varies with free memory, so it cannot be part of the key.
        return self.tuner.choose(key, search, valid=lambda choice: (choice.memory or 0) <= budget)

    def _select_block(self, job: Job) -> Block:
        if job.is_empty or (len(job.blocks) == 1 and self.budget is None):
            return job.blocks[0]
        size = self.choose_size(self.compute_key(job), lambda: job).value
        return next(block for block in job.blocks if math.prod(block) == size)

    def _select_block_with_reserve(self, job: Job, reserved_bytes: int) -> Block:
        """Return the fastest block that fits in `budget - reserved_bytes`."""
        budget = self.budget or default_budget()
        if reserved_bytes > budget:
            raise NothingFitsError(
                f"budget is {format_bytes(budget)} per device, but the unchunked values need "
                f"{format_bytes(reserved_bytes)} on each device. Raise the budget."
            )
        try:
            return SizingStrategy(max(1, budget - reserved_bytes), self.tuner)._select_block(job)
        except NothingFitsError:
            return job.blocks[0]  # `reserved_bytes` already includes the smallest block.
