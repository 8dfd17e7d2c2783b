"""`torch.compile(backend="fnlib")` beside eager and Inductor, on models and on `interpolate`.

Inductor's cache starts empty in each case, unless `TORCHINDUCTOR_CACHE_DIR` names a persistent one.
The `fusion` suite covers small programs.
"""

import atexit
import dataclasses
import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Case, Implementation, Options, Run
from benchmarks.harness.memory import measure_temporary_mib
from benchmarks.workloads.torch_models import MODELS, Compiler, set_up_generation

type Workload = Callable[[Compiler], Run]

_TORCH, _TRANSFORMERS = ["torch"], ["torch", "transformers"]


def create_compiler(backend: str, **options: Any) -> Compiler:
    def compile_function(fn: Any) -> Any:
        import torch
        import torch._dynamo  # Both backends need it, so it does not count in the first call.

        # `torch.compile` imports the backend, which does count.
        get_compiled = functools.cache(lambda: torch.compile(fn, backend=backend, options=options))
        return functools.wraps(fn, updated=())(lambda *a, **k: get_compiled()(*a, **k))

    return compile_function


def set_up_fnlib(workload: Workload) -> Run:
    run = workload(create_compiler("fnlib"))
    return dataclasses.replace(run, metrics=lambda: {"xla_share": measure_xla_share(run.call)})


def measure_xla_share(call: Callable[[], Any]) -> float:
    """Return the fraction of one call's time that is spent in XLA programs."""
    from torch.profiler import ProfilerActivity, profile, record_function

    with profile(activities=[ProfilerActivity.CPU]) as profiler, record_function("call"):
        call()
    times = {event.key: event.cpu_time_total for event in profiler.key_averages()}
    return times.get("fnlib: XLA", 0) / times["call"]


def set_up_inductor(workload: Workload) -> Run:
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = directory = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return workload(create_compiler("inductor"))


def create_case(name: str, workload: Workload, modules: list[str], **targets: Any) -> Case:
    peers = [
        Implementation("eager", lambda: workload(lambda fn: fn), modules),
        Implementation("Inductor", lambda: set_up_inductor(workload), modules),
    ]
    candidate = Implementation("fnlib", lambda: set_up_fnlib(workload), modules)
    return Case(name, candidate, peers, **targets)


def set_up_bicubic(
    size: int, channels_last: bool, align_corners: bool, device: str, compiler: Compiler
) -> Run:
    import torch
    from torch.nn.functional import interpolate

    image = torch.tensor(np.random.default_rng(0).random((1, 3, 500, 400), np.float32))
    layout = torch.channels_last if channels_last else torch.preserve_format
    image = image.to(device, memory_format=layout)
    call = compiler(lambda x: interpolate(x, size, mode="bicubic", align_corners=align_corners))
    return Run(lambda: call(image))


def set_up_attention(device: str, budget: str | None) -> Run:
    import torch

    def attend(query: Any, key: Any, value: Any) -> Any:
        return torch.softmax(query @ key.transpose(-2, -1) / 8, dim=-1) @ value

    torch.manual_seed(0)
    args = [torch.randn(1, 4, 8192, 64).to(device) for _ in range(3)]
    call = create_compiler("fnlib", budget=budget)(attend) if budget else attend

    def measure_memory() -> dict[str, float]:
        mib, eager = (measure_temporary_mib(functools.partial(fn, *args)) for fn in (call, attend))
        return {"temporary_mib": mib, "eager_mib": eager, "share_of_eager": mib / eager}

    return Run(lambda: call(*args), metrics=measure_memory if budget and device == "cpu" else dict)


def create_cases(options: Options) -> Iterator[Case]:
    device = options.device
    for model in MODELS:
        yield create_case(
            str(model),
            functools.partial(model.set_up, device),
            _TRANSFORMERS,
            # With batch statistics, eager's own gradients are 3% from those in float64.
            tolerance=0.05 if "resnet" in model.name and model.training else 1e-4,
            speedup_over={"eager": 1 / 1.1},
            first_call_speedup_over={"Inductor": 3},
            group="models",
            group_peer="Inductor",
            group_speedup=1.5,
        )
    generation = functools.partial(set_up_generation, device)
    yield create_case("distilgpt2 generation", generation, _TRANSFORMERS, speedup_over={"eager": 1})
    for size, channels_last, corners in itertools.product((256, 1024), *[(False, True)] * 2):
        name = f"bicubic to {size}{' channels_last' * channels_last}{' align_corners' * corners}"
        workload = functools.partial(set_up_bicubic, size, channels_last, corners, device)
        yield create_case(name, workload, _TORCH, tolerance=2e-4, speedup=3, group="bicubic")
    yield Case(
        "attention in 64 MiB",
        Implementation("fnlib", lambda: set_up_attention(device, "64MiB"), _TORCH),
        [Implementation("eager", lambda: set_up_attention(device, None), _TORCH)],
        upper_bounds={"share_of_eager": 0.1} if device == "cpu" else {},
    )
