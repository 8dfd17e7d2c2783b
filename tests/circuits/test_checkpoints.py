import concurrent.futures
import subprocess
import sys
import threading

import jax
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import fnlib.circuits as fc
from fnlib.circuits._training import checkpoint
from fnlib.circuits._training.run_identity import describe_precision, identify_run
from tests.circuits.reference import build_circuit, create_random_rows
from tests.marks import mark_slow_except

CIRCUIT = build_circuit(fc.linear_tree(3))
X = create_random_rows(CIRCUIT, 300, np.random.default_rng(0), missing=0.2)
OPTIMIZERS = {
    "noisy adam": optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(1)), optax.adam(0.05)),
    "em": fc.EM(),
}
KILLED_SCRIPT = """
import os, signal, sys
import jax
from fnlib.circuits._training import checkpoint
from tests.circuits.test_checkpoints import OPTIMIZERS, run_fit

def write_until_second_epoch(path, structure, tensors, write=checkpoint.write_file):
    checksum = write(path, structure, tensors)
    if structure["training"]["history"] and structure["training"]["epoch"]["steps"]:
        os.kill(os.getpid(), signal.SIGKILL)
    return checksum

jax.config.update("jax_disable_most_optimizations", True)
checkpoint.write_file, checkpoint._INTERVAL_PER_WRITE_TIME = write_until_second_epoch, 0
run_fit(optimizer=OPTIMIZERS[sys.argv[1]], checkpoint=sys.argv[2])
"""


def run_fit(circuit=CIRCUIT, train=X, **options):
    defaults = {"optimizer": fc.EM(), "epochs": 3, "batch_size": 2, "validation": X[:50]}
    return fc.fit(
        circuit, train, **{**defaults, "key": jax.random.key(0), **options}, progress=False
    )


def assert_same_result(actual, expected):
    jax.tree.map(assert_array_equal, actual.circuit, expected.circuit)
    assert [epoch[:2] for epoch in actual.history] == [epoch[:2] for epoch in expected.history]
    assert actual.best_epoch == expected.best_epoch


@pytest.mark.parametrize("name", mark_slow_except(OPTIMIZERS, 0))
def test_run_killed_mid_epoch_resumes_bit_identically(name, tmp_path, request):
    path, optimizer = tmp_path / "run.safetensors", OPTIMIZERS[name]
    command = [sys.executable, "-c", KILLED_SCRIPT, name, path]
    assert subprocess.run(command, cwd=request.config.rootpath).returncode == -9
    best_before_resuming = fc.load(path)

    resumed = run_fit(optimizer=optimizer, checkpoint=path)

    assert_same_result(resumed, run_fit(optimizer=optimizer))
    jax.tree.map(assert_array_equal, fc.load(path), resumed.circuit)
    after_one_epoch = run_fit(optimizer=optimizer, epochs=1).circuit
    jax.tree.map(assert_array_equal, best_before_resuming, after_one_epoch)
    assert list(tmp_path.iterdir()) == [path]


def test_finished_run_extends_to_more_epochs(tmp_path):
    first = run_fit(epochs=1, checkpoint=tmp_path / "run")
    assert run_fit(epochs=1, checkpoint=tmp_path / "run").history == first.history
    assert_same_result(run_fit(checkpoint=tmp_path / "run"), run_fit())
    with pytest.raises(ValueError, match="it has 3 epochs, but fit got epochs=2"):
        run_fit(epochs=2, checkpoint=tmp_path / "run")


def test_checkpoint_of_different_run_is_rejected_and_unchanged(tmp_path):
    run_fit(epochs=1, checkpoint=tmp_path / "run")
    fc.save(tmp_path / "model", CIRCUIT)
    contents = [path.read_bytes() for path in sorted(tmp_path.iterdir())]
    for options, message in [
        ({"train": X[::-1]}, "different training data"),
        ({"key": jax.random.key(1)}, "different key"),
        ({"optimizer": fc.EM(smoothing=1)}, "smoothing=0.01, but fit got optimizer.smoothing=1"),
        ({"precision": "default"}, "precision='highest', but fit got precision='default'"),
        ({"compute_dtype": "bfloat16"}, "compute_dtype='float32', but fit got"),
        ({"circuit": build_circuit(fc.linear_tree(3), seed=1)}, "different starting circuit"),
        ({"checkpoint": tmp_path / "model"}, "no training state"),
        ({"checkpoint": tmp_path}, "must be a regular file"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_fit(**{"checkpoint": tmp_path / "run", **options})
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == contents


def create_logging_adam(learning_rate):
    def log_updates(updates, parameters):
        jax.debug.callback(lambda: None)
        return updates

    return optax.chain(optax.adam(learning_rate), optax.stateless(log_updates))


OPTIMIZER_FACTORIES = {
    "callback": create_logging_adam,
    "injected": lambda value: optax.inject_hyperparams(optax.sgd)(value),
    "late decay": lambda value: optax.adam(optax.cosine_decay_schedule(0.1, 1e6 * value)),
    "clipping": lambda value: optax.chain(optax.clip_by_global_norm(value), optax.adamw(0.1)),
    "em schedule": lambda value: fc.EM(optax.piecewise_constant_schedule(0.5, {5000: value})),
}


@pytest.mark.parametrize("name", OPTIMIZER_FACTORIES)
def test_identity_depends_on_hyperparameters_in_any_fold_order(name, monkeypatch):
    def identify(value, circuit=CIRCUIT):
        optimizer = OPTIMIZER_FACTORIES[name](value)
        return identify_run({}, optimizer, circuit)

    saved, unfolded = identify(0.25), build_circuit(fc.linear_tree(3), fold=False)
    assert identify(0.25).find_difference(saved) is None
    assert "optimizer" in identify(0.3).find_difference(saved)
    monkeypatch.setattr(optax, "__version__", "later")
    assert identify(0.25, unfolded).find_difference(saved) is None
    assert "optimizer" in identify(0.3, unfolded).find_difference(saved)


def test_identity_distinguishes_optimizers_with_equal_constants():
    plain, nesterov = (
        identify_run({}, optax.sgd(0.1, 0.9, nesterov), CIRCUIT) for nesterov in (False, True)
    )
    assert "optimizer" in nesterov.find_difference(plain)


def test_precision_spellings_share_one_description():
    spellings = ["highest", "float32", lax.Precision.HIGHEST, ("highest", "highest")]
    assert set(map(describe_precision, spellings)) == {"highest"}
    assert describe_precision(None) == describe_precision("default")


def test_concurrent_run_on_same_path_is_rejected_at_once(tmp_path, monkeypatch):
    is_writing, may_continue = threading.Event(), threading.Event()

    def write_when_allowed(*arguments, write=checkpoint.write_file):
        is_writing.set()
        may_continue.wait()
        return write(*arguments)

    monkeypatch.setattr(checkpoint, "write_file", write_when_allowed)
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        first = executor.submit(run_fit, epochs=1, checkpoint=tmp_path / "run")
        first.add_done_callback(lambda _: is_writing.set())
        is_writing.wait()
        try:
            with pytest.raises(ValueError, match="in use by another run"):
                run_fit(epochs=1, checkpoint=tmp_path / "run")
        finally:
            may_continue.set()
    jax.tree.map(assert_array_equal, fc.load(tmp_path / "run"), first.result().circuit)


def test_file_saved_during_run_is_not_overwritten(tmp_path, monkeypatch):
    def write_then_save(path, *arguments, write=checkpoint.write_file):
        checksum = write(path, *arguments)
        fc.save(path, CIRCUIT)
        return checksum

    monkeypatch.setattr(checkpoint, "write_file", write_then_save)
    with pytest.raises(ValueError, match="replaced by another writer"):
        run_fit(checkpoint=tmp_path / "run")
    jax.tree.map(assert_array_equal, fc.load(tmp_path / "run"), CIRCUIT)
