"""The arithmetic of an `HMM` with `BlockCategorical` emissions, on complete data.

Each step has one block of possible states, so a message has one entry per state of a block, and a
transition reads one block of the matrix. The cost is that of a model with a single block.
"""

import functools
from typing import final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from fnlib.circuits._model.hmm import HMM, SumNode
from fnlib.circuits._nodes.discrete import BlockCategorical
from fnlib.circuits._nodes.layers import Dense
from fnlib.circuits._nodes.lookup import lookup_rows, sum_by_index
from fnlib.circuits._sequences.arithmetic import Arithmetic, ScaledArithmetic, States
from fnlib.circuits._sequences.streams import Stream
from fnlib.tuning import current_platform

# The outer products that are materialized at a time take this fraction of a chunk's bytes.
_CHUNK_FRACTION = 1 / 32

type Blocks = Float[Array, "block input output"]


def exploit_sparsity(arithmetic: Arithmetic, hmm: HMM, stream: Stream) -> Arithmetic:
    """Return block-sparse arithmetic if it applies. Its flows cover only one block per step."""
    network = hmm.plan.network
    match arithmetic, [network.operations[node.signature.operation] for node in network.nodes]:
        case ScaledArithmetic(), [BlockCategorical() as family, Dense(), Dense()]:
            if jnp.issubdtype(stream.values.dtype, jnp.integer):
                return _BlockSparseArithmetic(arithmetic.semiring, family)
    return arithmetic


@final
class _BlockSparseArithmetic(ScaledArithmetic):
    family: BlockCategorical

    def evaluate_emissions(self, hmm: HMM, x: Array) -> tuple[States, Array]:
        table = self.family.compute_log_probabilities({"logits": hmm.weights[0]["logits"][0]})
        table = table.reshape(len(table) * self.family.blocks, -1)  # Row c belongs to value c.
        rows = lookup_rows(table, x[:, 0].astype(jnp.int32), self.semiring.dtype)
        return self.semiring.from_log(rows)

    def prepare_node(self, node: SumNode) -> SumNode:
        """Split the matrix into blocks, ordered by the block of inputs and then of outputs."""
        matrix, count = super().prepare_node(node).weights["weight"], self.family.blocks
        size = len(matrix) // count
        blocks = matrix.reshape(count, size, -1, min(size, matrix.shape[1])).swapaxes(1, 2)
        return SumNode(node.layer, {"weight": lax.collapse(blocks, 0, 2)})

    def create_contexts(self, hmm: HMM, tile: Stream) -> tuple[PyTree, PyTree]:
        """Return the index of each step's block in each matrix."""
        current, previous = (
            jnp.asarray(values)[..., 0].astype(jnp.int32) % self.family.blocks
            for values in (tile.values, tile.previous_values)
        )
        return current * self.family.blocks + previous, current

    def count_inputs(self, hmm: HMM, x: Array, flows: States) -> dict[int, PyTree]:
        shape = hmm.weights[0]["logits"].shape
        counts = sum_by_index(flows, x[:, 0].astype(jnp.int32), shape[1] * self.family.blocks)
        counts = counts.reshape(shape)
        return {0: ({"counts": counts}, counts.sum(1))}

    def _apply_linear_map(self, node: SumNode, products: States, context: PyTree) -> States:
        return _multiply_blocks(products, node.weights["weight"], context)


@jax.custom_vjp
def _multiply_blocks(x: States, blocks: Blocks, indices: Int[Array, " step"]) -> States:
    """Multiply each row of `x` by the block that its index selects."""
    return _contract("i,io->o", x, blocks, indices)


def _transpose_blocks(residuals: PyTree, cotangent: States) -> tuple[States, Blocks, None]:
    x, blocks, indices = residuals
    gradient = _sum_outer_products(x, cotangent, indices, len(blocks)).astype(blocks.dtype)
    return _contract("o,io->i", cotangent, blocks, indices), gradient, None


_multiply_blocks.defvjp(lambda *inputs: (_multiply_blocks(*inputs), inputs), _transpose_blocks)


def _contract(subscripts: str, x: States, blocks: Blocks, indices: Array) -> States:
    def contract_row(row: tuple[Array, Array]) -> Array:
        block = lax.dynamic_index_in_dim(blocks, row[1], keepdims=False)
        return jnp.einsum(subscripts, row[0], block, precision="highest")

    # On a CPU, a loop that reads each block in place is three times faster than a batched product.
    loop = functools.partial(lax.map, contract_row)
    return lax.platform_dependent((x, indices), cpu=loop, default=jax.vmap(contract_row))


def _sum_outer_products(left: States, right: States, indices: Array, block_count: int) -> Blocks:
    """Sum the outer products of the rows that have the same index, in at least float32."""
    dtype = jnp.promote_types(left.dtype, jnp.float32)
    sums = jnp.zeros((block_count, left.shape[1], right.shape[1]), dtype)
    max_size = _CHUNK_FRACTION * current_platform().chunk_bytes * block_count / sums.nbytes
    size = min(max(1, int(max_size)), len(indices))

    def split_rows(array: Array) -> Array:
        padding = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, size, *array.shape[1:])

    def add_chunk(sums: Blocks, rows: PyTree) -> tuple[Blocks, None]:
        return lax.platform_dependent(sums, *rows, cpu=_add_rows, default=_add_sorted_rows), None

    return lax.scan(add_chunk, sums, jax.tree.map(split_rows, (left, right, indices)))[0]


def _add_rows(sums: Blocks, left: States, right: States, indices: Array) -> Blocks:
    products = left.astype(sums.dtype)[:, :, None] * right[:, None]
    return sums.at[indices].add(products, mode="promise_in_bounds")


def _add_sorted_rows(sums: Blocks, left: States, right: States, indices: Array) -> Blocks:
    """Compute `_add_rows` in a fixed order, which a GPU's atomic additions do not have."""

    def add_within_run(earlier: PyTree, later: PyTree) -> PyTree:
        is_same_run = (earlier[0] == later[0])[:, None, None]
        return later[0], jnp.where(is_same_run, earlier[1], 0) + later[1]

    order = jnp.argsort(indices)
    indices, products = (
        indices[order],
        left[order].astype(sums.dtype)[:, :, None] * right[order, None],
    )
    _, totals = lax.associative_scan(add_within_run, (indices, products))
    # The last row of a run has its total. The others get distinct indices that are out of bounds.
    is_last = indices != jnp.append(indices[1:], -1)
    targets = jnp.where(is_last, indices, len(sums) + jnp.arange(len(indices), dtype=indices.dtype))
    return sums.at[targets].add(totals, mode="drop", unique_indices=True)
