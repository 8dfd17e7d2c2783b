"""Find the expensive values that a loop would recompute for each element of a broadcast."""

from collections.abc import Sequence

import jax

from fnlib.jaxprs import JaxprEqn, Var, find_free_vars
from fnlib.jaxprs.avals import get_dtype, get_size
from fnlib.jaxprs.primitives import TRANSCENDENTAL_COST, get_elementwise_cost, repeats_operand

# A constant becomes part of the executable.
_MAX_CONSTANT_BYTES = 2**20


def find_expensive_producers(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """Return the values that are expensive to compute and are then broadcast."""
    producers: dict[Var, None] = {}
    costs: dict[Var, int] = {}
    for eqn in eqns:
        # The compiler hoists operations on scalars by itself.
        operands = [var for var in eqn.invars if isinstance(var, Var) and get_size(var) != 1]
        expensive = (var for var in operands if costs.get(var, 0) >= TRANSCENDENTAL_COST)
        producers |= {var: None for var in expensive if repeats_operand(eqn, var)}
        operand_costs = (costs.get(var, 0) for var in operands if var not in producers)
        cost = (get_elementwise_cost(eqn) or 0) + max(operand_costs, default=0)
        costs |= dict.fromkeys(eqn.outvars, cost)
    return list(producers)


def find_constant_producers(
    eqns: Sequence[JaxprEqn], producers: Sequence[Var]
) -> dict[Var, list[JaxprEqn]]:
    """Return the `producers` that depend on no input, such as position tables, with their code."""
    if not jax.sharding.get_abstract_mesh().empty:
        return {}
    ancestors = {var: _find_ancestors(eqns, var) for var in producers}
    return {var: code for var, code in ancestors.items() if _is_small_constant(code)}


def _find_ancestors(eqns: Sequence[JaxprEqn], value: Var) -> list[JaxprEqn]:
    required, ancestors = {value}, []
    for eqn in reversed(eqns):
        if required.intersection(eqn.outvars):
            required.update(var for var in eqn.invars if isinstance(var, Var))
            ancestors.append(eqn)
    return ancestors[::-1]


def _is_small_constant(eqns: Sequence[JaxprEqn]) -> bool:
    if find_free_vars(eqns) or len(eqns[-1].outvars) > 1:
        return False
    sizes = (get_size(var) * get_dtype(var).itemsize for eqn in eqns for var in eqn.outvars)
    return all(isinstance(nbytes, int) and nbytes <= _MAX_CONSTANT_BYTES for nbytes in sizes)
