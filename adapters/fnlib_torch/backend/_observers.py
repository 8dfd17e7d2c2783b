"""Callbacks that see every program and segment before it runs."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

type Observer = Callable[[Any, Sequence[Any]], None]
"""Receives a `Program` or a `Segment` that is about to run, and its arguments."""

# Not a context variable, because autograd runs CUDA backward passes in its own thread.
OBSERVERS: list[Observer] = []


@contextlib.contextmanager
def add_observer(observer: Observer) -> Generator[None]:
    OBSERVERS.append(observer)
    try:
        yield
    finally:
        OBSERVERS.remove(observer)
