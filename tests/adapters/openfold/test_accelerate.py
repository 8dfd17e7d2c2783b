"""`accelerate`, `chunk_layer` and the tuner inside OpenFold3's own modules."""

import copy
import importlib
import inspect
import pickle
import sys
import warnings

import fnlib_torch
import jax
import pytest
import torch
from fnlib_torch import accelerate
from fnlib_torch._openfold.padding import get_bucket
from torch.testing import assert_close

pairformer = pytest.importorskip("openfold3.core.model.latent.pairformer")
attention = sys.modules["openfold3.core.model.layers.triangular_attention"]
multiplication = sys.modules["openfold3.core.model.layers.triangular_multiplicative_update"]
transition = sys.modules["openfold3.core.model.layers.transition"]
msa = importlib.import_module("openfold3.core.model.layers.msa")
outer = importlib.import_module("openfold3.core.model.layers.outer_product_mean")
templates = importlib.import_module("openfold3.core.model.latent.template_module")

pytestmark = pytest.mark.usefixtures("disable_optimizations")

N, SINGLE, PAIR = 9, 6, 4
STACK_BLOCK = {
    "c_s": SINGLE,
    "c_z": PAIR,
    "c_hidden_pair_bias": 3,
    "no_heads_pair_bias": 2,
    "c_hidden_mul": 3,
    "c_hidden_pair_att": 2,
    "no_heads_pair": 2,
    "transition_type": "swiglu",
    "transition_n": 2,
    "pair_dropout": 0.25,
    "fuse_projection_weights": False,
    "inf": 1e9,
}
STACK = STACK_BLOCK | {"no_blocks": 2, "blocks_per_ckpt": 1, "use_reentrant": False}


def randomize_weights(module, device="cpu"):
    """OpenFold3 initializes many weights to zero, which would leave most code untested."""
    torch.manual_seed(0)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return module.to(device).eval()


def create_module_pair(module, device="cpu"):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipped")
        return accelerate(copy.deepcopy(randomize_weights(module, device)), chunk_size=16), module


def create_inputs(device="cpu", batch=1):
    torch.manual_seed(1)
    single = (torch.arange(N) < N - 1).float().expand(batch, N)
    tensors = torch.randn(batch, N, SINGLE), torch.randn(batch, N, N, PAIR)
    return [x.to(device) for x in (*tensors, single, single[:, None] * single[..., None])]


def assert_matches(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_stack_matches_openfold_in_results_gradients_and_keys(device):
    stacks, outputs = create_module_pair(pairformer.PairFormerStack(**STACK), device), []
    for stack in stacks:
        s, z, single, pair = create_inputs(device)
        results = stack(s.requires_grad_(), z.requires_grad_(), single, pair, chunk_size=2)
        loss = (results[0].sin() * single[..., None]).sum() + (
            results[1].sin() * pair[..., None]
        ).sum()
        outputs.append((results, torch.autograd.grad(loss, [s, z, *stack.parameters()])))
    assert_matches(*outputs)
    assert type(outputs[0][0][1].grad_fn) is not type(outputs[1][0][1].grad_fn)
    assert list(stacks[0].state_dict()) == list(stacks[1].state_dict())


def test_training_draws_same_dropout_as_openfold(device):
    outputs = []
    for stack in create_module_pair(pairformer.PairFormerStack(**STACK | {"no_blocks": 1}), device):
        with torch.no_grad():
            outputs.append(stack.train()(*create_inputs(device), _mask_trans=False))
    assert_matches(*outputs)


@pytest.mark.parametrize(
    ("create_module", "keywords"),
    [
        (lambda: attention.TriangleAttentionEndingNode(PAIR, 2, 2), {"transpose_bias": True}),
        (lambda: transition.ReLUTransition(PAIR, 2), {"ckpt_chunk_size": 2}),
        (
            lambda: multiplication.FusedTriangleMultiplicationIncoming(PAIR, 3),
            {"_add_with_inplace": True},
        ),
        (
            lambda: multiplication.TriangleMultiplicationOutgoing(PAIR, 3),
            {"inplace_safe": True, "_add_with_inplace": True},
        ),
    ],
)
@torch.no_grad()
def test_single_module_matches_openfold(create_module, keywords):
    outputs = []
    for module in create_module_pair(create_module()):
        _, z, _, mask = create_inputs()
        outputs.append((module(z, mask=mask.long(), **keywords), z))
    assert_matches(*outputs)


@torch.no_grad()
def test_swap_preserves_identity_signature_and_hooks():
    module = randomize_weights(transition.SwiGLUTransition(PAIR, 2))
    original, weight, z = copy.deepcopy(module), module.linear_out.weight, create_inputs()[1]
    model = torch.nn.Sequential(module)
    assert accelerate(accelerate(model), chunk_size=16) is model
    assert type(module) is not type(original) and isinstance(module, type(original))
    assert inspect.signature(module.forward) == inspect.signature(original.forward)
    with pytest.raises(TypeError, match="chunk"):
        module(z, chunk=1)

    weight *= 2
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for variant in (model, pickle.loads(pickle.dumps(model)), compiled):
        assert_matches(variant(z), 2 * original(z))
    with torch.autocast("cpu"):
        assert_close(model(z), 2 * original(z), rtol=0.1, atol=0.1)
    module.linear_out.register_forward_hook(lambda module, args, result: result * 0)
    assert not model(z).any()
    assert "hook" in fnlib_torch.report_acceleration(model).skipped["0"]


def test_incompatible_module_is_skipped_with_warning():
    modules = [transition.SwiGLUTransition(PAIR, 2) for _ in range(3)]
    modules[0].layer_norm.eps = 0.1
    modules[1].linear_out = torch.nn.Linear(2 * PAIR, PAIR, bias=True)
    torch.nn.utils.parametrizations.weight_norm(modules[2].linear_out)
    for module, reason in zip(modules, ["eps", "linear_out.bias", "Parametrized"], strict=True):
        with pytest.warns(UserWarning, match=reason):
            assert type(accelerate(module)) is transition.SwiGLUTransition
        assert reason in str(fnlib_torch.report_acceleration(module))
    with pytest.warns(UserWarning, match="contains no module"):
        accelerate(torch.nn.ReLU())


MODIFICATIONS = {
    "activation": lambda m: m.transition_mlp.layers[0].__setitem__(1, torch.nn.GELU()),
    "extra part": lambda m: m.transition_mlp.layers[0].append(torch.nn.Sigmoid()),
    "eps": lambda m: setattr(m.layer_norm, "eps", 1.0),
    "forward": lambda m: setattr(m.layer_norm, "forward", torch.sin),
    "weight norm": lambda m: torch.nn.utils.parametrizations.weight_norm(
        m.transition_mlp.linear_out
    ),
}


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_modification_before_or_after_swap_takes_effect(modification):
    plain, before, after = (randomize_weights(transition.ReLUTransition(PAIR, 2)) for _ in range(3))
    accelerate(after)
    for module in (plain, before, after):
        MODIFICATIONS[modification](module)
    z = create_inputs()[1]
    assert_matches([accelerate(before)(z), after(z)], [plain(z)] * 2)


@torch.no_grad()
def test_skipped_modules_use_fnlib_chunking(monkeypatch, device):
    stack = randomize_weights(pairformer.PairFormerStack(**STACK, tune_chunk_size=True), device)
    for module in stack.modules():
        if hasattr(module, "eps"):
            module.eps = 1e-4
    args = create_inputs(device, batch=2)
    expected = stack(*args)
    with pytest.warns(UserWarning, match="Skipped"):
        stack = copy.deepcopy(accelerate(stack))
    for module in (attention, transition):
        monkeypatch.setattr(module, "chunk_layer", None)
    for _ in range(2):
        args = create_inputs(device, batch=2)
        assert_matches(stack(*args, chunk_size=3, inplace_safe=True), expected)
    assert (stack.chunk_size_tuner.misses, stack.chunk_size_tuner.hits) == (1, 1)


def test_drop_in_names_pass_openfold_tests(monkeypatch):
    openfold_tests = pytest.importorskip("openfold3.tests.utils.test_utils")
    monkeypatch.setattr(openfold_tests, "chunk_layer", fnlib_torch.chunk_layer)
    monkeypatch.setattr(openfold_tests, "ChunkSizeTuner", fnlib_torch.ChunkSizeTuner)
    public = ("test_chunk_layer", "test_chunk_size_tuner_caches", "test_chunk_size_tuner_retunes")
    names = [name for name in vars(openfold_tests.TestUtils) if name.startswith(public)]
    assert len(names) >= 7
    for name in names:
        openfold_tests.TestUtils(name).debug()


@pytest.mark.parametrize("name", ["outer", "averaging", "pair_bias", "template"])
@torch.no_grad()
def test_msa_and_template_modules_match_openfold(name, device):
    s, z, single_mask, pair_mask = create_inputs(device, batch=2)
    m = torch.randn(2, 3, N, SINGLE, device=device)
    module, args = {
        "outer": lambda: (outer.OuterProductMean(SINGLE, PAIR, 3), (m, m[..., 0].gt(-1).float())),
        "averaging": lambda: (msa.MSAPairWeightedAveraging(SINGLE, 2, PAIR, 3), (m, z, pair_mask)),
        "pair_bias": lambda: (
            pairformer.PairFormerBlock(**STACK_BLOCK).attn_pair_bias,
            (s, z, single_mask),
        ),
        "template": lambda: (
            templates.TemplatePairBlock(PAIR, 3, 2, 2, "swiglu", 2, 0.25, True, False, False, 1e9),
            (z[None], pair_mask[None]),
        ),
    }[name]()
    accelerated, original = create_module_pair(module, device)
    assert "" in fnlib_torch.report_acceleration(accelerated).swapped
    assert_matches(accelerated(*args), original(*args))


@torch.no_grad()
def test_lengths_in_one_bucket_share_an_executable(caplog):
    assert len({get_bucket(n, None) for n in range(100, 201)}) == 5
    assert all(n <= get_bucket(n, None) < 1.25 * n for n in range(32, 5000))
    assert [get_bucket(n, (16, 64)) for n in (9, 17, 65)] == [16, 64, 65]
    accelerated, original = create_module_pair(attention.TriangleAttention(PAIR, 2, 2))
    accelerated(torch.randn(16, 16, PAIR))
    with jax.log_compiles():
        for n in (9, 13):
            z = torch.randn(1, n, n, PAIR)
            assert_matches(accelerated(z), original(z))
    assert "Compiling" not in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
@torch.no_grad()
def test_precision_follows_tf32_setting(monkeypatch):
    module = randomize_weights(transition.SwiGLUTransition(128, 4), "cuda")
    x = torch.randn(64, 64, 128, device="cuda")
    expected = copy.deepcopy(module).double()(x.double())
    accelerate(module, chunk_size=64)
    errors = {}
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors[precision] = ((module(x) - expected).norm() / expected.norm()).item()
    assert errors["ieee"] < 1e-5 < errors["tf32"] < 1e-2
