"""Wrappers follow mutations of their arguments, and release their executables."""

import dataclasses
import gc
import threading
import types

import jax
import jax.extend.backend
import numpy as np
import pytest

from fnlib.chunking import autochunk, chunk, share_budget
from tests.chunking.helpers import assert_close, create_normal

X = create_normal(7, 3)
WRAPPERS = {
    "chunk": lambda f, budget=None: chunk(f, budget=budget),
    "autochunk": lambda f, budget=None: autochunk(f, budget),
    "share_budget": lambda f, budget="1GiB": share_budget(
        lambda *args, budget: chunk(f, budget=budget)(*args), budget
    ),
}


class Settings:
    def __init__(self, scale):
        self.scale, self.lock, self.parent = scale, threading.Lock(), self

    def __call__(self, x):
        return x * self.scale


class SlottedSettings:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


@dataclasses.dataclass(frozen=True)
class FrozenSettings:
    inner: Settings


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "create", [Settings, SlottedSettings, lambda scale: types.SimpleNamespace(scale=scale)]
)
def test_mutated_static_argument_is_traced_again(wrapper, create):
    traced_scales = []

    def apply_scale(x, settings):
        traced_scales.append(settings.scale)
        return x * settings.scale

    function, settings = WRAPPERS[wrapper](apply_scale), create(2.0)
    assert_close(function(X, settings), 2 * X)
    traced_scales.clear()
    assert_close(function(X, settings), 2 * X)
    assert not traced_scales
    settings.scale = 3.0
    assert_close(function(X, settings), 3 * X)


def test_nested_array_and_callable_object_are_read_on_each_call():
    settings = Settings(np.full(3, 2, np.float32))
    with_argument = chunk(lambda x, frozen: frozen.inner(x), size=4)
    as_function = chunk(settings, size=4)
    for scale in (2, 5):
        settings.scale[:] = scale
        assert_close([with_argument(X, FrozenSettings(settings)), as_function(X)], [scale * X] * 2)


def test_static_arguments_keep_their_identity():
    sentinel = object()
    function = chunk(lambda x, flag, tags: (x * (flag is sentinel), tags), size=4)
    for flag, tags in [(sentinel, {1}), (sentinel, {1}), (object(), {1})]:
        actual, actual_tags = function(X, flag, tags)
        assert actual_tags is tags
        assert_close(actual, X * (flag is sentinel))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_discarded_wrapper_releases_executables(wrapper, monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "off")
    weights = np.ones((8, 256), np.float32)

    def count_after_call(row_count):
        function = WRAPPERS[wrapper](lambda x: jax.lax.tanh(x @ weights).sum(1), "64KiB")
        function(np.ones((row_count, 8), np.float32)).block_until_ready()
        del function
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    assert count_after_call(199) >= count_after_call(200)
