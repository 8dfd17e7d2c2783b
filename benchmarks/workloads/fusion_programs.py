"""Fragments of real models, each written once for JAX and torch.

`xp` is `jax.numpy` or `torch`. The helpers at the top cover the few differences between them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class BenchmarkProgram:
    name: str
    fn: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    first_dtype: str = "float32"

    def create_inputs(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        first, *others = (rng.standard_normal(shape, np.float32) for shape in self.shapes)
        if self.first_dtype != "float32":
            first = rng.integers(0, 128, first.shape).astype(self.first_dtype)
        return [first, *others]


PROGRAMS: list[BenchmarkProgram] = []


def register_program(
    *shapes: tuple[int, ...], first_dtype: str = "float32"
) -> Callable[[Any], Any]:
    def add_program(fn: Any) -> Any:
        PROGRAMS.append(BenchmarkProgram(fn.__name__, fn, shapes, first_dtype))
        return fn

    return add_program


def is_tensor(x: Any) -> bool:
    return hasattr(x, "permute")


def permute_axes(x: Any, *axes: int) -> Any:
    return x.permute(axes) if is_tensor(x) else x.transpose(axes)


def apply_activation(name: str, x: Any) -> Any:
    """Apply the framework's own `softmax` or `log_softmax` along the last axis."""
    if is_tensor(x):
        return getattr(x, name)(-1)
    import jax

    return getattr(jax.nn, name)(x)


def compute_rotary_angles(xp: Any, x: Any) -> Any:
    length, width = x.shape[-2:]
    options = {"dtype": xp.float32, "device": x.device if is_tensor(x) else None}
    frequencies = 10000 ** (-xp.arange(width // 2, **options) * 2 / width)
    return xp.arange(length, **options)[:, None] * frequencies


@register_program((4, 3, 250, 250), (250,), (750000,))
def flat_sum(xp: Any, x: Any, w: Any, flat: Any) -> Any:
    """A flat buffer added to a factored one, as in a decomposed bicubic resize."""
    return (x * w).reshape(-1) + flat


@register_program((8, 12, 197, 64), (768,))
def merge_heads(xp: Any, x: Any, scale: Any) -> Any:
    """ViT: heads merged, then a layer scale."""
    return permute_axes(x, 0, 2, 1, 3).reshape(8, 197, 768) * scale


@register_program((4, 3, 250, 250), (250,))
def sine_gate(xp: Any, x: Any, w: Any) -> Any:
    """A sine window along one axis."""
    return x * xp.sin(w)


@register_program((4, 16, 512, 64))
def rotary_halves(xp: Any, x: Any) -> Any:
    """Llama's rotary embedding."""
    angles = xp.concatenate([compute_rotary_angles(xp, x)] * 2, -1)
    return x * xp.cos(angles) + xp.concatenate([-x[..., 32:], x[..., :32]], -1) * xp.sin(angles)


@register_program((32, 64, 28, 28), (64,))
def scale_relu_flatten(xp: Any, x: Any, scale: Any) -> Any:
    """The end of a convolutional trunk."""
    return xp.clip(x * scale[:, None, None], min=0).reshape(32, -1)


@register_program((4, 16, 512, 64), (512, 32), (512, 32))
def rotary_pairs(xp: Any, x: Any, cos: Any, sin: Any) -> Any:
    """GPT-J's rotary embedding, from tables."""
    even, odd = x[..., ::2], x[..., 1::2]
    return xp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


@register_program((16, 256, 512))
def positional_encoding(xp: Any, tokens: Any) -> Any:
    """The Transformer's sinusoids, added to the embeddings."""
    angles = compute_rotary_angles(xp, tokens)
    return tokens * math.sqrt(512) + xp.concatenate([xp.sin(angles), xp.cos(angles)], -1)


@register_program((8, 224, 224, 3), (3,), (3,), first_dtype="uint8")
def normalize_pixels(xp: Any, image: Any, mean: Any, std: Any) -> Any:
    """MLP input: channels-last bytes, normalized and flattened."""
    return ((image / 255 - mean) / std).reshape(8, -1)


@register_program((1, 64, 128, 128), (64,))
def pixel_shuffle(xp: Any, x: Any, bias: Any) -> Any:
    """ESPCN: a convolution's bias, then depth to space."""
    x = (x + bias[:, None, None]).reshape(1, 16, 2, 2, 128, 128)
    return permute_axes(x, 0, 1, 4, 2, 5, 3).reshape(1, 16, 256, 256)


@register_program((256, 49, 96), (4, 3136, 96), (96,))
def window_reverse(xp: Any, windows: Any, residual: Any, scale: Any) -> Any:
    """Swin: windows merged into an image and added to the residual stream."""
    x = permute_axes(windows.reshape(4, 8, 8, 7, 7, 96), 0, 1, 3, 2, 4, 5)
    return residual + scale * x.reshape(4, 3136, 96)


@register_program((1024, 2048), (1024, 64), (1024, 64), first_dtype="int8")
def dequantize(xp: Any, weights: Any, scale: Any, zero: Any) -> Any:
    """GPTQ: weights in groups of 32."""
    groups = weights.reshape(1024, 64, 32)
    return ((groups - zero[..., None]) * scale[..., None]).reshape(1024, 2048)


@register_program((32, 4, 64, 64), (32, 4, 64, 64), (32,))
def diffusion_noise(xp: Any, x: Any, noise: Any, time: Any) -> Any:
    """A diffusion model's forward process, on the cosine schedule."""
    angle = time[:, None, None, None] * (math.pi / 2)
    return xp.cos(angle) * x + xp.sin(angle) * noise


@register_program((16, 1024, 16), (16, 16), (16, 16))
def unpatchify(xp: Any, x: Any, scale: Any, shift: Any) -> Any:
    """DiT: modulated patches, laid out as an image."""
    x = (x * (1 + scale[:, None]) + shift[:, None]).reshape(16, 32, 32, 2, 2, 4)
    return permute_axes(x, 0, 5, 1, 3, 2, 4).reshape(16, 4, 64, 64)


@register_program((4, 32, 32, 256), (256,), (256,))
def group_norm(xp: Any, x: Any, scale: Any, shift: Any) -> Any:
    """A U-Net's group normalization, channels-last."""
    groups = x.reshape(4, 1024, 32, 8)
    centered = groups - groups.mean((1, 3))[:, None, :, None]
    variance = (centered * centered).mean((1, 3))[:, None, :, None]
    return (centered / xp.sqrt(variance + 1e-5)).reshape(x.shape) * scale + shift


@register_program((4, 256, 256), (256, 512), (512,))
def rotary_projection(xp: Any, tokens: Any, weights: Any, bias: Any) -> Any:
    """A query projection, split into heads and rotated."""
    x = permute_axes((tokens @ weights + bias).reshape(4, 256, 8, 64), 0, 2, 1, 3)
    angles = compute_rotary_angles(xp, x)
    cos, sin, first, second = xp.cos(angles), xp.sin(angles), x[..., :32], x[..., 32:]
    return xp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


@register_program((2048, 768), (768,), (768,))
def layer_norm(xp: Any, x: Any, scale: Any, shift: Any) -> Any:
    """BERT's layer normalization."""
    centered = x - x.mean(-1)[:, None]
    return centered / xp.sqrt((centered * centered).mean(-1)[:, None] + 1e-5) * scale + shift


@register_program((512, 2048), (512, 2048), (2048,))
def residual_rms_norm(xp: Any, x: Any, residual: Any, scale: Any) -> Any:
    """Llama: a residual addition, then RMS normalization. Both are returned."""
    x = x + residual
    return x, x * ((x * x).mean(-1)[:, None] + 1e-6) ** -0.5 * scale


@register_program((16, 64, 32, 32), (64, 1, 1), (64, 1, 1))
def batch_norm_relu(xp: Any, x: Any, scale: Any, shift: Any) -> Any:
    """ResNet in training: batch normalization with batch statistics, then ReLU."""
    centered = x - x.mean((0, 2, 3))[:, None, None]
    variance = (centered * centered).mean((0, 2, 3))[:, None, None]
    return xp.clip(centered / xp.sqrt(variance + 1e-5) * scale + shift, min=0)


@register_program((4, 28, 28, 384), (384,), (384,))
def global_response_norm(xp: Any, x: Any, scale: Any, shift: Any) -> Any:
    """ConvNeXt V2's global response normalization."""
    norms = xp.sqrt((x * x).sum((1, 2)))[:, None, None]
    return scale * (x * (norms / (norms.mean(-1)[..., None] + 1e-6))) + shift + x


@register_program((24, 256, 256), (256, 256))
def masked_softmax(xp: Any, scores: Any, mask: Any) -> Any:
    """Attention weights from scaled scores and a mask."""
    return apply_activation("softmax", xp.where(mask > 0, scores / 8, -1e9))


@register_program((32, 32000))
def softcap_log_softmax(xp: Any, logits: Any) -> Any:
    """Gemma 2: capped logits, as log-probabilities."""
    return apply_activation("log_softmax", 30 * xp.tanh(logits / 30))


@register_program((1024, 1000), (1024, 1000))
def soft_cross_entropy(xp: Any, logits: Any, targets: Any) -> Any:
    """Cross-entropy with dense targets, as after mixup."""
    return -(xp.abs(targets) * apply_activation("log_softmax", logits)).sum(-1).mean()


@register_program((128, 8192), (128, 8192))
def distillation_loss(xp: Any, student: Any, teacher: Any) -> Any:
    """The KL divergence between two softened distributions."""
    log_q, log_p = (apply_activation("log_softmax", x / 2) for x in (student, teacher))
    return (xp.exp(log_p) * (log_p - log_q)).sum(-1).mean()


@register_program((1024, 1024), (1024, 1024))
def huber_loss(xp: Any, prediction: Any, target: Any) -> Any:
    """The smooth L1 loss of object detectors."""
    error = xp.abs(prediction - target)
    return xp.where(error < 1, 0.5 * error * error, error - 0.5).mean()


@register_program(*[(1024, 1024)] * 4)
def adam_update(xp: Any, weights: Any, grad: Any, momentum: Any, variance: Any) -> Any:
    """Adam: three sibling outputs that read the same gradient."""
    momentum = 0.9 * momentum + 0.1 * grad
    variance = 0.999 * xp.abs(variance) + 0.001 * grad * grad
    return weights - 1e-3 * momentum / (xp.sqrt(variance) + 1e-8), momentum, variance


@register_program(*[(1024, 1024)] * 2)
def lars_update(xp: Any, weights: Any, grad: Any) -> Any:
    """LARS: a step that is scaled by the ratio of two norms."""
    update = grad + 1e-4 * weights
    trust_ratio = xp.sqrt((weights * weights).sum()) / xp.sqrt((update * update).sum())
    return weights - 0.1 * trust_ratio * update
