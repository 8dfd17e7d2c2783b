"""One equation of a function, in its jaxprs for several chunk sizes."""

import dataclasses
import enum
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fnlib.chunking._frontend.row_states import (
    Dependent,
    Problem,
    Site,
    State,
    assume_state,
    find_growing_axes,
)
from fnlib.jaxprs import JaxprEqn
from fnlib.jaxprs.avals import get_shape
from fnlib.jaxprs.primitives import AxisMapping, Category, get_axis_mappings, get_properties

# The shapes of the results determine these, and the proof checks the shapes.
_SHAPE_PARAMS = {"shape", "new_sizes", "reps", "name"}
_PER_AXIS_PARAMS = {"limit_indices", "slice_sizes"}


@dataclasses.dataclass(frozen=True)
class AlignedEquation:
    """Corresponding equations in jaxprs of equal structure.

    Attributes:
        variants: The equation for each chunk size.
        sizes: The chunk sizes, all greater than 1.
        site: The first variant, preceded by the equations that enclose it.
    """

    variants: Sequence[JaxprEqn]
    sizes: Sequence[int]
    site: Site

    @property
    def first(self) -> JaxprEqn:
        return self.variants[0]

    @property
    def name(self) -> str:
        return self.first.primitive.name

    @property
    def category(self) -> Category:
        return get_properties(self.first).category

    @property
    def has_axis_rule(self) -> bool:
        return get_properties(self.first).axis_rule is not None

    @property
    def result_count(self) -> int:
        return len(self.first.outvars)

    def get_params(self, name: str) -> list[Any]:
        return [eqn.params[name] for eqn in self.variants]

    def get_operand_shapes(self, index: int) -> list[tuple[int, ...]]:
        return [get_shape(eqn.invars[index]) for eqn in self.variants]

    def get_result_shapes(self, index: int) -> list[tuple[int, ...]]:
        return [get_shape(eqn.outvars[index]) for eqn in self.variants]

    def get_growing_axes(self, result_index: int) -> list[int]:
        return find_growing_axes(self.get_result_shapes(result_index))

    def is_proportional(self, operand_index: int, axis: int) -> bool:
        """Return whether the length of an operand's `axis` is a fixed multiple of the size."""
        pairs = zip(self.get_operand_shapes(operand_index), self.sizes, strict=True)
        return len({shape[axis] / size for shape, size in pairs}) == 1

    def find_mapping(self, operand_axes: Mapping[int, int]) -> AxisMapping | None:
        """Return the mapping that slices `operand_axes`, if it is valid for every size."""
        candidates = (
            mapping
            for mapping in get_axis_mappings(self.first)
            if all(mapping.inputs[index] == axis for index, axis in operand_axes.items())
        )
        mapping = next(candidates, None)
        is_valid = mapping and all(mapping in get_axis_mappings(eqn) for eqn in self.variants[1:])
        return mapping if is_valid else None

    def has_equal_params(self, row_axis: int | None = None) -> bool:
        """Return whether no parameter depends on the size, apart from lengths of `row_axis`."""
        for name in self.first.params.keys() - _SHAPE_PARAMS:
            values: list[Any] = [eqn.params.get(name) for eqn in self.variants]
            if name in _PER_AXIS_PARAMS and row_axis is not None:
                values = [(*value[:row_axis], *value[row_axis + 1 :]) for value in values]
            if _is_plain_data(values[0]) and len(set(map(repr, values))) > 1:
                return False
        return True

    def assume(self) -> list[State]:
        """Return unproved states for the results."""
        shapes = map(self.get_result_shapes, range(self.result_count))
        return [assume_state(result_shapes, self.sizes, self.site) for result_shapes in shapes]

    def reject(self, problem: Problem) -> list[State]:
        """Return states for results that depend on the chunk size."""
        return [Dependent(problem, self.site)] * self.result_count


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain_data, value))
    return value is None or isinstance(value, numbers.Number | str | enum.Enum | np.dtype)
