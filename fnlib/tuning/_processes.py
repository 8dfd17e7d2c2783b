"""Agree on a value among the processes of a `jax.distributed` job."""

import contextlib

import jax

from fnlib.jaxprs import jax_internals

_TIMEOUT_MS = 60_000


def agree_on_value(key: str, proposal: str) -> str:
    """Return the first value that any process proposed for `key`, without waiting for the rest."""
    client = jax_internals.distributed.global_state.client
    assert client is not None
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another process has set `key`.
        client.key_value_set(key, proposal)
    return client.blocking_key_value_get(key, _TIMEOUT_MS)
