"""Where a segment runs, how often a graph compiles, and what the backend leaves unchanged."""

import contextlib
import functools
import traceback

import pytest
import torch
from fnlib_torch import explain
from fnlib_torch.backend import _backend, _runner, _segment
from fnlib_torch.backend._observers import add_observer
from fnlib_torch.backend._runner import GraphRunner
from fnlib_torch.backend._segment import Segment, get_segment
from fnlib_torch.backend._tuning import graphs, segments, split_product
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fnlib.tuning import Choice, Tuner
from tests.adapters.backend.helpers import assert_matches_eager, compile_with_fnlib


@pytest.fixture
def set_fastest(monkeypatch):
    """Enable timing, and return a function that fixes the outcome of every measurement."""
    monkeypatch.setenv("FNLIB_TUNE", "on")
    monkeypatch.setattr(segments, "default_tuner", Tuner())
    compare_runners = segments._compare_runners

    def set_fastest(fastest, fastest_graph="XLA"):
        def compare_fixed_durations(runners, *settings):
            results = [run() for run in runners.values()]
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3, check_stride=True)
            durations = {name: lambda name=name: 1 + (name != fastest) for name in runners}
            return compare_runners(durations, *settings)

        monkeypatch.setattr(graphs, "default_tuner", Tuner())
        monkeypatch.setattr(graphs, "_compare_implementations", lambda _: Choice(fastest_graph, ""))
        monkeypatch.setattr(segments, "measure", lambda run, *_: run())
        monkeypatch.setattr(segments, "_compare_runners", compare_fixed_durations)

    return set_fastest


@pytest.fixture
def count_calls(monkeypatch):
    """Return a function that starts counting the calls of a method, in the list it returns."""

    def count_calls(owner, name):
        calls, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or method(*args))
        return calls

    return count_calls


@contextlib.contextmanager
def use_deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("fastest", ["XLA", "torch"])
def test_segment_runs_where_it_is_faster(fastest, device, set_fastest, count_calls):
    set_fastest(fastest)
    layers = nn.Linear(64, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Dropout(), nn.Linear(128, 2)
    model, x = nn.Sequential(*layers).to(device), torch.randn(64, 64, device=device)
    graph_calls = count_calls(GraphRunner, "run")
    compiled = compile_with_fnlib(model)
    assert_matches_eager(model, x, compiled=compiled, tolerance=1e-3)
    assert model[1].num_batches_tracked == 2  # Timing repeats no side effect.

    xla_calls = count_calls(Segment, "compute_in_xla")
    graph_calls.clear()
    assert_matches_eager(model, x, compiled=compiled, tolerance=1e-3)
    assert bool(xla_calls) == bool(graph_calls) == (fastest == "XLA")
    explanation = explain(compiled, x)
    assert fastest in {choice.value for graph in explanation.graphs for choice in graph.choices}


@pytest.mark.parametrize("fastest_graph", ["XLA", "torch"])
def test_graph_runs_eagerly_if_that_is_faster(fastest_graph, set_fastest, count_calls):
    set_fastest("XLA", fastest_graph)
    layer, x = nn.GroupNorm(2, 64), torch.randn(8, 64, 16, requires_grad=True)
    hook_calls, compiled = [], compile_with_fnlib(layer)
    x.register_hook(hook_calls.append)
    y = checkpoint(compiled, x, use_reentrant=False)
    assert not hook_calls
    assert layer.weight.grad is None
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    torch.testing.assert_close(layer.bias.grad, torch.full((64,), 2.0 * 8 * 16))

    xla_calls = count_calls(Segment, "compute_in_xla")
    assert_matches_eager(layer, x, compiled=compiled, tolerance=1e-3)
    assert bool(xla_calls) == (fastest_graph == "XLA")
    assert explain(compiled, x).graphs[0].choices[0].value == fastest_graph


def test_checkpoint_recomputes_with_the_implementation_of_its_forward_pass(set_fastest):
    def fn(x):
        return F.dropout(x.sin().sin(), 0.1)

    def apply_layers(layer, x):
        for _ in range(3):
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    set_fastest("torch")
    x = torch.randn(5000, requires_grad=True)
    compiled = functools.partial(apply_layers, compile_with_fnlib(fn))
    for _ in range(2):
        assert_matches_eager(functools.partial(apply_layers, fn), x, compiled=compiled)


@torch.library.custom_op("fnlib_tests::copy_and_count", mutates_args=())
def copy_and_count(x: torch.Tensor) -> torch.Tensor:
    CUSTOM_OPERATOR_CALLS.append(x.shape)
    return x.clone()


CUSTOM_OPERATOR_CALLS = []
copy_and_count.register_fake(torch.empty_like)


@pytest.mark.parametrize("fn", [lambda x: x.add_(1).sin(), F.dropout, copy_and_count])
def test_graph_with_side_effects_runs_once(fn, set_fastest):
    set_fastest("XLA")
    outcomes = []
    for implementation in fn, compile_with_fnlib(lambda x: fn(x)):
        CUSTOM_OPERATOR_CALLS.clear()
        torch.manual_seed(0)
        x = torch.ones(5000)
        outcomes.append((implementation(x), x, torch.rand(1), len(CUSTOM_OPERATOR_CALLS)))
    torch.testing.assert_close(*outcomes)


@pytest.mark.optimized
def test_segment_is_timed_on_its_first_inputs(device, monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    x = torch.randn(64, 256, device=device)
    compiled = compile_with_fnlib(lambda x: F.interpolate(x[None].sin(), 9))
    assert_matches_eager(lambda x: F.interpolate(x[None].sin(), 9), x, compiled=compiled)
    assert explain(compiled, x).graphs[0].choices[0].reason.startswith("timed ")
    assert_matches_eager(lambda x: F.interpolate(x[None].sin(), 9), x, compiled=compiled)


def test_trivial_segment_is_not_compiled(monkeypatch, count_calls):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    compilations = count_calls(Segment, "create_function")
    compiled = compile_with_fnlib(lambda x: x.exp() + 1)
    assert_matches_eager(lambda x: x.exp() + 1, torch.ones(8), compiled=compiled)
    assert not compilations
    assert "replaced by torch, too small for XLA" in str(explain(compiled, torch.ones(8)))


def test_plain_inference_graph_bypasses_aot_wrappers():
    def get_callers(fn, *args):
        compiled, callers = compile_with_fnlib(fn), []
        compiled(*args)
        with add_observer(lambda *_: callers.extend(x.filename for x in traceback.extract_stack())):
            compiled(*args)
        return " ".join(callers)

    x = torch.randn(8)
    assert "_aot_autograd" not in get_callers(lambda x: x.sin(), x)
    assert "_aot_autograd" in get_callers(lambda x: x.sin_() + 1, x)
    assert "_aot_autograd" in get_callers(lambda x: (x[1:], x.sin()), x)
    assert "_aot_autograd" in get_callers(lambda x: x.detach().sin(), x.requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_inputs_are_read_anew_at_reused_addresses(dtype):
    compiled, storage = compile_with_fnlib(lambda x: x * 2), torch.empty(200, dtype=dtype)
    for step, offset in enumerate([0, 0, 1, 64, 1, 0]):
        storage.copy_(torch.arange(200) % 50 + step)
        x = storage[offset : offset + 96].view(8, 12).t()
        torch.testing.assert_close(compiled(x), x * 2)
    assert storage.resize_(400).shape == (400,)


@pytest.mark.parametrize(
    ("fn", "length", "expected"),
    [(torch.sin, 512, "tuned"), (torch.sin, 128, "untimed"), (lambda x: x @ x, 512, "untimed")],
)
def test_default_tunes_large_segments_without_products(fn, length, expected, monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "on")
    arguments, fuse = [], _segment.fuse
    monkeypatch.setattr(
        _segment, "fuse", lambda fn, rewrites: arguments.append(rewrites) or fuse(fn)
    )
    assert_matches_eager(fn, torch.rand(length, length))
    assert arguments == [expected]


def decode_token(token, cache, weight):
    cache = torch.cat([cache, (token @ weight).tanh()], 0)
    attended = (token @ cache.t()).softmax(-1) @ cache
    return F.layer_norm(attended @ weight, (8,)), cache


@pytest.mark.parametrize("dynamic", [None, True])
def test_growing_cache_compiles_bounded_number_of_times(dynamic, device, count_calls):
    compilations, xla_calls = (
        count_calls(Segment, name) for name in ("create_function", "compute_in_xla")
    )
    compiled = compile_with_fnlib(decode_token, dynamic=dynamic)
    token, cache, weight = (torch.randn(n, 8, device=device) for n in (1, 2, 8))
    for index in range(20):
        args = token, cache, weight
        (token, cache), _ = assert_matches_eager(decode_token, *args, compiled=compiled)
        if index == 3:
            compilations.clear()
            xla_calls.clear()
    assert not compilations
    assert len(xla_calls) == 2 * 16  # The products with `weight` do not depend on the length.


def test_frequent_sizes_are_specialized_up_to_limit(set_fastest, count_calls, monkeypatch):
    set_fastest("XLA")
    monkeypatch.setattr(_runner, "_MAX_SPECIALIZATIONS", 3)
    monkeypatch.setattr(_runner.time, "perf_counter", iter(range(10**6)).__next__)
    compiled = compile_with_fnlib(torch.sin, dynamic=True)
    compiled(torch.ones(5000))
    compilations = count_calls(Segment, "create_function")
    compiled(torch.ones(5001))
    assert not compilations
    for size in 5001, 5002:
        for _ in range(50):
            compiled(torch.ones(size))
    assert len(compilations) == 1


def test_unaligned_weights_are_not_moved_or_copied(tmp_path):
    model = nn.Sequential(nn.Embedding(512, 256), nn.Linear(256, 512, bias=False), nn.Tanh())
    save_file(model.state_dict(), tmp_path / "weights", {"padding": "x"})
    model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    for parameter in model.parameters():
        if parameter.data_ptr() % 64 == 0:
            parameter.data = torch.cat([torch.ones(1), parameter.flatten()])[1:].view_as(parameter)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]

    compiled, tokens = compile_with_fnlib(model), torch.tensor([3, 4])
    assert_matches_eager(model, tokens, compiled=compiled)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    fallbacks = explain(compiled, tokens).graphs[0].fallbacks
    assert [fallback.op for fallback in fallbacks] == ["aten.embedding.default", "aten.mm.default"]


@pytest.mark.parametrize("slice_count", [1, 3])
def test_product_with_unaligned_matrix_is_split_if_faster(slice_count, monkeypatch, count_calls):
    def fn(x, matrix, bias):
        return torch.addmm(bias, x, matrix) @ matrix.t(), torch.addmm(bias, x, matrix, alpha=2)

    def measure_fixed_duration(run, _):
        return 1 + (run.args[0] != slice_count)

    monkeypatch.setenv("FNLIB_TUNE", "on")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(split_product, "default_tuner", Tuner())
    monkeypatch.setattr(split_product, "measure", measure_fixed_duration)
    monkeypatch.setattr(_backend, "can_time_graph", lambda graph: False)
    split_calls = count_calls(split_product, "_multiply_slices")
    matrix = (torch.randn(1 + 256 * 300) / 16)[1:].view(256, 300)
    assert_matches_eager(fn, torch.randn(2, 256), matrix, torch.randn(300))
    assert len(split_calls) == (2 if slice_count > 1 else 0)


def test_deterministic_mode_recompiles_without_timing(device, set_fastest):
    set_fastest("torch")
    compiled, x = compile_with_fnlib(torch.sin), torch.randn(5000, device=device)
    assert explain(compiled, x).graphs[0].choices[0].value == "torch"
    runnables = []
    with use_deterministic_algorithms(), add_observer(lambda x, _: runnables.append(x)):
        compiled(x)
    assert runnables[-1].choice.reason == "timing is disabled"
    assert ("xla_gpu_deterministic_ops" in runnables[-1].compiler_options) == (device == "cuda")


@pytest.mark.optimized
@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
def test_deterministic_mode_makes_cuda_scatter_reproducible():
    def fn(values, indices):
        return values.new_zeros(4).index_add(0, indices, values)

    values, indices = torch.randn(2**16, device="cuda"), torch.randint(4, (2**16,), device="cuda")
    compiled, results = compile_with_fnlib(fn), []
    compiled(values, indices)
    with use_deterministic_algorithms():
        for _ in range(2):
            get_segment.cache_clear()
            torch.compiler.reset()
            results += [compiled(values, indices) for _ in range(5)]
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], fn(values.double(), indices).float(), rtol=0, atol=0.02)
