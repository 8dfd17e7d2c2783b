"""Shape, dtype and size of a jaxpr's variables and literals."""

import math
from typing import Any

from fnlib.jaxprs import Atom


def get_shape(atom: Atom) -> tuple[Any, ...]:
    """Return the shape of `atom`, which is empty for a token. Dimensions may be symbolic."""
    return getattr(atom.aval, "shape", ())


def get_size(atom: Atom) -> Any:
    """Return the number of elements of `atom`, which may be symbolic."""
    return math.prod(get_shape(atom))


def get_dtype(atom: Atom) -> Any:
    """Return the dtype of `atom`, or None for a token."""
    return getattr(atom.aval, "dtype", None)


def is_sharded(atom: Atom) -> bool:
    """Return whether the type of `atom` is sharded over an explicit mesh axis."""
    sharding = getattr(atom.aval, "sharding", None)
    return sharding is not None and any(axis is not None for axis in sharding.spec.partitions)
