"""OpenFold3's trunk modules, with fnlib's layers in their `forward`."""

from collections.abc import Sequence
from typing import Any

import torch
from openfold3.core.model.latent import base_blocks, pairformer, template_module
from openfold3.core.model.layers import (
    attention_pair_bias,
    msa,
    outer_product_mean,
    transition,
    triangular_attention,
)
from openfold3.core.model.layers import triangular_multiplicative_update as multiplication
from torch import Tensor

from fnlib_torch._openfold.swapped import SwappedLayer, get_autocast_dtype


class _SwappedAttention(SwappedLayer):
    layer_name = "TriangleAttention"

    @staticmethod
    def get_settings(module: Any) -> dict[str, Any]:
        sizes = {"channels": module.c_in, "heads": module.no_heads, "head_size": module.c_hidden}
        return sizes | {"starting": module.starting}

    def forward_fast(self, x: Tensor, mask: Tensor | None, transpose_bias: bool, **_: Any) -> Any:
        settings = {"transpose_bias": bool(transpose_bias)}
        return _get_first(self.call_padded([(x, 2)], [(mask, 0)], settings))


class _SwappedMultiplication(SwappedLayer):
    layer_name = "TriangleMultiplication"

    @staticmethod
    def get_settings(module: Any) -> dict[str, Any]:
        return {"channels": module.c_z, "hidden": module.c_hidden, "outgoing": module._outgoing}

    def forward_fast(self, z: Tensor, mask: Tensor | None, **flags: Any) -> Any:
        update = _get_first(self.call_padded([(z, 2)], [(mask, 0)]))
        is_in_place = flags["inplace_safe"] and not flags["use_cueq_triangle_kernels"]
        if update is not None and is_in_place and flags["_add_with_inplace"]:
            return z.add_(update)
        return update


class _SwappedTransition(SwappedLayer):
    layer_name = "Transition"

    @staticmethod
    def get_settings(module: Any) -> dict[str, Any]:
        return {"channels": module.c_in, "factor": module.n, "gated": hasattr(module, "swiglu")}

    def forward_fast(self, x: Tensor, mask: Tensor | None, **_: Any) -> Any:
        update = _get_first(self.call_padded([(x, min(2, x.ndim - 1))], [(mask, 0)]))
        return _promote_to(update, x if mask is None else mask)


class OuterProductMean(SwappedLayer, outer_product_mean.OuterProductMean):
    layer_name = "OuterProductMean"

    @staticmethod
    def get_settings(module: Any) -> dict[str, Any]:
        return {"channels": module.c_m, "pair_channels": module.c_z, "hidden": module.c_hidden}

    @staticmethod
    def get_result_lengths(input_lengths: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
        return [[input_lengths[0][1]] * 2]

    def forward_fast(self, m: Tensor, mask: Tensor | None, **_: Any) -> Any:
        return _get_first(self.call_padded([(m, 2)], [(mask, 0)]))


class MSAPairWeightedAveraging(SwappedLayer, msa.MSAPairWeightedAveraging):
    layer_name = "PairWeightedAveraging"

    @staticmethod
    def get_settings(module: Any) -> dict[str, Any]:
        sizes = {"channels": module.c_in, "pair_channels": module.c_z}
        return sizes | {"heads": module.no_heads, "head_size": module.c_hidden}

    def forward_fast(self, m: Tensor, z: Tensor, mask: Tensor | None, **_: Any) -> Any:
        return _get_first(self.call_padded([(m, 2), (z, 2)], [(mask, 1)]))


class AttentionPairBias(SwappedLayer, attention_pair_bias.AttentionPairBias):
    layer_name = "AttentionPairBias"

    @staticmethod
    def get_settings(module: Any) -> dict[str, Any]:
        sizes = {"channels": module.c_q, "pair_channels": module.c_z}
        return sizes | {"heads": module.mha.no_heads, "head_size": module.mha.c_hidden}

    def forward_fast(self, a: Tensor, z: Tensor, mask: Tensor | None, **_: Any) -> Any:
        return _get_first(self.call_padded([(a, 1), (z, 2)], [(mask, 0)]))


class _SwappedPairBlock(SwappedLayer):
    layer_name = "PairBlock"

    @staticmethod
    def get_settings(module: Any) -> dict[str, Any]:
        attention = module.tri_att_start
        sizes = {"heads": attention.no_heads, "head_size": attention.c_hidden}
        sizes["hidden"] = module.tri_mul_out.c_hidden
        return sizes | _SwappedTransition.get_settings(module.pair_transition)

    def forward_fast(self, z: Tensor, pair_mask: Tensor, _mask_trans: bool, **_: Any) -> Any:
        if not _can_fuse_block(self, z):
            return None
        results = self.call_padded([(z, 2)], [(pair_mask, 0)], mask_transitions=bool(_mask_trans))
        return _get_first(results)


class PairBlock(_SwappedPairBlock, base_blocks.PairBlock): ...


class TemplatePairBlock(_SwappedPairBlock, template_module.TemplatePairBlock):
    def forward_fast(self, t: Tensor, mask: Tensor, _mask_trans: bool, **_: Any) -> Any:  # ty: ignore[incompatible-method-override]
        if not self.tri_mul_first or (self.training and self.ckpt_per_template):
            return None
        return super().forward_fast(t, mask, _mask_trans)


class PairFormerBlock(SwappedLayer, pairformer.PairFormerBlock):
    layer_name = "PairformerBlock"

    @staticmethod
    def get_settings(module: Any) -> dict[str, Any]:
        pair_settings = PairBlock.get_settings(module.pair_stack)
        return {
            "single_channels": module.single_transition.c_in,
            "pair_channels": pair_settings.pop("channels"),
            "single_heads": module.attn_pair_bias.mha.no_heads,
            "single_head_size": module.attn_pair_bias.mha.c_hidden,
            **pair_settings,
        }

    def forward_fast(
        self, s: Tensor, z: Tensor, single_mask: Tensor, pair_mask: Tensor, **flags: Any
    ) -> Any:
        if not _can_fuse_block(self.pair_stack, z) or s.dtype != z.dtype:
            return None
        inputs, masks = [(s, 1), (z, 2)], [(single_mask, 0), (pair_mask, 1)]
        results = self.call_padded(inputs, masks, mask_transitions=bool(flags["_mask_trans"]))
        return results and tuple(results)


def _can_fuse_block(block: Any, z: Tensor) -> bool:
    """Return False if torch must apply dropout or casts between the block's swapped layers."""
    dropout = block.ps_dropout_row_layer
    return get_autocast_dtype(z) is None and not (dropout.training and dropout.r > 0)


def _get_first(results: Sequence[Tensor] | None) -> Tensor | None:
    return None if results is None else results[0]


def _promote_to(update: Tensor | None, mask: Tensor) -> Tensor | None:
    """Match OpenFold3, which ends by multiplying with a mask whose dtype may be wider."""
    return None if update is None else update.to(torch.promote_types(update.dtype, mask.dtype))


class TriangleAttention(_SwappedAttention, triangular_attention.TriangleAttention): ...


class TriangleAttentionEndingNode(
    _SwappedAttention, triangular_attention.TriangleAttentionEndingNode
): ...


class TriangleMultiplicativeUpdate(
    _SwappedMultiplication, multiplication.TriangleMultiplicativeUpdate
): ...


class TriangleMultiplicationOutgoing(
    _SwappedMultiplication, multiplication.TriangleMultiplicationOutgoing
): ...


class TriangleMultiplicationIncoming(
    _SwappedMultiplication, multiplication.TriangleMultiplicationIncoming
): ...


class FusedUpdate(_SwappedMultiplication, multiplication.FusedTriangleMultiplicativeUpdate): ...


class FusedOutgoing(_SwappedMultiplication, multiplication.FusedTriangleMultiplicationOutgoing): ...


class FusedIncoming(_SwappedMultiplication, multiplication.FusedTriangleMultiplicationIncoming): ...


class ReLUTransition(_SwappedTransition, transition.ReLUTransition): ...


class SwiGLUTransition(_SwappedTransition, transition.SwiGLUTransition): ...
