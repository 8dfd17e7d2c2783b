"""Choose between an operation's XLA form and library kernels, by checking and timing them."""

import functools
import importlib.util
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from fnlib.tuning import (
    Choice,
    default_device,
    default_tuner,
    outside_any_trace,
    signature,
    timing_enabled,
)

type Kernel = Callable[..., Array]

XLA = "xla"
"""The name of the implementation that needs no library and runs on every device."""

# A library kernel may have this many times the error of the XLA form, relative to the reference.
_MAX_ERROR_RATIO = 4
_MIN_TOLERANCE = 1e-5


def is_installed(package: str) -> bool:
    """Return whether an optional kernel library can be imported."""
    return importlib.util.find_spec(package) is not None


def get_accelerator() -> str | None:
    """Return "cuda" or "tpu" if the default device is one and kernels may be timed on it."""
    device = default_device()
    platform = "cuda" if "cuda" in device.client.platform_version.lower() else device.platform
    return platform if platform in ("cuda", "tpu") and timing_enabled() else None


def select_kernel(
    key: Hashable, kernels: Mapping[str, Kernel], reference: Kernel, args: Sequence[PyTree]
) -> str:
    """Return the name of the fastest kernel that matches `reference` on the default device.

    Each kernel runs forward and backward on random inputs. One that raises, as libraries do for
    unsupported shapes and devices, or whose values or gradients differ, is not timed. The reasons
    are recorded in `fnlib.tuning.default_tuner`.

    Args:
        key: Identifies the operation and its static options.
        kernels: The candidates by name, starting with `XLA`.
        reference: Defines the result. It is called with float32 inputs.
        args: Pytrees of `jax.ShapeDtypeStruct`. Floating-point leaves are differentiated, and
            boolean leaves are masks.
    """
    if len(kernels) == 1:
        return XLA
    key = key, tuple(kernels), signature(args), default_device().device_kind

    def select() -> Choice:
        steps = {name: functools.partial(_run_both_passes, fn) for name, fn in kernels.items()}
        with outside_any_trace():
            create_input = functools.partial(_create_input, np.random.default_rng(0))
            rejections = _find_rejections(steps, reference, jax.tree.map(create_input, args))
        valid_steps = {name: step for name, step in steps.items() if name not in rejections}
        choice = default_tuner.fastest(key, valid_steps, args)
        reasons = [f"{name} {reason}" for name, reason in rejections.items()]
        return Choice(choice.value, "; ".join([choice.reason, *reasons]))

    return str(default_tuner.choose(key, select).value)


def call_on_platform(platform: str, kernel: Kernel, fallback: Kernel, *args: PyTree) -> Array:
    """Call `kernel` if the program is lowered for `platform`, and `fallback` otherwise."""
    return lax.platform_dependent(*args, default=fallback, **{platform: kernel})


def _find_rejections(
    steps: Mapping[str, Callable[..., PyTree]], reference: Kernel, inputs: Sequence[PyTree]
) -> dict[str, str]:
    promoted = jax.tree.map(lambda x: x if x.dtype == bool else x.astype(jnp.float32), inputs)
    expected = jax.jit(functools.partial(_run_both_passes, reference))(*promoted)
    xla_errors = _compute_errors(jax.jit(steps[XLA])(*inputs), expected)
    tolerances = _MAX_ERROR_RATIO * xla_errors + _MIN_TOLERANCE
    rejections = {}
    for name in steps.keys() - {XLA}:
        try:
            errors = _compute_errors(jax.jit(steps[name])(*inputs), expected)
        except Exception as error:  # Libraries have no common type for an unsupported call.
            rejections[name] = f"raised {type(error).__name__}: {str(error)[:200]}"
            continue
        if not (errors <= tolerances).all():
            rejections[name] = f"has a relative error of {errors.max():.1e}"
    return rejections


def _run_both_passes(kernel: Kernel, *args: PyTree) -> list[Array]:
    result, pullback = jax.vjp(kernel, *args)
    gradients = jax.tree.leaves(pullback(result))
    return [result, *(x for x in gradients if x.dtype != jax.dtypes.float0)]


def _compute_errors(actual: Sequence[Array], expected: Sequence[Array]) -> np.ndarray:
    return np.array(
        [
            jnp.linalg.norm((x - y).ravel()) / jnp.linalg.norm(y.ravel())
            for x, y in zip(actual, expected, strict=True)
        ]
    )


def _create_input(rng: np.random.Generator, leaf: Any) -> Array:
    values = rng.standard_normal(leaf.shape, np.float32)
    if leaf.dtype == bool:
        return jnp.asarray(values > -1)
    return jnp.asarray(values / leaf.shape[-1] ** 0.25, leaf.dtype)
