"""Compile JAX functions for an NVIDIA H100 on a machine that has no GPU.

This runs XLA's GPU pipeline (fusion, Triton GEMMs, Mosaic GPU, buffer assignment) without
autotuning, and executes nothing. The metrics compare programs and are not timings. It requires
JAX's CUDA plugin: `pip install "jax[cuda13]"`.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import re
from collections.abc import Callable, Generator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from fnlib.jaxprs import hlo
from fnlib.tuning import platforms

# The fields of XLA's GpuDeviceInfoProto, with the values of an H100 SXM.
_DEVICE_INFO = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "dnn_version": '"9.10.0"',
}
_TARGET_CONFIG = f"""
gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _DEVICE_INFO.items())} }}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 }}
device_description_str: "NVIDIA H100 80GB HBM3"
"""
# Instructions that only name or reinterpret buffers. Asynchronous pairs count at their start.
_NO_LAUNCH_OPCODES = frozenset(
    {
        "parameter",
        "constant",
        "tuple",
        "get-tuple-element",
        "bitcast",
        "opt-barrier",
        "after-all",
        "add-dependency",
    }
)
_NO_LAUNCH_TARGETS = frozenset({'"AllocateBuffer"'})
_SLICE_OPCODES = frozenset({"slice", "dynamic-slice", "gather"})
# The position of the update among the operands of instructions that run in place.
_UPDATE_OPERANDS = {"dynamic-update-slice": 1, "scatter": -1}


@dataclasses.dataclass(frozen=True)
class ExecutableMetrics:
    """Static costs of one call of an executable.

    A loop's body counts once per iteration. `kernel_launches` and `bytes_moved` take each
    conditional's cheapest branch (the fast path), and the `max_` fields its most expensive one.

    Attributes:
        kernel_launches: Fusions, library calls and copies.
        bytes_moved: The bytes that these read and write, ignoring caches.
        temporary_bytes: XLA's allocation beyond the arguments and the results.
        dynamic_loop_count: Loops whose trip count is unknown when compiling. Each counts once.
    """

    kernel_launches: int
    max_kernel_launches: int
    bytes_moved: int
    max_bytes_moved: int
    temporary_bytes: int
    dynamic_loop_count: int


class _Cost(NamedTuple):
    kernel_launches: int
    bytes_moved: int


def is_cuda_plugin_installed() -> bool:
    """Return whether `compile_for_h100` can run."""
    return any(
        "cuda" in name for name in importlib.metadata.entry_points(group="jax_plugins").names
    )


def compile_for_h100(
    function: Callable[..., Any], *args: Any, **jit_options: Any
) -> jax.stages.Compiled:
    """Compile `jax.jit(function, **jit_options)` for an H100.

    Args:
        function: The function to compile. Close over its static arguments.
        *args: Pytrees of arrays or of `jax.ShapeDtypeStruct`. Only shapes and dtypes are read.
        **jit_options: Arguments of `jax.jit`, such as `donate_argnums`.

    Returns:
        An executable that can be inspected but not called.
    """
    sharding = jax.sharding.make_single_device_sharding(_get_device())
    abstract_args = jax.tree.map(
        lambda leaf: leaf.update(sharding=sharding), jax.eval_shape(lambda: args)
    )
    with assume_h100():
        return jax.jit(function, **jit_options).lower(*abstract_args).compile()


def summarize_executable(compiled: jax.stages.Compiled) -> ExecutableMetrics:
    """Count the kernel launches, memory traffic and temporary memory of `compiled`."""
    module = hlo.parse_module(compiled.as_text())
    fast_path, slow_path = (_compute_cost(module, module.entry, select) for select in (min, max))
    return ExecutableMetrics(
        kernel_launches=fast_path.kernel_launches,
        max_kernel_launches=slow_path.kernel_launches,
        bytes_moved=fast_path.bytes_moved,
        max_bytes_moved=slow_path.bytes_moved,
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
        dynamic_loop_count=sum(
            instruction.opcode == "while" and _get_trip_count(instruction) is None
            for computation in module.computations.values()
            for instruction in computation
        ),
    )


@contextlib.contextmanager
def assume_h100() -> Generator[None]:
    """Make fnlib's trace-time choices, such as tile sizes, those for a GPU, and time nothing."""
    gpu_platforms = dict.fromkeys(platforms._PLATFORMS, platforms.GPU_PLATFORM)
    # The default device is part of JAX's cache keys, so CPU and GPU traces are not shared.
    with (
        mock.patch.dict(platforms._PLATFORMS, gpu_platforms),
        mock.patch.dict("os.environ", FNLIB_TUNE="off"),
        jax.default_device(jax.devices()[0]),
    ):
        yield


@functools.cache
def _get_device() -> jax.Device:
    if not is_cuda_plugin_installed():
        raise RuntimeError('Compiling for an H100 requires `pip install "jax[cuda13]"`.')
    jax.devices()  # Initializing the backends registers the plugin's compiler.
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=_TARGET_CONFIG, topology="1x1x1"
    )
    return topology.devices[0]


def _compute_cost(
    module: hlo.Module, computation: hlo.Computation, select_branch: Callable[..., _Cost]
) -> _Cost:
    kernel_launches = bytes_moved = 0
    for instruction in computation:
        opcode, repeat_count = instruction.opcode, 1
        if opcode in ("while", "conditional", "call", "async-start"):
            costs = [
                _compute_cost(module, module.computations[name], select_branch)
                for name in instruction.called
            ]
            if opcode == "conditional":
                costs = [select_branch(costs)]
            elif opcode == "while" and (trip_count := _get_trip_count(instruction)) is not None:
                # With a known trip count, the runtime does not evaluate the condition.
                repeat_count = trip_count
                costs = [costs[instruction.called.index(instruction.attributes["body"][1:])]]
        elif _is_kernel(instruction):
            costs = [_Cost(1, _count_bytes_moved(module, computation, instruction))]
        else:
            continue
        kernel_launches += repeat_count * sum(cost.kernel_launches for cost in costs)
        bytes_moved += repeat_count * sum(cost.bytes_moved for cost in costs)
    return _Cost(kernel_launches, bytes_moved)


def _get_trip_count(loop: hlo.Instruction) -> int | None:
    match = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.text)
    return int(match[1]) if match else None


def _is_kernel(instruction: hlo.Instruction) -> bool:
    return not (
        instruction.opcode in _NO_LAUNCH_OPCODES
        or instruction.opcode.endswith("-done")
        or instruction.attributes.get("custom_call_target") in _NO_LAUNCH_TARGETS
    )


def _count_bytes_moved(
    module: hlo.Module, computation: hlo.Computation, kernel: hlo.Instruction
) -> int:
    """Count each operand and result once, but only the part that a slice or an update accesses."""
    if kernel.opcode == "fusion":
        body = module.computations[kernel.called[0]]
        read_bytes = sum(_count_bytes_read(body, parameter) for parameter in body.parameters)
        return read_bytes + _count_bytes_written(body, body.root)
    read_bytes = sum(operand.nbytes for operand in computation.operands(kernel))
    return read_bytes + _get_result_bytes(kernel)


def _count_bytes_read(body: hlo.Computation, value: hlo.Instruction) -> int:
    """Return how much of `value` a fusion reads, following chains of casts and slices."""
    total = 0
    for user in body:
        if value.name not in user.operands:
            continue
        if user.opcode in ("bitcast", "convert") and not user.is_root:
            total += _count_bytes_read(body, user) * value.nbytes // max(1, user.nbytes)
        elif value.name in user.operands[1:]:
            return value.nbytes
        elif user.opcode in _SLICE_OPCODES:
            total += user.nbytes if user.is_root else _count_bytes_read(body, user)
        elif not (user.opcode in _UPDATE_OPERANDS and _is_output(body, user)):
            return value.nbytes
    return min(total, value.nbytes)


def _is_output(body: hlo.Computation, value: hlo.Instruction) -> bool:
    return value.is_root or all(
        user.opcode in ("bitcast", "tuple") and _is_output(body, user)
        for user in body
        if value.name in user.operands
    )


def _count_bytes_written(body: hlo.Computation, value: hlo.Instruction) -> int:
    operands = body.operands(value)
    if value.opcode in ("bitcast", "tuple"):
        return sum(_count_bytes_written(body, operand) for operand in operands)
    if value.opcode in _UPDATE_OPERANDS:
        return operands[_UPDATE_OPERANDS[value.opcode]].nbytes
    return _get_result_bytes(value)


def _get_result_bytes(instruction: hlo.Instruction) -> int:
    # A cuBLAS call returns its workspace after its result.
    is_cublas = "cublas" in instruction.attributes.get("custom_call_target", "")
    return instruction.shapes[0].nbytes if is_cublas else instruction.nbytes
