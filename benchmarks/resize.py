"""`resize` beside torch's `interpolate`, eager and under Inductor."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.harness import Case, Implementation, Options, Run


@dataclass(frozen=True)
class ResizeWorkload:
    shape: tuple[int, int, int, int]
    size: int
    mode: str = "bicubic"
    channels_last: bool = False
    align_corners: bool = False
    antialias: bool = False
    dtype: str = "float32"
    backward: bool = False

    def __str__(self) -> str:
        flags = ("channels_last", "align_corners", "antialias", "backward")
        labels = [self.mode, self.dtype, "x".join(map(str, self.shape)), f"to {self.size}"]
        return " ".join(labels + [flag for flag in flags if getattr(self, flag)])

    def create_arrays(self) -> list[np.ndarray]:
        """Return the image and, for a backward pass, the cotangent, both channels-first."""
        rng = np.random.default_rng(0)
        shapes = [self.shape] + [(*self.shape[:2], self.size, self.size)] * self.backward
        max_value = 256 if self.dtype == "uint8" else 1
        return [(rng.random(shape) * max_value).astype(self.dtype) for shape in shapes]

    def set_up_fnlib(self) -> Run:
        import jax

        from fnlib.layers import resize

        order = (0, 2, 3, 1) if self.channels_last else (0, 1, 2, 3)
        inputs = [
            jax.device_put(np.ascontiguousarray(x.transpose(order))) for x in self.create_arrays()
        ]
        options: dict[str, Any] = {
            "mode": self.mode,
            "align_corners": self.align_corners,
            "antialias": self.antialias,
            "axes": (1, 2) if self.channels_last else (2, 3),
        }

        def forward(x: Any) -> Any:
            return resize(x, self.size, **options)

        @jax.jit
        def forward_and_backward(x: Any, cotangent: Any) -> Any:
            y, pullback = jax.vjp(forward, x)
            return y, *pullback(cotangent)

        def to_channels_first(result: Any) -> Any:
            return jax.tree.map(lambda y: np.asarray(y).transpose(np.argsort(order)), result)

        call = forward_and_backward if self.backward else forward
        return Run(lambda: call(*inputs), to_channels_first)

    def create_peers(self, device: str) -> list[Implementation]:
        def setup(compiled: bool) -> Run:
            import torch

            return self.set_up_torch(torch.nn.functional.interpolate, device, compiled)

        eager = Implementation("torch eager", lambda: setup(False), ["torch"])
        # Inductor calls the eager kernel to antialias.
        return [eager] + [Implementation("Inductor", lambda: setup(True), ["torch"])] * (
            not self.antialias
        )

    def set_up_torch(self, interpolate: Any, device: str, compiled: bool = False) -> Run:
        import torch

        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # Copy to torch's allocator, as a model's tensors are. NumPy's arrays are less aligned.
        x, *cotangent = (
            torch.from_numpy(x).to(device).clone(memory_format=layout) for x in self.create_arrays()
        )
        x.requires_grad_(self.backward)

        def forward(x: Any) -> Any:
            return interpolate(
                x,
                self.size,
                mode=self.mode,
                align_corners=self.align_corners or None,
                antialias=self.antialias,
            )

        call = torch.compile(forward, dynamic=False) if compiled else forward

        def forward_and_backward() -> Any:
            y = call(x)
            return y, *torch.autograd.grad(y, x, cotangent)

        return Run(forward_and_backward if self.backward else lambda: call(x))


PHOTO = (1, 3, 500, 400)
BICUBIC = [
    ResizeWorkload(PHOTO, size, channels_last=last, align_corners=corners)
    for size, last, corners in itertools.product((256, 1024), (False, True), (False, True))
]
OTHER_WORKLOADS = [
    ResizeWorkload((1, 3, 32, 32), 64),
    ResizeWorkload((8, 3, 1080, 1920), 224, antialias=True),
    ResizeWorkload((8, 64, 56, 56), 112, "bilinear"),
    ResizeWorkload((8, 64, 56, 56), 112, "bilinear", channels_last=True),
    ResizeWorkload((8, 64, 56, 56), 112, "nearest"),
    ResizeWorkload((8, 64, 56, 56), 112, "nearest", channels_last=True),
    ResizeWorkload(PHOTO, 256, "nearest"),
    ResizeWorkload(PHOTO, 256, "bilinear"),
    ResizeWorkload(PHOTO, 224, "bilinear", channels_last=True, antialias=True, dtype="uint8"),
    ResizeWorkload(PHOTO, 256, backward=True),
    ResizeWorkload(PHOTO, 1024, backward=True),
    ResizeWorkload((8, 64, 56, 56), 112, "bilinear", backward=True),
]


def create_cases(options: Options) -> Iterator[Case]:
    def create_case(workload: ResizeWorkload, **targets: Any) -> Case:
        return Case(
            str(workload),
            Implementation("fnlib", workload.set_up_fnlib),
            workload.create_peers(options.device),
            tolerance=2e-4,
            **targets,
        )

    for workload in BICUBIC:
        yield create_case(workload, speedup=3, group="bicubic", group_speedup=4)
    for workload in OTHER_WORKLOADS:
        yield create_case(workload, speedup=1)
