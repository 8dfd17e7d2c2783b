import contextlib
import os
import pickle
import signal
import threading
import time
from unittest.mock import Mock

import pytest

from fnlib.bisector._function.runner import Runner, Variant
from fnlib.bisector._function.session import Prefetcher, Session
from fnlib.bisector._function.worker import Worker, WorkerError, WorkerSpec


def test_worker_restarts_after_crash_and_after_timeout():
    factory = pickle.dumps((str, ["value"]))
    with contextlib.closing(Worker(WorkerSpec.from_current_process(), factory)) as worker:
        with pytest.raises(WorkerError, match="segmentation fault"):
            worker.call(60, lambda _: os.kill(os.getpid(), signal.SIGSEGV))
        with pytest.raises(WorkerError, match="timeout"):
            worker.call(0.3, lambda _: time.sleep(3600))
        assert worker.call(60, str.upper) == "VALUE"
        # A parent that holds 75% of a GPU leaves no room for a second preallocation.
        assert worker.call(60, lambda _: os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]) == "false"


def test_session_returns_prefetched_result_or_error_and_runs_other_variants_itself():
    crash, variants = WorkerError("aborted", ""), [Variant({"option": n}) for n in range(3)]
    prefetcher = Prefetcher(Mock(call=Mock(side_effect=[["prefetched"], crash])), 60)
    session = Session(Mock(call=Mock(return_value=["direct"])), 60, None, prefetcher)
    with contextlib.closing(prefetcher):
        session.prefetch(Runner.run_jitted, variants[0])
        session.prefetch(Runner.run_jitted, variants[1])
        assert list(map(session.run_jitted, variants)) == [["prefetched"], crash, ["direct"]]


def test_closing_prefetcher_interrupts_running_call():
    is_running, is_killed = threading.Event(), threading.Event()
    worker = Mock(call=lambda *_: is_running.set() or is_killed.wait(60), kill=is_killed.set)
    with contextlib.closing(Prefetcher(worker, 60)) as prefetcher:
        prefetcher.submit(Runner.run_jitted, Variant())
        assert is_running.wait(60)
    assert is_killed.is_set()


def test_session_uses_new_process_for_autotuning_option():
    worker = Mock()
    Session(worker, 60, None).run_window(range(1), {"xla_gpu_autotune_level": 0})
    assert [name for name, *_ in worker.method_calls] == ["close", "call", "close"]
