"""Estimate the memory of a jaxpr from its shapes, assuming that the compiler fuses nothing."""

import math
from collections.abc import Sequence
from typing import Any

from fnlib.jaxprs import ClosedJaxpr, Var, get_subjaxprs


def get_nbytes(aval: Any) -> int:
    """Return the size in bytes of an array of type `aval`, or 0 for a token."""
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def compute_live_bytes(steps: Sequence[Any]) -> list[int]:
    """Return for each step the bytes of its results and of earlier results that are still live.

    A step is any object with `invars` and `outvars`.
    """
    last_uses = {
        atom: index
        for index, step in enumerate(steps)
        for atom in step.invars
        if isinstance(atom, Var)
    }
    released_bytes = [0] * len(steps)
    live_bytes, totals = 0, []
    for index, step in enumerate(steps):
        for var in set(step.outvars):
            live_bytes += get_nbytes(var.aval)
            released_bytes[last_uses.get(var, index)] += get_nbytes(var.aval)
        totals.append(live_bytes)
        live_bytes -= released_bytes[index]
    return totals


def estimate_peak_bytes(program: ClosedJaxpr) -> int:
    """Return the peak bytes of the intermediate values and outputs of `program`."""
    nested = [max(map(estimate_peak_bytes, get_subjaxprs(eqn)), default=0) for eqn in program.eqns]
    return max(map(sum, zip(compute_live_bytes(program.eqns), nested, strict=True)), default=0)
