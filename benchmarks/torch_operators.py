"""Single operators in XLA beside torch's kernels, which determines the speed fallbacks.

Each metric is torch's time over XLA's, from short turns in one process.
"""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.harness import Case, Implementation, Options, Run

IMAGES, TOKENS, ROWS = (4, 64, 56, 56), (8, 128, 768), (256, 4096)


def create_operators() -> dict[str, tuple[Any, ...]]:
    """Return, by name, a function and the shapes of its arguments."""
    import torch
    from torch.nn import functional as F

    def create_upsampler(
        mode: str, channels_last: bool = False, **settings: Any
    ) -> Callable[[Any], Any]:
        layout = (lambda x: x.permute(0, 3, 1, 2)) if channels_last else (lambda x: x)
        return lambda x: F.interpolate(layout(x), scale_factor=2, mode=mode, **settings)

    def create_row_indices(x: Any) -> Any:
        return (torch.arange(4096, device=x.device) * 7) % len(x)

    attention = F.scaled_dot_product_attention
    return {
        "conv3x3": (lambda x, w: F.conv2d(x, w, padding=1), IMAGES, (64, 64, 3, 3)),
        "conv1x1": (F.conv2d, IMAGES, (64, 64, 1, 1)),
        "depthwise": (lambda x, w: F.conv2d(x, w, groups=64), IMAGES, (64, 1, 3, 3)),
        "mm": (torch.mm, (512, 768), (768, 768)),
        "mm_bfloat16": (lambda x, y: x.bfloat16() @ y.bfloat16(), (512, 768), (768, 768)),
        "mm_float64": (lambda x, y: x.double() @ y.double(), (512, 768), (768, 768)),
        "attention128": (attention, *[(4, 12, 128, 64)] * 3),
        "attention512": (attention, *[(1, 12, 512, 64)] * 3),
        "softmax": (lambda x: x.softmax(-1), ROWS),
        "layer_norm": (lambda x, w: F.layer_norm(x, (768,), w, w), TOKENS, (768,)),
        "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, w, True), IMAGES, (64,)),
        "group_norm": (lambda x, w: F.group_norm(x, 8, w, w), IMAGES, (64,)),
        "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES),
        "avg_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1), IMAGES),
        "adaptive_pool": (lambda x: F.adaptive_avg_pool2d(x, 6), IMAGES),
        "reflection_pad": (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), IMAGES),
        "unfold": (lambda x: F.unfold(x, 3), (1, *IMAGES[1:])),
        "nearest": (create_upsampler("nearest"), IMAGES),
        "bilinear": (create_upsampler("bilinear"), IMAGES),
        "bilinear_channels_last": (
            create_upsampler("bilinear", channels_last=True),
            (4, 56, 56, 64),
        ),
        "sort": (lambda x: x.sort()[0], (32, 4096)),
        "topk": (lambda x: x.topk(8)[0], (32, 4096)),
        "cumsum": (lambda x: x.cumsum(-1), ROWS),
        "max_dim": (lambda x: x.max(-1)[0], ROWS),
        "embedding": (lambda x: F.embedding(create_row_indices(x), x), (8192, 256)),
        "scatter_add": (lambda x: x.scatter_add(0, create_row_indices(x).expand(256, -1), x), ROWS),
        "fft": (lambda x: torch.fft.irfft(torch.fft.rfft(x)), ROWS),
        "cdist": (lambda x, y: torch.cdist(x, y, 1), (512, 64), (512, 64)),
    }


def measure_ratios(device: str, training: bool) -> dict[str, float]:
    import torch

    from benchmarks.harness.arrays import block_until_ready
    from fnlib.tuning import measure

    def measure_seconds(fn: Any, args: Any) -> float:
        def run_step() -> Any:
            y = fn(*args)
            return block_until_ready(torch.autograd.grad(y, args, y.detach()) if training else y)

        run_step()
        return measure(run_step, 0.015, runs=2)

    ratios = {}
    for name, (fn, *shapes) in create_operators().items():
        torch.compiler.reset()
        args = [torch.randn(shape, device=device, requires_grad=training) for shape in shapes]
        compiled = torch.compile(fn, backend="fnlib", options={"speed_fallbacks": False})
        ratios[name] = statistics.median(
            measure_seconds(fn, args) / measure_seconds(compiled, args) for _ in range(3)
        )
    return ratios


def create_cases(options: Options) -> Iterator[Case]:
    def setup(training: bool) -> Run:
        return Run(lambda: 0, metrics=functools.partial(measure_ratios, options.device, training))

    for name, training in ("forward", False), ("forward and backward", True):
        yield Case(name, Implementation("fnlib", functools.partial(setup, training), ["torch"]))
