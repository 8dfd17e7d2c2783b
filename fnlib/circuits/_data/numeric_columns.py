"""Infer the resolution, the bounds, the point masses and the warp of a numeric column."""

import dataclasses
import itertools
import math
import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage, special

from fnlib.circuits._model.schema import ValueRange, Variable
from fnlib.circuits._nodes.gaussian import Gaussian
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.warp import unbound
from fnlib.circuits._nodes.warped_gaussian import WarpedGaussian

MAX_CATEGORY_COUNT = 32
"""A column with more distinct values is examined for numbers, dates and identifiers."""
_MAX_DECIMALS = 6
# Float32 resolves the cells of a grid, and the knots between them, up to this many cells from 0.
_MAX_CELL_INDEX = 2**18
_MAX_POINT_MASSES = 16
_MAX_HEAPS = 255
# A value is an outlier if the gap before it is this many times the range of the values before it.
_OUTLIER_GAP_RATIO = 10
# The softness of a nearly linear warp, in standard deviations.
_LINEAR_SOFTNESS = 0.1
# The gain in log-likelihood per row for which a warp may depart from the nearly linear one.
_MIN_WARP_GAIN = 0.01


class Histogram(NamedTuple):
    """The distinct values of a column in increasing order, and how often each occurs."""

    values: Float[np.ndarray, " value"]
    counts: Int[np.ndarray, " value"]

    def select(self, mask: Bool[np.ndarray, " value"]) -> "Histogram":
        return Histogram(self.values[mask], self.counts[mask])

    def find_quantile_indices(self, *levels: float) -> list[int]:
        """Return indices into `values`. A value's weight is capped, to ignore point masses."""
        cumulative = np.cumsum(np.minimum(self.counts, max(1, self.counts.sum() // 50)))
        return np.searchsorted(cumulative, np.array(levels) * cumulative[-1]).tolist()

    def compute_spread(self) -> float:
        """Return the interquartile range, which is positive."""
        low, high = self.values[self.find_quantile_indices(0.25, 0.75)]
        return float(high - low or np.ptp(self.values))


def infer_numeric_column(variable: Variable, histogram: Histogram) -> tuple[Variable, Input]:
    """Complete `variable` and choose its family. The column has at least two distinct values."""
    is_extreme = _find_extremes(histogram)
    resolution = find_resolution(histogram.select(~is_extreme | (histogram.counts > 2)).values)
    origin = choose_origin(histogram.select(~is_extreme), resolution)
    magnitude = np.abs(histogram.values[~is_extreme] - origin).max()
    step = resolution if resolution and magnitude / resolution <= _MAX_CELL_INDEX else None

    is_heap = _find_heaps(histogram, step)
    is_point = _find_point_masses(histogram, is_heap, is_extreme, step)
    points, is_body = histogram.values[is_point], ~is_point & ~is_extreme
    body = histogram.select(is_body)
    lower, upper = _choose_bounds(body, points, resolution)
    if match := re.match(r"u?int(8|16|32)", (variable.dtype or "").lower()):
        limits, spacing = np.iinfo(match[0]), resolution or 1.0
        lower = max(lower, math.ceil(limits.min / spacing) * spacing)
        upper = min(upper, math.floor(limits.max / spacing) * spacing)
    minimum, maximum = body.values[[0, -1]].tolist()
    value_range = ValueRange(lower, minimum, maximum, upper, tuple(points.tolist()))
    variable = variable._replace(origin=origin, resolution=resolution, range=value_range)

    body, points = body._replace(values=body.values - origin), points - origin
    lower, upper, knots = lower - origin, upper - origin, ()
    if step:
        knots = _create_knots(body, is_heap[is_body], points, step, lower, upper)
    if resolution and not step:
        lower, upper = lower - resolution / 2, upper + resolution / 2
    family = WarpedGaussian(lower, upper, step, points, knots=knots)
    family = fit_softness(family, body, is_linear=False)
    return variable, Gaussian() if _is_nearly_gaussian(family, body) else family


def find_resolution(values: Float[np.ndarray, " value"]) -> float | None:
    """Return the largest decimal number of which all `values` are multiples, if there is one."""
    for decimals in range(_MAX_DECIMALS + 1):
        scaled = values * 10**decimals
        integers, magnitude = np.round(scaled), np.abs(scaled).max()
        if magnitude >= 2**53:
            return None
        # The relative tolerance accepts decimals that were stored in float32.
        tolerance = np.minimum(1.2e-7 * np.abs(scaled), 0.01) + 2.3e-16 * np.abs(scaled)
        if (np.abs(scaled - integers) <= tolerance).all() and np.ptp(integers) > 0:
            divisor = int(np.gcd.reduce(integers.astype(np.int64)))
            # A few values can share a large factor by chance.
            return (divisor if len(values) >= 8 else 1) / 10**decimals
    return None


def choose_origin(histogram: Histogram, resolution: float | None) -> float:
    """Return the median if the values are far from 0, where float32 would lose their digits."""
    median = float(histogram.values[histogram.find_quantile_indices(0.5)[0]])
    if abs(median) <= 32 * np.ptp(histogram.values):
        return 0.0
    return round(median / resolution) * resolution if resolution else median


def fit_softness(family: WarpedGaussian, body: Histogram, *, is_linear: bool) -> WarpedGaussian:
    """Return `family` with the softness under which `body` is closest to a Gaussian.

    With `is_linear`, the warp is nearly linear instead, which keeps linear relations to other
    columns. `body` holds the values that are not point masses.
    """
    cumulative = np.cumsum(body.counts)
    ranks = np.linspace(1, cumulative[-1], min(cumulative[-1], 2048))
    x, warp = body.values[np.searchsorted(cumulative, ranks)], family.warp
    x = x + np.interp(x, warp.knots, warp.displacements) if family.knots else x
    delta = 1e-3 * np.minimum(np.minimum(x - warp.lower, warp.upper - x), x.std())

    def create_softness(lower_factor: float, upper_factor: float) -> tuple[float, float]:
        lower_softness = lower_factor * float(x.std())
        partial = unbound(np, x, warp.lower, np.inf, (lower_softness, 1.0))
        return lower_softness, upper_factor * float(partial.std())

    def compute_log_likelihood(softness: tuple[float, float]) -> float:
        left, right = (
            unbound(np, x + d, warp.lower, warp.upper, softness) for d in (-delta, delta)
        )
        return float(np.log((right - left) / (2 * delta)).mean() - np.log(left.std()))

    best = create_softness(_LINEAR_SOFTNESS, _LINEAR_SOFTNESS)
    if not is_linear:
        threshold = compute_log_likelihood(best) + _MIN_WARP_GAIN
        for factors in itertools.product(
            (_LINEAR_SOFTNESS, 0.4, 1.5, 6, 100), (_LINEAR_SOFTNESS, 0.5, 2)
        ):
            if (score := compute_log_likelihood(softness := create_softness(*factors))) > threshold:
                best, threshold = softness, score
    return dataclasses.replace(family, softness=best)


def _is_nearly_gaussian(family: WarpedGaussian, body: Histogram) -> bool:
    mean = np.average(body.values, weights=body.counts)
    deviation = np.sqrt(np.average((body.values - mean) ** 2, weights=body.counts))
    return bool(
        not (family.point_masses or family.knots)
        and (family.resolution or 0) < deviation / 100
        and family.softness[0] < 2 * _LINEAR_SOFTNESS * deviation
        and min(mean - family.warp.lower, family.warp.upper - mean) > 4.5 * deviation
    )


def _find_extremes(histogram: Histogram) -> Bool[np.ndarray, " value"]:
    """Find the few outermost values that a large gap separates from all others."""
    values = histogram.values
    is_extreme, max_count = np.zeros(len(values), bool), max(2, len(values) // 200)
    low, high = histogram.find_quantile_indices(0.1, 0.9)
    if high - low < 4:
        return is_extreme
    gaps, indices = np.diff(values), np.arange(len(values) - 1)
    is_top = (indices >= max(high, len(gaps) - max_count)) & (
        gaps > _OUTLIER_GAP_RATIO * (values[:-1] - values[low])
    )
    is_bottom = (indices < min(low, max_count)) & (
        gaps > _OUTLIER_GAP_RATIO * (values[high] - values[1:])
    )
    is_extreme[1:] |= np.logical_or.accumulate(is_top)
    is_extreme[:-1] |= np.logical_or.accumulate(is_bottom[::-1])[::-1]
    return is_extreme


def _find_heaps(histogram: Histogram, step: float | None) -> Bool[np.ndarray, " value"]:
    """Find the values that are significantly more frequent than their neighbors on the grid."""
    values, counts = histogram
    if step is None:
        return counts >= max(3 * np.median(counts), counts.sum() / 200)
    radius = max(0.1 * histogram.compute_spread(), 3 * step) + step / 2
    cumulative = np.concatenate([[0], np.cumsum(counts)])
    start, end = np.searchsorted(values, [values - radius, values + radius])
    width = np.minimum(radius, values[-1] - values + step / 2)
    width += np.minimum(radius, values - values[0] + step / 2)
    expected = (cumulative[end] - cumulative[start] - counts + 1) / np.maximum(width / step - 1, 1)
    # The mode of a distribution that spans few cells exceeds that average, but not its neighbors.
    is_adjacent = np.diff(values) < 1.5 * step
    left, right = np.append(0, is_adjacent * counts[:-1]), np.append(is_adjacent * counts[1:], 0)
    expected = np.maximum(expected, np.minimum(left, right))
    is_heap = (
        (counts >= 3) & (counts > 1.5 * expected) & (special.pdtrc(counts - 1, expected) < 3e-4)
    )
    is_heap[np.argsort(-counts * is_heap, kind="stable")[_MAX_HEAPS:]] = False
    return is_heap


def _find_point_masses(
    histogram: Histogram, is_heap: np.ndarray, is_extreme: np.ndarray, step: float | None
) -> Bool[np.ndarray, " value"]:
    """Find the values whose frequency must vary between units: inflation, caps and sentinels."""
    values, counts = histogram
    is_point, ends = is_extreme & (counts > 2), np.flatnonzero(~is_extreme)[[0, -1]]
    if step is None:  # A continuous warp has no density at a natural bound.
        is_point[ends] = np.isin(values[ends], (0, 1, 100))
    for index in np.argsort(-counts * is_heap, kind="stable")[:_MAX_POINT_MASSES]:
        is_body = ~is_point & ~is_extreme
        fraction = counts[index] / counts[is_body].sum()
        min_fraction = 0.0 if step is None else 0.01 if index in ends else 0.1
        if is_heap[index] and fraction >= min_fraction and is_body.sum() > 2:
            is_point[index] = True
    return is_point if (~is_point & ~is_extreme).sum() >= 2 else is_point & is_extreme


def _choose_bounds(
    body: Histogram, points: Float[np.ndarray, " point"], resolution: float | None
) -> tuple[float, float]:
    """Extend the range by twice the span of the ten outermost rows, up to a natural bound."""
    span, step = float(np.ptp(body.values)), resolution or 0.0

    def extend_lower_end(values: np.ndarray, counts: np.ndarray, limits: np.ndarray) -> float:
        tenth = min(int(np.searchsorted(np.cumsum(counts), 10)), len(values) - 1)
        margin = 0.0 if counts[0] >= 3 else 2 * (values[tenth] - values[0])
        bound = values[0] - (np.ceil(margin / step) * step if step else max(margin, 1e-3 * span))
        if step:  # A limit that no value has reached is excluded.
            limits = np.where(
                limits < values[0], (np.floor(limits / step + 1e-6) + 1) * step, limits
            )
            limits = np.round(limits, _MAX_DECIMALS)
            return round(
                float(limits[limits <= values[0] + step / 2].max(initial=bound)), _MAX_DECIMALS
            )
        return float(limits[limits < values[0]].max(initial=bound))

    upper_limits = [0, 1, 100] if body.values[0] >= 0 else [0]
    return (
        extend_lower_end(body.values, body.counts, np.append(points, 0)),
        -extend_lower_end(-body.values[::-1], body.counts[::-1], -np.append(points, upper_limits))
        + 0.0,
    )


def _create_knots(
    body: Histogram,
    is_heap: Bool[np.ndarray, " value"],
    points: Float[np.ndarray, " point"],
    step: float,
    lower: float,
    upper: float,
) -> list[tuple[float, float]]:
    """Create the map under which the heaps of `body` become a smooth distribution.

    It matches quantiles between the histogram and a smoothed copy, so values move only locally.
    The cells of `points` shrink to almost nothing, as the point masses account for them.
    """
    heaps, points = body.select(is_heap), points[(points > lower) & (points < upper)]
    special_values = np.concatenate([heaps.values, points])
    if not len(special_values):
        return []
    spread = body.compute_spread()
    bandwidth = max(0.05 * spread, 2 * step)
    if len(heaps.values) > 1:
        gaps = np.diff(heaps.values, prepend=-np.inf, append=np.inf)
        spacing = np.median(np.repeat(np.minimum(gaps[:-1], gaps[1:]), heaps.counts))
        bandwidth = max(bandwidth, min(float(spacing), 0.5 * spread))
    first = round(max(lower, special_values.min() - 4 * bandwidth) / step)
    cell_count = round(min(upper, special_values.max() + 4 * bandwidth) / step) - first + 1

    def to_cells(values: np.ndarray) -> np.ndarray:
        return np.round(values / step).astype(int) - first

    def count_cells(histogram: Histogram) -> np.ndarray:
        cells = to_cells(histogram.values)
        is_inside = (cells >= 0) & (cells < cell_count)
        return np.bincount(cells[is_inside], histogram.counts[is_inside], cell_count).astype(float)

    def smooth_counts(counts: np.ndarray) -> np.ndarray:
        for _ in range(3):  # Three box filters approximate a Gaussian filter in linear time.
            counts = ndimage.uniform_filter1d(counts, 2 * round(bandwidth / step) + 1)
        return np.maximum(counts, 0)

    heap_counts = count_cells(heaps)
    background = smooth_counts(count_cells(body.select(~is_heap)))
    background += 0.002 * smooth_counts(heap_counts) + 1 / cell_count
    background[to_cells(heaps.values)] *= 1e-3
    actual, smoothed = heap_counts + background, smooth_counts(heap_counts + background)
    actual[to_cells(points)] *= 1e-3
    actual_cdf, smoothed_cdf = (np.append(0, np.cumsum(c)) / c.sum() for c in (actual, smoothed))
    edges = (first - 0.5 + np.arange(cell_count + 1)) * step
    edges[[0, -1]] = np.clip(edges[[0, -1]], lower - step / 2, upper + step / 2)
    cells = to_cells(special_values)
    indices = np.unique([0, *cells, *(cells + 1), cell_count])
    displaced = np.interp(actual_cdf[indices], smoothed_cdf, edges)
    displaced[[0, -1]] = edges[[0, -1]]
    return list(zip(edges[indices].tolist(), displaced.tolist(), strict=True))
