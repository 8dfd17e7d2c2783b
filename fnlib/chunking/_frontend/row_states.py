"""The abstract values of the row-independence proof.

The proof compares jaxprs of one function for several chunk sizes. Each value has a state that
describes how it depends on the rows of the chunk and on their number.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from fnlib._common import is_prng_key
from fnlib.jaxprs import JaxprEqn

type Site = tuple[JaxprEqn, ...]
"""An equation, preceded by the equations that enclose it. It is empty for a constant."""


class Problem(enum.Enum):
    """How a value depends on the chunk size, and what the user can do."""

    MIXES_ROWS = "mixes rows along the chunked axis. Chunk another axis, or move this step outside"
    COUNTS_ROWS = "uses the number of rows in the chunk. Sum with out_axes=Sum, and scale outside"
    NUMBERS_ROWS = "numbers the rows within the chunk. Pass jnp.arange(length) as a chunked input"
    SHARES_KEY = (
        "draws from a key that every chunk shares. Pass one key per row as a chunked input "
        "(jax.random.split), or draw outside"
    )
    USES_RBG_KEYS = 'draws from "rbg" keys, whose values depend on their batch. Use default keys'
    ADDS_TO_SUM = "adds a term to a sum over the rows, which every chunk would add. Add it outside"
    IS_NOT_SUM = "is not a plain sum over the rows. Return the sum, and transform it outside"


@dataclasses.dataclass(frozen=True)
class State:
    """A value about which nothing is known, and the base class of the other states.

    Attributes:
        assumption: The first equation at which the proof of this state has a gap, if any.
    """

    assumption: Site | None = dataclasses.field(default=None, compare=False, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Shared(State):
    """A value without a row axis. It is `row_count ** degree` times a constant or a row mean.

    Attributes:
        degree: 0 for a constant or a mean, 1 for a sum, and NaN for other functions of the count.
        is_zero: Whether the value is known to be zero.
        reduction: Where rows were summed, if they were.
        site: Where the value was computed.
    """

    degree: float = 0
    is_zero: bool = False
    reduction: Site | None = dataclasses.field(default=None, compare=False)
    site: Site = dataclasses.field(default=(), compare=False)

    @property
    def is_invariant(self) -> bool:
        """Whether the value is the same for every chunk."""
        return self.degree == 0 and self.reduction is None


@dataclasses.dataclass(frozen=True)
class Rows(State):
    """A value whose slices along `axis` are each the same function of one row.

    Attributes:
        axis: The row axis. It may be a flattened `(repeats, row_count, inner_size)`.
        repeats: The size of the outer factor of that axis.
        offset: The index along the axis of the first row, after padding or slicing.
        is_uniform: Whether all slices are equal, so that `repeats` and `offset` are arbitrary.
    """

    axis: int
    repeats: int = 1
    offset: int = 0
    is_uniform: bool = False


@dataclasses.dataclass(frozen=True)
class RowIndex(State):
    """A value such as `jnp.arange(row_count)`, with which a row may index itself.

    Attributes:
        axis: The row axis.
        columns: The indices along the last axis that have the row index, or None if all have it.
        site: Where the rows were numbered.
    """

    axis: int
    columns: frozenset[int] | None = None
    site: Site = dataclasses.field(default=(), compare=False)


@dataclasses.dataclass(frozen=True)
class Dependent(State):
    """A value that depends on the chunk size."""

    problem: Problem
    site: Site


def find_growing_axes(shapes: Sequence[Sequence[int]]) -> list[int]:
    """Return the axes whose length differs between `shapes`."""
    return [axis for axis, lengths in enumerate(zip(*shapes, strict=False)) if len({*lengths}) > 1]


def assume_state(shapes: Sequence[Sequence[int]], sizes: Sequence[int], site: Site) -> State:
    """Return an unproved state, with the row axis that a value's `shapes` suggest."""
    axes = find_growing_axes(shapes)
    if len(axes) == 1 and [shape[axes[0]] for shape in shapes] == list(sizes):
        return Rows(axes[0], assumption=site)
    return State(assumption=site)


def merge_states(states: Sequence[State], site: Site) -> State:
    """Return the state of a value that is any one of `states`."""
    assumption = find_assumption(states)
    first = next((state for state in states if isinstance(state, Dependent)), None)
    if first is None and all(isinstance(state, Shared) for state in states):
        shared = [state for state in states if isinstance(state, Shared) and not state.is_zero]
        degrees = {state.degree for state in shared}
        reduction = next((state.reduction for state in shared if state.reduction), None)
        degree = math.nan if len(degrees) > 1 else next(iter(degrees), 0)
        first = Shared(degree, not shared, reduction, site)
    if first is None:
        varying = [state for state in states if not (isinstance(state, Rows) and state.is_uniform)]
        if len(set(varying or states)) > 1:
            return find_dependence(states, site) or State(assumption=assumption or site)
        first = (varying or states)[0]
    return dataclasses.replace(first, assumption=assumption)


def find_assumption(states: Sequence[State]) -> Site | None:
    """Return the first gap in the proofs of `states`."""
    return next((state.assumption for state in states if state.assumption is not None), None)


def find_dependence(states: Sequence[State], site: Site) -> Dependent | None:
    """Return the first of `states` that depends on the chunk size when it is used at `site`."""
    for state in states:
        if isinstance(state, Dependent):
            return Dependent(state.problem, state.site or site)
        if isinstance(state, RowIndex):
            return Dependent(Problem.NUMBERS_ROWS, state.site or site)
    return None


def find_broadcast_dependence(states: Sequence[State], site: Site) -> Dependent | None:
    """Return the problem if every row reads a sum or a count of the chunk's rows in `states`."""
    for state in states:
        if isinstance(state, Shared) and state.reduction:
            return Dependent(Problem.MIXES_ROWS, state.reduction)
        if isinstance(state, Shared) and state.degree != 0:
            return Dependent(Problem.COUNTS_ROWS, site)
    return None


def classify_constant(values: Sequence[Any], sizes: Sequence[int]) -> State:
    """Return the state of a constant or literal, given its value for each of `sizes`."""
    first = values[0]
    is_identical = all(value is first for value in values)
    if any(isinstance(value, jax.core.Tracer) or not _is_data(value) for value in values):
        return Shared() if is_identical else State(assumption=())
    if is_identical:
        return Shared(is_zero=not (isinstance(first, jax.Array) or np.any(first)))
    with jax.core.eval_context():
        arrays = [np.asarray(jax.random.key_data(x) if is_prng_key(x) else x) for x in values]
    if len({array.shape for array in arrays}) > 1:
        return _classify_growing_constant(arrays, sizes)
    if all(array.tobytes() == arrays[0].tobytes() for array in arrays):
        return Shared(is_zero=not arrays[0].any())
    dtype = jax.dtypes.canonicalize_dtype(arrays[0].dtype)
    tolerance = (
        4 * jax.dtypes.finfo(dtype).eps if jax.dtypes.issubdtype(dtype, np.inexact) else 1e-9
    )
    for degree in (1, -1, 2, -2):
        pairs = zip(arrays, sizes, strict=True)
        factors = [array.astype(complex) / float(size) ** degree for array, size in pairs]
        if np.allclose(factors, factors[0], rtol=float(tolerance), atol=0):
            return Shared(degree)
    return Shared(math.nan)


def _is_data(value: Any) -> bool:
    is_local = getattr(value, "is_fully_addressable", True)
    return is_local and isinstance(
        value, jax.Array | np.ndarray | np.generic | int | float | complex
    )


def _classify_growing_constant(arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> State:
    state = assume_state([array.shape for array in arrays], sizes, ())
    if not isinstance(state, Rows):
        is_table = len(find_growing_axes([array.shape for array in arrays])) > 1
        return Dependent(Problem.NUMBERS_ROWS, ()) if is_table else state
    if arrays[0].dtype == bool and not any(array.any() for array in arrays):
        return Shared(is_zero=True)  # Indexing tests a NumPy array for negative indices.
    arrays = [np.moveaxis(array, state.axis, -1) for array in arrays]
    first_row = arrays[0][..., :1]
    if all(((x == first_row) | ((x != x) & (first_row != first_row))).all() for x in arrays):
        return Rows(state.axis, is_uniform=True)
    if all((array == np.arange(array.shape[-1])).all() for array in arrays):
        return RowIndex(state.axis)
    return Dependent(Problem.NUMBERS_ROWS, ())
