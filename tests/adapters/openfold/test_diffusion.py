"""`accelerate` on OpenFold3's diffusion module."""

import copy

import pytest
import torch
from fnlib_torch import accelerate, report_acceleration
from torch.testing import assert_close

pytest.importorskip("openfold3.core.model.structure.diffusion_module")

from openfold3.core.model.layers.diffusion_transformer import DiffusionTransformer
from openfold3.core.model.structure.diffusion_module import DiffusionModule, SampleDiffusion
from openfold3.projects.of3_all_atom.config.model_config import model_config

from benchmarks.workloads.openfold_features import create_features

pytestmark = [
    pytest.mark.usefixtures("disable_optimizations"),
    pytest.mark.filterwarnings("error:Skipped", "ignore:CUDA is not available"),
]

N = 11


def randomize_weights(module, std):
    for parameter in module.parameters():
        parameter.data.normal_(0, std)
    return module.eval()


@pytest.mark.parametrize(
    ("window", "pair_shape"), [(None, (2, 1, N, N)), ((4, 6), (2, 3, 3, 4, 6))]
)
def test_transformer_matches_openfold_in_results_and_gradients(window, pair_shape, device):
    torch.manual_seed(0)
    original = DiffusionTransformer(6, 5, 4, 3, 2, 2, 2, *(window or (None, None)), inf=1e9)
    original = randomize_weights(original, 0.5).to(device)
    shapes = (2, 3, N, 6), (2, 3, N, 5), (*pair_shape, 4)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    mask = (torch.arange(N) < torch.tensor([[[N - 2]], [[5]]])).float().to(device)

    def run_both_passes(module):
        result = module(*inputs, mask) * mask[..., None]
        return result, torch.autograd.grad(result.sin().sum(), [*inputs, *module.parameters()])

    accelerated = accelerate(copy.deepcopy(original), chunk_size=3)
    assert len(report_acceleration(accelerated).swapped) == 3
    assert_close(run_both_passes(accelerated), run_both_passes(original), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_rollout_matches_openfold_and_conditions_pairs_once(device, monkeypatch):
    torch.manual_seed(0)
    config = copy.deepcopy(model_config.architecture)
    for name in ("atom_attn_enc", "diffusion_transformer", "atom_attn_dec"):
        config.diffusion_module[name].no_blocks = 1
    module = DiffusionModule(config.diffusion_module)
    original = SampleDiffusion(**config.sample_diffusion, diffusion_module=module)
    original = randomize_weights(original, 0.05).to(device)
    batch = {name: x[:, None] for name, x in create_features(N, 4, device).items()}
    schedule = torch.tensor([8.0, 4, 2, 1], device=device)
    s_input, s = (torch.randn(1, 1, N, size, device=device) for size in (449, 384))
    z = torch.randn(1, 1, N, N, 128, device=device)

    linear, weights = torch.nn.functional.linear, []
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, w, b=None: weights.append(w) or linear(x, w, b)
    )

    def sample(sampler):
        """Return the positions, and how often each step-invariant projection ran."""
        torch.manual_seed(1)
        weights.clear()
        positions, module = sampler(batch, s_input, s, z, schedule, 2), sampler.diffusion_module
        projections = (
            module.diffusion_conditioning.linear_z,
            module.atom_attn_enc.linear_l,
            module.diffusion_transformer.blocks[0].attention_pair_bias.linear_z,
            module.atom_attn_dec.atom_transformer.blocks[0].attention_pair_bias.linear_z,
        )
        return positions, {sum(w is x.weight for w in weights) for x in projections}

    accelerated = accelerate(copy.deepcopy(original), chunk_size=16)
    for _ in range(2):
        (actual, actual_counts), (expected, expected_counts) = map(sample, (accelerated, original))
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        assert (actual_counts, expected_counts) == ({1}, {3})
        z *= -1  # The next rollout must not reuse values from this one.
