"""The shapes, dtypes and strides of a graph's values, given values for its symbolic sizes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from fnlib_torch._bridge.tensors import to_jax_dtype
from fnlib_torch.backend._nodes import get_tensors

_DTYPE_NAMES = """
    bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128
"""
_SUPPORTED_DTYPES = frozenset(getattr(torch, name) for name in _DTYPE_NAMES.split())
_CONCRETE_TYPES = {torch.SymInt: int, torch.SymBool: bool, torch.SymFloat: float}


class UnsupportedError(Exception):
    """Raised for an operator that must run in torch. The message becomes `Fallback.reason`."""


class TensorSpec(NamedTuple):
    """The metadata of a tensor."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    device: torch.device
    has_zero_offset: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def order(self) -> tuple[int, ...]:
        """The axes in memory order, outermost first. Axes of length 1 keep their positions."""
        axes = [axis for axis, length in enumerate(self.shape) if length > 1]
        by_stride = iter(sorted(axes, key=lambda axis: -(self.strides[axis] or math.inf)))
        return tuple(next(by_stride) if axis in axes else axis for axis in range(len(self.shape)))

    @property
    def memory_shape(self) -> tuple[int, ...]:
        """The shape with its axes in memory order."""
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def is_dense(self) -> bool:
        """Whether this is a permutation of a row-major array, with no gap, overlap or offset."""
        stride = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.strides[axis] != stride:
                return self.size == 0
            stride *= self.shape[axis]
        return self.has_zero_offset


class SymbolBindings:
    """Values for some of a graph's symbolic sizes."""

    def __init__(self, values: dict[Any, int]) -> None:
        self._values = values
        self._cache: dict[Any, Any] = {}

    def concretize_value(self, value: Any) -> Any:
        """Replace each tensor in a traced value by a `TensorSpec`, and each symbol by its value."""
        if isinstance(value, list | tuple):
            return tuple(map(self.concretize_value, value))
        if isinstance(value, torch.Tensor):
            return self._create_spec(value)
        if type(value) in _CONCRETE_TYPES:
            return _CONCRETE_TYPES[type(value)](self._evaluate_expression(value.node.expr))
        if value is None or isinstance(value, int | float):
            return value
        raise UnsupportedError(f"it operates on a {type(value).__name__}")

    def _create_spec(self, tensor: torch.Tensor) -> TensorSpec:
        if not _is_strided(tensor):
            raise UnsupportedError("it operates on a sparse or nested tensor")
        if tensor.dtype not in _SUPPORTED_DTYPES:
            raise UnsupportedError(f"it operates on {tensor.dtype}")
        if tensor.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"it runs on {tensor.device}")
        offset = tensor.storage_offset()
        shape, strides = self.concretize_value(tensor.shape), self.concretize_value(tensor.stride())
        has_zero_offset = isinstance(offset, int) and offset == 0
        dtype = to_jax_dtype(tensor.dtype)
        return TensorSpec(shape, dtype, strides, tensor.device, has_zero_offset)

    def _evaluate_expression(self, expression: Any) -> Any:
        if expression not in self._cache:
            self._cache[expression] = expression.xreplace(self._values)
        result = self._cache[expression]
        if getattr(result, "free_symbols", None):
            raise UnsupportedError("it depends on a size or scalar that changes between calls")
        return result


class SymbolTable:
    """The symbolic sizes of a graph, and how to read their values from its arguments."""

    def __init__(self, graph: fx.Graph) -> None:
        inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
        tensors = [x for node in graph.nodes for x in get_tensors(node) if _is_strided(x)]
        self._layout_symbols = free_symbols([n for x in tensors for n in (*x.shape, *x.stride())])
        self._readers: dict[Any, Callable[[Sequence[Any]], int]] = {}
        for index, value in enumerate(inputs):
            self._add_reader(value, lambda args, i=index: args[i])
        for index, x in enumerate(inputs):
            for axis in range(x.ndim if _is_strided(x) else 0):
                self._add_reader(x.size(axis), lambda args, i=index, a=axis: args[i].size(a))
                self._add_reader(x.stride(axis), lambda args, i=index, a=axis: args[i].stride(a))

    def _add_reader(self, size: Any, reader: Callable[[Sequence[Any]], int]) -> None:
        # Data-dependent sizes stay unbound, as do integers that no shape depends on, such as a step
        # count. Binding them would compile on nearly every call.
        if not isinstance(size, torch.SymInt) or free_unbacked_symbols(size):
            return
        if any(s in self._layout_symbols and s not in self._readers for s in free_symbols(size)):
            self._readers.setdefault(size.node.expr, reader)

    def read_values(self, args: Sequence[Any]) -> tuple[int, ...]:
        """Return the values of the symbols in a call with `args`."""
        return tuple([reader(args) for reader in self._readers.values()])

    def bind_values(self, values: Sequence[int | None]) -> SymbolBindings:
        """Bind each symbol to its entry in `values`, or leave it unbound if that is None."""
        pairs = zip(self._readers, values, strict=True)
        return SymbolBindings({symbol: value for symbol, value in pairs if value is not None})


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
