"""AlphaFold's pair layers, chunked to fit a memory budget."""

from fnlib.kernels.resize.api import resize
from fnlib.layers._attention_pair_bias import AttentionPairBias
from fnlib.layers._diffusion_transformer import DiffusionTransformerBlock
from fnlib.layers._openfold import load_openfold, openfold_state_dict
from fnlib.layers._options import Options
from fnlib.layers._outer_product_mean import OuterProductMean
from fnlib.layers._pair_block import PairBlock
from fnlib.layers._pair_weighted_averaging import PairWeightedAveraging
from fnlib.layers._pairformer import PairformerBlock, PairformerStack
from fnlib.layers._transition import Transition
from fnlib.layers._triangle_attention import TriangleAttention
from fnlib.layers._triangle_multiplication import TriangleMultiplication

__all__ = [
    "AttentionPairBias",
    "DiffusionTransformerBlock",
    "Options",
    "OuterProductMean",
    "PairBlock",
    "PairWeightedAveraging",
    "PairformerBlock",
    "PairformerStack",
    "Transition",
    "TriangleAttention",
    "TriangleMultiplication",
    "load_openfold",
    "openfold_state_dict",
    "resize",
]
