"""The base class of OpenFold3 modules whose `forward` runs on fnlib's layers."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import torch
from torch import Tensor, nn

from fnlib import layers
from fnlib_torch._bridge.devices import CPU, get_jax_device
from fnlib_torch._bridge.function import JaxFunction
from fnlib_torch._openfold.padding import crop_activations, get_bucket, pad_activations, pad_mask
from fnlib_torch._torch_internals import get_children, get_parameters, has_hooks

_MIN_INF = 1e4  # With at least this `inf`, a masked key's attention weight is zero.
_LAYER_NORM_EPSILON = 1e-5
_COUNT_EPSILON = 1e-3
# From this length, one example saturates a device, and all batch sizes share its executable.
_MIN_SEQUENTIAL_LENGTH = 64
# The torch modules inside OpenFold3's modules, with the attribute names that they have there.
_TORCH_SUBMODULE_NAMES = {
    nn.Dropout: "dropout",
    nn.ModuleList: "layers",
    nn.ReLU: "1",
    nn.Sequential: "0",
    nn.SiLU: "swish",
    nn.Sigmoid: "sigmoid",
}


class SwappedModule(nn.Module):
    """The first base of a subclass of an OpenFold3 module, whose `forward` it replaces."""

    fnlib_options: dict[str, Any]
    fnlib_buckets: tuple[int, ...] | None

    def __init_subclass__(cls) -> None:
        openfold_bases = [base for base in cls.__mro__ if base.__module__.startswith("openfold3.")]
        if not openfold_bases:
            return
        original_forward = openfold_bases[0].forward  # ty: ignore[missing-attribute]
        signature = inspect.signature(original_forward)

        @functools.wraps(original_forward)
        def forward(self: SwappedModule, *args: Any, **kwargs: Any) -> Any:
            call = signature.bind(self, *args, **kwargs)
            call.apply_defaults()
            result = None if self.get_bypass_reason() else cls.forward_fast(**call.arguments)
            return original_forward(self, *args, **kwargs) if result is None else result

        cls.forward = forward

    @classmethod
    def get_incompatibility(cls, module: nn.Module) -> str | None:
        """Return why an OpenFold3 module cannot be swapped for this class, or None if it can."""
        return None

    def record_signature(self) -> None:
        """Record the state that `get_bypass_reason` compares against."""

    def get_bypass_reason(self) -> str | None:
        """Return why calls must currently run OpenFold3's `forward`, or None."""
        return None

    def forward_fast(self, *args: Any, **kwargs: Any) -> Any:
        """Return the result, or None to run OpenFold3's `forward` for this call."""
        raise NotImplementedError


class SwappedLayer(SwappedModule):
    """A swapped module that corresponds to one class of `fnlib.layers`."""

    layer_name: ClassVar[str]
    fnlib_signature: list[Any]

    @staticmethod
    def get_settings(module: Any) -> dict[str, Any]:
        """Return the arguments of the layer's constructor."""
        raise NotImplementedError

    @classmethod
    def get_incompatibility(cls, module: nn.Module) -> str | None:
        for name, submodule in module.named_modules():
            class_name = type(submodule).__name__
            if not _is_expected_submodule(name, submodule):
                return f"it contains a {class_name}, which OpenFold3 does not use there"
            epsilon = _COUNT_EPSILON if class_name == "OuterProductMean" else _LAYER_NORM_EPSILON
            if (
                getattr(submodule, "eps", epsilon) != epsilon
                or getattr(submodule, "inf", _MIN_INF) < _MIN_INF
                or getattr(submodule, "precision", None) is not None
            ):
                return f"its {class_name} has a non-default eps, inf or precision"
        shapes = tuple((name, tuple(x.shape)) for name, x in _get_weights(module).items())
        return _find_weight_mismatch(
            cls.layer_name, tuple(cls.get_settings(module).items()), shapes
        )

    def record_signature(self) -> None:
        self.fnlib_signature = _get_signature(self)

    def get_bypass_reason(self) -> str | None:
        signature = _get_signature(self)
        if any(entry[0] for entry in signature):
            return "a submodule has a hook or its own forward"
        return None if signature == self.fnlib_signature else "it was modified after accelerate()"

    def call_layer(
        self,
        tensors: Sequence[Tensor],
        masks: Sequence[Tensor],
        settings: dict[str, Any] | None = None,
        **keywords: Any,
    ) -> list[Tensor]:
        """Return `layer(*tensors, *masks, **keywords)` as a list of results."""
        options = {"precision": _get_precision(tensors[0]), **self.fnlib_options}
        return _call_layer(
            self.layer_name,
            self.get_settings(self) | (settings or {}),
            _get_weights(self),
            list(tensors),
            list(masks),
            keywords | options,
        )

    def call_padded(
        self,
        inputs: Sequence[tuple[Tensor, int]],
        masks: Sequence[tuple[Tensor | None, int]],
        settings: dict[str, Any] | None = None,
        **keywords: Any,
    ) -> list[Tensor] | None:
        """Call the layer with its lengths padded to buckets.

        Args:
            inputs: Each tensor, with the number of length axes that precede its channel axis.
            masks: Each mask, with the index of the input that it belongs to.
            settings: Overrides of `get_settings`.
            **keywords: Keyword arguments of the layer's call.

        Returns:
            The cropped results, or None if the shapes broadcast in a way that the layer does not.
        """
        batch_shapes = {x.shape[: -ndim - 1] for x, ndim in inputs}
        if len(batch_shapes) > 1 or not all(can_expand(m, inputs[i][0]) for m, i in masks):
            return None
        tensors = [_autocast_input(x) for x, _ in inputs]
        lengths = [x.shape[x.ndim - ndim - 1 : -1] for x, ndim in inputs]
        buckets = [[get_bucket(n, self.fnlib_buckets) for n in shape] for shape in lengths]
        padded_masks = [pad_mask(mask, tensors[i], buckets[i]) for mask, i in masks]
        padded = [pad_activations(x, shape) for x, shape in zip(tensors, buckets, strict=True)]

        def call_example(tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> list[Tensor]:
            return self.call_layer(tensors, masks, settings, **keywords)

        (batch_shape,) = batch_shapes
        if _should_run_sequentially(batch_shape, buckets[0]):
            results = _map_examples(call_example, padded, padded_masks, batch_shape)
        else:
            results = call_example(padded, padded_masks)
        result_lengths = self.get_result_lengths(lengths)
        return [crop_activations(x, n) for x, n in zip(results, result_lengths, strict=False)]

    @staticmethod
    def get_result_lengths(input_lengths: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
        """Return the length axes of each result. By default they are those of the inputs."""
        return input_lengths


def get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype to which autocast would lower `x`, or None if it would not."""
    if x.is_meta or x.dtype != torch.float32 or not torch.is_autocast_enabled(x.device.type):
        return None
    dtype = torch.get_autocast_dtype(x.device.type)
    return None if dtype == torch.float32 else dtype


def can_expand(mask: Tensor | None, x: Tensor) -> bool:
    """Return whether `mask` broadcasts to one entry for each vector of `x`."""
    if mask is None:
        return True
    pairs = zip(reversed(mask.shape), reversed(x.shape[:-1]), strict=False)
    return mask.ndim < x.ndim and all(n == expected or n == 1 for n, expected in pairs)


def _autocast_input(x: Tensor) -> Tensor:
    return x.to(get_autocast_dtype(x) or x.dtype)


def _get_precision(x: Tensor) -> str | None:
    """Follow torch's TF32 switch, which OpenFold3 enables for inference."""
    return "high" if x.is_cuda and _is_tf32_enabled() else None


@torch.compiler.assume_constant_result
def _is_tf32_enabled() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _should_run_sequentially(batch_shape: torch.Size, lengths: Sequence[int]) -> bool:
    if torch.compiler.is_compiling() or len(batch_shape) == 0:
        return False
    is_large = len(lengths) == 2 and min(lengths) >= _MIN_SEQUENTIAL_LENGTH
    return batch_shape.numel() == 1 or (is_large and batch_shape.numel() > 0)


def _map_examples(
    call: Any, tensors: Sequence[Tensor], masks: Sequence[Tensor], batch_shape: torch.Size
) -> list[Tensor]:
    examples = [x.flatten(0, len(batch_shape) - 1).unbind() for x in (*tensors, *masks)]
    results = [call(xs[: len(tensors)], xs[len(tensors) :]) for xs in zip(*examples, strict=True)]
    stacked = [torch.stack(xs) if len(xs) > 1 else xs[0][None] for xs in zip(*results, strict=True)]
    return [x.unflatten(0, batch_shape) for x in stacked]


def _is_expected_submodule(name: str, submodule: nn.Module) -> bool:
    return (
        isinstance(submodule, SwappedModule)
        or type(submodule).__module__.startswith("openfold3.")
        or type(submodule) is nn.Linear
        or _TORCH_SUBMODULE_NAMES.get(type(submodule)) == name.rpartition(".")[2]
    )


def _get_signature(module: nn.Module, is_root: bool = True) -> list[Any]:
    """Return what `get_incompatibility` depends on, and which submodules intercept calls."""
    attributes, children = module.__dict__, get_children(module)
    signature = [
        (
            not is_root and (has_hooks(module) or "forward" in attributes),
            type(module),
            [attributes.get(name) for name in ("eps", "inf", "precision")],
            list(children),
            list(get_parameters(module)),
        )
    ]
    for child in children.values():
        signature += _get_signature(child, is_root=False)
    return signature


def _get_weights(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return `dict(module.named_parameters(remove_duplicate=False))`, several times faster."""
    weights = {prefix + name: x for name, x in get_parameters(module).items()}
    for name, child in get_children(module).items():
        weights.update(_get_weights(child, f"{prefix}{name}."))
    return weights


def _create_layer(layer_name: str, settings: dict[str, Any], weights: dict[str, Any]) -> Any:
    layer = eqx.filter_eval_shape(getattr(layers, layer_name), **settings, key=jax.random.key(0))
    return layers.load_openfold(layer, weights)


@functools.cache
def _find_weight_mismatch(layer_name: str, settings: Any, shapes: Any) -> str | None:
    weights = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes}
    try:
        with jax.default_device(get_jax_device(CPU)):
            jax.eval_shape(functools.partial(_create_layer, layer_name, dict(settings)), weights)
    except ValueError as error:
        return str(error).removesuffix(".")
    return None


def _run_layer(
    layer_name: str, settings: Any, weights: Any, tensors: Any, masks: Any, keywords: Any
) -> list[Any]:
    layer = _create_layer(layer_name, settings, weights)
    return jax.tree.leaves(layer(*tensors, *masks, **keywords))


def _infer_layer_results(
    layer_name: str, settings: Any, weights: Any, tensors: Any, *_: Any
) -> list[Any]:
    if layer_name == "OuterProductMean":
        *batch_shape, _, n, _ = tensors[0].shape
        return [jnp.zeros((*batch_shape, n, n, settings["pair_channels"]), tensors[0].dtype)]
    return tensors if layer_name == "PairformerBlock" else tensors[:1]


# One function serves all modules, so the blocks of a stack are compiled and tuned once.
_call_layer = JaxFunction(_run_layer, _infer_layer_results)
