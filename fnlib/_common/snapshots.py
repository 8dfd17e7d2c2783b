"""A cache key that changes when a Python object is mutated."""

import enum
import hashlib
import io
import pickle
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from fnlib._common.pytrees import StaticTree

_IMMUTABLE_TYPES = (type(None), int, str, bytes, range, enum.Enum, np.dtype)
_FUNCTION_TYPES = (types.FunctionType, type(jax.jit(abs)), jax.custom_jvp, jax.custom_vjp)
_OPAQUE_TYPES = (type, types.ModuleType, jax.Array, *_FUNCTION_TYPES)


def snapshot_value(value: Any) -> Hashable:
    """Return a key for the current state of `value` and of the objects that it references.

    Functions, classes, modules, JAX arrays and objects that cannot be pickled count by identity.
    """
    if isinstance(value, _IMMUTABLE_TYPES):
        return type(value), value
    if isinstance(value, float | complex):
        return type(value), repr(value)  # NaN is not equal to itself, and 0.0 equals -0.0.
    if isinstance(value, _OPAQUE_TYPES):
        return IdentityKey(value)
    pickler = _StatePickler(file := io.BytesIO())
    pickler.dump(value)
    return pickler.digest_state(file), tuple(pickler.identities)


class TreeSnapshotter:
    """Computes keys for the current state of the static parts of pytrees."""

    def __init__(self) -> None:
        # Most structures have no mutable metadata, and searching for it on every call is slow.
        self._has_mutable_metadata: dict[Any, bool] = {}

    def snapshot(self, tree: StaticTree) -> Hashable:
        """Return a key that covers the static leaves and the static fields of the nodes."""
        treedef, metadata = tree.treedef, ()
        if self._has_mutable_metadata.get(treedef, True):
            metadata = tuple(map(snapshot_value, _find_mutable_metadata(treedef)))
            self._has_mutable_metadata[treedef] = bool(metadata)
        return treedef, metadata, *((i, snapshot_value(x)) for i, x in tree.static_leaves.items())


def find_mutable_state(tree: StaticTree) -> tuple[Any, ...]:
    """Return the static leaves and static fields of `tree` whose snapshot can change."""
    constant_types = (*_IMMUTABLE_TYPES, *_OPAQUE_TYPES, float, complex)
    leaves = [x for x in tree.static_leaves.values() if not isinstance(x, constant_types)]
    return (*leaves, *_find_mutable_metadata(tree.treedef))


def _find_mutable_metadata(treedef: Any) -> Iterator[Any]:
    node_type, metadata = treedef.node_data() or (None, None)
    if node_type is not dict:  # Its metadata is a fresh list of the keys.
        yield from _find_mutable_values(metadata)
    for child in treedef.children():
        yield from _find_mutable_metadata(child)


def _find_mutable_values(value: Any) -> Iterator[Any]:
    """Yield the parts of `value` that are unhashable or hashed by identity."""
    if isinstance(value, tuple):
        for item in value:
            yield from _find_mutable_values(item)
    elif (
        not isinstance(value, _IMMUTABLE_TYPES + _OPAQUE_TYPES)
        and type(value).__hash__ in (None, object.__hash__)
        and type(value) is not object
    ):
        yield value


class IdentityKey:
    """Compares by the identity of `value`, which it keeps alive so that its id is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and other.value is self.value


class _StatePickler(pickle.Pickler):
    """Serializes state for comparison only. The output cannot be unpickled."""

    def __init__(self, file: io.BytesIO) -> None:
        self._hash = hashlib.sha256()
        super().__init__(file, 5, buffer_callback=lambda buffer: self._hash.update(buffer.raw()))
        self.identities: list[IdentityKey] = []

    def digest_state(self, file: io.BytesIO) -> bytes:
        self._hash.update(file.getvalue())
        return self._hash.digest()

    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, _OPAQUE_TYPES):
            self.identities.append(IdentityKey(obj))
            return "identity"
        return None

    def reducer_override(self, obj: Any) -> Any:
        try:
            reduction = obj.__reduce_ex__(5)
        except Exception:  # User-defined reducers raise arbitrary errors.
            reduction = None
        if not isinstance(reduction, tuple) or type(obj).__eq__ is object.__eq__:
            self.identities.append(IdentityKey(obj))
        return reduction if isinstance(reduction, tuple) else (tuple, ())
