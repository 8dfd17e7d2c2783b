"""The timing loop, its noise policy and the inputs on which candidates are timed.

Noise only ever adds time, so every estimate is a minimum. Candidates are measured again in
round-robin order, so that a slow period affects all of them.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from fnlib._common import is_prng_key
from fnlib.jaxprs import ClosedJaxpr, walk_equations

_MAX_RUNS = 200
_NOISE_PERIOD = 65_521  # A prime, so that the rows of a tiled array differ.


def timing_enabled() -> bool:
    """Check whether tuners may time candidates.

    Returns:
        False under `FNLIB_TUNE=off` and in a multi-process job, whose processes must agree.

    Raises:
        ValueError: If `FNLIB_TUNE` has an unknown value.
    """
    setting = os.environ.get("FNLIB_TUNE") or "on"
    if setting.lower() not in ("on", "1", "true", "off", "0", "false"):
        raise ValueError(f'FNLIB_TUNE must be "on" or "off", got {setting!r}.')
    return setting.lower() in ("on", "1", "true") and not jax.distributed.is_initialized()


def can_time(program: ClosedJaxpr) -> bool:
    """Check whether a program terminates without side effects on arbitrary inputs.

    Args:
        program: The jaxpr.

    Returns:
        False if it has an effect, a callback or a `while_loop`.
    """
    names = {eqn.primitive.name for eqn, _ in walk_equations(program)}
    return not (program.effects or "while" in names or any("callback" in name for name in names))


@contextlib.contextmanager
def outside_any_trace() -> Generator[None]:
    """Compile and execute functions in this context, even while another function is being traced.

    `jax_debug_nans` and `jax_debug_infs` are off inside it, because generated inputs may produce
    non-finite values where the caller's inputs do not.
    """
    with (
        jax.core.eval_context(),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def measure(run: Callable[[], Any], seconds: float = 0.02, runs: int = 2) -> float:
    """Time a function, excluding warm-up and interference from other processes.

    Args:
        run: The function. It must block until its result is ready.
        seconds: The approximate total duration of the measurement.
        runs: The minimum number of calls.

    Returns:
        The minimum duration of one call, in seconds.
    """
    min_seconds, deadline = math.inf, time.perf_counter() + seconds
    for run_count in range(1, max(_MAX_RUNS, runs) + 1):
        start = time.perf_counter()
        run()
        end = time.perf_counter()
        min_seconds = min(min_seconds, end - start)
        if run_count >= runs and end >= deadline:
            break
    return min_seconds


def update_timings[Candidate](
    timings: dict[Candidate, float],
    candidates: Iterable[Candidate],
    measure_candidate: Callable[[Candidate], float | None],
) -> None:
    """Measure each of `candidates` once more, and keep its minimum time in `timings`."""
    for candidate in candidates:
        if (seconds := measure_candidate(candidate)) is not None:
            timings[candidate] = min(seconds, timings.get(candidate, math.inf))


def format_timings(timings: Iterable[tuple[Any, float]]) -> str:
    """Format pairs of a candidate and its seconds for `Choice.reason`."""
    return ", ".join(f"{candidate}: {seconds * 1e3:.3g} ms" for candidate, seconds in timings)


def made_up(tree: PyTree) -> PyTree[Array]:
    """Generate concrete inputs for timing, even while tracing.

    Args:
        tree: A pytree of arrays, tracers or `ShapeDtypeStruct`s.

    Returns:
        Arrays of the same shapes and dtypes: floats in [0.1, 1), integer zeros and true booleans.
    """
    with outside_any_trace():
        return jax.tree.map(_generate_array, tree)


def _generate_array(leaf: Any) -> Array:
    aval = leaf if hasattr(leaf, "shape") else jax.typeof(leaf)
    if is_prng_key(aval):
        return jnp.zeros(aval.shape, aval.dtype)
    dtype = jax.dtypes.canonicalize_dtype(aval.dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        # Zero is always a valid index, and a true mask skips no work.
        return jax.device_put(np.full(aval.shape, dtype == np.bool_, dtype))
    # Sorting equal values would be unrealistically fast.
    noise = np.random.default_rng(0).uniform(0.1, 1, min(_NOISE_PERIOD, math.prod(aval.shape)))
    return jax.device_put(np.resize(noise.astype(dtype), aval.shape))
