"""The device layout of sequences: one stream of steps, split into tiles of parallel lanes.

Sequences are concatenated without padding, and a flag marks the first step of each. The compiled
shapes therefore depend only on the total number of steps, and working memory only on the tile.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree, Real

from fnlib.circuits._data.containers import is_traced
from fnlib.circuits._data.encoding import compute_dtype
from fnlib.circuits._model.hmm import HMM
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.tuning import current_platform, default_budget, format_bytes

# A lane should be much longer than the few dozen steps in which a typical chain forgets its start.
_LANE_LENGTH = 256
_MAX_LANE_LENGTH = 1024
# Matrix products with fewer rows than this are limited by memory bandwidth.
_MIN_LANE_COUNTS = {"cpu": 128}
_MIN_ACCELERATOR_LANE_COUNT = 512
# A step touches one row of each array, so a tile need not fit in a cache. Wide steps amortize the
# dispatch of their kernels.
_TILE_CHUNK_COUNT = 8
# The flow pass holds about this many arrays of the shape (step, state), besides the emissions'.
_STATE_ARRAY_COUNT = 8


class Stream(NamedTuple):
    """Steps in a `Layout`. Each padding step is a sequence of its own, and repeats step 0."""

    values: Real[Array | np.ndarray, "*tile time lane variable"]
    is_start: Bool[Array | np.ndarray, "*tile time lane"]
    is_used: Bool[Array | np.ndarray, "*tile"]
    """Whether a tile has more than padding. The used tiles come first."""
    extras: PyTree = None
    """Further arrays with the leading axes of `is_start`."""
    previous_values: Real[Array, "*tile time lane variable"] | None = None

    def with_previous_values(self) -> "Stream":
        """Record each step's predecessor, which may lie in another lane or tile."""
        layout = Layout(*self.is_start.shape)
        values = layout.unpack(jnp.asarray(self.values), math.prod(layout))
        return self._replace(previous_values=layout.pack(jnp.roll(values, 1, 0), 0))


class Layout(NamedTuple):
    """Step `(tile * lane_count + lane) * lane_length + time` has the index `[tile, time, lane]`."""

    tile_count: int
    lane_length: int
    lane_count: int

    def pack(self, array: Any, fill_value: Any) -> Any:
        """Pad and reorder the first axis of `array`, which has one entry per step."""
        xp: Any = jnp if is_traced(array) else np
        shape = math.prod(self) - len(array), *array.shape[1:]
        padded = xp.concatenate([array, xp.full(shape, fill_value, array.dtype)])
        shape = self.tile_count, self.lane_count, self.lane_length, *array.shape[1:]
        return padded.reshape(shape).swapaxes(1, 2)

    def unpack(self, array: Any, step_count: int) -> Any:
        """Invert `pack`, on the host unless `array` is traced."""
        array = array if is_traced(array) else np.asarray(array)
        return array.swapaxes(1, 2).reshape(-1, *array.shape[3:])[:step_count]

    def create_stream(self, values: Any, lengths: Int[np.ndarray, " sequence"]) -> Stream:
        is_start = np.zeros(len(values), bool)
        is_start[np.cumsum(lengths) - lengths] = True
        is_used = np.arange(self.tile_count) * self.lane_length * self.lane_count < len(values)
        return Stream(self.pack(values, values[0]), self.pack(is_start, True), is_used)


def choose_layout(
    hmm: HMM, step_count: int, max_step_count: int, budget: MemoryBudget, period: int = 1
) -> Layout:
    """Choose tiles that suit `step_count` steps, and enough of them for `max_step_count`.

    If every sequence has the length `period`, and that is short, no sequence spans two lanes.

    Raises:
        ValueError: If one step exceeds `budget`.
    """
    platform, max_bytes = current_platform(), budget.max_bytes or default_budget()
    value_count = _STATE_ARRAY_COUNT * hmm.state_count + 2 * hmm.emissions.plan.top.activations
    step_bytes = compute_dtype(hmm).itemsize * value_count
    if step_bytes > max_bytes:
        raise ValueError(
            f"`budget` must hold one step, which takes {format_bytes(step_bytes)}, got "
            f"{format_bytes(max_bytes)}."
        )
    min_lane_count = _MIN_LANE_COUNTS.get(platform.name, _MIN_ACCELERATOR_LANE_COUNT)
    tile_bytes = _TILE_CHUNK_COUNT * platform.chunk_bytes
    lane_length = min(step_count, tile_bytes // step_bytes) // min_lane_count
    # An accelerator is limited by kernel launches, so it prefers more lanes to longer ones.
    max_lane_length = _MAX_LANE_LENGTH if platform.name == "cpu" else _LANE_LENGTH
    lane_length = min(max(lane_length, _LANE_LENGTH), max_lane_length)
    if 1 < period <= 2 * _LANE_LENGTH:
        lane_length = period * max(1, min(_LANE_LENGTH, step_count // min_lane_count) // period)
    lane_length = min(lane_length, step_count, max_bytes // step_bytes)
    lane_bytes = lane_length * step_bytes
    max_lane_count = max(min_lane_count, tile_bytes // lane_bytes)
    max_lane_count = min(max_lane_count, max_bytes // lane_bytes)
    total_lane_count = math.ceil(step_count / lane_length)
    lane_count = math.ceil(total_lane_count / math.ceil(total_lane_count / max_lane_count))
    return Layout(math.ceil(max_step_count / (lane_length * lane_count)), lane_length, lane_count)


def round_step_count(step_count: int) -> int:
    """Round up to a power of two, so that few shapes are compiled."""
    return max(_LANE_LENGTH, 1 << (step_count - 1).bit_length())
