"""Map parameters to and from their names in OpenFold3, which uses the same array layouts."""

import operator
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from fnlib.layers._attention import GatedAttention
from fnlib.layers._attention_pair_bias import AttentionPairBias
from fnlib.layers._conditioning import AdaptiveLayerNorm, ConditionedTransition
from fnlib.layers._diffusion_transformer import DiffusionTransformerBlock
from fnlib.layers._linear import LayerNorm, Linear
from fnlib.layers._outer_product_mean import OuterProductMean
from fnlib.layers._pair_weighted_averaging import PairWeightedAveraging
from fnlib.layers._pairformer import PairBlock, PairformerBlock, PairformerStack
from fnlib.layers._transition import Transition
from fnlib.layers._triangle_attention import TriangleAttention
from fnlib.layers._triangle_multiplication import TriangleMultiplication

_OPENFOLD_ATTRIBUTES: dict[type, dict[str, str]] = {
    GatedAttention: {
        "query": "linear_q",
        "key": "linear_k",
        "value": "linear_v",
        "gate": "linear_g",
        "output": "linear_o",
    },
    TriangleAttention: {"norm": "layer_norm", "pair_bias": "linear_z", "attention": "mha"},
    TriangleMultiplication: {
        "norm": "layer_norm_in",
        "left.value": "linear_a_p",
        "left.gate": "linear_a_g",
        "right.value": "linear_b_p",
        "right.gate": "linear_b_g",
        "product_norm": "layer_norm_out",
        "gate": "linear_g",
        "output": "linear_z",
    },
    Transition: {
        "norm": "layer_norm",
        "gate": "swiglu.linear_a",
        "hidden": "swiglu.linear_b",
        "output": "linear_out",
    },
    OuterProductMean: {
        "norm": "layer_norm",
        "left": "linear_1",
        "right": "linear_2",
        "output": "linear_out",
    },
    AttentionPairBias: {
        "norm": "layer_norm_a",
        "pair_norm": "layer_norm_z",
        "pair_bias": "linear_z",
        "attention": "mha",
    },
    PairBlock: {
        "outgoing": "tri_mul_out",
        "incoming": "tri_mul_in",
        "starting": "tri_att_start",
        "ending": "tri_att_end",
        "transition": "pair_transition",
    },
    PairformerBlock: {
        "pair": "pair_stack",
        "attention": "attn_pair_bias",
        "transition": "single_transition",
    },
    PairWeightedAveraging: {
        "norm": "layer_norm_m",
        "pair_norm": "layer_norm_z",
        "pair_logits": "linear_z",
        "value": "linear_v",
        "gate": "linear_g",
        "output": "linear_o",
    },
    AdaptiveLayerNorm: {
        "condition_norm": "layer_norm_s",
        "scale": "linear_g",
        "offset": "linear_s",
    },
    ConditionedTransition: {
        "norm": "layer_norm",
        "gate": "swiglu.linear_a",
        "hidden": "swiglu.linear_b",
        "output": "linear_out",
        "output_gate": "linear_g",
    },
    DiffusionTransformerBlock: {
        "norm": "attention_pair_bias.layer_norm_a",
        "pair_bias": "attention_pair_bias.linear_z",
        "attention": "attention_pair_bias.mha",
        "output_gate": "attention_pair_bias.linear_ada_out",
        "transition": "conditioned_transition",
    },
}
_RELU_ATTRIBUTES = {
    "norm": "layer_norm",
    "hidden": "transition_mlp.layers.0.0",
    "output": "transition_mlp.linear_out",
}
_LOCAL_ATTENTION_ATTRIBUTES = {
    "norm": "attention_pair_bias.layer_norm_a_q",
    "key_norm": "attention_pair_bias.layer_norm_a_k",
}


def load_openfold[Layer: eqx.Module](layer: Layer, state_dict: Mapping[str, Any]) -> Layer:
    """Load the weights of an OpenFold3 module into the matching layer.

    Args:
        layer: A layer with the module's sizes.
        state_dict: The module's `state_dict()`, as CPU tensors, NumPy arrays or JAX arrays. It may
            be traced, so gradients can be taken with respect to it.

    Returns:
        A copy of `layer` with those weights.

    Raises:
        ValueError: If a name is missing or unexpected, or a shape differs.
    """
    weights = _split_fused_weights(
        {name: jnp.asarray(weight) for name, weight in state_dict.items()}
    )
    blocks = [
        _pop_weights(block, prefix, weights) for prefix, block in _split_blocks(layer).items()
    ]
    if weights:
        raise ValueError(
            f"state_dict has {len(weights)} keys that {type(layer).__name__} does not expect, "
            f"such as {next(iter(weights))!r}."
        )
    if isinstance(layer, PairformerStack):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)
        return eqx.tree_at(lambda stack: stack.blocks, layer, stacked)
    return blocks[0]


def openfold_state_dict(layer: eqx.Module) -> dict[str, Array]:
    """Export a layer's weights for the matching OpenFold3 module.

    Args:
        layer: Any layer of `fnlib.layers`.

    Returns:
        The layer's arrays, by their keys in that module's `state_dict()`.
    """
    return {
        name: array
        for prefix, block in _split_blocks(layer).items()
        for name, array in zip(
            jax.tree.leaves(_get_names(block, prefix)), jax.tree.leaves(block), strict=True
        )
    }


def _split_blocks(layer: Any) -> dict[str, Any]:
    """Return the layer, or the blocks of a stack, by their name prefix."""
    if not isinstance(layer, PairformerStack):
        return {"": layer}
    indices = range(layer.depth)
    return {f"blocks.{i}.": jax.tree.map(operator.itemgetter(i), layer.blocks) for i in indices}


def _get_names(module: Any, prefix: str) -> Any:
    """Return `module` with each array replaced by its OpenFold3 name."""
    if isinstance(module, Linear | LayerNorm):
        return jax.tree.map_with_path(lambda path, _: prefix + path[0].name, module)
    attributes = _OPENFOLD_ATTRIBUTES[type(module)]
    if isinstance(module, Transition) and module.gate is None:
        attributes = _RELU_ATTRIBUTES
    elif isinstance(module, DiffusionTransformerBlock) and module.window is not None:
        attributes = attributes | _LOCAL_ATTENTION_ATTRIBUTES
    for attribute, openfold_attribute in attributes.items():
        get_child = operator.attrgetter(attribute)
        names = _get_names(get_child(module), f"{prefix}{openfold_attribute}.")
        module = eqx.tree_at(get_child, module, names)
    return module


def _pop_weights(module: Any, prefix: str, weights: dict[str, Array]) -> Any:
    """Return `module` with its arrays taken from `weights`, from which they are removed."""

    def pop_weight(name: str, expected: Array) -> Array:
        if name not in weights:
            raise ValueError(f"state_dict is missing {name!r}.")
        if (shape := weights[name].shape) != expected.shape:
            raise ValueError(f"state_dict[{name!r}] must have shape {expected.shape}, got {shape}.")
        return weights.pop(name)

    return jax.tree.map(pop_weight, _get_names(module, prefix), module)


def _split_fused_weights(weights: dict[str, Array]) -> dict[str, Array]:
    """Split the projections that `fuse_projection_weights=True` stores in one array."""
    for name in [name for name in weights if "linear_ab_" in name]:
        left, right = jnp.split(weights.pop(name), 2)
        weights[name.replace("linear_ab_", "linear_a_")] = left
        weights[name.replace("linear_ab_", "linear_b_")] = right
    return weights
