"""The operators that AOTAutograd rewrites in terms of others."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnlib_torch import _torch_internals
from fnlib_torch.backend.lowerings import LOWERINGS

aten: Any = torch.ops.aten

_MEAN_REDUCTION = 1

_NOT_DECOMPOSED = {
    # The decompositions give different values from eager.
    aten.bernoulli,
    aten.linspace,
    aten.logspace,
    # The decompositions return a value for inputs that eager rejects.
    aten.binary_cross_entropy,
    aten.max_unpool2d,
    aten.max_unpool3d,
}


@functools.cache
def get_decompositions() -> dict[Any, Callable[..., Any]]:
    """Return the decompositions to core ATen of the operators that have no lowering."""
    # The dispatcher decomposes composite operators whether or not they are listed.
    table = _torch_internals.get_core_decompositions([aten.var, aten.var_mean])
    table[aten.native_dropout.default] = _decompose_dropout
    for op in (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default):
        table[op] = _decompose_nll_loss_backward
    return {
        op: decomposition
        for op, decomposition in table.items()
        if op not in LOWERINGS and getattr(op, "overloadpacket", op) not in _NOT_DECOMPOSED
    }


def _decompose_nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """Select the targets' gradients. Torch's decomposition multiplies infinite weights by zero."""
    class_axis = min(1, x.ndim - 1)
    class_shape = [-1, *[1] * (x.ndim - 1 - class_axis)]
    target = target.flatten()[:1] if x.ndim == 1 else target.unsqueeze(class_axis)
    grad = grad.unsqueeze(class_axis) if 0 < grad.ndim < x.ndim else grad
    if reduction == _MEAN_REDUCTION:
        grad = grad / total_weight
    if weight is not None:
        grad = grad * weight.reshape(class_shape)
    classes = torch.arange(x.shape[class_axis], device=x.device).reshape(class_shape)
    target = target.long()
    return torch.where((classes == target) & (target != ignore_index), -grad, 0).contiguous()


def _decompose_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """Draw eager's mask without reading `x`, so that the multiplication can be fused."""
    if train is not False and p == 1:
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    if not x.is_cpu or train is False or not 0 < p < 1:
        return NotImplemented  # On CUDA, only torch's fused kernel draws the same mask.
    order = x.dim_order()  # Eager draws in memory order.
    template = x.new_empty([x.shape[axis] for axis in order], dtype=torch.bool)
    mask = aten.bernoulli.p(template, 1 - p).permute([order.index(axis) for axis in range(x.ndim)])
    return x * mask * (1 / (1 - p)), mask
