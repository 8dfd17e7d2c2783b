"""A subgraph that runs as one XLA program, or in torch where that is faster."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import torch
from torch import Tensor

from fnlib.chunking import autochunk
from fnlib.fusion import fuse, sink_transposes
from fnlib.tuning import Choice
from fnlib_torch import _torch_internals
from fnlib_torch._bridge.devices import get_jax_device
from fnlib_torch.backend._calls import use_lowering_config
from fnlib_torch.backend._executable import Executable
from fnlib_torch.backend._numerics.underflow import flushes_subnormals, has_suspect_zero
from fnlib_torch.backend._observers import OBSERVERS
from fnlib_torch.backend._options import Options
from fnlib_torch.backend._specs import TensorSpec
from fnlib_torch.backend._subgraph import Subgraph
from fnlib_torch.backend._tuning.segments import (
    TORCH,
    XLA,
    choose_by_timing,
    choose_without_timing,
    select_rewrites,
)


class Segment:
    """A subgraph with its XLA executable.

    Attributes:
        choice: Whether it runs in XLA or in torch, and why. None until the first call times both.
    """

    def __init__(
        self, subgraph: Subgraph, options: Options, is_deterministic: bool, is_entire_graph: bool
    ) -> None:
        self.subgraph = subgraph
        self.choice: Choice | None = choose_without_timing(subgraph, options, is_deterministic)
        self._options, self._is_deterministic = options, is_deterministic
        self._is_entire_graph = is_entire_graph
        self._rewrites = select_rewrites(subgraph, options, is_deterministic, is_entire_graph)
        self._compilation: Future[Any] | None = None
        self._flushes_subnormals = flushes_subnormals(subgraph.device)
        self._strided_outputs = [
            (index, spec)
            for index, (_, spec) in enumerate(subgraph.outputs)
            if not _is_row_major(spec)
        ]

    @property
    def runs_in_torch(self) -> bool:
        return self.choice is not None and self.choice.value == TORCH

    def create_function(self) -> Any:
        """Return the jitted function, which must be traced under `use_lowering_config`."""
        fused = fuse(sink_transposes(self.subgraph.compute_in_jax), rewrites=self._rewrites)
        return self._apply_budget(fused)

    def _apply_budget(self, jitted: Any) -> Any:
        if self._options.budget is None:
            return jitted
        chunked = autochunk(jitted, self._options.budget)
        return jax.jit(lambda *arrays: chunked(*arrays))

    def tune_rewrites(self) -> None:
        """Trace now if that involves timing, which concurrent compilations would disturb."""
        if self._rewrites == "tuned" and not self.runs_in_torch:
            _ = self._lowered

    def start_compilation(self, pool: Executor) -> None:
        """Trace in this thread and compile in `pool`, so that the next segment can be traced."""
        if self._compilation is None and not self.runs_in_torch:
            self._compilation = pool.submit(self._lowered.compile, self.compiler_options)

    @functools.cached_property
    def _lowered(self) -> Any:
        return self._lower_function(self.create_function)

    @functools.cached_property
    def executable(self) -> Executable:
        if self._compilation is None:
            compiled = self._lowered.compile(self.compiler_options)
        else:
            compiled = self._compilation.result()
        return Executable(compiled, self.subgraph.inputs, self.subgraph.device)

    @functools.cached_property
    def _verifier(self) -> Executable:
        jitted = jax.jit(self.subgraph.verify_in_jax)
        lowered = self._lower_function(lambda: self._apply_budget(jitted))
        compiled = lowered.compile(self.compiler_options)
        return Executable(compiled, self.subgraph.inputs, self.subgraph.device)

    @property
    def compiler_options(self) -> dict[str, Any]:
        # With excess precision, XLA drops a rounding to 16 bits that is followed by an upcast.
        options = {"xla_allow_excess_precision": False}
        if self.subgraph.device.type == "cpu":
            return options | {"xla_cpu_ftz": False}
        # This replaces atomic scatters and disables autotuning, whose choices vary between runs.
        return options | {"xla_gpu_deterministic_ops": True} if self._is_deterministic else options

    def _lower_function(self, create_function: Callable[[], Any]) -> Any:
        device = self.subgraph.device
        sharding = jax.sharding.make_single_device_sharding(get_jax_device(device))
        shapes = [
            jax.ShapeDtypeStruct(x.memory_shape, x.dtype, sharding=sharding)
            for x in self.subgraph.inputs
        ]
        with use_lowering_config(device):
            return create_function().lower(*shapes)

    def compute_in_xla(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Return the outputs, or None if an assumption does not hold for these values."""
        with _torch_internals.record_function("fnlib: XLA"):
            results = self.executable(tensors)
            is_valid = len(results) == len(self.subgraph.outputs) or results.pop()
            if self._flushes_subnormals and (not is_valid or has_suspect_zero(results)):
                (is_valid,) = self._verifier(tensors)
        if not is_valid:
            return None
        for index, spec in self._strided_outputs:
            # In place, because autograd forbids mutating a view that a compiled function returns.
            results[index].as_strided_(spec.shape, spec.strides)
        return results

    def run(self, *tensors: Tensor) -> list[Tensor]:
        for observer in OBSERVERS:
            observer(self, tensors)
        if self.choice is None:
            runners = {
                TORCH: lambda: self.subgraph.compute_in_torch(*tensors),
                XLA: lambda: self._run_in_xla(tensors),
            }
            self.choice = choose_by_timing(
                self.subgraph, self._rewrites, tensors, runners, self._is_entire_graph
            )
        if self.choice.value == TORCH:
            return self.subgraph.compute_in_torch(*tensors)
        return self._run_in_xla(tensors)

    def _run_in_xla(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = self.compute_in_xla(tensors)
        return self.subgraph.compute_in_torch(*tensors) if results is None else results


@functools.lru_cache(maxsize=512)
def get_segment(
    subgraph: Subgraph, options: Options, is_deterministic: bool, is_entire_graph: bool
) -> Segment:
    """Return the one segment that all layers and graphs with this subgraph share."""
    return Segment(subgraph, options, is_deterministic, is_entire_graph)


def _is_row_major(spec: TensorSpec) -> bool:
    return spec.strides == torch.empty(spec.shape, device="meta").stride()
