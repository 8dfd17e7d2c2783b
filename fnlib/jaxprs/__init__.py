"""Trace, evaluate, walk and rewrite jaxprs. Not part of the public API."""

from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, JaxprEqn, Literal, Var

from fnlib.jaxprs import _jax_internals as jax_internals
from fnlib.jaxprs._interpreter import (
    Atom,
    Env,
    Hook,
    bind_equation,
    evaluate_equations,
    evaluate_jaxpr,
    find_free_vars,
    read_atom,
    use_equation_context,
)
from fnlib.jaxprs._nested import (
    CALL_PRIMITIVES,
    apply_recursively,
    get_body,
    get_scan_arity,
    get_subjaxprs,
    inline_calls,
    map_subjaxprs,
    rewrite_jaxpr,
    shard_map_like,
    walk_equations,
)
from fnlib.jaxprs._source import (
    SourceLine,
    attribute_to_source,
    find_user_frame,
    format_location,
    get_source_line,
)
from fnlib.jaxprs._trace import (
    TracedFunction,
    convert_consts_to_inputs,
    eliminate_dead_code,
    expand_high_level_primitives,
    trace_function,
)

__all__ = [
    "CALL_PRIMITIVES",
    "Atom",
    "ClosedJaxpr",
    "DropVar",
    "Env",
    "Hook",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "SourceLine",
    "TracedFunction",
    "Var",
    "apply_recursively",
    "attribute_to_source",
    "bind_equation",
    "convert_consts_to_inputs",
    "eliminate_dead_code",
    "evaluate_equations",
    "evaluate_jaxpr",
    "expand_high_level_primitives",
    "find_free_vars",
    "find_user_frame",
    "format_location",
    "get_body",
    "get_scan_arity",
    "get_source_line",
    "get_subjaxprs",
    "inline_calls",
    "jax_internals",
    "map_subjaxprs",
    "read_atom",
    "rewrite_jaxpr",
    "shard_map_like",
    "trace_function",
    "use_equation_context",
    "walk_equations",
]
