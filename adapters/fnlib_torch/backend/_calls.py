"""One call of an operator, and the jaxpr that its lowering produces."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from fnlib.jaxprs import ClosedJaxpr, inline_calls
from fnlib_torch import _torch_internals
from fnlib_torch._bridge.devices import get_jax_device
from fnlib_torch._bridge.tensors import use_x64
from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings import LOWERINGS, collect_assumptions, get_tf32_settings

# The keywords that the result's `TensorSpec` already reflects.
_RESULT_KEYWORDS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


@dataclasses.dataclass(frozen=True, eq=False)
class OperatorCall:
    """An operator with all of its arguments, and a `TensorSpec` in place of each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any

    @functools.cached_property
    def _cache_key(self) -> Any:
        # Compare by repr, because 1 == 1.0 == True and 0.0 == -0.0.
        return self.op, repr((self.args, self.kwargs, self.out)), get_tf32_settings()

    def __hash__(self) -> int:
        return hash(self._cache_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OperatorCall) and self._cache_key == other._cache_key

    @property
    def inputs(self) -> list[TensorSpec]:
        return list(_iterate_specs([*self.args, *self.kwargs.values()]))

    @property
    def outputs(self) -> list[TensorSpec | None]:
        return [self.out] if isinstance(self.out, TensorSpec) else list(self.out)

    @property
    def result(self) -> TensorSpec:
        """The first output that is not None."""
        return next(filter(None, self.outputs))

    def substitute_inputs(self, values: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `args` and `kwargs` with `values` in place of the `inputs`."""
        remaining = iter(values)

        def substitute_value(value: Any) -> Any:
            if isinstance(value, TensorSpec):
                return next(remaining)
            return tuple(map(substitute_value, value)) if isinstance(value, tuple) else value

        return substitute_value(self.args), {
            name: substitute_value(v) for name, v in self.kwargs.items()
        }


def _iterate_specs(values: Sequence[Any]) -> Iterator[TensorSpec]:
    for value in values:
        if isinstance(value, TensorSpec):
            yield value
        elif isinstance(value, tuple):
            yield from _iterate_specs(value)


def fill_defaults(op: Any, args: Sequence[Any], kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return every argument in the schema of `op`, by position unless it is keyword-only."""
    positional, keywords = list(args), {}
    for argument in _torch_internals.get_schema(op).arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name in kwargs or argument.name not in _RESULT_KEYWORDS:
            keywords[argument.name] = value
    return positional, keywords


@contextlib.contextmanager
def use_lowering_config(device: torch.device) -> Generator[None]:
    """Configure JAX as the lowerings require, regardless of the user's configuration."""
    with (
        jax.default_device(get_jax_device(device)),
        use_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
    ):
        yield


@functools.lru_cache(maxsize=4096)  # The layers of a model repeat a few distinct calls.
def lower_call(call: OperatorCall) -> ClosedJaxpr:
    """Return a jaxpr that computes the outputs that are not None, then one flag per assumption."""
    _check_tensors(call)

    def compute_outputs(*arrays: Any) -> list[Any]:
        args, kwargs = call.substitute_inputs(arrays)
        kwargs = {name: value for name, value in kwargs.items() if name not in _RESULT_KEYWORDS}
        with collect_assumptions() as assumptions:
            results = LOWERINGS[call.op].fn(call.out, *args, **kwargs)
        results = [results] if isinstance(call.out, TensorSpec) else results
        pairs = zip(results, call.outputs, strict=True)
        return [_convert_result(array, spec) for array, spec in pairs if spec] + assumptions

    with use_lowering_config(call.result.device):
        try:
            shapes = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in call.inputs]
            return inline_calls(jax.make_jaxpr(compute_outputs)(*shapes))
        except (TypeError, ValueError, LookupError, ArithmeticError, NotImplementedError) as error:
            message = str(error).partition("\n")[0]
            raise UnsupportedError(f"JAX rejects its arguments: {message}") from error


def _check_tensors(call: OperatorCall) -> None:
    lowering, inputs, result = LOWERINGS[call.op], call.inputs, call.result
    has_empty_input = bool(inputs) and inputs[0].size == 0 and call.op != torch.ops.aten.cat.default
    if result.size == 0 or has_empty_input:
        raise UnsupportedError("a tensor is empty")
    if any(x.device != result.device and (x.shape or x.device.type != "cpu") for x in inputs):
        raise UnsupportedError("its tensors are on different devices")
    if not lowering.is_free and not all(x.is_dense for x in call.outputs if x):
        raise UnsupportedError("its result is not dense")
    for x in inputs[:1] + [x for x in inputs if x.dtype.kind == "c"]:
        if not any(jnp.issubdtype(x.dtype, dtype) for dtype in lowering.dtypes):
            raise UnsupportedError(f"it has no lowering for {x.dtype}")


def _convert_result(array: Any, spec: TensorSpec) -> Any:
    if array.shape != spec.shape:
        raise UnsupportedError(f"its lowering returns shape {array.shape}, expected {spec.shape}")
    return jax.lax.convert_element_type(array, spec.dtype)
