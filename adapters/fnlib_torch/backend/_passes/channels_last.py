"""Keep the images between CPU convolutions in the channels-last layout.

Otherwise oneDNN copies each image to its own layout and back, through newly allocated memory. The
lowered operators between convolutions accept any layout. All other consumers receive the layout
that they were traced with, so the change is invisible to the user.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fnlib_torch.backend._nodes import get_tensors, is_getitem
from fnlib_torch.backend.lowerings import LOWERINGS

aten: Any = torch.ops.aten

# The number of leading arguments that are images.
_IMAGE_ARGUMENT_COUNTS = {aten.convolution.default: 1, aten.convolution_backward.default: 2}


def convert_to_channels_last(graph: fx.Graph) -> bool:
    """Change the strides in the metadata of `graph`, and insert copies where layouts differ.

    Returns:
        Whether the graph changed. A graph with fewer than two convolutions does not.
    """
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    if sum(_is_contiguous_image(node.meta["val"]) for node in convolutions) < 2:
        return False
    original_values: dict[fx.Node, Any] = {}  # Has an entry for each converted node.

    def insert_copy(op: Any, x: fx.Node, value: Tensor, layout: torch.memory_format) -> fx.Node:
        with graph.inserting_after(x):
            copy = graph.call_function(op, (x,), {"memory_format": layout})
        copy.meta = x.meta | {"val": value}
        return copy

    @functools.cache
    def to_original_layout(x: fx.Node) -> fx.Node:
        source: Any = x.args[0]
        # Torch copies a weight gradient immediately, so that the source's memory can be reused.
        is_weight = is_getitem(x) and source.target in _IMAGE_ARGUMENT_COUNTS and x.args[1] == 1
        op = aten.contiguous.default if is_weight else aten.clone.default
        return insert_copy(op, x, original_values[x], torch.contiguous_format)

    @functools.cache
    def to_new_layout(x: fx.Node) -> fx.Node:
        value = _with_channels_last(x.meta["val"])
        return insert_copy(aten.clone.default, x, value, torch.channels_last)

    for node in list(graph.nodes):
        converted_inputs = [x for x in node.all_input_nodes if x in original_values]
        returns_image = any(map(_is_contiguous_image, get_tensors(node)))
        if node.target in _IMAGE_ARGUMENT_COUNTS and returns_image:
            for index, x in enumerate(node.args[: _IMAGE_ARGUMENT_COUNTS[node.target]]):
                if _is_contiguous_image(x.meta["val"]) and x not in original_values:
                    node.update_arg(index, to_new_layout(x))
        elif not _accepts_any_layout(node):
            for x in converted_inputs:
                node.replace_input_with(x, to_original_layout(x))
            continue
        elif not converted_inputs or _requests_layout(node):
            continue
        if returns_image:
            original_values[node] = node.meta["val"]
            node.meta["val"] = _with_channels_last(node.meta["val"])
    return True


def _accepts_any_layout(node: fx.Node) -> bool:
    if node.target in (operator.getitem, aten.alias.default):
        return True
    return node.target in LOWERINGS and not LOWERINGS[node.target].is_free


def _requests_layout(node: fx.Node) -> bool:
    return node.kwargs.get("memory_format") not in (None, torch.preserve_format)


def _is_contiguous_image(x: Any) -> bool:
    is_image = isinstance(x, Tensor) and x.is_cpu and x.ndim == 4 and x.layout == torch.strided
    if not is_image or free_unbacked_symbols(x):
        return False
    offset = x.storage_offset()
    return isinstance(offset, int) and offset == 0 and x.is_contiguous()


def _with_channels_last(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_with_channels_last, value))
    if not _is_contiguous_image(value):
        return value
    batch, channels, height, width = value.shape
    return value.new_empty(batch, height, width, channels).permute(0, 3, 1, 2)
