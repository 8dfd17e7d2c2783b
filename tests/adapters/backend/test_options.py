"""The options of the backend."""

import pytest
import torch
from fnlib_torch import explain
from torch import nn

from tests.adapters.backend.helpers import assert_matches_eager, compile_with_fnlib


def attend(query, key, value):
    return torch.softmax(query @ key.mT / 3, dim=-1) @ value


@pytest.mark.parametrize("training", [pytest.param(False, marks=pytest.mark.optimized), True])
def test_budget_chunks_attention_scores(device, training):
    args = [torch.randn(2, 512, 8, device=device, requires_grad=training) for _ in range(3)]
    compiled, saved = compile_with_fnlib(attend, budget="1MiB"), []
    assert_matches_eager(attend, *args, compiled=compiled)
    assert max(kernel.bytes_written for kernel in explain(compiled, *args).kernels) < 2**20
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(*args)
    assert sum(x.nbytes for x in saved) < 2**18


def test_budget_recomputes_normalization_but_not_dropout():
    layers = nn.Linear(4, 256), nn.LayerNorm(256), nn.Dropout(), nn.Linear(256, 4)
    model = nn.Sequential(*layers)
    compiled = compile_with_fnlib(model, budget="512KiB")
    assert_matches_eager(model, torch.randn(512, 4), compiled=compiled, tolerance=1e-3)


def test_max_autotune_matches_eager(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")

    def fn(x, w):
        return (x * w.sin()).flatten() + 1

    compiled = torch.compile(fn, backend="fnlib", mode="max-autotune")
    assert_matches_eager(fn, torch.randn(300, 50), torch.randn(50), compiled=compiled)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"budgett": 1}}, "no option 'budgett'"),
        ({"options": {"budget": "lots"}}, "lots"),
        ({"options": {"rewrites": "all"}}, "rewrites must be one of"),
        ({"options": {"speed_fallbacks": "no"}}, "must be a bool"),
        ({"options": {"in_torch": ["aten.matmul"]}}, "name its decomposition"),
        ({"options": {"in_torch": [3]}}, "must contain strings"),
        ({"mode": "fastest"}, "mode must be one of"),
    ],
)
def test_invalid_option_raises(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="fnlib", **settings)(torch.ones(2))
