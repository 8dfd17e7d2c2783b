"""The tuner's memory and disk caches, and its benchmark of candidates."""

import concurrent.futures
import copy
import os
import pickle
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib.tuning import Choice, Tuner, _tuner, made_up


@pytest.fixture(autouse=True)
def clear_environment(monkeypatch):
    monkeypatch.delenv("FNLIB_TUNE", raising=False)
    monkeypatch.delenv("FNLIB_CACHE_DIR", raising=False)


def create_decision(value):
    return lambda: Choice(value, "a reason")


def test_tuner_counts_lookups_and_evicts_least_recently_used():
    tuner = Tuner(max_entries=2)
    values = [tuner.choose(key, create_decision(i)).value for i, key in enumerate("abacab")]
    assert values == [0, 1, 0, 3, 0, 5]
    assert (tuner.hits, tuner.misses, len(tuner.choices)) == (2, 4, 2)
    assert "5: a reason" in repr(tuner)
    tuner.clear()
    assert (tuner.hits, tuner.misses, tuner.choices) == (0, 0, [])


def test_tuner_caches_no_error_and_replaces_invalid_choice():
    tuner = Tuner()
    with pytest.raises(ZeroDivisionError):
        tuner.choose("key", lambda: 1 / 0)
    tuner.choose("key", create_decision(8))
    assert tuner.choose("key", create_decision(4), valid=lambda choice: choice.value < 8).value == 4


def test_threads_decide_once():
    tuner, start, decided = Tuner(), threading.Barrier(8), []

    def choose_value(i):
        start.wait()
        return tuner.choose("key", lambda: decided.append(i) or Choice(i, "")).value

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(choose_value, range(8))) == decided * 8
    assert (tuner.hits, tuner.misses) == (7, 1)


def test_disk_cache_serves_second_process(tmp_path):
    from fnlib.chunking import ChunkSizeTuner

    size = ChunkSizeTuner(directory=tmp_path).tune(lambda x: jnp.sin(x) * 2, jnp.ones((9, 3)))
    script = (
        "import jax.numpy as jnp; from fnlib.chunking import ChunkSizeTuner; t = ChunkSizeTuner();"
        "print(t.tune(lambda y: jnp.sin(y) * 3, jnp.ones((9, 3))), t.hits, t.misses)"
    )
    environment = os.environ | {"FNLIB_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == [str(size), "1", "0"]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:20],
        lambda data: b"\xff\xfe\x00",
        lambda data: b"[]",
        lambda data: data.replace(b"77", b"78"),
    ],
)
def test_disk_cache_rewrites_corrupt_entry(tmp_path, corrupt):
    Tuner(directory=tmp_path).choose("key", create_decision(77))
    (file,) = tmp_path.iterdir()
    file.write_bytes(corrupt(file.read_bytes()))
    assert Tuner(directory=tmp_path).choose("key", create_decision(1)).value == 1
    assert Tuner(directory=tmp_path).choose("key", create_decision(2)).value == 1


def test_disk_cache_ignores_other_version(tmp_path, monkeypatch):
    Tuner(directory=tmp_path).choose("key", create_decision(1))
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    assert Tuner(directory=tmp_path).choose("key", create_decision(2)).value == 2


def test_disk_cache_evicts_only_its_own_files(tmp_path):
    (tmp_path / "notes.json").write_text("notes")
    tuner = Tuner(max_entries=3, directory=tmp_path)
    for key in range(6):
        tuner.choose(key, create_decision(key))
    assert len(list(tmp_path.iterdir())) == 4
    assert (tmp_path / "notes.json").read_text() == "notes"


def test_disk_cache_warns_if_directory_is_unwritable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="Cannot save"):
        assert Tuner(directory=tmp_path / "file").choose("key", create_decision(1)).value == 1


def test_tuner_copy_preserves_settings():
    for clone in (copy.deepcopy(Tuner(5)), pickle.loads(pickle.dumps(Tuner(5)))):
        assert clone.max_entries == 5


def loop_forever(x):
    return jax.lax.while_loop(lambda x: x[0] > 0, jnp.abs, x)


def print_message(x):
    jax.debug.print("ran")
    return x


@pytest.mark.parametrize(("second", "winner"), [(0.5, "b"), (0.99, "a"), (2, "a")])
def test_fastest_requires_margin_while_tracing(monkeypatch, second, winner):
    times = iter([1, second] * 10)
    monkeypatch.setattr(_tuner, "measure", lambda run, *_, **__: (run(), next(times))[1])
    tuner, candidates = Tuner(), {"a": jnp.sin, "b": jnp.cos}
    jax.eval_shape(lambda x: tuner.fastest("key", candidates, [x]) and x, jnp.ones(3))
    assert tuner.fastest("key", candidates, [np.zeros(3, np.float32)]).value == winner
    assert (tuner.hits, tuner.misses) == (1, 1)


@pytest.mark.parametrize("candidate", [loop_forever, print_message])
def test_effects_and_while_loops_are_never_timed(candidate):
    choice = Tuner().fastest("key", {"a": jnp.sin, "b": candidate}, [jnp.ones(3)])
    assert (choice.value, "never timed" in choice.reason) == ("a", True)


def test_untimed_choice_is_not_reused_when_timing_is_on(monkeypatch):
    tuner, arguments = Tuner(), ("key", {"a": jnp.sin, "b": jnp.cos}, [jnp.ones(3)])
    monkeypatch.setenv("FNLIB_TUNE", "off")
    assert "nothing was timed" in tuner.fastest(*arguments).reason
    monkeypatch.setenv("FNLIB_TUNE", "on")
    assert tuner.fastest(*arguments).reason.startswith("timed")
    monkeypatch.setenv("FNLIB_TUNE", "of")
    with pytest.raises(ValueError, match="FNLIB_TUNE"):
        tuner.fastest(*arguments)


def test_made_up_preserves_types():
    arrays = [jnp.zeros((2, 3), dtype) for dtype in (jnp.bfloat16, jnp.complex64, jnp.uint8, bool)]
    arrays += [jnp.zeros((0, 2)), jax.random.split(jax.random.key(0))]
    assert [jax.typeof(x) for x in made_up(arrays)] == [jax.typeof(x) for x in arrays]
