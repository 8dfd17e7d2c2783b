"""Rules that list the axes along which an equation can be evaluated one slice at a time.

A rule yields pairs. The first item has, for each operand, the axis that is sliced, or None if every
slice reads the entire operand. The second item is the axis along which the results of the slices
are concatenated, or the name of the reduction that combines them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from fnlib.jaxprs import JaxprEqn
from fnlib.jaxprs.avals import get_shape

type Slicing = tuple[tuple[int | None, ...], int | str]
type AxisRule = Callable[[JaxprEqn], Iterable[Slicing]]


def map_elementwise(eqn: JaxprEqn, excluded_axes: Sequence[int] = ()) -> Iterator[Slicing]:
    """Map every axis that is not excluded. Scalars and axes of length 1 broadcast."""
    shapes = [get_shape(atom) for atom in eqn.invars]
    for axis, length in enumerate(_get_result_shape(eqn)):
        if axis not in excluded_axes:
            spans_axis = [len(shape) > axis and shape[axis] == length for shape in shapes]
            yield tuple(axis if spans else None for spans in spans_axis), axis


def map_equal_shapes(eqn: JaxprEqn) -> Iterable[Slicing]:
    """Map every axis if all operands and results have one shape."""
    shapes = {get_shape(atom) for atom in (*eqn.invars, *eqn.outvars)}
    return map_elementwise(eqn) if len(shapes) == 1 else ()


def map_other_axes(parameter: str) -> AxisRule:
    """Return the rule of a primitive that operates only along the axes in `parameter`."""
    return lambda eqn: map_elementwise(eqn, _get_axes(eqn, parameter))


def map_batch_axes(core_rank: int) -> AxisRule:
    """Return the rule of a primitive whose first operand has `core_rank` non-batch axes."""
    return lambda eqn: _map_leading_axes(eqn, len(_get_operand_shape(eqn)) - core_rank)


def map_common_axes(eqn: JaxprEqn) -> Iterator[Slicing]:
    """Map the leading axes of a primitive that appends or removes trailing axes."""
    rank = min(len(get_shape(atom)) for atom in (*eqn.invars, *eqn.outvars))
    return _map_leading_axes(eqn, rank)


def map_retained_axes(parameter: str, reduction: str | None = None) -> AxisRule:
    """Return the rule of a primitive that removes the axes in `parameter`, by `reduction`."""

    def apply_rule(eqn: JaxprEqn) -> Iterator[Slicing]:
        removed = _get_axes(eqn, parameter)
        retained = [axis for axis in range(len(_get_operand_shape(eqn))) if axis not in removed]
        for result_axis, axis in enumerate(retained):
            yield tuple(axis if get_shape(atom) else None for atom in eqn.invars), result_axis
        if reduction:
            yield from (((axis,), reduction) for axis in removed)

    return apply_rule


def map_unchanged_axes(eqn: JaxprEqn) -> Iterator[Slicing]:
    """Map the axes that a slice, update, pad, tile or windowed reduction leaves unchanged."""
    shapes = [shape for atom in (*eqn.invars, *eqn.outvars) if (shape := get_shape(atom))]
    lengths_by_axis = enumerate(zip(*shapes, strict=False))
    changed = [axis for axis, lengths in lengths_by_axis if len(set(lengths)) > 1]
    for name in ("padding_config", "padding"):
        changed += [axis for axis, widths in enumerate(eqn.params.get(name, ())) if any(widths)]
    for name in ("strides", "window_dimensions", "window_strides", "base_dilation"):
        changed += [axis for axis, step in enumerate(eqn.params.get(name) or ()) if step != 1]
    return map_elementwise(eqn, changed)


def map_stack(eqn: JaxprEqn) -> Iterator[Slicing]:
    for axis in range(len(_get_operand_shape(eqn))):
        yield (axis,) * len(eqn.invars), axis + (axis >= eqn.params["axis"])


def map_all_gather(eqn: JaxprEqn) -> Iterator[Slicing]:
    gathered_axis = eqn.params["all_gather_dimension"]
    if eqn.params["tiled"]:
        return map_elementwise(eqn, [gathered_axis])
    axes = range(len(_get_operand_shape(eqn)))
    return (((axis,), axis + (axis >= gathered_axis)) for axis in axes)


def map_collective(*parameters: str) -> AxisRule:
    """Return the rule of a collective that exchanges data along the axes in `parameters`."""

    def apply_rule(eqn: JaxprEqn) -> Iterable[Slicing]:
        if len(_get_operand_shape(eqn)) != len(_get_result_shape(eqn)):
            return ()
        return map_elementwise(eqn, [eqn.params[parameter] for parameter in parameters])

    return apply_rule


def map_transpose(eqn: JaxprEqn) -> Iterator[Slicing]:
    return (((axis,), result_axis) for result_axis, axis in enumerate(eqn.params["permutation"]))


def map_broadcast(eqn: JaxprEqn) -> Iterator[Slicing]:
    shape, result_axes = _get_operand_shape(eqn), eqn.params["broadcast_dimensions"]
    operand_axes = {result_axis: axis for axis, result_axis in enumerate(result_axes)}
    for result_axis, length in enumerate(eqn.params["shape"]):
        axis = operand_axes.get(result_axis)
        yield (axis if axis is not None and shape[axis] == length else None,), result_axis


def map_reshape(eqn: JaxprEqn) -> Iterator[Slicing]:
    """Map axes that have equally many elements before them and lengths with a common factor."""
    old, new = _get_operand_shape(eqn), eqn.params["new_sizes"]
    order = eqn.params["dimensions"] or range(len(old))
    axes_by_prefix = {
        math.prod(old[earlier] for earlier in order[:position]): axis
        for position, axis in enumerate(order)
        if old[axis] > 1
    }
    for result_axis, length in enumerate(new):
        axis = axes_by_prefix.get(math.prod(new[:result_axis]))
        if axis is not None and math.gcd(length, old[axis]) > 1:
            yield (axis,), result_axis


def map_dot_general(eqn: JaxprEqn) -> Iterator[Slicing]:
    (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    left, right = (range(len(get_shape(atom))) for atom in eqn.invars)
    retained = [
        *zip(left_batch, right_batch, strict=True),
        *((axis, None) for axis in left if axis not in (*left_summed, *left_batch)),
        *((None, axis) for axis in right if axis not in (*right_summed, *right_batch)),
    ]
    yield from ((axes, result_axis) for result_axis, axes in enumerate(retained))
    yield from ((axes, "sum") for axes in zip(left_summed, right_summed, strict=True))


def map_convolution(eqn: JaxprEqn) -> Iterator[Slicing]:
    numbers = eqn.params["dimension_numbers"]
    has_batch_groups = eqn.params["batch_group_count"] > 1
    has_feature_groups = eqn.params["feature_group_count"] > 1
    if not has_batch_groups:
        yield (numbers.lhs_spec[0], None), numbers.out_spec[0]
    if not has_batch_groups and not has_feature_groups:
        yield (None, numbers.rhs_spec[0]), numbers.out_spec[1]
    if not has_feature_groups:
        yield (numbers.lhs_spec[1], numbers.rhs_spec[1]), "sum"


def map_fft(eqn: JaxprEqn) -> Iterable[Slicing]:
    return map_batch_axes(len(eqn.params["fft_lengths"]))(eqn)


def map_triangular_solve(eqn: JaxprEqn) -> Iterator[Slicing]:
    rank = len(_get_operand_shape(eqn))
    yield from _map_leading_axes(eqn, rank - 2)
    if len(_get_result_shape(eqn)) == rank:
        right_hand_side_axis = rank - 1 if eqn.params["left_side"] else rank - 2
        yield (None, right_hand_side_axis), right_hand_side_axis


def map_gather(eqn: JaxprEqn) -> Iterator[Slicing]:
    matches = _match_window_axes(eqn, _get_result_shape(eqn))
    return (((axis, index_axis), result_axis) for axis, index_axis, result_axis in matches)


def map_scatter(reduction: str | None) -> AxisRule:
    """Return the rule of a scatter whose updates of one element combine by `reduction`."""

    def apply_rule(eqn: JaxprEqn) -> Iterator[Slicing]:
        for axes in _match_window_axes(eqn, get_shape(eqn.invars[2])):
            if axes[0] is not None:
                yield axes, axes[0]
            elif reduction:
                yield axes, reduction

    return apply_rule


def _match_window_axes(
    eqn: JaxprEqn, window_shape: Sequence[int]
) -> Iterator[tuple[int | None, int | None, int]]:
    """Yield matching axes of the operand, the indices and the gathered or scattered windows."""
    operand_shape = _get_operand_shape(eqn)
    window_axes, collapsed, indexed, operand_batch, index_batch = eqn.params["dimension_numbers"]
    operand_axes = dict(zip(index_batch, operand_batch, strict=True))
    outer_axes = [axis for axis in range(len(window_shape)) if axis not in window_axes]
    for index_axis, window_axis in enumerate(outer_axes):
        yield operand_axes.get(index_axis), index_axis, window_axis
    removed = (*collapsed, *operand_batch)
    inner_axes = [axis for axis in range(len(operand_shape)) if axis not in removed]
    for axis, window_axis in zip(inner_axes, window_axes, strict=True):
        if axis not in indexed and operand_shape[axis] == window_shape[window_axis]:
            yield axis, None, window_axis


def _map_leading_axes(eqn: JaxprEqn, count: int) -> Iterator[Slicing]:
    return (((axis,) * len(eqn.invars), axis) for axis in range(count))


def _get_axes(eqn: JaxprEqn, parameter: str) -> list[int]:
    axes, rank = eqn.params[parameter], len(_get_operand_shape(eqn))
    return [axis % rank for axis in (axes if isinstance(axes, Sequence) else [axes])]


def _get_operand_shape(eqn: JaxprEqn) -> tuple[int, ...]:
    return get_shape(eqn.invars[0])


def _get_result_shape(eqn: JaxprEqn) -> tuple[int, ...]:
    return get_shape(eqn.outvars[0])
