"""Classify and remove the side effects of a jaxpr."""

from collections.abc import Sequence
from typing import Any

from fnlib.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    apply_recursively,
    bind_equation,
    evaluate_jaxpr,
    rewrite_jaxpr,
)
from fnlib.jaxprs._jax_internals import core, debugging

_DEBUG_EFFECTS = frozenset({debugging.debug_effect, debugging.ordered_debug_effect})


def has_only_debug_effects(program: ClosedJaxpr) -> bool:
    """Return whether `program` has no effects other than those of `jax.debug` functions."""
    return _DEBUG_EFFECTS.issuperset(program.effects)


def has_external_effects(program: ClosedJaxpr) -> bool:
    """Return whether `program` has effects other than logging and using its own references."""

    def skip_logging(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        return [] if is_logging_equation(eqn) else bind_equation(eqn, inputs)

    if has_only_debug_effects(program):
        return False
    effects = rewrite_jaxpr(program, apply_recursively(skip_logging)).effects
    return not all(isinstance(effect, core.InternalMutableArrayEffect) for effect in effects)


def is_logging_equation(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is a `jax.debug` function or an `io_callback` without results."""
    return _is_debug_equation(eqn) or (eqn.primitive.name == "io_callback" and not eqn.outvars)


def _is_debug_equation(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is `jax.debug.print` or `jax.debug.callback`."""
    return eqn.primitive.name in ("debug_print", "debug_callback")


def evaluate_without_debug_effects(program: ClosedJaxpr, *args: Any) -> list[Any]:
    """Evaluate `program` without its calls of `jax.debug` functions."""

    def skip_debug_equation(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        return [] if _is_debug_equation(eqn) else bind_equation(eqn, inputs)

    return evaluate_jaxpr(program, *args, hook=apply_recursively(skip_debug_equation))
