"""Keep XLA:CPU's handling of subnormal floats from changing a result by more than rounding.

XLA:CPU reads and writes subnormals as zero in jax 0.11, and its `log` is wrong for them in every
version. The absolute error is below 1.2e-38 unless an operator with a pole or a jump at zero
amplifies it. So a segment checks at run time that no such operator receives a value that may be
subnormal, and otherwise reruns in torch.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from fnlib_torch.backend._calls import OperatorCall
from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings import LOWERINGS, get_compute_dtype, get_overload, get_overloads

# For each operator, the positions of the arguments that have a pole or a jump at zero.
_SINGULAR_ARGUMENTS = {
    **dict.fromkeys(get_overloads("log log2 log10 reciprocal rsqrt"), (0,)),
    **dict.fromkeys(get_overloads("pow.Tensor_Scalar pow.Tensor_Tensor"), (0,)),
    **dict.fromkeys(get_overloads("div.Tensor div.Tensor_mode true_divide.Tensor"), (1,)),
    **dict.fromkeys(get_overloads("fmod.Tensor remainder.Tensor"), (1,)),
    get_overload("atan2"): (0, 1),
}
# Subnormal float16 values are normal in float32, in which they are computed.
FLUSHED_DTYPES = ("bfloat16", "float32", "float64")
_SHIFTS = get_overloads("add.Tensor add.Scalar sub.Tensor sub.Scalar")
_POWER, _CLAMP, _SQRT = map(get_overload, ("pow.Tensor_Scalar", "clamp", "sqrt"))
# A sum with a constant of this magnitude is either exactly zero or a normal number.
_MIN_SAFE_CONSTANT = 1e-30


def check_scalar_arguments(call: OperatorCall) -> None:
    """Leave a call with a subnormal constant to torch, so that its result is not flushed."""
    specs = [x for x in (call.result, *call.inputs) if jnp.issubdtype(x.dtype, jnp.inexact)]
    if specs and call.result.device.type == "cpu":
        smallest_normal = _get_smallest_normal(specs[0].dtype)
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, float) and 0 < abs(value) < smallest_normal:
                raise UnsupportedError(f"the scalar {value} is subnormal")


def is_result_normal(call: OperatorCall, are_inputs_normal: Sequence[bool]) -> bool:
    """Return whether flushing cannot turn the result of `call` into zero."""
    if call.op in _SHIFTS:
        return call.kwargs.get("alpha", 1) == 1 and any(
            isinstance(x, int | float) and abs(x) >= _MIN_SAFE_CONSTANT for x in call.args[:2]
        )
    if call.op == _CLAMP:
        return isinstance(call.args[1], int | float) and call.args[1] >= _MIN_SAFE_CONSTANT
    if call.op == _SQRT or (LOWERINGS[call.op].is_free and are_inputs_normal):
        return are_inputs_normal[0]
    return False


def check_singular_inputs(
    call: OperatorCall, inputs: Sequence[Array], are_inputs_normal: Sequence[bool]
) -> list[Bool[Array, ""]]:
    """Return a flag for each input that `call` may amplify, which is false if it is subnormal."""
    if call.result.device.type != "cpu" or (call.op == _POWER and call.args[1] >= 0):
        return []
    flags = []
    for position in _SINGULAR_ARGUMENTS.get(call.op, ()):
        if not isinstance(call.args[position], TensorSpec):
            continue
        index = sum(isinstance(x, TensorSpec) for x in call.args[:position])
        x = inputs[index]
        if x.dtype in FLUSHED_DTYPES and not are_inputs_normal[index]:
            flags.append(~jnp.any(is_below_normal(x)))
    return flags


def is_below_normal(x: Array) -> Bool[Array, "..."]:
    """Return where `x` is zero or subnormal."""
    return jnp.abs(x) < _get_smallest_normal(x.dtype)


def _get_smallest_normal(dtype: Any) -> float:
    return float(jnp.finfo(get_compute_dtype(dtype)).tiny)
