"""The pair layers as torch modules. Their arithmetic is tested with `fnlib.layers`."""

import fnlib_torch
import numpy as np
import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("disable_optimizations")

PAIR = {"heads": 1, "head_size": 2}
SINGLE = {"single_heads": 1, "single_head_size": 2, **PAIR}
S, Z, MSA = (3, 6), (3, 3, 4), (2, 3, 4)


@pytest.mark.parametrize(
    ("name", "sizes", "keywords", "shapes", "results"),
    [
        ("TriangleAttention", [4], PAIR, [Z], [Z]),
        ("TriangleMultiplication", [4], {}, [Z], [Z]),
        ("Transition", [6], {}, [S], [S]),
        ("OuterProductMean", [4, 5, 2], {}, [MSA], [(3, 3, 5)]),
        ("AttentionPairBias", [6, 4], PAIR, [S, Z], [S]),
        ("PairBlock", [4], PAIR, [Z], [Z]),
        ("PairformerBlock", [6, 4], SINGLE, [S, Z], [S, Z]),
        ("PairformerStack", [6, 4], {"depth": 2, **SINGLE}, [S, Z], [S, Z]),
    ],
)
def test_layer_infers_result_shapes(name, sizes, keywords, shapes, results):
    layer = getattr(fnlib_torch, name)(*sizes, **keywords).to("meta")
    outputs = layer(*(torch.ones(shape, device="meta") for shape in shapes))
    assert [y.shape for y in (outputs if isinstance(outputs, tuple) else [outputs])] == results


def test_layer_is_seeded_by_torch_and_differentiable(device):
    def create_layer(seed):
        torch.manual_seed(seed)
        return fnlib_torch.TriangleAttention(4, **PAIR).to(device, torch.float64)

    layer = create_layer(0)
    weights = [x.attention.query.weight for x in (layer, create_layer(0), create_layer(1))]
    assert torch.equal(*weights[:2]) and not torch.equal(*weights[1:])
    z = torch.randn(Z, dtype=torch.float64, device=device, requires_grad=True)
    mask = torch.ones(3, 3, dtype=torch.bool, device=device).tril()
    assert torch.autograd.gradcheck(lambda z: layer(z, mask, chunk_size=3), z, fast_mode=True)
    layer(z, mask, chunk_size=3).sum().backward()
    assert all(weight.grad.any() for weight in layer.parameters())


def test_dropout_depends_on_mode_and_seed():
    block, z = fnlib_torch.PairBlock(4, **PAIR), torch.randn(Z)

    @torch.no_grad()
    def run_block(seed):
        torch.manual_seed(seed)
        return block(z, chunk_size=3)

    assert torch.equal(run_block(0), run_block(0)) and not torch.equal(run_block(0), run_block(1))
    block.eval()
    assert_close(run_block(0).numpy(), np.array(block.to_equinox()(z.numpy(), chunk_size=3)))
