"""Infer the shapes of a program's results when torch traces it with symbolic sizes."""

import contextlib
import functools
import operator
from collections.abc import Generator, Sequence
from typing import Any

import jax
import jax.export
import torch

from fnlib_torch._bridge.devices import CPU, get_common_device, get_jax_device
from fnlib_torch._bridge.program import Indices, Program
from fnlib_torch._bridge.tensors import to_jax_dtype, to_torch_dtype, use_x64
from fnlib_torch._torch_internals import assert_symbolic

type TensorTypes = tuple[tuple[tuple[Any, ...], torch.dtype], ...]
"""The shape and dtype of each tensor. A size is an integer or an expression in size names."""

_SIZE_FUNCTIONS = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": torch.sym_max,
    "min": torch.sym_min,
}


def create_empty_results(program: Program, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return uninitialized results. Sizes stay symbolic if JAX can trace `program` with them."""
    # JAX cannot learn that two symbols are equal, so sizes with equal hints share one symbol.
    symbols: dict[int, torch.SymInt] = {}
    for size in (size for tensor in tensors for size in tensor.shape):
        if isinstance(size, torch.SymInt):
            assert_symbolic(symbols.setdefault(_get_size_hint(size), size) == size)
    input_types = tuple((tuple(map(_to_size_name, x.shape)), x.dtype) for x in tensors)
    free_names, result_types = _generalize_result_types(program, input_types)
    sizes = {f"n{n}": size if f"n{n}" in free_names else int(size) for n, size in symbols.items()}
    device = get_common_device(tensors)
    return [
        torch.empty([_evaluate_size(size, sizes) for size in shape], dtype=dtype, device=device)
        for shape, dtype in result_types
    ]


def compute_expected_sizes(program: Program, tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the result sizes that a graph with symbolic sizes assumes, or else an empty list."""
    if any(isinstance(size, torch.SymInt) for tensor in tensors for size in tensor.shape):
        return _flatten_sizes(create_empty_results(program, tensors))
    return []


def check_result_sizes(results: Sequence[torch.Tensor], expected_sizes: list[int]) -> None:
    """Detect a branch on a size, which tracing misses because JAX takes `symbol == 3` as false."""
    if expected_sizes and _flatten_sizes(results) != expected_sizes:
        raise RuntimeError(
            f"A JAX function returned the shapes {[tuple(x.shape) for x in results]}, which the "
            "compiled graph does not expect. It branches on a size, so compile it with "
            "dynamic=False."
        )


def get_shape_hints(tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], ...]:
    """Return the concrete shapes of the call that torch is tracing."""
    return tuple(tuple(map(_get_size_hint, tensor.shape)) for tensor in tensors)


def infer_result_types(program: Program, input_types: TensorTypes) -> TensorTypes:
    """Return the types of the results of `program` for `input_types`."""
    # Like torch, assume that a symbolic size is neither 0 nor 1.
    scope = jax.export.SymbolicScope([f"{name} >= 2" for name in _get_size_names(input_types)])
    inputs = [
        jax.ShapeDtypeStruct(
            jax.export.symbolic_shape(", ".join(map(str, shape)), scope=scope), to_jax_dtype(dtype)
        )
        for shape, dtype in input_types
    ]
    with _use_tracing_context(program):
        results = jax.eval_shape(program.abstract_eval, *inputs)
    return tuple((tuple(map(str, x.shape)), to_torch_dtype(x.dtype)) for x in results)


def find_connected_inputs(
    program: Program,
    tensors: Sequence[torch.Tensor],
    input_indices: Indices,
    output_indices: Indices,
) -> Indices:
    """Return `program.find_connected_inputs` for the shape hints of `tensors`."""
    inputs = tuple(
        jax.ShapeDtypeStruct(shape, to_jax_dtype(tensor.dtype))
        for shape, tensor in zip(get_shape_hints(tensors), tensors, strict=True)
    )
    with _use_tracing_context(program):
        return program.find_connected_inputs(inputs, input_indices, output_indices)


@contextlib.contextmanager
def _use_tracing_context(program: Program) -> Generator[None]:
    with jax.default_device(get_jax_device(CPU)), use_x64(program.x64):
        yield


@functools.lru_cache(maxsize=64)
def _generalize_result_types(
    program: Program, input_types: TensorTypes
) -> tuple[set[str], TensorTypes]:
    """Return the names of the sizes that may vary, and the result types in terms of them."""
    names = _get_size_names(input_types)
    hints = {name: int(name[1:]) for name in names}

    def infer_with_free_names(free_names: set[str]) -> TensorTypes:
        fixed = {name: size for name, size in hints.items() if name not in free_names}
        types = tuple((tuple(fixed.get(n, n) for n in shape), t) for shape, t in input_types)
        return infer_result_types(program, types)

    def substitute_hints(types: TensorTypes) -> list[Any]:
        return [([_evaluate_size(size, hints) for size in shape], dtype) for shape, dtype in types]

    free_names, result_types = set(), infer_with_free_names(set())
    for extra_names in [set(names), *({name} for name in names)]:
        if extra_names <= free_names:
            continue
        try:
            general_types = infer_with_free_names(free_names | extra_names)
        except Exception:  # Tracing succeeded with integers, so the function requires these sizes.
            continue
        if substitute_hints(general_types) == substitute_hints(result_types):
            free_names, result_types = free_names | extra_names, general_types
    return free_names, result_types


def _flatten_sizes(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [size for tensor in tensors for size in (tensor.itemsize, tensor.ndim, *tensor.shape)]


def _get_size_hint(size: Any) -> int:
    return (size.node.hint or 2) if isinstance(size, torch.SymInt) else int(size)


def _to_size_name(size: int | torch.SymInt) -> int | str:
    return f"n{_get_size_hint(size)}" if isinstance(size, torch.SymInt) else size


def _get_size_names(types: TensorTypes) -> list[str]:
    return sorted({size for shape, _ in types for size in shape if isinstance(size, str)})


def _evaluate_size(expression: str, sizes: dict[str, Any]) -> Any:
    # JAX prints a symbolic size in Python syntax, except for powers.
    return eval(expression.replace("^", "**"), {"__builtins__": {}, **_SIZE_FUNCTIONS}, sizes)
