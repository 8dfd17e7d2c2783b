"""Decide whether a small graph runs compiled or eagerly, by timing both with their backward passes.

A segment is timed against its own operators in torch. Those come from decompositions, and can be
much slower than the fused kernels that eager calls. Only this comparison includes that difference,
and the cost of alternating between XLA and torch.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fnlib.tuning import Choice, default_tuner, measure
from fnlib_torch import _torch_internals
from fnlib_torch.backend._nodes import get_tensors, is_getitem
from fnlib_torch.backend._tuning.segments import TORCH, XLA
from fnlib_torch.backend.lowerings import LOWERINGS

_MAX_NODES, _MAX_TOTAL_BYTES = 400, 2**30
_PURE_NAMESPACES = ("aten", "prims")
_ROUND_COUNT = 2
_SECONDS_PER_MEASUREMENT = 0.025  # Longer than OpenMP's threads spin after the other candidate.
_MARGIN = 0.03


def can_time_graph(graph: fx.Graph) -> bool:
    """Return whether an ATen graph is small and static, is on a CPU and has no side effects."""
    calls = [node for node in graph.nodes if node.op == "call_function" and not is_getitem(node)]
    if len(calls) > _MAX_NODES or not all(map(_is_pure, calls)):
        return False
    tensors = [x for node in graph.nodes for x in get_tensors(node)]
    if not all(x.is_cpu and x.layout == torch.strided for x in tensors):
        return False
    sizes = [x.numel() * x.element_size() for x in tensors]
    return all(isinstance(size, int) for size in sizes) and sum(sizes) <= _MAX_TOTAL_BYTES


def choose_implementation(
    module: fx.GraphModule,
    run_compiled: Callable[..., Any],
    args: Sequence[Tensor],
    is_in_torch: Callable[[], bool],
) -> Choice | None:
    """Return `XLA` if `run_compiled` is faster on `args` than Dynamo's `module`, or else `TORCH`.

    The result is None if a first run fails, or makes `is_in_torch()` true.
    """
    signature = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in args]
    modes = torch.is_grad_enabled(), _torch_internals.is_autocast_enabled(), torch.get_num_threads()
    key = "torch.compile graph", module.code, repr(signature), modes, torch.__version__
    # Detached arguments have no hooks, and are not part of the caller's autograd graph.
    detached = [x.detach().requires_grad_(x.requires_grad) for x in args]
    runners = {
        name: functools.partial(_run_forward_and_backward, fn, detached)
        for name, fn in ((TORCH, module.forward), (XLA, run_compiled))
    }
    # These hooks hide the extra runs from any that the caller has set, as checkpointing does.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        try:
            runners[XLA]()
        except RuntimeError:
            # The cotangents may be invalid. Any other error recurs in the caller's own call.
            return None
        if is_in_torch():
            return None
        return default_tuner.choose(key, lambda: _compare_implementations(runners))


def _compare_implementations(runners: Mapping[str, Callable[[], Any]]) -> Choice:
    seconds = dict.fromkeys(runners, math.inf)
    for name in [*runners] * _ROUND_COUNT:
        seconds[name] = min(seconds[name], measure(runners[name], _SECONDS_PER_MEASUREMENT, 1))
    timings = ", ".join(f"{name}: {value * 1e3:.3g} ms" for name, value in seconds.items())
    is_faster = seconds[XLA] * (1 + _MARGIN) < seconds[TORCH]
    return Choice(XLA if is_faster else TORCH, f"timed as a graph ({timings})")


def _run_forward_and_backward(fn: Callable[..., Any], args: Sequence[Tensor]) -> None:
    outputs = [y for y in fn(*args) if isinstance(y, Tensor) and y.requires_grad]
    if outputs and (inputs := [x for x in args if x.requires_grad]):
        # AOTAutograd would reject a later `retain_graph=True` if its first backward pass had none.
        cotangents = [y.detach() for y in outputs]
        torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True, allow_unused=True)


def _is_pure(node: fx.Node) -> bool:
    schema = _torch_internals.get_schema(node.target)
    if schema is None or schema.is_mutable or not schema.returns:
        return False
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_built_in = getattr(node.target, "namespace", None) in _PURE_NAMESPACES
    return node.target in LOWERINGS or (is_built_in and not is_random)
