"""The sparse matrix, outputs by inputs, that resizes one axis as torch does, in float64."""

import dataclasses
import math

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

MODES = ("nearest", "nearest-exact", "bilinear", "bicubic", "lanczos", "area")
_FILTER_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
_MIN_WEIGHT = 1e-12

type Taps = tuple[Int[np.ndarray, "output tap"], Float[np.ndarray, "output tap"]]
"""For each output, the indices of the inputs that it reads, and their weights."""


@dataclasses.dataclass(frozen=True)
class AxisResampling:
    """How one axis is resized. `step` is the distance between adjacent outputs, in inputs."""

    mode: str
    input_length: int
    output_length: int
    step: float
    align_corners: bool
    antialias: bool

    def create_matrix(self) -> sparse.csr_array:
        """Return the weights without explicit zeros, so that no output reads an unused input."""
        if self.mode.startswith("nearest"):
            columns, weights = self._compute_nearest_taps()
        elif self.mode == "area":
            columns, weights = self._compute_area_taps()
        elif self.antialias:
            columns, weights = self._compute_antialiasing_taps()
        else:
            columns, weights = self._compute_interpolation_taps()
        rows = np.broadcast_to(np.arange(self.output_length)[:, None], columns.shape)
        # Taps beyond an edge read the edge, and their weights are summed.
        coordinates = rows.ravel(), columns.clip(0, self.input_length - 1).ravel()
        shape = self.output_length, self.input_length
        matrix = sparse.csr_array((weights.ravel(), coordinates), shape=shape)
        # If a sample coincides with an input, its neighbors' weights are only rounding error.
        matrix.data[np.abs(matrix.data) < _MIN_WEIGHT] = 0
        matrix.eliminate_zeros()
        return matrix

    def _compute_nearest_taps(self) -> Taps:
        indices = np.arange(self.output_length)[:, None]
        if self.mode == "nearest" and self.output_length == 2 * self.input_length:
            return indices // 2, np.ones(indices.shape)
        # Use float32 as torch does, because its rounding breaks ties between two inputs.
        offset = np.float32(0.5 if self.mode == "nearest-exact" else 0)
        positions = (indices.astype(np.float32) + offset) * np.float32(self.step)
        return positions.astype(np.int64), np.ones(indices.shape)

    def _compute_area_taps(self) -> Taps:
        edges = np.arange(self.output_length + 1)[:, None] * self.input_length
        start, stop = edges[:-1] // self.output_length, -(-edges[1:] // self.output_length)
        columns = start + np.arange((stop - start).max())
        return columns, (columns < stop) / (stop - start)

    def _compute_interpolation_taps(self) -> Taps:
        indices, radius = np.arange(self.output_length)[:, None], _FILTER_RADII[self.mode]
        centers = self.step * indices if self.align_corners else self.step * (indices + 0.5) - 0.5
        columns = np.floor(centers).astype(np.int64) + np.arange(1 - radius, 1 + radius)
        return columns, self._evaluate_filter(columns - centers)

    def _compute_antialiasing_taps(self) -> Taps:
        filter_scale = max(self.step, 1)
        support = _FILTER_RADII[self.mode] * filter_scale
        centers = self.step * (np.arange(self.output_length)[:, None] + 0.5)
        start = np.maximum((centers - support + 0.5).astype(np.int64), 0)
        columns = start + np.arange(min(2 * math.ceil(support) + 1, self.input_length))
        weights = self._evaluate_filter((columns - centers + 0.5) / filter_scale)
        weights = weights * (columns < self.input_length)
        totals = weights.sum(axis=1, keepdims=True)
        return columns, weights / np.where(totals == 0, 1, totals)

    def _evaluate_filter(self, offsets: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        x = np.abs(offsets)
        if self.mode == "bilinear":
            return np.maximum(1 - x, 0)
        if self.mode == "lanczos":
            return np.where(x < 3, np.sinc(x) * np.sinc(x / 3), 0)
        # Keys' cubic kernel. Torch uses OpenCV's parameter, but Pillow's when it antialiases.
        a = -0.5 if self.antialias else -0.75
        inner, outer = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
        return np.where(x < 1, inner, np.where(x < 2, outer, 0))


def to_fixed_point(matrix: sparse.csr_array) -> tuple[sparse.csr_array, int]:
    """Return the 16-bit weights that torch uses for uint8, and their number of fractional bits."""
    max_weight = matrix.data.max()
    bit_count = next((n for n in range(22) if int(0.5 + max_weight * 2 ** (n + 1)) >= 2**15), 22)
    rounded = matrix.copy()
    rounded.data = np.trunc(matrix.data * 2**bit_count + np.copysign(0.5, matrix.data))
    return rounded, bit_count


def is_selection(matrix: sparse.csr_array) -> bool:
    """Return whether every output is a copy of one input."""
    return bool((np.diff(matrix.indptr) == 1).all() and (matrix.data == 1).all())
