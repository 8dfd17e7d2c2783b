import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import fnlib.circuits as fc
from tests.circuits import reference
from tests.circuits.reference import build_circuit, create_random_rows

KEY = jax.random.key(0)
CIRCUIT = build_circuit(fc.quad_tree((2, 2)))
X = create_random_rows(CIRCUIT, 22, np.random.default_rng(0), missing=0.2)


def fit(circuit=CIRCUIT, train=X, **options):
    return fc.fit(circuit, train, **{"key": KEY, "batch_size": 8, "progress": False, **options})


@eqx.filter_jit
@eqx.filter_value_and_grad
def loss_and_gradient(circuit, x):
    return -fc.log_prob(circuit, x).mean()


def assert_same(first, second, atol=0.0):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=0, atol=atol), first, second)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(0.05, eps=1e-4),
        optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(optax.linear_schedule(1, 0, 9), 0.9)),
        optax.MultiSteps(optax.adamw(0.05, eps=1e-4, weight_decay=0.1), 2),
        optax.polyak_sgd(0.5),
        optax.MultiSteps(optax.polyak_sgd(0.5), 2),
    ],
    ids=["adam", "clipped", "accumulated", "polyak", "accumulated polyak"],
)
def test_fit_matches_manual_loop(optimizer):
    circuit, state, losses = CIRCUIT, optimizer.init(CIRCUIT), []
    update = jax.jit(optimizer.update)
    for batch in np.split(X, [8, 16]) * 2:
        loss, gradient = loss_and_gradient(circuit, batch)
        updates, state = update(gradient, state, circuit, value=loss)
        circuit = eqx.apply_updates(circuit, updates)
        losses.append(loss)

    fitted = fit(optimizer=optimizer, epochs=2, shuffle=False)

    assert_same(fitted.circuit, circuit, atol=5e-5)
    means = np.average(np.reshape(losses, (2, 3)), 1, weights=[8, 8, 6])
    assert_allclose([epoch.train for epoch in fitted.history], -means, rtol=1e-5)


def test_line_search_increases_likelihood():
    history = fit(optimizer=optax.lbfgs(), epochs=4, batch_size=100).history
    assert np.all(np.diff([epoch.train for epoch in history]) > 0)


def test_shuffling_depends_on_key_and_visits_each_row_once():
    assert_same(fit().circuit, fit().circuit)
    assert fit().history[0].train != fit(key=jax.random.key(1)).history[0].train
    x = create_random_rows(CIRCUIT, 1003, np.random.default_rng(1))
    unchanged = fit(train=x, optimizer=optax.sgd(0.0))
    assert_allclose(unchanged.history[0].train, reference.evaluate(CIRCUIT, x).mean(), rtol=1e-6)


def test_fit_recompiles_only_for_different_optimizer(caplog):
    before = jax.tree.map(np.array, CIRCUIT)
    first = fit(optimizer=optax.adam(0.02), validation=X)
    with jax.log_compiles():
        fit(first.circuit, X[:19], optimizer=optax.adam(0.02), epochs=2, validation=X)
        assert "Compiling" not in caplog.text
        faster = fit(optimizer=optax.adam(0.03))
        assert "Compiling" in caplog.text
    assert faster.history[0].train != first.history[0].train
    assert_same(CIRCUIT, before)


def test_early_stopping_returns_best_circuit():
    validation_rows = create_random_rows(CIRCUIT, 22, np.random.default_rng(2))
    fitted = fit(optimizer=optax.adam(0.1), epochs=200, validation=validation_rows, patience=2)
    scores = [epoch.validation for epoch in fitted.history]
    assert fitted.best_epoch == np.argmax(scores) == len(scores) - 3
    assert_allclose(
        reference.evaluate(fitted.circuit, validation_rows).mean(), max(scores), rtol=1e-6
    )


def test_labels_train_their_outputs_and_set_class_prior():
    rng = np.random.default_rng(0)
    labels = (rng.random(200) < 0.2).astype(int)
    x = rng.random((200, 4)) < np.where(labels, 0.9, 0.1)[:, None]
    circuit = build_circuit(fc.quad_tree((2, 2)), fc.Bernoulli(), outputs=2)
    options = {"labels": labels, "validation": x, "validation_labels": pd.Series(labels)}

    fitted = fit(circuit, x, optimizer=optax.adam(0.1), epochs=3, **options)

    values = reference.evaluate(fitted.circuit, x)
    assert np.mean(values.argmax(1) == labels) > 0.9
    assert fitted.circuit.class_prior == tuple(np.bincount(labels) / 200)
    joint = values + np.log(np.bincount(labels))
    posterior = np.exp(fc.class_log_posterior(fitted.circuit, x))
    assert_allclose(posterior, special.softmax(joint, 1), rtol=1e-4)
    uniform = np.exp(fc.class_log_posterior(fitted.circuit, x, prior=[1, 1]))
    assert_allclose(uniform, special.softmax(values, 1), rtol=1e-4)
    best = fitted.history[fitted.best_epoch].validation
    assert_allclose(values[np.arange(200), labels].mean(), best, rtol=1e-5)
    for invalid_labels, message in [
        (None, "2 outputs"),
        (labels[1:], "199 entries"),
        (labels - 1, "-1 in"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(circuit, x, labels=invalid_labels)


def test_memory_maps_masks_and_dataframes_give_same_result(tmp_path):
    np.save(tmp_path / "x.npy", np.nan_to_num(X, nan=99).astype(np.uint8).reshape(-1, 2, 2))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_same(fit(train=mapped, observed=~np.isnan(X)).circuit, fit().circuit)

    frame = pd.DataFrame(X, columns=list("abcd"))
    named = fit(train=frame).circuit
    assert_same(named.weights, fit().circuit.weights)
    assert_array_equal(fc.log_prob(named, frame[list("dcba")]), fc.log_prob(named, X))


def test_progress_goes_to_stderr(capsys):
    fit(progress=True, validation=X)
    captured = capsys.readouterr()
    assert "100%" in captured.err
    assert "validation" in captured.err
    assert not captured.out


def test_bad_data_and_divergence_are_errors():
    with pytest.raises(ValueError, match=r"Column 1 .* 3\.0 in row 22"):
        fit(validation=np.vstack([X, [0, 3, 0, 0]]))
    with pytest.raises(ValueError, match="train has no rows"):
        fit(train=X[:0])
    with pytest.raises(TypeError, match="optimizer must be"):
        fit(optimizer=optax.adam)
    with pytest.raises(FloatingPointError, match="epoch 1"):
        fit(optimizer=optax.sgd(np.nan), batch_size=100)


def test_early_stopping_works_with_impossible_validation_row():
    circuit = build_circuit(fc.linear_tree(1), fc.Gaussian(), units=1)
    circuit = circuit.with_node_weights([{"mean": [2.5], "log_scale": [0]}, {"weight": [[0]]}])
    train, options = np.full((8, 1), 3.0), {"epochs": 30, "patience": 1}
    clean, with_impossible_row = (
        fit(circuit, train, validation=rows, **options) for rows in ([[-3]], [[-3], [1e30]])
    )
    assert len(with_impossible_row.history) == len(clean.history) == 2
    assert with_impossible_row.history[0].validation == -np.inf


def test_masked_optimizer_accepts_dataframe():
    frozen = jax.tree.map(lambda _: True, CIRCUIT)
    optimizer = optax.masked(optax.set_to_zero(), frozen)
    fitted = fit(train=pd.DataFrame(X, columns=list("abcd")), optimizer=optimizer)
    assert_same(fitted.circuit.weights, CIRCUIT.weights)


def test_divergence_after_validated_epoch_is_reported():
    optimizer = optax.sgd(lambda step: jax.numpy.where(step < 4, 0.1, np.nan))
    with pytest.warns(RuntimeWarning, match=r"NaN in epoch 2.*from epoch 1") as records:
        fitted = fit(optimizer=optimizer, epochs=5, validation=X)
    assert records[0].filename == __file__
    assert fitted.diverged
    assert (len(fitted.history), fitted.best_epoch) == (2, 0)
    expected = fit(optimizer=optimizer, validation=X)
    assert not expected.diverged
    assert_same(fitted.circuit, expected.circuit)


def test_progress_bar_leaves_start_method_unset_and_starts_no_thread():
    script = """
import multiprocessing, threading
from fnlib.circuits._training.progress import ProgressBar
for disable in (True, False):
    with ProgressBar(total=1, disable=disable) as bar:
        bar.update()
print(multiprocessing.get_start_method(allow_none=True), threading.active_count())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "None",
        "1",
    ]
