"""Train candidate circuits within a budget of work, and track the best on validation data.

Work is estimated from shapes and is never timed, so the result does not depend on the machine. Its
unit is about one second on two CPU cores.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from fnlib.circuits._data.inference import EncodedRows
from fnlib.circuits._graphs.regions import RegionGraph
from fnlib.circuits._learning.column_groups import count_patterns
from fnlib.circuits._model.build import build
from fnlib.circuits._model.layer_graph import LayerGraph, expand_region_graph
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import Layer
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian
from fnlib.circuits._nodes.warped_gaussian import WarpedGaussian
from fnlib.circuits._nodes.windows import CPU_WINDOW_SIZE
from fnlib.circuits._training.em import EM
from fnlib.circuits._training.fit import Fitted, fit
from fnlib.circuits._training.initialise import initialise
from fnlib.circuits._training.progress import ProgressBar
from fnlib.tuning import free_memory

_MAX_EPOCHS = 60
# The work for a node's value, a product in a sum, a parameter's update, and a warped unit.
_VALUE_WORK, _PRODUCT_WORK, _PARAMETER_WORK, _WARP_WORK = 3.5e-9, 4e-11, 8e-9, 2.5e-8
_COMPILE_WORK, _OPERATION_COMPILE_WORK, _WARP_COMPILE_WORK = 2.0, 0.3, 10.0
# A larger circuit must improve the log-likelihood by this fraction.
_MIN_RELATIVE_GAIN = 5e-4
_BYTES_PER_PARAMETER = 40


class Structure(NamedTuple):
    graph: RegionGraph
    inputs: tuple[Input, ...]
    layer: Layer


class Settings(NamedTuple):
    structure: str
    units: int
    diagonal: float
    """As in `initialise`."""
    smoothing: float
    """As in `EM`."""


class Trial(NamedTuple):
    settings: Settings
    epochs: int
    validation: float
    """The best epoch's mean log-likelihood, in nats."""

    def __str__(self) -> str:
        structure, units, diagonal, smoothing = self.settings
        return (
            f"{structure}, {units} units, diagonal {diagonal:.2g}, smoothing {smoothing:.2g}, "
            f"{self.epochs} epochs: validation {self.validation:.3f}"
        )


class WeightedRows(NamedTuple):
    rows: EncodedRows
    weights: Float[np.ndarray, " row"] | None

    def select(self, indices: np.ndarray | slice) -> "WeightedRows":
        return WeightedRows(
            self.rows[indices], None if self.weights is None else self.weights[indices]
        )

    def select_columns(self, variables: Sequence[int]) -> "WeightedRows":
        is_complete = len(variables) == self.rows.shape[1]
        return self if is_complete else self._replace(rows=self.rows[:, variables])


class Split(NamedTuple):
    train: WeightedRows
    validation: WeightedRows


class TrainingPhase(NamedTuple):
    """One call of `fit` with EM."""

    step_size: float | None
    max_epochs: int
    patience: int


class TrialRunner:
    """Runs trials on one split of the data, and charges their work to a budget."""

    def __init__(
        self,
        structures: Mapping[str, Structure],
        split: Split,
        batch_size: int,
        phases: tuple[TrainingPhase, ...],
        progress_bar: ProgressBar,
        key: PRNGKeyArray,
    ) -> None:
        self.structures, self.split, self.batch_size = structures, split, batch_size
        self._phases, self._progress_bar, self._key = phases, progress_bar, key
        self._networks: dict[tuple[str, int], LayerGraph] = {}
        self._epoch_work: dict[tuple[str, int], float] = {}
        self.remaining_work = float(progress_bar.total)
        self.trials: list[Trial] = []
        self.best_by_structure: dict[str, tuple[Trial, Fitted]] = {}
        self.best_structure = next(iter(structures))

    @property
    def best(self) -> Trial:
        return self.best_by_structure[self.best_structure][0]

    def fits_budget(self, settings: Settings, work: float, min_epochs: int = 3) -> bool:
        size = _BYTES_PER_PARAMETER * self._get_network(settings).parameter_count
        return size < free_memory() and work >= min_epochs * self.estimate_epoch_work(settings)

    def try_settings(self, settings: Settings, work: float) -> bool:
        """Call `run_trial` if `settings` are new, and `work` suffices for a fair comparison."""
        if any(trial.settings == settings for trial in self.trials):
            return False
        work -= self._estimate_compile_work(settings)
        fits = self.fits_budget(settings, work, min(self.best.epochs, 10))
        return fits and self.run_trial(settings, work)

    def run_hill_climbing(
        self, get_work: Callable[[], float], *moves: Callable[[Settings], Settings]
    ) -> None:
        """Repeat the first of `moves` that improves the best trial, for as long as it does."""
        for move in moves:
            previous = self.best
            while self.try_settings(move(self.best.settings), get_work()):
                pass
            if self.best is not previous:
                return

    def run_trial(self, settings: Settings, work: float) -> bool:
        """Train with about `work` at most, and return whether the result is the best so far."""
        self.charge_work(self._estimate_compile_work(settings))
        trial, fitted = self.train_circuit(settings, self.split, work, self._key)

        def is_better_than(structure: str) -> bool:
            if structure not in self.best_by_structure:
                return True
            other, other_fitted = self.best_by_structure[structure]
            is_larger = fitted.circuit.parameter_count > other_fitted.circuit.parameter_count
            margin = _MIN_RELATIVE_GAIN * abs(other.validation) if is_larger else 0
            return trial.validation > other.validation + margin

        is_best = is_better_than(self.best_structure)
        if is_best or is_better_than(settings.structure):
            self.best_by_structure[settings.structure] = trial, fitted
        self.best_structure = settings.structure if is_best else self.best_structure
        self.trials.append(trial)
        self.report_status(f"trial {len(self.trials)}")
        return is_best

    def train_circuit(
        self, settings: Settings, split: Split, work: float, key: PRNGKeyArray
    ) -> tuple[Trial, Fitted]:
        """Initialize a circuit and run all phases, which share `work` in proportion."""
        graph, inputs, layer = self.structures[settings.structure]
        circuit = build(graph, inputs, layer, units=settings.units, key=key)
        circuit = initialise(circuit, split.train.rows, diagonal=settings.diagonal, key=key)
        planned_epochs = sum(phase.max_epochs for phase in self._phases)
        fraction = min(1, work / (planned_epochs * self.estimate_epoch_work(settings)))
        result = Trial(settings, 0, -math.inf), Fitted(circuit, (), -1)
        for phase in self._phases:
            phase = phase._replace(max_epochs=max(1, int(fraction * phase.max_epochs)))
            result = self.continue_training(*result, split, phase)
        return result

    def continue_training(
        self, trial: Trial, fitted: Fitted, split: Split, phase: TrainingPhase
    ) -> tuple[Trial, Fitted]:
        """Run `phase` from `fitted`, and return its result unless that is worse."""
        (rows, weights), (validation, validation_weights) = split
        result = fit(
            fitted.circuit,
            rows,
            optimizer=EM(phase.step_size, trial.settings.smoothing),
            epochs=min(_MAX_EPOCHS, phase.max_epochs),
            batch_size=self.batch_size,
            weights=weights,
            validation=validation,
            validation_weights=validation_weights,
            patience=phase.patience,
            progress=False,
            key=self._key,
        )
        relative_size = len(rows) / len(self.split.train.rows)
        self.charge_work(
            len(result.history) * relative_size * self.estimate_epoch_work(trial.settings)
        )
        score = result.history[result.best_epoch].validation
        if score is None or (fitted.history and not score > trial.validation):
            return trial, fitted
        history = fitted.history[: fitted.best_epoch + 1]
        best_epoch = len(history) + result.best_epoch
        combined = Fitted(result.circuit, history + result.history, best_epoch)
        return Trial(trial.settings, best_epoch + 1, score), combined

    def charge_work(self, work: float) -> None:
        self._progress_bar.update(max(0, min(work, self.remaining_work)))
        self.remaining_work -= work

    def report_status(self, status: str) -> None:
        self._progress_bar.set_postfix_str(
            f"{status}, best log-likelihood {self.best.validation:.2f}"
        )

    def estimate_epoch_work(self, settings: Settings) -> float:
        if (size := settings[:2]) not in self._epoch_work:
            network, (train, validation) = self._get_network(settings), self.split
            row_work = sum(
                len(nodes) * self._estimate_row_work(network, nodes[0])
                for nodes in network.nodes_by_signature.values()
            )
            step_count = math.ceil(len(train.rows) / self.batch_size)
            step_work = step_count * _PARAMETER_WORK * network.parameter_count
            self._epoch_work[size] = (
                len(train.rows) + len(validation.rows) / 3
            ) * row_work + step_work
        return self._epoch_work[size]

    def _estimate_row_work(self, network: LayerGraph, index: int) -> float:
        node = network.nodes[index]
        signature, size = node.signature, len(node.variables)
        if size > 1:
            batch = self.split.train.rows[: self.batch_size]
            pattern_count = count_patterns(network.families, batch, node.variables)
            # Each pattern is factorized once, and fills its last window with padding.
            pattern_work = size * (CPU_WINDOW_SIZE * _WARP_WORK + size**2 * _VALUE_WORK)
            return signature.units * (size * _WARP_WORK + pattern_count * pattern_work / len(batch))
        if isinstance(network.operations[signature.operation], WarpedGaussian):
            return signature.units * _WARP_WORK
        product_count = network.count_parameters(signature) if signature.arity else 0
        return _VALUE_WORK * network.count_activations(signature) + _PRODUCT_WORK * product_count

    def _estimate_compile_work(self, settings: Settings) -> float:
        if any(trial.settings[:2] == settings[:2] for trial in self.trials):
            return 0.0
        return _COMPILE_WORK + sum(
            _WARP_COMPILE_WORK
            if isinstance(operation, MultivariateGaussian | WarpedGaussian)
            else _OPERATION_COMPILE_WORK
            for operation in self._get_network(settings).operations
        )

    def _get_network(self, settings: Settings) -> LayerGraph:
        if (size := settings[:2]) not in self._networks:
            graph, inputs, layer = self.structures[settings.structure]
            self._networks[size] = expand_region_graph(graph, inputs, layer, settings.units, 1)
        return self._networks[size]


def double_units(settings: Settings) -> Settings:
    # A sum has one count per input unit, so this keeps its total pseudocount.
    return settings._replace(units=2 * settings.units, smoothing=settings.smoothing / 2)


def halve_units(settings: Settings) -> Settings:
    if settings.units == 1:
        return settings
    return settings._replace(units=settings.units // 2, smoothing=2 * settings.smoothing)


def decrease_smoothing(settings: Settings) -> Settings:
    return settings._replace(smoothing=max(settings.smoothing / 4, 1e-4))


def increase_smoothing(settings: Settings) -> Settings:
    return settings._replace(smoothing=min(settings.smoothing * 4, 4.0))
