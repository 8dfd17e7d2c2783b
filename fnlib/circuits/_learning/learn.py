"""Learn a circuit's structure and parameters from data."""

import collections
import dataclasses
import math
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from jaxtyping import PRNGKeyArray

from fnlib._common import format_table
from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.decoding import describe_variable
from fnlib.circuits._data.inference import (
    count_rows,
    create_schema_circuit,
    encode_rows,
    get_requested_families,
    select_variables,
)
from fnlib.circuits._graphs.arguments import to_seed_words
from fnlib.circuits._learning.derived_columns import attach_derived_columns, find_derived_columns
from fnlib.circuits._learning.model_search import search_array_models, search_table_models
from fnlib.circuits._learning.row_weights import count_row_copies
from fnlib.circuits._learning.trials import Settings, Split, Trial, WeightedRows
from fnlib.circuits._model.build import InputFamilies
from fnlib.circuits._model.circuit import get_variables, replace_schema
from fnlib.circuits._training.dataset import normalize_row_weights
from fnlib.circuits._training.fit import Fitted
from fnlib.circuits._training.progress import ProgressBar

_WORK_PER_EFFORT = 100.0
_VALIDATION_FRACTION, _MAX_VALIDATION_ROW_COUNT = 0.1, 2**13
_MAX_LISTED_COLUMN_COUNT = 60
_BAR_FORMAT = "{percentage:3.0f}% of effort |{bar:12}| {elapsed}{postfix}"


@dataclasses.dataclass(frozen=True, repr=False)
class Learned(Fitted):
    """The result of `learn`. Its `repr` reports how each column was read and what was tried.

    Attributes:
        chosen: The best trial. `history` and `best_epoch` are those of this trial.
        trials: All trials, in order.
        members: The settings of each circuit that `circuit` averages.
        derived_columns: For each column that is a function of another, that other column. The
            trials and their likelihoods omit these columns.
    """

    chosen: Trial
    trials: tuple[Trial, ...]
    members: tuple[Settings, ...] = dataclasses.field(default=(), kw_only=True)
    derived_columns: Mapping[Hashable, Hashable] = dataclasses.field(
        default_factory=dict, kw_only=True
    )

    @property
    def column_types(self) -> dict[Hashable, str]:
        """A description of how each column was read, by its name or index."""
        circuit = self.circuit
        names, families = (
            circuit.columns or range(circuit.graph.variables),
            circuit.plan.network.families,
        )
        descriptions = map(describe_variable, get_variables(circuit), families)
        column_types = dict(zip(names, descriptions, strict=True))
        for name, parent in self.derived_columns.items():
            column_types[name] += f", a function of {parent!r}"
        return column_types

    def __repr__(self) -> str:
        columns = [(f"  {name!r}", text) for name, text in self.column_types.items()]
        if len(columns) > _MAX_LISTED_COLUMN_COUNT:
            counts = collections.Counter(text.split(",")[0] for _, text in columns)
            columns = [(f"  {count} x", text) for text, count in counts.items()]
        lines = [repr(self.circuit), "Columns:", format_table(columns), f"Chosen: {self.chosen}"]
        if len(self.members) > 1:
            counts = collections.Counter(settings.structure for settings in self.members)
            lines.append("Averaged: " + ", ".join(f"{n} x {name}" for name, n in counts.items()))
        return "\n".join([*lines, "Tried:", *(f"  {trial}" for trial in self.trials)])


def learn(
    train: Data,
    *,
    validation: Data | None = None,
    inputs: InputFamilies | None = None,
    weights: Data | None = None,
    validation_weights: Data | None = None,
    effort: float = 1.0,
    progress: bool = True,
    key: PRNGKeyArray,
) -> Learned:
    """Learn a circuit from data, choosing its input families, structure, size and training time.

    Args:
        train: A table, an array of rows or an array of images. Values may be missing.
        validation: Rows on which candidates are compared. The default is a tenth of `train`.
        inputs: Families as in `build`, instead of the inferred ones. A mapping may omit columns.
        weights: A non-negative weight for each row of `train`, such as the counts of a frequency
            table or importance weights.
        validation_weights: The row weights of `validation`.
        effort: Scales the work. At 1, learning takes about two minutes on two CPU cores, or a few
            passes over the data if that is longer.
        progress: Whether to show a progress bar, and then the result, on stderr.
        key: Seeds the splits, the initial parameters and the batches.

    Returns:
        The trained circuit, with a report of the search.

    Raises:
        ValueError: If a column is empty, infinite or ambiguous text, or `validation` does not match
            `train`.
    """
    if not 0 < effort < math.inf:
        raise ValueError(f"effort must be a positive number, got {effort}.")
    if validation is None and validation_weights is not None:
        raise ValueError("validation_weights was given without validation.")
    copy_counts = None
    if weights is not None:
        normalize_row_weights("weights", weights, count_rows(train))
        weights = np.asarray(weights, float).ravel()
        copy_counts = count_row_copies(train, weights)
    template = create_schema_circuit(train, inputs, validation, copy_counts=copy_counts)
    families = template.plan.network.families
    names = template.columns or range(len(families))
    requested = get_requested_families(inputs, names)
    rng = np.random.default_rng(np.asarray(to_seed_words(key)))
    rows = encode_rows(template, train)
    if copy_counts is not None:
        rows = rows.repeat(copy_counts, 0)
        weights = (weights / np.maximum(copy_counts, 1)).repeat(copy_counts)
    data = _attach_weights(rows, weights, "weights")
    held_out = None
    if validation is not None:
        rows = encode_rows(template, validation)
        held_out = _attach_weights(rows, validation_weights, "validation_weights")
    elif len(data.rows) < 2:
        raise ValueError(f"Without validation, train needs 2 rows, got {len(data.rows)} sample.")

    is_table = len(template.graph.shape) == 1 and (
        any(variable.categories for variable in get_variables(template))
        or not template.plan.network.state_counts.all()
    )
    derived = find_derived_columns(families, requested, data) if is_table else []
    variables = sorted(set(range(len(families))) - {column.variable for column in derived})
    create_split = _create_splitter(data, held_out, variables, rng)
    total = effort * _WORK_PER_EFFORT
    with ProgressBar(total=total, bar_format=_BAR_FORMAT, disable=not progress) as bar:
        if is_table:
            reduced, requested = (
                select_variables(template, variables),
                [requested[v] for v in variables],
            )
            result = search_table_models(reduced, requested, create_split, bar, rng, key)
        else:
            result = search_array_models(template, create_split(0), bar, rng, key)
    fitted, chosen, trials, members = result
    circuit = fitted.circuit
    if derived:
        circuit = attach_derived_columns(circuit, variables, derived, template)
    learned = Learned(
        replace_schema(circuit, template.schema),
        fitted.history,
        fitted.best_epoch,
        chosen,
        trials,
        members=members,
        derived_columns={names[column.variable]: names[column.parent] for column in derived},
    )
    if progress:
        print(learned, file=sys.stderr)
    return learned


def _attach_weights(rows: np.ndarray, weights: Data | None, parameter: str) -> WeightedRows:
    if weights is None:
        return WeightedRows(rows, None)
    weights = normalize_row_weights(parameter, weights, len(rows))
    return WeightedRows(rows, weights).select(slice(None) if weights.all() else weights > 0)


def _create_splitter(
    data: WeightedRows,
    validation: WeightedRows | None,
    variables: Sequence[int],
    rng: np.random.Generator,
) -> Callable[[int], Split]:
    """Return a function from an index to a split of the columns `variables`.

    Without `validation`, split `index` holds out that block of the permuted rows. All splits have
    the same shapes.
    """
    data = data.select_columns(variables)
    if validation is not None:
        split = Split(data, validation.select_columns(variables))
        return lambda _: split
    permutation = rng.permutation(len(data.rows))
    size = min(_MAX_VALIDATION_ROW_COUNT, math.ceil(_VALIDATION_FRACTION * len(permutation)))

    def create_fold(index: int) -> Split:
        held_out, train = np.split(np.roll(permutation, -index * size), [size])
        return Split(data.select(train), data.select(held_out))

    return create_fold
