"""Write and verify the safetensors container of circuit files and checkpoints."""

import contextlib
import hashlib
import json
import os
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fnlib._common import write_atomically

FORMAT = "fnlib.circuits"
VERSION = 2

type FilePath = str | os.PathLike[str]
type Tensors = dict[str, np.ndarray]


def write_file(path: FilePath, structure: Mapping[str, Any], tensors: Tensors) -> str:
    """Write `structure` and `tensors` to `path` atomically, and return the file's checksum."""
    # The checksum does not cover the safetensors header, so the structure repeats its contents.
    text = json.dumps({**structure, "tensors": _describe_tensors(tensors)}, separators=(",", ":"))
    checksum = _compute_checksum(text, tensors)
    metadata = {"format": FORMAT, "version": str(VERSION), "structure": text, "sha256": checksum}
    write_atomically(path, safetensors.numpy.save(tensors, metadata))
    return checksum


def read_file(path: FilePath) -> tuple[dict[str, Any], Tensors]:
    """Return the structure and the tensors in `path`, after verifying its checksum."""
    with _open_file(path) as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    if metadata.get("sha256") != _compute_checksum(metadata.get("structure", ""), tensors):
        raise ValueError(f"{path} is corrupt: its contents do not match its checksum.")
    structure, actual_types = json.loads(metadata["structure"]), _describe_tensors(tensors)
    expected_types = structure.pop("tensors", actual_types)  # fnlib 0.1.0 did not write this key.
    for name in expected_types | actual_types:
        if (expected := expected_types.get(name)) != (actual := actual_types.get(name)):
            raise ValueError(
                f"{path} is corrupt: the tensor {name!r} was saved as {expected}, but the header "
                f"says {actual}."
            )
    return structure, tensors


def read_checksum(path: FilePath) -> str | None:
    """Return the checksum that `path` records, or None if the file does not exist."""
    with contextlib.suppress(FileNotFoundError), _open_file(path) as file:
        return file.metadata().get("sha256")
    return None


@contextlib.contextmanager
def _open_file(path: FilePath) -> Generator[Any]:
    Path(path).open("rb").close()  # Unlike safetensors, this raises errors that name the file.
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            _check_format(path, file.metadata() or {})
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({error}).") from None


def _check_format(path: FilePath, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but it contains no fnlib circuit.")
    if (version := metadata.get("version")) not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version}, but this fnlib reads up to {VERSION}. "
            "Upgrade fnlib to open it."
        )


def _describe_tensors(tensors: Tensors) -> dict[str, str]:
    return {name: f"{tensor.dtype}{list(tensor.shape)}" for name, tensor in tensors.items()}


def _compute_checksum(structure_text: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(structure_text.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
