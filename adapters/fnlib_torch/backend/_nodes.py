"""Helpers for reading and creating fx nodes."""

import functools
import operator
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fnlib.jaxprs import SourceLine, find_user_frame
from fnlib_torch._torch_internals import pytree

_FRAME_PATTERN = re.compile(r'File "(.*)", line (\d+), in (.*)')
_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def get_tensors(node: fx.Node) -> list[Tensor]:
    """Return the fake tensors in the traced value of `node`."""
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def add_call(graph: fx.Graph, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Append a call to `graph`, with arguments from which fx can generate valid code."""

    def to_argument(value: Any) -> Any:
        # fx would print a complex NaN as `nanj`, which is not a Python literal.
        is_complex = type(value) is complex
        return graph.call_function(complex, (value.real, value.imag)) if is_complex else value

    return graph.call_function(target, tuple(map(to_argument, args)), dict(kwargs))


def get_source_line(node: fx.Node) -> SourceLine | None:
    """Return the user's line. A backward node has the line of the operator it differentiates."""
    return _parse_stack_trace(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=1024)
def _parse_stack_trace(stack_trace: str) -> SourceLine | None:
    matches = reversed(_FRAME_PATTERN.findall(stack_trace))
    frames = [SourceLine(file, int(line), function) for file, line, function in matches]
    outside_torch = (frame for frame in frames if not frame.file.startswith(_TORCH_DIRECTORY))
    return find_user_frame(outside_torch) or find_user_frame(frames)
