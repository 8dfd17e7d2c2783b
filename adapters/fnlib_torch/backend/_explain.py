"""Report how the backend runs a model."""

import collections
import dataclasses
import os
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fnlib.fusion import Kernel, Report
from fnlib.tuning import Choice
from fnlib_torch.backend._dry_run import dry_run
from fnlib_torch.backend._placement import Fallback
from fnlib_torch.backend._program import Program
from fnlib_torch.backend._tuning.segments import TORCH

_NO_GRAPH = "No graph of the fnlib backend ran. With `fullgraph=True`, torch.compile reports why."


@dataclasses.dataclass(frozen=True)
class Graph:
    """One graph that Dynamo captured, or its backward pass.

    Attributes:
        kind: `"inference"`, `"forward"` or `"backward"`.
        fallbacks: The operators that are not lowered.
        reports: The kernels of each XLA program, in execution order.
        choices: For each XLA program, whether it runs (`"XLA"`) or torch's operators run in its
            place (`"torch"`), and why.
    """

    kind: str
    fallbacks: tuple[Fallback, ...]
    reports: tuple[Report, ...]
    choices: tuple[Choice, ...]

    def __str__(self) -> str:
        programs = _format_count(len(self.reports), "XLA program")
        fallbacks = _format_count(len(self.fallbacks), "operator")
        title = f"{self.kind} graph: {programs}, {fallbacks} in torch"
        return "\n".join([title, *self._format_details()])

    def _format_details(self) -> Iterator[str]:
        for fallback, count in collections.Counter(self.fallbacks).items():
            line = fallback.line
            location = f" at {os.path.basename(line.file)}:{line.line}" if line else ""
            yield f"  {fallback.op}{f' x{count}' * (count > 1)}{location}: {fallback.reason}"
        for report, count in collections.Counter(self.reports).items():
            index = self.reports.index(report)
            choice = self.choices[index]
            repeats = f" (runs {count} times)" * (count > 1)
            replacement = f" replaced by torch, {choice.reason}" * (choice.value == TORCH)
            yield f"\n  program {index + 1}{repeats}:{replacement}"
            yield textwrap.indent(str(report), "    ")


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The graphs that one call ran, in order. `print` shows them as a report."""

    graphs: tuple[Graph, ...]

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return tuple(fallback for graph in self.graphs for fallback in graph.fallbacks)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        reports = (report for graph in self.graphs for report in graph.reports)
        return tuple(kernel for report in reports for kernel in report.kernels)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.graphs)) or _NO_GRAPH


def explain(
    model: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Explanation:
    """Run `model(*args, **kwargs)` under the backend, and report its kernels and fallbacks.

    If the result requires gradients, the backward pass is run and reported too. Gradients, inputs,
    buffers and the random state are left unchanged. Symbolic sizes are specialized for `args`.

    Args:
        model: A module or a function, or the result of `torch.compile`, which keeps its options.
        *args: The positional arguments of `model`.
        options: The backend's options, for a model that is not compiled yet.
        **kwargs: The keyword arguments of `model`.

    Returns:
        The graphs that ran.

    Raises:
        TypeError: If `model` is not callable.
        ValueError: If `options` is invalid, or is given for a compiled model.

    Example:
        >>> import torch
        >>> explanation = explain(lambda x: x.exp() + 1, torch.ones(8))
        >>> len(explanation.kernels), explanation.fallbacks
        (1, ())
    """
    programs: dict[Program, None] = {}

    def record_program(runnable: Any, _: Sequence[Any]) -> None:
        if isinstance(runnable, Program):
            programs[runnable] = None

    dry_run(model, args, kwargs, options, record_program)
    return Explanation(tuple(map(_describe_program, programs)))


def _describe_program(program: Program) -> Graph:
    segments = program.segments
    reports = {x: Report.from_hlo(x.executable.compiled.as_text() or "") for x in set(segments)}
    return Graph(
        program.kind,
        tuple(program.fallbacks),
        tuple(reports[segment] for segment in segments),
        tuple(program.replacement or segment.choice for segment in segments if segment.choice),
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
