"""Decide, for each node of a graph, whether it is lowered to JAX or runs in torch."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fnlib.jaxprs import ClosedJaxpr, SourceLine
from fnlib_torch import _torch_internals
from fnlib_torch.backend._calls import OperatorCall, fill_defaults, lower_call
from fnlib_torch.backend._nodes import get_source_line, is_getitem
from fnlib_torch.backend._numerics.subnormals import check_scalar_arguments
from fnlib_torch.backend._options import Options, matches_operator
from fnlib_torch.backend._specs import SymbolBindings, TensorSpec, UnsupportedError
from fnlib_torch.backend._tuning.operators import is_cheaper_than_copy, is_faster_in_torch
from fnlib_torch.backend.lowerings import LOWERINGS


@dataclasses.dataclass(frozen=True)
class Fallback:
    """An operator that is not lowered, and runs in torch.

    Attributes:
        op: The overload's name, such as `"aten.digamma.default"`.
        reason: Why it is not lowered.
        line: The source line that calls it.
    """

    op: str
    reason: str
    line: SourceLine | None


@dataclasses.dataclass(frozen=True)
class LoweredNode:
    """A node's call and jaxpr, with one operand node for each of the call's inputs."""

    call: OperatorCall
    jaxpr: ClosedJaxpr
    operands: tuple[fx.Node, ...]


class Placement:
    """A classification of a graph's nodes. A node that is in none of its tables runs in torch.

    Attributes:
        scalars: The results of arithmetic on bound sizes.
        lowered: The nodes that have a jaxpr.
        free: Views and constants, which torch and XLA each recompute where they need them.
        fallbacks: The operators that run in torch.
        unaligned_calls: Those of them that do so because XLA would copy an input.
    """

    def __init__(
        self,
        graph: fx.Graph,
        bindings: SymbolBindings,
        options: Options,
        unaligned_inputs: Collection[fx.Node],
    ) -> None:
        self._bindings, self._options = bindings, options
        self._unaligned = set(unaligned_inputs)
        self._concrete_values: dict[fx.Node, Any] = {}
        self.scalars: dict[fx.Node, Any] = {}
        self.lowered: dict[fx.Node, LoweredNode] = {}
        self.free: set[fx.Node] = set()
        self.fallbacks: list[Fallback] = []
        self.unaligned_calls: dict[fx.Node, OperatorCall] = {}
        for node in graph.nodes:
            self._classify_node(node)

    def concretize_node(self, node: fx.Node) -> Any:
        """Return the node's value with a `TensorSpec` for each tensor."""
        if node not in self._concrete_values:
            if "val" not in node.meta:
                raise UnsupportedError("its shapes and dtypes were not traced")
            self._concrete_values[node] = self._bindings.concretize_value(node.meta["val"])
        return self._concrete_values[node]

    def _classify_node(self, node: fx.Node) -> None:
        if isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat):
            try:
                self.scalars[node] = self.concretize_node(node)
                return
            except UnsupportedError:
                pass
        if node.op != "call_function":
            return
        if is_getitem(node):
            if node.args[0] in self.free:
                self.free.add(node)
            return
        try:
            self.lowered[node] = self._lower_node(node)
        except UnsupportedError as reason:
            if _is_reported_fallback(node):
                fallback = Fallback(str(node.target), str(reason), get_source_line(node))
                self.fallbacks.append(fallback)
        else:
            if LOWERINGS[node.target].is_free:
                self.free.add(node)
                if self._unaligned.intersection(node.all_input_nodes):
                    self._unaligned.add(node)

    def _lower_node(self, node: fx.Node) -> LoweredNode:
        if node.target not in LOWERINGS:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            reason = "it draws from torch's generator" if is_random else "it has no lowering"
            raise UnsupportedError(reason)
        if any(_matches_node(pattern, node) for pattern in self._options.in_torch):
            raise UnsupportedError("the option in_torch names it")
        operands = []

        def concretize_argument(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return tuple(map(concretize_argument, argument))
            if not isinstance(argument, fx.Node):
                return argument
            if isinstance(value := self.concretize_node(argument), TensorSpec):
                operands.append(argument)
            return value

        args, kwargs = fill_defaults(node.target, node.args, node.kwargs)
        args = concretize_argument(args)
        kwargs = {name: concretize_argument(value) for name, value in kwargs.items()}
        call = OperatorCall(node.target, args, kwargs, self.concretize_node(node))
        if not any(call.outputs):
            raise UnsupportedError("it returns no tensor")
        check_scalar_arguments(call)
        if self._options.speed_fallbacks:
            if is_faster_in_torch(call):
                raise UnsupportedError("torch runs it faster")
            copied = [self.concretize_node(x) for x in operands if x in self._unaligned]
            if is_cheaper_than_copy(call, copied):
                self.unaligned_calls[node] = call
                raise UnsupportedError("XLA would copy its input, which is not 64-byte aligned")
        return LoweredNode(call, lower_call(call), tuple(operands))


def _is_reported_fallback(node: fx.Node) -> bool:
    """Return False for Python arithmetic, empty results and the channels-last pass's copies."""
    value = node.meta.get("val")
    is_empty = isinstance(value, torch.Tensor) and statically_known_true(value.numel() == 0)
    is_layout_copy = node.target is torch.ops.aten.contiguous.default
    return _torch_internals.is_operator(node.target) and not is_empty and not is_layout_copy


def _matches_node(pattern: str, node: fx.Node) -> bool:
    """Return whether `pattern` is the node's operator or its source line."""
    line = get_source_line(node)
    return matches_operator(pattern, node.target) or bool(line and line.is_at(pattern))
