"""Triangle attention and the Pairformer block at AlphaFold 3's sizes, compared with OpenFold3.

All implementations share weights, inputs and mask. A backward case returns the outputs and the
gradients of the inputs and of all weights.
"""

import dataclasses
import functools
import math
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from benchmarks.harness import Case, Implementation, Run
from benchmarks.harness.case import Options
from benchmarks.harness.memory import measure_temporary_mib

SINGLE_CHANNELS, PAIR_CHANNELS = 384, 128
OPENFOLD_BLOCK = {
    "c_s": SINGLE_CHANNELS,
    "c_z": PAIR_CHANNELS,
    "c_hidden_pair_bias": 24,
    "no_heads_pair_bias": 16,
    "c_hidden_mul": 128,
    "c_hidden_pair_att": 32,
    "no_heads_pair": 4,
    "transition_type": "swiglu",
    "transition_n": 4,
    "pair_dropout": 0.25,
    "fuse_projection_weights": False,
    "inf": 1e9,
}
# The limit that OpenFold3's inference settings give its tuner.
OPENFOLD_MAX_CHUNK_SIZE = 1024
TUNER_NAME = "OpenFold3, its tuner"


@dataclasses.dataclass(frozen=True)
class Workload:
    layer: Literal["attention", "block"]
    n: int
    backward: bool = False
    dtype: str = "float32"

    @property
    def name(self) -> str:
        passes = "forward and backward" if self.backward else "forward"
        return f"{self.layer} N={self.n} {self.dtype} {passes}"

    def draw_activations(self, seed: int) -> list[np.ndarray]:
        shapes = [(self.n, SINGLE_CHANNELS)] * (self.layer == "block") + [
            (self.n, self.n, PAIR_CHANNELS)
        ]
        rng = np.random.default_rng(seed)
        return [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]

    def create_masks(self) -> list[np.ndarray]:
        single = (np.arange(self.n) < self.n - 5).astype(np.float32)
        return [single] * (self.layer == "block") + [np.outer(single, single)]

    def draw_cotangents(self) -> list[np.ndarray]:
        """Return cotangents that are zero at the padding, as those of a loss are."""
        pairs = zip(self.draw_activations(1), self.create_masks(), strict=True)
        return [x * mask[..., None] for x, mask in pairs]

    def sample_results(self, results: Sequence[Any]) -> list[Any]:
        """Return a strided sample of each output and input gradient, without the padding."""
        valid = slice(0, self.n - 5, 7)
        return [x[(valid,) * (x.ndim - 1)] for x in results]


def draw_weights(templates: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return values that depend only on each weight's name and shape."""

    def draw_weight(name: str, shape: Sequence[int]) -> np.ndarray:
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        return noise / math.sqrt(shape[-1]) + (len(shape) == 1 and name.endswith("weight"))

    return {name: draw_weight(name, tuple(x.shape)) for name, x in templates.items()}


def set_up_fnlib(workload: Workload, **options: Any) -> Run:
    import equinox as eqx
    import jax
    import jax.numpy as jnp

    from fnlib import layers

    cls, sizes = {
        "attention": (layers.TriangleAttention, [PAIR_CHANNELS]),
        "block": (layers.PairformerBlock, [SINGLE_CHANNELS, PAIR_CHANNELS]),
    }[workload.layer]
    layer = eqx.filter_eval_shape(cls, *sizes, key=jax.random.key(0))
    layer = layers.load_openfold(layer, draw_weights(layers.openfold_state_dict(layer)))
    cotangents = workload.draw_cotangents() if workload.backward else []
    args = jax.tree.map(
        lambda x: jnp.asarray(x, workload.dtype),
        (layer, workload.draw_activations(0), workload.create_masks(), cotangents),
    )

    @jax.jit
    def step(layer: Any, inputs: list[Any], masks: list[Any], cotangents: list[Any]) -> Any:
        def forward(layer: Any, inputs: list[Any]) -> list[Any]:
            return jax.tree.leaves(layer(*inputs, *masks, **options))

        if not workload.backward:
            return forward(layer, inputs), None
        outputs, backward = jax.vjp(forward, layer, inputs)
        weight_gradients, input_gradients = backward(cotangents)
        return outputs + input_gradients, weight_gradients

    return Run(lambda: step(*args), lambda result: workload.sample_results(result[0]))


def set_up_openfold(
    workload: Workload, device: str, size: int | str | None, use_kernels: bool = False
) -> Run:
    """Set up OpenFold3 with an attention chunk `size` that is an integer, "tuned" or None."""
    if not use_kernels:
        sys.modules["cuequivariance_torch"] = None  # OpenFold3 would import it, used or not.
    import torch
    from openfold3.core.model.latent.pairformer import PairFormerBlock
    from openfold3.core.model.layers.triangular_attention import TriangleAttention
    from openfold3.core.utils.chunk_utils import ChunkSizeTuner

    is_block = workload.layer == "block"
    module = (
        PairFormerBlock(**OPENFOLD_BLOCK) if is_block else TriangleAttention(PAIR_CHANNELS, 32, 4)
    )
    module.load_state_dict(
        {k: torch.tensor(x) for k, x in draw_weights(module.state_dict()).items()}
    )
    dtype = getattr(torch, workload.dtype)
    module.to(device, dtype).eval()
    inputs, masks, cotangents = (
        [torch.tensor(x[None], device=device, dtype=dtype) for x in arrays]
        for arrays in (
            workload.draw_activations(0),
            workload.create_masks(),
            workload.draw_cotangents() * workload.backward,
        )
    )
    torch.set_grad_enabled(workload.backward)

    def forward(inputs: list[Any], chunk_size: int | None) -> list[Any]:
        settings: dict[str, Any] = {"use_cueq_triangle_kernels": use_kernels}
        if not is_block:
            return [module(*inputs, *masks, chunk_size=chunk_size, **settings)]
        if chunk_size is not None:
            # As in its stack, the attention takes a quarter of the rows that the transition does.
            settings |= {"chunk_size": 4 * chunk_size, "_attn_chunk_size": chunk_size}
        if not workload.backward and device == "cpu":
            # Its in-place path is faster on a CPU, and overwrites the inputs.
            inputs, settings["inplace_safe"] = [x.clone() for x in inputs], True
        return list(module(*inputs, *masks, **settings))

    if size == "tuned":
        tuned = ChunkSizeTuner().tune_chunk_size(
            lambda *xs, chunk_size: forward(list(xs), chunk_size), inputs, OPENFOLD_MAX_CHUNK_SIZE
        )
        size = max(1, tuned // 4)

    def step() -> Any:
        if not workload.backward:
            return forward(inputs, size), None
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = forward(leaves, size)
        gradients = torch.autograd.grad(outputs, [*leaves, *module.parameters()], cotangents)
        return [*(x.detach() for x in outputs), *gradients[: len(leaves)]], gradients[len(leaves) :]

    return Run(step, lambda result: workload.sample_results([x[0] for x in result[0]]))


def set_up_budgeted_block(budget_mib: int) -> Run:
    """Set up the gradients of a block for three examples, of which the budget fits one."""
    import jax

    from fnlib import layers

    block = layers.PairformerBlock(key=jax.random.key(0))
    inputs = [jax.numpy.stack([x] * 3) for x in Workload("block", 192).draw_activations(0)]

    @jax.jit
    def step(block: Any, *inputs: Any) -> Any:
        forward = jax.vmap(lambda block, *xs: block(*xs, budget=budget_mib * 2**20), (None, 0, 0))
        outputs, backward = jax.vjp(forward, block, *inputs)
        return jax.tree.leaves((outputs, backward(inputs)))

    call = functools.partial(step, block, *inputs)
    return Run(
        call, lambda _: 0, metrics=lambda: {"beyond_outputs_mib": measure_temporary_mib(call)}
    )


def create_case(
    workload: Workload, device: str, sizes: Sequence[int | str | None], **targets: Any
) -> Case:
    def create_peer(size: int | str | None) -> Implementation:
        name = {"tuned": TUNER_NAME, None: "OpenFold3, unchunked"}.get(
            size, f"OpenFold3, size {size}"
        )
        return Implementation(
            name, functools.partial(set_up_openfold, workload, device, size), ["openfold3"]
        )

    peers = [create_peer(size) for size in sizes]
    if device == "cuda":
        setup = functools.partial(set_up_openfold, workload, device, None, use_kernels=True)
        peers.append(
            Implementation("cuEquivariance", setup, ["openfold3", "cuequivariance_ops_torch"])
        )
        setup = functools.partial(set_up_fnlib, workload, fused_attention=False)
        peers.append(Implementation("fnlib, XLA only", setup))
    return Case(
        workload.name,
        Implementation("fnlib", functools.partial(set_up_fnlib, workload)),
        peers,
        **targets,
    )


def create_cpu_cases() -> Iterator[Case]:
    for layer in ("attention", "block"):
        for n in (101, 128, 173, 211, 256, 277, 331, 384):
            over_tuner = {TUNER_NAME: 4} if n >= 256 else {}
            tuning = {"first_call_s": 5} if (layer, n) == ("attention", 256) else {}
            targets = {"speedup": 2, "speedup_over": over_tuner, "upper_bounds": tuning}
            yield create_case(
                Workload(layer, n), "cpu", [1, 2, 4, 8, 16, 32, 64, None, "tuned"], **targets
            )
            yield create_case(
                Workload(layer, n, backward=True), "cpu", [4, 8, 16, 32, 64, None], speedup=2
            )
    # The harness counts the output, a fifth pair tensor, as working memory.
    pair_mib = 1024**2 * PAIR_CHANNELS * 4 / 2**20
    yield create_case(
        Workload("block", 1024), "cpu", [], upper_bounds={"working_mib": 5 * pair_mib}
    )
    budgeted = Implementation("fnlib", functools.partial(set_up_budgeted_block, 320))
    yield Case(
        "budget under grad and vmap", budgeted, upper_bounds={"beyond_outputs_mib": 320 + 32}
    )


def create_gpu_cases() -> Iterator[Case]:
    for layer in ("attention", "block"):
        for n in (384, 768):
            for dtype, tolerance in [("float32", 1e-4), ("bfloat16", 5e-2)]:
                for backward in (False, True):
                    workload = Workload(layer, n, backward, dtype)
                    target = {"OpenFold3, unchunked": 2, "cuEquivariance": 1}
                    yield create_case(
                        workload, "cuda", [None], speedup_over=target, tolerance=tolerance
                    )


def create_cases(options: Options) -> Iterator[Case]:
    return create_gpu_cases() if options.device == "cuda" else create_cpu_cases()
