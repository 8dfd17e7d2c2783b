"""Rewrite a program into an equivalent form in which more of its axes can be split."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnlib.jaxprs import (
    CALL_PRIMITIVES,
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    Var,
    apply_recursively,
    bind_equation,
    eliminate_dead_code,
    evaluate_jaxpr,
    expand_high_level_primitives,
    inline_calls,
    jax_internals,
    rewrite_jaxpr,
    walk_equations,
)
from fnlib.jaxprs.avals import get_dtype, get_shape, get_size, is_sharded
from fnlib.jaxprs.primitives import get_axis_mappings, get_callee, mixes_batched_keys

_MIN_EXPANDED_DRAW_SIZE = 1024


def canonicalize(program: ClosedJaxpr, is_final: bool) -> ClosedJaxpr:
    """Inline calls and rewrite idioms. If `is_final`, custom derivative rules are dropped."""
    calls = CALL_PRIMITIVES if is_final else ("jit", "closed_call")
    program = inline_calls(expand_high_level_primitives(program) if is_final else program, calls)
    expand_equation = apply_recursively(functools.partial(_expand_equation, is_final))
    while any(_needs_expansion(eqn, is_final) for eqn in _list_rewritable_equations(program)):
        program = inline_calls(rewrite_jaxpr(program, expand_equation), calls)
    iota_axes = _find_iota_axes(program)
    producers = {var: eqn for eqn in program.eqns for var in eqn.outvars}
    transposes: dict[Var, tuple[Any, tuple[int, ...]]] = {}

    def rewrite_equation(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        operands = [atom if isinstance(atom, Var) else None for atom in eqn.invars]
        if name == "iota" and len(eqn.params["shape"]) > 1:
            # A slice of a broadcast needs only a slice of its operand.
            shape, axis = eqn.params["shape"], eqn.params["dimension"]
            return [lax.broadcast_in_dim(lax.iota(eqn.params["dtype"], shape[axis]), shape, [axis])]
        if name == "dot_general":
            return _bind_dot(eqn, inputs, [var and transposes.get(var) for var in operands])
        if name == "transpose":
            transposes[eqn.outvars[0]] = inputs[0], eqn.params["permutation"]
        if name == "gather" or name.startswith("scatter"):
            source = producers.get(operands[1])
            if source and _concatenates_columns(source):
                columns = [iota_axes.get(x) if isinstance(x, Var) else None for x in source.invars]
                if batched := _bind_batched_indexing(eqn, inputs, columns):
                    return batched
        if _is_accumulating_scatter(eqn) and not is_zeros(producers.get(operands[0])):
            # Every chunk scatters into zeros, so that the operand is added only once.
            (updates,) = bind_equation(eqn, [jnp.zeros_like(inputs[0]), *inputs[1:]])
            return [inputs[0] + updates]
        return bind_equation(eqn, inputs)

    return eliminate_dead_code(rewrite_jaxpr(program, rewrite_equation))


def is_zeros(eqn: JaxprEqn | None) -> bool:
    """Return whether `eqn` broadcasts a literal zero."""
    if eqn is None or eqn.primitive.name != "broadcast_in_dim":
        return False
    return isinstance(eqn.invars[0], Literal) and not np.any(eqn.invars[0].val)


def _list_rewritable_equations(program: ClosedJaxpr) -> list[JaxprEqn]:
    control_flow = {"scan", "while", "cond"}
    return [
        eqn
        for eqn, parents in walk_equations(program)
        if all(parent.primitive.name in control_flow for parent in parents)
    ]


def _needs_expansion(eqn: JaxprEqn, is_final: bool) -> bool:
    name = eqn.primitive.name
    if name in ("random_bits", "random_split"):
        # These keys encrypt the index of each element, so any slice can be drawn on its own.
        with eqn.ctx.manager:
            is_partitionable = jax.threefry_partitionable.value
        is_large = math.prod(eqn.params["shape"]) >= _MIN_EXPANDED_DRAW_SIZE
        is_plain = not any(map(is_sharded, eqn.outvars)) and not mixes_batched_keys(eqn)
        return is_partitionable and is_large and is_plain
    # `jnp.diagonal` hides its gather in a `cond` that has a branch for Pallas kernels.
    if platforms := eqn.params.get("branches_platforms"):
        return platforms[-1] is None and set(platforms[:-1]) == {("mosaic",)}
    return name == "iota_2x32_shape" or (is_final and name == "custom_linear_solve")


def _expand_equation(is_final: bool, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    name, prng = eqn.primitive.name, jax_internals.prng
    if not _needs_expansion(eqn, is_final):
        return bind_equation(eqn, inputs)
    if name == "iota_2x32_shape":
        return _create_flat_indices(eqn.params["shape"])
    if name == "cond":
        return evaluate_jaxpr(eqn.params["branches"][-1], *inputs[1:])
    if callee := get_callee(eqn):
        return evaluate_jaxpr(callee[0], *(inputs[index] for index in callee[1]))
    (key,) = inputs
    arguments = key.dtype._impl, jax.random.key_data(key), key.ndim
    params = {name: value for name, value in eqn.params.items() if name != "out_sharding"}
    if name == "random_bits":
        return jax.tree.leaves(prng.random_bits_impl_base(*arguments, **params))
    data = prng.random_split_impl_base(*arguments, **params)
    return [jax.random.wrap_key_data(data, impl=key.dtype._impl)]


def _create_flat_indices(shape: Sequence[int]) -> list[Any]:
    """Return the high and low 32 bits of each element's row-major index, from 1-D offsets."""
    high = low = lax.full(shape, 0, np.uint32)
    for axis, length in enumerate(shape):
        stride_high, stride_low = map(np.uint32, divmod(math.prod(shape[axis + 1 :]), 2**32))
        positions = lax.iota(np.uint32, length)
        offset = lax.broadcast_in_dim(positions * stride_low, shape, [axis])
        low = low + offset if axis else offset
        if math.prod(shape) > 2**32:
            offset_high = lax.mulhi(positions, stride_low) + positions * stride_high
            carry = (low < offset).astype(np.uint32)
            high = high + lax.broadcast_in_dim(offset_high, shape, [axis]) + carry
    return [high, low]


def _bind_dot(eqn: JaxprEqn, inputs: list[Any], transposes: list[Any]) -> list[Any]:
    """Bind a product with the transposes that XLA would insert, so that they can be split too.

    XLA moves batch axes to the front, and reads a transposed matrix in place.
    """
    contracted, batch = map(list, eqn.params["dimension_numbers"])
    for side, x in enumerate(inputs):
        if transposes[side] and jnp.ndim(x) == 2 and len(contracted[side]) == 1 and not batch[side]:
            inputs[side], permutation = transposes[side]
            contracted[side] = (permutation[contracted[side][0]],)
            continue
        order = [*batch[side], *(axis for axis in range(jnp.ndim(x)) if axis not in batch[side])]
        inputs[side] = lax.transpose(x, order)
        contracted[side] = tuple(map(order.index, contracted[side]))
        batch[side] = tuple(range(len(batch[side])))
    return bind_equation(eqn, inputs, dimension_numbers=(tuple(contracted), tuple(batch)))


def _is_accumulating_scatter(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` sums more updates than its operand has elements, as `bincount` does."""
    is_sum = eqn.primitive.name in ("scatter-add", "scatter-sub")
    return is_sum and get_size(eqn.invars[2]) > get_size(eqn.invars[0])


def _concatenates_columns(eqn: JaxprEqn) -> bool:
    is_concatenate = eqn.primitive.name == "concatenate"
    return is_concatenate and eqn.params["dimension"] == len(get_shape(eqn.outvars[0])) - 1


def _find_iota_axes(program: ClosedJaxpr) -> dict[Any, int]:
    """Return the variables that count 0, 1, 2, ... along an axis, with that axis."""
    iota_axes: dict[Any, int] = {}
    false_vars = set()
    for eqn in program.eqns:
        name, operands = eqn.primitive.name, [x if isinstance(x, Var) else None for x in eqn.invars]
        if name == "iota":
            iota_axes[eqn.outvars[0]] = eqn.params["dimension"]
        elif name == "select_n" and operands[0] in false_vars and operands[1] in iota_axes:
            iota_axes[eqn.outvars[0]] = iota_axes[operands[1]]  # Indexing wraps negative indices.
        elif operands and operands[0] in iota_axes and eqn.outvars:
            axis, result = iota_axes[operands[0]], eqn.outvars[0]
            is_cast = name == "convert_element_type" and get_dtype(result) in (jnp.int32, jnp.int64)
            if (
                name == "lt"
                and isinstance(eqn.invars[1], Literal)
                and not np.any(eqn.invars[1].val)
            ):
                false_vars.add(result)
            elif name == "broadcast_in_dim" or is_cast:
                for mapping in get_axis_mappings(eqn):
                    if mapping.inputs[0] == axis and isinstance(mapping.outputs[0], int):
                        iota_axes[result] = mapping.outputs[0]
    return iota_axes


def _bind_batched_indexing(
    eqn: JaxprEqn, inputs: list[Any], column_axes: list[int | None]
) -> list[Any] | None:
    """Bind `x[arange(n), labels]` with batching dimensions, which show that rows are independent.

    `column_axes` has, for each column of the indices, the axis along which it is an iota, if any.
    """
    numbers = eqn.params["dimension_numbers"]
    window_axes, collapsed, indexed, operand_batch, _ = numbers
    operand, indices = inputs[:2]
    if operand_batch or len(column_axes) != len(indexed):
        return None
    batch: dict[int, int] = {}
    for axis, index_axis in sorted(zip(indexed, column_axes, strict=True)):
        if len(batch) + 1 == len(indexed):
            break  # A gather needs at least one index.
        if index_axis is None or index_axis >= indices.ndim - 1 or index_axis in batch.values():
            continue
        if axis in collapsed and operand.shape[axis] == indices.shape[index_axis]:
            batch[axis] = index_axis
    if not batch:
        return None
    columns = [indices[..., i : i + 1] for i, axis in enumerate(indexed) if axis not in batch]
    collapsed, indexed = (tuple(a for a in axes if a not in batch) for axes in (collapsed, indexed))
    numbers = type(numbers)(window_axes, collapsed, indexed, (*batch,), (*batch.values(),))
    return bind_equation(
        eqn,
        [operand, jnp.concatenate(columns, -1), *inputs[2:]],
        dimension_numbers=numbers,
        indices_are_sorted=False,
        unique_indices=False,
    )
