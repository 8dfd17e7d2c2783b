"""Reuse the values of an op-by-op run, so that a probe recomputes only what its window changes."""

import operator
from typing import Any

import numpy as np
from jax.core import Tracer

from fnlib.bisector._function.comparison import to_numpy
from fnlib.bisector._function.float64 import evaluate_eagerly
from fnlib.jaxprs import JaxprEqn, Var


class EquationCache:
    """The latest inputs and outputs of each equation of a program without effects.

    Inputs are compared by identity, so a hit costs no pass over the data.
    """

    def __init__(self) -> None:
        self._inputs: dict[int, list[Any]] = {}
        self._values: dict[Var, Any] = {}

    def store_equation(self, eqn: JaxprEqn, inputs: list[Any], outputs: list[Any]) -> None:
        if not any(isinstance(value, Tracer) for value in (*inputs, *outputs)):
            self._inputs[id(eqn)] = inputs
            self._values.update(zip(eqn.outvars, outputs, strict=True))

    def evaluate_equation(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        cached_inputs = self._inputs.get(id(eqn))
        if cached_inputs is None or not all(map(operator.is_, inputs, cached_inputs)):
            return evaluate_eagerly(eqn, inputs)
        return [self._values[var] for var in eqn.outvars]

    def deduplicate_value(self, var: Var, value: Any) -> Any:
        """Return the cached value of `var` if it has the same bits as `value`, or else `value`."""
        if var not in self._values or isinstance(value, Tracer):
            return value
        actual, cached = map(np.ndarray.tobytes, to_numpy([value, self._values[var]]))
        return self._values[var] if actual == cached else value
