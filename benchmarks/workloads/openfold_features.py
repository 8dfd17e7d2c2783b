"""Random input features of one protein chain, in the format of OpenFold3's data pipeline."""

from typing import Any

# The heavy atoms of each amino acid, in OpenFold3's order.
_ATOM_COUNTS = (5, 11, 8, 8, 6, 9, 9, 4, 10, 8, 8, 9, 8, 11, 7, 6, 7, 14, 12, 7)
_RESIDUE_TYPE_COUNT = 32


def create_features(token_count: int, msa_depth: int, device: str) -> dict[str, Any]:
    """Return a batch of one chain with one template. The values depend only on the sizes."""
    import torch
    from torch.nn.functional import one_hot

    generator = torch.Generator().manual_seed(0)

    def draw_integers(limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=generator)

    def draw_normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    residue_types = draw_integers(len(_ATOM_COUNTS), token_count)
    atom_counts = torch.tensor(_ATOM_COUNTS)[residue_types]
    token_indices = torch.arange(token_count)
    atom_tokens = token_indices.repeat_interleave(atom_counts)
    atom_count, msa_shape = len(atom_tokens), (msa_depth, token_count)
    ones, zeros = torch.ones_like(token_indices), torch.zeros_like(token_indices)
    features = {
        **dict.fromkeys(("residue_index", "token_index"), token_indices),
        **dict.fromkeys(("asym_id", "entity_id", "sym_id", "is_protein"), ones),
        **dict.fromkeys(("is_dna", "is_rna", "is_ligand", "is_atomized"), zeros),
        "restype": one_hot(residue_types, _RESIDUE_TYPE_COUNT),
        "token_mask": ones.float(),
        "token_bonds": torch.outer(zeros, zeros),
        "cyclic_mask": zeros.bool(),
        "num_atoms_per_token": atom_counts,
        "start_atom_index": atom_counts.cumsum(0) - atom_counts,
        **dict.fromkeys(("atom_to_token_index", "ref_space_uid"), atom_tokens),
        **dict.fromkeys(("atom_mask", "ref_mask"), torch.ones(atom_count)),
        "ref_pos": draw_normal(atom_count, 3),
        "ref_charge": torch.zeros(atom_count),
        "ref_element": one_hot(draw_integers(8, atom_count), 119),
        "ref_atom_name_chars": one_hot(draw_integers(64, atom_count, 4), 64),
        "msa": draw_integers(len(_ATOM_COUNTS), *msa_shape).to(torch.uint8),
        "msa_mask": torch.ones(msa_shape),
        **dict.fromkeys(("has_deletion", "deletion_value"), torch.zeros(msa_shape)),
        "num_paired_seqs": torch.tensor(1),
        "profile": draw_normal(token_count, _RESIDUE_TYPE_COUNT).softmax(1),
        "deletion_mean": zeros.float(),
        "template_restype": residue_types[None],
        "template_pseudo_beta_mask": ones[None].float(),
        "template_backbone_frame_mask": ones[None].float(),
        "template_pseudo_beta_coords": 10 * draw_normal(1, token_count, 3),
        "template_frame_atom_coords": 10 * draw_normal(1, token_count, 3, 3),
    }
    return {
        name: x[None].to(device, torch.int32 if x.dtype == torch.int64 else x.dtype)
        for name, x in features.items()
    }
