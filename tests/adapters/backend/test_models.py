"""Small Hugging Face architectures. The benchmark checks pretrained models."""

import pytest
import torch
from fnlib_torch import explain

from tests.adapters.backend.helpers import assert_matches_eager, compile_with_fnlib

transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 50, "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
CONFIGS = {
    "resnet": {"depths": [1], "hidden_sizes": [16], "embedding_size": 8},
    "distilbert": TEXT | {"hidden_dim": 32},
    "gpt2": TEXT | {"bos_token_id": 0, "eos_token_id": 0},
    "llama": TEXT | {"intermediate_size": 32, "num_key_value_heads": 1},
    "t5": TEXT | {"d_kv": 8, "d_ff": 32},
}


class TransformersModel(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
        model = transformers.AutoModel.from_config(config)
        self.model = model.encoder if name == "t5" else model

    def forward(self, *args):
        names = ["input_ids", "attention_mask"] if len(args) == 2 else ["pixel_values"]
        return self.model(**dict(zip(names, args, strict=True)))[0]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.optimized] * (name == "gpt2")) for name in CONFIGS],
)
def test_model_matches_eager_with_dropout(name):
    model = TransformersModel(name).train()
    text = torch.randint(50, (2, 9)), torch.arange(9) < torch.tensor([[9], [6]])
    args = [torch.randn(2, 3, 32, 32)] if name == "resnet" else text
    compiled = compile_with_fnlib(model)
    assert_matches_eager(model, *args, compiled=compiled, tolerance=1e-3)
    reasons = {fallback.reason for fallback in explain(compiled, *args).fallbacks}
    assert reasons <= {"torch runs it faster", "it draws from torch's generator"}
