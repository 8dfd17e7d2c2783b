"""Move the computation of large loop constants into the loops that read them.

A kernel matrix that every iteration of a solver reads is then recomputed chunk by chunk in each
iteration, and never materialized.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from fnlib.chunking._planner.slicing import bind_scan
from fnlib.jaxprs import (
    ClosedJaxpr,
    Env,
    JaxprEqn,
    Var,
    bind_equation,
    eliminate_dead_code,
    evaluate_equations,
    evaluate_jaxpr,
    get_body,
    get_scan_arity,
    read_atom,
)
from fnlib.jaxprs.liveness import get_nbytes
from fnlib.jaxprs.primitives import get_axis_mappings


def sink_loop_constants(program: ClosedJaxpr, min_bytes: int) -> ClosedJaxpr:
    """Recompute constants above `min_bytes` inside their loops. Return `program` if it has none."""
    producers = {
        var: index
        for index, eqn in enumerate(program.eqns)
        for var in eqn.outvars
        if get_nbytes(var.aval) > min_bytes and not eqn.effects and get_axis_mappings(eqn)
    }
    subgraphs = {}
    for eqn in program.eqns:
        indices, queue = set(), list(eqn.invars[: _count_constants(eqn)])
        for atom in queue:
            if isinstance(atom, Var) and atom in producers and producers[atom] not in indices:
                indices.add(producers[atom])
                queue += program.eqns[producers[atom]].invars
        if indices:
            subgraphs[eqn] = [program.eqns[index] for index in sorted(indices)]
    if not subgraphs:
        return program

    def evaluate_program(*args: Any) -> list[Any]:
        env = dict(
            zip([*program.constvars, *program.invars], [*program.consts, *args], strict=True)
        )

        def bind_with_subgraph(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
            if eqn not in subgraphs:
                return bind_equation(eqn, inputs)
            return _bind_loop(eqn, inputs, lambda: _recompute_constants(eqn, subgraphs[eqn], env))

        evaluate_equations(program.eqns, env, hook=bind_with_subgraph)
        return [read_atom(env, atom) for atom in program.outvars]

    return eliminate_dead_code(jax.make_jaxpr(evaluate_program)(*program.in_avals))


def _count_constants(eqn: JaxprEqn) -> int:
    if eqn.primitive.name == "scan":
        return get_scan_arity(eqn)[0]
    # `lax.while_loop` cannot rebuild a loop with a batched predicate.
    if eqn.primitive.name == "while" and not eqn.params["cond_jaxpr"].out_avals[0].shape:
        return eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    return 0


def _recompute_constants(loop: JaxprEqn, subgraph: Sequence[JaxprEqn], env: Env) -> list[Any]:
    local_env = evaluate_equations(subgraph, dict(env))
    return [read_atom(local_env, atom) for atom in loop.invars[: _count_constants(loop)]]


def _bind_loop(eqn: JaxprEqn, inputs: list[Any], get_consts: Callable[[], list[Any]]) -> list[Any]:
    count = _count_constants(eqn)
    if eqn.primitive.name == "scan":
        body = get_body(eqn)
        return bind_scan(eqn, inputs, lambda *xs: evaluate_jaxpr(body, *get_consts(), *xs[count:]))
    cond, body, split = (eqn.params[name] for name in ("cond_jaxpr", "body_jaxpr", "cond_nconsts"))
    return lax.while_loop(
        lambda carry: evaluate_jaxpr(cond, *get_consts()[:split], *carry)[0],
        lambda carry: evaluate_jaxpr(body, *get_consts()[split:], *carry),
        inputs[count:],
    )
