"""Plot region graphs, training curves and images with matplotlib, from `fnlib[plot]`."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fnlib.circuits._data.containers import Data
from fnlib.circuits._graphs.regions import Region, RegionGraph, format_scope
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._training.fit import Fitted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_REGIONS = 20_000
_MAX_LABELED_LEAVES = 40
_MAX_IMAGES = 1024
_MIN_IMAGES_PER_ROW = 12
_MISSING_COLOR = (0.75, 0.85, 1)


def plot_graph(graph: RegionGraph | Circuit) -> "Figure":
    """Plot a region graph, with regions as dots, partitions as squares and the root on top.

    Args:
        graph: A region graph, or a circuit, whose column names then label the leaves.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If the graph has more than 20,000 regions.
    """
    from matplotlib.collections import LineCollection

    names = graph.columns if isinstance(graph, Circuit) else None
    regions = (graph.graph if isinstance(graph, Circuit) else graph).regions
    if len(regions) > _MAX_REGIONS:
        raise ValueError(f"graph must have at most {_MAX_REGIONS:,} regions, got {len(regions):,}.")
    leaves = _list_leaves(regions)
    positions = np.zeros((len(regions), 2))
    positions[leaves, 0] = np.arange(len(leaves))
    partition_positions, edges = [], []
    for index, region in enumerate(regions):
        points = []
        for offset, parts in enumerate(region.partitions):
            x, y = positions[list(parts)].T
            points.append(
                (x.mean() + 0.3 * (offset - (len(region.partitions) - 1) / 2), y.max() + 0.6)
            )
        if points:
            positions[index] = np.mean(points, 0)[0], np.max(points, 0)[1] + 0.4
        for point, parts in zip(points, region.partitions, strict=True):
            edges += [(point, positions[endpoint].copy()) for endpoint in (index, *parts)]
        partition_positions += points

    figure = _create_figure(9, 4.5)
    axes, marker_size = figure.subplots(), min(50, 2000 / len(leaves))
    axes.add_collection(LineCollection(edges, colors="0.6", linewidths=0.7, zorder=1))
    axes.scatter(*positions.T, s=marker_size, label="region")
    x, y = np.reshape(partition_positions, (-1, 2)).T
    axes.scatter(x, y, s=marker_size / 3, marker="s", label="partition")
    for leaf in leaves if len(leaves) <= _MAX_LABELED_LEAVES else ():
        variables = regions[leaf].variables
        text = format_scope(variables)[1:-1]
        if names:
            text = ", ".join(str(names[variable]) for variable in variables)
        label = axes.annotate(
            text, (positions[leaf][0], positions[leaf][1]), (0, -8), textcoords="offset points"
        )
        label.set(ha="center", va="top", rotation=90 * (len(text) > 2), parse_math=False)
    axes.legend(frameon=False, loc="upper right")
    axes.set_axis_off()
    return figure


def plot_history(fitted: Fitted) -> "Figure":
    """Plot the training and validation log-likelihood of each epoch.

    Args:
        fitted: The result of `fit` or `learn`.

    Returns:
        A matplotlib figure.
    """
    figure = _create_figure(6, 3.5)
    axes, history, epochs = figure.subplots(), fitted.history, range(1, len(fitted.history) + 1)
    axes.plot(epochs, [epoch.train for epoch in history], ".-", label="train")
    if history[0].validation is not None:
        axes.plot(epochs, [epoch.validation for epoch in history], ".-", label="validation")
        axes.axvline(fitted.best_epoch + 1, color="0.6", linestyle=":", label="best epoch")
    axes.set(xlabel="epoch", ylabel="log-likelihood per row (nats)")
    axes.locator_params("x", integer=True)
    axes.legend(frameon=False)
    return figure


def plot_images(images: Data | Mapping[str, Data], shape: Sequence[int] | None = None) -> "Figure":
    """Plot a grid of images on one color scale, with missing pixels in blue.

    Args:
        images: An array of images, or a mapping from the title of each row to its images.
        shape: The shape of one image, with 1 or 3 channels first or last. Required for flat rows.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If the arrays are not images, or there are more than 1,024 images.
    """
    if isinstance(images, Mapping):
        rows = [(title, _to_images(row, shape)) for title, row in images.items()]
    else:
        batch = _to_images(images, shape)
        width = min(len(batch), max(_MIN_IMAGES_PER_ROW, math.isqrt(len(batch))))
        rows = [("", batch[start : start + width]) for start in range(0, len(batch), width)]
    if (image_count := sum(len(row) for _, row in rows)) > _MAX_IMAGES:
        raise ValueError(f"images must hold at most {_MAX_IMAGES:,} images, got {image_count:,}.")
    values = np.ma.masked_invalid(np.concatenate([row.ravel() for _, row in rows]))
    minimum, value_range = (values.min(), values.ptp()) if values.count() else (0, 0)

    width = max(len(row) for _, row in rows)
    figure = _create_figure(0.7 * width + 1.2 * isinstance(images, Mapping), 0.7 * len(rows))
    grid = figure.subplots(len(rows), width, squeeze=False)
    for row_axes, (title, row) in zip(grid, rows, strict=True):
        for axes, image in zip(row_axes, (row - minimum) / (value_range or 1), strict=False):
            colors = np.repeat(1 - image, 3, -1) if image.shape[-1] == 1 else image
            axes.imshow(np.where(np.isnan(colors), _MISSING_COLOR, colors).clip(0, 1))
            axes.set(xticks=[], yticks=[])
        for axes in row_axes[len(row) :]:
            axes.set_axis_off()
        row_axes[0].set_ylabel(title, rotation=0, ha="right", va="center", parse_math=False)
    return figure


def _list_leaves(regions: Sequence[Region]) -> list[int]:
    """Return the leaf indices in depth-first order, so that the edges of a tree do not cross."""
    leaves, visited, stack = [], set(), [len(regions) - 1]
    while stack:
        if (index := stack.pop()) not in visited:
            visited.add(index)
            leaves += [index] if regions[index].variables else []
            stack += [part for parts in regions[index].partitions for part in parts][::-1]
    return leaves


def _to_images(data: Data, shape: Sequence[int] | None) -> np.ndarray:
    """Return `data` with shape (image, height, width, channel), and NaN where it is masked."""
    images = np.ma.filled(np.ma.asarray(data, float), np.nan)
    images = images if shape is None else images.reshape(-1, *shape)
    original_shape = images.shape
    is_single_rgb_image = images.ndim == 3 and images.shape[-1] == 3 < images.shape[-2]
    if shape is None and is_single_rgb_image:
        images = images[None]
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[-1] not in (1, 3):
        images = np.moveaxis(images, 1, -1)
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or not images.size:
        raise ValueError(
            f"images must be a batch of images with 1 or 3 channels, got shape {original_shape}. "
            "For flat rows, give shape=."
        )
    return images


def _create_figure(width: float, height: float) -> "Figure":
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained")
