import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_array_equal

import fnlib.circuits as fc
from tests.circuits.format_1.write_fixtures import DIRECTORY as FORMAT_1_DIRECTORY
from tests.circuits.reference import build_circuit, create_random_graph

FAMILIES = [fc.Gaussian(), fc.Categorical(3), fc.Bernoulli(), fc.Binomial(4), fc.Categorical(7)]
NAMED = dict(zip(["größe", 'a"b', "c\n", "", "e"], FAMILIES, strict=True))
TABLE = build_circuit(
    create_random_graph(5, np.random.default_rng(1)), NAMED, fc.CP(rank=2), outputs=2
)


class SharedSum(fc.Layer):
    def shapes(self, arity, units, outputs):
        return {"weight": (units, outputs)}

    def apply(self, semiring, weights, x):
        return semiring.product(semiring.dense(x, weights["weight"]))


def assert_same(actual, expected):
    assert actual.graph == expected.graph
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), actual, expected)


@pytest.fixture
def path(tmp_path):
    fc.save(tmp_path / "model.safetensors", TABLE)
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    "circuit",
    [
        TABLE,
        dataclasses.replace(TABLE, class_prior=(0.1, 0.9)),
        build_circuit(fc.quad_graph((8, 9))),
        build_circuit(fc.linear_tree(40), None, fc.Tucker()),
        build_circuit(fc.linear_tree(4), fold=False),
        jax.tree.map(lambda array: array.astype(jnp.bfloat16), TABLE),
    ],
    ids=repr,
)
def test_save_and_load_round_trip(circuit, path):
    fc.save(str(path), circuit)
    assert_same(fc.load(path), circuit)
    assert list(path.parent.iterdir()) == [path]


def test_tensors_do_not_depend_on_folding(path):
    saved = []
    for fold in (True, False):
        fc.save(path, build_circuit(fc.quad_graph((8, 9)), fold=fold))
        saved.append(safetensors.numpy.load_file(path))
    jax.tree.map(assert_array_equal, *saved)


def test_load_requires_custom_layer_classes(path):
    circuit = build_circuit(fc.quad_tree((2, 2)), None, SharedSum())
    fc.save(path, circuit)
    assert_same(fc.load(path, custom=[SharedSum]), circuit)
    with pytest.raises(ValueError, match=r"custom=\[SharedSum\]"):
        fc.load(path)


def test_failed_save_preserves_existing_file(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        fc.save(path, build_circuit(fc.linear_tree(2)))
    assert_same(fc.load(path), TABLE)
    assert list(path.parent.iterdir()) == [path]


def test_load_rejects_invalid_files(path):
    contents = path.read_bytes()
    with safetensors.safe_open(path, "numpy") as file:
        newer = file.metadata() | {"version": "3"}
    tensors = {"x": np.ones(1)}
    for content, message in [
        (b"", "truncated"),
        (contents[:100], "truncated"),
        (contents[:-1], "truncated"),
        (b"a,b\n1,2\n" * 9, "not a safetensors file"),
        (contents[:-1] + bytes([contents[-1] ^ 1]), "corrupt"),
        (contents.replace(b'"F32"', b'"I32"', 1), "corrupt.*int32"),
        (safetensors.numpy.save(tensors), "no fnlib circuit"),
        (safetensors.numpy.save(tensors, newer), "version 3.*Upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            fc.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        fc.load(path.with_name("absent"))


def test_load_detects_changed_float_dtype_in_header(path):
    fc.save(path, jax.tree.map(lambda array: array.astype(jnp.float16), TABLE))
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(path)
    changed = {name: tensor.view(jnp.bfloat16) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(changed, path, metadata)
    with pytest.raises(ValueError, match=r"saved as float16.*says bfloat16"):
        fc.load(path)


def test_load_detects_integer_dtype_in_released_file(path):
    contents = (FORMAT_1_DIRECTORY / "squared.safetensors").read_bytes()
    path.write_bytes(contents.replace(b'"F32"', b'"I32"', 1))
    with pytest.raises(ValueError, match=r"corrupt.*int32"):
        fc.load(path)


def test_load_rounds_float64_only_on_request():
    path = FORMAT_1_DIRECTORY / "float64.safetensors"
    with pytest.raises(ValueError, match="float64 while jax_enable_x64 is off"):
        fc.load(path)
    with jax.enable_x64(True):
        expected = jax.tree.map(lambda array: array.astype(jnp.float32), fc.load(path))
    assert_same(fc.load(path, dtype=jnp.float32), expected)


def test_save_writes_into_fifo(tmp_path, path):
    fifo_path = tmp_path / "fifo"
    os.mkfifo(fifo_path)
    with open(os.open(fifo_path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        fc.save(fifo_path, TABLE)
        path.write_bytes(reader.read())
    assert fifo_path.is_fifo()
    assert_same(fc.load(path), TABLE)
