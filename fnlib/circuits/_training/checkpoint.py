"""Save and restore a training run. A checkpoint is also a circuit file with the best circuit."""

import contextlib
import dataclasses
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

import jax
import optax
from jaxtyping import PyTree

from fnlib._common import is_prng_key
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.parameters import fold_weights
from fnlib.circuits._model.processes import gather_from_processes, get_process_index
from fnlib.circuits._model.sharding import put_sharded, to_host
from fnlib.circuits._serialization.circuits import (
    compute_circuit_checksum,
    create_weight_source,
    describe_circuit,
    to_tensors,
)
from fnlib.circuits._serialization.container import (
    FilePath,
    Tensors,
    read_checksum,
    read_file,
    write_file,
)
from fnlib.circuits._serialization.locking import lock_path
from fnlib.circuits._training.dataset import Dataset, Score
from fnlib.circuits._training.em import EM, convert_logits_to_counts
from fnlib.circuits._training.progress import Epoch, EpochAccumulator, Progress
from fnlib.circuits._training.run_identity import RunIdentity, identify_run, matches_released_em
from fnlib.circuits._training.steps import State
from fnlib.circuits._training.trainer import Trainer

# The interval between writes, as a multiple of the duration of the last write.
_INTERVAL_PER_WRITE_TIME = 20
_COUNTS_PREFIX = "counts."


class Checkpointer:
    """Restores a run from a file, and saves it periodically in at most 5% of the training time."""

    def __init__(
        self,
        path: FilePath,
        circuit: Circuit,
        trainer: Trainer,
        validation: Dataset | None,
        optimizer: optax.GradientTransformationExtraArgs | EM,
        optimizer_structure: Circuit,
        settings: dict[str, Any],
    ) -> None:
        """Describe the run that starts from `circuit`. `settings` adds to its `RunIdentity`."""
        self._path, self._trainer, self._optimizer = path, trainer, optimizer
        self._mesh, self._structure = circuit.mesh, describe_circuit(circuit)
        self._is_writer = get_process_index(circuit.mesh) == 0
        self._next_save_time = 0.0
        self._file_checksum: str | None = None
        rule_name = "EMRule" if isinstance(optimizer, EM) else "GradientRule"
        settings = {
            "starting circuit": compute_circuit_checksum(circuit),
            "training data": trainer.dataset.checksums,
            "validation data": validation.checksums if validation else None,
            "batch_size": trainer.batch_size,
            "optimizer": [rule_name, len(self._name_state(False))],
            **settings,
        }
        self._identity = identify_run(settings, optimizer, optimizer_structure)

    @contextlib.contextmanager
    def lock_file(self) -> Generator[None]:
        """Reserve the file for this run, or raise ValueError if another run has reserved it."""
        path = Path(self._path)
        if path.exists() and not path.is_file():
            raise ValueError(f"checkpoint='{path}' must be a regular file.")
        if not path.resolve().parent.is_dir():
            raise FileNotFoundError(f"The directory of checkpoint='{path}' does not exist.")
        with contextlib.ExitStack() as stack:
            is_in_use = False
            try:
                if self._is_writer:
                    stack.enter_context(lock_path(path))
            except BlockingIOError:
                is_in_use = True
            if gather_from_processes(self._mesh, is_in_use).any():
                raise ValueError(f"checkpoint='{path}' is in use by another run of fit.")
            yield

    def restore(self, initial: Progress) -> Progress:
        """Load the trainer's state and return the saved progress, or `initial` without a file."""
        exists = gather_from_processes(self._mesh, Path(self._path).exists())
        if not exists.any():
            return initial
        if not exists.all():
            raise ValueError(
                f"checkpoint='{self._path}' exists for only some processes. Put it on a shared "
                "file system."
            )
        self._file_checksum = read_checksum(self._path)
        structure, tensors = read_file(self._path)
        if (saved := structure.get("training")) is None:
            self._raise_mismatch("it contains a circuit, but no training state")
        self._check_identity(RunIdentity(saved["job"], saved["optimizer"]))
        has_counts = any(name.startswith(_COUNTS_PREFIX) for name in tensors)
        circuit, *optimizer_state = (
            self._read_part(tensors, name, template)
            for name, template in self._name_state(has_counts).items()
        )
        if self._trainer.rule.is_counting and not has_counts:  # As fnlib 0.1.0 wrote it.
            circuit = convert_logits_to_counts(circuit)
        self._trainer.state = State(circuit, jax.tree.leaves(optimizer_state))
        best_score = saved["best_score"]
        return Progress(
            initial.seed,
            [Epoch(*epoch) for epoch in saved["history"]],
            EpochAccumulator(**saved["epoch"]),
            saved["best_epoch"],
            Score(*best_score) if best_score else None,
            self._read_part(tensors, "", self._trainer.export_circuit()) if best_score else None,
        )

    def save_if_due(self, progress: Progress, is_final: bool) -> None:
        start_time = time.monotonic()
        is_due = is_final or start_time >= self._next_save_time
        if not gather_from_processes(self._mesh, is_due).all():
            return
        tensors = to_tensors(progress.best_circuit or self._trainer.export_circuit())
        for name, part in self._name_state(self._trainer.rule.is_counting).items():
            if isinstance(part, Circuit):
                tensors |= to_tensors(part, name)
            else:
                tensors[name] = to_host(_unwrap_key(part))
        training = {
            "job": self._identity.settings,
            "optimizer": self._identity.program_digests,
            "history": progress.history,
            "epoch": dataclasses.asdict(progress.epoch),
            "best_epoch": progress.best_epoch,
            "best_score": progress.best_score,
        }
        if self._is_writer:
            # The lock does not stop `save`, or runs on a file system without locks.
            if read_checksum(self._path) not in (None, self._file_checksum):
                raise ValueError(
                    f"checkpoint='{self._path}' was replaced by another writer during this run."
                )
            structure = self._structure | {"training": training}
            self._file_checksum = write_file(self._path, structure, tensors)
        end_time = time.monotonic()
        self._next_save_time = end_time + _INTERVAL_PER_WRITE_TIME * (end_time - start_time)

    def _check_identity(self, saved: RunIdentity) -> None:
        if difference := self._identity.find_difference(saved):
            self._raise_mismatch(difference)
        if isinstance(self._optimizer, EM) and "optimizer constants" not in saved.settings:
            row_counts = self._trainer.dataset.process_row_counts
            batch_size = sum(min(count, self._trainer.batch_size) for count in row_counts)
            if not matches_released_em(saved, self._optimizer, sum(row_counts), batch_size):
                self._raise_mismatch("it was written with a different optimizer")

    def _raise_mismatch(self, reason: str) -> NoReturn:
        raise ValueError(
            f"Cannot resume checkpoint='{self._path}': {reason}. Pass another path, or delete the "
            "file to start again."
        )

    def _name_state(self, has_counts: bool) -> dict[str, Circuit | jax.Array]:
        """Flatten the state by tensor prefix. Parameter-shaped trees are stored by node."""
        circuit, optimizer_state = self._trainer.state

        def get_shapes(tree: PyTree) -> list[tuple[int, ...]]:
            return [leaf.shape for leaf in jax.tree.leaves(tree)]

        def is_parameter_shaped(tree: PyTree) -> bool:
            return isinstance(tree, Circuit) and get_shapes(tree) == get_shapes(circuit)

        state = circuit, self._trainer.rule.unflatten_state(optimizer_state)
        parts = enumerate(jax.tree.leaves(state, is_leaf=is_parameter_shaped))
        return {
            _COUNTS_PREFIX if has_counts and index == 0 else f"state.{index}.": part
            for index, part in parts
        }

    def _read_part(self, tensors: Tensors, name: str, template: Any) -> Any:
        if isinstance(template, Circuit):
            source, _ = create_weight_source(self._path, template.plan.network, tensors, name)
            weights = fold_weights(template.plan, source, template.dtype, self._mesh)
            return dataclasses.replace(template, weights=weights)
        expected, tensor = _unwrap_key(template), tensors.get(name)
        if tensor is None or (tensor.shape, tensor.dtype) != (expected.shape, expected.dtype):
            self._raise_mismatch("its state belongs to a different optimizer, dtype or mesh")
        array = put_sharded(tensor, expected.sharding)
        if is_prng_key(template):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(template))
        return array


def _unwrap_key(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if is_prng_key(array) else array
