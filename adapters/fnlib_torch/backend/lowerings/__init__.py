"""ATen operators implemented in JAX, one family per module. Importing this fills `LOWERINGS`."""

from fnlib_torch.backend.lowerings import (  # noqa: F401
    _activations,
    _attention,
    _convolution,
    _creation,
    _elementwise,
    _fourier,
    _gathers,
    _normalization,
    _pooling,
    _products,
    _reductions,
    _scatters,
    _shapes,
    _sorting,
    _upsampling,
)
from fnlib_torch.backend.lowerings._arithmetic import get_compute_dtype, get_tf32_settings
from fnlib_torch.backend.lowerings._table import (
    LOWERINGS,
    Lowering,
    collect_assumptions,
    get_overload,
    get_overloads,
)

__all__ = [
    "LOWERINGS",
    "Lowering",
    "collect_assumptions",
    "get_compute_dtype",
    "get_overload",
    "get_overloads",
    "get_tf32_settings",
]
