"""Run a product of a few rows and a large matrix on all of torch's threads.

Such products dominate a decoding step, and are limited by memory bandwidth. On some processors MKL
runs them on one thread, which cannot saturate it. A batched product over slices of the matrix
uses one thread for each slice, and copies nothing.
"""

import functools
import math

import torch
from jaxtyping import Float
from torch import Tensor

from fnlib.tuning import Choice, default_tuner, measure
from fnlib_torch import _torch_internals
from fnlib_torch.backend._calls import OperatorCall

_MAX_ROWS = 8
_MIN_SPEEDUP = 1.15
_ROUND_COUNT, _SECONDS_PER_MEASUREMENT = 3, 0.002


def can_split_product(call: OperatorCall) -> bool:
    """Return whether `SplitProduct` implements `call`."""
    is_plain = call.op == torch.ops.aten.mm.default or (
        call.op == torch.ops.aten.addmm.default and call.kwargs == {"beta": 1, "alpha": 1}
    )
    has_one_dtype = {x.dtype.name for x in call.inputs} in ({"float32"}, {"float64"})
    return is_plain and has_one_dtype and call.result.shape[0] <= _MAX_ROWS


class SplitProduct:
    """Computes `mm` or `addmm`, in slices if that is faster on the first call's arguments."""

    def __init__(self, call: OperatorCall) -> None:
        self._call = call
        self._slice_count: int | None = None

    def run(self, *tensors: Tensor) -> Tensor:
        if self._slice_count is None:
            key = (
                "torch.compile product",
                repr(self._call),
                torch.__version__,
                torch.get_num_threads(),
            )
            with _torch_internals.disable_dispatch_modes():
                choice = default_tuner.choose(key, lambda: self._select_slice_count(tensors))
            self._slice_count = int(choice.value)
        return self._compute_product(self._slice_count, *tensors)

    def _compute_product(self, slice_count: int, *tensors: Tensor) -> Tensor:
        if slice_count == 1:
            return self._call.op(*tensors)
        *bias, rows, matrix = tensors
        product = _multiply_slices(rows, matrix, slice_count)
        return product.add_(*bias) if bias else product

    def _select_slice_count(self, tensors: tuple[Tensor, ...]) -> Choice:
        slice_count = min(*tensors[-1].shape, torch.get_num_threads())
        seconds = dict.fromkeys((1, slice_count), math.inf)
        for count in [*seconds] * _ROUND_COUNT:
            run = functools.partial(self._compute_product, count, *tensors)
            seconds[count] = min(seconds[count], measure(run, _SECONDS_PER_MEASUREMENT))
        timings = ", ".join(f"{count}: {value * 1e3:.3g} ms" for count, value in seconds.items())
        is_faster = seconds[slice_count] * _MIN_SPEEDUP < seconds[1]
        return Choice(slice_count if is_faster else 1, f"timed ({timings})")


def _multiply_slices(
    rows: Float[Tensor, "m k"], matrix: Float[Tensor, "k n"], slice_count: int
) -> Float[Tensor, "m n"]:
    """Split the outer axis of `matrix` in memory, so that each thread reads one contiguous part."""
    axis = int(matrix.stride(0) < matrix.stride(1))
    stop = matrix.shape[axis] - matrix.shape[axis] % slice_count
    slices = matrix.narrow(axis, 0, stop).unflatten(axis, (slice_count, -1)).movedim(axis, 0)
    if axis == 0:
        row_slices = rows[:, :stop].unflatten(1, (slice_count, -1)).transpose(0, 1)
        product = torch.bmm(row_slices, slices).sum(0)
        return product if stop == len(matrix) else product.addmm_(rows[:, stop:], matrix[stop:])
    products = torch.bmm(rows.expand(slice_count, -1, -1), slices)
    return torch.cat([*products, rows @ matrix[:, stop:]], 1)
