"""Partition a jaxpr into the loops that XLA is expected to generate for it."""

import collections
import dataclasses
from collections.abc import Collection, Iterator

from fnlib.jaxprs import ClosedJaxpr, JaxprEqn, Var
from fnlib.jaxprs.avals import get_size
from fnlib.jaxprs.primitives import fuses_operands, is_loop_fusible

# Loops overlap, because XLA duplicates cheap operations. This limit keeps the analysis linear.
_MAX_EQUATIONS_PER_LOOP = 256


@dataclasses.dataclass(frozen=True)
class FusedLoop:
    """A value, and the equations that compute it without materializing intermediates.

    Attributes:
        root: The value.
        eqns: The equations, in program order.
        is_materialized: Whether XLA writes `root` to memory anyway, so that a boundary is free.
    """

    root: Var
    eqns: list[JaxprEqn]
    is_materialized: bool


def find_loops(jaxpr: ClosedJaxpr) -> Iterator[FusedLoop]:
    """Yield a loop for each elementwise result that is an output or feeds another operation."""
    eqns = jaxpr.eqns
    producer_indices = {
        var: index for index, eqn in enumerate(eqns) if is_loop_fusible(eqn) for var in eqn.outvars
    }
    use_counts = collections.Counter(var for eqn in eqns for var in get_operands(eqn))
    roots: dict[Var, bool] = {}  # Maps each root to whether it is materialized.
    for eqn in eqns:
        if not is_loop_fusible(eqn):
            operands = (var for var in get_operands(eqn) if var in producer_indices)
            roots |= {var: use_counts[var] > 1 or not fuses_operands(eqn) for var in operands}
    roots |= {v: True for v in jaxpr.outvars if isinstance(v, Var) and v in producer_indices}
    roots |= dict.fromkeys(_find_shared_combinations(jaxpr, set(roots)), True)

    pending = list(roots)
    for root in pending:
        members = {producer_indices[root]}
        queue = [producer_indices[root]]
        for index in queue:
            for var in get_operands(eqns[index]):
                if var not in producer_indices or producer_indices[var] in members:
                    continue
                # XLA recomputes a broadcast value even if another consumer materializes it.
                if var in roots and not _is_broadcastable(var, root):
                    continue
                if len(members) < _MAX_EQUATIONS_PER_LOOP:
                    members.add(producer_indices[var])
                    queue.append(producer_indices[var])
                elif var not in roots:
                    roots[var] = False
                    pending.append(var)
        yield FusedLoop(root, [eqns[index] for index in sorted(members)], roots[root])


def get_operands(eqn: JaxprEqn) -> list[Var]:
    """Return the distinct variables that `eqn` reads."""
    return list(dict.fromkeys(var for var in eqn.invars if isinstance(var, Var)))


def _find_shared_combinations(jaxpr: ClosedJaxpr, roots: Collection[Var]) -> Iterator[Var]:
    """Yield values that combine full-size arrays and feed several loops, like a residual stream.

    Recomputing such a value reads more bytes than storing it, and more with every layer.
    """
    consuming_roots: dict[Var, set[Var]] = collections.defaultdict(set)
    for eqn in filter(is_loop_fusible, reversed(jaxpr.eqns)):
        full_size_count = sum(get_size(v) == get_size(eqn.outvars[0]) for v in get_operands(eqn))
        for output in eqn.outvars:
            if output in roots:
                consuming_roots[output] = {output}
            elif len(consuming_roots[output]) > 1 and full_size_count > 1:
                consuming_roots[output] = {output}
                yield output
            for var in get_operands(eqn):
                if len(consuming_roots[var]) < 2:
                    consuming_roots[var] |= consuming_roots[output]


def _is_broadcastable(var: Var, root: Var) -> bool:
    return get_size(var) != get_size(root) and get_size(root) % get_size(var) == 0
