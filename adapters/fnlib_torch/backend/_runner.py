"""Select the program for each call of a graph, with a bounded number of compilations.

XLA compiles for static shapes. A graph with symbolic sizes is specialized for the sizes of its
first call. When a size changes, as a key-value cache's length does, a generic program takes over:
operators that depend on a changing size run in torch, and all others in XLA. Sizes are specialized
again only once they have run for as long as a compilation takes.
"""

import collections
import contextlib
import gc
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Parameter

from fnlib.tuning import Choice, timing_enabled
from fnlib_torch import _torch_internals
from fnlib_torch._bridge.tensors import ALIGNMENT_BYTES
from fnlib_torch.backend._nodes import get_tensors
from fnlib_torch.backend._observers import OBSERVERS
from fnlib_torch.backend._options import Options, TorchSettings
from fnlib_torch.backend._placement import Placement
from fnlib_torch.backend._program import Program
from fnlib_torch.backend._specs import SymbolTable

type Sizes = tuple[int | None, ...]
"""A value for each symbolic size, or None where a generic program accepts any value."""

_MAX_SPECIALIZATIONS = 32
_MAX_CACHED_PROGRAMS = 256
_MAX_TRACKED_SIZES = 2**14


class GraphRunner:
    """Runs a functional graph of ATen operators, and compiles programs for it on demand.

    Args:
        module: The graph.
        options: The backend's options.
        kind: `"inference"`, `"forward"` or `"backward"`.
        on_runs_in_torch: Called with `kind` if the graph has static shapes and nothing in it turns
            out to be faster in XLA.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        options: Options,
        kind: str,
        on_runs_in_torch: Callable[[str], None],
    ) -> None:
        self._module, self._options, self._kind = module, options, kind
        self._on_runs_in_torch = on_runs_in_torch
        self._symbols = SymbolTable(module.graph)
        tensors = [x for node in module.graph.nodes for x in get_tensors(node)]
        self._uses_cuda = any(x.is_cuda for x in tensors)
        self._uses_complex = any(x.is_complex() for x in tensors)
        self._programs: dict[tuple[Sizes, TorchSettings], Program] = {}
        self._generic_sizes: Sizes | None = None
        self._generic_seconds: dict[Sizes, float] = collections.defaultdict(float)
        self._compile_seconds = 0.0

    def run(self, args: list[Any]) -> Any:
        """Run the graph. `args` is emptied, so that a backward pass can free saved tensors."""
        sizes = self._symbols.read_values(args)
        settings = TorchSettings.from_current_state(self._uses_cuda)
        if program := self._programs.get((sizes, settings)):
            return self._run_program(program, args)
        if self._should_specialize(sizes, settings):
            return self._run_specialized(sizes, settings, args)
        return self._run_generic(sizes, settings, args)

    def record_replacement(self, choice: Choice) -> None:
        """Record, for `explain`, that Dynamo's graph runs eagerly in place of this one."""
        for program in self._programs.values():
            program.replacement = choice

    def _should_specialize(self, sizes: Sizes, settings: TorchSettings) -> bool:
        if self._generic_sizes in (None, sizes) or self._options.requires_xla or OBSERVERS:
            return True
        return (
            self._generic_seconds.get(sizes, 0) > self._compile_seconds
            and len(self._programs) < _MAX_SPECIALIZATIONS
            and not settings.is_deterministic
            and timing_enabled()
        )

    def _run_specialized(self, sizes: Sizes, settings: TorchSettings, args: list[Any]) -> Any:
        start = time.perf_counter()
        program = self._create_program(sizes, settings, args)
        results = self._run_program(program, args)
        self._compile_seconds = max(self._compile_seconds, time.perf_counter() - start)
        if self._generic_sizes is None:
            self._generic_sizes = sizes
        if program.is_eager and not sizes and not self._options.requires_xla:
            self._on_runs_in_torch(self._kind)
        return results

    def _run_generic(self, sizes: Sizes, settings: TorchSettings, args: list[Any]) -> Any:
        pairs = zip(self._generic_sizes or (), sizes, strict=True)
        self._generic_sizes = generic = tuple(old if old == new else None for old, new in pairs)
        program = self._programs.get((generic, settings))
        program = program or self._create_program(generic, settings, args)
        if len(self._generic_seconds) > _MAX_TRACKED_SIZES:
            self._generic_seconds.clear()
        start = time.perf_counter()
        results = self._run_program(program, args)
        self._generic_seconds[sizes] += time.perf_counter() - start
        return results

    def _create_program(self, sizes: Sizes, settings: TorchSettings, args: list[Any]) -> Program:
        graph = self._module.graph
        with pause_garbage_collection():
            bindings = self._symbols.bind_values(sizes)
            placement = Placement(graph, bindings, self._options, _find_unaligned(graph, args))
            program = Program(
                self._module, placement, self._options, settings.is_deterministic, self._kind
            )
        if len(self._programs) >= _MAX_CACHED_PROGRAMS:
            self._programs.pop(next(iter(self._programs)), None)
        self._programs[sizes, settings] = program
        return program

    def _run_program(self, program: Program, args: list[Any]) -> Any:
        for observer in OBSERVERS:
            observer(program, args)
        with _torch_internals.record_function("fnlib: graph"):
            if not self._uses_complex:
                return program.run(args)
            # AOTAutograd runs the first call under a dispatch mode, in which torch's kernels lose
            # the conjugate views that they create internally, so that `pinverse` is wrong.
            with _torch_internals.suspend_alias_analysis_mode():
                return program.run(args)


@contextlib.contextmanager
def pause_garbage_collection() -> Generator[None]:
    """Disable the cyclic collector, which tracing triggers often with its long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _find_unaligned(graph: fx.Graph, args: Sequence[Any]) -> list[fx.Node]:
    """Return the inputs that XLA:CPU would copy on every call, such as memory-mapped weights."""
    return [
        node
        for node, x in zip(graph.find_nodes(op="placeholder"), args, strict=True)
        if type(x) in (Tensor, Parameter) and x.is_cpu and x.layout == torch.strided
        if x.data_ptr() % ALIGNMENT_BYTES
    ]
