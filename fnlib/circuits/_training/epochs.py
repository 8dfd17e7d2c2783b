"""The host-side training loop: epochs, validation, early stopping and divergence."""

import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.processes import get_process_index
from fnlib.circuits._training.dataset import Dataset
from fnlib.circuits._training.progress import Epoch, EpochAccumulator, Progress, ProgressBar
from fnlib.circuits._training.trainer import Trainer


def run_epochs(
    progress: Progress,
    trainer: Trainer,
    validation: Dataset | None,
    *,
    max_epochs: int,
    patience: int,
    show_progress: bool,
    save_if_due: Callable[[Progress, bool], None] | None,
) -> bool:
    """Train until `max_epochs`, early stopping or divergence, and update `progress` in place.

    `save_if_due` receives every NaN-free state, and whether it is the final one.

    Returns:
        Whether training diverged.
    """
    row_count = sum(trainer.dataset.process_row_counts)
    process_index = get_process_index(trainer.state.circuit.mesh)

    def is_finished() -> bool:
        return len(progress.history) >= min(max_epochs, progress.best_epoch + patience + 1)

    with ProgressBar(
        total=max_epochs * row_count,
        initial=len(progress.history) * row_count + progress.epoch.rows,
        unit="row",
        unit_scale=True,
        disable=not show_progress or process_index > 0,
    ) as bar:
        while not is_finished():
            bar.set_description(f"epoch {len(progress.history) + 1}/{max_epochs}")
            totals, start_time = progress.epoch, time.perf_counter() - progress.epoch.seconds
            order = progress.create_row_order(len(trainer.dataset), process_index)
            for call in trainer.run(order, totals.steps):
                totals.steps += call.steps
                totals.rows += call.rows
                totals.log_likelihood += call.log_likelihood
                totals.seconds = time.perf_counter() - start_time
                metrics = _format_metrics(progress, totals.log_likelihood / totals.rows)
                bar.set_postfix_str(metrics, refresh=False)
                bar.update(call.rows)
                if math.isnan(call.log_likelihood):
                    break
                if save_if_due and totals.rows < row_count and not _has_nan(trainer.state.circuit):
                    save_if_due(progress, False)
            if not _finish_epoch(progress, trainer, validation, start_time):
                return True
            bar.set_postfix_str(_format_metrics(progress, progress.history[-1].train))
            if save_if_due:
                save_if_due(progress, is_finished())
    return False


def _finish_epoch(
    progress: Progress, trainer: Trainer, validation: Dataset | None, start_time: float
) -> bool:
    """Validate and record the current epoch. Return whether it is free of NaN."""
    circuit, train_mean = (
        trainer.export_circuit(),
        progress.epoch.log_likelihood / progress.epoch.rows,
    )
    score = validation.compute_score(circuit, trainer.objective) if validation else None
    seconds = time.perf_counter() - start_time
    progress.history.append(Epoch(train_mean, score.mean if score else None, seconds))
    progress.epoch = EpochAccumulator()
    if math.isnan(train_mean) or (score and math.isnan(score.mean)) or _has_nan(circuit):
        return False
    if score is None or progress.best_score is None or score > progress.best_score:
        progress.best_epoch = len(progress.history) - 1
        if score is not None:
            progress.best_circuit = None  # Free the previous copy before allocating the next.
            progress.best_circuit, progress.best_score = jax.tree.map(jnp.copy, circuit), score
    return True


def _format_metrics(progress: Progress, train_mean: float) -> str:
    validation_mean = progress.history[-1].validation if progress.history else None
    suffix = "" if validation_mean is None else f", validation {validation_mean:.2f}"
    return f"log-likelihood {train_mean:.2f}{suffix}"


@jax.jit
def _has_nan(circuit: Circuit) -> jax.Array:
    return jnp.stack([jnp.isnan(jnp.abs(array).sum()) for array in jax.tree.leaves(circuit)]).any()
