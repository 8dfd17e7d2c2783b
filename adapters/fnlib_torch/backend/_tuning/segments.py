"""Decide whether a segment runs in XLA or in torch, by timing both on its first inputs.

A segment has no side effects, so it can run any number of times.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fnlib.jaxprs import walk_equations
from fnlib.jaxprs.primitives import Category, get_properties
from fnlib.tuning import Choice, default_tuner, free_host_memory, measure, timing_enabled
from fnlib_torch import _torch_internals
from fnlib_torch.backend._options import Options, Rewrites
from fnlib_torch.backend._subgraph import Subgraph
from fnlib_torch.backend.lowerings import LOWERINGS

XLA, TORCH, _XLA_ALONE = "XLA", "torch", "XLA alone"

# Torch finishes a segment within these limits in less time than a call of XLA takes.
_MAX_TRIVIAL_OPERATORS, _MAX_TRIVIAL_BYTES = 4, 2**14
_MIN_TUNED_BYTES, _MAX_TUNED_STEPS = 2**19, 64
# What a real call of XLA takes beyond a call in a timing loop: the backend's wrappers, and on a CPU
# waking XLA's threads, which torch's threads delay in a graph that alternates between the two.
_CUDA_OVERHEAD_SECONDS, _CPU_OVERHEAD_SECONDS, _MIXED_OVERHEAD_SECONDS = 20e-6, 60e-6, 150e-6
_MARGIN = 0.03
_MAX_ROUNDS = 4
_DECISIVE_RATIO = 1.5
_SECONDS_PER_MEASUREMENT = 0.004
_SPIN_SECONDS = 0.015  # OpenMP's threads go to sleep within this time.
_CUDA_CALLS_PER_SYNCHRONIZATION = 4


def select_rewrites(
    subgraph: Subgraph, options: Options, is_deterministic: bool, is_entire_graph: bool
) -> Rewrites:
    """Return the argument of `fuse`. By default it tunes where that is cheap and can pay off."""
    # Rewrites that are chosen by timing can round differently from one process to the next.
    if is_deterministic and options.rewrites in (None, "tuned"):
        return "untimed"
    if options.rewrites is not None:
        return options.rewrites
    if subgraph.device.type != "cpu" or options.requires_xla or not timing_enabled():
        return "untimed"
    # Tuning compiles a segment several times, which does not pay off if most of the graph's time
    # goes to matrix products or to operators in torch.
    eqns = (eqn for step in subgraph.steps for eqn, _ in walk_equations(step.jaxpr))
    has_product = any(get_properties(eqn).category is Category.KERNEL for eqn in eqns)
    is_large = _get_largest_bytes(subgraph) >= _MIN_TUNED_BYTES
    is_short = len(subgraph.steps) <= _MAX_TUNED_STEPS
    return "tuned" if is_entire_graph and is_large and is_short and not has_product else "untimed"


def choose_without_timing(
    subgraph: Subgraph, options: Options, is_deterministic: bool
) -> Choice | None:
    """Return the choice for a segment that must not or need not be timed, or else None."""
    if options.requires_xla:
        return Choice(XLA, "the options require it")
    if is_deterministic or not timing_enabled():
        return Choice(XLA, "timing is disabled")
    operator_count = sum(not LOWERINGS[step.call.op].is_free for step in subgraph.steps)
    largest_bytes = _get_largest_bytes(subgraph)
    if operator_count <= _MAX_TRIVIAL_OPERATORS and largest_bytes <= _MAX_TRIVIAL_BYTES:
        return Choice(TORCH, "too small for XLA")
    return None


def choose_by_timing(
    subgraph: Subgraph,
    rewrites: Rewrites,
    tensors: Sequence[Tensor],
    runners: Mapping[str, Callable[[], Any]],
    is_entire_graph: bool,
) -> Choice:
    """Return the faster of `runners`, which compute `subgraph` on `tensors`."""
    device = subgraph.device
    is_cuda = device.type == "cuda"
    free_bytes = torch.cuda.mem_get_info(device)[0] if is_cuda else free_host_memory()
    if 4 * max(x.nbytes for x in _get_intermediates(subgraph)) > free_bytes:
        return Choice(XLA, "torch's intermediates might not fit in memory")
    key = (
        "torch.compile segment",
        repr([(step.call, step.operands) for step in subgraph.steps]),
        repr(
            (subgraph.outputs, rewrites, is_entire_graph, [x.data_ptr() % 64 == 0 for x in tensors])
        ),
        torch.__version__,
        torch.cuda.get_device_name(device) if is_cuda else torch.get_num_threads(),
    )
    if is_cuda:
        runners = {
            name: functools.partial(_run_and_synchronize, run, device)
            for name, run in runners.items()
        }
    call_count = _CUDA_CALLS_PER_SYNCHRONIZATION if is_cuda else 1
    may_run_alone = is_entire_graph and not is_cuda
    cpu_overhead = _CPU_OVERHEAD_SECONDS if is_entire_graph else _MIXED_OVERHEAD_SECONDS
    overhead = _CUDA_OVERHEAD_SECONDS if is_cuda else cpu_overhead
    # Dispatch modes would slow down torch's operators, and would observe the extra runs.
    with _torch_internals.disable_dispatch_modes():
        return default_tuner.choose(
            key, lambda: _compare_runners(runners, call_count, may_run_alone, overhead)
        )


def _compare_runners(
    runners: Mapping[str, Callable[[], Any]],
    call_count: int,
    may_run_alone: bool,
    overhead_seconds: float,
) -> Choice:
    """Time XLA right after torch, whose idle threads keep spinning and take cores from XLA's.

    If `may_run_alone`, a call may as well follow no torch operator, so XLA's time is the mean of
    that with and that without those threads.
    """
    seconds = dict.fromkeys(runners, math.inf)
    min_seconds = dict.fromkeys([*runners, _XLA_ALONE], math.inf)
    for round_index in range(_MAX_ROUNDS):
        for name, run in runners.items():
            elapsed = measure(run, _SECONDS_PER_MEASUREMENT, 1) / call_count
            seconds[name] = min_seconds[name] = min(min_seconds[name], elapsed)
        if may_run_alone and seconds[XLA] < _SPIN_SECONDS:
            elapsed = measure(runners[XLA], _SPIN_SECONDS, 1)
            min_seconds[_XLA_ALONE] = min(min_seconds[_XLA_ALONE], min_seconds[XLA], elapsed)
            seconds[XLA] = (min_seconds[XLA] + min_seconds[_XLA_ALONE]) / 2
        ratio = seconds[TORCH] / (seconds[XLA] * (1 + _MARGIN) + overhead_seconds)
        # The first round includes one-time costs, such as page faults.
        if round_index and not 1 / _DECISIVE_RATIO < ratio < _DECISIVE_RATIO:
            break
    timings = ", ".join(f"{name}: {value * 1e3:.3g} ms" for name, value in seconds.items())
    return Choice(XLA if ratio > 1 else TORCH, f"timed ({timings})")


def _run_and_synchronize(run: Callable[[], Any], device: torch.device) -> None:
    """Queue several calls, because torch overlaps its launches with earlier kernels."""
    for _ in range(_CUDA_CALLS_PER_SYNCHRONIZATION):
        run()
    torch.cuda.current_stream(device).synchronize()


def _get_largest_bytes(subgraph: Subgraph) -> int:
    return max(x.nbytes for x in (*subgraph.inputs, *_get_intermediates(subgraph)))


def _get_intermediates(subgraph: Subgraph) -> list[Any]:
    steps = (step for step in subgraph.steps if not LOWERINGS[step.call.op].is_free)
    return [spec for step in steps for spec in step.call.outputs if spec]
