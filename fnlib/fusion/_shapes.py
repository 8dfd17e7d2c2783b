"""Common refinements of shapes. Sizes may be symbolic, so only `==`, `*`, `//` and `%` are used."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

type Shape = tuple[Any, ...]


def refine_shapes(first: Sequence[Any], second: Sequence[Any]) -> Shape | None:
    """Return the coarsest shape that splits both, without axes of size 1, or None if none does.

    `(6, 4)` and `(2, 12)` give `(2, 3, 4)`. `(6, 4)` and `(4, 6)` give None.
    """
    left, right = ([dim for dim in shape if dim != 1] for shape in (first, second))
    factors = []
    while left and right:
        if left[-1] % right[-1] != 0:
            left, right = right, left
        if left[-1] % right[-1] != 0:
            return None
        factors.append(right.pop())
        left[-1] //= factors[-1]
        if left[-1] == 1:
            left.pop()
    return None if left or right else tuple(reversed(factors))


def group_factors(factors: Sequence[Any], shape: Sequence[Any]) -> tuple[Shape, ...]:
    """Partition `factors`, which refine `shape`, into one group per axis of `shape`."""
    remaining = list(factors)
    groups = []
    for dim in shape:
        group = []
        while math.prod(group) != dim:
            group.append(remaining.pop(0))
        groups.append(tuple(group))
    return tuple(groups)


def compute_strides(shape: Sequence[Any]) -> frozenset[Any]:
    """Return the row-major strides at which `shape` splits a flat array into two parts."""
    strides = {math.prod(shape[axis:]) for axis in range(1, len(shape))}
    return frozenset(strides - {1, math.prod(shape)})


def merge_factors(factors: Sequence[Any], retained_strides: frozenset[Any]) -> Shape:
    """Multiply adjacent `factors`, except where the stride between them is retained."""
    merged: list[Any] = []
    for axis, factor in enumerate(factors):
        if merged and math.prod(factors[axis:]) not in retained_strides:
            merged[-1] *= factor
        else:
            merged.append(factor)
    return tuple(merged)


def compute_broadcast_strides(shape: Sequence[Any], operand_axes: Sequence[int]) -> frozenset[Any]:
    """Return the strides at which the operand's axes border on the broadcast axes of `shape`."""
    pairs = itertools.pairwise(axis for axis, dim in enumerate(shape) if dim != 1)
    return frozenset(
        math.prod(shape[inner:])
        for outer, inner in pairs
        if (outer in operand_axes) != (inner in operand_axes)
    )
