"""Read and write a range of rows of a batch that spans several axes, without flattening it."""

import itertools
import math
from collections.abc import Iterator

import torch


def merge_batch_axes(x: torch.Tensor, batch_ndim: int) -> tuple[torch.Tensor, int]:
    """Return a view with one batch axis if the strides allow it, or else `x`, and its rank."""
    axes = [axis for axis in zip(x.shape[:batch_ndim], x.stride(), strict=False) if axis[0] != 1]
    is_mergeable = all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(axes))
    if is_mergeable or x.numel() == 0:
        return x.view(math.prod(x.shape[:batch_ndim]), *x.shape[batch_ndim:]), 1
    return x, batch_ndim


def read_rows(x: torch.Tensor, batch_ndim: int, start: int, stop: int) -> torch.Tensor:
    """Return `x.flatten(0, batch_ndim - 1)[start:stop]`, copying at most those rows."""
    if batch_ndim == 1:
        return x[start:stop]
    views = [view.flatten(0, ndim - 1) for view, ndim in _iterate_views(x, batch_ndim, start, stop)]
    if len(views) > 1:
        return torch.cat(views)
    # Layers may rely on the contiguous copy that flattening makes. A broadcast row stays a view.
    return views[0] if views[0].stride(0) == 0 else views[0].contiguous()


def write_rows(x: torch.Tensor, batch_ndim: int, start: int, rows: torch.Tensor, add: bool) -> None:
    """Store `rows` in the flattened batch of `x` at offset `start`, or add them to it."""
    for view, ndim in _iterate_views(x, batch_ndim, start, start + len(rows)):
        row_count = math.prod(view.shape[:ndim])
        values, rows = rows[:row_count].unflatten(0, view.shape[:ndim]), rows[row_count:]
        if add:
            view.add_(values)
        else:
            view.copy_(values)


def _iterate_views(
    x: torch.Tensor, batch_ndim: int, start: int, stop: int
) -> Iterator[tuple[torch.Tensor, int]]:
    """Yield views that cover the rows in order, each with its number of batch axes."""
    if batch_ndim == 1:
        yield x[start:stop], 1
        return
    rows_per_slice = math.prod(x.shape[1:batch_ndim])
    while start < stop:
        index, offset = divmod(start, rows_per_slice)
        slice_count = 0 if offset else (stop - start) // rows_per_slice
        if slice_count > 1:
            yield x[index : index + slice_count], batch_ndim
            start += slice_count * rows_per_slice
        else:
            end = min(rows_per_slice, offset + stop - start)
            yield from _iterate_views(x[index], batch_ndim - 1, offset, end)
            start += end - offset
