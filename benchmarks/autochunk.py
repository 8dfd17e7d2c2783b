"""`autochunk` compared with `jax.jit` on unmodified code, forward and backward."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.harness import Case, Implementation, Options, Run
from benchmarks.harness.memory import measure_temporary_mib


class Workload(NamedTuple):
    """The name of a function in `memory_programs`, its arguments and the conditions of the case."""

    factory: str
    arguments: tuple
    budget_mib: int
    is_gradient: bool = False


WORKLOADS = {
    "attention": Workload("create_attention", (4096,), 64),
    "dropout": Workload("create_attention", (2048, 8, 64, 0.1), 32),
    "pairformer": Workload("create_pairformer_block", (384,), 240),
    "loss": Workload("create_language_model_loss", (4096,), 64),
    "kernel": Workload("create_kernel_times_vector", (16384,), 64),
    "sinkhorn": Workload("create_sinkhorn", (8192,), 16),
    "scan": Workload("create_selective_scan", (4096,), 32),
    "neighbours": Workload("create_nearest_neighbours", (2048, 65536), 64),
    "attention-grad": Workload("create_attention", (4096,), 128, is_gradient=True),
    "loss-grad": Workload("create_language_model_loss", (4096,), 192, is_gradient=True),
}


def set_up_workload(name: str, is_chunked: bool) -> Run:
    import jax

    from benchmarks.workloads import memory_programs
    from fnlib.chunking import autochunk

    workload = WORKLOADS[name]
    unchunked, args = getattr(memory_programs, workload.factory)(*workload.arguments)

    def create_call(is_chunked: bool) -> Callable[[], Any]:
        fn = autochunk(unchunked, workload.budget_mib * 2**20) if is_chunked else unchunked
        if workload.is_gradient:
            return functools.partial(jax.jit(jax.grad(lambda *xs: fn(*xs).sum(), (0, 1))), *args)
        return functools.partial(jax.jit(fn), *args)

    call = create_call(is_chunked)

    def measure_memory() -> dict[str, float]:
        metrics = {"beyond_outputs_mib": (memory := measure_temporary_mib(call))}
        if is_chunked:
            metrics["percent_of_jit"] = 100 * memory / measure_temporary_mib(create_call(False))
        return metrics

    # Neighbours at almost equal distances may be swapped, so only the distances are compared.
    return Run(call, lambda y: y[0] if name == "neighbours" else y, metrics=measure_memory)


def create_cases(options: Options) -> Iterator[Case]:
    for name, workload in WORKLOADS.items():
        max_mib = max(1.1 * workload.budget_mib, workload.budget_mib + 32)
        bounds = {"percent_of_jit": 10, "beyond_outputs_mib": max_mib}
        yield Case(
            name,
            Implementation("fnlib", functools.partial(set_up_workload, name, True)),
            [Implementation("jax.jit", functools.partial(set_up_workload, name, False))],
            # The Sinkhorn plan recomputes its kernel in every iteration, to save memory.
            speedup=None if name == "sinkhorn" else 1,
            upper_bounds=bounds if options.device == "cpu" else {},
        )
