"""`fuse` beside `jax.jit`, and the `torch.compile` backend beside eager torch and Inductor.

All five run the same programs on the same inputs. `python -m benchmarks fusion` runs each in a new
process. `python -m benchmarks.fusion` alternates among them in one process, which is less noisy.
With `--h100`, it compiles each program for an H100 instead, which needs no GPU.
"""

import argparse
import ctypes
import functools
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from benchmarks.harness import Case, Implementation, Options, Run
from benchmarks.harness.arrays import block_until_ready
from benchmarks.workloads.fusion_programs import PROGRAMS, BenchmarkProgram

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, the last at its maximum.
_MALLOC_OPTIONS = {-1: 2**30, -2: 2**26, -3: 2**25}
_RATIOS = (("jax.jit", "fuse"), ("Inductor", "backend"), ("eager", "backend"))


def retain_freed_memory() -> None:
    """Make glibc reuse freed memory, instead of returning it to the operating system.

    By default, whether it does so depends on the process's earlier allocations. If it does not,
    every call takes page faults on its result, so that times would depend on that history.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def set_up_jax(program: BenchmarkProgram, use_fuse: bool) -> Run:
    import jax
    import jax.numpy as jnp

    from fnlib.fusion import fuse

    retain_freed_memory()
    inputs = [jnp.array(x) for x in program.create_inputs()]
    call = (fuse if use_fuse else jax.jit)(functools.partial(program.fn, jnp))

    def run() -> Any:
        with jax.default_matmul_precision("highest"):  # Torch does not use TF32 by default.
            return call(*inputs)

    return Run(functools.partial(call, *inputs) if jax.default_backend() == "cpu" else run)


def set_up_torch(program: BenchmarkProgram, device: str, backend: str | None) -> Run:
    import torch

    retain_freed_memory()
    # Copy to torch's allocator, as a model's tensors are. NumPy's arrays are less aligned.
    inputs = [torch.tensor(x, device=device) for x in program.create_inputs()]
    call = program.fn
    if backend:
        call = torch.compile(call, backend=backend, fullgraph=True, dynamic=False)
    return Run(functools.partial(call, torch, *inputs))


def create_implementations(program: BenchmarkProgram, device: str) -> dict[str, Implementation]:
    implementations = [
        Implementation(name, functools.partial(set_up_jax, program, name == "fuse"))
        for name in ("fuse", "jax.jit")
    ] + [
        Implementation(name, functools.partial(set_up_torch, program, device, backend), ["torch"])
        for name, backend in (("backend", "fnlib"), ("eager", None), ("Inductor", "inductor"))
    ]
    return {implementation.name: implementation for implementation in implementations}


def create_cases(options: Options) -> Iterator[Case]:
    for program in PROGRAMS:
        by_name = create_implementations(program, options.device)
        yield Case(
            f"{program.name} in JAX",
            by_name["fuse"],
            [by_name["jax.jit"]],
            speedup=0.95,
            group="fuse",
            group_speedup=2,
        )
        yield Case(
            f"{program.name} in torch",
            by_name["backend"],
            [by_name["eager"], by_name["Inductor"]],
            speedup_over={"eager": 1 / 1.1},
            group="backend",
            group_speedup=1.5,
            group_peer="Inductor",
        )


def measure_alternating(
    calls: Mapping[str, Callable[[], Any]], round_count: int = 7, seconds: float = 0.015
) -> dict[str, float]:
    """Return the median milliseconds of each call, from short turns in random order."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    generator = random.Random(0)
    for _ in range(round_count):
        for name, call in generator.sample(list(calls.items()), len(calls)):
            time.sleep(0.02)  # OpenMP's idle threads keep spinning after torch's turn.
            for _ in range(3):  # Other turns have evicted the inputs from the cache.
                block_until_ready(call())
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                block_until_ready(call())
                samples[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(values) for name, values in samples.items()}


def format_results(results: Mapping[str, Mapping[str, float]]) -> str:
    """Format the milliseconds of each program and implementation as a Markdown table."""
    names = list(next(iter(results.values())))
    ratios = {key: [row[a] / row[b] for a, b in _RATIOS] for key, row in results.items()}
    rows = []
    for key, row in results.items():
        times = (f"{row[name]:.3g}" for name in names)
        rows.append([f"`{key}`", *times, *(f"{ratio:.2f}" for ratio in ratios[key])])
    summaries = (
        f"**{statistics.geometric_mean(column):.2f}, {statistics.median(column):.2f}**"
        for column in zip(*ratios.values(), strict=True)
    )
    rows.append(["**Geometric mean, median**", *[""] * len(names), *summaries])
    return format_table(["Program", *names, *(f"Ratio, {a} / {b}" for a, b in _RATIOS)], rows)


def describe_h100_compilation(program: BenchmarkProgram) -> list[str]:
    """Return the costs under `jax.jit`, and those of each rewrite that `fuse` would time."""
    import jax
    import jax.numpy as jnp

    from benchmarks.harness import h100
    from fnlib.fusion import Report
    from fnlib.fusion._rewrites import selection
    from fnlib.jaxprs import evaluate_jaxpr, inline_calls
    from fnlib.tuning import Tuner

    inputs = program.create_inputs()

    @functools.cache
    def compile_report(jaxpr: Any) -> Report:
        compiled = h100.compile_for_h100(functools.partial(evaluate_jaxpr, jaxpr), *inputs)
        report = Report.from_hlo(compiled.as_text() or "")
        metrics = h100.summarize_executable(compiled)
        actual = len(report.kernels), report.bytes_moved
        if actual != (expected := (metrics.kernel_launches, metrics.bytes_moved)):
            raise AssertionError(f"`report` counts {actual} in {program.name}, expected {expected}")
        return report

    def format_costs(jaxpr: Any) -> str:
        report = compile_report(jaxpr)
        return f"{len(report.kernels)}, {report.bytes_moved / 2**20:.2f}"

    original = inline_calls(jax.make_jaxpr(functools.partial(program.fn, jnp))(*inputs))
    rewrites = selection.find_cheaper_rewrites(original, Tuner(), compile_report)
    kinds = sorted({kernel.kind for kernel in compile_report(original).kernels})
    timed = "; ".join(f"{name}: {format_costs(jaxpr)}" for name, jaxpr in rewrites.items())
    return [f"`{program.name}`", ", ".join(kinds), format_costs(original), timed or "none"]


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", type=re.compile, default="", help="only programs that match")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--h100", action="store_true", help="compile for an H100; time nothing")
    options = parser.parse_args()
    programs = [program for program in PROGRAMS if options.k.search(program.name)]
    if options.h100:
        header = ["Program", "Kernel kinds", "`jax.jit`: launches, MiB", "Rewrites that are timed"]
        print(format_table(header, map(describe_h100_compilation, programs)))
        return
    results = {}
    for program in programs:
        implementations = create_implementations(program, options.device).items()
        calls = {name: implementation.setup().call for name, implementation in implementations}
        results[program.name] = measure_alternating(calls)
    print(format_results(results))


if __name__ == "__main__":
    main()
