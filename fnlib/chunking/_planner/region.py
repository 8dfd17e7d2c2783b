"""A group of equations that one chunk loop evaluates slice by slice."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxtyping import Array

from fnlib.chunking._loop.blocks import Block, create_candidates
from fnlib.chunking._loop.job import Job, Strategy
from fnlib.chunking._planner.slicing import bind_sliced
from fnlib.jaxprs import JaxprEqn, Literal, Var, use_equation_context
from fnlib.jaxprs.avals import get_shape
from fnlib.jaxprs.liveness import get_nbytes
from fnlib.jaxprs.primitives import AxisMapping

type Value = tuple[Var, int | str | None]
"""A variable with its sliced axis, the reduction that completes it, or None if it is unsliced."""


class Node(NamedTuple):
    """The position of an equation in the program, and the mapping with which it is sliced."""

    position: int
    mapping: AxisMapping


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """One loop. An equation may occur in it with several mappings, and in other regions too.

    Attributes:
        eqns: All equations of the program.
        nodes: The equations of the loop, in program order.
        inputs: The values that the loop reads.
        outputs: The values that later steps need.
    """

    eqns: Sequence[JaxprEqn]
    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...] = ()

    @property
    def invars(self) -> list[Var]:
        return [var for var, _ in self.inputs]

    @property
    def outvars(self) -> list[Var]:
        return [var for var, _ in self.outputs]

    @functools.cached_property
    def values(self) -> list[Value]:
        """The results of all nodes."""
        return [value for node in self.nodes for value in get_results(self.eqns, node)]

    @functools.cached_property
    def length(self) -> int:
        """The number of slices into which the region can be split."""
        values = [*self.inputs, *self.values]
        lengths = (get_shape(var)[axis] for var, axis in values if isinstance(axis, int))
        return math.gcd(*lengths, *(getattr(node.mapping, "slice_count", 0) for node in self.nodes))

    @property
    def slice_bytes(self) -> int:
        """The size of the largest value in one slice."""
        return max(
            get_nbytes(var.aval) // (max(self.length, 1) if isinstance(axis, int) else 1)
            for var, axis in self.values
        )

    def find_largest_value(self) -> tuple[JaxprEqn, Value]:
        """Return the largest sliced value and the equation that computes it."""
        results = ((node, value) for node in self.nodes for value in get_results(self.eqns, node))
        node, value = max(
            results, key=lambda pair: (isinstance(pair[1][1], int), get_nbytes(pair[1][0].aval))
        )
        return self.eqns[node.position], value

    def to_job(self, strategy: Strategy) -> Job:
        """Return the region as a job for the chunk loop."""
        reductions = {i: axis for i, (_, axis) in enumerate(self.outputs) if isinstance(axis, str)}

        def get_grid_axes(values: Sequence[Value]) -> tuple[tuple[int | None], ...]:
            return tuple((axis if isinstance(axis, int) else None,) for _, axis in values)

        return Job(
            self._evaluate_block,
            (self.length,),
            tuple(create_candidates((self.length,), None, prefer_divisors=bool(reductions))),
            tuple(var.aval for var in self.invars),
            get_grid_axes(self.inputs),
            get_grid_axes(self.outputs),
            strategy,
            maskable_operands=None if reductions else frozenset(),
            reductions=reductions,
        )

    def _evaluate_block(self, block: Block, *chunks: Array) -> list[Array]:
        env = dict(zip(self.inputs, chunks, strict=True))
        for node in self.nodes:
            eqn = self.eqns[node.position]
            operands = [
                atom.val if isinstance(atom, Literal) else env[atom, axis]
                for atom, axis in zip(eqn.invars, node.mapping.inputs, strict=True)
            ]
            with use_equation_context(eqn):
                results = bind_sliced(
                    eqn, node.mapping, operands, lambda length: length // self.length * block[0]
                )
            env.update(zip(get_results(self.eqns, node), results, strict=True))
        return [env[output] for output in self.outputs]


def get_results(eqns: Sequence[JaxprEqn], node: Node) -> list[Value]:
    """Return the values that `node` computes."""
    return list(zip(eqns[node.position].outvars, node.mapping.outputs, strict=True))
