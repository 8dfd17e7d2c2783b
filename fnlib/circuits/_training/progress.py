"""The host-side state of a training run, and its progress bar."""

import dataclasses
from typing import NamedTuple

import numpy as np
import tqdm.auto
import tqdm.std
from jaxtyping import Int

from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._training.dataset import Score


class Epoch(NamedTuple):
    """The metrics of one training epoch. Log-likelihoods are means per row, in nats.

    Attributes:
        train: The log-likelihood of the epoch's batches, each evaluated before its own step.
        validation: The validation log-likelihood at the end of the epoch, or None.
        seconds: The epoch's duration, including validation.
    """

    train: float
    validation: float | None
    seconds: float


@dataclasses.dataclass
class EpochAccumulator:
    """Totals over the completed steps of the current epoch. Checkpoints store these names."""

    steps: int = 0
    rows: int = 0
    log_likelihood: float = 0.0
    seconds: float = 0.0


@dataclasses.dataclass
class Progress:
    """Everything besides the trainer's state that is needed to continue a run.

    Attributes:
        seed: Seeds each epoch's permutation of the rows. None disables shuffling.
        best_circuit: The circuit with the best validation score, or None without validation.
    """

    seed: list[int] | None
    history: list[Epoch] = dataclasses.field(default_factory=list)
    epoch: EpochAccumulator = dataclasses.field(default_factory=EpochAccumulator)
    best_epoch: int = 0
    best_score: Score | None = None
    best_circuit: Circuit | None = None

    def create_row_order(self, row_count: int, process_index: int) -> Int[np.ndarray, " row"]:
        """Return the order in which the current epoch visits one process's rows."""
        if self.seed is None:
            return np.arange(row_count)
        rng = np.random.default_rng([*self.seed, len(self.history), process_index])
        return rng.permutation(row_count)


class ProgressBar(tqdm.auto.tqdm):  # ty: ignore[unsupported-base]
    """A tqdm bar without global side effects.

    Even a disabled tqdm bar starts a monitor thread and creates a multiprocessing lock, which fixes
    the start method of the process.
    """

    monitor_interval = 0
    _lock = tqdm.std.TqdmDefaultWriteLock.th_lock  # Shared with other bars in this process.
