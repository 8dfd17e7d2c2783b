"""A hidden tree over the pixels of an image, with the same parameters in fnlib and in PyJuice.

Each pixel has a hidden variable with `unit_count` states and a categorical distribution per state.
A tree is an array with each pixel's parent, and -1 for the root.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.sparse import csgraph

from benchmarks.workloads.circuit_models import (
    CATEGORY_COUNT,
    IMAGE_SHAPE,
    PIXEL_COUNT,
    create_logits,
    load_images,
)

_STRUCTURE_ROW_COUNT = 8192
_BIN_COUNT = 4


class _TreeNode(NamedTuple):
    pixel: int
    children: list[int]
    emission_logits: np.ndarray  # (category, unit)
    transition_logits: np.ndarray  # (unit, parent unit); the root has one column, its prior


def create_tree(data_directory: Path | None) -> np.ndarray:
    """Return MNIST's Chow-Liu tree or, without data, a random spanning tree of the pixel grid."""
    coordinates = np.indices(IMAGE_SHAPE).reshape(2, -1)
    distances = np.abs(coordinates[:, :, None] - coordinates[:, None]).sum(0)
    costs = distances + np.random.default_rng(0).random(distances.shape)
    if data_directory is not None:
        # The distance only breaks ties. Otherwise all constant pixels would share one parent.
        images = load_images(_STRUCTURE_ROW_COUNT, data_directory)
        costs = 2 - _compute_mutual_information(images) + 1e-9 * costs
    edges = csgraph.minimum_spanning_tree(np.triu(costs, 1))
    center = csgraph.shortest_path(edges, directed=False, unweighted=True).max(1).argmin()
    _, parents = csgraph.breadth_first_order(edges, center, directed=False)
    return np.maximum(parents, -1)


def build_fnlib_tree(parents: np.ndarray, unit_count: int) -> Any:
    import jax

    import fnlib.circuits as fc

    regions, weights, region_indices = [], [], {}
    for node in _iterate_bottom_up(parents, unit_count):
        partition = (len(regions), *(region_indices[child] for child in node.children))
        regions += [fc.Region(variables=(node.pixel,)), fc.Region(partitions=(partition,))]
        weights += [{"logits": node.emission_logits}, {"weight": node.transition_logits}]
        region_indices[node.pixel] = len(regions) - 1
    circuit = fc.build(
        fc.RegionGraph((len(parents),), tuple(regions)),
        fc.Categorical(CATEGORY_COUNT),
        fc.CPTransposed(),
        units=unit_count,
        key=jax.random.key(0),
    )
    return circuit.with_node_weights(weights)


def build_pyjuice_tree(parents: np.ndarray, unit_count: int) -> Any:
    """Return the uncompiled root, with one block per variable as in `pyjuice.structures.HCLT`."""
    import pyjuice
    import torch
    from pyjuice.nodes.distributions import Categorical

    def to_probabilities(logits: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(logits).T.softmax(1).contiguous()

    sums = {}
    for node in _iterate_bottom_up(parents, unit_count):
        leaf = pyjuice.inputs(node.pixel, 1, Categorical(CATEGORY_COUNT), block_size=unit_count)
        leaf.set_params(to_probabilities(node.emission_logits), normalize=False)
        product = pyjuice.multiply(leaf, *(sums[child] for child in node.children))
        weights = to_probabilities(node.transition_logits)
        sums[node.pixel] = pyjuice.summate(product, num_node_blocks=1, block_size=len(weights))
        sums[node.pixel].set_params(weights, normalize=False)
    return sums[parents.argmin()]


def _iterate_bottom_up(parents: np.ndarray, unit_count: int) -> Iterator[_TreeNode]:
    children = [np.flatnonzero(parents == pixel).tolist() for pixel in range(len(parents))]
    breadth_first_order = [int(parents.argmin())]
    for pixel in breadth_first_order:
        breadth_first_order += children[pixel]
    for pixel in reversed(breadth_first_order):
        parent_unit_count = 1 if parents[pixel] < 0 else unit_count
        yield _TreeNode(
            pixel,
            children[pixel],
            create_logits("input", [[pixel]], CATEGORY_COUNT, unit_count),
            create_logits("sum", [[pixel]], unit_count, parent_unit_count),
        )


def _compute_mutual_information(images: np.ndarray) -> np.ndarray:
    """Return the mutual information in nats of each pair of quantized pixels."""
    bins = images // (CATEGORY_COUNT // _BIN_COUNT)
    one_hot = np.eye(_BIN_COUNT, dtype=np.float32)[bins].reshape(len(images), -1)
    joint = (one_hot.T @ one_hot).astype(float) / len(images)
    joint_entropies = special.entr(joint).reshape(2 * (PIXEL_COUNT, _BIN_COUNT)).sum((1, 3))
    entropies = joint_entropies.diagonal()
    return entropies[:, None] + entropies - joint_entropies
