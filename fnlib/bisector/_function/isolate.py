"""Prevent XLA from combining the operations of one source line with any others."""

import functools
from collections.abc import Callable
from typing import Any

from jax.core import ShapedArray

from fnlib import jaxprs
from fnlib.jaxprs.boundary import boundary_p


def isolate(fn: Callable[..., Any], where: str, *, text: str | None = None) -> Callable[..., Any]:
    """Compute each operation of one source line separately, as happens without `jit`.

    The rest of the function is compiled as usual.

    Args:
        fn: The function that runs the line, directly or through its callees.
        where: The line, such as "model.py:12", with as much of the path as is needed.
        text: The source code of the line, without indentation. If it is given, the line is found
            by this text and not by its number, so it may move within its file.

    Returns:
        A function like `fn`, which supports `jit`, `grad` and `vmap`.

    Raises:
        ValueError: If `where` is malformed, or, on a call, if no operation comes from that line.
    """
    file, _, line_number = where.rpartition(":")
    if not file or not line_number.isdecimal():
        raise ValueError(f"where must have the form 'model.py:12', got {where!r}.")

    def is_isolated(eqn: jaxprs.JaxprEqn) -> bool:
        source = jaxprs.get_source_line(eqn)
        if source is not None and text and source.text:
            return source.text == text and source.is_at(f"{file}:{source.line}")
        return source is not None and source.is_at(where)

    def insert_boundaries(eqn: jaxprs.JaxprEqn, inputs: list[Any]) -> list[Any]:
        if not is_isolated(eqn):
            return jaxprs.bind_equation(eqn, inputs)
        outputs = jaxprs.bind_equation(eqn, list(map(_materialize_array, inputs, eqn.invars)))
        return list(map(_materialize_array, outputs, eqn.outvars))

    @functools.wraps(fn, updated=())
    def isolated_fn(*args: Any, **kwargs: Any) -> Any:
        traced = jaxprs.trace_function(fn, args, kwargs)
        jaxpr = jaxprs.inline_calls(traced.jaxpr)
        if not any(is_isolated(eqn) for eqn, _ in jaxprs.walk_equations(jaxpr)):
            location = f"a line of {file} with text={text!r}" if text else f"where={where!r}"
            raise ValueError(f"No operation of fn comes from {location}. Has the line changed?")
        hook = jaxprs.apply_recursively(insert_boundaries)
        return traced.unflatten(jaxprs.evaluate_jaxpr(jaxpr, *traced.inputs, hook=hook))

    return isolated_fn


def _materialize_array(value: Any, atom: jaxprs.Atom) -> Any:
    return boundary_p.bind(value) if isinstance(atom.aval, ShapedArray) else value
