"""Support calls from inside Flax Linen and Haiku modules.

These libraries name submodules and derive PRNG keys from counters that every call advances, while
`chunk` traces its function once per size. The counters are therefore reset before each trace.
Neither library has a public interface for them, and neither is imported here.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

import jax
from jaxtyping import PyTree


class ModuleScope(Protocol):
    """The state of one library at the time of a call."""

    is_initializing: bool
    variables: PyTree

    def reset_counters(self) -> None:
        """Restore the name and PRNG counters to their values at the time of the call."""

    def finish_call(self) -> None:
        """Remove tracers that the last trace left in the library's state."""


def find_module_scopes() -> list[ModuleScope]:
    """Return a scope for each library that is running `init` or `apply` in this thread."""
    scopes: list[ModuleScope] = []
    if linen := sys.modules.get("flax.linen.module"):
        modules = [m for m in linen._context.module_stack if m is not None and m.scope is not None]
        if modules:
            scopes.append(_FlaxScope(modules))
    if (haiku := sys.modules.get("haiku._src.base")) and haiku.frame_stack:
        scopes.append(_HaikuScope(haiku.current_frame()))
    return scopes


@contextlib.contextmanager
def make_retraceable(scopes: Sequence[ModuleScope]) -> Generator[Callable[[Any], Any]]:
    """Yield a decorator that makes every trace of a function behave like its first call."""

    def call_function(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> PyTree:
        for scope in scopes:
            scope.reset_counters()
        previous = dict(jax.tree.leaves_with_path([scope.variables for scope in scopes]))
        result = fn(*args, **kwargs)
        for path, value in jax.tree.leaves_with_path([scope.variables for scope in scopes]):
            if previous.get(path) is not value:
                name = jax.tree_util.keystr(path[1:])
                raise ValueError(
                    f"fn must not update module state, but it sets {name}. Return the value from "
                    "fn, and update the state outside."
                )
        return result

    try:
        yield lambda fn: functools.partial(call_function, fn)
    finally:
        for scope in scopes:
            scope.finish_call()


class _FlaxScope:
    def __init__(self, modules: Sequence[Any]) -> None:
        self._module = module = modules[-1]
        self.is_initializing = module.is_initializing()
        self.variables = module.scope.root._variables
        self._name_counters = dict(module._state.autoname_cursor)
        self._reservations = {name: set(uses) for name, uses in module.scope.reservations.items()}
        self._key_counters = _copy_counters(module.scope.root.rng_counters)

    def reset_counters(self) -> None:
        scope = self._module.scope
        self._module._state.autoname_cursor = dict(self._name_counters)
        scope.reservations.clear()
        scope.reservations.update({name: set(uses) for name, uses in self._reservations.items()})
        _restore_counters(scope.root.rng_counters, self._key_counters)

    def finish_call(self) -> None:
        pass


class _HaikuScope:
    def __init__(self, frame: Any) -> None:
        self.is_initializing = not frame.params_frozen
        self.variables = frame.state
        self._counters = frame.counter_stack.peek(), frame.used_names_stack.peek()
        self._initial_counters = [counter.copy() for counter in self._counters]
        self._keys = frame.rng_stack.peek()
        self._key_state = self._keys and self._keys.internal_state

    def reset_counters(self) -> None:
        for counter, initial in zip(self._counters, self._initial_counters, strict=True):
            counter.clear()
            counter.update(initial)
        if self._keys:
            self._keys.replace_internal_state(self._key_state)

    def finish_call(self) -> None:
        if not self._keys:
            return
        old, new = (jax.tree.leaves(s) for s in (self._key_state, self._keys.internal_state))
        if list(map(id, old)) != list(map(id, new)):
            # Continue with a sequence that is independent of the keys that `fn` has consumed.
            self._keys.replace_internal_state((jax.random.fold_in(old[0], 2**32 - 1), ()))


def _copy_counters(counters: dict[Any, Any]) -> dict[Any, Any]:
    return {k: _copy_counters(v) if isinstance(v, dict) else v for k, v in counters.items()}


def _restore_counters(counters: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Restore nested counters in place, because child scopes reference the inner dicts."""
    for key, value in counters.items():
        if isinstance(value, dict):
            _restore_counters(value, saved.get(key, {}))
        else:
            counters[key] = saved.get(key, 0)
