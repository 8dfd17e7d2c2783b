"""`interpolate` against torch's. The arithmetic is tested with `resize`."""

import inspect

import pytest
import torch
from fnlib_torch import interpolate
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.testing import assert_close


def create_image(*shape, device="cpu"):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)


def test_signature_matches_torch():
    actual, expected = (
        inspect.signature(f).parameters for f in (interpolate, functional.interpolate)
    )
    assert [(p.name, p.default) for p in actual.values()] == [
        (p.name, p.default) for p in expected.values()
    ]


@pytest.mark.parametrize(
    ("spatial", "keywords"),
    [
        ((7,), {"size": 10}),
        ((7,), {"scale_factor": 1.7, "mode": "linear"}),
        ((7,), {"scale_factor": 1.7, "mode": "linear", "recompute_scale_factor": True}),
        ((7, 6), {"size": torch.Size([9, 4]), "mode": "bicubic", "align_corners": True}),
        ((7, 6), {"size": [3, 4], "mode": "bilinear", "antialias": True}),
        ((7, 6), {"scale_factor": (0.6, 2), "mode": "area"}),
        ((7, 6), {"scale_factor": 1.5, "mode": "nearest-exact"}),
        ((3, 4, 5), {"size": (4, 2, 7), "mode": "trilinear"}),
    ],
)
@pytest.mark.usefixtures("disable_optimizations")
def test_values_and_gradients_match_torch(spatial, keywords, device):
    x = create_image(2, 3, *spatial, device=device).requires_grad_()
    results = [f(x, **keywords) for f in (interpolate, functional.interpolate)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))


@pytest.mark.parametrize("dtype", [torch.float64, torch.uint8])
@pytest.mark.parametrize("batch", [0, 2])
def test_memory_format_and_dtype_are_preserved(batch, dtype):
    x = (create_image(batch, 3, 7, 6) * 255).to(dtype, memory_format=torch.channels_last)
    results = [f(x, (9, 4), mode="bilinear") for f in (interpolate, functional.interpolate)]
    assert_close(*results, check_stride=batch > 0)


def test_dynamic_sizes_compile_one_graph():
    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda x: interpolate(x, (4, 5), mode="bicubic"),
        backend=backend,
        fullgraph=True,
        dynamic=True,
    )
    for x in (create_image(2, 3, 7, 6), create_image(4, 3, 5, 9)):
        assert_close(compiled(x), functional.interpolate(x, (4, 5), mode="bicubic"))
    assert backend.frame_count == 1


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"size": 2, "scale_factor": 2},
        {"size": (2, 2, 2)},
        {"size": (2.5, 2)},
        {"size": 2, "align_corners": False},
        {"size": 2, "antialias": True},
        {"size": 2, "recompute_scale_factor": True},
        {"size": 2, "mode": "linear"},
        {"size": 2, "mode": "cubic"},
    ],
)
def test_invalid_arguments_raise_as_in_torch(keywords):
    with pytest.raises(Exception) as expected:
        functional.interpolate(create_image(1, 1, 4, 4), **keywords)
    with pytest.raises(expected.type):
        interpolate(create_image(1, 1, 4, 4), **keywords)
