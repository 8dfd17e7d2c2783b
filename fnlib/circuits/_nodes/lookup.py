"""Row lookup in a table, and its transpose, without atomic additions on accelerators.

XLA:GPU runs a scatter-add with atomics, whose order, and therefore rounding, varies between runs.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def lookup_rows(
    table: Float[Array, "row unit"], indices: Int[Array, " batch"], dtype: jnp.dtype
) -> Float[Array, "batch unit"]:
    """Return `table[indices]` for valid indices. Cotangents are rounded to `dtype` when summed."""
    return _gather_rows(table, indices)


@lookup_rows.defjvp
def _differentiate_lookup(
    dtype: jnp.dtype, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (table, indices), (tangent, _) = primals, tangents
    return lookup_rows(table, indices, dtype), _select_rows(tangent, indices, dtype)


def sum_by_index(
    values: Float[Array, "batch unit"], indices: Int[Array, " batch"], row_count: int
) -> Float[Array, "row unit"]:
    """Sum the rows of `values` that have the same index, in at least float32."""
    # Without this dependency, XLA:GPU holds the one-hot matrix throughout the forward pass.
    values, indices = lax.platform_dependent(
        (values, indices), cpu=lambda pair: pair, default=lax.optimization_barrier
    )
    dtype = jnp.promote_types(values.dtype, jnp.float32)
    table = jax.ShapeDtypeStruct((row_count, values.shape[1]), dtype)
    select = functools.partial(_select_rows, indices=indices, dtype=values.dtype)
    return jax.linear_transpose(select, table)(values.astype(dtype))[0]


def _gather_rows(table: Array, indices: Array) -> Array:
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _select_rows(table: Array, indices: Array, dtype: jnp.dtype) -> Array:
    """Return `table[indices]` in a form whose transpose is deterministic."""

    def multiply_rows(table: Array) -> Array:
        if len(table) <= 2 * len(indices):
            selector, rows = indices[:, None] == jnp.arange(len(table)), table
        else:
            # Only the first occurrence of an index reads the table, so the transposed scatter
            # adds at most one nonzero value to each row.
            selector = indices[:, None] == indices
            is_first = ~jnp.tril(selector, -1).any(1)
            rows = jnp.where(is_first[:, None], _gather_rows(table, indices), 0)
        product = jnp.matmul(selector.astype(dtype), rows.astype(dtype), precision="highest")
        return product.astype(table.dtype)

    if not indices.size:
        return _gather_rows(table, indices)
    gather = functools.partial(_gather_rows, indices=indices)
    return lax.platform_dependent(table, cpu=gather, default=multiply_rows)
