"""Restore the range check of `one_hot`, which torch before 2.13 drops while tracing."""

import torch
from torch import Tensor
from torch.nn import functional

DROPS_RANGE_CHECK = torch.__version__ < "2.13"


def encode_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Call `one_hot` on indices that have passed through a gather, which checks their range."""
    if tensor.dtype == torch.int64 and num_classes != -1:
        classes = torch.arange(num_classes, device=tensor.device)
        tensor = classes.index_select(0, tensor.flatten()).view(tensor.shape)
    return functional.one_hot(tensor, num_classes)
