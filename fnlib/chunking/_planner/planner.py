"""Fit a program into a budget: schedule it, size its loops and verify the compiled memory."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import Array

from fnlib.chunking._loop.job import Job
from fnlib.chunking._loop.loop import run_loop
from fnlib.chunking._loop.memory import compute_program_memory
from fnlib.chunking._loop.primitive import get_job, get_job_params
from fnlib.chunking._loop.size_search import SEARCH_TIMEOUT_SECONDS, predict_block_index
from fnlib.chunking._loop.sizing import SizingStrategy
from fnlib.chunking._planner.canonicalize import canonicalize
from fnlib.chunking._planner.plan import Loop, Plan
from fnlib.chunking._planner.region import Region
from fnlib.chunking._planner.scheduler import (
    MIN_SPLIT_BYTES,
    Step,
    compute_materialized_bytes,
    find_schedule,
)
from fnlib.chunking._planner.sinking import sink_loop_constants
from fnlib.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    Var,
    evaluate_equations,
    evaluate_jaxpr,
    format_location,
    get_subjaxprs,
    map_subjaxprs,
    read_atom,
)
from fnlib.jaxprs.liveness import estimate_peak_bytes, get_nbytes
from fnlib.tuning import Choice, NothingFitsError, Tuner, format_bytes

_PLAN_TIMEOUT_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes one plan.

    Attributes:
        budget: The bytes of working memory.
        tuner: Caches the sizes of loops.
        is_final: Whether the program will not be differentiated, so that custom rules can go.
        compiles_loops: Whether sizes are selected by compiling each loop, or from shapes alone.
        deadline: The `time.perf_counter()` after which no more loops are timed.
    """

    budget: int
    tuner: Tuner
    is_final: bool
    compiles_loops: bool = True
    deadline: float = dataclasses.field(
        default_factory=lambda: time.perf_counter() + _PLAN_TIMEOUT_SECONDS
    )

    def create_plan(self, program: ClosedJaxpr) -> Plan:
        """Return the plan for `program`, or raise a `NothingFitsError` that names the cause."""
        budget = self.budget
        initial_memory = min_memory = compute_program_memory(program, budget, self.tuner)
        if initial_memory <= budget:
            return Plan(budget, initial_memory, initial_memory, (), program)
        canonical = canonicalize(program, self.is_final)
        # XLA can store temporaries in the output buffers. If it does not, retry with less memory.
        max_target = budget + sum(map(get_nbytes, program.out_avals))
        for target, refinement in ((max_target, 1), (max_target, 3), (budget, 9)):
            scheduled, steps = _schedule_program(canonical, budget, target, refinement)
            # Tuning the loops of a schedule that is unlikely to fit would only delay the error.
            is_feasible = compute_materialized_bytes(steps) <= max_target
            planner = dataclasses.replace(self, compiles_loops=is_feasible)
            loop_budget = _compute_loop_budget(steps, budget, target) // refinement
            planned, loops = planner._size_loops(scheduled, steps, loop_budget)
            memory = compute_program_memory(planned, budget, self.tuner)
            if memory <= budget:
                return Plan(budget, initial_memory, memory, loops, planned)
            min_memory = min(min_memory, memory)
            if not is_feasible and memory > 1.25 * budget:
                break
        raise NothingFitsError(
            f"budget is {format_bytes(budget)}, but the best plan needs {format_bytes(min_memory)} "
            f"({min_memory} bytes) of working memory.{_describe_largest_value(scheduled, steps)}"
        )

    def _size_loops(
        self, program: ClosedJaxpr, steps: Sequence[Step], loop_budget: int
    ) -> tuple[ClosedJaxpr, tuple[Loop, ...]]:
        """Return the jaxpr of `steps`, with each loop sized to fit `loop_budget`."""
        loops: list[Loop] = []

        def evaluate_steps(*args: Array) -> list[Array]:
            variables = [*program.constvars, *program.invars]
            env = dict(zip(variables, [*program.consts, *args], strict=True))
            for step in steps:
                if isinstance(step, Region):
                    job, loop = self._size_region(step, loop_budget)
                    results = run_loop(job, (loop.size,), [env[var] for var in step.invars])
                    env.update(zip(step.outvars, results, strict=True))
                else:
                    eqn, loop = self._fit_equation(step, loop_budget)
                    evaluate_equations([eqn], env)
                if loop:
                    loops.append(loop)
            return [read_atom(env, atom) for atom in program.outvars]

        return jax.make_jaxpr(evaluate_steps)(*program.in_avals), tuple(loops)

    def _size_region(self, region: Region, loop_budget: int) -> tuple[Job, Loop]:
        # The cache key has the entire budget, so a size that still fits serves a tighter retry.
        job, inner_loops = region.to_job(SizingStrategy(self.budget, self.tuner)), ()
        choice = self._choose_size(job, max(loop_budget, 1))
        if choice is None:  # One slice is too large, so split it along another axis.
            body, inner_loops = self._fit_body(job.trace_block((1,)), loop_budget)
            job = dataclasses.replace(
                job, body=lambda _, *chunks: evaluate_jaxpr(body, *chunks), blocks=((1,),)
            )
            choice = Choice(1, f"one slice exceeds the available {format_bytes(loop_budget)}")
        eqn, (var, axis) = region.find_largest_value()
        where, axis = _describe_value(eqn, var.aval), axis if isinstance(axis, int) else None
        loop = Loop(where, axis, region.length, int(choice.value), choice.reason, inner_loops)
        return job if self.is_final else job.with_checkpoint(), loop

    def _choose_size(self, job: Job, loop_budget: int) -> Choice | None:
        if not self.compiles_loops:
            block = job.blocks[predict_block_index(job, loop_budget)]
            choice = Choice(math.prod(block), "chosen from shapes, as memory is tight")
            return choice if estimate_peak_bytes(job.trace_block(block)) <= loop_budget else None
        timeout = min(SEARCH_TIMEOUT_SECONDS, self.deadline - time.perf_counter())
        strategy = SizingStrategy(loop_budget, self.tuner, timeout=timeout)
        try:
            return strategy.choose_size(strategy.compute_key(job), lambda: job)
        except NothingFitsError:
            return None

    def _fit_equation(self, eqn: JaxprEqn, loop_budget: int) -> tuple[JaxprEqn, Loop | None]:
        """Fit a call of `chunk`, or the bodies of control flow, into `loop_budget`."""
        job = get_job(eqn)
        if job and len(job.blocks) > 1 and not job.is_empty and job.out_axes:
            return self._resize_chunk_call(eqn, job, loop_budget)
        inner_loops: list[Loop] = []

        def fit_body(body: ClosedJaxpr) -> ClosedJaxpr:
            body, loops = self._fit_body(body, loop_budget)
            inner_loops.extend(loops)
            return body

        if any(estimate_peak_bytes(body) > loop_budget for body in get_subjaxprs(eqn)):
            eqn = map_subjaxprs(eqn, fit_body)
        if not inner_loops:
            return eqn, None
        where = f"inside the {eqn.primitive.name}{format_location(eqn)}:"
        return eqn, Loop(where, None, 0, 0, "", tuple(inner_loops))

    def _resize_chunk_call(
        self, eqn: JaxprEqn, job: Job, loop_budget: int
    ) -> tuple[JaxprEqn, Loop]:
        loop_budget = max(1, min(loop_budget, getattr(job.strategy, "budget", None) or loop_budget))
        blocks = {math.prod(block): block for block in job.blocks}
        choice = self._choose_size(job, loop_budget) or Choice(min(blocks), "the smallest size")
        size, where = int(choice.value), _describe_value(eqn, job.out_avals[0])
        loop = Loop(where, job.out_axes[0][-1], math.prod(job.grid), size, choice.reason)
        strategy = SizingStrategy(None, self.tuner)
        job = dataclasses.replace(job, blocks=(blocks[size],), strategy=strategy, spans_batch=True)
        return eqn.replace(params=get_job_params(job)), loop

    def _fit_body(self, body: ClosedJaxpr, budget: int) -> tuple[ClosedJaxpr, tuple[Loop, ...]]:
        """Split `body` to fit `budget` as closely as possible. The plan is verified later."""
        if estimate_peak_bytes(body) <= max(budget, MIN_SPLIT_BYTES):
            return body, ()
        scheduled, steps = _schedule_program(canonicalize(body, self.is_final), budget, budget)
        return self._size_loops(scheduled, steps, _compute_loop_budget(steps, budget, budget))


def _schedule_program(
    program: ClosedJaxpr, budget: int, target: int, refinement: int = 1
) -> tuple[ClosedJaxpr, list[Step]]:
    """Schedule `program`, recomputing loop constants in each iteration only if they do not fit."""
    steps = find_schedule(program, budget, target, refinement)
    materialized_bytes = compute_materialized_bytes(steps)
    if materialized_bytes * refinement > target:
        sunk = sink_loop_constants(program, max(MIN_SPLIT_BYTES, budget // 4))
        if sunk is not program:
            sunk_steps = find_schedule(sunk, budget, target, refinement)
            if compute_materialized_bytes(sunk_steps) < materialized_bytes:
                return sunk, sunk_steps
    return program, steps


def _compute_loop_budget(steps: Sequence[Step], budget: int, target: int) -> int:
    """Return the bytes that the materialized values leave for each loop."""
    # XLA allocates one arena for the entire program, so the peak counts. Fusion makes the estimate
    # too high, which the lower bound corrects.
    return min(budget, max(target - compute_materialized_bytes(steps), budget // 8))


def _describe_value(eqn: JaxprEqn, aval: Any) -> str:
    size = format_bytes(get_nbytes(aval))
    return f"{aval.str_short(short_dtypes=True)} ({size}){format_location(eqn)}"


def _describe_largest_value(program: ClosedJaxpr, steps: Sequence[Step]) -> str:
    materialized = {var for step in steps for var in step.outvars}
    materialized -= {atom for atom in program.outvars if isinstance(atom, Var)}
    values = [(eqn, var.aval) for eqn in program.eqns for var in eqn.outvars if var in materialized]
    if not values:
        return ""
    largest = max(values, key=lambda value: get_nbytes(value[1]))
    return f" The largest value that must be materialized is {_describe_value(*largest)}."
