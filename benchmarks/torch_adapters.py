"""The torch adapters, compared with what torch users run without them."""

import dataclasses
import functools
import itertools
import timeit
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import circuits, pair_layers, resize
from benchmarks.harness import Case, Implementation, Options, Run
from benchmarks.workloads.circuit_models import Model, build_fnlib_circuit, with_shared_weights

CALL_COUNT = 200
BLOCK_COUNT = 2


def set_up_bridge(tensor_count: int, grad: bool, device: str) -> Run:
    """Set up a trivial function, called through the bridge and as a plain jitted call."""
    import jax
    import torch
    from fnlib_torch import to_torch

    def fn(*arrays: Any) -> Any:
        return sum(arrays) * 2

    bridged, jitted = to_torch(fn), jax.jit(fn)
    inputs = [torch.ones(16, device=device, requires_grad=grad) for _ in range(tensor_count)]
    arrays = [jax.numpy.ones(16) for _ in range(tensor_count)]

    def measure_microseconds(call: Callable[[], Any]) -> float:
        return sorted(timeit.repeat(call, number=CALL_COUNT, repeat=15))[7] / CALL_COUNT * 1e6

    def compute_metrics() -> dict[str, float]:
        jax_us = measure_microseconds(lambda: jitted(*arrays).block_until_ready())
        return {
            "jax_us": jax_us,
            "extra_us": measure_microseconds(lambda: bridged(*inputs)) - jax_us,
        }

    return Run(
        lambda: [bridged(*inputs) for _ in range(CALL_COUNT)][-1],
        step_count=CALL_COUNT,
        metrics=compute_metrics,
    )


def set_up_circuit(model: Model, task: str, options: Options) -> Run:
    from fnlib_torch import share_gpu, to_torch

    share_gpu()
    module = to_torch(with_shared_weights(build_fnlib_circuit(model))).to(options.device)
    return circuits.set_up_torch_module(module, task, options)


def set_up_stack(
    workload: pair_layers.Workload, block_count: int, device: str, mode: int | str | None
) -> Run:
    """Set up OpenFold3's stack. `mode` is an attention chunk size, a tuner or "accelerated"."""
    import torch
    from openfold3.core.model.latent.pairformer import PairFormerStack

    tuned = mode in ("default tuner", "fnlib tuner")
    module = PairFormerStack(
        **pair_layers.OPENFOLD_BLOCK,
        no_blocks=block_count,
        blocks_per_ckpt=None,
        tune_chunk_size=tuned,
    )
    weights = pair_layers.draw_weights(module.state_dict())
    module.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    module.to(device).eval()
    size = pair_layers.OPENFOLD_MAX_CHUNK_SIZE if tuned else None
    if mode in ("fnlib tuner", "accelerated"):
        import fnlib_torch

        if tuned:
            module.chunk_size_tuner = fnlib_torch.ChunkSizeTuner()
        else:
            fnlib_torch.accelerate(module)
    elif isinstance(mode, int):
        # As after tuning, the attention takes a quarter of the rows that the transition does.
        size = 4 * mode
        for block in module.blocks:
            block.forward = functools.partial(block.forward, _attn_chunk_size=mode)
    inputs, masks, cotangents = (
        [torch.tensor(x[None], device=device) for x in arrays]
        for arrays in (
            workload.draw_activations(0),
            workload.create_masks(),
            workload.draw_cotangents(),
        )
    )

    @torch.no_grad()
    def forward() -> Any:
        # OpenFold3's in-place path is faster, and overwrites the inputs.
        in_place = mode != "accelerated"
        copies = [x.clone() if in_place else x for x in inputs]
        return module(*copies, *masks, chunk_size=size, inplace_safe=in_place), None

    def backward() -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = module(*leaves, *masks, chunk_size=size)
        gradients = torch.autograd.grad(outputs, [*leaves, *module.parameters()], cotangents)
        return [*(x.detach() for x in outputs), *gradients[: len(leaves)]], gradients[len(leaves) :]

    def sample_results(result: Any) -> Any:
        # Concatenated, because a softmax makes some weights' gradients zero up to rounding.
        weight_gradients = result[1] and torch.cat([x.flatten() for x in result[1]])
        return workload.sample_results([x[0] for x in result[0]]), weight_gradients

    def compute_metrics() -> dict[str, float]:
        return {"size": module.chunk_size_tuner.choices[0].value} if mode == "fnlib tuner" else {}

    return Run(backward if workload.backward else forward, sample_results, metrics=compute_metrics)


def set_up_interpolate(job: resize.ResizeWorkload, device: str) -> Run:
    import fnlib_torch

    return job.set_up_torch(fnlib_torch.interpolate, device)


def create_cases(options: Options) -> Iterator[Case]:
    def create_candidate(
        setup: Callable[..., Run], *args: Any, required_module: str = "torch"
    ) -> Implementation:
        return Implementation("fnlib", functools.partial(setup, *args), [required_module])

    device = options.device
    for tensor_count, grad in itertools.product((1, 4), (False, True)):
        name = f"bridge, {tensor_count} in" + ", with autograd" * grad
        yield Case(
            name,
            create_candidate(set_up_bridge, tensor_count, grad, device),
            upper_bounds={"extra_us": 30},
        )

    for units, task in itertools.product((16, 64), ("gradient", "step")):
        model = Model("quad-tree", "cp", units)
        peer = functools.partial(circuits.set_up_cirkit, model, task, options)
        peers = [Implementation("cirkit eager", peer, ["cirkit"])]
        target = 2 if task == "gradient" else None
        yield Case(
            f"circuit {model} {task}",
            create_candidate(set_up_circuit, model, task, options),
            peers,
            target,
        )

    def create_stack_case(
        name: str, workload: Any, block_count: int, mode: str, peer_modes: Any, target: Any
    ) -> Case:
        def create_peer(peer_mode: Any) -> Implementation:
            label = f"size {peer_mode}" if isinstance(peer_mode, int) else peer_mode or "unchunked"
            setup = functools.partial(set_up_stack, workload, block_count, device, peer_mode)
            return Implementation(f"OpenFold3, {label}", setup, ["openfold3"])

        implementation = create_candidate(
            set_up_stack, workload, block_count, device, mode, required_module="openfold3"
        )
        return Case(name, implementation, list(map(create_peer, peer_modes)), target)

    workload = pair_layers.Workload("block", 256)
    backward_workload, on_gpu = dataclasses.replace(workload, backward=True), device == "cuda"
    sizes = [64, None] if on_gpu else [1, 2, 4, 8, 16, 32]
    yield create_stack_case(
        "accelerate N=256 forward", workload, BLOCK_COUNT, "accelerated", sizes, 2
    )
    yield create_stack_case(
        "accelerate N=256 with backward", backward_workload, 1, "accelerated", [32, None], None
    )
    for n in (256, 384):
        workload = dataclasses.replace(workload, n=n)
        yield create_stack_case(f"tuner N={n}", workload, 1, "fnlib tuner", ["default tuner"], 1.5)

    for job in resize.BICUBIC:
        peers = job.create_peers(device)
        yield Case(
            f"interpolate {job}",
            create_candidate(set_up_interpolate, job, device),
            peers,
            3,
            tolerance=2e-4,
        )
