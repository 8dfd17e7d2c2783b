"""Call a `JaxFunction` under Dynamo, which can trace neither JAX nor its pytrees."""

from typing import Any

import torch

from fnlib_torch._bridge.registry import FUNCTIONS
from fnlib_torch._torch_internals import pytree, trace_nonstrict

_ENCODED_KEY = "<encoded by fnlib>"
_CONCRETE_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def call_in_graph(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record the call as one Dynamo node. AOTAutograd then traces it to the custom operator."""
    return _decode_tree(_record_call(name, _encode_tree((args, kwargs))))


@trace_nonstrict
def _record_call(name: str, arguments: Any) -> Any:
    return _run_function(name, arguments)


@torch.compiler.disable  # Otherwise Dynamo would trace into the call after a graph break.
def _run_function(name: str, arguments: Any) -> Any:
    def specialize_leaf(leaf: Any) -> Any:
        return _CONCRETE_TYPES[type(leaf)](leaf) if type(leaf) in _CONCRETE_TYPES else leaf

    return _encode_tree(
        FUNCTIONS[name].call_eagerly(*pytree.tree_map(specialize_leaf, _decode_tree(arguments)))
    )


def _encode_tree(tree: Any) -> Any:
    """Store None, strings and named tuple types, which a graph cannot pass, as dict keys."""

    def encode_node(node: Any) -> Any:
        if _is_named_tuple(node):
            return {_ENCODED_KEY: {type(node): _encode_tree(tuple(node))}}
        return {_ENCODED_KEY: {node: ()}} if node is None or isinstance(node, str) else node

    return pytree.tree_map(encode_node, tree, is_leaf=_is_named_tuple)


def _decode_tree(tree: Any) -> Any:
    def decode_node(node: Any) -> Any:
        if not _is_encoded(node):
            return node
        ((key, fields),) = node[_ENCODED_KEY].items()
        return key(*_decode_tree(fields)) if isinstance(key, type) else key

    return pytree.tree_map(decode_node, tree, is_leaf=_is_encoded)


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _is_encoded(node: Any) -> bool:
    return isinstance(node, dict) and _ENCODED_KEY in node
