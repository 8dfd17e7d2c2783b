"""`chunk` and its tuner: the quality and cost of tuning, and measured memory against the budget."""

import functools
import time
import timeit
from collections.abc import Callable, Iterator

from benchmarks.harness import Case, Implementation, Options, Run
from benchmarks.harness.memory import measure_temporary_mib

BUDGET_MIB = 64


def create_layer(name: str) -> tuple:
    """Return a function whose first argument is chunked, and its arguments."""
    import jax

    from benchmarks.workloads.memory_programs import (
        attend_rows,
        compute_squared_distances,
        create_normal,
    )

    if name == "triangle":
        weights = create_normal(2, 5, 128, 128) / 11
        return attend_rows, (
            create_normal(0, 256, 256, 128),
            create_normal(1, 4, 256, 256),
            weights,
        )
    if name == "transition":
        weights = create_normal(1, 128, 512) / 11, create_normal(2, 512, 128) / 22
        args = create_normal(0, 32768, 128), *weights
        return lambda x, up, down: jax.nn.silu(x @ up) @ down, args
    args = create_normal(0, 10007, 16), create_normal(1, 10007, 16), create_normal(2, 10007)
    return lambda x, y, v: jax.numpy.exp(-compute_squared_distances(x, y) / 16) @ v, args


def sweep_sizes(fn: Callable, args: tuple, tuned_size: int) -> dict[int, float]:
    """Time the entire loop at the tuned size and at powers of two, until one is 2.5x slower."""
    from fnlib.chunking import chunk

    def measure_size(size: int) -> float:
        return timeit.timeit(lambda: loops[size](*args).block_until_ready(), number=1)

    sizes = {tuned_size, *(2**power for power in range(len(args[0]).bit_length()))}
    loops = {size: chunk(fn, (0, None, None), size=size) for size in sizes}
    timings: dict[int, float] = {}
    for size in sorted(sizes):
        timings[size] = min(measure_size(size), measure_size(size))
        if size > tuned_size and timings[size] > 2.5 * min(timings.values()):
            break
    limit = 1.5 * min(timings.values())
    for size in [size for size in timings if size == tuned_size or timings[size] < limit] * 3:
        timings[size] = min(timings[size], measure_size(size))
    return timings


def set_up_tuned(name: str) -> Run:
    import jax

    from fnlib.chunking import ChunkSizeTuner, chunk

    fn, args = create_layer(name)
    in_axes, tuner = (0, None, None), ChunkSizeTuner()
    tune_size = functools.partial(tuner.tune, fn, *jax.block_until_ready(args), in_axes=in_axes)
    start = time.perf_counter()
    size = tune_size()
    tuning_seconds = time.perf_counter() - start

    def compare_with_sweep() -> dict[str, float]:
        timings = sweep_sizes(fn, args, size)
        return {
            "size": size,
            "best_size": min(timings, key=timings.__getitem__),
            "percent_above_best": 100 * (timings[size] / min(timings.values()) - 1),
            "tuning_s": tuning_seconds,
            "hit_us": 1e3 * min(timeit.repeat(tune_size, number=1000, repeat=3)),
        }

    call = functools.partial(chunk(fn, in_axes, tuner=tuner), *args)
    return Run(call, metrics=compare_with_sweep)


def set_up_unchunked(name: str) -> Run:
    import jax

    fn, args = create_layer(name)
    return Run(functools.partial(jax.jit(fn), *args))


def set_up_convolution_gradient(is_chunked: bool) -> Run:
    import jax

    from benchmarks.workloads.memory_programs import create_normal
    from fnlib.chunking import chunk

    def convolve(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.nn.gelu(jax.lax.conv(images, kernel, (1, 1), "SAME")).mean((2, 3))

    fn = chunk(convolve, (0, None)) if is_chunked else convolve
    gradient = jax.jit(jax.grad(lambda images, kernel: fn(images, kernel).sum(), 1))
    args = create_normal(0, 64, 16, 64, 64), create_normal(1, 32, 16, 3, 3) / 12
    return Run(functools.partial(gradient, *args))


def set_up_budgeted(mode: str) -> Run:
    import jax

    from benchmarks.workloads.memory_programs import create_normal
    from fnlib.chunking import chunk

    fn = chunk(lambda q, k: jax.nn.softmax(q @ k.T) @ k, (0, None), budget=BUDGET_MIB * 2**20)
    shape = (8192, 32)
    if "backward" in mode:
        fn = jax.grad(lambda q, k, attend=fn: (attend(q, k) ** 2).sum(), (0, 1))
    if "vmap" in mode:
        fn, shape = jax.vmap(fn), (16, 2048, 32)
    call = functools.partial(jax.jit(fn), create_normal(0, *shape), create_normal(1, *shape))
    return Run(call, metrics=lambda: {"beyond_outputs_mib": measure_temporary_mib(call)})


def create_cases(options: Options) -> Iterator[Case]:
    for name in ("triangle", "transition", "kernel"):
        yield Case(
            f"tuner-{name}",
            Implementation("fnlib", functools.partial(set_up_tuned, name)),
            [Implementation("jax.jit", functools.partial(set_up_unchunked, name))],
            upper_bounds={"percent_above_best": 15, "tuning_s": 5, "hit_us": 50},
        )
    yield Case(
        "convolution-gradient",
        Implementation("fnlib", functools.partial(set_up_convolution_gradient, True)),
        [Implementation("jax.jit", functools.partial(set_up_convolution_gradient, False))],
    )
    metric = "beyond_outputs_mib" if options.device == "cpu" else "working_mib"
    for mode in ("forward", "backward", "vmap-forward", "vmap-backward"):
        implementation = Implementation("fnlib", functools.partial(set_up_budgeted, mode))
        yield Case(f"budget-{mode}", implementation, upper_bounds={metric: BUDGET_MIB + 32})
