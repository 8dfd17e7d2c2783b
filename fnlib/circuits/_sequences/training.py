"""What `fit` needs to train an `HMM`: batches of sequences, their likelihood and their counts.

A batch is a stream whose rows are its steps. Only the first step of a sequence has a label, so the
training rules count sequences. All steps have their sequence's weight, and padding has weight zero.
"""

import functools
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fnlib.circuits._data.containers import Data, adopt_column_names
from fnlib.circuits._model.circuit import Circuit, replace_schema
from fnlib.circuits._model.hmm import HMM, register_overload
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.circuits._sequences.arithmetic import create_arithmetic
from fnlib.circuits._sequences.block_sparse import exploit_sparsity
from fnlib.circuits._sequences.chain import (
    LogTerms,
    TileFlows,
    differentiate_sums,
    map_tile_flows,
)
from fnlib.circuits._sequences.data import (
    Sequences,
    check_options,
    get_common_length,
    list_step_indices,
    trim_padding,
)
from fnlib.circuits._sequences.passes import evaluate_stream
from fnlib.circuits._sequences.queries import compute_log_probs
from fnlib.circuits._sequences.streams import Layout, Stream, choose_layout
from fnlib.circuits._training.counts import (
    StageCounts,
    compute_expected_counts,
)
from fnlib.circuits._training.dataset import Dataset, create_dataset
from fnlib.circuits._training.initialise import initialise
from fnlib.circuits._training.steps import (
    PADDING_LABEL,
    Batch,
    Objective,
    compute_mean_log_likelihood,
    weight_rows,
)

# Most random batches have no more steps than the mean plus this many standard deviations.
_BATCH_LENGTH_DEVIATIONS = 2


@register_overload(create_dataset)
class SequenceDataset(Dataset):
    """A data set whose rows are sequences, without their trailing unobserved steps."""

    def __init__(
        self,
        circuit: HMM,
        name: str,
        x: Data,
        observed: Data | None,
        labels: Data | None,
        weights: Data | None,
        budget: MemoryBudget,
    ) -> None:
        check_options({"labels": labels})
        self._hmm, self._budget = circuit, budget
        # The choice depends on free memory and on thread-local settings, and must not change.
        self._get_layout = functools.cache(self._choose_layout)
        self._sequences = sequences = Sequences.parse(circuit, x, observed)
        self._lengths = sequences.lengths
        with sequences.locate_errors(circuit):
            super().__init__(name, circuit, sequences.steps, sequences.observed, None, weights)
        self._dtype = self.table.dtype
        if self._dtype.kind == "f":
            blocks = (~np.isnan(self.table.read(rows)) for rows in self.table.split_rows())
            cell_counts = np.concatenate([is_observed.sum(1) for is_observed in blocks])
            self._lengths, self._dtype = trim_padding(
                circuit, self._lengths, cell_counts, self._dtype
            )
        self.checksums = [zlib.crc32(self._lengths.astype(np.int64).tobytes(), *self.checksums)]
        self.mean_length = float(self._lengths.mean())

    def __len__(self) -> int:
        return len(self._lengths)

    def limit_batch_count(self, batch_size: int, max_cell_count: int) -> int:
        cell_count = math.prod(self._get_layout(batch_size)) * self._hmm.graph.variables
        return min(max(1, max_cell_count // cell_count), math.ceil(len(self) / batch_size))

    def create_batches(
        self, row_indices: Int[np.ndarray, " row"], step_count: int, batch_size: int
    ) -> Batch:
        layout = self._get_layout(batch_size)
        shape = step_count, *layout
        rows = np.zeros((*shape, self._hmm.graph.variables), self._dtype)
        labels, weights = np.full(shape, PADDING_LABEL, np.int8), np.zeros(shape, np.float32)
        for index, start in enumerate(range(0, len(row_indices), batch_size)):
            indices = row_indices[start : start + batch_size]
            lengths = self._lengths[indices]
            values = self.table.read(list_step_indices(self._sequences.starts[indices], lengths))
            step_labels = np.full(len(values), PADDING_LABEL, np.int8)
            step_labels[np.cumsum(lengths) - lengths] = 0
            row_weights = np.ones(len(indices)) if self._weights is None else self._weights[indices]
            rows[index] = layout.pack(values, values[0])
            labels[index] = layout.pack(step_labels, PADDING_LABEL)
            weights[index] = layout.pack(row_weights.astype(np.float32).repeat(lengths), 0)
        return Batch(rows, labels, weights)

    def evaluate_rows(self, circuit: Circuit, objective: Objective) -> Float[np.ndarray, " row"]:
        hmm = self._hmm.with_weights(circuit.weights)
        return compute_log_probs(objective.semiring, hmm, self._sequences, self._budget.max_bytes)

    def _choose_layout(self, batch_size: int) -> Layout:
        """Return one layout for all batches, so that training compiles once."""
        lengths, unused_fraction = self._lengths, 1 - batch_size / len(self)
        max_step_count = int(np.sort(lengths)[-batch_size:].sum())
        deviation = lengths.std() * math.sqrt(batch_size * unused_fraction)
        step_count = math.ceil(batch_size * lengths.mean() + _BATCH_LENGTH_DEVIATIONS * deviation)
        step_count, period = min(step_count, max_step_count), get_common_length(lengths)
        return choose_layout(self._hmm, step_count, max_step_count, self._budget, period)


@register_overload(compute_mean_log_likelihood)
def _compute_mean_log_likelihood(circuit: HMM, objective: Objective, batch: Batch) -> Array:
    log_terms = evaluate_stream(objective.semiring, circuit, _to_stream(batch))
    return _sum_log_terms(log_terms, batch) / (batch.labels != PADDING_LABEL).sum()


@register_overload(compute_expected_counts)
def _compute_expected_counts(
    circuit: HMM, objective: Objective, batch: Batch
) -> tuple[Float[Array, ""], StageCounts]:
    stream = _to_stream(batch)._replace(extras=batch.weights)
    arithmetic = exploit_sparsity(create_arithmetic(objective.semiring), circuit, stream)

    def count_tile(tile: TileFlows) -> tuple[None, StageCounts]:
        sum_counts = differentiate_sums(arithmetic, circuit, tile, tile.extras).weights
        flows = (tile.flows * tile.extras[:, None]).astype(tile.flows.dtype)
        counts = dict(enumerate(sum_counts)) | arithmetic.count_inputs(circuit, tile.x, flows)
        return None, tuple(counts.values())

    log_terms, _, counts = map_tile_flows(count_tile, arithmetic, circuit, stream)
    return _sum_log_terms(log_terms, batch), counts


@register_overload(adopt_column_names)
def _adopt_column_names(circuit: HMM, data: Data) -> Circuit:
    first = data[0] if isinstance(data, list | tuple) and len(data) else data
    return replace_schema(circuit, adopt_column_names(circuit.emissions, first).schema)


@register_overload(initialise)
def _initialise_hmm(
    circuit: HMM, data: Data, *, observed: Data | None = None, **options: Any
) -> Circuit:
    named = adopt_column_names(circuit, data)
    assert isinstance(named, HMM)
    sequences = Sequences.parse(named, data, observed)
    step = Circuit(named.weights, named.plan, named.columns, named.levels, schema=named.schema)
    with sequences.locate_errors(named):
        step = initialise(step, sequences.steps, observed=sequences.observed, **options)
    return named.with_weights(step.weights)


def _to_stream(batch: Batch) -> Stream:
    # A step of weight zero contributes nothing, so it can be a sequence of its own, like padding.
    assert batch.weights is not None
    is_used = jnp.asarray(batch.weights) > 0
    used_tiles = jax.lax.cummax(is_used.any((1, 2)).astype(jnp.int32), reverse=True) > 0
    return Stream(batch.rows, (batch.labels != PADDING_LABEL) | ~is_used, used_tiles)


def _sum_log_terms(log_terms: LogTerms, batch: Batch) -> Float[Array, ""]:
    return weight_rows(log_terms, batch.weights).sum()
