"""Compare the leaves of two results, and distinguish rounding errors from wrong results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnlib._common import is_prng_key

type Leaves = Sequence[np.ndarray]

_ROUNDING_MARGIN = 4
_MAX_SAMPLE_COUNT = 48
_MAX_STALLED_SAMPLE_COUNT = 6


def to_numpy(values: Sequence[Any]) -> list[np.ndarray]:
    """Convert outputs to NumPy arrays: PRNG keys to their data, and float0 to False."""
    arrays = (np.asarray(jax.random.key_data(x) if is_prng_key(x) else x) for x in values)
    return [np.zeros(x.shape, bool) if x.dtype == jax.dtypes.float0 else x for x in arrays]


def compute_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `|a - b|`: 0 between two NaNs or equal infinities, and inf if only one is NaN."""
    with np.errstate(all="ignore"):
        x, y = _promote_array(a), _promote_array(b)
        distance = np.nan_to_num(abs(x - y), nan=np.inf, posinf=np.inf)
    if not _has_inexact_dtype(a) and not _has_inexact_dtype(b):
        return np.where(a == b, 0, np.maximum(distance, 1))  # Large integers collide in float64.
    return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, distance)


def compute_magnitude(x: np.ndarray) -> np.ndarray:
    """Return `|x|`, with 0 for the elements that are not finite."""
    return np.nan_to_num(abs(_promote_array(x)), nan=0, posinf=0)


def compute_scale(x: np.ndarray) -> float:
    """Return the median magnitude of the nonzero elements."""
    magnitudes = compute_magnitude(x)
    return float(np.median(magnitudes[magnitudes > 0])) if magnitudes.any() else 0.0


def has_nonzero(leaves: Leaves) -> bool:
    return any(map(np.any, leaves))


class Expectation:
    """Expected leaves of a result, with a tolerance of `atol + rtol * |expected|`.

    Integers must be equal, and NaN equals NaN.

    Args:
        leaves: The expected arrays.
        like: Arrays with the dtypes of the result, which determine the default `rtol`.
        rtol: The relative tolerance. The default is `eps ** 0.6`, or 7e-5 for float32.
        atol: The absolute tolerance. The default is `rtol` times the median magnitude of the
            nonzero elements of each leaf.
    """

    def __init__(
        self, leaves: Leaves, like: Leaves, rtol: float | None = None, atol: float | None = None
    ) -> None:
        self.leaves = leaves
        self._tolerances = []
        for leaf, example in zip(leaves, like, strict=True):
            tolerance = 0
            if _has_inexact_dtype(example):
                info = jnp.finfo(example.dtype)
                relative = float(info.eps) ** 0.6 if rtol is None else rtol
                default_atol = relative * compute_scale(leaf) + float(info.tiny)
                absolute = default_atol if atol is None else atol
                tolerance = absolute + relative * compute_magnitude(leaf)
            self._tolerances.append(tolerance)

    def errors(self, got: Leaves) -> list[np.ndarray]:
        """Return the absolute error of each element that is out of tolerance, and 0 elsewhere."""
        pairs = zip(map(compute_distance, got, self.leaves), self._tolerances, strict=True)
        return [np.where(distance > tolerance, distance, 0) for distance, tolerance in pairs]

    def met_by(self, got: Leaves) -> bool:
        """Return whether every element of `got` is within tolerance."""
        return not has_nonzero(self.errors(got))


class RoundingErrorBound:
    """A sampled bound on how far rounding can move each element from its float64 value.

    Args:
        float64: The result in float64.
        baseline: A result in the program's own precision that is known to be legitimate.
        sample: Given a seed, returns a result with perturbed rounding, or None if that fails.
    """

    def __init__(
        self, float64: Leaves, baseline: Leaves, sample: Callable[[int], Leaves | None]
    ) -> None:
        self.float64 = float64
        self.sample_count = 0
        self._sample = sample
        self._max_errors = [np.zeros(x.shape) for x in float64]
        # Where a run is NaN or infinite and float64 is not, or the reverse: in any run, and in all.
        self._any_nonfinite = [np.zeros(x.shape, bool) for x in float64]
        self._all_nonfinite = [np.zeros(x.shape, bool) for x in float64]
        self._add_run(baseline)

    def find_unexplained(self, actual: Leaves, mismatch_masks: Leaves) -> list[np.ndarray]:
        """Return masks of the mismatched elements of `actual` that exceed the bound.

        Samples are drawn until they explain every mismatch, or have stopped explaining more.
        """
        masks, stalled_count = self._compare(actual, mismatch_masks), self.sample_count
        while (
            has_nonzero(masks)
            and stalled_count < _MAX_STALLED_SAMPLE_COUNT
            and self.sample_count < _MAX_SAMPLE_COUNT
        ):
            if (sample := self._sample(self.sample_count)) is None:
                self._sample = lambda seed: None  # A failure can be slow, so it is not repeated.
                break
            nonfinite_masks = self._add_run(sample)
            if self.sample_count:
                nonfinite_masks = list(map(np.logical_and, self._all_nonfinite, nonfinite_masks))
            self._all_nonfinite = nonfinite_masks
            self.sample_count += 1
            previous_count, masks = _count_nonzero(masks), self._compare(actual, mismatch_masks)
            stalled_count = stalled_count + 1 if _count_nonzero(masks) > 0.9 * previous_count else 0
        return masks

    def _add_run(self, run: Leaves) -> list[np.ndarray]:
        errors = list(map(compute_distance, run, self.float64))
        nonfinite_masks = list(map(np.isinf, errors))
        self._max_errors = list(map(np.maximum, self._max_errors, map(compute_magnitude, errors)))
        self._any_nonfinite = list(map(np.logical_or, self._any_nonfinite, nonfinite_masks))
        return nonfinite_masks

    def _compare(self, actual: Leaves, mismatch_masks: Leaves) -> list[np.ndarray]:
        masks = []
        for index, error in enumerate(map(compute_distance, actual, self.float64)):
            bound = _ROUNDING_MARGIN * self._max_errors[index]
            # Where rounding leaves no correct digit, it can also lead to a NaN or an overflow.
            exceeds_value = (bound > 0) & (bound >= compute_magnitude(self.float64[index]))
            is_explained = np.where(
                np.isinf(error),
                self._any_nonfinite[index] | exceeds_value,
                (error <= bound) | self._all_nonfinite[index],
            )
            masks.append((mismatch_masks[index] != 0) & ~is_explained)
        return masks


@dataclasses.dataclass(frozen=True)
class ErrorSignature:
    """The largest errors of a result. The search follows these and ignores smaller ones.

    Attributes:
        masks: The elements whose error exceeds `threshold`.
        leaf_index: The leaf that has the largest error.
        element_index: The index of that error in its leaf.
    """

    masks: Leaves
    threshold: float
    leaf_index: int
    element_index: tuple[int, ...]

    @classmethod
    def from_errors(cls, errors: Leaves, expected: Leaves) -> Self:
        leaf_index = int(np.argmax([error.max(initial=0) for error in errors]))
        element_index = np.unravel_index(errors[leaf_index].argmax(), errors[leaf_index].shape)
        max_error = errors[leaf_index][element_index]
        scales = (
            compute_scale(x) for x, error in zip(expected, errors, strict=True) if error.any()
        )
        threshold = 1e-4 * max(scales) if np.isinf(max_error) else 1e-2 * max_error
        masks = [error > threshold for error in errors]
        return cls(masks, threshold, leaf_index, tuple(map(int, element_index)))

    def matches(self, errors: Leaves) -> bool:
        pairs = zip(errors, self.masks, strict=True)
        return any((error[mask] > self.threshold).any() for error, mask in pairs)

    def get_element(self, leaves: Leaves) -> Any:
        return leaves[self.leaf_index][self.element_index]


def _promote_array(x: np.ndarray) -> np.ndarray:
    return x.astype(complex if np.iscomplexobj(x) else float)


def _has_inexact_dtype(x: np.ndarray) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _count_nonzero(masks: Leaves) -> int:
    return sum(map(np.count_nonzero, masks))
