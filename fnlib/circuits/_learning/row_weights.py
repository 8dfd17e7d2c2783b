"""Divide heavy rows into copies, so that a validation split holds out weight and not entire rows.

A model cannot predict a held-out cell of a frequency table, which its training rows never contain.
Copies of other rows would instead reward a model for memorizing them.
"""

import numpy as np
from jaxtyping import Float, Int

from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.inference import generate_distinct_counts

_MAX_COPY_COUNT = 2**17
# The rows of a frequency table number at least this fraction of all combinations of its values.
_MIN_DENSITY = 0.1
# In other tables, a copy has at least this fraction of the total, and this multiple of the median.
_MIN_COPY_FRACTION, _MIN_COPY_RATIO = 1e-3, 20


def count_row_copies(data: Data, weights: Float[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    """Return the number of copies that share each row's weight. It is 0 for the weight 0."""
    positive = weights[weights > 0]
    copy_weight = _find_observation_weight(positive)
    if copy_weight and _is_dense(data, len(weights)):
        copy_weight = max(copy_weight, positive.sum() / _MAX_COPY_COUNT)
    else:
        copy_weight = max(
            _MIN_COPY_FRACTION * positive.sum(), _MIN_COPY_RATIO * float(np.median(positive))
        )
    return np.maximum(np.round(weights / copy_weight), weights > 0).astype(int)


def _find_observation_weight(weights: Float[np.ndarray, " row"]) -> float | None:
    """Return the weight of which all `weights` are multiples, if they are counts or frequencies."""
    if (weights == weights[0]).all():
        return None
    for candidate in (1.0, float(weights.min())):
        counts = weights / candidate
        if np.allclose(counts, np.round(counts), rtol=1e-6, atol=0):
            return candidate
    return None


def _is_dense(data: Data, row_count: int) -> bool:
    combination_count = 1
    for distinct_count in generate_distinct_counts(data):
        combination_count *= distinct_count
        if _MIN_DENSITY * combination_count > row_count:
            return False
    return True
