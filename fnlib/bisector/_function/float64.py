"""Evaluate equations in float64, as the reference against which rounding errors are measured."""

import contextlib
import string
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer

from fnlib import jaxprs
from fnlib.jaxprs import JaxprEqn

BIT_DEPENDENT_PRIMITIVES = frozenset(
    {"bitcast_convert_type", "nextafter", "reduce_precision", "ffi_call"}
)


def evaluate_in_float64(eqn: JaxprEqn, inputs: list[Any], promote: bool = True) -> list[Any]:
    """Evaluate `eqn` and return its inexact outputs in 64 bits. JAX's x64 mode must be enabled.

    The operation keeps its own precision if `promote` is false, or if it cannot be promoted.
    """
    name = eqn.primitive.name
    has_refs = any(get_dtype(atom) is None for atom in (*eqn.invars, *eqn.outvars))
    promote = promote and not (
        name in BIT_DEPENDENT_PRIMITIVES
        or "callback" in name
        or has_refs
        or jaxprs.get_subjaxprs(eqn)
    )
    inputs = [cast_value(x, atom, promote) for x, atom in zip(inputs, eqn.invars, strict=True)]
    if promote and name in _NUMPY_RULES and all(map(_is_local_float, inputs, eqn.invars)):
        with np.errstate(all="ignore"):
            return [np.asarray(_NUMPY_RULES[name](*map(np.asarray, inputs), **eqn.params))]
    params = {
        key: _promote_dtype(value)
        for key, value in eqn.params.items()
        if promote and isinstance(value, np.dtype) and is_inexact(value)
    }
    # The equation's own context may have disabled x64. Integer operations then need no recompiling.
    has_floats = any(is_inexact(get_dtype(atom)) for atom in (*eqn.invars, *eqn.outvars))
    with jax.enable_x64(True) if has_floats else contextlib.nullcontext():
        outputs = jaxprs.bind_equation(eqn, inputs, **params)
    return [cast_value(y, var, promote=True) for y, var in zip(outputs, eqn.outvars, strict=True)]


def evaluate_eagerly(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Evaluate `eqn` by itself. On a CPU, NumPy rearranges elements, which saves a compilation."""
    name = eqn.primitive.name
    is_movement = name in ("broadcast_in_dim", "reshape", "transpose") and len(inputs) == 1
    if is_movement and _is_local_float(inputs[0], eqn.invars[0]) and jax.default_backend() == "cpu":
        operand = np.asarray(inputs[0], get_dtype(eqn.invars[0]))
        return [jax.device_put(np.array(_NUMPY_RULES[name](operand, **eqn.params), order="C"))]
    return jaxprs.bind_equation(eqn, inputs)


def cast_value(value: Any, atom: jaxprs.Atom, promote: bool) -> Any:
    """Cast `value` to the dtype of `atom`, or to its 64-bit counterpart if `promote` is true."""
    dtype = get_dtype(atom)
    if not is_inexact(dtype):
        # In x64 mode a Python integer would otherwise become an int64.
        return np.asarray(value, dtype) if isinstance(value, int) else value
    target_dtype = _promote_dtype(dtype) if promote else dtype
    if getattr(value, "dtype", None) == target_dtype:
        return value
    if isinstance(value, Tracer):
        return jnp.astype(value, target_dtype)
    array = np.asarray(value, dtype) if isinstance(value, float | complex) else np.asarray(value)
    return shard_like(value, array.astype(target_dtype))


def get_dtype(atom: jaxprs.Atom) -> Any:
    """Return the dtype of `atom`, or None for a mutable reference or a token."""
    return atom.aval.dtype if isinstance(atom.aval, ShapedArray) else None


def is_inexact(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def shard_like(original: Any, array: Any) -> Any:
    """Give `array` the sharding of `original`, if that spans several devices."""
    is_concrete = isinstance(original, jax.Array) and not isinstance(original, Tracer)
    is_sharded = is_concrete and len(original.devices()) > 1
    return jax.device_put(array, original.sharding) if is_sharded else array


def _promote_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)


def _is_local_float(value: Any, atom: jaxprs.Atom) -> bool:
    """Return whether NumPy can take `value`: it is real, concrete and not on a mesh."""
    is_local = isinstance(atom.aval, ShapedArray) and atom.aval.sharding.mesh.empty
    is_real = is_local and jnp.issubdtype(get_dtype(atom), jnp.floating)
    return is_real and not isinstance(value, Tracer)


def _broadcast_in_dim(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    expanded = np.expand_dims(x.transpose(np.argsort(broadcast_dimensions)), new_axes)
    return np.broadcast_to(expanded, shape)


def _reshape_array(x: np.ndarray, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _dot_general(lhs: np.ndarray, rhs: np.ndarray, dimension_numbers: Any, **_: Any) -> np.ndarray:
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    lhs_labels = string.ascii_lowercase[: lhs.ndim]
    shared = dict(zip((*rhs_contracting, *rhs_batch), (*lhs_contracting, *lhs_batch), strict=True))
    rhs_labels = "".join(
        lhs_labels[shared[axis]] if axis in shared else string.ascii_uppercase[axis]
        for axis in range(rhs.ndim)
    )
    output_labels = [lhs_labels[axis] for axis in lhs_batch]
    output_labels += [label for label in lhs_labels if label not in rhs_labels]
    output_labels += [label for label in rhs_labels if label not in lhs_labels]
    return np.einsum(
        f"{lhs_labels},{rhs_labels}->{''.join(output_labels)}", lhs, rhs, optimize=True
    )


_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "square": np.square,
    "tanh": np.tanh,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
}
# XLA would compile each of these for every shape, which dominates the time of a float64 run.
_NUMPY_RULES: dict[str, Callable[..., Any]] = {
    **{name: lambda *xs, ufunc=ufunc, **_: ufunc(*xs) for name, ufunc in _UFUNCS.items()},
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape_array,
    "dot_general": _dot_general,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "reduce_max": lambda x, axes, **_: x.max(axes, initial=-np.inf),
    "integer_pow": lambda x, y: x**y,
}
