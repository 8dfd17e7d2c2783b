"""Evaluate and train circuits on 28x28 images, compared with cirkit."""

import functools
import math
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Case, Implementation, Options, Run
from benchmarks.workloads.circuit_models import (
    BATCH_SIZE,
    Model,
    build_cirkit_circuit,
    build_fnlib_circuit,
    load_images,
    load_torch_batch,
    with_shared_weights,
)

# The number of steps in one call of `fit`. The time per step includes the call's setup.
CPU_STEP_COUNTS = {
    Model("quad-tree", "cp", 16): 64,
    Model("quad-tree", "cp", 64): 32,
    Model("quad-tree", "cp", 256): 8,
    Model("quad-graph", "cp", 64): 16,
    Model("quad-tree", "tucker", 16): 32,
}
GPU_STEP_COUNTS = dict.fromkeys(CPU_STEP_COUNTS, 128) | {Model("quad-tree", "cp", 512): 64}
REFERENCE_MODEL = Model("quad-tree", "rank-1", 512)
LEARNING_RATE = 1e-2

# The `mode` argument of `torch.compile`, or None for eager execution.
_CPU_COMPILE_MODES = {"eager": None, "compiled": "default"}
_GPU_COMPILE_MODES = _CPU_COMPILE_MODES | {"CUDA graphs": "reduce-overhead"}


def create_cases(options: Options) -> Iterator[Case]:
    is_cuda = options.device == "cuda"

    def create_candidate(setup: Callable[..., Run], *arguments: Any) -> Implementation:
        return Implementation("fnlib", functools.partial(setup, *arguments, options))

    def create_peers(model: Model, task: str) -> list[Implementation]:
        setup = functools.partial(set_up_cirkit, model, task, options)
        return [
            Implementation(f"cirkit {name}", functools.partial(setup, mode), ["cirkit"])
            for name, mode in (_GPU_COMPILE_MODES if is_cuda else _CPU_COMPILE_MODES).items()
        ]

    for model, step_count in (GPU_STEP_COUNTS if is_cuda else CPU_STEP_COUNTS).items():
        for task in ("forward", "gradient"):
            candidate = create_candidate(set_up_evaluation, model, task)
            yield Case(f"{model} {task}", candidate, create_peers(model, task), speedup=2)
        yield Case(
            f"{model} step",
            create_candidate(set_up_training, model, step_count),
            create_peers(model, "step"),
            speedup=4,
            upper_bounds={"to_first_step_s": 10},
            group="Adam steps",
            group_speedup=None if is_cuda else 5,
        )

    yield Case(
        f"{REFERENCE_MODEL} step",
        create_candidate(set_up_reference, 128 if is_cuda else 4),
        upper_bounds={"peak_mib": 2560} | ({"median_ms": 5} if is_cuda else {}),
    )
    for row_count in (6_000, 60_000):
        yield Case(f"log_prob of {row_count} rows", create_candidate(set_up_log_prob, row_count))


def fit_with_adam(circuit: Any, images: np.ndarray, epoch_count: int = 1) -> Any:
    import jax
    import optax

    import fnlib.circuits as fc

    return fc.fit(
        circuit,
        images,
        optimizer=optax.adam(LEARNING_RATE),
        epochs=epoch_count,
        batch_size=BATCH_SIZE,
        key=jax.random.key(0),
        shuffle=False,
        progress=False,
    )


def set_up_evaluation(model: Model, task: str, options: Options) -> Run:
    import equinox as eqx
    import jax

    import fnlib.circuits as fc

    circuit = with_shared_weights(build_fnlib_circuit(model))
    batch = load_images(BATCH_SIZE, options.data_directory)
    get_metrics = functools.partial(_measure_roofline, circuit, task, options)
    if task == "forward":
        return Run(lambda: fc.log_prob(circuit, batch), metrics=get_metrics)

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def compute_gradient(circuit: Any, batch: jax.Array) -> jax.Array:
        return -fc.log_prob(circuit, batch).mean()

    device_batch = jax.device_put(batch)
    return Run(
        lambda: compute_gradient(circuit, device_batch),
        lambda result: (result[0], compute_global_norm(jax.tree.leaves(result[1]))),
        metrics=get_metrics,
    )


def set_up_training(model: Model, step_count: int, options: Options) -> Run:
    import jax

    images = load_images(BATCH_SIZE * step_count, options.data_directory)
    start = time.perf_counter()
    circuit = build_fnlib_circuit(model)
    jax.block_until_ready(fit_with_adam(circuit, images[:BATCH_SIZE]).circuit)
    first_step_metrics = {"to_first_step_s": time.perf_counter() - start}

    circuit = with_shared_weights(circuit)
    # The log-likelihood in a second step on the same batch checks the first step's update.
    history = fit_with_adam(circuit, images[:BATCH_SIZE], epoch_count=2).history
    return Run(
        lambda: fit_with_adam(circuit, images).circuit,
        lambda _: [epoch.train for epoch in history],
        step_count,
        lambda: _measure_roofline(circuit, "step", options) | first_step_metrics,
    )


def set_up_cirkit(
    model: Model, task: str, options: Options, compile_mode: str | None = None
) -> Run:
    import torch

    module = build_cirkit_circuit(model, options.device)
    if compile_mode is not None:
        module = torch.compile(module, mode=compile_mode)
    return set_up_torch_module(module, task, options)


def set_up_torch_module(module: Any, task: str, options: Options) -> Run:
    """Set up `task` for a torch module that maps a batch to its log-likelihoods."""
    import torch

    batch = load_torch_batch(options.data_directory, options.device)
    optimizer = torch.optim.Adam(module.parameters(), LEARNING_RATE, fused=True)

    def run_backward() -> torch.Tensor:
        optimizer.zero_grad()
        loss = -module(batch).mean()
        loss.backward()
        return loss.detach()

    def run_step() -> torch.Tensor:
        loss = run_backward()
        optimizer.step()
        return loss

    if task == "forward":
        return Run(torch.no_grad()(lambda: module(batch).flatten()))
    if task == "gradient":
        return Run(
            run_backward,
            lambda loss: (loss, compute_global_norm(p.grad.cpu() for p in module.parameters())),
        )
    return Run(lambda: (-run_step(), -run_step()), step_count=2)


def set_up_reference(step_count: int, options: Options) -> Run:
    circuit = build_fnlib_circuit(REFERENCE_MODEL)
    images = load_images(BATCH_SIZE * step_count, options.data_directory)
    return Run(lambda: fit_with_adam(circuit, images).history[0].train, step_count=step_count)


def set_up_log_prob(row_count: int, options: Options) -> Run:
    import fnlib.circuits as fc

    circuit = build_fnlib_circuit(Model("quad-tree", "cp", 16))
    images = load_images(row_count, options.data_directory)
    return Run(lambda: fc.log_prob(circuit, images))


def compute_global_norm(arrays: Iterable[Any]) -> float:
    return math.sqrt(sum(np.square(np.asarray(array)).sum(dtype=float) for array in arrays))


def _measure_roofline(circuit: Any, task: str, options: Options) -> dict[str, float]:
    """Return the time of the task's matrix products and parameter traffic at a CPU's peak rates.

    The estimate excludes exponentials, logarithms and the traffic of activations.
    """
    import jax
    import jax.numpy as jnp

    if options.device != "cpu":
        return {}

    def measure_min_seconds(call: Callable[[], Any]) -> float:
        return min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=5))

    matrix, vector = jnp.ones((1024, 1024)), jnp.ones(2**25)
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)

    def increment_in_place() -> jax.Array:
        nonlocal vector
        vector = increment(vector)
        return vector

    matmul_seconds = measure_min_seconds(lambda: jnp.dot(matrix, matrix, precision="highest"))
    flop_rate = 2 * len(matrix) ** 3 / matmul_seconds
    byte_rate = 2 * vector.nbytes / measure_min_seconds(increment_in_place)

    network = circuit.plan.network
    edge_count = sum(
        network.count_parameters(node.signature) for node in network.nodes if node.inputs
    )
    # An Adam step reads and writes each parameter and its two moments.
    matmul_count, pass_count = {"forward": (1, 1), "gradient": (3, 2), "step": (3, 6)}[task]
    flop_count = matmul_count * 2 * BATCH_SIZE * edge_count
    byte_count = pass_count * 4 * circuit.parameter_count
    return {"roofline_ms": 1e3 * (flop_count / flop_rate + byte_count / byte_rate)}
