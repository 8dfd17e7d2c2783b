"""Partition a program into loops, so that few large values are materialized.

The scheduler proceeds from the outputs to the inputs. `_pending` has the variables that later steps
need materialized. An equation that reads no large value is a step of its own. Any other equation is
the root of a region, which grows backward along one axis as far as that axis can be followed. The
region's inputs then become pending. A large value that two regions need is computed in both, unless
it is expensive and fits in memory.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence

from fnlib.chunking._planner.region import Node, Region, Value, get_results
from fnlib.chunking._planner.slicing import find_all_mappings
from fnlib.jaxprs import ClosedJaxpr, JaxprEqn, Var
from fnlib.jaxprs.liveness import compute_live_bytes, get_nbytes
from fnlib.jaxprs.primitives import AxisMapping, Category, get_properties
from fnlib.tuning import current_platform

type Step = JaxprEqn | Region

MIN_SPLIT_BYTES = 1024
_MAX_RECOMPUTATION_FACTOR = 4
_MAX_MATERIALIZATION_FACTOR = 4


def find_schedule(
    program: ClosedJaxpr, budget: int, target: int, refinement: int = 1
) -> list[Step]:
    """Return the steps with the least recomputation that fit `target`, or else the smallest.

    `refinement` divides the size above which values are split.
    """
    threshold = max(
        MIN_SPLIT_BYTES, min(budget // (8 * refinement), current_platform().chunk_bytes)
    )
    max_work = _MAX_RECOMPUTATION_FACTOR * _count_expensive(program.eqns)
    mappings, schedules = find_all_mappings(program.eqns), []
    for divisor, retained_bytes in itertools.product(
        (1, 16), (budget, budget // 4, budget // 16, 0)
    ):
        large_bytes = max(MIN_SPLIT_BYTES, threshold // divisor)
        steps = _Scheduler(program, mappings, large_bytes, retained_bytes).schedule()
        if schedules and _count_expensive(steps) > max_work:
            continue
        if compute_materialized_bytes(steps) + threshold <= target:
            return steps
        schedules.append(steps)
    return min(schedules, key=compute_materialized_bytes)


def compute_materialized_bytes(steps: Sequence[Step]) -> int:
    """Return the peak bytes of the values that are live between `steps`."""
    return max(compute_live_bytes(steps), default=0)


def _is_expensive(eqn: JaxprEqn) -> bool:
    return get_properties(eqn).category is Category.KERNEL or eqn.primitive.name == "scan"


def _count_expensive(steps: Iterable[Step]) -> int:
    return sum(
        _count_expensive(step.eqns[node.position] for node in step.nodes)
        if isinstance(step, Region)
        else _is_expensive(step)
        for step in steps
    )


def _sum_bytes(variables: Iterable[Var]) -> int:
    return sum(get_nbytes(var.aval) for var in variables)


class _Scheduler:
    """Splits values above `large_bytes`, and may retain those of up to `retained_bytes`.

    A set of equations is an integer with one bit for each position in the program.
    """

    def __init__(
        self,
        program: ClosedJaxpr,
        mappings: Sequence[Sequence[AxisMapping]],
        large_bytes: int,
        retained_bytes: int,
    ) -> None:
        self._eqns, self._mappings = program.eqns, mappings
        self._large_bytes, self._retained_bytes = large_bytes, retained_bytes
        self._positions = {var: i for i, eqn in enumerate(self._eqns) for var in eqn.outvars}
        self._pending = set(self._filter_computed(program.outvars))
        self._effects = {position for position, eqn in enumerate(self._eqns) if eqn.effects}
        self._ancestors: list[int] = []
        self._sliced_producers: dict[Value, Node] = {}
        previous_effect = []
        for position, eqn in enumerate(self._eqns):
            parents = [self._positions[var] for var in self._filter_computed(eqn.invars)]
            if eqn.effects:
                parents, previous_effect = parents + previous_effect, [position]
            self._ancestors.append(self._add_ancestors(parents))
            for node in (Node(position, mapping) for mapping in mappings[position]):
                if self._is_worth_splitting(node):
                    sliced = [v for v in get_results(self._eqns, node) if isinstance(v[1], int)]
                    self._sliced_producers.update(dict.fromkeys(sliced, node))

    def schedule(self) -> list[Step]:
        steps: list[Step] = []
        while waiting := {self._positions[var] for var in self._pending} | self._effects:
            blocked = functools.reduce(operator.or_, (self._ancestors[i] for i in waiting))
            ready = sorted((i for i in waiting if not blocked >> i & 1), reverse=True)
            # Unsliced steps come first, so that all readers of a large value become ready together.
            unsliced = next(
                (position for position in ready if not self._find_roots(position)), None
            )
            step = None if unsliced is not None else self._select_region(ready)
            if step is None:
                position = ready[0] if unsliced is None else unsliced
                self._effects.discard(position)
                step = self._eqns[position]
            self._pending -= set(step.outvars)
            self._pending |= set(self._filter_computed(step.invars))
            steps.append(step)
        return steps[::-1]

    def _is_worth_splitting(self, node: Node) -> bool:
        """Return whether `node` involves a large value and reads no larger one unsliced."""
        results, operands = self._eqns[node.position].outvars, list(self._get_operands(node))
        unsliced = self._filter_computed(var for var, axis in operands if axis is None)
        limit = max(self._large_bytes, _sum_bytes(results))
        if any(get_nbytes(var.aval) > limit for var in unsliced):
            return False
        reads_sliced_value = any(value in self._sliced_producers for value in operands)
        return reads_sliced_value or any(map(self._is_large, results))

    def _find_roots(self, position: int) -> list[Node]:
        """Return the nodes with which the equation at `position` could be a region's root."""
        operands = self._filter_computed(self._eqns[position].invars)
        if not any(self._is_large(var) and var not in self._pending for var in operands):
            return []
        return [Node(position, mapping) for mapping in self._mappings[position]]

    def _select_region(self, ready: Sequence[int]) -> Region | None:
        """Return the cheapest region with the root `ready[0]` and others that share its work."""
        roots = [root for root in self._find_roots(ready[0]) if self._is_useful(self._grow([root]))]
        regions = (self._merge_roots(root, ready[1:]) for root in roots)
        best = min(filter(self._is_useful, regions), key=self._compute_cost, default=None)
        # A transpose may hide the axis over which its operand is summed, which is a better root.
        operand_bytes = _sum_bytes(self._filter_computed(self._eqns[ready[0]].invars))
        limit = _MAX_MATERIALIZATION_FACTOR * operand_bytes
        return best if best and self._compute_input_bytes(best, ()) <= limit else None

    def _merge_roots(self, root: Node, positions: Sequence[int]) -> Region:
        roots, region = [root], self._grow([root])
        for position in positions:
            large_values = {value for value in region.values if self._is_large(value[0])}
            separate = {node: self._grow([node]) for node in self._find_roots(position)}
            costs = {n: self._compute_input_bytes(r, region.invars) for n, r in separate.items()}
            for node, other in separate.items():
                if large_values.isdisjoint(other.values) or costs[node] > min(costs.values()):
                    continue
                merged = self._grow([*roots, node])
                if merged.length == region.length:
                    roots, region = [*roots, node], merged
                    break
        return self._trim_region(roots)

    def _grow(self, roots: Sequence[Node], stops: Collection[Var] = ()) -> Region:
        """Return the region that computes `roots` from `stops` and the large pending values."""
        nodes, inputs, queue = dict.fromkeys(roots), {}, list(roots)
        for node in queue:
            for value in self._get_operands(node):
                producer = self._sliced_producers.get(value)
                if producer is None or self._is_retained(value[0], stops):
                    inputs[value] = None
                elif producer not in nodes:
                    nodes[producer] = None
                    queue.append(producer)
        return Region(self._eqns, tuple(sorted(nodes, key=lambda n: n.position)), tuple(inputs))

    def _trim_region(self, roots: Sequence[Node]) -> Region:
        """Return the region of `roots` without the values that earlier steps should provide."""
        stops: set[Var] = set()
        while True:
            region = self._grow(roots, stops)
            inside = {node.position for node in region.nodes}
            outside = {self._positions[var] for var in self._pending} - inside | self._effects
            outside |= {self._positions[var] for var in self._filter_computed(region.invars)}
            earlier, stop_count = self._add_ancestors(outside), len(stops)
            for var in sorted(
                self._find_duplicates(region, earlier), key=self._positions.__getitem__
            ):
                if not self._is_large(var) or self._is_expensive_to_recompute(var, stops):
                    stops.add(var)
            if len(stops) == stop_count:
                break
        outputs = {
            var: axis
            for var, axis in region.values
            if var in self._pending and not earlier >> self._positions[var] & 1
        }
        return dataclasses.replace(region, outputs=tuple(outputs.items()))

    def _find_duplicates(self, region: Region, earlier: int) -> set[Var]:
        """Return the last retainable values in `region` that the `earlier` steps also compute."""
        inputs, duplicates, oversized = set(region.inputs), set(), set()
        for node in reversed(region.nodes):
            if not earlier >> node.position & 1 or node.position in oversized:
                for var, axis in self._get_operands(node):
                    if (var, axis) not in inputs and earlier >> self._positions[var] & 1:
                        if get_nbytes(var.aval) <= max(self._retained_bytes, self._large_bytes):
                            duplicates.add(var)
                        else:
                            oversized.add(self._positions[var])
        return duplicates

    def _is_expensive_to_recompute(self, var: Var, stops: Collection[Var]) -> bool:
        """Return whether computing `var` from materialized values needs an expensive equation."""
        queue, visited = [var], {var}
        for result in queue:
            eqn = self._eqns[self._positions[result]]
            if _is_expensive(eqn):
                return True
            for operand in set(self._filter_computed(eqn.invars)) - visited:
                if self._is_large(operand) and not self._is_retained(operand, stops):
                    visited.add(operand)
                    if self._mappings[self._positions[operand]]:
                        queue.append(operand)
        return False

    def _is_useful(self, region: Region) -> bool:
        """Return whether `region` can be split, and thereby avoids materializing a large value."""
        materialized = {*region.invars, *self._pending}
        return region.length > 1 and any(
            self._is_large(var) and var not in materialized for var, _ in region.values
        )

    def _compute_cost(self, region: Region) -> tuple[int, int, int]:
        """Rank by memory, then by the size of reduced results, then by strided accesses."""
        memory = self._compute_input_bytes(region, ()) + max(region.slice_bytes, self._large_bytes)
        # Splitting across a softmax takes several passes, so prefer one pass if memory allows.
        inputs = self._filter_computed(region.invars)
        earlier = self._add_ancestors(self._positions[var] for var in inputs)
        repeated = (self._eqns[position] for position, _ in region.nodes if earlier >> position & 1)
        memory += self._retained_bytes if _count_expensive(repeated) else 0
        reduced = _sum_bytes(var for var, axis in region.outputs if isinstance(axis, str))
        strided = _sum_bytes(var for var, axis in [*region.inputs, *region.outputs] if axis != 0)
        return memory, reduced, strided

    def _compute_input_bytes(self, region: Region, available: Collection[Var]) -> int:
        """Return the bytes of the large values that only `region` would need materialized."""
        inputs = set(self._filter_computed(region.invars)) - self._pending - set(available)
        return _sum_bytes(filter(self._is_large, inputs))

    def _get_operands(self, node: Node) -> Iterator[Value]:
        pairs = zip(self._eqns[node.position].invars, node.mapping.inputs, strict=True)
        return ((atom, axis) for atom, axis in pairs if isinstance(atom, Var))

    def _filter_computed(self, atoms: Iterable[object]) -> list[Var]:
        return [atom for atom in atoms if isinstance(atom, Var) and atom in self._positions]

    def _is_retained(self, var: Var, stops: Collection[Var]) -> bool:
        return var in stops or (var in self._pending and self._is_large(var))

    def _is_large(self, var: Var) -> bool:
        return get_nbytes(var.aval) > self._large_bytes

    def _add_ancestors(self, positions: Iterable[int]) -> int:
        return functools.reduce(operator.or_, (self._ancestors[i] | 1 << i for i in positions), 0)
