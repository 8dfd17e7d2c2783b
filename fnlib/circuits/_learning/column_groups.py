"""Choose the numeric columns that share a multivariate Gaussian."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from fnlib.circuits._data.inference import EncodedRows
from fnlib.circuits._data.numeric_columns import Histogram, fit_softness
from fnlib.circuits._nodes.gaussian import Gaussian
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian
from fnlib.circuits._nodes.warped_gaussian import WarpedGaussian

type Groups = list[tuple[int, ...]]

_MIN_CORRELATION = 0.25
_MAX_GROUPED_COLUMN_COUNT = 256
# A node factorizes its covariances once per pattern of missing values, in cubic time.
_MAX_GROUP_SIZE, _MAX_INCOMPLETE_GROUP_SIZE, _MAX_PATTERN_COUNT = 32, 10, 32
# Each group, and each warped column outside a group, takes several seconds to compile.
_MAX_SEPARATE_WARP_COUNT = 2


def group_numeric_columns(
    families: Sequence[Input],
    requested: Sequence[Input | None],
    rows: EncodedRows,
    min_correlation: float = _MIN_CORRELATION,
) -> Groups:
    """Return the groups of at least two columns, by single linkage on their correlations.

    A column with a `requested` family is grouped only if that family is multivariate.
    """
    forced = tuple(v for v, family in enumerate(requested) if family and family.is_multivariate)
    columns = [
        variable
        for variable, family in enumerate(families)
        if isinstance(family, Gaussian | WarpedGaussian) and requested[variable] is None
    ]
    groups: Groups = [(variable,) for variable in columns]
    if 1 < len(columns) <= _MAX_GROUPED_COLUMN_COUNT:
        is_complete = count_patterns(families, rows[:512], columns) <= _MAX_PATTERN_COUNT
        max_size = _MAX_GROUP_SIZE if is_complete else _MAX_INCOMPLETE_GROUP_SIZE
        strength = _compute_dependence(rows[:, columns].astype(float))
        membership: dict[int, tuple[int, ...]] = {variable: (variable,) for variable in columns}
        for i, j in sorted(
            itertools.combinations(range(len(columns)), 2), key=lambda p: -strength[p]
        ):
            left, right = membership[columns[i]], membership[columns[j]]
            if (
                strength[i, j] >= min_correlation
                and left != right
                and len(left + right) <= max_size
            ):
                membership.update(dict.fromkeys(left + right, tuple(sorted(left + right))))
        groups = sorted(set(membership.values()), key=lambda group: (-len(group), group))
        warped = [g for g in groups if any(isinstance(families[v], WarpedGaussian) for v in g)]
        if len(warped) > _MAX_SEPARATE_WARP_COUNT:
            groups = _pack_groups(groups, min(max_size, 16))
    elif len(columns) > 1:
        warped: Groups = [
            group for group in groups if isinstance(families[group[0]], WarpedGaussian)
        ]
        groups = _pack_groups(warped, 16)
    return [group for group in (forced, *groups) if len(group) > 1]


def create_group_inputs(
    families: Sequence[Input], groups: Groups, rows: EncodedRows | None = None
) -> list[Input]:
    """Return the `inputs` of `build` that join `groups`. With `rows`, their warps are linear."""
    inputs = list(families)
    for variable in itertools.chain.from_iterable(groups):
        family = families[variable]
        if rows is not None and isinstance(family, WarpedGaussian) and family.softness:
            values = rows[:, variable][_is_continuous(family, rows[:, variable])].astype(float)
            body = Histogram(*np.unique(values, return_counts=True))
            family = fit_softness(family, body, is_linear=True) if len(body.values) > 1 else family
        inputs[variable] = MultivariateGaussian([family])
    return inputs


def count_patterns(families: Sequence[Input], rows: EncodedRows, columns: Sequence[int]) -> int:
    """Return the number of distinct sets of `columns` that are missing or at a point mass."""
    masks = np.stack([_is_continuous(families[v], rows[:, v]) for v in columns], 1)
    return len(np.unique(masks, axis=0))


def _is_continuous(family: Input, column: np.ndarray) -> np.ndarray:
    points = np.array(getattr(family, "point_masses", ()), column.dtype)
    return ~np.isnan(column) & ~np.isin(column, points)


def _compute_dependence(x: Float[np.ndarray, "row column"]) -> Float[np.ndarray, "column column"]:
    """Return the largest of the absolute linear, rank and partial correlations of each pair."""

    def compute_correlation(x: np.ndarray) -> np.ndarray:
        x = np.ma.masked_invalid(x)
        centered = (x - x.mean(0)).filled(0)
        centered /= np.maximum(np.linalg.norm(centered, axis=0), np.finfo(float).tiny)
        return centered.T @ centered

    ranks = np.stack([np.searchsorted(np.sort(column), column) for column in x.T], 1)
    correlations = [
        compute_correlation(x),
        compute_correlation(np.where(np.isnan(x), np.nan, ranks)),
    ]
    complete = x[~np.isnan(x).any(1)]
    if len(complete) > 20 * x.shape[1]:
        precision = np.linalg.inv(compute_correlation(complete) + 1e-10 * np.eye(x.shape[1]))
        correlations.append(precision / np.sqrt(np.outer(*[np.diag(precision)] * 2)))
    return np.abs(correlations).max(0)


def _pack_groups(groups: Groups, max_size: int) -> Groups:
    packed: Groups = []
    for group in groups:
        if packed and len(packed[-1] + group) <= max_size:
            packed[-1] += group
        else:
            packed.append(group)
    return packed
