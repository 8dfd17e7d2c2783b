"""OpenFold3's diffusion modules: transformer blocks on fnlib, and step-invariant work hoisted."""

import math
from typing import Any

import torch
from openfold3.core.model.layers import (
    diffusion_conditioning,
    diffusion_transformer,
    sequence_local_atom_attention,
)
from openfold3.core.model.structure import diffusion_module
from torch import Tensor, nn

from fnlib_torch._openfold.padding import crop_activations, get_bucket, pad_activations, pad_mask
from fnlib_torch._openfold.rollout import get_rollout_cache, use_rollout_cache
from fnlib_torch._openfold.swapped import (
    SwappedLayer,
    SwappedModule,
    can_expand,
    get_autocast_dtype,
)
from fnlib_torch._torch_internals import has_hooks


class DiffusionTransformerBlock(SwappedLayer, diffusion_transformer.DiffusionTransformerBlock):
    layer_name = "DiffusionTransformerBlock"

    @staticmethod
    def get_settings(module: Any) -> dict[str, Any]:
        attention = module.attention_pair_bias
        return {
            "channels": attention.c_q,
            "condition_channels": attention.c_s,
            "pair_channels": attention.c_z,
            "heads": attention.mha.no_heads,
            "head_size": attention.mha.c_hidden,
            "factor": module.conditioned_transition.n,
            "window": (attention.n_query, attention.n_key) if module.use_cross_attention else None,
        }

    def forward_fast(
        self, a: Tensor, s: Tensor, z: Tensor, mask: Tensor | None, _mask_trans: bool, **_: Any
    ) -> Any:
        if not self.is_call_supported(a, s, z, mask):
            return None
        return _apply_blocks([self], a, s, z, mask, _mask_trans, nn.Identity())

    def is_call_supported(self, a: Tensor, s: Tensor, z: Tensor, mask: Tensor | None) -> bool:
        """Return whether all arguments have one dtype, and batch axes that broadcast to `a`."""
        pair_batch_shape = z.shape[: -4 if self.use_cross_attention else -3]
        return (
            get_autocast_dtype(a) is None
            and a.dtype == s.dtype == z.dtype
            and a.ndim == s.ndim == len(pair_batch_shape) + 2
            and can_expand(s[..., 0], a)
            and can_expand(mask, a)
            and all(n in (1, m) for n, m in zip(pair_batch_shape, a.shape, strict=False))
        )

    def get_padded_length(self, length: int) -> int:
        """Return the bucket for `length`, as a multiple of the window size if there is one."""
        if not self.use_cross_attention:
            return get_bucket(length, self.fnlib_buckets)
        # Custom buckets count tokens, so atoms use the default ones unless padding is disabled.
        bucket = length if self.fnlib_buckets == () else get_bucket(length, None)
        return bucket + -bucket % self.get_settings(self)["window"][0]

    def project_bias(self, z: Tensor, padded_length: int) -> Tensor:
        """Return the padded attention bias for a normalized `z`, with heads before queries."""
        bias = self.attention_pair_bias.linear_z(z)
        if self.use_cross_attention:
            lengths = [padded_length // z.shape[-3], *z.shape[-3:-1]]
        else:
            lengths = [padded_length] * 2
        return pad_activations(bias, lengths).movedim(-1, -3).contiguous()


class DiffusionTransformer(SwappedModule, diffusion_transformer.DiffusionTransformer):
    """Computes the pair biases of all blocks once per rollout."""

    def forward_fast(
        self, a: Tensor, s: Tensor, z: Tensor, mask: Tensor | None, _mask_trans: bool, **_: Any
    ) -> Any:
        blocks: list[Any] = list(self.blocks)
        if get_rollout_cache() is None or not blocks or has_hooks(self.layer_norm_z):
            return None
        if not all(map(_can_call_directly, blocks)) or not blocks[0].is_call_supported(
            a, s, z, mask
        ):
            return None
        return _apply_blocks(blocks, a, s, z, mask, _mask_trans, self.layer_norm_z)


class DiffusionConditioning(SwappedModule, diffusion_conditioning.DiffusionConditioning):
    """Computes the pair conditioning once per rollout."""

    def get_bypass_reason(self) -> str | None:
        return _find_interception(self)

    def forward_fast(self, **arguments: Any) -> Any:
        cache = get_rollout_cache()
        if cache is None or not arguments["use_conditioning"]:
            return None
        inputs = [arguments[name] for name in ("batch", "si_input", "si_trunk", "zij_trunk")]
        if (cached := cache.lookup_tensors(self, inputs)) is None:
            s, z = diffusion_conditioning.DiffusionConditioning.forward(self, **arguments)
            cache.store_tensors(self, inputs, [z])
            return s, z
        batch, s_input, s_trunk, _ = inputs
        noise = self.fourier_emb(0.25 * torch.log(arguments["t"] / self.sigma_data)[..., None])
        s = self.linear_s(self.layer_norm_s(torch.cat([s_trunk, s_input], dim=-1)))
        s = s + self.linear_n(self.layer_norm_n(noise)).unsqueeze(-2)
        for transition in self.transition_s:
            s = s + transition(s, mask=batch["token_mask"], chunk_size=arguments["chunk_size"])
        return s, cached[0]


class AtomAttentionEncoder(SwappedModule, sequence_local_atom_attention.AtomAttentionEncoder):
    """Computes the atoms' single and pair conditioning once per rollout."""

    def forward_fast(self, **arguments: Any) -> None:
        return None  # OpenFold3's `forward` calls `get_atom_reps`.

    def get_atom_reps(
        self, batch: dict, rl: Any = None, si_trunk: Any = None, zij_trunk: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        cache, inputs = get_rollout_cache(), [batch, si_trunk, zij_trunk]
        if cache is None or rl is None or _find_interception(self):
            return super().get_atom_reps(batch, rl, si_trunk, zij_trunk)
        if (cached := cache.lookup_tensors(self, inputs)) is None:
            queries, single, pair = super().get_atom_reps(batch, rl, si_trunk, zij_trunk)
            cache.store_tensors(self, inputs, [single, pair])
            return queries, single, pair
        single, pair = cached
        return single + self.noisy_position_embedder.linear_r(rl), single, pair


class SampleDiffusion(SwappedModule, diffusion_module.SampleDiffusion):
    """Provides the cache for one rollout."""

    def forward_fast(self, **arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        with use_rollout_cache(self.fnlib_options.get("budget"), arguments["zij_trunk"].device):
            return diffusion_module.SampleDiffusion.forward(self, **arguments)


def _apply_blocks(
    blocks: list[DiffusionTransformerBlock],
    a: Tensor,
    s: Tensor,
    z: Tensor,
    mask: Tensor | None,
    mask_transitions: bool,
    normalize: Any,
) -> Tensor:
    """Pad once, run `blocks` with the biases of `normalize(z)`, and crop the result."""
    shape, length = a.shape, a.shape[-2]
    padded_length = blocks[0].get_padded_length(length)
    mask = a.new_ones(length) if mask is None else mask
    # The last batch axis indexes diffusion samples if they share the pair tensor and the mask.
    has_samples = a.ndim > 2 and z.shape[a.ndim - 3] == 1 and math.prod(mask.shape[-2:-1]) == 1
    batch_shape = shape[:-3] if has_samples else shape[:-2]
    mask = pad_mask(mask, a, [padded_length])
    if has_samples:
        mask = mask[..., 0, :]
    else:
        a, s = a.unsqueeze(-3), s.unsqueeze(-3)
    a, s = (pad_activations(x.expand(*batch_shape, -1, -1, -1), [padded_length]) for x in (a, s))

    cache, normalized = get_rollout_cache(), None
    for block in blocks:
        if cache is None or (cached := cache.lookup_tensors(block, [z])) is None:
            normalized = normalize(z) if normalized is None else normalized
            cached = [block.project_bias(normalized, padded_length)]
            if cache is not None:
                cache.store_tensors(block, [z], cached)
        bias = cached[0].squeeze(len(batch_shape)) if has_samples else cached[0]
        bias = bias.expand(*batch_shape, *bias.shape[len(batch_shape) :])
        (a,) = block.call_layer([a, s, bias], [mask], mask_transitions=bool(mask_transitions))
    return crop_activations(a, [length]).reshape(shape)


def _can_call_directly(block: nn.Module) -> bool:
    return (
        isinstance(block, DiffusionTransformerBlock)
        and not has_hooks(block)
        and "forward" not in block.__dict__
        and block.get_bypass_reason() is None
    )


def _find_interception(module: nn.Module) -> str | None:
    """Return why skipping calls of the submodules could be observed, or None."""
    for submodule in module.modules():
        if submodule is not module and (has_hooks(submodule) or "forward" in submodule.__dict__):
            return "a submodule has a hook or its own forward"
        if isinstance(submodule, nn.Dropout) and submodule.training:
            return "a submodule applies dropout"
    return None
