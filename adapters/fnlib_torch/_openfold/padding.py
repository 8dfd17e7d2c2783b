"""Pad sequence lengths to a few buckets, so that many lengths share one executable."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MASK_PADDING = -1  # fnlib's layers ignore such positions even in fully masked rows.
_MAX_UNPADDED_LENGTH = 8


def get_bucket(length: int, buckets: Sequence[int] | None) -> int:
    """Return the smallest of the ascending `buckets` that fits `length`, or else `length`.

    The default buckets are four per doubling up to 256, and eight per doubling above.
    """
    if torch.compiler.is_compiling() or length <= _MAX_UNPADDED_LENGTH:
        return length
    if buckets is not None:
        return next((bucket for bucket in buckets if bucket >= length), length)
    step = max(8, 2 ** (length - 1).bit_length() // (8 if length <= 256 else 16))
    return length + -length % step


def pad_activations(x: Tensor, lengths: Sequence[int]) -> Tensor:
    """Pad the axes of `x` that precede its channel axis with zeros, to `lengths`."""
    return _pad_trailing_axes(x, [*lengths, x.shape[-1]], 0)


def pad_mask(mask: Tensor | None, x: Tensor, lengths: Sequence[int]) -> Tensor:
    """Return the mask for `pad_activations(x, lengths)`. None means that all of `x` is valid."""
    mask = x.new_ones(()) if mask is None else mask.to(x.dtype)
    return _pad_trailing_axes(mask.expand(x.shape[:-1]), lengths, _MASK_PADDING)


def crop_activations(x: Tensor, lengths: Sequence[int]) -> Tensor:
    """Undo `pad_activations`, given the original `lengths`."""
    return x[(..., *[slice(length) for length in lengths], slice(None))].contiguous()


def _pad_trailing_axes(x: Tensor, lengths: Sequence[int], value: int) -> Tensor:
    padding = [n for i in range(1, len(lengths) + 1) for n in (0, lengths[-i] - x.shape[-i])]
    return torch.nn.functional.pad(x, padding, value=value) if any(padding) else x
