"""Evaluate a jaxpr, or a sequence of its equations, with a hook on each equation."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

Atom = Var | Literal
Env = dict[Var, Any]
Hook = Callable[[JaxprEqn, list[Any]], Sequence[Any]]
"""Maps an equation and the values of its operands to the values of all its results."""

_caller_traceback: contextvars.ContextVar[Any] = contextvars.ContextVar("caller", default=None)


def bind_equation(eqn: JaxprEqn, inputs: Sequence[Any], **params: Any) -> list[Any]:
    """Apply the primitive of `eqn` to `inputs`. `params` override the equation's parameters."""
    primitive = eqn.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(eqn.params | params))
    return list(outputs) if primitive.multiple_results else [outputs]


def read_atom(env: Env, atom: Atom) -> Any:
    """Return the value of a variable or a literal."""
    return atom.val if isinstance(atom, Literal) else env[atom]


def evaluate_jaxpr(jaxpr: ClosedJaxpr, *args: Any, hook: Hook = bind_equation) -> list[Any]:
    """Return the outputs of `jaxpr`. `hook` is applied to its top-level equations only."""
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args], strict=True))
    output_vars = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    evaluate_equations(jaxpr.eqns, env, hook=hook, keep=output_vars)
    return [read_atom(env, atom) for atom in jaxpr.outvars]


def evaluate_equations(
    eqns: Sequence[JaxprEqn],
    env: Env,
    *,
    hook: Hook = bind_equation,
    keep: Collection[Var] | None = None,
) -> Env:
    """Evaluate `eqns` in order, add their results to `env` and return it.

    Primitives that `hook` binds are attributed to the equation's source line. If `keep` is given,
    every other value is removed from `env` after its last use, so that eager evaluation frees it.
    """
    last_uses = {
        atom: index
        for index, eqn in enumerate(eqns)
        for atom in eqn.invars
        if isinstance(atom, Var)
    }
    for index, eqn in enumerate(eqns):
        with use_equation_context(eqn):
            outputs = hook(eqn, [read_atom(env, atom) for atom in eqn.invars])
        env.update(zip(eqn.outvars, outputs, strict=True))
        if keep is not None:
            for var in (*eqn.invars, *eqn.outvars):
                if isinstance(var, Var) and last_uses.get(var, index) == index and var not in keep:
                    env.pop(var, None)
    return env


def find_free_vars(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """Return the variables that `eqns` read and do not define, in order of first use."""
    defined = {var for eqn in eqns for var in eqn.outvars}
    used = (atom for eqn in eqns for atom in eqn.invars if isinstance(atom, Var))
    return list(dict.fromkeys(var for var in used if var not in defined))


@contextlib.contextmanager
def use_equation_context(eqn: JaxprEqn) -> Generator[None]:
    """Bind primitives with the source location, name stack and configuration of `eqn`."""
    # The traceback of an equation in a nested jaxpr ends at that jaxpr, so append the caller's.
    local, caller = eqn.source_info.traceback, _caller_traceback.get()
    traceback = local + caller if local and caller else local or caller
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    token = _caller_traceback.set(traceback)
    try:
        with source_info_util.user_context(traceback, name_stack=name_stack), eqn.ctx.manager:
            yield
    finally:
        _caller_traceback.reset(token)
