"""Minibatch EM on a hidden tree over 28x28 images.

The peer on a GPU is PyJuice. The peer on a CPU is the checkout of fnlib that the environment
variable FNLIB_BASELINE names; the target is relative to release 0.1.0.
"""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import Case, Implementation, Options, Run
from benchmarks.workloads.circuit_models import load_images
from benchmarks.workloads.hidden_tree import build_fnlib_tree, build_pyjuice_tree, create_tree

STEP_SIZE = 0.1
SMOOTHING = 0.01


@dataclasses.dataclass(frozen=True)
class Workload:
    unit_count: int
    batch_size: int
    step_count: int

    def __str__(self) -> str:
        return f"tree EM {self.unit_count}"


# On a GPU, one call is an epoch of MNIST without its incomplete last batch.
GPU_WORKLOADS = [Workload(unit_count, 512, 117) for unit_count in (256, 32, 512)]
CPU_WORKLOADS = [Workload(32, 256, 64), Workload(128, 256, 32)]


def create_cases(options: Options) -> Iterator[Case]:
    def create_candidate(workload: Workload, **fit_options: Any) -> Implementation:
        setup = functools.partial(set_up_fnlib, workload, options, **fit_options)
        return Implementation("fnlib", setup)

    if options.device == "cpu":
        checkout = os.environ.get("FNLIB_BASELINE")
        for workload in CPU_WORKLOADS:
            peers = []
            if checkout:
                setup = functools.partial(
                    set_up_baseline, Path(checkout).resolve(), workload, options
                )
                peers.append(Implementation("fnlib baseline", setup))
            yield Case(f"{workload} float32", create_candidate(workload), peers, speedup=2)
        return

    for workload in GPU_WORKLOADS:
        # By default, PyJuice multiplies in 16 bits and accumulates in float32.
        candidate = create_candidate(workload, compute_dtype="bfloat16")
        setup = functools.partial(set_up_pyjuice, workload, options)
        peer = Implementation("PyJuice", setup, ["pyjuice", "cutlass_library"])
        yield Case(f"{workload} bfloat16", candidate, [peer], speedup=2)
    for workload in GPU_WORKLOADS:
        yield Case(f"{workload} float32", create_candidate(workload))


def set_up_fnlib(workload: Workload, options: Options, compute_dtype: str | None = None) -> Run:
    import jax
    import jax.numpy as jnp

    import fnlib.circuits as fc

    # A baseline checkout may lack the `compute_dtype` argument.
    dtype_options = {} if compute_dtype is None else {"compute_dtype": jnp.dtype(compute_dtype)}
    images = load_images(workload.batch_size * workload.step_count, options.data_directory)
    circuit = build_fnlib_tree(create_tree(options.data_directory), workload.unit_count)
    initial_log_likelihoods = fc.log_prob(circuit, images[: workload.batch_size], **dtype_options)
    metrics = {}

    def train_epoch() -> Any:
        fitted = fc.fit(
            circuit,
            images,
            optimizer=fc.EM(STEP_SIZE, SMOOTHING),
            batch_size=workload.batch_size,
            key=jax.random.key(0),
            shuffle=False,
            progress=False,
            **dtype_options,
        )
        metrics["first_epoch_log_likelihood"] = fitted.history[0].train
        return fitted.circuit

    return Run(train_epoch, lambda _: initial_log_likelihoods, workload.step_count, metrics.copy)


def set_up_baseline(checkout: Path, workload: Workload, options: Options) -> Run:
    sys.path.insert(0, str(checkout))
    import fnlib

    if Path(fnlib.__file__).parents[1] != checkout:
        raise ValueError(f"FNLIB_BASELINE must be a directory that contains fnlib, got {checkout}.")
    return set_up_fnlib(workload, options)


def set_up_pyjuice(workload: Workload, options: Options) -> Run:
    import pyjuice
    import torch
    from pyjuice.layer.kernels.c.input_layers import cat_backward_is_available

    start = time.perf_counter()
    check_cutlass_kernels()
    images = load_images(workload.batch_size * workload.step_count, options.data_directory)
    batches = torch.from_numpy(images).cuda().split(workload.batch_size)
    root = build_pyjuice_tree(create_tree(options.data_directory), workload.unit_count)
    circuit = pyjuice.compile(root, verbose=False).to("cuda:0")
    with torch.no_grad():
        initial_log_likelihoods = circuit(batches[0]).flatten()
    run_step = capture_pyjuice_step(circuit, batches[0])
    metrics = {
        "setup_s": time.perf_counter() - start,
        # PyJuice's 2.6.3 wheel omits this kernel's source, which its repository has.
        "has_categorical_kernel": float(cat_backward_is_available()),
    }

    def train_epoch() -> torch.Tensor:
        return torch.stack([run_step(batch) for batch in batches]).mean()

    def get_initial_value(log_likelihood: torch.Tensor) -> torch.Tensor:
        metrics["first_epoch_log_likelihood"] = log_likelihood.item()
        return initial_log_likelihoods

    return Run(train_epoch, get_initial_value, workload.step_count, metrics.copy)


def check_cutlass_kernels() -> None:
    """Compile PyJuice's CUTLASS kernels. If that fails, PyJuice only warns and uses Triton."""
    from pyjuice.layer.kernels import c as kernels

    if not (kernels.is_available() and kernels.ele_is_available() and kernels.par_is_available()):
        raise RuntimeError(
            "PyJuice's CUTLASS kernels did not load: they need nvcc and compute capability 9.0."
        )


def capture_pyjuice_step(circuit: Any, example_batch: Any) -> Callable[[Any], Any]:
    """Return a function that replays one CUDA graph of a whole EM step on a batch.

    PyJuice's `record_cudagraph` covers only the inner layers, and its documented training loop
    synchronizes with the host three times per step.
    """
    import torch

    batch = example_batch.clone()

    @torch.no_grad()
    def run_step() -> torch.Tensor:
        log_likelihood = circuit(batch).mean()
        circuit.backward(batch, flows_memory=0.0)
        circuit.mini_batch_em(STEP_SIZE, SMOOTHING)
        return log_likelihood

    # The EM update copies its hyperparameters to the device, which a graph cannot capture.
    create_tensor, constants = torch.tensor, {}

    def get_constant(values: list[float], **tensor_options: Any) -> torch.Tensor:
        if (key := repr(values)) not in constants:
            constants[key] = create_tensor(values, **tensor_options).cuda()
        return constants[key]

    parameters = [circuit.params, *(layer.params for layer in circuit.input_layer_group)]
    initial_values = [parameter.cpu() for parameter in parameters]
    run_step()  # This compiles and autotunes the kernels.
    graph = torch.cuda.CUDAGraph()
    with mock.patch.object(torch, "tensor", get_constant):
        run_step()
        with torch.cuda.graph(graph):
            log_likelihood = run_step()
    for parameter, value in zip(parameters, initial_values, strict=True):
        parameter.data.copy_(value)
    # Autotuning allocates a second copy of the parameter flows, which training does not need.
    torch.cuda.reset_peak_memory_stats()

    def replay_step(next_batch: torch.Tensor) -> torch.Tensor:
        batch.copy_(next_batch)
        graph.replay()
        return log_likelihood.clone()

    # The graph holds raw pointers into these objects.
    replay_step.buffers = circuit, constants
    return replay_step
