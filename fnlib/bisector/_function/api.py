"""`bisect`: diagnose a function whose result changes under `jax.jit`."""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fnlib.bisector._diagnosis import Diagnosis, Probe
from fnlib.bisector._function.bisection import FunctionBisector
from fnlib.bisector._function.classifier import ResultClassifier
from fnlib.bisector._function.comparison import Expectation, to_numpy
from fnlib.bisector._function.program import TracedProgram
from fnlib.bisector._function.session import Prefetcher, Result, Session
from fnlib.bisector._function.worker import Worker, WorkerError, WorkerSpec

# A smaller program compiles in less time than a second worker takes to start.
_MIN_PREFETCH_EQUATION_COUNT = 500


def bisect(
    fn: Callable[..., Any],
    *args: Any,
    reference: Any = None,
    check: Callable[[Any], Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float = 120.0,
    include_data: bool = False,
    progress: Callable[[Probe], None] | None = None,
) -> Diagnosis:
    """Find out whether, where and why `jax.jit(fn)(*args)` differs from `fn` run op by op.

    `fn` is traced in this process. It is compiled and run, many times, in a worker process.

    Args:
        fn: The function to diagnose. It may already be jitted.
        *args: Its arguments, as pytrees of concrete arrays and static values.
        reference: The expected result, or a function of `args` that computes it. The default is
            the op-by-op result.
        check: A predicate on the result. Any False in its answer, or an `AssertionError`, marks
            the result as wrong. Without `reference`, it replaces the comparison.
        rtol: The relative tolerance. The default is `eps ** 0.6`, or 7e-5 for float32.
        atol: The absolute tolerance. The default is `rtol` times the median magnitude of each
            output's nonzero elements.
        timeout: The seconds after which one run counts as a hang.
        include_data: Whether the reproducer may contain values from `args` and from closures.
        progress: Called with each probe when it ends.

    Returns:
        The verdict and, for a fault, its source line, remedies, workaround and reproducer.

    Raises:
        TypeError: If `fn` or `check` is not callable, or if `args` holds a tracer.
        ValueError: If a tolerance or `timeout` is out of range, or if `reference` does not have
            the structure and shapes of the result.
        RuntimeError: If the worker process cannot load the program.

    Example:
        >>> x = np.linspace(0.1, 0.9, 8, dtype="float32")
        >>> print(bisect(lambda a, b: jnp.sqrt(a * a - b * b), x, x))  # doctest: +SKIP
    """
    for name, value in {"rtol": rtol, "atol": atol}.items():
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and non-negative, got {value}.")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout}.")
    if check is not None and not callable(check):
        raise TypeError(f"check must be callable, got {type(check).__name__}.")
    with contextlib.ExitStack() as stack:
        spec = WorkerSpec.from_current_process()
        worker = stack.enter_context(contextlib.closing(Worker(spec)))
        program = TracedProgram.from_function(fn, args)
        worker.pickled_factory, info = program.pickle_runner_factory(), program.create_info()
        session = Session(worker, timeout, progress)
        if program.is_small and len(info.equations) >= _MIN_PREFETCH_EQUATION_COUNT:
            prefetcher = Prefetcher(Worker(spec, worker.pickled_factory), timeout)
            session.prefetcher = stack.enter_context(contextlib.closing(prefetcher))

        def create_classifier(outputs: list[Any], eager: Result) -> ResultClassifier:
            like, expected = to_numpy(outputs), None
            if reference is not None:
                expected = program.evaluate_reference(reference, like)
            elif check is None and not isinstance(eager, WorkerError):
                expected = to_numpy(eager)
            return ResultClassifier(
                info.output_names,
                Expectation(expected, like, rtol, atol) if expected else None,
                None if check is None else functools.partial(_passes_check, check, program),
            )

        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fnlib-")))
        bisector = FunctionBisector(program, info, session, directory, include_data)
        diagnosis = bisector.diagnose(create_classifier)
    return dataclasses.replace(diagnosis, probes=tuple(session.probes))


def _passes_check(check: Callable[[Any], Any], program: TracedProgram, outputs: list[Any]) -> bool:
    try:
        answer = check(program.traced.unflatten(outputs))
    except AssertionError:
        return False
    return all(np.all(leaf) for leaf in jax.tree.leaves(answer))
