"""Apply rewrites to a program, and select among the results."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
from jax.core import ShapedArray

from fnlib.fusion._report.report import Report
from fnlib.fusion._rewrites.loops import FusedLoop, find_loops
from fnlib.fusion._rewrites.plans import (
    RewritePlan,
    create_candidate_plans,
    create_constant_plan,
    create_default_plan,
    create_forced_plan,
    merge_plans,
)
from fnlib.fusion._rewrites.reductions import ReductionRewriter
from fnlib.fusion._rewrites.siblings import fuse_sibling_outputs
from fnlib.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    Var,
    eliminate_dead_code,
    evaluate_equations,
    evaluate_jaxpr,
    find_free_vars,
    inline_calls,
    map_subjaxprs,
    rewrite_jaxpr,
    walk_equations,
)
from fnlib.jaxprs.avals import get_dtype, get_shape, get_size
from fnlib.jaxprs.primitives import is_loop_fusible
from fnlib.tuning import (
    Choice,
    Tuner,
    can_time,
    current_platform,
    default_device,
    free_memory,
    outside_any_trace,
    program_digest,
    timing_enabled,
)

# A smaller loop takes less time than a call, so timing could not distinguish its rewrites.
_MIN_TIMED_ELEMENTS = 2**13
# Timing allocates generated inputs in addition to the real ones.
_MAX_MEMORY_FRACTION = 1 / 4
_PROGRAM_MARGIN = 0.02


class _Rewriter(Protocol):
    """The changes to one jaxpr. It is false if there are none."""

    def bind_equation(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]: ...


def select_program(
    original: ClosedJaxpr, rewrites: str, tuner: Tuner, has_donation: bool = False
) -> ClosedJaxpr:
    """Return `original`, or a rewritten version, according to the `rewrites` argument of `fuse`."""
    inlined = inline_calls(original)
    if rewrites == "forced":
        reduced = _rewrite_reductions(inlined, rewrite_all=True)
        program = _rewrite_siblings(_rewrite_loops(reduced, create_forced_plan), has_donation)
    elif current_platform().name != "cpu":
        program = _select_for_accelerator(inlined, tuner) if rewrites == "tuned" else inlined
    elif rewrites == "untimed":
        reduced = _rewrite_reductions(inlined)
        program = _rewrite_siblings(_rewrite_loops(reduced, create_default_plan), has_donation)
    else:
        program = _select_for_cpu(inlined, tuner, has_donation)
    return original if program is inlined else program


def _select_for_cpu(original: ClosedJaxpr, tuner: Tuner, has_donation: bool) -> ClosedJaxpr:
    """Tune each loop separately, then check that the rewrites are also faster in context."""
    planner = functools.partial(_tune_loop, tuner=tuner)
    reduced = _rewrite_reductions(original)
    rewritten = _rewrite_loops(original, planner)
    fused = rewritten if reduced is original else _rewrite_loops(reduced, planner)
    fused = _rewrite_siblings(fused, has_donation)
    is_single_loop = len(original.outvars) == 1 and all(map(is_loop_fusible, original.eqns))
    if is_single_loop or not _can_time_program(original):
        return fused
    candidates = {"original": original, "rewritten": rewritten, "fused kernels": fused}
    all_reduced = _rewrite_reductions(original, rewrite_all=True)
    if all_reduced is not original and program_digest(all_reduced) != program_digest(reduced):
        all_fused = _rewrite_loops(all_reduced, planner)
        candidates["all reductions"] = _rewrite_siblings(all_fused, has_donation)
    return _time_programs(_remove_duplicates(candidates), tuner)


def _remove_duplicates(programs: Mapping[str, ClosedJaxpr]) -> dict[str, ClosedJaxpr]:
    first_names: dict[str, str] = {}
    for name, program in programs.items():
        first_names.setdefault(program_digest(program), name)
    return {name: programs[name] for name in first_names.values()}


def _select_for_accelerator(original: ClosedJaxpr, tuner: Tuner) -> ClosedJaxpr:
    if not _can_time_program(original):
        return original
    rewrites = find_cheaper_rewrites(original, tuner, _compile_report)
    return _time_programs({"original": original, **rewrites}, tuner)


def find_cheaper_rewrites(
    original: ClosedJaxpr, tuner: Tuner, compile_report: Callable[[ClosedJaxpr], Report]
) -> dict[str, ClosedJaxpr]:
    """Return the rewrites that lower the number of kernel launches or the bytes moved, by name."""
    planners = {"constants": create_constant_plan, "hoisted": create_default_plan}
    candidates = {name: _rewrite_loops(original, planner) for name, planner in planners.items()}
    programs = {}
    get_original_report = functools.cache(lambda: compile_report(original))

    def compare_costs(program: ClosedJaxpr) -> Choice:
        before, after = get_original_report(), compile_report(program)
        costs = [(len(report.kernels), report.bytes_moved) for report in (before, after)]
        is_cheaper = costs[1][0] < costs[0][0] or costs[1][1] < costs[0][1]
        reason = f"(launches, bytes moved) is {costs[1]}, and {costs[0]} without the rewrite"
        return Choice("cheaper" if is_cheaper else "not cheaper", reason)

    for name, program in _remove_duplicates(candidates).items():
        if program is not original:
            key = "fuse cost", program_digest(program), default_device().device_kind
            if tuner.choose(key, functools.partial(compare_costs, program)).value == "cheaper":
                programs[name] = program
    return programs


def _compile_report(program: ClosedJaxpr) -> Report:
    with outside_any_trace():
        jitted = jax.jit(functools.partial(evaluate_jaxpr, program))
        return Report.from_hlo(jitted.lower(*_to_shapes(program.invars)).compile().as_text() or "")


def _time_programs(programs: Mapping[str, ClosedJaxpr], tuner: Tuner) -> ClosedJaxpr:
    if len(programs) == 1:
        return programs["original"]
    trials = {name: functools.partial(evaluate_jaxpr, p) for name, p in programs.items()}
    key = "fuse program", *map(program_digest, programs.values())
    args = _to_shapes(programs["original"].invars)
    return programs[str(tuner.fastest(key, trials, args, margin=_PROGRAM_MARGIN).value)]


def _tune_loop(loop: FusedLoop, tuner: Tuner) -> RewritePlan:
    """Return the fastest plan for `loop`, timed in isolation so that identical layers share it."""
    size = get_size(loop.root)
    if isinstance(size, int) and size < _MIN_TIMED_ELEMENTS:
        return RewritePlan()
    plans = create_candidate_plans(loop)
    if len(plans) == 1:
        return plans["original"]
    inputs = find_free_vars(loop.eqns)
    if not _can_generate_arrays([*inputs, loop.root]):
        return create_default_plan(loop)

    def compute_root(plan: RewritePlan, *args: Any) -> Any:
        env = dict(zip(inputs, args, strict=True))
        return evaluate_equations(loop.eqns, env, hook=plan.bind_equation)[loop.root]

    trials = {name: functools.partial(compute_root, plan) for name, plan in plans.items()}
    args = _to_shapes(inputs)
    digest = program_digest(jax.make_jaxpr(trials["original"])(*args))
    fastest = str(tuner.fastest(("fuse loop", digest), trials, args).value)
    if fastest != "original":
        # Page faults dominate a process's first calls, so that a rewrite that is five times slower
        # can measure as faster. Confirm the result with a second measurement.
        finalists = {name: trials[name] for name in ("original", fastest)}
        fastest = str(tuner.fastest(("fuse confirmation", digest), finalists, args).value)
    return plans[fastest]


def _rewrite_loops(jaxpr: ClosedJaxpr, planner: Callable[[FusedLoop], RewritePlan]) -> ClosedJaxpr:
    return _rewrite_recursively(jaxpr, lambda inner: merge_plans(map(planner, find_loops(inner))))


def _rewrite_siblings(jaxpr: ClosedJaxpr, has_donation: bool) -> ClosedJaxpr:
    """Apply this last: an output whose loop has been given its own shape must remain separate."""
    if has_donation or not jax.sharding.get_abstract_mesh().empty:
        return jaxpr
    return fuse_sibling_outputs(jaxpr)


def _rewrite_reductions(jaxpr: ClosedJaxpr, rewrite_all: bool = False) -> ClosedJaxpr:
    if not jax.sharding.get_abstract_mesh().empty:
        return jaxpr
    rewritten = _rewrite_recursively(jaxpr, lambda inner: ReductionRewriter(inner, rewrite_all))
    # The original producers may now be unused, and would count as consumers in later analyses.
    return jaxpr if rewritten is jaxpr else eliminate_dead_code(rewritten)


def _rewrite_recursively(
    jaxpr: ClosedJaxpr, create_rewriter: Callable[[ClosedJaxpr], _Rewriter]
) -> ClosedJaxpr:
    """Rewrite `jaxpr` and its nested jaxprs. If nothing changes, return the same object."""
    rewriter = create_rewriter(jaxpr)
    has_changed = bool(rewriter)

    def rewrite_nested(inner: ClosedJaxpr) -> ClosedJaxpr:
        nonlocal has_changed
        result = _rewrite_recursively(inner, create_rewriter)
        has_changed |= result is not inner
        return result

    def hook(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        eqn = eqn if is_loop_fusible(eqn) else map_subjaxprs(eqn, rewrite_nested)
        return rewriter.bind_equation(eqn, inputs)

    is_flat = not has_changed and not any(parents for _, parents in walk_equations(jaxpr))
    if is_flat:
        return jaxpr
    result = rewrite_jaxpr(jaxpr, hook)
    return result if has_changed else jaxpr


def _can_time_program(program: ClosedJaxpr) -> bool:
    eqns = [eqn for eqn, _ in walk_equations(program)]
    # A trial run has neither the caller's named axes nor its symbolic sizes.
    if any("axis_name" in eqn.params or eqn.primitive.name == "dim_as_value" for eqn in eqns):
        return False
    values = [*program.invars, *(var for eqn in eqns for var in eqn.outvars)]
    return can_time(program) and _can_generate_arrays(values)


def _can_generate_arrays(values: Sequence[Var]) -> bool:
    """Return whether arrays like `values` have static sizes and fit together on one device."""
    if not timing_enabled() or not jax.sharding.get_abstract_mesh().empty:
        return False
    avals = [var.aval for var in values]
    if not all(isinstance(aval, ShapedArray) and aval.sharding.mesh.empty for aval in avals):
        return False
    nbytes = sum(shape.size * shape.dtype.itemsize for shape in _to_shapes(values))
    return isinstance(nbytes, int) and nbytes <= _MAX_MEMORY_FRACTION * free_memory()


def _to_shapes(values: Sequence[Var]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(get_shape(var), get_dtype(var)) for var in values]
