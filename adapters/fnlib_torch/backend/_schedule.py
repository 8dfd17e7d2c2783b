"""Split a graph into torch operators and groups of lowered nodes."""

from collections.abc import Iterator
from typing import Any

from torch import fx

from fnlib_torch import _torch_internals
from fnlib_torch.backend._nodes import get_source_line, is_getitem
from fnlib_torch.backend._placement import Placement
from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend._subgraph import Step, Subgraph
from fnlib_torch.backend.lowerings import get_overload

type NodeGroup = dict[fx.Node, None]
"""An ordered set of lowered nodes that are not free, and of the `getitem` nodes that index them."""

_RANDOM_LIKE_NAMES = """
    rand_like randn_like randint_like randint_like.low_dtype bernoulli.p uniform normal_functional
"""
# Operators that read only the metadata of their first argument.
_RANDOM_LIKE = frozenset(map(get_overload, _RANDOM_LIKE_NAMES.split()))


def schedule_nodes(graph: fx.Graph, placement: Placement) -> Iterator[fx.Node | NodeGroup]:
    """Yield the torch nodes in order, each after the lowered nodes that it depends on.

    A torch node that does not depend on the pending group runs before it, and so does not split it.
    """
    pending: NodeGroup = {}
    device = None
    for node in graph.nodes:
        if node in placement.scalars or node in placement.free:
            continue
        if node in placement.lowered:
            if pending and placement.lowered[node].call.result.device != device:
                yield pending
                pending = {}
            device = placement.lowered[node].call.result.device
            pending |= dict.fromkeys([node, *filter(is_getitem, node.users)])
        elif not (is_getitem(node) and node.args[0] in placement.lowered):
            is_mutating = getattr(_torch_internals.get_schema(node.target), "is_mutable", False)
            sources = _find_sources(node, placement)
            if pending and (is_mutating or any(source in pending for source in sources)):
                yield pending
                pending = {}
            yield node


def get_template_spec(node: fx.Node, placement: Placement) -> TensorSpec | None:
    """Return the first argument of an operator like `rand_like`, if any tensor like it will do."""
    if node.target not in _RANDOM_LIKE:
        return None
    try:
        spec = placement.concretize_node(node.all_input_nodes[0])
    except UnsupportedError:
        return None
    return spec if spec.is_dense else None


def _get_value_inputs(node: fx.Node, placement: Placement) -> list[fx.Node]:
    """Return the inputs of which `node` reads the values, and not only the metadata."""
    if node in placement.scalars:
        return []
    return node.all_input_nodes[bool(get_template_spec(node, placement)) :]


def _find_sources(node: fx.Node, placement: Placement) -> Iterator[fx.Node]:
    """Yield the nodes that `node` reads, directly or through views."""
    for source in _get_value_inputs(node, placement):
        yield from _find_sources(source, placement) if source in placement.free else [source]


def _is_used_outside(node: fx.Node, group: NodeGroup, placement: Placement) -> bool:
    return any(
        _is_used_outside(user, group, placement) if user in placement.free else user not in group
        for user in node.users
        if node in _get_value_inputs(user, placement)
    )


def create_subgraph(
    group: NodeGroup, placement: Placement
) -> tuple[Subgraph, list[fx.Node], list[fx.Node]]:
    """Return the subgraph of `group`, with its input and output nodes. None of these is a view."""
    sources = dict.fromkeys(x for node in group for x in _find_sources(node, placement))
    inputs = [node for node in sources if node not in group and node not in placement.scalars]
    value_indices = {node: index for index, node in enumerate(inputs)}
    steps: list[Step] = []
    value_count = len(inputs)

    def add_node(node: Any) -> int:
        nonlocal value_count
        if node not in value_indices and is_getitem(node):
            value_indices[node] = add_node(node.args[0]) + node.args[1]
        elif node not in value_indices:
            lowered = placement.lowered[node]
            operands = tuple(map(add_node, lowered.operands))
            steps.append(Step(lowered.call, operands, get_source_line(node), lowered.jaxpr))
            value_indices[node] = value_count
            value_count += len(lowered.call.outputs)
        return value_indices[node]

    for node in group:
        add_node(node)
    outputs = [node for node in group if _is_used_outside(node, group, placement)]
    subgraph = Subgraph(
        tuple(map(placement.concretize_node, inputs)),
        tuple(steps),
        tuple((value_indices[node], placement.concretize_node(node)) for node in outputs),
        steps[-1].call.result.device,
    )
    return subgraph, inputs, outputs
