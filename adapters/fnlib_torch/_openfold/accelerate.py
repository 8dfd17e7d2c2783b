"""Run an OpenFold3 model on fnlib's layers.

A module is swapped by changing its class to a subclass that overrides only `forward`. It therefore
retains its parameters, their names, its hooks and all references to it.
"""

import dataclasses
import functools
import types
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from torch import nn

from fnlib._common import check_integer, format_table
from fnlib.layers import Options
from fnlib_torch._bridge.devices import share_gpu
from fnlib_torch._openfold.chunk_layer import chunk_layer
from fnlib_torch._openfold.swapped import SwappedLayer, SwappedModule
from fnlib_torch._openfold.tuner import ChunkSizeTuner


def accelerate[Model: nn.Module](
    module: Model, *, buckets: Sequence[int] | None = None, **options: Unpack[Options]
) -> Model:
    """Swap the trunk and diffusion modules of an OpenFold3 model for fnlib's, in place.

    Call signatures, results and `state_dict` keys stay the same. Swapped modules choose their own
    chunk sizes and kernels, and ignore those of a call. The other modules get fnlib's
    `chunk_layer` and `ChunkSizeTuner`. `report_acceleration` lists both kinds.

    Args:
        module: An OpenFold3 module, or any module that contains some.
        buckets: The lengths to which tokens and MSA sequences are padded, so that similar inputs
            share an executable. `()` disables padding. By default there are four buckets per
            doubling up to 256, and eight above.
        **options: `fnlib.layers.Options` for every call of a layer.

    Returns:
        `module`.

    Raises:
        TypeError: If `module` is not an `nn.Module`, or an option is unknown.
        ValueError: If a bucket is less than 1.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}.")
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        expected = sorted({"buckets", *Options.__optional_keys__})
        raise TypeError(f"Unknown keyword arguments {unknown}: expected any of {expected}.")
    if buckets is not None:
        buckets = tuple(sorted(check_integer("Each of buckets", bucket) for bucket in buckets))
    share_gpu()

    swapped_modules, reasons = [], {}
    for name, submodule in module.named_modules():
        if (swap := _get_swaps().get(type(submodule))) is None:
            continue
        if reason := swap.get_incompatibility(submodule):
            reasons[name or type(submodule).__name__] = reason
        else:
            submodule.__class__ = swap
            swapped_modules.append(submodule)
    for submodule in swapped_modules:  # Only now do a block's submodules have their final types.
        submodule.fnlib_options, submodule.fnlib_buckets = dict(options), buckets
        submodule.record_signature()
    for submodule in module.modules():
        _install_chunking(submodule)

    if reasons:
        name, reason = list(reasons.items())[-1]
        warnings.warn(f"Skipped {len(reasons)} modules, such as {name}: {reason}.", stacklevel=2)
    elif not swapped_modules:
        warnings.warn(f"{type(module).__name__} contains no module to accelerate.", stacklevel=2)
    return module


@dataclasses.dataclass(frozen=True)
class AccelerationReport:
    """The modules of a model that run on fnlib, and those that could but do not.

    Attributes:
        swapped: The class name of each swapped module, by its name in the model.
        skipped: The reason why each other supported module runs OpenFold3's code, by its name.
    """

    swapped: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        counts = Counter(self.swapped.values())
        rows = [["swapped", class_name, str(count)] for class_name, count in counts.items()]
        rows += [["skipped", name or "(root)", reason] for name, reason in self.skipped.items()]
        return format_table(rows)


def report_acceleration(module: nn.Module) -> AccelerationReport:
    """List what `accelerate` has swapped in a model, and what it has not.

    Args:
        module: Any module.

    Returns:
        The current state, which accounts for hooks and changes made after `accelerate`.
    """
    swaps = _get_swaps()
    swapped, skipped = {}, {}
    for name, submodule in module.named_modules():
        if isinstance(submodule, SwappedModule):
            reason = submodule.get_bypass_reason()
        elif swap := swaps.get(type(submodule)):
            reason = swap.get_incompatibility(submodule) or "accelerate() was not applied to it"
        elif isinstance(submodule, tuple(swaps)):
            reason = f"{type(submodule).__name__} is a subclass, which may compute something else"
        else:
            continue
        if reason:
            skipped[name] = reason
        else:
            swapped[name] = type(submodule).__name__
    return AccelerationReport(swapped, skipped)


@functools.cache
def _get_swaps() -> dict[type, type[SwappedModule]]:
    """Return the replacement for each exact class. A replacement maps to itself."""
    from fnlib_torch._openfold import diffusion, trunk  # OpenFold3 is optional and slow to import.

    return {
        key: swap
        for swap in (*vars(trunk).values(), *vars(diffusion).values())
        if isinstance(swap, type) and issubclass(swap, SwappedModule) and len(swap.__bases__) == 2
        for key in (swap.__bases__[1], swap)
    }


def _install_chunking(module: Any) -> None:
    """Replace OpenFold3's tuner and `chunk_layer` in this module only, not in its class."""
    if _uses_chunk_layer(module):
        module._chunk = functools.partial(_call_chunk_method, module)
    tuner = getattr(module, "chunk_size_tuner", None)
    if isinstance(tuner, _BypassedTuner) or type(tuner).__module__.startswith("openfold3."):
        module.chunk_size_tuner = (
            ChunkSizeTuner() if _reads_chunk_size(module) else _BypassedTuner()
        )


def _uses_chunk_layer(module: nn.Module) -> bool:
    method = getattr(type(module), "_chunk", None)
    return isinstance(method, types.FunctionType) and method.__module__.startswith("openfold3.")


def _reads_chunk_size(module: nn.Module) -> bool:
    if isinstance(module, SwappedLayer):
        return False
    return _uses_chunk_layer(module) or any(map(_reads_chunk_size, module.children()))


def _call_chunk_method(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the module's `_chunk`, with its global `chunk_layer` bound to fnlib's."""
    method = type(module)._chunk  # ty: ignore[missing-attribute]
    namespace = method.__globals__ | {"chunk_layer": chunk_layer}
    rebound = types.FunctionType(method.__code__, namespace, None, method.__defaults__)
    return rebound(module, *args, **kwargs)


class _BypassedTuner(ChunkSizeTuner):
    """The tuner of a stack whose modules all choose their own chunk sizes."""

    def tune_chunk_size(
        self, representative_fn: Callable[..., Any], args: Sequence[Any], max_chunk_size: int
    ) -> int:
        return max_chunk_size
