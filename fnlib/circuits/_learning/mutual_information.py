"""Pairwise mutual information, and its maximum spanning tree."""

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csgraph

from fnlib.circuits._data.categories import get_categories, has_text
from fnlib.circuits._data.inference import EncodedRows
from fnlib.circuits._model.circuit import Circuit
from fnlib.tuning import format_bytes, free_memory

_COUNTS_PER_BLOCK = 2**22
_BYTES_PER_PAIR = 32


def discretize_rows(
    circuit: Circuit, rows: EncodedRows, bin_count: int
) -> Int[np.ndarray, "row variable"]:
    """Return the bin of each value, from 0 to at most `bin_count - 1`, or -1 if it is missing."""
    bins = np.full(rows.shape, -1, np.int16 if bin_count < 2**15 else np.int32)
    for variable, categories in enumerate(get_categories(circuit)):
        is_observed = ~np.isnan(column := rows[:, variable])
        values, indices, counts = np.unique(
            column[is_observed], return_inverse=True, return_counts=True
        )
        if len(values) <= bin_count:
            value_bins = np.arange(len(values))
        elif has_text(categories):  # Text has no order, so the rare labels share a bin.
            value_bins = np.minimum(np.argsort(np.argsort(-counts)), bin_count - 1)
        else:
            # A dominant value, such as an image's background, is capped at the size of one bin.
            counts = np.minimum(counts, (counts.sum() - counts.max()) / (bin_count - 1))
            value_bins = (np.cumsum(counts) - counts / 2) / counts.sum() * bin_count
        bins[is_observed, variable] = value_bins[indices]
    return bins


def compute_mutual_information(
    bins: Int[np.ndarray, "row variable"],
) -> Float[np.ndarray, "variable variable"]:
    """Return the strict upper triangle, in nats per row of `bins`.

    Each pair uses the rows that observe both variables, so a rarely observed pair has a low value.
    """
    (row_count, variable_count), width = bins.shape, max(1, int(bins.max()) + 1)
    size = _BYTES_PER_PAIR * variable_count**2 + 16 * variable_count * width**2
    if size > (free := free_memory()):
        raise ValueError(
            f"A tree over {variable_count:,} variables with {width:,} values needs "
            f"{format_bytes(size)} of memory, but only {format_bytes(free)} is free."
        )
    information = np.zeros((variable_count, variable_count), np.float32)
    block_size = max(1, _COUNTS_PER_BLOCK // (variable_count * width**2))
    batch_size = max(1, 4 * _COUNTS_PER_BLOCK // (variable_count * width))
    for start in range(0, variable_count, block_size):
        remaining = variable_count - start
        joint = np.zeros((min(block_size, remaining) * width, remaining * width), np.float32)
        for offset in range(0, row_count, batch_size):
            batch = bins[offset : offset + batch_size, start:, None]
            one_hot = (batch == np.arange(width, dtype=bins.dtype)).reshape(len(batch), -1)
            one_hot = one_hot.astype(np.float32)
            joint += one_hot[:, : len(joint)].T @ one_hot
        joint = joint.reshape(-1, width, remaining, width)
        left, right = joint.sum(3, keepdims=True), joint.sum(1, keepdims=True)
        ratio = joint * left.sum(1, keepdims=True) / np.maximum(left * right, 1)
        terms = joint * np.log(np.where(joint > 0, ratio, 1))
        information[start : start + block_size, start:] = terms.sum((1, 3)) / row_count
    return np.triu(information, 1)


def find_spanning_tree(information: Float[np.ndarray, "vertex vertex"]) -> list[tuple[int, int]]:
    """Return each vertex with its parent, from the top down. The root, a center, has -1."""
    # SciPy reads a weight of zero as a missing edge, and every pair must have one.
    tree = csgraph.minimum_spanning_tree(np.triu(-1 - information.astype(float), 1), overwrite=True)

    def search_from(root: int) -> tuple[np.ndarray, np.ndarray]:
        return csgraph.breadth_first_order(tree, root, directed=False)

    order, parents = search_from(search_from(0)[0][-1])
    longest_path = [order[-1]]
    while parents[longest_path[-1]] >= 0:
        longest_path.append(parents[longest_path[-1]])
    order, parents = search_from(longest_path[len(longest_path) // 2])
    return [(vertex, max(-1, int(parents[vertex]))) for vertex in order.tolist()]
