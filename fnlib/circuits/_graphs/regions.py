"""The region graph type, and its smoothness and decomposability checks."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fnlib._common import check_integer
from fnlib.circuits._graphs.arguments import to_data_shape

MAX_EDGE_COUNT = 2_000_000

# A set of variables as (offset, bit mask), which stays small for contiguous ranges.
type _BitSet = tuple[int, int]


class Region(NamedTuple):
    """A node of a `RegionGraph`. Exactly one of its fields is non-empty.

    Attributes:
        variables: The variables of a leaf.
        partitions: The partitions of an inner region, each a tuple of indices of earlier regions.
    """

    variables: tuple[int, ...] = ()
    partitions: tuple[tuple[int, ...], ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class RegionGraph:
    """A hierarchical partition of the variables, which determines a circuit's structure.

    Attributes:
        shape: The shape of one data point. Its entries are the variables, in row-major order.
        regions: The regions in bottom-up order, with the root last.

    Raises:
        ValueError: If the graph is not smooth (all partitions of a region cover the same
            variables) or not decomposable (the parts of a partition are disjoint).
    """

    shape: tuple[int, ...]
    regions: tuple[Region, ...]

    def __post_init__(self) -> None:
        regions = tuple(map(_canonicalize_region, self.regions))
        object.__setattr__(self, "shape", to_data_shape(self.shape))
        object.__setattr__(self, "regions", regions)
        check_edge_count(
            sum(len(variables) + sum(map(len, partitions)) for variables, partitions in regions)
        )
        _check_edges(regions, self.variables)
        _check_scopes(regions, self.variables)

    @property
    def variables(self) -> int:
        """The number of variables."""
        return math.prod(self.shape)

    def scope(self, region: int) -> tuple[int, ...]:
        """Return the variables of the region with index `region`, in increasing order."""
        scope: list[int] = []
        stack = [region]
        while stack:
            variables, partitions = self.regions[stack.pop()]
            scope += variables
            stack += partitions[0] if partitions else ()
        return tuple(sorted(scope))

    def __repr__(self) -> str:
        partition_count = sum(len(region.partitions) for region in self.regions)
        counts = f"{len(self.regions)} regions, {partition_count} partitions"
        return f"RegionGraph(shape={self.shape}, {counts})"


def region_graph(
    partitions: Mapping[Iterable[int], Iterable[Iterable[Iterable[int]]]],
    shape: int | Sequence[int] | None = None,
) -> RegionGraph:
    """Create a region graph from the partitions of each set of variables.

    >>> region_graph({(0, 1, 2): [[(0,), (1, 2)], [(0, 1), (2,)]], (0, 1): [[(0,), (1,)]]})
    RegionGraph(shape=(3,), 6 regions, 3 partitions)

    Args:
        partitions: Maps each inner region's variables to its partitions, each a list of parts. A
            part that is not a key is a leaf, and the largest key is the root.
        shape: The shape of one data point. The default is a flat row.

    Returns:
        A region graph with one region per distinct set of variables.

    Raises:
        ValueError: If a partition's parts overlap or do not cover its region, or a key is unused.
    """
    by_scope: dict[frozenset[int], list[list[frozenset[int]]]] = collections.defaultdict(list)
    for variables, alternatives in partitions.items():
        scope = frozenset(variables)
        for partition in alternatives:
            parts = [frozenset(part) for part in partition]
            _check_partition(scope, parts)
            by_scope[scope].append(parts)
    if not by_scope:
        raise ValueError(f"partitions must contain at least one partition, got {partitions!r}.")
    used = {part for alternatives in by_scope.values() for parts in alternatives for part in parts}
    scopes = sorted(used | by_scope.keys(), key=lambda scope: (len(scope), sorted(scope)))
    if unused := [scope for scope in scopes[:-1] if scope not in used]:
        raise ValueError(
            f"Region {format_scope(unused[0])} is not the root, and no partition uses it."
        )
    indices = {scope: index for index, scope in enumerate(scopes)}
    regions = [
        Region(
            partitions=tuple(tuple(indices[part] for part in parts) for parts in by_scope[scope])
        )
        if scope in by_scope
        else Region(variables=tuple(sorted(scope)))
        for scope in scopes
    ]
    return RegionGraph(to_data_shape(len(scopes[-1]) if shape is None else shape), tuple(regions))


def check_edge_count(edge_count: int) -> None:
    """Raise ValueError above the size limit. Constructors call this before they allocate."""
    if edge_count > MAX_EDGE_COUNT:
        raise ValueError(
            f"This region graph would have at least {edge_count:,} edges, but the limit is "
            f"{MAX_EDGE_COUNT:,}. Use fewer variables or repetitions, or a larger delta."
        )


def format_scope(variables: Iterable[int]) -> str:
    names = [str(variable) for variable in sorted(variables)]
    return "{" + ", ".join(names if len(names) <= 8 else [*names[:6], "...", names[-1]]) + "}"


def _canonicalize_region(region: Region) -> Region:
    variables, partitions = region
    return Region(
        tuple(check_integer("A variable", variable, 0) for variable in variables),
        tuple(tuple(check_integer("A part", part, 0) for part in parts) for parts in partitions),
    )


def _check_partition(scope: frozenset[int], parts: Sequence[frozenset[int]]) -> None:
    if len(parts) < 2 or not all(parts):
        raise ValueError(
            f"A partition of {format_scope(scope)} must have two or more non-empty parts, got "
            f"[{', '.join(map(format_scope, parts))}]."
        )
    counts = collections.Counter(variable for part in parts for variable in part)
    if shared := [variable for variable, count in counts.items() if count > 1]:
        raise ValueError(
            f"Not decomposable: parts of {format_scope(scope)} share {format_scope(shared)}."
        )
    if counts.keys() != scope:
        raise ValueError(
            f"Not smooth: a partition of {format_scope(scope)} covers {format_scope(counts)}."
        )


def _check_edges(regions: Sequence[Region], variable_count: int) -> None:
    if not regions:
        raise ValueError("regions must contain at least one region.")
    unused = set(range(len(regions) - 1))
    for index, (variables, partitions) in enumerate(regions):
        if bool(variables) == bool(partitions):
            raise ValueError(f"Region {index} must have either variables or partitions.")
        if variables and max(variables) >= variable_count:
            raise ValueError(f"Variable {max(variables)} is outside 0 to {variable_count - 1}.")
        if len(set(variables)) != len(variables):
            raise ValueError(f"Not decomposable: region {index} lists a variable twice.")
        for parts in partitions:
            if not parts or max(parts) >= index:
                raise ValueError(
                    f"Region {index} must be split into regions that come before it, got {parts}."
                )
            unused.difference_update(parts)
    if unused:
        raise ValueError(f"Region {min(unused)} is not the root, and no partition uses it.")


def _check_scopes(regions: Sequence[Region], variable_count: int) -> None:
    # Each scope is deleted after its last use, so that a chain needs linear memory.
    remaining_uses = collections.Counter(
        part for region in regions for parts in region.partitions for part in parts
    )
    scopes: dict[int, _BitSet] = {}

    def consume_scope(part: int) -> _BitSet:
        remaining_uses[part] -= 1
        return scopes[part] if remaining_uses[part] else scopes.pop(part)

    for index, (variables, partitions) in enumerate(regions):
        part_scopes = [list(map(consume_scope, parts)) for parts in partitions]
        part_scopes = part_scopes or [[(variable, 1) for variable in variables]]
        scopes[index], *others = {_join_disjoint(index, parts) for parts in part_scopes}
        if others:
            raise ValueError(f"Not smooth: region {index}'s partitions cover different variables.")
    if (covered_count := scopes[len(regions) - 1][1].bit_count()) != variable_count:
        raise ValueError(f"The root covers {covered_count} of the {variable_count} variables.")


def _join_disjoint(region_index: int, parts: Sequence[_BitSet]) -> _BitSet:
    min_offset, union = min(offset for offset, _ in parts), 0
    for offset, bits in parts:
        bits <<= offset - min_offset
        if shared := union & bits:
            variable = min_offset + shared.bit_length() - 1
            raise ValueError(
                f"Not decomposable: parts of region {region_index} share variable {variable}."
            )
        union |= bits
    return min_offset, union
