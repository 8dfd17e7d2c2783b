"""Training and validation data: rows with their labels, read in batches."""

import zlib
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from fnlib.circuits._data.classes import encode_classes
from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.encoding import Table
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.hmm import dispatch_on_model
from fnlib.circuits._model.processes import gather_from_processes, get_row_multiple
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.circuits._queries.batching import run_in_batches
from fnlib.circuits._queries.likelihood import ValueQuery
from fnlib.circuits._training.steps import PADDING_LABEL, Batch, Objective


class Score(NamedTuple):
    """Validation log-likelihoods. Tuple order ranks circuits even if some rows have -inf."""

    finite_count: int
    finite_sum: float
    mean: float


class Dataset:
    """A data set that is validated in full on construction, and read lazily afterwards.

    Attributes:
        process_row_counts: The number of rows in each process.
        checksums: The checksum of each process's encoded rows, labels and weights.
        mean_length: The mean number of steps in a row. It is 1 unless the rows are sequences.
    """

    mean_length = 1.0

    def __init__(
        self,
        name: str,
        circuit: Circuit,
        x: Data,
        observed: Data | None,
        labels: Data | None,
        weights: Data | None = None,
    ) -> None:
        self.table = Table(circuit, x, observed)
        if not len(self.table):
            raise ValueError(f"{name} has no rows.")
        labels_name = "labels" if name == "train" else f"{name}_labels"
        self.labels = _encode_labels(labels_name, labels, len(self), circuit)
        self._mesh, self._variable_count = circuit.mesh, circuit.graph.variables
        checksum = zlib.crc32(self.labels.astype(np.int32).tobytes(), self.table.check())
        self._weights = None
        if weights is not None:
            parameter = "weights" if name == "train" else f"{name}_weights"
            self._weights = normalize_row_weights(parameter, weights, len(self), self._mesh)
            checksum = zlib.crc32(self._weights.tobytes(), checksum)
        row_counts, checksums = gather_from_processes(self._mesh, len(self), checksum).astype(int).T
        self.process_row_counts: list[int] = row_counts.tolist()
        self.checksums: list[int] = checksums.tolist()

    def __len__(self) -> int:
        return len(self.table)

    def limit_batch_count(self, batch_size: int, max_cell_count: int) -> int:
        """Return the number of batches that hold `max_cell_count` cells, but at least one."""
        return max(1, max_cell_count // (batch_size * self._variable_count))

    def create_batches(
        self, row_indices: Int[np.ndarray, " row"], step_count: int, batch_size: int
    ) -> Batch:
        """Stack the rows into `step_count` batches, padded with rows that have `PADDING_LABEL`."""
        values = self.table.read(row_indices)
        padded_size = batch_size + -batch_size % get_row_multiple(self._mesh)
        rows = np.empty((step_count, padded_size, values.shape[1]), values.dtype)
        rows[:] = self.table.read(np.arange(1))  # Unlike a real row, zeros may underflow.
        labels = np.full((step_count, padded_size), PADDING_LABEL, np.int32)
        positions = np.divmod(np.arange(len(row_indices)), batch_size)
        rows[positions], labels[positions] = values, self.labels[row_indices]
        if self._weights is None:
            return Batch(rows, labels)
        weights = np.zeros((step_count, padded_size), np.float32)
        weights[positions] = self._weights[row_indices]
        return Batch(rows, labels, weights)

    def compute_class_frequencies(self, class_count: int) -> tuple[float, ...]:
        """Return the fraction of the rows of all processes that has each label."""
        local_counts = np.bincount(self.labels, self._weights, minlength=class_count)
        counts = gather_from_processes(self._mesh, *local_counts.tolist()).sum(0)
        return tuple((counts / counts.sum()).tolist())

    def evaluate_rows(self, circuit: Circuit, objective: Objective) -> Float[np.ndarray, " row"]:
        """Return each row's log-probability under the output of its label."""
        query = ValueQuery.create(circuit, objective.semiring)
        outputs = run_in_batches(query, circuit, self.table, objective.budget)
        outputs = np.asarray(outputs, float).reshape(len(self), circuit.outputs)
        return outputs[np.arange(len(self)), self.labels]

    def compute_score(self, circuit: Circuit, objective: Objective) -> Score:
        """Sum the weighted log-probabilities of the rows of all processes."""
        values = self.evaluate_rows(circuit, objective)
        if self._weights is not None:
            values = np.where(self._weights > 0, values, 0) * self._weights
        finite = values[np.isfinite(values)]
        sums = gather_from_processes(self._mesh, len(finite), finite.sum(), values.sum())
        finite_count, finite_sum, total = sums.sum(0).tolist()
        return Score(int(finite_count), finite_sum, total / sum(self.process_row_counts))


@dispatch_on_model
def create_dataset(
    circuit: Circuit,
    name: str,
    x: Data,
    observed: Data | None,
    labels: Data | None,
    weights: Data | None,
    budget: MemoryBudget,
) -> Dataset:
    """Return the data set for `circuit`. Only batches of sequences depend on `budget`."""
    return Dataset(name, circuit, x, observed, labels, weights)


def normalize_row_weights(
    parameter: str, weights: Data, row_count: int, mesh: Mesh | None = None
) -> Float[np.ndarray, " row"]:
    """Validate `weights`, and scale them to a mean of one over the rows of all processes."""
    array = np.asarray(weights, float).ravel()
    if len(array) != row_count:
        raise ValueError(
            f"{parameter} must have one entry per row: expected {row_count}, got {len(array)}."
        )
    if len(invalid_rows := np.flatnonzero(~((array >= 0) & (array < np.inf)))):
        row = invalid_rows[0]
        raise ValueError(
            f"{parameter} must be finite and non-negative, got {array[row]} in row {row}."
        )
    total, count = gather_from_processes(mesh, array.sum(), row_count).sum(0)
    if total == 0:
        raise ValueError(f"{parameter} must have a positive entry, but all are zero.")
    return array * (count / total)


def _encode_labels(
    name: str, labels: Data | None, row_count: int, circuit: Circuit
) -> Int[np.ndarray, " row"]:
    if labels is None:
        if circuit.outputs > 1:
            raise ValueError(
                f"{name} is required, because the circuit has {circuit.outputs} outputs."
            )
        return np.broadcast_to(0, row_count)
    labels = np.asarray(labels).ravel()
    if len(labels) != row_count:
        raise ValueError(f"{name} has {len(labels)} entries, but the data has {row_count} rows.")
    return encode_classes(name, labels, circuit)
