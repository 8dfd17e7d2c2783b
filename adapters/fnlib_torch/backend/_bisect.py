"""Trace a difference between the backend and eager torch to a line of torch code."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnlib import bisector
from fnlib.bisector import Culprit, Diagnosis, Expectation, Verdict, Workaround
from fnlib.jaxprs import evaluate_jaxpr
from fnlib_torch import _torch_internals
from fnlib_torch._bridge.tensors import to_numpy
from fnlib_torch.backend._calls import use_lowering_config
from fnlib_torch.backend._dry_run import dry_run
from fnlib_torch.backend._options import Options
from fnlib_torch.backend._segment import Segment
from fnlib_torch.backend._subgraph import Subgraph

type Tolerances = tuple[float | None, float | None]


def bisect(
    model: Callable[..., Any],
    *args: Any,
    options: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **settings: Any,
) -> Diagnosis:
    """Find out whether, where and why `model(*args)` differs between the backend and eager torch.

    Each XLA program of the call and of its backward pass is compared with torch on the same inputs.
    The first that differs is passed to `fnlib.bisector.bisect`.

    Args:
        model: A module or a function, or the result of `torch.compile`.
        *args: The arguments of `model`.
        options: The backend's options, for a model that is not compiled yet.
        rtol: The relative tolerance. The default depends on the dtype.
        atol: The absolute tolerance. The default depends on the dtype.
        **settings: Further arguments of `fnlib.bisector.bisect`.

    Returns:
        The diagnosis. Its workaround, if any, runs the culprit's source line in torch.

    Raises:
        ValueError: If the call runs no graph of the backend.
    """
    tolerances = rtol, atol
    mismatch = _find_mismatching_segment(model, args, options, tolerances)
    if mismatch is None:
        return Diagnosis(Verdict.AGREES, "every XLA program matches torch")
    segment, tensors = mismatch
    subgraph, jitted = segment.subgraph, segment.create_function()
    outputs = zip(subgraph.compute_in_torch(*tensors), subgraph.outputs, strict=True)
    reference = [x.permute(spec.order) for x, (_, spec) in outputs]
    arguments = [x.permute(spec.order) for x, spec in zip(tensors, subgraph.inputs, strict=True)]
    with use_lowering_config(subgraph.device):
        diagnosis = bisector.bisect(
            lambda *arrays: jitted(*arrays)[: len(subgraph.outputs)],
            *_to_arrays(arguments),
            reference=_to_arrays(reference),
            rtol=rtol,
            atol=atol,
            **settings,
        )
        if diagnosis.verdict is Verdict.WRONG_WITHOUT_JIT:
            reason = "it also differs from torch without fusion, so a single operator is the cause"
            culprit = _find_mismatching_operator(subgraph, tensors, tolerances)
            diagnosis = dataclasses.replace(diagnosis, reason=reason, culprit=culprit)
    culprit = diagnosis.culprit
    workaround = culprit and _create_workaround(model, args, options, culprit, tolerances)
    return dataclasses.replace(diagnosis, workaround=workaround)


def _find_mismatching_segment(
    model: Any, args: Sequence[Any], options: Any, tolerances: Tolerances
) -> tuple[Segment, list[Tensor]] | None:
    mismatches = []

    def compare_segment(runnable: Any, tensors: Sequence[Tensor]) -> None:
        if not isinstance(runnable, Segment) or mismatches:
            return
        actual = runnable.compute_in_xla(tensors)
        expected = runnable.subgraph.compute_in_torch(*tensors)
        if actual is not None and not _is_close(_to_arrays(actual), expected, tolerances):
            mismatches.append((runnable, [x.detach().clone() for x in tensors]))

    if not dry_run(model, args, {}, options, compare_segment):
        raise ValueError("No graph of the fnlib backend ran, so there is nothing to bisect.")
    return mismatches[0] if mismatches else None


def _find_mismatching_operator(
    subgraph: Subgraph, tensors: Sequence[Tensor], tolerances: Tolerances
) -> Culprit | None:
    for step, operands, results in subgraph.replay_steps(tensors):
        expected = [x for x, spec in zip(results, step.call.outputs, strict=True) if spec]
        outputs = evaluate_jaxpr(step.jaxpr, *_to_arrays(operands))[: len(expected)]
        if step.line and not _is_close(list(map(np.asarray, outputs)), expected, tolerances):
            return Culprit(step.line.file, step.line.line, step.line.text, str(step.call.op))
    return None


def _create_workaround(
    model: Any, args: Sequence[Any], options: Any, culprit: Culprit, tolerances: Tolerances
) -> Workaround | None:
    """Return the model with the culprit's line in torch, if that removes every mismatch."""
    location = f"{PurePath(culprit.file).name}:{culprit.line}"
    fixed: Any = {**(options or {}), "in_torch": [*Options.parse(options).in_torch, location]}
    model = _torch_internals.unwrap_compiled(model)
    if _find_mismatching_segment(model, args, fixed, tolerances):
        return None
    code = f'fixed = torch.compile(model, backend="fnlib", options={fixed!r})'
    return Workaround(code, True, torch.compile(model, backend="fnlib", options=fixed))


def _to_arrays(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [to_numpy(tensor.cpu()) for tensor in tensors]


def _is_close(actual: Sequence[Any], expected: Sequence[Tensor], tolerances: Tolerances) -> bool:
    reference = _to_arrays(expected)
    return Expectation(reference, reference, *tolerances).met_by(actual)
