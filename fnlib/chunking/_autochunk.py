"""`autochunk`, which selects the axes and sizes of chunk loops automatically."""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array

from fnlib.chunking._frontend.differentiation import watch_differentiation
from fnlib.chunking._frontend.static_jit import jit_transform
from fnlib.chunking._loop.job import Job, create_program_job
from fnlib.chunking._loop.loop import run_loop
from fnlib.chunking._loop.primitive import can_defer, defer_job
from fnlib.chunking._planner.plan import Plan
from fnlib.chunking._planner.planner import Planner
from fnlib.jaxprs import evaluate_jaxpr, trace_function
from fnlib.tuning import NothingFitsError, Tuner, default_budget, default_tuner, parse_budget


def autochunk[**P, R](
    fn: Callable[P, R],
    budget: int | str | None = None,
    *,
    tuner: Tuner | None = None,
    verbose: bool = False,
) -> "Autochunked[P, R]":
    """Compile `fn` with its largest intermediate values split into loops that fit `budget`.

    The plan is made for the final program, so a backward pass or an outer `vmap` has its own plan.
    A function that already fits is unchanged.

    Args:
        fn: Any function that `jax.jit` can trace. Non-array leaves are static.
        budget: The bytes of working memory beyond the inputs and outputs, such as `2**28` or
            `"256MiB"`. The default is half of the device's free memory.
        tuner: Caches the tuned sizes. The default is `fnlib.tuning.default_tuner`.
        verbose: Whether to print each plan when it is made.

    Returns:
        A jitted function with the signature and the results of `fn`.

    Raises:
        NothingFitsError: When the result is called, if no plan fits. The message names the largest
            value that must be materialized.

    Example:
        >>> import jax.numpy as jnp
        >>> nearest = autochunk(lambda a, b: jnp.sort(abs(a[:, None] - b))[:, 0], budget="1MiB")
        >>> len(nearest.plan(jnp.ones(1024), jnp.ones(1024)).loops)
        1
    """
    budget = None if budget is None else parse_budget(budget)
    tuner = default_tuner if tuner is None else tuner
    return Autochunked(fn, _PlanningStrategy(budget, tuner, verbose))


@dataclasses.dataclass(frozen=True)
class _PlanningStrategy:
    """Runs a job by planning its entire program.

    Attributes:
        inlines_custom_rules: Whether custom derivative rules are dropped even if the program may
            still be differentiated.
    """

    budget: int | None
    tuner: Tuner = dataclasses.field(repr=False)
    verbose: bool
    inlines_custom_rules: bool = False

    def __call__(self, job: Job, operands: Sequence[Array], _: Sequence[Any]) -> list[Array]:
        if job.is_empty:
            return run_loop(job, job.blocks[0], operands)
        plan = self.create_plan(job)
        if self.verbose:
            print(plan)
        return evaluate_jaxpr(plan.program, *operands)

    def create_plan(self, job: Job) -> Plan:
        is_final = self.inlines_custom_rules or can_defer(job.sample)
        planner = Planner(self.budget or default_budget(), self.tuner, is_final)
        with jax.enable_x64(job.x64):
            return planner.create_plan(job.sample)


class Autochunked[**P, R]:
    """Call a function within a memory budget, or inspect its `plan`. `autochunk` returns it."""

    def __init__(self, fn: Callable[P, R], planning: _PlanningStrategy) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._strategy = fn, planning
        self._jitted = jit_transform(fn, functools.partial(_call_with_plan, planning))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._jitted(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """Make the plan for a call, without running it.

        Args:
            *args: The function's arguments, of which only shapes and dtypes are used.
            **kwargs: The function's keyword arguments.

        Returns:
            The plan, which prints as a readable summary.

        Raises:
            NothingFitsError: If no plan fits the budget.
        """
        program = trace_function(self._fn, args, kwargs).jaxpr
        strategy = dataclasses.replace(self._strategy, inlines_custom_rules=True)
        return strategy.create_plan(create_program_job(program, strategy))


def _call_with_plan(
    strategy: _PlanningStrategy, fn: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    traced = trace_function(fn, args, kwargs)
    job, operands = (
        create_program_job(traced.jaxpr, strategy),
        [*traced.jaxpr.consts, *traced.inputs],
    )
    if can_defer(traced.jaxpr):
        return traced.unflatten(defer_job(job, operands))
    try:
        return traced.unflatten(job.execute(*operands))
    except NothingFitsError as error:
        message = f"{error} Differentiate inside autochunk, as in autochunk(jax.grad(fn))."

    # Calls with custom derivative rules can be split only if they are never differentiated.
    def reject_differentiation(_: list[int]) -> None:
        raise NothingFitsError(message)

    inlining = dataclasses.replace(strategy, inlines_custom_rules=True)
    operands = watch_differentiation(operands, reject_differentiation)
    return traced.unflatten(dataclasses.replace(job, strategy=inlining).execute(*operands))
