"""Max pooling and average pooling."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from fnlib.kernels.resize.api import resize
from fnlib_torch.backend._specs import TensorSpec, UnsupportedError
from fnlib_torch.backend.lowerings._arithmetic import reduce_mean, repeat_per_axis, upcast
from fnlib_torch.backend.lowerings._table import FLOATS, register_lowering

# Max pooling is unrolled over the window, because XLA:CPU's `reduce_window` ignores NaNs.
_MAX_WINDOW_ELEMENTS = 64


class _PoolingWindow(NamedTuple):
    """The geometry of a pooling window along one axis."""

    input_length: int
    output_length: int
    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def pad_widths(self) -> tuple[int, int]:
        """The padding that gives `output_length` windows, for either value of `ceil_mode`."""
        extent = (self.output_length - 1) * self.stride + (self.size - 1) * self.dilation + 1
        return self.padding, max(0, extent - self.padding - self.input_length)

    def get_slice(self, offset: int) -> tuple[int, int, int]:
        """Return the start, stop and step in the padded input for one offset in the window."""
        start = offset * self.dilation
        return start, start + (self.output_length - 1) * self.stride + 1, self.stride

    def count_elements(self, include_padding: bool) -> np.ndarray:
        margin = self.padding * include_padding
        start = np.arange(self.output_length) * self.stride - self.padding
        stop = np.minimum(start + self.size, self.input_length + margin)
        return stop - np.maximum(start, -margin)


def _create_windows(
    rank: int, x: Array, shape: Sequence[int], size: Any, stride: Any, *rest: Any
) -> list[_PoolingWindow]:
    settings = (repeat_per_axis(setting, rank) for setting in (size, stride or size, *rest))
    return list(map(_PoolingWindow, x.shape[-rank:], shape[-rank:], *settings))


def _sum_windows(x: Array, windows: Sequence[_PoolingWindow]) -> Array:
    axes = [*(_PoolingWindow(n, n, 1, 1, 0, 1) for n in x.shape[: -len(windows)]), *windows]
    sizes, strides, widths = zip(*((w.size, w.stride, w.pad_widths) for w in axes), strict=True)
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, sizes, strides, widths)


def _lower_max_pool(
    rank: int, out: Sequence[TensorSpec], x: Array, *settings: Any
) -> tuple[Array, Array]:
    windows = _create_windows(rank, x, out[0].shape, *settings[:4])
    if math.prod(window.size for window in windows) > _MAX_WINDOW_ELEMENTS:
        raise UnsupportedError(f"its window has more than {_MAX_WINDOW_ELEMENTS} elements")
    widths, spatial_shape = [window.pad_widths for window in windows], x.shape[-rank:]
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - rank) + widths, constant_values=-np.inf)
    flat_indices = jnp.arange(math.prod(spatial_shape)).reshape(spatial_shape)
    flat_indices = jnp.pad(flat_indices, widths, constant_values=-1)
    batch_slices = [(0, length, 1) for length in x.shape[:-rank]]
    maximum, argmax = jnp.full(out[0].shape, -np.inf, x.dtype), jnp.full(out[0].shape, -1)
    for offsets in itertools.product(*(range(window.size) for window in windows)):
        slices = list(map(_PoolingWindow.get_slice, windows, offsets))
        value = lax.slice(padded, *zip(*batch_slices, *slices, strict=True))
        index = lax.slice(flat_indices, *zip(*slices, strict=True))
        maximum, argmax = _update_maximum(maximum, argmax, value, index)
    return maximum, argmax


@jax.jit
def _update_maximum(
    maximum: Array, argmax: Array, value: Array, index: Array
) -> tuple[Array, Array]:
    """Keep the first of equal values, and the last NaN. Padding has the index -1."""
    is_greater = (value > maximum) | jnp.isnan(value)
    argmax = jnp.where(is_greater | (argmax < 0), index, argmax)
    return jnp.where(is_greater, value, maximum), argmax


def _lower_max_pool_backward(
    rank: int, out: TensorSpec, grad: Array, x: Array, *settings: Any
) -> Array:
    plane_count = math.prod(x.shape[:-rank])
    argmax, grad = settings[-1].reshape(plane_count, -1), upcast(grad).reshape(plane_count, -1)
    result = jnp.zeros((plane_count, x.size // plane_count), grad.dtype)
    return result.at[jnp.arange(plane_count)[:, None], argmax].add(grad).reshape(x.shape)


def _lower_average_pool(rank: int, out: TensorSpec, x: Array, *settings: Any) -> Array:
    size, stride, padding, _ceil_mode, include_padding, divisor = settings
    windows, x = _create_windows(rank, x, out.shape, size, stride, padding, 1), upcast(x)
    if divisor == 0:
        raise UnsupportedError("divisor_override is 0")
    counts = (window.count_elements(include_padding) for window in windows)
    divisors = divisor or functools.reduce(np.multiply.outer, counts)
    return _sum_windows(x, windows) / np.asarray(divisors, x.dtype)


def _lower_adaptive_pool(rank: int, out: TensorSpec, x: Array, *_: Any) -> Array:
    size = out.shape[-rank:]
    if set(size) == {1}:
        return reduce_mean(upcast(x), range(x.ndim - rank, x.ndim), out.device)
    return resize(upcast(x), size, mode="area")


def _lower_by_transposition(
    pool: Any, rank: int, out: TensorSpec, grad: Array, x: Array, *settings: Any
) -> Array:
    forward_spec = out._replace(shape=grad.shape)
    _, pullback = jax.vjp(lambda x: pool(rank, forward_spec, x, *settings), upcast(x))
    return pullback(upcast(grad))[0]


for _rank in (2, 3):
    for _name, _fn in {
        "max_pool{}d_with_indices": _lower_max_pool,
        "max_pool{}d_with_indices_backward": _lower_max_pool_backward,
        "avg_pool{}d": _lower_average_pool,
        "avg_pool{}d_backward": functools.partial(_lower_by_transposition, _lower_average_pool),
        "_adaptive_avg_pool{}d": _lower_adaptive_pool,
        "_adaptive_avg_pool{}d_backward": functools.partial(
            _lower_by_transposition, _lower_adaptive_pool
        ),
    }.items():
        register_lowering(_name.format(_rank), FLOATS)(functools.partial(_fn, _rank))
