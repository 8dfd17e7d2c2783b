"""Find the iteration space in which a loop indexes all of its operands without division."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from fnlib.fusion._rewrites.substitutions import (
    Substitution,
    concatenate_by_select,
    get_concatenation_axis,
    get_widened_shape,
    is_short_concatenation,
    widen_operands,
)
from fnlib.fusion._shapes import (
    Shape,
    compute_broadcast_strides,
    compute_strides,
    group_factors,
    merge_factors,
    refine_shapes,
)
from fnlib.jaxprs import Atom, JaxprEqn, Var
from fnlib.jaxprs.avals import get_shape
from fnlib.jaxprs.primitives import get_elementwise_cost, is_reshape


@dataclasses.dataclass(frozen=True)
class IterationSpace:
    """How the operations that compute a value factor its shape.

    Attributes:
        axes: The factors of each axis.
        required_strides: The strides at which some operand stops being contiguous.
    """

    axes: tuple[Shape, ...]
    required_strides: frozenset[Any] = frozenset()

    @classmethod
    def from_shape(cls, shape: Shape) -> Self:
        """Return the space of a contiguous array."""
        return cls(tuple(() if dim == 1 else (dim,) for dim in shape))

    @classmethod
    def from_strided_axes(cls, axes: Sequence[Shape]) -> Self:
        """Return a space in which no two factors can be merged."""
        return cls(tuple(axes), compute_strides(cls(tuple(axes)).factors))

    @property
    def factors(self) -> Shape:
        """The common refinement of all intermediate shapes."""
        return tuple(itertools.chain.from_iterable(self.axes))

    def split_minimally(self, shape: Shape) -> Shape:
        """Return `shape`, split only at the required strides, for the longest inner loop."""
        return merge_factors(self.factors, self.required_strides | compute_strides(shape))


def find_iteration_space(
    eqns: Sequence[JaxprEqn],
    root: Var,
    materialized: Collection[Var],
    substitutions: Mapping[Var, Substitution],
) -> IterationSpace:
    """Return the space of `root`, given the `materialized` values and the `substitutions`."""
    spaces: dict[Var, IterationSpace] = {}

    def get_space(atom: Atom) -> IterationSpace:
        if isinstance(atom, Var) and atom in spaces:
            return spaces[atom]
        return IterationSpace.from_shape(get_shape(atom))

    for eqn in eqns:
        substitution = substitutions.get(eqn.outvars[0])
        operands = [get_space(atom) for atom in eqn.invars]
        if substitution is widen_operands:
            for index, atom in enumerate(eqn.invars):
                if shape := get_widened_shape(eqn, atom):
                    operands[index] = IterationSpace.from_shape(shape)
        for output in eqn.outvars:
            if output not in materialized:
                is_select = substitution is concatenate_by_select
                spaces[output] = _propagate_space(eqn, operands, get_shape(output), is_select)
    return get_space(root)


def _propagate_space(
    eqn: JaxprEqn, operands: list[IterationSpace], shape: Shape, is_select: bool
) -> IterationSpace:
    name, contiguous = eqn.primitive.name, IterationSpace.from_shape(shape)
    if is_reshape(eqn):
        if factors := refine_shapes(operands[0].factors, shape):
            return IterationSpace(group_factors(factors, shape), operands[0].required_strides)
        return contiguous
    if name == "broadcast_in_dim":
        return _broadcast_space(operands[0], eqn.params["broadcast_dimensions"], shape)
    if name == "transpose":
        axes = [operands[0].axes[axis] for axis in eqn.params["permutation"]]
        return IterationSpace.from_strided_axes(axes)
    if name == "tile":
        repeats = IterationSpace.from_shape(eqn.params["reps"]).axes
        pairs = zip(repeats, operands[0].axes, strict=True)
        return IterationSpace.from_strided_axes([outer + inner for outer, inner in pairs])
    if get_elementwise_cost(eqn) is not None:
        arrays = (operand for operand in operands if operand.factors)
        return _merge_spaces([_broadcast_space(x, range(len(shape)), shape) for x in arrays], shape)
    if is_short_concatenation(eqn) and len(set(map(get_shape, eqn.invars))) == 1:
        axis = get_concatenation_axis(eqn)
        axes = list(_merge_spaces(operands, get_shape(eqn.invars[0])).axes)
        if name == "stack":
            axes.insert(axis, ())
        axes[axis] = (len(operands), *axes[axis]) if is_select else (shape[axis],)
        return IterationSpace.from_strided_axes(axes)
    # Slices, padding and reversals keep the factors of the axes whose length is unchanged.
    axes = list(contiguous.axes)
    if operands and len(operands[0].axes) == len(shape):
        for axis, length in enumerate(get_shape(eqn.invars[0])):
            if length == shape[axis]:
                axes[axis] = operands[0].axes[axis]
    return IterationSpace.from_strided_axes(axes)


def _broadcast_space(
    operand: IterationSpace, result_axes: Sequence[int], shape: Shape
) -> IterationSpace:
    pairs = zip(result_axes, operand.axes, strict=True)
    operand_axes = {axis: factors for axis, factors in pairs if factors}
    contiguous_axes = enumerate(IterationSpace.from_shape(shape).axes)
    axes = tuple(operand_axes.get(axis, factors) for axis, factors in contiguous_axes)
    if IterationSpace(axes).factors == operand.factors:
        return IterationSpace(axes, operand.required_strides)
    if operand.required_strides:
        return IterationSpace.from_strided_axes(axes)
    return IterationSpace(axes, compute_broadcast_strides(shape, list(operand_axes)))


def _merge_spaces(spaces: Sequence[IterationSpace], shape: Shape) -> IterationSpace:
    """Combine spaces of one shape. An axis without a common refinement is not split."""
    axes = []
    for axis, unsplit in enumerate(IterationSpace.from_shape(shape).axes):
        factors = unsplit
        for space in spaces:
            factors = factors and refine_shapes(factors, space.axes[axis])
        axes.append(factors or unsplit)
    required = frozenset().union(*(space.required_strides for space in spaces))
    available = compute_strides(IterationSpace(tuple(axes)).factors)
    return IterationSpace(tuple(axes), required & available)
