"""`explain` and `bisect` report lines of the user's torch code."""

import json
import textwrap

import pytest
import torch
from fnlib_torch import explain
from fnlib_torch.backend import bisect
from fnlib_torch.backend._numerics.barriers import SimplificationBarriers
from fnlib_torch.backend._segment import get_segment
from fnlib_torch.backend.lowerings import LOWERINGS, Lowering
from fnlib_torch.backend.lowerings._table import FLOATS

from fnlib.cli import main
from tests.adapters.backend.helpers import assert_matches_eager


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)

    def forward(self, x):
        y = self.norm(x).exp()
        z = torch.digamma(y)
        return z.tanh() + torch.rand_like(z)


def test_explain_reports_user_source_lines(device):
    model, x = Model().to(device), torch.randn(4, 4, device=device)
    assert_matches_eager(model, x, tolerance=1e-3)
    state, before = torch.get_rng_state(), model.norm.running_mean.clone()
    explanation = explain(model, x)

    forward, backward = explanation.graphs
    assert (forward.kind, backward.kind) == ("forward", "backward")
    assert [(f.op, f.line.text) for f in forward.fallbacks] == [
        ("aten.digamma.default", "z = torch.digamma(y)"),
        ("aten.rand_like.default", "return z.tanh() + torch.rand_like(z)"),
    ]
    assert len(forward.reports) == 2
    for graph in explanation.graphs:
        lines = {line for report in graph.reports for k in report.kernels for line in k.lines}
        assert {line.file for line in lines} == {__file__}
        assert "y = self.norm(x).exp()" in {line.text for line in lines}
    assert "it has no lowering" in str(explanation)

    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model.norm.running_mean, before)
    assert model.norm.weight.grad is None


def test_explain_undoes_side_effects():
    class Averaging(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(2))

        def forward(self, x):
            self.average = 0.9 * self.average + x.mul_(2)
            return self.average

    model, x = Averaging(), torch.ones(2)
    explain(model, x)
    assert (model.average.tolist(), x.tolist()) == ([0, 0], [1, 1])

    norm, source = torch.nn.BatchNorm1d(2), torch.randn(3, 2, requires_grad=True)
    hidden = source.tanh()
    assert len(explain(lambda x: norm(x).sum(), hidden).graphs) == 2
    assert norm.num_batches_tracked == 0
    hidden.sum().backward()


def test_explain_counts_shared_programs():
    def fn(x):
        for _ in range(3):
            x = torch.digamma(x.exp() + 1)
        return x

    assert "(runs 3 times)" in str(explain(fn, torch.ones(4)))


@pytest.mark.optimized
def test_cli_names_torch_source_line(tmp_path, capsys, monkeypatch):
    source = """
        import torch

        def compute_leg(a, b):
            scale = a.sin()
            leg = torch.sqrt(a * a - b * b)
            return scale + leg

        args = torch.linspace(0.1, 0.9, 8), torch.linspace(0.1, 0.9, 8)
    """
    (tmp_path / "leg.py").write_text(textwrap.dedent(source))
    target = f"{tmp_path}/leg.py:compute_leg"
    assert main(["fusion", target]) == 0
    assert "leg.py:5,6,7" in capsys.readouterr().out
    assert main(["bisect", target]) == 0
    capsys.readouterr()

    # Without barriers, XLA:CPU contracts line 6 to a fused multiply-add.
    monkeypatch.setattr(SimplificationBarriers, "guard_inputs", lambda self, eqn, xs, index: xs)
    get_segment.cache_clear()
    torch.compiler.reset()
    assert main(["bisect", target, "--json", "-"]) == 1
    diagnosis = json.loads(capsys.readouterr().out)
    assert (diagnosis["verdict"], diagnosis["culprit"]["line"]) == ("rounding", 6)
    assert "'in_torch': ['leg.py:6']" in diagnosis["workaround"]["line"]


def test_bisect_locates_wrong_lowering(monkeypatch):
    def fn(x):
        y = x * 2
        y = torch.lgamma(y)
        return y + 1

    x = torch.linspace(1, 2, 5)
    assert bisect(fn, x).verdict == "agrees"
    torch.compiler.reset()
    wrong_lowering = Lowering(lambda out, x: x, FLOATS)
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.lgamma.default, wrong_lowering)
    diagnosis = bisect(fn, x)
    assert diagnosis.culprit.text == "y = torch.lgamma(y)"
    torch.testing.assert_close(diagnosis.workaround(x), fn(x))
