"""The description of a plan that users see."""

import dataclasses
import textwrap

from fnlib.jaxprs import ClosedJaxpr
from fnlib.tuning import format_bytes


@dataclasses.dataclass(frozen=True)
class Loop:
    """Describe one loop of a `Plan`.

    Attributes:
        where: The largest value in the loop, and the source line that computes it.
        axis: The axis of that value that is split. None for a loop or branch of the function
            itself, such as a `scan`, whose body has the loops in `inner`.
        length: The number of slices along that axis.
        size: The number of slices in one chunk.
        reason: Why that size was selected.
        inner: The loops inside this one.
    """

    where: str
    axis: int | None
    length: int
    size: int
    reason: str
    inner: tuple["Loop", ...] = ()

    def __str__(self) -> str:
        text = self.where
        if self.axis is not None:
            text += f"\n  split along axis {self.axis}, {self.size} of {self.length} at a time: "
            text += self.reason
        return "\n".join([text, *(textwrap.indent(str(loop), "    ") for loop in self.inner)])


@dataclasses.dataclass(frozen=True)
class Plan:
    """Describe how `autochunk` runs a function.

    Attributes:
        budget: The budget in bytes.
        memory_before: The bytes of working memory without chunking.
        memory: The bytes of working memory with this plan.
        loops: The outermost loops, in program order.
        program: The planned jaxpr.
    """

    budget: int
    memory_before: int
    memory: int
    loops: tuple[Loop, ...]
    program: ClosedJaxpr = dataclasses.field(repr=False)

    def __str__(self) -> str:
        before, after, budget = map(format_bytes, (self.memory_before, self.memory, self.budget))
        if not self.loops:
            return f"No loops are needed: working memory is {after}, within the budget of {budget}."
        summary = f"Working memory goes from {before} to {after}, within the budget of {budget}."
        return "\n".join([summary, *map(str, self.loops)])
