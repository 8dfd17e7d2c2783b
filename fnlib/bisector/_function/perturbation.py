"""Evaluate equations with other rounding errors, such as a correct compiler could introduce."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from fnlib import jaxprs
from fnlib.bisector._function.comparison import compute_distance, compute_magnitude
from fnlib.bisector._function.float64 import (
    BIT_DEPENDENT_PRIMITIVES,
    evaluate_eagerly,
    get_dtype,
    is_inexact,
    shard_like,
)
from fnlib.jaxprs import JaxprEqn

MATMUL_PRIMITIVES = frozenset({"dot_general", "conv_general_dilated"})
# These move, select or compare values, so they do not round.
_EXACT_PRIMITIVES = BIT_DEPENDENT_PRIMITIVES | frozenset(
    """abs boundary broadcast_in_dim ceil clamp complex concatenate conj copy cummax cummin
    device_put dynamic_slice dynamic_update_slice floor gather imag iota max min name neg
    optimization_barrier pad real reduce_max reduce_min reduce_window_max reduce_window_min reshape
    reshard rev round scatter select_n sharding_constraint sign slice sort split squeeze stack
    stop_gradient tile top_k transpose unstack get swap new_ref freeze pvary all_gather
    all_to_all ppermute pmax pmin""".split()  # noqa: SIM905
)
# A compiler may reorder these, or contract an unrounded product into them.
_SUM_PRIMITIVES = MATMUL_PRIMITIVES | frozenset(
    {"add", "add_any", "sub", "reduce_sum", "reduce_window_sum", "cumsum", "scatter-add"}
)
_INTEGER_PRESERVING_PRIMITIVES = _SUM_PRIMITIVES | {"mul", "square", "rem", "convert_element_type"}
# Only cancellation and discontinuities amplify a relative error by orders of magnitude.
_AMPLIFYING_PRIMITIVES = _SUM_PRIMITIVES | frozenset(
    {"floor", "ceil", "round", "rem", "eq", "ne", "lt", "le", "gt", "ge", "convert_element_type"}
)
_FLOAT32_EPSILON = 2.0**-23
_TF32_UNIT_ROUNDOFF = 2.0**-11


class RoundingPerturbation:
    """A hook that moves each rounded value by one or two ulps.

    The seeds `2k` and `2k + 1` move every value in opposite directions.
    """

    def __init__(self, seed: int, platform: str) -> None:
        self._generator = np.random.default_rng(seed // 2)
        self._steps = self._generator.choice(np.array([-2, -1, 1, 2], "f"), 2**17) * (-1) ** seed
        self._platform = platform

    def __call__(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in _EXACT_PRIMITIVES or (
            name in _INTEGER_PRESERVING_PRIMITIVES and _has_small_integer_inputs(eqn, inputs)
        ):
            return evaluate_eagerly(eqn, inputs)
        min_error = _TF32_UNIT_ROUNDOFF if self._may_use_tf32(eqn) else 0.0
        if name in _SUM_PRIMITIVES:
            inputs = self._perturb_values(inputs, eqn.invars, min_error)
        outputs = jaxprs.bind_equation(eqn, inputs)
        return self._perturb_values(outputs, eqn.outvars, min_error, _estimate_term_count(eqn))

    def measure_sensitivity(self, eqn: JaxprEqn, inputs: list[Any], outputs: list[Any]) -> float:
        """Return the mean relative change of `outputs`, at most 1, when `inputs` are perturbed."""
        if (
            eqn.primitive.name not in _AMPLIFYING_PRIMITIVES
            or not is_inexact(get_dtype(eqn.invars[0]))
            or any(isinstance(x, Tracer) for x in (*inputs, *outputs))
        ):
            return 0.0
        candidates = [self._perturb_values(inputs, eqn.invars)]
        if eqn.primitive.name not in _SUM_PRIMITIVES:
            # A value at a discontinuity crosses it in only one direction, so try the opposite too.
            first, *others = inputs
            with np.errstate(all="ignore"):
                perturbed = np.asarray(candidates[0][0])
                mirrored = np.asarray(first, perturbed.dtype) * 2 - perturbed
            candidates.append([shard_like(first, np.asarray(mirrored, perturbed.dtype)), *others])
        expected = np.asarray(outputs[0])
        results = (np.asarray(jaxprs.bind_equation(eqn, args)[0]) for args in candidates)
        errors = np.max([compute_distance(result, expected) for result in results], axis=0)
        with np.errstate(all="ignore"):
            relative_errors = np.minimum(errors / compute_magnitude(expected), 1)
        return float(relative_errors.sum(where=errors > 0)) / max(errors.size, 1)

    def _may_use_tf32(self, eqn: JaxprEqn) -> bool:
        return (
            self._platform == "gpu"
            and eqn.primitive.name in MATMUL_PRIMITIVES
            and get_dtype(eqn.invars[0]) in (np.float32, np.complex64)
            and eqn.params["precision"] != (jax.lax.Precision.HIGHEST,) * 2
        )

    def _perturb_values(
        self, values: list[Any], atoms: Any, min_error: float = 0.0, term_count: int = 1
    ) -> list[Any]:
        return [
            self._perturb_value(value, dtype, min_error, term_count) if is_inexact(dtype) else value
            for value, dtype in zip(values, map(get_dtype, atoms), strict=True)
        ]

    def _perturb_value(self, value: Any, dtype: Any, min_error: float, term_count: int) -> Any:
        # NumPy compiles nothing, but cannot read the per-device values inside a `shard_map`.
        xp: Any = jnp if isinstance(value, Tracer) else np
        array, epsilon = xp.asarray(value, dtype), float(jnp.finfo(dtype).eps)
        # The error of a long sum grows like a random walk, in an accumulator of 32 bits or more.
        accumulated_error = min(epsilon, _FLOAT32_EPSILON) * math.sqrt(term_count) / 4
        relative_error = max(epsilon, accumulated_error, min_error)
        steps = self._steps[self._generator.integers(2**16) :]
        steps = steps[: array.size] if array.size <= steps.size else np.resize(steps, array.size)
        with np.errstate(all="ignore"):
            perturbed = array + array * (relative_error * steps.reshape(array.shape))
        return shard_like(value, xp.where(xp.isfinite(perturbed), perturbed, array).astype(dtype))


def _has_small_integer_inputs(eqn: JaxprEqn, inputs: list[Any]) -> bool:
    """Detect masks, counts and indices stored as floats, whose sums and products are exact."""
    dtype = get_dtype(eqn.outvars[0])
    if not jnp.issubdtype(dtype, jnp.floating):
        return not is_inexact(dtype)
    if any(isinstance(x, Tracer) for x in inputs):
        return False
    is_product = eqn.primitive.name in ("mul", "square")
    bound = 2.0 ** (jnp.finfo(dtype).nmant // (2 if is_product else 1))
    arrays = [np.asarray(x).reshape(-1) for x in inputs]
    with np.errstate(all="ignore"):
        # The first few elements usually decide, so they are tested first.
        parts = (x[:stop].real.astype(float) for stop in (8, None) for x in arrays)
        return all(((x == np.rint(x)) & (abs(x) <= bound)).all() for x in parts)


def _estimate_term_count(eqn: JaxprEqn) -> int:
    """Estimate how many terms are summed for each element of the output."""
    shapes: list[Any] = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    match eqn.primitive.name:
        case "dot_general":
            return math.prod(shapes[0][axis] for axis in eqn.params["dimension_numbers"][0][0])
        case "reduce_sum":
            return math.prod(shapes[0][axis] for axis in eqn.params["axes"])
        case "cumsum":
            return shapes[0][eqn.params["axis"]]
        case "conv_general_dilated":
            kernel_axes = eqn.params["dimension_numbers"].rhs_spec[1:]
            return math.prod(shapes[1][axis] for axis in kernel_axes)
    return 1
