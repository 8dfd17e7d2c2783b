"""Tuning results, and the disk cache that shares them between processes."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import warnings
from collections.abc import Hashable
from pathlib import Path

from fnlib._common import write_atomically


@dataclasses.dataclass(frozen=True)
class Choice:
    """Record the result of one tuning decision.

    Attributes:
        value: The selected size or candidate name.
        reason: An explanation for the user, with the measured times.
        memory: The bytes of working memory that the choice needs, if known.
    """

    value: int | str
    reason: str
    memory: int | None = None


def key_digest(key: Hashable) -> str:
    """Hash the `repr` of a key, ignoring object addresses, which differ between processes.

    Args:
        key: Any value whose `repr` identifies it.

    Returns:
        32 hexadecimal digits.
    """
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(key))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class DiskCache:
    """One JSON file per key. A corrupt file, or one from another environment, is a miss."""

    def __init__(self, directory: str | os.PathLike[str], max_entries: int) -> None:
        self._directory = Path(directory).expanduser()
        self._max_entries = max_entries
        versions = [importlib.metadata.version(name) for name in ("fnlib", "jax", "jaxlib")]
        self._environment = repr((versions, platform.machine(), os.cpu_count()))

    def load(self, key: Hashable) -> Choice | None:
        """Return the choice stored for `key`, or None if it is missing or corrupt."""
        path = self._get_path(key)
        try:
            record = json.loads(path.read_bytes())
            choice = Choice(**record["choice"])
            return choice if record["checksum"] == _compute_checksum(path, choice) else None
        except (OSError, ValueError, TypeError, KeyError):
            return None

    def store(self, key: Hashable, choice: Choice) -> None:
        """Write `choice` atomically, and evict the oldest files beyond `max_entries`."""
        path = self._get_path(key)
        record = {"choice": dataclasses.asdict(choice), "checksum": _compute_checksum(path, choice)}
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(record).encode())
        except OSError as error:
            message = f"Cannot save a tuned choice in directory={str(self._directory)!r}: {error}"
            warnings.warn(message, stacklevel=2)
            return
        # Another process may be evicting the same files.
        with contextlib.suppress(OSError):
            paths = sorted(self._directory.glob("fnlib-choice-*.json"), key=os.path.getmtime)
            for evicted_path in paths[: -self._max_entries]:
                evicted_path.unlink()

    def _get_path(self, key: Hashable) -> Path:
        return self._directory / f"fnlib-choice-{key_digest((self._environment, key))}.json"


def _compute_checksum(path: Path, choice: Choice) -> str:
    return key_digest((path.name, json.dumps(dataclasses.astuple(choice))))
