"""Region graphs that assume no spatial layout of the variables."""

import math
import reprlib
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from fnlib._common import check_integer
from fnlib.circuits._graphs.arguments import to_data_shape
from fnlib.circuits._graphs.regions import Region, RegionGraph, check_edge_count


def random_tree(
    variables: int | Sequence[int],
    *,
    repetitions: int = 1,
    depth: int | None = None,
    key: PRNGKeyArray,
) -> RegionGraph:
    """Create balanced binary trees over permuted variables (Peharz et al., 2020).

    Args:
        variables: The number of variables, or the shape of one data point.
        repetitions: The number of trees. Each has its own input distributions.
        depth: The maximum number of splits above a leaf. By default, leaves have one variable.
        key: Seeds the permutations.

    Returns:
        A region graph whose root has one partition per tree.

    Raises:
        ValueError: If a count is not positive, or the graph exceeds the edge limit.
    """
    shape = to_data_shape(variables)
    variable_count = math.prod(shape)
    repetitions = check_integer("repetitions", repetitions)
    depth = variable_count if depth is None else check_integer("depth", depth)
    leaf_count = min(variable_count, 2 ** min(depth, variable_count.bit_length()))
    check_edge_count(repetitions * (variable_count + 2 * leaf_count - 2))
    regions: list[Region] = []

    def add_halves(scope: list[int], depth: int) -> tuple[int, ...]:
        halves = scope[: len(scope) // 2], scope[len(scope) // 2 :]
        return tuple(add_subtree(half, depth - 1) for half in halves if half)

    def add_subtree(scope: list[int], depth: int) -> int:
        is_leaf = depth == 0 or len(scope) == 1
        regions.append(Region(tuple(scope)) if is_leaf else Region((), (add_halves(scope, depth),)))
        return len(regions) - 1

    partitions = tuple(
        add_halves(jax.random.permutation(tree_key, variable_count).tolist(), depth)
        for tree_key in jax.random.split(key, repetitions)
    )
    return RegionGraph(shape, (*regions, Region(partitions=partitions)))


def linear_tree(
    variables: int | Sequence[int], *, order: Sequence[int] | None = None
) -> RegionGraph:
    """Create a chain in which each region adds one variable to the previous region.

    Args:
        variables: The number of variables, or the shape of one data point.
        order: A permutation of the variables. The default is 0, 1, 2, ...

    Returns:
        A region graph with one partition per region.

    Raises:
        ValueError: If `order` is not a permutation, or the graph exceeds the edge limit.
    """
    shape = to_data_shape(variables)
    variable_count = math.prod(shape)
    check_edge_count(3 * variable_count - 2)
    order = range(variable_count) if order is None else np.asarray(order).tolist()
    if sorted(order) != list(range(variable_count)):
        raise ValueError(
            f"order must contain each of 0 to {variable_count - 1} once, got {reprlib.repr(order)}."
        )
    regions = [Region((order[0],))]
    for variable in order[1:]:
        previous = len(regions) - 1
        regions += [Region((variable,)), Region(partitions=((previous, previous + 1),))]
    return RegionGraph(shape, tuple(regions))
