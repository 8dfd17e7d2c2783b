"""Find the elementwise equations that a reduction should compute instead of reading from memory."""

import collections
from typing import cast

import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from fnlib.fusion._rewrites.loops import get_operands
from fnlib.jaxprs import ClosedJaxpr, JaxprEqn, Literal, Var, find_free_vars
from fnlib.jaxprs.avals import get_dtype, get_shape, get_size
from fnlib.jaxprs.primitives import TRANSCENDENTAL_COST, get_elementwise_cost, is_loop_fusible

COMBINERS = {"reduce_sum": lax.add, "reduce_and": lax.bitwise_and, "reduce_or": lax.bitwise_or}
"""The binary operation of each reduction that can be rewritten."""

# Below this size an intermediate stays in the L2 cache, and saving it gains nothing.
_MIN_ELEMENTS = 2**16
_MAX_PRODUCERS = 48
_MAX_DUPLICATED_PRODUCERS = 12
_MAX_TRACKED_KERNELS = 4
# The primitives that XLA:CPU fuses into its library's reductions, for floating-point operands.
_LIBRARY_PRIMITIVES = frozenset(
    {
        *("abs", "add", "add_any", "ceil", "convert_element_type", "cos", "div", "erf", "exp"),
        *("expm1", "floor", "integer_pow", "log", "log1p", "logistic", "max", "min", "mul", "neg"),
        *("pow", "rsqrt", "sign", "sin", "sqrt", "square", "stop_gradient", "sub", "tanh"),
    }
)


def is_large_reduction(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is a reduction whose size, dtype and sharding allow a rewrite."""
    if eqn.primitive.name not in COMBINERS or not isinstance(operand := eqn.invars[0], Var):
        return False
    size = get_size(operand)
    if not isinstance(size, int) or size < _MIN_ELEMENTS:
        return False
    if not cast(ShapedArray, operand.aval).sharding.mesh.empty:
        return False  # Slices of a sharded axis would move between devices.
    return get_dtype(operand) in (jnp.bool_, jnp.float32, jnp.float64)


def is_transcendental(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is expensive. XLA turns a division by a constant into a product."""
    is_scaling = eqn.primitive.name == "div" and isinstance(eqn.invars[1], Literal)
    return (get_elementwise_cost(eqn) or 0) >= TRANSCENDENTAL_COST and not is_scaling


class ProducerAnalysis:
    """Decides which values of a jaxpr are cheaper to recompute than to read from memory."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self._eqns = jaxpr.eqns
        self._outputs = {var for var in jaxpr.outvars if isinstance(var, Var)}
        materialized = set(self._outputs)
        for eqn in jaxpr.eqns:
            if not is_loop_fusible(eqn) and eqn.primitive.name not in COMBINERS:
                materialized.update(get_operands(eqn))
        self._kernel_counts = _count_consuming_kernels(jaxpr, materialized)
        self._materialized = materialized
        self._fusible = {v for eqn in jaxpr.eqns if get_elementwise_cost(eqn) for v in eqn.outvars}
        # For each recomputable value: the equations behind it, and the full-size arrays they read.
        ancestors: dict[Var, set[int]] = {}
        sources: dict[Var, set[Var]] = {}
        for index, eqn in enumerate(jaxpr.eqns):
            if eqn.primitive.name == "broadcast_in_dim":
                sources[eqn.outvars[0]] = set()
            if get_elementwise_cost(eqn) is None or len(eqn.outvars) != 1:
                continue
            (output,) = eqn.outvars
            if output in materialized or eqn.primitive.name.startswith("custom_"):
                continue  # The body of a function with a custom derivative is traced for one shape.
            operands = [var for var in get_operands(eqn) if get_shape(var) == get_shape(output)]
            indices = {index}.union(*(ancestors.get(var, ()) for var in operands))
            arrays = set().union(*(sources.get(var, {var}) for var in operands))
            if len(indices) <= _MAX_PRODUCERS and self._is_recomputable(output, indices, arrays):
                ancestors[output], sources[output] = indices, arrays
        self._ancestors = ancestors

    def _is_recomputable(self, value: Var, indices: set[int], arrays: set[Var]) -> bool:
        kernel_count = self._kernel_counts[value]
        if kernel_count <= 1:
            return True
        is_cheap = len(indices) <= _MAX_DUPLICATED_PRODUCERS and not any(
            is_transcendental(self._eqns[index]) for index in indices
        )
        # Compare the passes over memory: every kernel reads all arrays, or one writes the value.
        return is_cheap and kernel_count * len(arrays) < len(arrays) + 1 + kernel_count

    def find_producers(self, reduction: JaxprEqn) -> tuple[list[JaxprEqn], list[Var]]:
        """Return the equations that `reduction` can recompute, and the values that these read."""
        (operand,) = get_operands(reduction)
        producers = [self._eqns[index] for index in sorted(self._ancestors.get(operand, ()))]
        return producers, find_free_vars([*producers, reduction])

    def is_shared(self, producer: JaxprEqn) -> bool:
        """Return whether several kernels read the result of `producer`."""
        return self._kernel_counts[producer.outvars[0]] > 1

    def is_duplicable(self, value: Var) -> bool:
        """Return whether XLA may recompute `value`, which is not a producer, in several kernels."""
        return value in self._fusible and self._kernel_counts[value] + (value in self._outputs) > 1

    def is_materialized(self, value: Var) -> bool:
        """Return whether `value` is in memory however its reductions are computed."""
        return value in self._materialized or value not in self._fusible


def is_in_library(eqn: JaxprEqn) -> bool:
    """Return whether XLA:CPU can fuse `eqn` into a reduction of its library."""
    are_floats = all(jnp.issubdtype(get_dtype(atom), jnp.floating) for atom in eqn.invars)
    return eqn.primitive.name in _LIBRARY_PRIMITIVES and are_floats


def _count_consuming_kernels(jaxpr: ClosedJaxpr, materialized: set[Var]) -> dict[Var, int]:
    """Count the kernels that read each value, directly or through fusible equations."""
    kernels: dict[Var, set[int]] = collections.defaultdict(set)
    for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
        is_fused = is_loop_fusible(eqn) and materialized.isdisjoint(eqn.outvars)
        consumers = set().union(*(kernels[var] for var in eqn.outvars)) if is_fused else {index}
        for var in get_operands(eqn):
            kernels[var] = set(sorted(kernels[var] | consumers)[:_MAX_TRACKED_KERNELS])
    return collections.Counter({var: len(indices) for var, indices in kernels.items()})
