"""PyTorch adapters for fnlib."""

import importlib
from typing import TYPE_CHECKING, Any

from fnlib_torch._bridge.devices import share_gpu
from fnlib_torch._openfold.chunk_layer import chunk_layer
from fnlib_torch._openfold.tuner import ChunkSizeTuner

if TYPE_CHECKING:
    from fnlib_torch._interpolate import interpolate
    from fnlib_torch._openfold.accelerate import AccelerationReport, accelerate, report_acceleration
    from fnlib_torch._wrappers.circuit import Circuit
    from fnlib_torch._wrappers.conversion import to_torch
    from fnlib_torch._wrappers.layers import (
        AttentionPairBias,
        OuterProductMean,
        PairBlock,
        PairformerBlock,
        PairformerStack,
        Transition,
        TriangleAttention,
        TriangleMultiplication,
    )
    from fnlib_torch._wrappers.module import Module
    from fnlib_torch.backend import explain

__all__ = [
    "AccelerationReport",
    "AttentionPairBias",
    "ChunkSizeTuner",
    "Circuit",
    "Module",
    "OuterProductMean",
    "PairBlock",
    "PairformerBlock",
    "PairformerStack",
    "Transition",
    "TriangleAttention",
    "TriangleMultiplication",
    "accelerate",
    "chunk_layer",
    "explain",
    "interpolate",
    "report_acceleration",
    "share_gpu",
    "to_torch",
]

# Imported on first access, because some take seconds. Other names are in `_wrappers.layers`.
_LAZY_MODULES = {
    "AccelerationReport": "_openfold.accelerate",
    "Circuit": "_wrappers.circuit",
    "Module": "_wrappers.module",
    "accelerate": "_openfold.accelerate",
    "explain": "backend",
    "interpolate": "_interpolate",
    "report_acceleration": "_openfold.accelerate",
    "to_torch": "_wrappers.conversion",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_LAZY_MODULES.get(name, '_wrappers.layers')}")
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return __all__
