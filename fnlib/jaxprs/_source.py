"""Find the line of user code that created an equation or an HLO instruction."""

import contextlib
import dataclasses
import functools
import linecache
import os
import sysconfig
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from fnlib.jaxprs._jax_internals import xla_client

_FRAMEWORK_PREFIXES = (
    os.path.dirname(jax.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen ",
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_DIRECTORIES = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


@dataclasses.dataclass(frozen=True, order=True)
class SourceLine:
    """A location in a Python file."""

    file: str
    line: int
    function: str = ""

    @property
    def text(self) -> str:
        """The stripped source text, which is empty if the file cannot be read."""
        return linecache.getline(self.file, self.line).strip()

    def is_at(self, location: str) -> bool:
        """Return whether `location`, such as `"model.py:12"`, is this line and a path suffix."""
        file, _, number = location.rpartition(":")
        parts = PurePath(file).parts
        return number == str(self.line) and PurePath(self.file).parts[-len(parts) :] == parts

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


_TRANSLATOR = SourceLine("<translator>", 1)
"""Terminates the stack of a translated line. Outer frames belong to the translator."""


def find_user_frame(frames: Iterable[SourceLine]) -> SourceLine | None:
    """Return the user's frame in a stack that is listed innermost first.

    That is the first frame outside installed packages, or else the first outside JAX and fnlib.
    """
    fallback = None
    for frame in frames:
        if frame.file == _TRANSLATOR.file:
            break
        if frame.file.startswith(_FRAMEWORK_PREFIXES):
            continue
        if any(part in frame.file for part in _PACKAGE_DIRECTORIES):
            fallback = fallback or frame
        elif not frame.file.startswith(_STANDARD_LIBRARY):
            return frame
    return fallback


def get_source_line(eqn: JaxprEqn, parents: Sequence[JaxprEqn] = ()) -> SourceLine | None:
    """Return the line of user code that created `eqn`.

    An equation inside a library's `jit` has no line of its own, so pass the `parents` from
    `walk_equations`. The results of `inline_calls` and `rewrite_jaxpr` need no `parents`.
    """
    tracebacks = (caller.source_info.traceback for caller in (eqn, *reversed(parents)))
    frames = (frame for traceback in tracebacks if traceback for frame in traceback.frames)
    return find_user_frame(SourceLine(f.file_name, f.line_num, f.function_name) for f in frames)


def format_location(eqn: JaxprEqn, parents: Sequence[JaxprEqn] = ()) -> str:
    """Return " at file:line (`code`)" for an error message, or "" if `eqn` has no source line."""
    line = get_source_line(eqn, parents)
    if line is None:
        return ""
    return f" at {line} (`{line.text}`)" if line.text else f" at {line}"


def attribute_to_source(line: SourceLine | None) -> contextlib.AbstractContextManager[Any]:
    """Attribute equations created in this context to `line`, such as a line of PyTorch code."""
    return source_info_util.user_context(_create_traceback(line or _TRANSLATOR))


@functools.lru_cache(maxsize=4096)
def _create_traceback(line: SourceLine) -> Any:
    # A traceback can only be captured, so capture one inside code objects with these locations.
    return _create_caller(_TRANSLATOR)(_create_caller(line), xla_client.Traceback.get_traceback)


def _create_caller(line: SourceLine) -> Callable[..., Any]:
    name = line.function or "<module>"
    code = (lambda fn, *args: fn(*args)).__code__.replace(
        co_filename=line.file, co_firstlineno=line.line, co_name=name, co_qualname=name
    )
    return types.FunctionType(code, {})
