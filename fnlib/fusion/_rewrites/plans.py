"""The rewrites that apply to a loop, and how a plan is applied."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from fnlib.fusion._rewrites.iteration_space import find_iteration_space
from fnlib.fusion._rewrites.loops import FusedLoop
from fnlib.fusion._rewrites.producers import find_constant_producers, find_expensive_producers
from fnlib.fusion._rewrites.substitutions import (
    Substitution,
    apply_substitution,
    concatenate_by_padding,
    concatenate_by_select,
    create_constant_substitution,
    get_widened_shape,
    is_short_concatenation,
    widen_operands,
)
from fnlib.fusion._shapes import Shape, refine_shapes
from fnlib.jaxprs import JaxprEqn, Var, bind_equation
from fnlib.jaxprs.avals import get_dtype, get_shape, get_size, is_sharded
from fnlib.jaxprs.boundary import boundary
from fnlib.jaxprs.primitives import is_reshape

_MIN_EFFICIENT_LOOP = 64


@dataclasses.dataclass(frozen=True)
class RewritePlan:
    """Changes to a jaxpr that preserve its values. The empty plan changes nothing.

    Attributes:
        materialized: The values to write to memory, each with the shape of the loop that does so.
        substitutions: The values to compute in another way.
    """

    materialized: Mapping[Var, Shape] = dataclasses.field(default_factory=dict)
    substitutions: Mapping[Var, Substitution] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.materialized or self.substitutions)

    def bind_equation(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        """Evaluate `eqn` under this plan. This is a hook for the jaxpr interpreter."""
        if eqn.outvars and (substitution := self.substitutions.get(eqn.outvars[0])):
            outputs = [apply_substitution(substitution, eqn, inputs)]
        else:
            outputs = bind_equation(eqn, inputs)
        # XLA loops over the shape of a kernel's result and derives all other indices from that one.
        # So the first reshape moves the preceding operations into the new space, where divisions of
        # the index cancel. The boundary keeps the second reshape, which is free, out of the loop.
        return [
            boundary(x.reshape(self.materialized[var])).reshape(x.shape)
            if var in self.materialized
            else x
            for var, x in zip(eqn.outvars, outputs, strict=True)
        ]


def merge_plans(plans: Iterable[RewritePlan]) -> RewritePlan:
    materialized: dict[Var, Shape] = {}
    substitutions: dict[Var, Substitution] = {}
    for plan in plans:
        for var, shape in plan.materialized.items():
            # A value that one loop hoists may be the root of another, whose factoring must remain.
            if var not in materialized or shape != get_shape(var):
                materialized[var] = shape
        substitutions |= plan.substitutions
    return RewritePlan(materialized, substitutions)


def create_forced_plan(loop: FusedLoop) -> RewritePlan:
    """Remove all branches and recomputation, and loop over the full common refinement."""
    plan = _hoist_producers(loop)
    plan = _select_concatenations(loop, _pad_concatenations(loop, plan))
    return _factor_loop(loop, plan, use_full_refinement=True)


def create_default_plan(loop: FusedLoop) -> RewritePlan:
    """Apply the rewrites that are rarely slower, for a loop that is not timed."""
    hoisted = _hoist_producers(loop)
    factored = _factor_loop(loop, hoisted)
    # An index is divided by a power of two with a shift, which beats a very short inner loop.
    inner_length = (factored.materialized.get(loop.root) or (0,))[-1]
    has_transpose = any(eqn.primitive.name == "transpose" for eqn in loop.eqns)
    return hoisted if inner_length in (16, 32) and not has_transpose else factored


def create_constant_plan(loop: FusedLoop) -> RewritePlan:
    """Precompute the expensive values that depend on no input, which adds no kernel."""
    return RewritePlan(substitutions=_hoist_producers(loop).substitutions)


def create_candidate_plans(loop: FusedLoop) -> dict[str, RewritePlan]:
    """Return the distinct plans that are worth timing, by name. The first changes nothing."""
    hoisted = _hoist_producers(loop)
    plans = {
        "original": RewritePlan(),
        "hoisted": hoisted,
        "factored": _factor_loop(loop, hoisted),
        "padded": _pad_concatenations(loop, hoisted),
        "selected": _factor_loop(loop, _select_concatenations(loop, hoisted)),
        "merged": _merge_short_axes(loop, hoisted),
        "widened": _factor_loop(loop, _widen_short_axes(loop, hoisted)),
    }
    distinct: dict[str, RewritePlan] = {}
    for name, plan in plans.items():
        if plan not in distinct.values():
            distinct[name] = plan
    return distinct


def _hoist_producers(loop: FusedLoop) -> RewritePlan:
    producers = find_expensive_producers(loop.eqns)
    constants = find_constant_producers(loop.eqns, producers)
    folded = {var for eqns in constants.values() for eqn in eqns[:-1] for var in eqn.outvars}
    return RewritePlan(
        {var: get_shape(var) for var in producers if var not in folded},
        {
            var: create_constant_substitution(eqns, var)
            for var, eqns in constants.items()
            if var not in folded
        },
    )


def _factor_loop(
    loop: FusedLoop, plan: RewritePlan, use_full_refinement: bool = False
) -> RewritePlan:
    """Extend `plan` to run the loop in an iteration space that needs no index division."""
    if not loop.is_materialized or is_sharded(loop.root) or all(map(is_reshape, loop.eqns)):
        return plan
    shape = get_shape(loop.root)
    space = find_iteration_space(loop.eqns, loop.root, plan.materialized, plan.substitutions)
    # Axes are merged only after widening, because they might be sharded.
    merged = (*shape[:-2], shape[-2] * shape[-1]) if _is_root_widened(loop, plan) else shape
    factors = space.factors if use_full_refinement else space.split_minimally(merged)
    if factors == refine_shapes(shape, shape):
        return plan
    # Prefer an equivalent shape from the user's code, with its axes of size 1, for the report.
    user_shapes = (get_shape(var) for eqn in loop.eqns for var in eqn.outvars)
    factors = next((s for s in user_shapes if refine_shapes(s, s) == factors), factors)
    return RewritePlan({**plan.materialized, loop.root: factors}, plan.substitutions)


def _merge_short_axes(loop: FusedLoop, plan: RewritePlan) -> RewritePlan:
    """Extend `plan` to merge the last two axes, if the last leaves much of a loop unvectorized."""
    shape = get_shape(loop.root)
    is_static = isinstance(get_size(loop.root), int) and not is_sharded(loop.root)
    if not loop.is_materialized or not is_static or len(shape) < 3 or 1 in shape[-2:]:
        return plan
    if shape[-1] >= _MIN_EFFICIENT_LOOP or any(
        eqn.primitive.name == "transpose" for eqn in loop.eqns
    ):
        return plan
    merged = (*shape[:-2], shape[-2] * shape[-1])
    return RewritePlan({**plan.materialized, loop.root: merged}, plan.substitutions)


def _is_root_widened(loop: FusedLoop, plan: RewritePlan) -> bool:
    widened = (var for var, fn in plan.substitutions.items() if fn is widen_operands)
    return get_shape(loop.root)[-2:] in {get_shape(var)[-2:] for var in widened}


def _pad_concatenations(loop: FusedLoop, plan: RewritePlan) -> RewritePlan:
    eqns = filter(is_short_concatenation, _get_full_size_equations(loop, plan))
    eqns = (eqn for eqn in eqns if eqn.primitive.name != "stack")
    return _add_substitution(plan, eqns, concatenate_by_padding)


def _select_concatenations(loop: FusedLoop, plan: RewritePlan) -> RewritePlan:
    eqns = filter(is_short_concatenation, _get_full_size_equations(loop, plan))
    eqns = (eqn for eqn in eqns if len(set(map(get_shape, eqn.invars))) == 1)
    return _add_substitution(plan, eqns, concatenate_by_select)


def _widen_short_axes(loop: FusedLoop, plan: RewritePlan) -> RewritePlan:
    eqns = _get_full_size_equations(loop, plan)
    eqns = (eqn for eqn in eqns if any(get_widened_shape(eqn, atom) for atom in eqn.invars))
    return _add_substitution(plan, eqns, widen_operands)


def _add_substitution(
    plan: RewritePlan, eqns: Iterable[JaxprEqn], substitution: Substitution
) -> RewritePlan:
    added = {eqn.outvars[0]: substitution for eqn in eqns}
    return RewritePlan(plan.materialized, {**plan.substitutions, **added})


def _get_full_size_equations(loop: FusedLoop, plan: RewritePlan) -> list[JaxprEqn]:
    """Return the equations that run once per element of the loop, on unsharded numeric arrays."""
    return [
        eqn
        for eqn in loop.eqns
        if get_size(output := eqn.outvars[0]) == get_size(loop.root)
        and output not in plan.materialized
        and not is_sharded(output)
        and not jax.dtypes.issubdtype(get_dtype(output), jax.dtypes.extended)
    ]
