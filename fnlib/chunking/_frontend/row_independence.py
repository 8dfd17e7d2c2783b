"""Prove that a function treats its rows independently, by abstract interpretation.

Jaxprs of the function for several chunk sizes are interpreted together. That shows which axis of
each value has the rows, and which constants are derived from the number of rows.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from fnlib.chunking._frontend.row_equation import AlignedEquation
from fnlib.chunking._frontend.row_rules import apply_rule
from fnlib.chunking._frontend.row_states import (
    Dependent,
    Problem,
    Rows,
    Shared,
    Site,
    State,
    classify_constant,
    find_assumption,
    find_broadcast_dependence,
    find_dependence,
    merge_states,
)
from fnlib.chunking._loop.primitive import get_job
from fnlib.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    get_scan_arity,
    get_subjaxprs,
    walk_equations,
)
from fnlib.jaxprs.avals import get_shape
from fnlib.jaxprs.primitives import Category, get_callee, get_properties

_MAX_FIXED_POINT_ITERATIONS = 16
_EQUINOX_ERROR_FILE = os.path.join("equinox", "_errors.py")


def find_structural_difference(programs: Sequence[ClosedJaxpr], parents: Site = ()) -> Site | None:
    """Return the first equation at which `programs` differ in operations or data flow."""
    first, *others = programs
    if all(program is first for program in others):
        return None
    all_indices = [
        {var: index for index, var in enumerate([*program.constvars, *program.invars])}
        for program in programs
    ]

    def is_aligned(all_atoms: Sequence[Sequence[Any]]) -> bool:
        keys = {
            tuple(
                (None if isinstance(x, Literal) else indices[x], len(get_shape(x))) for x in atoms
            )
            for atoms, indices in zip(all_atoms, all_indices, strict=True)
        }
        return len(keys) == 1

    for variants in zip(*(program.eqns for program in programs), strict=False):
        site, subjaxprs = (*parents, variants[0]), [get_subjaxprs(eqn) for eqn in variants]
        kinds = {
            (e.primitive, len(e.outvars), len(s)) for e, s in zip(variants, subjaxprs, strict=True)
        }
        if len(kinds) > 1 or not is_aligned([eqn.invars for eqn in variants]):
            return site
        for bodies in zip(*subjaxprs, strict=True):
            if (difference := find_structural_difference(bodies, site)) is not None:
                return difference
        for eqn, indices in zip(variants, all_indices, strict=True):
            indices.update({var: len(indices) + i for i, var in enumerate(eqn.outvars)})
    longest = max(programs, key=lambda program: len(program.eqns))
    if any(len(program.eqns) != len(longest.eqns) for program in programs):
        return (*parents, longest.eqns[min(len(program.eqns) for program in programs)])
    has_equal_arity = len({(len(p.constvars), len(p.invars)) for p in programs}) == 1
    return None if has_equal_arity and is_aligned([p.outvars for p in programs]) else parents


class RowInterpreter:
    """Computes the states of values in jaxprs that have no structural difference.

    Attributes:
        sizes: The chunk size of each jaxpr.
        unproved_conds: Each `cond` whose predicate depends on several rows, for all sizes.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self.unproved_conds: list[AlignedEquation] = []

    def interpret(
        self, programs: Sequence[ClosedJaxpr], inputs: Sequence[State], parents: Site = ()
    ) -> list[State]:
        """Return the states of the outputs of `programs`."""
        first = programs[0]
        states: dict[Any, State] = dict(zip(first.invars, inputs, strict=True))
        for var, *values in zip(first.constvars, *(p.consts for p in programs), strict=True):
            states[var] = classify_constant(values, self.sizes)

        def read_state(*atoms: Any) -> State:
            if isinstance(atoms[0], Literal):
                return classify_constant([atom.val for atom in atoms], self.sizes)
            return states[atoms[0]]

        for variants in zip(*(program.eqns for program in programs), strict=True):
            eqn = AlignedEquation(variants, self.sizes, (*parents, variants[0]))
            if eqn.result_count:
                operands = list(map(read_state, *(variant.invars for variant in variants)))
                states.update(zip(eqn.first.outvars, self._apply(eqn, operands), strict=True))
        return list(map(read_state, *(program.outvars for program in programs)))

    def _apply(self, eqn: AlignedEquation, operands: list[State]) -> list[State]:
        if callee := get_callee(eqn.first):
            bodies = [body for body, _ in filter(None, map(get_callee, eqn.variants))]
            return self.interpret(bodies, [operands[index] for index in callee[1]], eqn.site)
        rules = {"cond": self._apply_cond, "while": self._apply_while, "scan": self._apply_scan}
        if rule := rules.get(eqn.name):
            return rule(eqn, operands)
        if _is_transparent_call(eqn, operands):
            bodies = [get_subjaxprs(variant)[0] for variant in eqn.variants]
            return self.interpret(bodies, operands, eqn.site)
        return _add_assumption(apply_rule(eqn, operands), find_assumption(operands))

    def _apply_cond(self, eqn: AlignedEquation, operands: list[State]) -> list[State]:
        predicate, *arguments = operands
        all_branches = zip(*eqn.get_params("branches"), strict=True)
        results = [self.interpret(branch, arguments, eqn.site) for branch in all_branches]
        if _is_equinox_error_check(eqn.first):
            return results[0]  # The other branch raises an exception.
        assumption = predicate.assumption
        if not (isinstance(predicate, Shared) and predicate.is_invariant):
            assumption = eqn.site
            self.unproved_conds.append(eqn)
        merged = [merge_states(states, eqn.site) for states in zip(*results, strict=True)]
        return _add_assumption(merged, assumption)

    def _apply_while(self, eqn: AlignedEquation, operands: list[State]) -> list[State]:
        cond_count, body_count = eqn.first.params["cond_nconsts"], eqn.first.params["body_nconsts"]
        consts, carry = operands[cond_count:][:body_count], operands[cond_count + body_count :]

        def compute_predicate(carry: list[State]) -> State:
            inputs = operands[:cond_count] + carry
            return self.interpret(eqn.get_params("cond_jaxpr"), inputs, eqn.site)[0]

        predicate = compute_predicate(carry)
        if isinstance(predicate, Shared) and predicate.degree != 0 and not predicate.reduction:
            return _assume_loop(eqn, operands)
        bodies = eqn.get_params("body_jaxpr")
        carry, _ = _find_fixed_point(
            lambda carry: self.interpret(bodies, consts + carry, eqn.site), carry, eqn.site
        )
        predicate = compute_predicate(carry)
        # Under `vmap` the predicate has one element for each row.
        is_proved = isinstance(predicate, Rows) or getattr(predicate, "is_invariant", False)
        return _add_assumption(carry, predicate.assumption if is_proved else eqn.site)

    def _apply_scan(self, eqn: AlignedEquation, operands: list[State]) -> list[State]:
        const_count, carry_count = get_scan_arity(eqn.first)
        consts, carry = operands[:const_count], operands[const_count:][:carry_count]
        scanned = operands[const_count + carry_count :]
        bodies = [get_subjaxprs(variant)[0] for variant in eqn.variants]
        if len(set(eqn.get_params("length"))) > 1:
            rows = [state for state in scanned if isinstance(state, Rows) and state.axis == 0]
            if not rows:
                return _assume_loop(eqn, operands)
            # Each step reads one row. The carry may accumulate a sum, but no row may read it.
            slices = [find_dependence([state], eqn.site) or Shared() for state in scanned]
            carry_in = [Dependent(Problem.MIXES_ROWS, eqn.site)] * carry_count
            outputs = self.interpret(bodies, consts + carry_in + slices, eqn.site)[carry_count:]
            stacked = [_stack_rows(state, rows, eqn.site) for state in outputs]
            states = _assume_loop(eqn, operands)[:carry_count] + stacked
            return _add_assumption(states, find_assumption(scanned))
        if not eqn.has_equal_params():
            return _assume_loop(eqn, operands)
        slices = [_shift_axis(state, -1) for state in scanned]
        carry, outputs = _find_fixed_point(
            lambda carry: self.interpret(bodies, consts + carry + slices, eqn.site), carry, eqn.site
        )
        final_carry = outputs[:carry_count] if eqn.first.params["length"] else carry
        return final_carry + [_shift_axis(state, 1) for state in outputs[carry_count:]]


def _find_fixed_point(
    apply_body: Callable[[list[State]], list[State]], carry: list[State], site: Site
) -> tuple[list[State], list[State]]:
    """Return states of the carry that hold in every iteration, and those of the body's outputs."""

    def describe_states(states: list[State]) -> list[Any]:
        return [
            (state, state.assumption is None, getattr(state, "reduction", None) is None)
            for state in states
        ]

    for _ in range(_MAX_FIXED_POINT_ITERATIONS):
        outputs = apply_body(carry)
        merged = [merge_states(pair, site) for pair in zip(carry, outputs, strict=False)]
        if describe_states(merged) == describe_states(carry):
            return carry, outputs
        carry = merged
    return _add_assumption(carry, site), _add_assumption(outputs, site)


def _assume_loop(eqn: AlignedEquation, operands: Sequence[State]) -> list[State]:
    """Return the states after a loop whose trip count depends on the number of rows."""
    dependent: list[State] = [state for state in operands if isinstance(state, Dependent)]
    return dependent[:1] * eqn.result_count or eqn.assume()


def _stack_rows(state: State, scanned_rows: Sequence[Rows], site: Site) -> State:
    """Return the state of a stacked result of a scan over the rows."""
    if dependence := find_dependence([state], site) or find_broadcast_dependence([state], site):
        return dependence
    layouts = [rows for rows in scanned_rows if not rows.is_uniform] or scanned_rows[:1]
    if isinstance(state, Rows) or len(set(layouts)) > 1:
        return Dependent(Problem.MIXES_ROWS, site)
    return dataclasses.replace(layouts[0], assumption=state.assumption)


def _shift_axis(state: Any, shift: int) -> State:
    if not hasattr(state, "axis"):
        return state
    if state.axis + shift < 0:  # The rows were padded to a constant length.
        return State(assumption=state.assumption or ())
    return dataclasses.replace(state, axis=state.axis + shift)


def _add_assumption(states: Sequence[State], assumption: Site | None) -> list[State]:
    if assumption is None:
        return list(states)
    return [dataclasses.replace(state, assumption=assumption) for state in states]


def _is_transparent_call(eqn: AlignedEquation, operands: Sequence[State]) -> bool:
    """Return whether `eqn` is a nested `chunk` or a `shard_map` that acts like a plain call."""
    if eqn.name != "shard_map" and get_job(eqn.first) is None:
        return False
    bodies = [get_subjaxprs(variant)[0] for variant in eqn.variants]
    splits_rows = any(
        get_shape(body.invars[index])[state.axis] != get_shape(variant.invars[index])[state.axis]
        for index, state in enumerate(operands)
        if isinstance(state, Rows)
        for body, variant in zip(bodies, eqn.variants, strict=True)
    )
    if not splits_rows or eqn.name != "shard_map":
        return not splits_rows
    categories = (get_properties(inner).category for inner, _ in walk_equations(bodies[0]))
    return Category.COLLECTIVE not in categories


def _is_equinox_error_check(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is the `cond` of `equinox.error_if`, with a branch that raises."""
    branch = eqn.params["branches"][-1]
    filename = branch.debug_info.func_filename or ""
    has_callback = any("callback" in inner.params for inner, _ in walk_equations(branch))
    return filename.endswith(_EQUINOX_ERROR_FILE) and has_callback
