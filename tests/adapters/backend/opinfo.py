"""Compare the backend with eager on torch's OpInfo samples: values, dtypes and gradients.

    python -m tests.adapters.backend.opinfo [-k REGEX] [--dtypes float32,int64] [--samples N]

An operator's samples are compiled together. Each compiled batch of floats is then run again on edge
values (subnormals, huge values, infinities, NaN and equal operands), where it must be finite
wherever eager is. With `--log FILE`, each result is appended to that file, and a later run skips
the operators that passed.
"""

import argparse
import collections
import copy
import dataclasses
import json
import logging
import math
import random
import re
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
from fnlib_torch.backend._backend import GraphCompiler
from fnlib_torch.backend._observers import add_observer
from fnlib_torch.backend._options import Options
from fnlib_torch.backend._passes.decompositions import get_decompositions
from fnlib_torch.backend._segment import Segment
from fnlib_torch.backend.lowerings import LOWERINGS
from fnlib_torch.backend.lowerings.interpolate_operator import create_interpolate
from torch._functorch.aot_autograd import aot_function
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

DTYPES = "float32,int64,bool,bfloat16,uint8,float64,float16,int32,complex64"
BATCH_SIZE = 16
# Relative and absolute. The absolute one is scaled by the largest magnitude, if that exceeds 1.
TOLERANCES = {
    torch.float64: (1e-7, 1e-9),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (1e-2, 4e-3),
    torch.bfloat16: (4e-2, 2e-2),
}
# Each kind of edge replaces about half of a tensor's elements by these values, with either sign.
EDGE_VALUES = {
    "subnormal": [1e-45, 1e-40, 1.1e-38],
    "tiny": [0.0, 1.2e-38, 1e-30, 1e-20, 1.0, 1 - 2**-24, 1 + 2**-23],
    "large": [20.0, 88.0, 95.0, 104.0, 1e4, 1e9],
    "nonfinite": [math.inf, math.nan, 0.0],
    "equal": None,  # All operands hold the same values.
}
UNINITIALIZED = re.compile(r"(new_)?empty.*|resize_|resize_as_")
# Which of several equal values `topk` returns is unspecified.
FIRST_RESULT_ONLY = {"topk"}
SKIPPED = {
    # Torch decomposes this deprecated alias itself, and then rounds some bytes differently.
    ("nn.functional.upsample_bilinear", torch.uint8),
    # Torch's own factorizations of singular matrices amplify the rounding error of a product.
    *((name, torch.complex64) for name in ("pca_lowrank", "svd_lowrank")),
    # An unstable sort of thousands of booleans consists of ties.
    *((name, torch.bool) for name in ("sort", "argsort")),
}
# In 16 bits, unstable sorts have ties, and the gradient of a one-element `normalize` is all error.
NO_16_BIT_GRADIENTS = {"topk", "msort", "nn.functional.normalize"}
# With two zeros and an infinity, eager's gradient is zero and AOTAutograd's formula gives NaN.
NO_NONFINITE_GRADIENTS = {"prod"}


@dataclasses.dataclass
class SweepResult:
    sample_count: int = 0
    gradient_count: int = 0
    edge_count: int = 0
    raised_error_count: int = 0
    untraceable_count: int = 0
    """Samples that AOTAutograd rejects, and that Dynamo would leave to eager."""
    lowered_operators: set = dataclasses.field(default_factory=set)
    failures: list = dataclasses.field(default_factory=list)


class UntraceableError(Exception):
    pass


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.operators.append(op)
        return op(*args, **kwargs or {})


class Sample:
    """An OpInfo sample, as a function of its tensors."""

    def __init__(self, info, sample):
        self.info, self.summary = info, sample.summary()[:400]
        self.leaves, self.tree = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]

    def __call__(self, tensors, is_traced=False):
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        first, args, kwargs = tree_unflatten(leaves, self.tree)
        # The backend makes this replacement in Dynamo's graph.
        is_replaced = is_traced and self.info.op is torch.nn.functional.interpolate
        op = create_interpolate(first.dtype) if is_replaced else self.info.op
        results = tree_leaves(op(first, *args, **kwargs))
        results = results[:1] if self.info.name in FIRST_RESULT_ONLY else results
        # Without a copy, torch would compute views and constants, and not their lowerings.
        return [x.clone() for x in results if isinstance(x, torch.Tensor)]

    def reaches_lowering(self):
        """Return whether eager accepts the sample, and calls an operator that can be lowered."""
        try:
            with OperatorRecorder() as recorder:
                results = self(self.tensors)
        except Exception:
            return False
        if not results or any(x.layout != torch.strided for x in results + self.tensors):
            return False
        return any(map(is_lowerable, recorder.operators[: -len(results)]))

    def with_tensors(self, tensors):
        sample = copy.copy(self)
        sample.tensors = tensors
        return sample


def is_lowerable(op):
    name = op.name().partition("::")[2].partition(".")[0]
    variants = [op, *get_overloads(name.removesuffix("_")), *get_overloads(f"_{name}_legit")]
    is_known = any(x in LOWERINGS or x in get_decompositions() for x in variants)
    return "upsample" in name or (is_known and name != "detach")


def get_overloads(name):
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def evaluate_samples(fn, samples):
    """Return, for each sample, its results, its inputs after the call and its gradients."""
    torch.manual_seed(0)
    inputs = [list(map(copy_tensor, sample.tensors)) for sample in samples]
    results = fn(inputs)
    roots = [x for x in tree_leaves(results) if x.requires_grad]
    leaves = [x for x in tree_leaves(inputs) if x.requires_grad]
    gradients = {}
    if roots and leaves:
        cotangents = list(map(create_cotangent, roots))
        values = torch.autograd.grad(roots, leaves, cotangents, materialize_grads=True)
        gradients = dict(zip(map(id, leaves), values, strict=True))
    return [
        {
            "result": ys,
            "input": xs,
            "gradient": [gradients[id(x)] for x in xs if id(x) in gradients],
        }
        for xs, ys in zip(inputs, results, strict=True)
    ]


def copy_tensor(x):
    clone = x.new_empty(0).detach()
    clone.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return (clone.conj() if x.is_conj() else clone).requires_grad_(x.requires_grad)


def create_cotangent(x):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(x)


def batch_samples(samples, is_traced=False):
    return lambda inputs: [fn(xs, is_traced) for fn, xs in zip(samples, inputs, strict=True)]


def compile_and_evaluate(samples, result):
    """Return the samples compiled without Dynamo, which would only add time, and their values."""
    has_reached_backend = False

    def record_operators(runnable, _):
        if isinstance(runnable, Segment):
            result.lowered_operators.update(str(step.call.op) for step in runnable.subgraph.steps)

    def track_compiler(compiler):
        def compile_graph(*args):
            nonlocal has_reached_backend
            has_reached_backend = True
            return compiler(*args)

        return compile_graph

    settings = GraphCompiler(Options(speed_fallbacks=False)).get_aot_settings()
    settings |= {key: track_compiler(fn) for key, fn in settings.items() if "compiler" in key}
    compiled = aot_function(batch_samples(samples, is_traced=True), **settings)
    try:
        with add_observer(record_operators):
            return compiled, evaluate_samples(compiled, samples)
    except Exception as error:
        if has_reached_backend:
            raise
        raise UntraceableError from error


def assert_values_close(actual_values, expected_values, sample):
    for kind, tensors in expected_values.items():
        for index, (actual, expected) in enumerate(zip(actual_values[kind], tensors, strict=True)):
            try:
                assert_tensor_close(actual, expected, expected.dtype, kind)
            except AssertionError:
                if expected.dtype not in TOLERANCES or actual.dtype != expected.dtype:
                    raise
                # Eager has rounding error too. Allow twice its largest distance from float64.
                exact = evaluate_in_float64(sample)[kind][index].double()
                eager_error = get_max_magnitude(expected.double() - exact)
                assert_tensor_close(actual.double(), exact, expected.dtype, kind, 2 * eager_error)


def assert_tensor_close(actual, expected, dtype, kind, extra_atol=0):
    rtol, atol = TOLERANCES.get(dtype.to_real(), (0, 0))
    atol = atol and atol * max(1, get_max_magnitude(expected)) + extra_atol
    message = f"{kind}: {{}}".format
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True, msg=message)


def assert_finite_where_eager_is(actual_values, expected_values, sample):
    """Check finiteness, and for elementwise operators also the values, where eager is finite."""
    is_elementwise = isinstance(sample.info, UnaryUfuncInfo | BinaryUfuncInfo)
    is_finite = all(x.isfinite().all() for x in expected_values["result"])
    skips_gradient = sample.info.name in NO_NONFINITE_GRADIENTS and not is_finite
    for kind in ["result"] if skips_gradient else ["result", "gradient"]:
        for actual, expected in zip(actual_values[kind], expected_values[kind], strict=True):
            is_valid = actual.isfinite()
            if is_elementwise and kind == "result" and expected.dtype in TOLERANCES:
                is_valid = actual.isclose(expected, *TOLERANCES[expected.dtype])
            is_wrong = expected.isfinite() & ~is_valid
            assert not is_wrong.any(), (
                f"{kind} is {actual[is_wrong][:3].tolist()}, "
                f"expected {expected[is_wrong][:3].tolist()}"
            )


def get_max_magnitude(x):
    return x.detach().abs().nan_to_num(0, 0, 0).max().item() if x.numel() else 0


def evaluate_in_float64(sample):
    tensors = [x.double() if x.is_floating_point() else x for x in sample.tensors]
    return evaluate_samples(batch_samples([sample]), [sample.with_tensors(tensors)])[0]


def insert_edge_values(x, values, seed):
    """Return a copy of `x`, with the same strides, that holds some of `values`."""
    x = copy_tensor(x)
    if not x.is_floating_point():
        return x
    storage = x.new_empty(0).detach().set_(x.untyped_storage())
    generator = torch.Generator().manual_seed(0 if values is None else seed)
    if values is None:
        storage.copy_(torch.rand((), generator=generator))
        return x
    signed = torch.tensor([*values, *(-value for value in values)], dtype=torch.float64)
    edges = signed[torch.randint(len(signed), storage.shape, generator=generator)].to(storage)
    is_replaced = (torch.rand(storage.shape, generator=generator) < 0.5).to(x.device)
    storage.copy_(torch.where(is_replaced, edges, storage))
    return x


def check_edge_values(compiled, samples, result):
    for name, values in EDGE_VALUES.items():
        edge_samples = [
            sample.with_tensors(
                [insert_edge_values(x, values, seed) for seed, x in enumerate(sample.tensors)]
            )
            for sample in samples
        ]
        try:
            expected = evaluate_samples(batch_samples(samples), edge_samples)
        except (RuntimeError, ValueError, IndexError):  # The values are outside eager's domain.
            continue
        try:
            actual = evaluate_samples(compiled, edge_samples)
        except Exception as error:
            result.failures.append(f"{name} values: raises {error!r:.300}")
            continue
        result.edge_count += len(samples)
        record_mismatches(assert_finite_where_eager_is, actual, expected, samples, result, name)


def record_mismatches(assert_match, actual, expected, samples, result, label):
    for actual_values, expected_values, sample in zip(actual, expected, samples, strict=True):
        try:
            assert_match(actual_values, expected_values, sample)
        except (AssertionError, ValueError, RuntimeError) as error:
            message = " ".join(str(error).split())
            result.failures.append(f"{label} values: {message} for {sample.summary}")


def check_batch(samples, result):
    try:
        expected = evaluate_samples(batch_samples(samples), samples)
    except Exception:  # Eager has no gradient for one of the samples.
        if len(samples) == 1:
            samples[0].tensors = [x.detach() for x in samples[0].tensors]
        check_separately(samples, result)
        return
    try:
        compiled, actual = compile_and_evaluate(samples, result)
    except Exception as error:
        if len(samples) > 1:
            check_separately(samples, result)
        elif isinstance(error, UntraceableError):
            result.untraceable_count += 1
        else:
            result.failures.append(f"raises {error!r:.300} for {samples[0].summary}")
        return
    result.sample_count += len(samples)
    result.gradient_count += sum(bool(values["gradient"]) for values in expected)
    record_mismatches(assert_values_close, actual, expected, samples, result, "sample")
    if any(x.is_floating_point() for sample in samples for x in sample.tensors):
        check_edge_values(compiled, samples, result)


def check_separately(samples, result):
    for sample in samples:
        check_batch([sample], result)


def check_errors(info, device, result):
    """Check that the inputs that eager rejects raise an error."""
    for error_input in info.error_inputs(device) if info.error_inputs_func else ():
        sample = Sample(info, error_input.sample_input)
        # A backend never sees `out=`. Copied inputs do not overlap, so eager is evaluated again.
        has_out = "out" in error_input.sample_input.kwargs
        if has_out or not raises_error(evaluate_samples, batch_samples([sample]), [sample]):
            continue
        if raises_error(compile_and_evaluate, [sample], result):
            result.raised_error_count += 1
        else:
            pattern = error_input.error_regex
            result.failures.append(f"no error {pattern!r:.100} for {sample.summary}")


def raises_error(fn, *args):
    try:
        fn(*args)
    except Exception:
        return True
    return False


def check_operator(info, dtype, device="cpu", max_samples=None, include_errors=False):
    """Check an operator's samples, or a seeded choice of `max_samples` of them."""
    result = SweepResult()
    if (info.full_name, dtype) in SKIPPED or UNINITIALIZED.fullmatch(info.name):
        return result
    if dtype not in info.supported_dtypes(device):
        return result
    # Random operators seed themselves in a way that tracing drops, so each batch is seeded instead.
    unseeded = mock.patch.object(
        common_methods_invocations, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)
    )
    with warnings.catch_warnings(action="ignore"), unseeded:
        torch.manual_seed(0)
        requires_grad = (
            (dtype.is_floating_point or dtype.is_complex)
            and info.supports_autograd
            and dtype in info.supported_backward_dtypes(device)
            and (dtype.itemsize > 2 or info.name not in NO_16_BIT_GRADIENTS)
        )
        inputs = list(info.sample_inputs(device, dtype, requires_grad=requires_grad))
        if max_samples is not None and len(inputs) > max_samples:
            inputs = random.Random(str(dtype)).sample(inputs, max_samples)
        samples = [Sample(info, sample_input) for sample_input in inputs]
        samples = [sample for sample in samples if sample.reaches_lowering()]
        for start in range(0, len(samples), BATCH_SIZE):
            check_batch(samples[start : start + BATCH_SIZE], result)
        if samples and include_errors:
            check_errors(info, device, result)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", type=re.compile, default="", help="only operators that match")
    parser.add_argument("--dtypes", default=DTYPES)
    parser.add_argument("--samples", type=int, help="the maximum for each operator and dtype")
    parser.add_argument("--errors", action="store_true", help="also check invalid inputs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable()  # Torch logs every error that a sample is expected to raise.
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    rows = {row["name"]: row for row in map(json.loads, lines)}
    for dtype in options.dtypes.split(","):
        for info in (info for info in op_db if options.k.search(info.full_name)):
            name, start = f"{info.full_name} {dtype}", time.process_time()
            if name in rows and not rows[name]["failures"]:
                continue
            result = check_operator(
                info, getattr(torch, dtype), options.device, options.samples, options.errors
            )
            seconds = round(time.process_time() - start, 1)
            rows[name] = vars(result) | {"name": name, "seconds": seconds}
            for failure in result.failures:
                print(f"{name}: {failure}", flush=True)
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(rows[name], default=sorted), file=log)
    totals = collections.Counter()
    for row in rows.values():
        totals.update({key: value for key, value in row.items() if isinstance(value, int)})
        totals["failure_count"] += len(row["failures"])
    reached = {op for row in rows.values() for op in row["lowered_operators"]}
    print(dict(totals), "\nlowerings not reached:", *sorted(set(map(str, LOWERINGS)) - reached))
    return bool(totals["failure_count"])


if __name__ == "__main__":
    sys.exit(main())
