"""`chunk`, and the tuner that selects its sizes."""

import functools
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jaxtyping import PyTree

from fnlib._common import check_integer
from fnlib.chunking._frontend.static_jit import jit_transform
from fnlib.chunking._frontend.tracing import ChunkedCall, ChunkOptions
from fnlib.chunking._loop.sizing import SizingStrategy
from fnlib.tuning import Tuner, default_device, default_tuner, parse_budget, signature

_CLOSURE_TYPES = (types.FunctionType, functools.partial, type(jax.jit(abs)))


def chunk[**P, R](
    fn: Callable[P, R],
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    size: int | None = None,
    budget: int | str | None = None,
    *,
    batch_axes: int = 1,
    max_size: int | None = None,
    tuner: Tuner | None = None,
    check: bool = True,
) -> Callable[P, R]:
    """Evaluate `fn` on a few rows at a time, so that its working memory is bounded.

    The result works under `jit`, `vmap`, `scan` and every mode of differentiation. The backward
    pass is a second loop, with its own size, that recomputes each chunk from the inputs.

    Args:
        fn: A function of a batch of rows that treats each row independently.
        in_axes: For each positional argument or leaf, the row axis or None, as in `jax.vmap`. Axes
            of length 1 broadcast. Keyword arguments and non-array leaves are shared by all chunks.
        out_axes: For each result or leaf, the axis along which chunks are concatenated, `Sum` to
            add them, or None if the result does not depend on the rows.
        size: The maximum number of rows in a chunk. None selects the fastest size within `budget`.
        budget: The bytes of working memory beyond the inputs and outputs, such as `2**28` or
            `"256MiB"`. The default is half of the device's free memory.
        batch_axes: How many consecutive axes, starting at each entry of `in_axes`, are flattened
            into the one row axis that `fn` sees.
        max_size: The largest size that tuning may select.
        tuner: Caches the tuned sizes. The default is `fnlib.tuning.default_tuner`.
        check: Whether to reject a function whose result would depend on the chunk size.

    Returns:
        A jitted function with the signature and the results of `fn`.

    Raises:
        TypeError: If `fn` is not callable, or a size is not an integer.
        ValueError: If an argument is out of range. When the result is called, if the inputs differ
            in length or `check` finds that a result would depend on the chunk size.
        NothingFitsError: When the result is called, if no size fits `budget`.

    Example:
        >>> import jax.numpy as jnp
        >>> nearest = chunk(lambda a, b: abs(a[:, None] - b).min(1), in_axes=(0, None), size=2)
        >>> nearest(jnp.array([0.0, 4.0, 9.0]), jnp.array([1.0, 6.0])).tolist()
        [1.0, 2.0, 3.0]
    """
    options = _parse_options(in_axes, out_axes, size, budget, batch_axes, max_size, tuner, check)
    return jit_transform(
        fn, lambda fn, args, kwargs: ChunkedCall(fn, args, kwargs, options).compute_result()
    )


class ChunkSizeTuner(Tuner):
    """Find the fastest chunk size that fits a budget. Pass it to `chunk`, or call `tune`.

    A choice is keyed on the traced program, the shapes and dtypes, the device, the budget and the
    maximum size. It does not depend on the callable's identity or on the values of its weights.

    Args:
        *args: The arguments of `fnlib.tuning.Tuner`.
        **kwargs: The arguments of `fnlib.tuning.Tuner`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._program_keys: dict[Hashable, Hashable] = {}

    def tune(
        self,
        fn: Callable[..., Any],
        *args: PyTree,
        in_axes: PyTree = 0,
        out_axes: PyTree = 0,
        budget: int | str | None = None,
        batch_axes: int = 1,
        max_size: int | None = None,
    ) -> int:
        """Select the size that `chunk` would use for `fn(*args)`.

        Args:
            fn: A function of a batch of rows.
            *args: Its arguments, of which only shapes and dtypes are used.
            in_axes: As in `chunk`.
            out_axes: As in `chunk`.
            budget: As in `chunk`.
            batch_axes: As in `chunk`.
            max_size: As in `chunk`.

        Returns:
            The number of rows in a chunk.

        Raises:
            NothingFitsError: If no size fits `budget`.
        """
        options = _parse_options(in_axes, out_axes, None, budget, batch_axes, max_size, self, False)
        settings = default_device(), jax.enable_x64.value, options.budget, batch_axes, max_size
        call_key = _get_callable_key(fn), signature((args, in_axes, out_axes)), settings
        strategy, job = SizingStrategy(options.budget, self), None
        # Tracing takes milliseconds, so as under `jit` a known callable is not traced again.
        if (key := self._program_keys.get(call_key)) is None:
            if len(self._program_keys) >= self.max_entries:
                self._program_keys.clear()
            job = ChunkedCall(fn, args, {}, options).job
            key = self._program_keys[call_key] = strategy.compute_key(job)
        choice = strategy.choose_size(key, lambda: job or ChunkedCall(fn, args, {}, options).job)
        return int(choice.value)


def _get_callable_key(fn: Callable[..., Any]) -> Hashable:
    """Return a key that does not keep a closure and its arrays alive."""
    return weakref.ref(fn) if isinstance(fn, _CLOSURE_TYPES) else signature(fn)


def _parse_options(
    in_axes: PyTree,
    out_axes: PyTree,
    size: int | None,
    budget: int | str | None,
    batch_axes: int,
    max_size: int | None,
    tuner: Tuner | None,
    check: bool,
) -> ChunkOptions:
    size = None if size is None else check_integer("size", size)
    max_size = None if max_size is None else check_integer("max_size", max_size)
    if size and max_size and size > max_size:
        raise ValueError(f"size must be at most max_size={max_size}, got {size}.")
    budget = None if budget is None else parse_budget(budget)
    batch_axes = check_integer("batch_axes", batch_axes)
    tuner = default_tuner if tuner is None else tuner
    return ChunkOptions(in_axes, out_axes, size, budget, batch_axes, max_size, tuner, check)
