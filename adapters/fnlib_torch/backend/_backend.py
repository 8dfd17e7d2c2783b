"""The entry point that `torch.compile(backend="fnlib")` resolves to."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import Parameter, functional
from torch.utils.checkpoint import CheckpointPolicy

from fnlib.tuning import timing_enabled
from fnlib_torch import _torch_internals
from fnlib_torch.backend._nodes import get_tensors, is_getitem
from fnlib_torch.backend._observers import OBSERVERS
from fnlib_torch.backend._options import Options
from fnlib_torch.backend._passes.channels_last import convert_to_channels_last
from fnlib_torch.backend._passes.decompositions import get_decompositions
from fnlib_torch.backend._passes.one_hot import DROPS_RANGE_CHECK, encode_one_hot
from fnlib_torch.backend._runner import GraphRunner, pause_garbage_collection
from fnlib_torch.backend._tuning.graphs import can_time_graph, choose_implementation
from fnlib_torch.backend._tuning.segments import TORCH
from fnlib_torch.backend.lowerings import LOWERINGS
from fnlib_torch.backend.lowerings.interpolate_operator import create_interpolate


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph from Dynamo. Use it as `torch.compile(model, backend="fnlib")`.

    Args:
        module: The captured graph.
        example_inputs: The graph's inputs in the first call.
        options: `budget`, a limit on working memory such as `2**28` or `"256MiB"`; `rewrites`, as
            for `fuse`; `speed_fallbacks=False` to run every lowered operator in XLA; and
            `in_torch`, a list of source lines and operators to run in torch.
        mode: `"max-autotune"` is equivalent to `rewrites="tuned"`.

    Returns:
        A function with the signature of `module`.

    Raises:
        ValueError: If `mode` or an option is unknown, or an option has an invalid value.
        TypeError: If an option has the wrong type.
    """
    compiler = GraphCompiler(Options.parse(options, mode), example_inputs)
    _replace_functions(module)
    with pause_garbage_collection():
        backend = _torch_internals.create_aot_backend(**compiler.get_aot_settings())
        run_compiled = backend(module, example_inputs)

    def run_programs(*args: Any) -> Any:
        if compiler.unwrapped_runner:
            return compiler.unwrapped_runner.run(list(args))
        return run_compiled(*args)

    def run_graph(*args: Any) -> Any:
        if compiler.awaits_timing and not OBSERVERS:
            compiler.time_graph(module, run_programs, args)
        # A checkpoint's recomputation must save the same tensors as its forward pass did.
        if compiler.has_switched and _torch_internals.has_saved_tensor_hooks():
            return run_programs(*args)
        if compiler.runs_in_torch and not OBSERVERS:
            # Skip AOTAutograd's wrappers and decompositions, which would only add time.
            return module.forward(*args)
        return run_programs(*args)

    return run_graph


class GraphCompiler:
    """Compiles the ATen graphs that AOTAutograd derives from one Dynamo graph.

    Attributes:
        runs_in_torch: Whether Dynamo's graph should run eagerly: it has been timed as faster, or
            all of these graphs have run and none uses XLA or a new layout.
        has_switched: Whether `runs_in_torch` became true during the caller's first backward pass.
        awaits_timing: Whether the next call should begin with `time_graph`.
        unwrapped_runner: The inference graph's runner, if AOTAutograd's wrappers would only pass
            on its arguments and results.
    """

    def __init__(self, options: Options, example_inputs: Sequence[Any] = ()) -> None:
        self._options = options
        self._input_count = len(example_inputs)
        self._has_plain_inputs = all(type(x) in (Tensor, Parameter) for x in example_inputs)
        self._may_time = self._has_plain_inputs and not options.requires_xla
        # The wrappers also turn off autocast and gradient recording.
        self._needs_no_mode_change = not _torch_internals.is_autocast_enabled() and not (
            torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in example_inputs)
        )
        self._runners: list[GraphRunner] = []
        self.awaits_timing = self.has_switched = False
        self.unwrapped_runner: GraphRunner | None = None
        self._has_new_layout = False
        self._kinds_in_torch: set[str] = set()
        self.runs_in_torch = False

    def get_aot_settings(self) -> dict[str, Any]:
        """Return the keyword arguments for AOTAutograd."""
        return {
            "inference_compiler": functools.partial(self._compile_aten_graph, kind="inference"),
            "fw_compiler": functools.partial(self._compile_aten_graph, kind="forward"),
            "bw_compiler": functools.partial(self._compile_aten_graph, kind="backward"),
            "partition_fn": self._partition_joint_graph,
            "decompositions": get_decompositions(),
        }

    def time_graph(
        self, module: fx.GraphModule, run_programs: Callable[..., Any], args: Sequence[Tensor]
    ) -> None:
        """Set `runs_in_torch` if `module` is faster on `args` than `run_programs`."""
        self.awaits_timing = False
        if not timing_enabled() or torch.are_deterministic_algorithms_enabled():
            return
        if _torch_internals.is_transform_active() or torch.is_anomaly_enabled():
            return
        choice = choose_implementation(module, run_programs, args, lambda: self.runs_in_torch)
        self.has_switched = False
        if choice is not None and choice.value == TORCH:
            self.runs_in_torch = True
            for runner in self._runners:
                runner.record_replacement(choice)

    def _compile_aten_graph(self, module: fx.GraphModule, _: Any, *, kind: str) -> Any:
        if kind == "inference":
            self._has_new_layout = convert_to_channels_last(module.graph)
        runner = GraphRunner(module, self._options, kind, self._record_runs_in_torch)
        self._runners.append(runner)
        if kind != "backward":
            is_repeatable = not _torch_internals.has_aot_side_effects()
            self.awaits_timing = self._may_time and is_repeatable and can_time_graph(module.graph)
        if kind == "inference" and self._has_plain_inputs and self._needs_no_mode_change:
            has_same_inputs = len(module.graph.find_nodes(op="placeholder")) == self._input_count
            if has_same_inputs and not _torch_internals.needs_aot_wrappers():
                self.unwrapped_runner = runner
        return _torch_internals.mark_boxed(runner.run)

    def _record_runs_in_torch(self, kind: str) -> None:
        self._kinds_in_torch.add(kind)
        is_complete = self._kinds_in_torch in ({"inference"}, {"forward", "backward"})
        if is_complete and not self._has_new_layout and not self.runs_in_torch:
            self.runs_in_torch, self.has_switched = True, kind == "backward"

    def _partition_joint_graph(self, joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        """Split forward from backward. Under a budget, large values are recomputed, not saved."""
        self._has_new_layout = convert_to_channels_last(joint.graph)
        self._may_time &= can_time_graph(joint.graph)
        if (budget := self._options.budget) is not None:
            for node in joint.graph.nodes:
                is_forward = node.meta.get("partitioner_tag") != "is_backward"
                if is_forward and _should_recompute(node, budget):
                    node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        return _torch_internals.partition_by_min_cut(joint, *args, **kwargs)


def _replace_functions(module: fx.GraphModule) -> None:
    """Replace the functions whose decompositions are unsuitable, in subgraphs too."""
    for submodule in [x for x in module.modules() if isinstance(x, fx.GraphModule)]:
        for node in submodule.graph.nodes:
            if node.target is functional.interpolate:
                # The result's dtype is not the input's under autocast.
                node.target = create_interpolate(node.meta["example_value"].dtype)
                submodule.recompile()
            elif node.target is functional.one_hot and DROPS_RANGE_CHECK:
                node.target = encode_one_hot
                submodule.recompile()


def _should_recompute(node: fx.Node, budget: int) -> bool:
    if is_getitem(node):
        return _should_recompute(node.all_input_nodes[0], budget)
    # A symbolic size is unbounded, so it counts as large.
    return node.target in LOWERINGS and not all(
        statically_known_true(x.numel() * x.element_size() <= budget // 4)
        for x in get_tensors(node)
    )
