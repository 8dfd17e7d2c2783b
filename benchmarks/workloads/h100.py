"""The programs that `python -m benchmarks compile` compiles for an H100."""

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnlib.circuits as fc
from benchmarks.harness.h100 import compile_for_h100
from benchmarks.workloads.hidden_tree import build_fnlib_tree
from fnlib import chunking, fusion, layers
from fnlib.circuits._training import steps, trainer


@dataclasses.dataclass(frozen=True)
class Workload:
    """A program to compile.

    Attributes:
        name: The package, a colon and a description.
        compile: Returns the executable. It is called under `assume_h100`.
        upper_bounds: Targets for the metrics of `benchmarks.compile.measure_workload`, by name.
    """

    name: str
    compile: Callable[[], jax.stages.Compiled]
    upper_bounds: Mapping[str, float] = dataclasses.field(default_factory=dict)


def create_workloads(parents: np.ndarray) -> Iterator[Workload]:
    """`parents` describes the hidden tree, as in `benchmarks.workloads.hidden_tree`."""
    partial = functools.partial
    for dtype, memory_bound in [("bfloat16", {"temporary_mib": 1024}), ("float32", {})]:
        yield Workload(
            f"circuits: tree EM, 256 units, batch 512, {dtype}",
            partial(compile_tree_em, parents, 256, 512, dtype),
            {"kernel_launches": 400, **memory_bound},
        )
    yield Workload(
        "circuits: HMM EM, 4096 states, 512 x 128, bfloat16",
        partial(compile_hmm_em, 4096, 512, 128),
    )
    yield Workload("circuits: CP 64 Adam, batch 128", partial(compile_adam, 28, fc.CP(), 64, 128))
    yield Workload(
        "circuits: rank-1 CP 512 Adam, batch 128", partial(compile_adam, 28, fc.CP(1), 512, 128)
    )
    yield Workload("circuits: CP 64 log_prob, batch 128", partial(compile_log_prob, 28, 64, 128))
    yield Workload("chunking: chunk, attention over 16384", partial(compile_chunk, 16384, "1GiB"))
    yield Workload(
        "chunking: autochunk, attention over 16384", partial(compile_autochunk, 16384, "1GiB")
    )
    for suffix, has_gradient in [("", False), (", gradient", True)]:
        yield Workload(
            f"layers: Pairformer block, N=384, bfloat16{suffix}",
            partial(compile_pairformer_block, 384, has_gradient),
        )
    yield Workload("kernels: bicubic resize, 8x3x1024x1024 to 224", partial(compile_resize, 1024))
    yield Workload("fusion: sine gate, 4x3x256x256", partial(compile_fuse, 256))
    if importlib.util.find_spec("torch"):
        yield Workload(
            "fnlib_torch: MLP block, 4096x1024", partial(compile_torch_block, 4096, 1024)
        )


def compile_tree_em(
    parents: np.ndarray, unit_count: int, batch_size: int, compute_dtype: str
) -> jax.stages.Compiled:
    circuit = build_fnlib_tree(parents, unit_count)
    return _compile_training_step(
        circuit, batch_size, optimizer=fc.EM(0.1), compute_dtype=compute_dtype
    )


def compile_hmm_em(state_count: int, batch_size: int, length: int) -> jax.stages.Compiled:
    hmm = fc.build_hmm(fc.Categorical(64), units=state_count, key=jax.random.key(0))
    return _compile_training_step(
        hmm, batch_size, length, optimizer=fc.EM(0.1), compute_dtype="bfloat16"
    )


def compile_adam(
    side: int, layer: fc.Layer, unit_count: int, batch_size: int
) -> jax.stages.Compiled:
    circuit = _build_quad_tree(side, layer, unit_count)
    return _compile_training_step(circuit, batch_size, optimizer=optax.adam(0.01))


def compile_log_prob(side: int, unit_count: int, batch_size: int) -> jax.stages.Compiled:
    circuit = _build_quad_tree(side, fc.CP(), unit_count)
    return compile_for_h100(
        fc.log_prob, circuit, _create_spec(batch_size, side**2, dtype=jnp.uint8)
    )


def compile_chunk(length: int, budget: str) -> jax.stages.Compiled:
    attend = chunking.chunk(_attend, (0, None, None), budget=budget)
    return compile_for_h100(lambda *arrays: attend(*arrays), *[_create_spec(length, 8, 64)] * 3)


def compile_autochunk(length: int, budget: str) -> jax.stages.Compiled:
    attend = chunking.autochunk(_attend, budget)
    return compile_for_h100(lambda *arrays: attend(*arrays), *[_create_spec(length, 8, 64)] * 3)


def compile_pairformer_block(token_count: int, has_gradient: bool) -> jax.stages.Compiled:
    block = eqx.filter_eval_shape(layers.PairformerBlock, key=jax.random.key(0))
    single = _create_spec(token_count, 384, dtype=jnp.bfloat16)
    pair = _create_spec(token_count, token_count, 128, dtype=jnp.bfloat16)

    def apply_block(block: Any, single: jax.Array, pair: jax.Array, *masks: jax.Array) -> Any:
        def run_forward(*primals: Any) -> Any:
            return primals[0](*primals[1:], *masks, budget="16GiB")

        if not has_gradient:
            return run_forward(block, single, pair)
        outputs, run_backward = jax.vjp(run_forward, block, single, pair)
        return run_backward(outputs)

    masks = _create_spec(token_count), _create_spec(token_count, token_count)
    return compile_for_h100(apply_block, block, single, pair, *masks)


def compile_resize(side: int) -> jax.stages.Compiled:
    resize = functools.partial(layers.resize, size=(224, 224), mode="bicubic", antialias=True)
    return compile_for_h100(resize, _create_spec(8, 3, side, side))


def compile_fuse(side: int) -> jax.stages.Compiled:
    fused = fusion.fuse(lambda x, weight: (x * jnp.sin(weight)).reshape(-1) + 1)
    specs = _create_spec(4, 3, side, side), _create_spec(side)
    return compile_for_h100(lambda *arrays: fused(*arrays), *specs)


def compile_torch_block(row_count: int, width: int) -> jax.stages.Compiled:
    """Compile the XLA program that the `torch.compile` backend creates for CPU tensors."""
    import torch
    from fnlib_torch.backend import compile_graph
    from fnlib_torch.backend._calls import use_lowering_config
    from fnlib_torch.backend._observers import add_observer
    from fnlib_torch.backend._segment import Segment

    nn, segments = torch.nn, []
    block = nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    )
    compiled = torch.compile(block, backend=compile_graph, options={"speed_fallbacks": False})
    with torch.no_grad(), add_observer(lambda program, _: segments.append(program)):
        compiled(torch.zeros(row_count, width))
    (segment,) = (segment for segment in segments if isinstance(segment, Segment))
    specs = [
        _create_spec(*(spec.shape[axis] for axis in spec.order), dtype=spec.dtype)
        for spec in segment.subgraph.inputs
    ]
    with use_lowering_config(segment.subgraph.device):
        function = segment.create_function()
        return compile_for_h100(lambda *arrays: function(*arrays), *specs)


def _compile_training_step(
    circuit: fc.Circuit, batch_size: int, row_length: int | None = None, **fit_options: Any
) -> jax.stages.Compiled:
    """Compile the first step that `fit` would dispatch to an accelerator."""
    rows = np.zeros((batch_size, row_length or circuit.graph.variables), np.uint8)
    fit_options |= {"batch_size": batch_size, "key": jax.random.key(0), "progress": False}
    with (
        mock.patch.object(trainer, "run_step", side_effect=InterruptedError) as run_step,
        contextlib.suppress(InterruptedError),
    ):
        fc.fit(circuit, rows, **fit_options)
    return compile_for_h100(
        steps.take_step,
        *run_step.call_args.args,
        donate_argnames="state",
        compiler_options=steps.GPU_COMPILER_OPTIONS,
    )


def _build_quad_tree(side: int, layer: fc.Layer, unit_count: int) -> fc.Circuit:
    graph, key = fc.quad_tree((side, side)), jax.random.key(0)
    return fc.build(graph, fc.Categorical(256), layer, units=unit_count, key=key)


def _attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->qhk", queries, keys))
    return jnp.einsum("qhk,khd->qhd", weights, values)


def _create_spec(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)
