"""`fit`: validate the arguments and assemble the parts of a training run."""

import contextlib
import dataclasses
import functools
import inspect
import os
import warnings
from typing import Any

import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from fnlib._common import check_integer
from fnlib.circuits._data.classes import adopt_classes
from fnlib.circuits._data.containers import Data, adopt_column_names
from fnlib.circuits._graphs.arguments import to_seed_words
from fnlib.circuits._model.build import apply_mesh, shard
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.forward import promote_to_float32
from fnlib.circuits._model.sharding import ignore_ambient_mesh
from fnlib.circuits._model.tiling import MemoryBudget
from fnlib.circuits._nodes.semirings import SumProduct
from fnlib.circuits._training.checkpoint import Checkpointer
from fnlib.circuits._training.dataset import create_dataset
from fnlib.circuits._training.em import EM
from fnlib.circuits._training.epochs import run_epochs
from fnlib.circuits._training.progress import Epoch, Progress
from fnlib.circuits._training.run_identity import describe_precision
from fnlib.circuits._training.standardization import (
    check_resolution,
    find_standardizations,
    move_untrained_inputs,
    scale_location_updates,
)
from fnlib.circuits._training.steps import Objective
from fnlib.circuits._training.trainer import Trainer
from fnlib.tuning import Tuner


@dataclasses.dataclass(frozen=True)
class Fitted:
    """The result of `fit` or `learn`.

    Attributes:
        circuit: The trained circuit, as it was at the end of `history[best_epoch]`.
        history: The metrics of each epoch.
        best_epoch: The index of the best epoch on the validation data, or of the last epoch.
        diverged: Whether training stopped because the last epoch produced NaN.
    """

    circuit: Circuit
    history: tuple[Epoch, ...]
    best_epoch: int
    diverged: bool = dataclasses.field(default=False, kw_only=True)


@ignore_ambient_mesh
def fit(
    circuit: Circuit,
    train: Data,
    *,
    optimizer: optax.GradientTransformation | EM | None = None,
    epochs: int = 1,
    batch_size: int | None = 128,
    key: PRNGKeyArray,
    observed: Data | None = None,
    labels: Data | None = None,
    weights: Data | None = None,
    validation: Data | None = None,
    validation_labels: Data | None = None,
    validation_weights: Data | None = None,
    patience: int | None = 3,
    shuffle: bool = True,
    progress: bool = True,
    budget: int | str | None = None,
    precision: lax.PrecisionLike = "highest",
    compute_dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Fitted:
    """Train a copy of `circuit` to maximize the likelihood of `train`.

    Args:
        circuit: The initial circuit, which is not modified.
        train: Data as in `log_prob`. It stays on the host, and may be memory-mapped. For an
            `HMM`, each sequence counts as one row.
        optimizer: `EM()`, or an optax optimizer, which receives the gradient of each batch's mean
            negative log-likelihood. The default is `optax.adam(1e-2)` on standardized
            columns. With the default and with EM, untrained parametric inputs start at the location
            and scale of their data.
        epochs: The maximum number of passes over `train`.
        batch_size: The number of rows per step, or None for all. The last batch may be smaller.
        key: Seeds each epoch's permutation of the rows.
        observed: A mask for `train`, as in `log_prob`.
        labels: Each row's class: text, or from 0 to `outputs - 1`. A row trains that output,
            `p(x | class)`, and the class frequencies become the result's `class_prior`.
        weights: A non-negative weight for each row of `train`. Only their ratios matter.
        validation: Held-out data. If given, the circuit of the best epoch is returned.
        validation_labels: The classes of `validation`.
        validation_weights: The row weights of `validation`.
        patience: Stop after this many consecutive epochs without improvement on `validation`.
        shuffle: Whether to permute the rows in each epoch.
        progress: Whether to show a progress bar on stderr.
        budget: The working memory for evaluating a batch, as in `log_prob`.
        precision: The precision of matrix products, as in `log_prob`.
        compute_dtype: The dtype of activations, as in `log_prob`. Parameters keep theirs.
        mesh: The devices to train on, as in `shard`. If they belong to several processes, each
            passes its own part of the data, and `batch_size` counts the rows of all of them.
        checkpoint: A file in which the run is saved periodically. If it exists, the run resumes.

    Returns:
        The trained circuit and the history of the run. If training diverges after a validated
        epoch, this is the best circuit so far, with `diverged` set and a `RuntimeWarning`.

    Raises:
        ValueError: Before the first step, if the data is invalid, the optimizer's state does not
            fit in memory, or `checkpoint` belongs to a different run or is in use.
        FloatingPointError: If training diverges and no epoch has been validated.
    """
    epochs = check_integer("epochs", epochs)
    batch_size = None if batch_size is None else check_integer("batch_size", batch_size)
    patience = epochs if patience is None else check_integer("patience", patience)
    seed = to_seed_words(key).tolist()
    is_default_optimizer, optimizer = optimizer is None, _check_optimizer(optimizer)
    sharded = apply_mesh(circuit, mesh)
    template = adopt_classes(adopt_column_names(sharded, train), labels)
    tuner = None if checkpoint is None else _get_checkpoint_tuner(os.fspath(checkpoint))
    limit = MemoryBudget.parse(budget)._replace(tuner=tuner)
    train_set = create_dataset(template, "train", train, observed, labels, weights, limit)
    validation_set = None
    if validation is not None:
        validation_set = create_dataset(
            template, "validation", validation, None, validation_labels, validation_weights, limit
        )
    elif validation_labels is not None or validation_weights is not None:
        raise ValueError("validation_labels or validation_weights was given without validation.")
    if circuit.outputs > 1:
        class_prior = train_set.compute_class_frequencies(circuit.outputs)
        template = dataclasses.replace(template, class_prior=class_prior)

    semiring = SumProduct(precision, compute_dtype=compute_dtype)
    objective = Objective(semiring, limit)
    # The optimizer's masks and labels were made for the caller's pytree.
    optimizer_structure = circuit if circuit.plan == sharded.plan else sharded
    initial = dataclasses.replace(sharded, class_prior=None)  # It would only cause recompilation.
    check_resolution(template, train_set.table)
    if is_default_optimizer or isinstance(optimizer, EM):
        standardizations = find_standardizations(initial, train_set.table, not is_default_optimizer)
        initial = move_untrained_inputs(initial, standardizations)
        if not isinstance(optimizer, EM):
            optimizer = scale_location_updates(optimizer, initial, standardizations)
    trainer = Trainer(initial, optimizer_structure, optimizer, objective, train_set, batch_size)

    run, checkpointer = Progress(seed if shuffle else None), None
    with contextlib.ExitStack() as stack:
        if checkpoint is not None:
            settings = {"key or shuffle": run.seed, "precision": describe_precision(precision)}
            dtype = promote_to_float32(circuit.dtype) if compute_dtype is None else compute_dtype
            settings["compute_dtype"] = np.dtype(dtype).name
            checkpointer = Checkpointer(
                checkpoint,
                template,
                trainer,
                validation_set,
                optimizer,
                optimizer_structure,
                settings,
            )
            stack.enter_context(checkpointer.lock_file())
            run = checkpointer.restore(run)
            if (started_epochs := len(run.history) + bool(run.epoch.steps)) > epochs:
                raise ValueError(
                    f"Cannot resume checkpoint='{checkpoint}': it has {started_epochs} epochs, but "
                    f"fit got {epochs=}."
                )
        diverged = run_epochs(
            run,
            trainer,
            validation_set,
            max_epochs=epochs,
            patience=patience,
            show_progress=progress,
            save_if_due=checkpointer.save_if_due if checkpointer else None,
        )
    if diverged:
        _report_divergence(run)
    trained = template.with_weights((run.best_circuit or trainer.export_circuit()).weights)
    if trained.plan == circuit.plan:
        trained = shard(trained, circuit.mesh)
    return Fitted(trained, tuple(run.history), run.best_epoch, diverged=diverged)


def _check_optimizer(optimizer: Any) -> optax.GradientTransformationExtraArgs | EM:
    if optimizer is None:
        return optax.adam(1e-2)
    if isinstance(optimizer, EM):
        return optimizer
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be EM() or like optax.adam(1e-2), got {optimizer!r}.")
    # `with_extra_args_support` goes by type, and would drop `value=` for `optax.MultiSteps`.
    parameters = inspect.signature(optimizer.update).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def _report_divergence(run: Progress) -> None:
    message = f"Training diverged to NaN in epoch {len(run.history)}. Lower the learning rate."
    if run.best_circuit is None:
        raise FloatingPointError(message)
    message += f" Returning the best validated circuit, from epoch {run.best_epoch + 1}."
    warnings.warn(message, RuntimeWarning, stacklevel=4)


@functools.lru_cache(maxsize=8)
def _get_checkpoint_tuner(checkpoint: str) -> Tuner:
    """Return a tuner that is stored with the run, because tile sizes affect rounding."""
    return Tuner(directory=f"{checkpoint}.tuning")
