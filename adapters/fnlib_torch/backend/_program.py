"""A graph at bound sizes, as generated Python code that calls segments and torch operators."""

import functools
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import fx

from fnlib.tuning import Choice, timing_enabled
from fnlib_torch import _torch_internals
from fnlib_torch._bridge.tensors import to_torch_dtype
from fnlib_torch.backend._nodes import add_call, is_getitem
from fnlib_torch.backend._options import Options
from fnlib_torch.backend._placement import Placement
from fnlib_torch.backend._schedule import (
    NodeGroup,
    create_subgraph,
    get_template_spec,
    schedule_nodes,
)
from fnlib_torch.backend._segment import Segment, get_segment
from fnlib_torch.backend._tuning.split_product import SplitProduct, can_split_product


class Program:
    """The executable form of a graph.

    Attributes:
        kind: `"inference"`, `"forward"` or `"backward"`.
        fallbacks: The operators that are not lowered.
        segments: The segments in execution order, with repeats.
        replacement: Why the graph runs eagerly instead, if it does.
        run: Takes a list of arguments, which it empties so that saved tensors can be freed.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        placement: Placement,
        options: Options,
        is_deterministic: bool,
        kind: str,
    ) -> None:
        self.kind, self.fallbacks = kind, placement.fallbacks
        self.segments: list[Segment] = []
        self.replacement: Choice | None = None
        self._placement = placement
        self._has_split_product = False
        self._may_time = timing_enabled() and not is_deterministic
        self._graph = _torch_internals.create_boxed_graph()
        self._copies = {
            node: self._graph.placeholder(node.name)
            for node in module.graph.find_nodes(op="placeholder")
        }
        schedule = list(schedule_nodes(module.graph, placement))
        group_count = sum(not isinstance(item, fx.Node) for item in schedule)
        self._is_single_segment = group_count == 1 and not self.fallbacks
        for item in schedule:
            if not isinstance(item, fx.Node):
                self._add_segment(item, options, is_deterministic)
            elif item.op == "output":
                self._add_output(item)
            else:
                self._get_value(item)
        self.run = fx.GraphModule(module, self._graph).forward
        for segment in self.segments:
            segment.tune_rewrites()
        with ThreadPoolExecutor() as pool:
            for segment in self.segments:
                segment.start_compilation(pool)

    @property
    def is_eager(self) -> bool:
        """Whether it only calls the graph's own operators in torch."""
        return not self._has_split_product and all(x.runs_in_torch for x in self.segments)

    def _get_value(self, node: fx.Node) -> Any:
        """Return the node's value in torch. Views and constants are added at their first use."""
        if node in self._placement.scalars:
            return self._placement.scalars[node]
        if node not in self._copies:
            self._copies[node] = self._copy_node(node)
        return self._copies[node]

    def _copy_node(self, node: fx.Node) -> fx.Node:
        if spec := get_template_spec(node, self._placement):
            keywords = {"dtype": to_torch_dtype(spec.dtype), "device": spec.device}
            empty = add_call(self._graph, torch.empty_strided, (spec.shape, spec.strides), keywords)
            return self._graph.node_copy(
                node, lambda x: empty if x is node.args[0] else self._get_value(x)
            )
        if node.op != "call_function":
            return self._graph.node_copy(node, self._get_value)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._get_value)
        call = self._placement.unaligned_calls.get(node)
        if call and self._may_time and can_split_product(call):
            self._has_split_product = True
            return self._graph.call_function(SplitProduct(call).run, args)
        return add_call(self._graph, node.target, args, kwargs)

    def _add_segment(self, group: NodeGroup, options: Options, is_deterministic: bool) -> None:
        subgraph, inputs, outputs = create_subgraph(group, self._placement)
        segment = get_segment(subgraph, options, is_deterministic, self._is_single_segment)
        self.segments.append(segment)
        results = self._graph.call_function(segment.run, tuple(map(self._get_value, inputs)))
        for index, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, index))

    def _add_output(self, output: fx.Node) -> None:
        @functools.cache
        def get_result(node: fx.Node) -> Any:
            # A decomposition may return a view where eager does not, and autograd would then forbid
            # mutating the result. AOTAutograd recreates the views that the user's code returned.
            source: Any = node.args[0] if is_getitem(node) else node
            if getattr(source.target, "is_view", False):
                return self._graph.call_method("detach", (self._get_value(node),))
            return self._get_value(node)

        self._graph.output(fx.map_arg(output.args[0], get_result))
