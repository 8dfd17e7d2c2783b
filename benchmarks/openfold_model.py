"""Inference with a whole OpenFold3 model at reduced depth, with and without `accelerate`.

The full model runs 228 pair blocks (4 cycles of 48 Pairformer and 4 MSA blocks, and 4 confidence
blocks for each of 5 samples) and 200 diffusion steps. This one runs 7 and 6, which is the same
ratio. All widths and the diffusion module's depth are unchanged.
"""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks.harness import Case, Implementation, Options, Run
from benchmarks.pair_layers import OPENFOLD_MAX_CHUNK_SIZE
from benchmarks.workloads.openfold_features import create_features

STEP_COUNT = 6
MSA_DEPTH = 256
OUTPUT_NAMES = ("si_trunk", "zij_trunk", "atom_positions_predicted")


def create_model(chunk_size: int | None) -> Any:
    """Return the model with random weights. `chunk_size` limits its tuners; None disables them."""
    import torch
    from openfold3.core.model.primitives import initialization
    from openfold3.projects.of3_all_atom.config.model_config import model_config
    from openfold3.projects.of3_all_atom.model import OpenFold3

    config = copy.deepcopy(model_config)
    architecture, memory = config.architecture, config.settings.memory.eval
    architecture.shared.num_recycles = 0
    architecture.shared.diffusion.no_full_rollout_steps = STEP_COUNT
    architecture.pairformer.no_blocks = 1
    architecture.msa.msa_module.no_blocks = 1
    architecture.template.template_pair_stack.no_blocks = 1
    architecture.heads.pairformer_embedding.pairformer.no_blocks = 1
    memory.use_triton_triangle_kernels = False
    memory.chunk_size = chunk_size
    torch.manual_seed(0)
    # OpenFold3's truncated normal takes minutes, and its zero weights would hide errors.
    with mock.patch.object(initialization, "trunc_normal_init_"):
        model = OpenFold3(config).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data.normal_(0, 0.5 / math.sqrt(module.in_features))
    return model


def set_up_model(token_count: int, device: str, chunk_size: int | None, accelerated: bool) -> Run:
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    model = create_model(chunk_size).to(device)
    features = create_features(token_count, MSA_DEPTH, device)
    if accelerated:
        import fnlib_torch

        fnlib_torch.accelerate(model)

    @torch.no_grad()
    def predict() -> list[Any]:
        torch.manual_seed(1)
        _, outputs = model(dict(features))
        return [outputs[name] for name in OUTPUT_NAMES]

    def count_torch_flops() -> dict[str, float]:
        with FlopCounterMode(display=False) as counter:
            predict()
        return {"torch_gflop": counter.get_total_flops() / 1e9}

    return Run(predict, metrics=count_torch_flops)


def create_cases(options: Options) -> Iterator[Case]:
    for token_count in (384,) if options.device == "cuda" else (192, 256):
        set_up = functools.partial(set_up_model, token_count, options.device)
        sizes = [None] if options.device == "cuda" else [8, 16, 32, OPENFOLD_MAX_CHUNK_SIZE]
        peers = [
            Implementation(
                f"OpenFold3, chunk_size={size}",
                functools.partial(set_up, size, False),
                ["openfold3"],
            )
            for size in sizes
        ]
        candidate = Implementation("fnlib", functools.partial(set_up, None, True), ["openfold3"])
        yield Case(f"model N={token_count}", candidate, peers, speedup=1.5)
