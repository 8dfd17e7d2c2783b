"""`ChunkSizeTuner`, on a clock that only the tuned function advances."""

import collections
import copy
import dataclasses
import functools
import math
import random
import time
import types

import numpy as np
import pytest
import torch
from fnlib_torch import ChunkSizeTuner
from fnlib_torch._openfold import probes


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(probes, "time", clock)
    monkeypatch.setattr("fnlib.tuning._timing.time", clock)
    monkeypatch.delenv("FNLIB_TUNE", raising=False)
    return clock


@pytest.fixture
def tune(clock):
    """Tunes a new function at value call. Returns the size and the sizes that were run."""
    shared = ChunkSizeTuner()

    def tune(*args, max_size=1024, max_fitting_size=math.inf, seconds=lambda size: 0, tuner=shared):
        probed_sizes = []

        def fn(*args, chunk_size):
            probed_sizes.append(chunk_size)
            if chunk_size > max_fitting_size:
                raise RuntimeError(f"out of memory at {chunk_size}")
            clock.now += seconds(chunk_size)

        return tuner.tune_chunk_size(fn, args, max_size), probed_sizes

    return tune


@pytest.mark.parametrize(
    ("max_size", "max_fitting_size", "expected"),
    [
        *[(1024, n, n) for n in (1024, 512, 128, 4, 1)],
        *[(1024, n - 1, n // 2) for n in (512, 256, 4)],
        *[(n, math.inf, n) for n in (1, 4, 500, 1024)],
        (500, 256, 256),
    ],
)
def test_equal_times_select_largest_size_that_fits(max_size, max_fitting_size, expected, tune):
    size, probed_sizes = tune(max_size=max_size, max_fitting_size=max_fitting_size)
    assert size == expected
    assert probed_sizes == sorted(set(probed_sizes))
    assert sum(value > max_fitting_size for value in probed_sizes) <= 1


def test_search_selects_fastest_and_stops_after_slower_size(tune):
    size, probed_sizes = tune(seconds=lambda size: 0.01 * (1 + abs(math.log2(size) - 3)))
    assert (size, max(probed_sizes)) == (8, 16)


def test_search_ignores_warm_up_and_outlier(tune):
    delays = {1: [1.0]}
    assert tune(1, seconds=lambda n: 0.01 * n + (delays.get(n) or [0]).pop())[0] == 1
    delays = {4: [0.05]}
    assert tune(2, max_size=16, seconds=lambda n: 0.02 / n + (delays.get(n) or [0]).pop())[0] == 16


def test_errors_propagate(tune):
    with pytest.raises(RuntimeError, match=r"out of memory at 1$"):
        tune(max_fitting_size=0)
    with pytest.raises(ZeroDivisionError):
        tune(seconds=lambda size: 0 / (size - 4))
    assert tune()[0] == 1024
    with pytest.raises(ValueError, match="max_chunk_size"):
        tune(max_size=0)


def test_each_signature_is_tuned_once(tune):
    x = torch.ones(2, 3)
    calls = [(x,), (x[None],), (x.t(),), (x.half(),), (x.bfloat16(),), (x.int(),), (x, x), ([x],)]
    calls += [(x.to("meta"),), (x, None), (x, 1), (x, 1.0), (x, True), (x, 2), ({"x": x},)]
    calls += [(Box(x),), (Box(x[0]),)]
    assert all(tune(*args, max_size=2)[1] for args in calls)
    assert not any(tune(*copy.deepcopy(args), max_size=2)[1] for args in calls)
    assert tune(torch.nn.Parameter(x), max_size=2) == (2, [])
    assert tune(x, max_size=1) == (1, [1])
    with torch.autocast("cpu"):
        assert tune(x, max_size=2)[1]


def test_disk_cache_requires_explicit_directory(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("FNLIB_CACHE_DIR", str(tmp_path))
    assert [tune(max_fitting_size=n, tuner=ChunkSizeTuner())[0] for n in (8, 2)] == [8, 2]
    tuners = [ChunkSizeTuner(directory=tmp_path) for _ in range(2)]
    assert [bool(tune(torch.ones(1), tuner=tuner)[1]) for tuner in tuners] == [True, False]


def test_disabled_tuning_ignores_times(tune, monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "off")
    assert tune(max_fitting_size=8, seconds=lambda size: size) == (8, [1, 2, 4, 8, 16])


@dataclasses.dataclass(frozen=True)
class Box:
    x: torch.Tensor


class Batch(dict): ...


@pytest.mark.parametrize("container_type", [Batch, collections.UserDict, types.SimpleNamespace])
def test_tensors_in_custom_objects_are_copied_and_keyed(container_type):
    def get_tensor(container):
        return container.x if container_type is types.SimpleNamespace else container["x"]

    tuner = ChunkSizeTuner()
    for shape in [(2,), (2, 1), (2,)]:
        container = container_type(x=torch.zeros(shape))
        tuner.tune_chunk_size(
            lambda container, chunk_size: get_tensor(container).add_(1), (container,), 2
        )
        assert not get_tensor(container).any()
    assert (tuner.misses, tuner.hits) == (2, 1)


def test_probes_preserve_arguments_and_random_state(device):
    def draw_samples():
        return torch.rand(1, device=device).item(), random.random(), np.random.rand()

    def seed_generators():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)

    def fn(x, items, box, broadcast, chunk_size):
        assert not torch.is_grad_enabled()
        assert broadcast.untyped_storage().nbytes() == 8
        for value in (x, items.pop(), box.x):
            assert value.add_(1).item() == 1
        draw_samples()

    x = torch.zeros(1, device=device, requires_grad=True)
    args = x, [x], Box(x), torch.ones(2).expand(1000, 2)
    seed_generators()
    ChunkSizeTuner().tune_chunk_size(fn, args, 4)
    after = draw_samples()
    seed_generators()
    assert (after, x.item(), len(args[1])) == (draw_samples(), 0, 1)


def test_size_that_exceeds_host_memory_is_not_run(clock, monkeypatch):
    monkeypatch.setattr(probes, "free_host_memory", lambda: 200 * 2**20)
    probed_sizes = []

    def fn(chunk_size):
        probed_sizes.append(chunk_size)
        assert chunk_size * 36 < 200
        container = torch.ones(chunk_size * 36 * 2**20, dtype=torch.uint8)
        time.sleep(0.05)
        return container.sum

    assert ChunkSizeTuner().tune_chunk_size(fn, (), 1024) == probed_sizes[-1] in (2, 4)


def test_search_ignores_compilation_at_each_size(tune):
    compiled_sizes = set()

    def get_seconds(size):
        compile_seconds = 0 if size in compiled_sizes else 0.4
        compiled_sizes.add(size)
        return compile_seconds + 0.01 * (1 + abs(math.log2(size) - 4))

    assert tune(seconds=get_seconds)[0] == 16


class CachedRange(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("values", torch.zeros(0))

    def forward(self, x):
        if self.length != len(x):
            self.length, self.values = len(x), torch.arange(len(x), device=x.device)
        return x + self.values[:, None]


@pytest.mark.parametrize("reference", ["closure", "partial", "argument"])
def test_probes_preserve_buffers(reference, device):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), CachedRange()).to(device)
    expected = copy.deepcopy(model)
    x, statistics = torch.rand(8, 2, device=device), torch.ones(2, 2, device=device)

    def run_model(model, x, chunk_size):
        return model(torch.nn.functional.batch_norm(x, *statistics, training=True))

    fn, args = {
        "closure": (lambda x, chunk_size: run_model(model, x, chunk_size), (x,)),
        "partial": (functools.partial(run_model, model), (x,)),
        "argument": (run_model, (model, x)),
    }[reference]
    ChunkSizeTuner().tune_chunk_size(fn, args, 4)
    assert (statistics == 1).all()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    torch.testing.assert_close(model(x), expected(x))


class Accumulator(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.total = torch.zeros(256, 512, device=device)[1:, ::2]
        self.codebook = torch.nn.Parameter(torch.zeros(256, 256, device=device))
        self.count, self.history = torch.zeros(()), torch.zeros(1)

    def forward(self, chunk_size):
        self.total += 1
        self.codebook.data.add_(1)
        self.count = self.count + 1
        self.history.resize_(len(self.history) + 1).fill_(1)


def test_probes_preserve_tensor_attributes_of_any_size(device):
    model = Accumulator(device)
    ChunkSizeTuner().tune_chunk_size(model, (), 4)
    assert not (model.total.any() or model.codebook.any() or model.count)
    assert model.history.tolist() == [0]


def test_probes_preserve_numpy_arrays_and_generator_objects():
    state = types.SimpleNamespace(
        counts=np.zeros((3, 4))[1:, ::2],
        read_only=np.broadcast_to(np.ones(1), (2, 2)),
        generators=(np.random.default_rng(0), np.random.RandomState(0), random.Random(0)),
        torch_generator=torch.Generator().manual_seed(0),
    )
    expected = copy.deepcopy(state)

    def draw_samples(state):
        state.counts += state.read_only
        samples = [generator.random() for generator in state.generators]
        return state.counts.sum(), samples, torch.rand((), generator=state.torch_generator)

    ChunkSizeTuner().tune_chunk_size(lambda chunk_size: draw_samples(state), (), 4)
    assert draw_samples(state) == draw_samples(expected)
