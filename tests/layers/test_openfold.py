import jax
import numpy as np
import pytest

from fnlib.layers import PairformerStack, load_openfold, openfold_state_dict
from tests.layers.reference import (
    BLOCK,
    PAIR,
    SINGLE,
    N,
    assert_close,
    create_example,
    create_layer,
    draw_normal,
)

torch = pytest.importorskip("torch")
pairformer = pytest.importorskip("openfold3.core.model.latent.pairformer")

from openfold3.core.model.layers.outer_product_mean import OuterProductMean  # noqa: E402
from openfold3.core.model.layers.triangular_attention import TriangleAttention  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:CUDA is not available")

SIZES = {
    "c_s": SINGLE,
    "c_z": PAIR,
    "c_hidden_pair_bias": 2,
    "no_heads_pair_bias": 3,
    "c_hidden_mul": 5,
    "c_hidden_pair_att": 3,
    "no_heads_pair": 2,
    "transition_type": "swiglu",
    "transition_n": 2,
    "pair_dropout": 0.25,
    "fuse_projection_weights": False,
    "inf": 1e9,
}
MODULES = {
    "ending": lambda: TriangleAttention(PAIR, 3, 2, starting=False),
    "outer": lambda: OuterProductMean(SINGLE, PAIR, 3),
    "block": lambda: pairformer.PairFormerBlock(**SIZES),
}


def randomize_weights(module):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.4, generator=generator)
    return module.eval()


def to_tensors(arrays, requires_grad=False):
    return [torch.tensor(x, dtype=torch.float32, requires_grad=requires_grad) for x in arrays]


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.usefixtures("disable_optimizations")
def test_values_and_gradients_match_openfold(name):
    layer, inputs, masks = create_example(name)
    module, torch_inputs = (
        randomize_weights(MODULES[name]()),
        to_tensors(inputs, requires_grad=True),
    )
    expected = jax.tree.leaves(module(*torch_inputs, *to_tensors(masks)))
    cotangents = [draw_normal(*x.shape, seed=1) for x in expected]
    torch.autograd.backward(expected, to_tensors(cotangents))

    def call(weights, inputs):
        return jax.tree.leaves(load_openfold(layer, weights)(*inputs, *masks, chunk_size=N))

    @jax.jit
    def forward_and_backward(*args):
        outputs, backward = jax.vjp(call, *args)
        return outputs, backward(cotangents)

    weights = {name: x.numpy() for name, x in module.state_dict().items()}
    actual, (weight_grads, input_grads) = forward_and_backward(weights, inputs)
    assert_close(actual, [x.detach() for x in expected])
    assert_close(input_grads, [x.grad for x in torch_inputs])
    assert_close(weight_grads, {name: x.grad for name, x in module.named_parameters()})


@pytest.mark.usefixtures("disable_optimizations")
def test_batched_stack_with_fused_projections_matches_openfold():
    sizes = SIZES | {"fuse_projection_weights": True, "transition_type": "relu"}
    module = randomize_weights(
        pairformer.PairFormerStack(**sizes, no_blocks=2, blocks_per_ckpt=None)
    )
    _, inputs, masks = create_example("stack", 2)
    stack = create_layer(PairformerStack, SINGLE, PAIR, depth=2, gated=False, **BLOCK)
    with torch.no_grad():
        expected = module(*to_tensors(inputs), *to_tensors(masks), _mask_trans=False)
    stack = load_openfold(stack, module.state_dict())
    assert_close(stack(*inputs, *masks, mask_transitions=False, chunk_size=N), expected)


def test_weights_survive_round_trip_through_openfold():
    stack = create_example("stack")[0]
    module = pairformer.PairFormerStack(**SIZES, no_blocks=2, blocks_per_ckpt=None)
    module.load_state_dict(jax.tree.map(torch.tensor, openfold_state_dict(stack)))
    other = create_layer(PairformerStack, SINGLE, PAIR, depth=2, **BLOCK, seed=1)
    assert_close(load_openfold(other, module.state_dict()), stack, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("linear_z.weight"), "missing 'linear_z.weight'"),
        (
            lambda weights: weights.update({"linear_z.bias": np.ones(2)}),
            "does not expect.*linear_z.bias",
        ),
        (
            lambda weights: weights.update({"linear_z.weight": np.ones(2)}),
            r"must have shape \(2, 6\)",
        ),
    ],
)
def test_load_rejects_mismatched_weights(change, message):
    weights = MODULES["ending"]().state_dict()
    change(weights)
    with pytest.raises(ValueError, match=message):
        load_openfold(create_example("ending")[0], weights)
