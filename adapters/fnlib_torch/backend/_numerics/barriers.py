"""Stop XLA from simplifying floating-point arithmetic as if it were exact.

XLA rewrites `(1 - p) + 1e-8` to `1 - p`, `x / d / d` to `x / (d * d)` and `log(exp(x))` to `x`, and
contracts `a * a - b * b` to a fused multiply-add, which is not zero for `a == b`. No option
disables this. Each such rule matches an operation together with the producer of its operand, so an
identity function between the two that the compiler cannot see through prevents it. The barrier used
here is a select, which fuses like any other.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from fnlib.jaxprs import JaxprEqn

# Primitives that the compiler looks through when it matches a pattern.
_TRANSPARENT = {
    *("broadcast_in_dim", "convert_element_type", "reshape", "rev", "slice", "squeeze"),
    *("tile", "transpose"),
}
_SUMS = {"add", "sub", "neg"}
_PRODUCTS = {"integer_pow", "mul", "square"}
# Primitives that never add to an operand, so that a product can reach them without a barrier.
_NON_ADDITIVE = {"conv_general_dilated", "dot_general", *_PRODUCTS, *_TRANSPARENT}
_POWERS = {"exp", "integer_pow", "pow", "rsqrt", "sqrt"}
# For each primitive, the producers that XLA merges it with regardless of its other operands.
_MERGED_PRODUCERS = {
    "div": {"div"},
    "log": _POWERS,
    "mul": {"from_bool"},
    "pow": _POWERS,
    "rsqrt": {"div", *_POWERS},
    "sqrt": _PRODUCTS,
}


class _ValueOrigin(NamedTuple):
    producer: str = ""
    is_constant: bool = False
    is_broadcast: bool = False
    product_step: int | None = None
    """If the value may simplify to a product, the index of the operator that computed it."""


class SimplificationBarriers:
    """Tracks the equations of one trace, in order, and inserts barriers between them."""

    def __init__(self) -> None:
        # Holding each value keeps its `id` from being reused.
        self._origins: dict[int, tuple[Any, _ValueOrigin]] = {}
        self._guarded: dict[int, Any] = {}

    def guard_inputs(self, eqn: JaxprEqn, inputs: list[Any], step_index: int) -> list[Any]:
        """Return the inputs of `eqn`, each behind a barrier if it needs one."""
        return [
            self._get_guarded(x) if self._needs_barrier(eqn, x, inputs, step_index) else x
            for x in inputs
        ]

    def _get_guarded(self, x: Any) -> Any:
        """Return `x` behind a barrier that all consumers share, so that it is computed once."""
        if id(x) not in self._guarded:
            self._guarded[id(x)] = lax.select(lax.ne(x, x), lax.full_like(x, np.nan), x)
        return self._guarded[id(x)]

    def record_outputs(
        self, eqn: JaxprEqn, inputs: list[Any], outputs: list[Any], step_index: int
    ) -> None:
        name = eqn.primitive.name
        origins = [self._get_origin(x) for x in inputs]
        origin = _ValueOrigin(name, all(origin.is_constant for origin in origins))
        if name == "convert_element_type" and np.result_type(inputs[0]) == np.bool_:
            origin = origin._replace(producer="from_bool")
        elif name in _TRANSPARENT:
            is_broadcast = origins[0].is_broadcast or name == "broadcast_in_dim"
            origin = origins[0]._replace(is_broadcast=is_broadcast)
        elif name in _PRODUCTS:
            is_scaling = name == "mul" and any(self._is_scale(x, outputs[0]) for x in inputs)
            origin = origin._replace(producer="scaling" if is_scaling else name)
        # XLA can remove what follows a product, such as `abs` of a square or a sum of one term.
        if self._is_product(eqn, inputs) or any(x.product_step == step_index for x in origins):
            origin = origin._replace(product_step=step_index)
        self._origins |= {id(x): (x, origin) for x in outputs}

    def _get_origin(self, x: Any) -> _ValueOrigin:
        default = x, _ValueOrigin(is_constant=not isinstance(x, Tracer))
        return self._origins.get(id(x), default)[1]

    def _is_product(self, eqn: JaxprEqn, inputs: list[Any]) -> bool:
        """Return whether XLA may compile `eqn` to code that ends in a multiplication."""
        match eqn.primitive.name:
            case "dot_general":
                (contracted_axes, _), _ = eqn.params["dimension_numbers"]
                return math.prod(inputs[0].shape[axis] for axis in contracted_axes) == 1
            case "conv_general_dilated":
                output_axis = eqn.params["dimension_numbers"].rhs_spec[0]
                return inputs[1].size == inputs[1].shape[output_axis]
            case "div":
                return self._is_scale(inputs[1], inputs[0])
            case name:
                return name in _PRODUCTS or name in ("cumprod", "pow", "reduce_prod")

    def _is_scale(self, factor: Any, product: Any) -> bool:
        """Return whether `factor` is constant or broadcast. XLA multiplies such factors first."""
        origin = self._get_origin(factor)
        return origin.is_constant or origin.is_broadcast or np.size(factor) < product.size

    def _needs_barrier(self, eqn: JaxprEqn, x: Any, inputs: list[Any], step_index: int) -> bool:
        name, origin = eqn.primitive.name, self._get_origin(x)
        if not origin.producer or origin.is_constant or not jnp.issubdtype(x.dtype, jnp.floating):
            return False
        # Torch's kernels use fused multiply-adds within one operator, but never across two.
        if origin.product_step not in (None, step_index) and name not in _NON_ADDITIVE:
            return True
        others = [y for y in inputs if y is not x]
        if name in ("add", "sub"):
            return origin.producer in _SUMS and any(self._get_origin(y).is_constant for y in others)
        is_scaled = origin.producer in ("scaling", "div", "neg")
        if name in ("mul", "div") and is_scaled and any(self._is_scale(y, x) for y in others):
            return True
        if name == "mul" and origin.producer in ("scaling", "exp", "rsqrt"):
            return any(self._get_origin(y).producer == origin.producer for y in others)
        if name == "div" and origin.producer in _POWERS:
            return x is inputs[1]
        return origin.producer in _MERGED_PRODUCERS.get(name, ())
