"""Replace `interpolate` with a custom operator, so that it can be lowered to `resize`.

Torch decomposes `interpolate` into dozens of gathers while tracing, before a backend can intervene.
The custom operator survives tracing, and calls torch's own kernel when it runs in torch.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fnlib_torch import _torch_internals

_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic")
_SETTINGS = "float[]? scales, str mode, bool align_corners, bool antialias"
_SCHEMA = f"(Tensor x, SymInt[] size, {_SETTINGS}) -> Tensor"


@functools.cache
def create_interpolate(dtype: torch.dtype) -> Any:
    """Return the replacement for a call of `interpolate` whose result has `dtype`."""

    def interpolate(
        input: Tensor,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> Tensor:
        target = scale_factor if size is None else size
        values = list(target) if isinstance(target, Sequence) else [target] * (input.ndim - 2)
        if (
            type(input) in (Tensor, torch.nn.Parameter)  # The graph is run, not traced.
            or mode not in _MODES
            or _torch_internals.is_differentiating_by_transform()
            or any(isinstance(value, Tensor) for value in values)
        ):
            settings = mode, align_corners, recompute_scale_factor, antialias
            return functional.interpolate(input, size, scale_factor, *settings)
        scales = None
        if size is None:
            scales = list(map(float, values))
            values = [torch.sym_int(n * s) for n, s in zip(input.shape[2:], scales, strict=True)]
        scales = None if recompute_scale_factor else scales
        return _upsample_forward(
            input.to(dtype), values, scales, mode, bool(align_corners), antialias
        )

    return interpolate


@torch.library.custom_op("fnlib::upsample", mutates_args=(), schema=_SCHEMA)
def _upsample_forward(
    x: Tensor, size: Any, scales: Any, mode: str, align_corners: bool, antialias: bool
) -> Tensor:
    settings = mode, align_corners or None, None, antialias
    y = functional.interpolate(x, None if scales else size, scales, *settings)
    return y.contiguous(memory_format=_torch_internals.suggest_memory_format(x))


@torch.library.custom_op("fnlib::upsample_backward", mutates_args=(), schema=_SCHEMA)
def _upsample_backward(
    grad: Tensor, size: Any, scales: Any, mode: str, align_corners: bool, antialias: bool
) -> Tensor:
    name = f"upsample_{mode.replace('-', '_')}{len(size)}d{'_aa' * antialias}_backward"
    kernel = getattr(torch.ops.aten, f"_{name}" if antialias or "exact" in mode else name)
    corners = [] if mode.startswith("nearest") else [align_corners]
    result = kernel(grad, grad.shape[2:], [*grad.shape[:2], *size], *corners, *(scales or ()))
    return result.contiguous(memory_format=_torch_internals.suggest_memory_format(grad))


def _allocate_result(x: Tensor, size: Any, *_: Any) -> Tensor:
    layout = _torch_internals.suggest_memory_format(x)
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=layout)


def _save_settings(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.input_size, ctx.settings = inputs[0].shape[2:], inputs[2:]


def _compute_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _upsample_backward(grad, ctx.input_size, *ctx.settings), *[None] * 5


_upsample_forward.register_fake(_allocate_result)
_upsample_backward.register_fake(_allocate_result)
_upsample_forward.register_autograd(_compute_gradient, setup_context=_save_settings)
