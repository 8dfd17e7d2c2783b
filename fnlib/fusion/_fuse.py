"""`jax.jit`, after rewriting the function's loops and reductions."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax

from fnlib.fusion._rewrites.selection import select_program
from fnlib.jaxprs import convert_consts_to_inputs, evaluate_jaxpr, trace_function
from fnlib.tuning import Tuner, default_tuner

Rewrites = Literal["tuned", "untimed", "forced"]


def fuse(
    fn: Callable[..., Any] | None = None,
    *,
    rewrites: Rewrites = "tuned",
    tuner: Tuner | None = None,
    **jit_options: Any,
) -> Any:
    """Compile `fn` as `jax.jit` does, with faster loops. Results differ by rounding only.

    Elementwise operations that are connected by reshapes run over the common refinement of their
    shapes. An expensive value that is broadcast is computed once. A concatenation becomes a select,
    which vectorizes. A reduction recomputes its cheap producers instead of loading them. Outputs
    that read the same arrays share one loop.

    Args:
        fn: The function. If it is omitted, the result is a decorator.
        rewrites: `"tuned"` times the rewrites against the original, once per signature, and keeps
            the fastest. `"untimed"` applies those that are rarely slower. `"forced"` applies all.
        tuner: Caches the choices. The default is `fnlib.tuning.default_tuner`.
        **jit_options: `static_argnums`, `donate_argnames` and the other arguments of `jax.jit`.

    Returns:
        A jitted function, with `lower`, `trace` and `eval_shape`.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: If `rewrites` is not one of the three values.

    Example:
        >>> scale = fuse(lambda x, w, bias: (x * jnp.sin(w)).ravel() + bias)
    """
    tuner = default_tuner if tuner is None else tuner
    if rewrites not in get_args(Rewrites):
        raise ValueError(f"rewrites must be one of {get_args(Rewrites)}, got {rewrites!r}.")
    if fn is None:
        return functools.partial(fuse, rewrites=rewrites, tuner=tuner, **jit_options)
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}.")
    donated = (jit_options.get(name) for name in ("donate_argnums", "donate_argnames"))
    has_donation = any(value not in (None, (), []) for value in donated)

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:
            return fn(*args, **kwargs)
        # `jit` has replaced the dynamic arguments by tracers, which become the jaxpr's constants.
        traced = trace_function(lambda: fn(*args, **kwargs))
        # Selection runs generated inputs and constant tables, whose NaNs are not the user's.
        with jax.debug_nans(False), jax.debug_infs(False):
            original = convert_consts_to_inputs(traced.jaxpr)
            program = select_program(original, rewrites, tuner, has_donation)
        return traced.unflatten(evaluate_jaxpr(program, *traced.jaxpr.consts))

    return jax.jit(fused, **jit_options)
