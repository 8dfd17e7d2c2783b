"""The backend preserves eager semantics."""

import copy

import pytest
import torch
from fnlib_torch import explain
from fnlib_torch.backend._observers import add_observer
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.adapters.backend.helpers import (
    assert_matches_eager,
    compile_with_fnlib,
    run_with_gradients,
)


def add_scaled(x, w1, w2):
    return x * w1.view(1, 1, 1, -1) + x * w2.view(1, 1, 1, -1)


def add_scaled_flat(x, w1, w2):
    return (x * w1.view(1, 1, 1, -1)).flatten() + (x * w2.view(1, 1, 1, -1)).flatten()


@pytest.mark.parametrize("fn", [add_scaled, add_scaled_flat])
def test_dynamic_graph_is_traced_once_and_fuses_to_one_kernel(fn, device):
    counter = CompileCounterWithBackend("fnlib")
    compiled = torch.compile(fn, backend=counter, fullgraph=True, dynamic=True)
    for height, width in (5, 7), (20, 9), (6, 250):
        args = [
            torch.randn(shape, device=device) for shape in ((4, 3, height, width), width, width)
        ]
        assert_matches_eager(fn, *args, compiled=compiled)
        explanation = explain(compiled, *args)
        (kernel,) = explanation.kernels
        assert not explanation.fallbacks
        if device == "cpu":
            assert kernel.loop_shape[-1] == width
            assert not explanation.graphs[0].reports[0].findings
    assert counter.frame_count == 1


def test_trailing_view_runs_no_kernel(device):
    x = torch.randn(4, 6, device=device)
    assert not explain(lambda x: x.view(2, 12).t()[1:], x).kernels
    assert len(explain(lambda x: x.exp().view(2, 12).t()[1:], x).kernels) == 1


@pytest.mark.parametrize(
    "speed_fallbacks", [pytest.param(True, marks=pytest.mark.optimized), False]
)
def test_channels_last_training_matches_eager(device, speed_fallbacks):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2), nn.Dropout(0.2)
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bicubic")).to(device)
    clone = copy.deepcopy(model)
    x = torch.randn(4, 3, 18, 18).to(device, memory_format=torch.channels_last)
    compiled = compile_with_fnlib(clone, speed_fallbacks=speed_fallbacks)
    for _ in range(2):
        (actual,), (expected,) = assert_matches_eager(model, x, compiled=compiled, tolerance=2e-3)
    assert actual.stride() == expected.stride()
    torch.testing.assert_close(clone.state_dict(), model.state_dict())


@pytest.mark.parametrize("training", [False, True])
def test_channels_last_pass_preserves_output_strides(device, training):
    def fn(x, w, v):
        y = F.conv2d(x, w, padding=1)
        z = F.conv2d(F.max_pool2d(y.relu(), 2), v) + 1
        return y, y[:, 1:], z.view(2, -1), z.digamma(), z.exp().as_strided((3, 3), (2, 5))

    shapes = (2, 3, 20, 20), (8, 3, 3, 3), (4, 8, 2, 2)
    args = [torch.rand(shape, device=device).div(9).requires_grad_(training) for shape in shapes]
    actual, expected = (
        run_with_gradients(compile_with_fnlib(fn), *args),
        run_with_gradients(fn, *args),
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_stride=True)


def test_training_with_dynamic_sizes_matches_eager(device):
    model = nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4), nn.Dropout(), nn.Flatten()).to(device)
    compiled = compile_with_fnlib(model, dynamic=True)
    for shape in (3, 5, 8), (4, 7, 8):
        assert_matches_eager(
            model, torch.randn(shape, device=device, requires_grad=True), compiled=compiled
        )


def test_input_and_view_mutations_match_eager(device):
    def fn(x, row, y):
        x[1:, ::2].mul_(2)
        y.t().add_(row.sum())
        return x + 1

    def run(fn):
        x, y = torch.arange(24.0, device=device).view(4, 6), torch.ones(3, 4, device=device)
        return fn(x, x[2], y[:, 1:]), x, y

    torch.testing.assert_close(run(compile_with_fnlib(fn)), run(fn))


def test_output_aliasing_matches_eager(device):
    def fn(x):
        y = x + 1
        return x[1], y, y.t()[2:], x.clone(), x.clone(), torch.zeros(2), torch.zeros(2)

    def run(fn):
        x = torch.arange(12.0, device=device).view(3, 4)
        results = fn(x)
        for i, result in enumerate(results):
            result.add_(10**i)
        return x, results, fn(x)

    torch.testing.assert_close(run(compile_with_fnlib(fn)), run(fn), check_stride=True)


def test_output_is_mutable_under_autograd(device):
    def fn(x, w):
        return F.linear(x, w), F.pixel_shuffle(x[None].exp(), 2), x.transpose(0, 1) * 2

    def mutate_outputs(fn):
        return lambda *args: [result.mul_(3) for result in fn(*args)]

    args = [torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 3, 5), (2, 5))]
    assert_matches_eager(mutate_outputs(fn), *args, compiled=mutate_outputs(compile_with_fnlib(fn)))


def test_strided_inputs_match_eager(device):
    def fn(*xs):
        return [x * 2 for x in xs], xs[0].exp().as_strided((2, 2), (1, 3), 1)

    x = torch.randn(4, 5, 6, device=device)
    inputs = x.permute(2, 0, 1), x[1:, ::2], x[0, 0].expand(3, 6), x[:0], x[0, 0, 0], x._neg_view()
    actual, expected = assert_matches_eager(fn, *inputs)
    assert [y.stride() for y in actual] == [y.stride() for y in expected]


def test_autocast_matches_eager(device):
    def fn(x, w):
        with torch.autocast(device, torch.bfloat16):
            y = F.gelu(x @ w)
            return y, y.softmax(-1), F.interpolate(y[None], 9, mode="linear")

    args = [torch.randn(6, 6, device=device, requires_grad=True) for _ in range(2)]
    assert_matches_eager(fn, *args, tolerance=0.05)


def test_type_promotion_matches_eager(device):
    def fn(byte, long, half, double):
        scalar = double[0]
        sums = byte + long, byte * 2.5, byte + 200, long / long, half + scalar, half * double
        return sums, long * 2**40, (byte > 1).sum(), long > 1.5, byte == 300, half.float().half()

    values = torch.tensor([1, 2, 100], device=device)
    assert_matches_eager(fn, values.byte(), values, values.half() / 3, values.double() / 3)


@pytest.mark.optimized
def test_random_operators_match_eager_for_same_seed(device):
    def fn(x):
        y = F.dropout(x.exp(), 0.4) + torch.rand_like(x.sin()) + torch.randn(x.shape, device=device)
        return y, torch.bernoulli(y.sigmoid()), torch.randperm(9), torch.rand(3), torch.rand(3)

    compiled, x = compile_with_fnlib(fn), torch.randn(5, 8, device=device, requires_grad=True)
    assert_matches_eager(fn, x, compiled=compiled)
    assert not torch.equal(compiled(x)[0], compiled(x)[0])


def test_checkpoint_and_cond_match_eager(device):
    def fn(x):
        y = checkpoint(lambda x: F.dropout(x.sin(), 0.5) * x, x, use_reentrant=False)
        return torch.cond(x.sum() > 0, torch.cos, torch.tanh, (y,)) + 1

    assert_matches_eager(fn, torch.randn(9, device=device, requires_grad=True))


def test_data_dependent_sizes_match_eager(device):
    def fn(x):
        selected = x[x.sin() > 0]
        return (selected * 2).sum() + x.exp(), selected

    compiled = compile_with_fnlib(fn)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for seed in range(2):
            torch.manual_seed(seed)
            assert_matches_eager(
                fn, torch.randn(20, device=device, requires_grad=True), compiled=compiled
            )


def test_optimizer_step_matches_eager(device):
    def train(compiler):
        torch.manual_seed(0)
        model = nn.Linear(3, 2).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        update = compiler(optimizer.step)
        for _ in range(3):
            model(torch.randn(4, 3).to(device)).square().sum().backward()
            update()
        return model.state_dict()

    compiled = train(lambda fn: torch.compile(fn, backend="fnlib"))
    torch.testing.assert_close(compiled, train(lambda fn: fn), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2, 3, 7), {"size": 11, "mode": "linear", "align_corners": True}),
        ((2, 3, 7, 6), {"scale_factor": 1.7, "mode": "nearest"}),
        ((2, 3, 7, 6), {"scale_factor": (0.6, 2.1), "mode": "nearest-exact"}),
        ((2, 3, 7, 6), {"scale_factor": 1.7, "mode": "bicubic", "recompute_scale_factor": True}),
        ((2, 3, 7, 6), {"size": (4, 5), "mode": "bilinear", "antialias": True}),
        ((2, 3, 7, 6), {"size": (4, 5), "mode": "area"}),
        ((1, 2, 3, 4, 5), {"scale_factor": 1.5, "mode": "trilinear"}),
    ],
)
def test_interpolate_matches_eager_in_xla_and_torch(shape, settings):
    def fn(x):
        return F.interpolate(x, **settings)

    x = torch.randn(shape, requires_grad=True)
    for in_torch in [], ["fnlib"]:
        assert_matches_eager(fn, x, compiled=compile_with_fnlib(fn, in_torch=in_torch))


def test_interpolate_supports_torch_func():
    def loss(x):
        return F.interpolate(x, scale_factor=2, mode="nearest").square().sum() + x.sum()

    def fn(x):
        return torch.func.jvp(loss, (x,), (x + 1,)), torch.func.grad(loss)(x)

    assert_matches_eager(fn, torch.randn(1, 2, 3))


def test_integer_argument_does_not_recompile():
    def fn(x, i):
        return (x.exp() * i + x[i]).sin()

    compiled, x, segments = compile_with_fnlib(fn, dynamic=None), torch.randn(9), []
    for i in range(2, 6):
        with add_observer(lambda runnable, _: segments.append(runnable)):
            assert_matches_eager(fn, x, i, compiled=compiled)
        if i == 3:
            initial_segments = set(segments)
    assert set(segments) == initial_segments


def test_interpolate_with_dynamic_sizes_is_lowered():
    model = nn.Upsample(scale_factor=1.5, mode="bicubic")
    compiled = compile_with_fnlib(model, dynamic=True, speed_fallbacks=False)
    for shape in (2, 3, 7, 6), (4, 3, 5, 9):
        x = torch.randn(shape, requires_grad=True)
        assert_matches_eager(model, x, compiled=compiled)
    assert not explain(compiled, x).fallbacks


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
def test_matmul_follows_torch_tf32_setting():
    x = torch.randn(512, 512, device="cuda")
    compiled, exact = compile_with_fnlib(lambda x: x @ x), x.double() @ x.double()
    assert (run_with_gradients(compiled, x)[0][0] - exact).abs().max() < 1e-3
    torch.set_float32_matmul_precision("high")
    try:
        assert (run_with_gradients(compiled, x)[0][0] - exact).abs().max() > 1e-3
    finally:
        torch.set_float32_matmul_precision("highest")
