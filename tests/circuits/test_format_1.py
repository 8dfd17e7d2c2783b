"""Circuit files and checkpoints that fnlib 0.1.0 wrote load and resume to that release's values."""

import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fnlib.circuits as fc
from tests.circuits.format_1 import write_fixtures as fixtures
from tests.marks import mark_slow_except

with np.load(fixtures.DIRECTORY / "expected.npz") as file:
    EXPECTED = dict(file)
CIRCUIT_NAMES = [name for name in EXPECTED if not name.startswith(tuple(fixtures.RUN_NAMES))]


def get_path(name):
    return fixtures.DIRECTORY / f"{name}.safetensors"


@pytest.mark.parametrize("name", CIRCUIT_NAMES)
def test_circuit_file_loads_with_released_values(name):
    is_float64 = name == "float64"
    with jax.enable_x64(is_float64):
        circuit = fc.load(get_path(name))
        actual = fc.log_prob(circuit, fixtures.create_query_rows(name, circuit.graph.variables))
    assert_allclose(actual, EXPECTED[name], rtol=1e-12 if is_float64 else 2e-5)


def test_circuit_file_keeps_names_categories_and_dtype():
    circuit = fc.load(get_path("dataframe"))
    assert circuit.columns == ("color", "sign", "is sold", "länge")
    assert circuit.levels[:2] == (('a"b', "grün", "red"), (-1, 1))
    assert fc.load(get_path("chain_bfloat16")).dtype == jax.numpy.bfloat16


@pytest.mark.parametrize("name", mark_slow_except(fixtures.RUN_NAMES, 0))
def test_checkpoint_resumes_to_released_result(name, tmp_path):
    path, arguments = shutil.copy(get_path(name), tmp_path), fixtures.create_run(name)
    assert_allclose(fc.log_prob(fc.load(path), arguments["train"][:8]), EXPECTED[name], rtol=2e-5)

    fitted = fc.fit(**arguments, epochs=fixtures.RESUMED_EPOCH_COUNT, checkpoint=path)

    actual = fixtures.summarize_run(fitted, arguments["train"])
    assert_allclose(actual, EXPECTED[f"{name}_resumed"], rtol=5e-5)


def test_checkpoint_rejects_different_em_settings(tmp_path):
    path, arguments = shutil.copy(get_path("em"), tmp_path), fixtures.create_run("em")
    for optimizer in [fc.EM(smoothing=1), fc.EM(0.3)]:
        with pytest.raises(ValueError, match="optimizer"):
            fc.fit(**arguments | {"optimizer": optimizer}, checkpoint=path)
