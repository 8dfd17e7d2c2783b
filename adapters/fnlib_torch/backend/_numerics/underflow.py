"""Detect a result that is wrong because XLA:CPU flushed a subnormal, as it does in jax 0.11.

A flushed value is a zero, so it matters only where a zero is compared, ordered or returned. The
test for such zeros is cheap and runs on every call. Only if it finds one does a second program
determine whether any value was flushed. The segment then reruns in torch.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jaxtyping import Array, Bool

from fnlib.jaxprs import ClosedJaxpr, JaxprEqn, bind_equation, evaluate_jaxpr
from fnlib_torch._bridge.tensors import to_torch_dtype
from fnlib_torch.backend._calls import OperatorCall
from fnlib_torch.backend._numerics.subnormals import FLUSHED_DTYPES, is_below_normal
from fnlib_torch.backend.lowerings import LOWERINGS, get_overloads

_COMPARISONS = get_overloads(
    "eq.Scalar eq.Tensor ge.Scalar ge.Tensor gt.Scalar gt.Tensor "
    "le.Scalar le.Tensor lt.Scalar lt.Tensor ne.Scalar ne.Tensor"
)
# Operators that compare each input with zero, or with the other elements of the same input.
_ZERO_TESTS = get_overloads(
    "all all.dim all.dims any any.dim any.dims ceil floor sign threshold_backward "
    "logical_and logical_not logical_or logical_xor "
    "argmax argmin max.dim min.dim sort sort.stable topk "
    "max_pool2d_with_indices max_pool3d_with_indices"
)
# Operators whose result has only magnitudes that occur in their arguments, or zero.
_SELECTIONS = get_overloads(
    "abs amax amin cat clamp clone constant_pad_nd gather index.Tensor index_select maximum "
    "minimum neg relu where.self"
)
_CASTS = get_overloads("_to_copy prims::convert_element_type")
_FLUSHED_TORCH_DTYPES = frozenset(to_torch_dtype(jnp.dtype(name)) for name in FLUSHED_DTYPES)

# Primitives whose result is zero only if an operand is zero or infinite, or if it underflows.
_ELEMENTWISE_PRODUCTS = frozenset(
    {"atan2", "convert_element_type", "div", "erfc", "integer_pow", "mul", "pow", "square"}
)
# A primitive here can underflow only if a nonzero operand is below `smallest_normal ** exponent`.
_OPERAND_EXPONENTS = {
    **dict.fromkeys(("add", "sub", "rem", "reduce_sum", "reduce_window_sum", "cumsum"), 0.8),
    **dict.fromkeys(("scatter-add", "fft"), 0.8),
    **dict.fromkeys(("dot_general", "conv_general_dilated"), 0.5),
    **dict.fromkeys(("reduce_prod", "cumprod", "scatter-mul"), 0),
}


def flushes_subnormals(device: torch.device) -> bool:
    """Return whether XLA ignores `xla_cpu_ftz=False` on `device`."""
    return device.type == "cpu" and jax.__version_info__ < (0, 12, 2)


def has_suspect_zero(outputs: Sequence[torch.Tensor]) -> bool:
    """Return whether an output has an element that may have been flushed."""
    return any(
        not x.abs().amin() >= torch.finfo(x.dtype).tiny  # The minimum can be NaN.
        for x in outputs
        if x.dtype in _FLUSHED_TORCH_DTYPES and x.numel()
    )


class FlushTracker:
    """Checks that no comparison reads a zero that may be a flushed subnormal.

    Exact zeros are common, as in masks and after ReLU. So each value is traced back to its
    sources: the inputs and arithmetic results whose elements it selects.

    Args:
        inputs: The first values of a subgraph. The outputs of each step follow them.
    """

    def __init__(self, inputs: Sequence[Array]) -> None:
        self._input_count = len(inputs)
        self._sources = [frozenset({index}) for index in range(len(inputs))]

    def check_step(
        self, call: OperatorCall, operands: Sequence[int], values: Sequence[Array]
    ) -> list[Bool[Array, ""]]:
        """Record the outputs of `call`, and return flags that are false if they may be wrong."""
        if call.op == torch.ops.aten.threshold_backward.default:
            operands = operands[1:]  # The gradient is not compared.
        float_operands = [index for index in operands if values[index].dtype in FLUSHED_DTYPES]
        sources = frozenset[int]().union(*(self._sources[index] for index in float_operands))
        for _ in call.outputs:
            self._sources.append(
                sources if _is_selection(call) else frozenset({len(self._sources)})
            )
        if not sources:
            return []
        is_zero_test = call.op in _ZERO_TESTS or (call.op in _CASTS and call.result.dtype == bool)
        has_scalar = len(operands) == 1
        if not is_zero_test and (call.op not in _COMPARISONS or (has_scalar and call.args[1] != 0)):
            return []
        # Flushing changes a comparison only where both of its operands are zero or subnormal.
        masks = [is_below_normal(values[index]) for index in float_operands]
        is_affected = functools.reduce(jnp.logical_or if is_zero_test else jnp.logical_and, masks)
        # An input still has its bits, whereas a computed zero may be a flushed subnormal.
        source_flags = [
            jnp.any((_is_subnormal if i < self._input_count else is_below_normal)(values[i]))
            for i in sorted(sources)
        ]
        return [~(jnp.any(is_affected) & functools.reduce(jnp.logical_or, source_flags))]


def evaluate_with_underflow_flag(
    program: ClosedJaxpr, arrays: Sequence[Array]
) -> tuple[list[Array], Bool[Array, ""]]:
    """Return the outputs of `program`, and whether it may read or compute a subnormal."""
    flags = [jnp.any(_is_subnormal(x)) for x in arrays if x.dtype in FLUSHED_DTYPES]

    def bind_and_check(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        outputs = bind_equation(eqn, inputs)
        if outputs[0].dtype in FLUSHED_DTYPES:
            operands = [x for x in map(jnp.asarray, inputs) if x.dtype in FLUSHED_DTYPES]
            flags.extend(_find_underflows(eqn.primitive.name, operands, outputs[0]))
        return outputs

    outputs = evaluate_jaxpr(program, *arrays, hook=bind_and_check)
    return outputs, functools.reduce(jnp.logical_or, flags, jnp.array(False))


def _find_underflows(
    primitive: str, operands: Sequence[Array], result: Array
) -> Iterator[Bool[Array, ""]]:
    limits = jnp.finfo(result.dtype)
    if primitive in ("exp", "logistic"):
        min_exponent = math.log(limits.tiny) + math.log(limits.eps) - 1
        yield jnp.any((result == 0) & (operands[0] > min_exponent))
    elif primitive in _ELEMENTWISE_PRODUCTS and operands:
        masks = [(x != 0) & jnp.isfinite(x) for x in operands]
        yield jnp.any(functools.reduce(jnp.logical_and, masks, result == 0))
    elif primitive in _OPERAND_EXPONENTS:
        threshold = float(limits.tiny) ** _OPERAND_EXPONENTS[primitive]
        for x in operands:
            yield jnp.any(result == 0) & jnp.any((x != 0) & (jnp.abs(x) < threshold))


def _is_selection(call: OperatorCall) -> bool:
    if call.op in _CASTS:
        return call.inputs[0].dtype != "float64"  # A cast from float64 can underflow.
    return call.op in _SELECTIONS or LOWERINGS[call.op].is_free


def _is_subnormal(x: Array) -> Bool[Array, "..."]:
    """Test the bits of `x`, because a floating-point comparison reads a subnormal as zero."""
    magnitude_bits = x.view(f"uint{8 * x.dtype.itemsize}") << 1
    return (magnitude_bits != 0) & (magnitude_bits < 2 << jnp.finfo(x.dtype).nmant)
