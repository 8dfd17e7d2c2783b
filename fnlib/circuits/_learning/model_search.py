"""The search over structures and settings, for tables and for arrays of one family."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import special

from fnlib.circuits._graphs.images import quad_tree
from fnlib.circuits._graphs.regions import Region, RegionGraph
from fnlib.circuits._learning.column_groups import (
    Groups,
    create_group_inputs,
    group_numeric_columns,
)
from fnlib.circuits._learning.ensemble import average_circuits
from fnlib.circuits._learning.structure import DEFAULT_BIN_COUNT, learn_tree
from fnlib.circuits._learning.trials import (
    Settings,
    Split,
    Structure,
    TrainingPhase,
    Trial,
    TrialRunner,
    WeightedRows,
    decrease_smoothing,
    double_units,
    halve_units,
    increase_smoothing,
)
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import CP, CPTransposed, Product
from fnlib.circuits._queries.likelihood import log_prob
from fnlib.circuits._training.fit import Fitted
from fnlib.circuits._training.progress import ProgressBar

_TREE, _MIXTURE, _QUAD_TREE = "hidden Chow-Liu tree", "mixture", "quad tree"
_LINEAR_SUFFIX = " with linear warps"
# Finding a tree takes rows * (variables * bins)² operations.
_MAX_TREE_OPERATIONS, _MIN_TREE_ROW_COUNT, _MAX_TREE_VARIABLE_COUNT = 2e12, 500, 12_000
# A table's candidates train on at most this many rows. The final circuits see all of them.
_MAX_SEARCH_ROW_COUNT = 2**15
_MAX_ENSEMBLE_SIZE = 12
# The fraction of a table's work that is reserved for the members of its ensemble.
_ENSEMBLE_WORK_FRACTION = 0.4


class SearchResult(NamedTuple):
    fitted: Fitted
    """The final circuit, with the history of the chosen trial."""
    chosen: Trial
    trials: tuple[Trial, ...]
    members: tuple[Settings, ...]


def search_array_models(
    template: Circuit,
    split: Split,
    progress_bar: ProgressBar,
    rng: np.random.Generator,
    key: PRNGKeyArray,
) -> SearchResult:
    """Vary one setting at a time, and then train the best circuit in smaller steps."""
    graph, families = template.graph, template.plan.network.families
    structures, work = {}, progress_bar.total
    if 1 < graph.variables <= _MAX_TREE_VARIABLE_COUNT:
        tree = _learn_tree_graph(template, split.train, [], rng)
        structures[_TREE] = Structure(tree, families, CPTransposed())
    if len(graph.shape) in (2, 3) and graph.variables > 1:
        structures[_QUAD_TREE] = Structure(quad_tree(graph.shape, 4), families, CP())
    else:
        structures[_MIXTURE] = Structure(graph, families, Product())
    batch_size = min(256, math.ceil(len(split.train.rows) / 4))
    runner = TrialRunner(
        structures, split, batch_size, (TrainingPhase(None, 60, 3),), progress_bar, key
    )
    for name in structures:
        # A unit of a mixture costs about a quarter of one in a deep circuit.
        sizes = [
            Settings(name, (4 if name == _MIXTURE else 1) * n, 0.7, 0.5 / n) for n in (16, 8, 4)
        ]
        runner.run_trial(
            next((s for s in sizes if runner.fits_budget(s, work / 4)), sizes[-1]), work / 4
        )

    def get_work() -> float:
        return 0.7 * runner.remaining_work

    runner.run_hill_climbing(get_work, double_units)
    if runner.best_structure != _MIXTURE:
        runner.run_hill_climbing(
            get_work, lambda s: s._replace(diagonal=0.9), lambda s: s._replace(diagonal=0.3)
        )
    runner.run_hill_climbing(get_work, decrease_smoothing, increase_smoothing)
    runner.run_hill_climbing(get_work, halve_units, double_units)

    trial, fitted = runner.best_by_structure[runner.best_structure]
    batch_fraction = batch_size / len(split.train.rows)
    for step_size, work_fraction in [(math.sqrt(batch_fraction / 5), 0.6), (batch_fraction / 2, 1)]:
        epochs = work_fraction * runner.remaining_work / runner.estimate_epoch_work(trial.settings)
        phase = TrainingPhase(step_size, max(1, int(epochs)), 1)
        trial, fitted = runner.continue_training(trial, fitted, split, phase)
    return SearchResult(fitted, trial, tuple(runner.trials), (trial.settings,))


def search_table_models(
    template: Circuit,
    requested: Sequence[Input | None],
    create_split: Callable[[int], Split],
    progress_bar: ProgressBar,
    rng: np.random.Generator,
    key: PRNGKeyArray,
) -> SearchResult:
    """Tune a mixture and a tree on split 0, and average circuits that train on further splits."""
    split, work = _limit_rows(create_split(0), rng), progress_bar.total
    structures, groups = _create_table_structures(template, requested, split.train, rng)
    row_count = len(split.train.rows)
    batch_size = min(2048, math.ceil(row_count / min(8, max(1, row_count // 100))))
    batch_fraction = batch_size / row_count
    phases = TrainingPhase(min(1, 4 * batch_fraction), 40, 5), TrainingPhase(batch_fraction, 8, 1)
    runner = TrialRunner(structures, split, batch_size, phases, progress_bar, key)

    def get_work() -> float:
        return min(work / 8, runner.remaining_work - _ENSEMBLE_WORK_FRACTION * work)

    rows_per_unit = max(30, 5 * max(map(len, groups), default=0))
    unit_counts = {
        _MIXTURE: min(256, row_count / rows_per_unit),
        _TREE: min(64, row_count**0.5 / 1.5),
    }
    for name in (name for name in unit_counts if name in structures):
        unit_count = 2 ** round(math.log2(max(2, unit_counts[name])))
        settings = Settings(name, unit_count, 0.7, min(0.1, 1 / unit_count))
        while settings.units > 4 and not runner.fits_budget(settings, max(1, work / 8), 20):
            settings = halve_units(settings)
        if not runner.trials or get_work() > 0:
            runner.run_trial(settings, max(1, work / 8))
    if (linear_name := runner.best_structure + _LINEAR_SUFFIX) in structures:
        runner.try_settings(runner.best.settings._replace(structure=linear_name), 2 * get_work())
    runner.run_hill_climbing(get_work, increase_smoothing, decrease_smoothing)
    runner.run_hill_climbing(lambda: 2 * get_work(), halve_units, double_units)

    members = _train_members(runner, create_split, rng, key)
    trial, fitted = runner.best_by_structure[runner.best_structure]
    circuit = average_circuits([circuit for _, circuit in members])
    fitted = Fitted(circuit, fitted.history, fitted.best_epoch)
    return SearchResult(fitted, trial, tuple(runner.trials), tuple(s for s, _ in members))


def _train_members(
    runner: TrialRunner,
    create_split: Callable[[int], Split],
    rng: np.random.Generator,
    key: PRNGKeyArray,
) -> list[tuple[Settings, Circuit]]:
    """Take turns among the structures that help on validation data, while work remains."""
    results = list(runner.best_by_structure.values())
    weights = _fit_mixture_weights(
        [fitted.circuit for _, fitted in results], runner.split.validation
    )
    order = np.argsort(-weights).tolist()
    results = [results[index] for index in order if index == order[0] or weights[index] > 0.1]
    members: list[tuple[Settings, Circuit]] = []
    for index, (trial, fitted) in zip(
        range(_MAX_ENSEMBLE_SIZE), itertools.cycle(results), strict=False
    ):
        is_new = index >= len(results)
        split = create_split(index - len(results) + 1 if is_new else 0)
        extra_epochs = len(split.train.rows) / len(runner.split.train.rows)
        epochs = is_new * len(fitted.history) + (extra_epochs if extra_epochs > 1 else 0)
        if members and epochs * runner.estimate_epoch_work(trial.settings) > max(
            0, runner.remaining_work
        ):
            break
        if is_new:
            member_key, work = jax.random.fold_in(key, index), runner.remaining_work
            trial, fitted = runner.train_circuit(
                trial.settings, _limit_rows(split, rng), work, member_key
            )
        if extra_epochs > 1:
            phase = TrainingPhase(max(0.01, runner.batch_size / len(split.train.rows)), 1, 1)
            trial, fitted = runner.continue_training(trial, fitted, split, phase)
        members.append((trial.settings, fitted.circuit))
        runner.report_status(f"member {len(members)}")
        del split  # It holds a copy of the data, and so will the next one.
    return members


def _fit_mixture_weights(
    circuits: Sequence[Circuit], data: WeightedRows
) -> Float[np.ndarray, " circuit"]:
    """Return the weights with which a mixture of `circuits` best explains `data`, by EM."""
    weights = np.full(len(circuits), 1 / len(circuits))
    if len(circuits) == 1:
        return weights
    log_probs = np.stack([np.maximum(log_prob(c, data.rows), -1e30) for c in circuits], 1)
    for _ in range(20):
        responsibilities = special.softmax(log_probs + np.log(weights + 1e-30), 1)
        weights = np.average(responsibilities, 0, data.weights)
    return weights


def _create_table_structures(
    template: Circuit,
    requested: Sequence[Input | None],
    train: WeightedRows,
    rng: np.random.Generator,
) -> tuple[dict[str, Structure], Groups]:
    families, shape = template.plan.network.families, template.graph.shape
    rows = _sample_rows(train, 4096, rng)
    # Every unit of a mixture covers all columns, so it can model even weak correlations.
    mixture_groups = group_numeric_columns(families, requested, rows, min_correlation=0)
    others = sorted(set(range(len(families))).difference(*mixture_groups))
    leaves = [Region(tuple(scope)) for scope in (*mixture_groups, others) if scope]
    root = [Region(partitions=(tuple(range(len(leaves))),))] if len(leaves) > 1 else []
    candidates = {_MIXTURE: (RegionGraph(shape, (*leaves, *root)), mixture_groups, Product())}
    tree_groups = group_numeric_columns(families, requested, rows)
    if 1 < len(families) - sum(len(group) - 1 for group in tree_groups) <= _MAX_TREE_VARIABLE_COUNT:
        tree = _learn_tree_graph(template, train, tree_groups, rng)
        candidates[_TREE] = tree, tree_groups, CPTransposed()
    structures = {}
    for name, (graph, groups, layer) in candidates.items():
        inputs, linear_inputs = (
            tuple(create_group_inputs(families, groups, r)) for r in (None, rows)
        )
        structures[name] = Structure(graph, inputs, layer)
        if any(map(_is_more_linear, linear_inputs, inputs)):
            structures[name + _LINEAR_SUFFIX] = Structure(graph, linear_inputs, layer)
    return structures, mixture_groups


def _is_more_linear(first: Input, second: Input) -> bool:
    """Return whether the marginal of `first` has a much smaller softness than that of `second`."""
    marginals = zip(getattr(first, "marginals", ()), getattr(second, "marginals", ()), strict=True)
    return any(2 * a < b for x, y in marginals for a, b in zip(x.softness, y.softness, strict=True))


def _learn_tree_graph(
    template: Circuit, train: WeightedRows, groups: Groups, rng: np.random.Generator
) -> RegionGraph:
    state_counts = template.plan.network.state_counts
    bin_count = (
        min(DEFAULT_BIN_COUNT, state_counts.max()) if state_counts.all() else DEFAULT_BIN_COUNT
    )
    row_count = int(_MAX_TREE_OPERATIONS / (len(state_counts) * float(bin_count)) ** 2)
    rows = _sample_rows(train, max(_MIN_TREE_ROW_COUNT, row_count), rng)
    return learn_tree(template, rows, DEFAULT_BIN_COUNT, groups).graph


def _sample_rows(data: WeightedRows, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return at most `max_count` unweighted rows that have the distribution of `data`."""
    rows, weights = data
    if weights is not None:
        return rng.choice(rows, min(max_count, 4 * len(rows)), p=weights / weights.sum())
    return rows if len(rows) <= max_count else rng.choice(rows, max_count, replace=False)


def _limit_rows(split: Split, rng: np.random.Generator) -> Split:
    if (row_count := len(split.train.rows)) <= _MAX_SEARCH_ROW_COUNT:
        return split
    indices = rng.choice(row_count, _MAX_SEARCH_ROW_COUNT, replace=False)
    return split._replace(train=split.train.select(indices))
