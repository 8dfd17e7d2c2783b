"""Replace values that are outside the support of an inferred column, so that no batch fails.

An unseen category becomes unobserved, and a number beyond the bounds becomes the nearest training
extreme. Such values share a probability that is below float32 rounding error, so the circuit needs
no renormalization, and sampling never produces them.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fnlib.circuits._model.schema import Schema, ValueRange

OUTLIER_LOG_PROB = math.log(1e-9)
_UNBOUNDED = ValueRange(-math.inf, 0.0, 1.0, math.inf)


class ColumnLimits(NamedTuple):
    """The fields of each `Variable` of a schema, as arrays."""

    is_inferred: Bool[np.ndarray, " variable"]
    is_identifier: Bool[np.ndarray, " variable"]
    origin: Float[np.ndarray, " variable"]
    resolution: Float[np.ndarray, " variable"]
    """0 for none."""
    lower: Float[np.ndarray, " variable"]
    minimum: Float[np.ndarray, " variable"]
    maximum: Float[np.ndarray, " variable"]
    upper: Float[np.ndarray, " variable"]
    point_masses: Float[np.ndarray, "point variable"]
    """Padded with NaN."""


@functools.lru_cache(maxsize=16)
def get_column_limits(schema: Schema | None) -> ColumnLimits | None:
    """Return the limits of the variables, or None if no variable has an inferred type."""
    if schema is None or not any(variable.type for variable in schema.variables):
        return None
    variables = schema.variables
    ranges = [variable.range or _UNBOUNDED for variable in variables]
    points = np.full((max(len(r.point_masses) for r in ranges), len(variables)), np.nan)
    for index, value_range in enumerate(ranges):
        points[: len(value_range.point_masses), index] = value_range.point_masses
    lower, minimum, maximum, upper = np.array([value_range[:4] for value_range in ranges], float).T
    return ColumnLimits(
        np.array([variable.type is not None for variable in variables]),
        np.array([variable.type == "identifier" for variable in variables]),
        np.array([variable.origin for variable in variables], float),
        np.array([variable.resolution or 0 for variable in variables], float),
        lower,
        minimum,
        maximum,
        upper,
        points,
    )


def replace_outliers(xp: Any, limits: ColumnLimits, x: Any, is_unseen: Any) -> tuple[Any, Any]:
    """Return `x` relative to each origin without outliers, and the log-probability of each outlier.

    The log-probability is 0 for other cells. `xp` is `numpy` or `jax.numpy`.
    """
    margin, values = 0.499 * limits.resolution, x - limits.origin
    distance = xp.maximum(limits.lower - margin - x, x - limits.upper - margin)
    is_outlier = xp.isfinite(x) & (distance > 0)
    nearest = xp.where(
        x < limits.lower, limits.minimum - limits.origin, limits.maximum - limits.origin
    )
    values = xp.where(is_outlier, nearest, values)
    for points in limits.point_masses:
        # The tolerance matches a float32 cell to a point mass that was found in float64.
        tolerance = np.maximum(
            margin, np.minimum(1.2e-7 * np.abs(points), 1e-6 * _get_width(limits))
        )
        is_point = xp.abs(x - points) <= tolerance
        values = xp.where(is_point, points - limits.origin, values)
        is_outlier = is_outlier & ~is_point
    # A Pareto tail ranks outliers by their distance.
    tail = -2 * xp.log1p(xp.where(is_outlier, distance, 0) / _get_width(limits))
    log_prob = xp.where(is_outlier | is_unseen, OUTLIER_LOG_PROB + tail, 0)
    return xp.where(is_unseen | limits.is_identifier, xp.nan, values), log_prob


def _get_width(limits: ColumnLimits) -> Float[np.ndarray, " variable"]:
    return limits.maximum - limits.minimum
