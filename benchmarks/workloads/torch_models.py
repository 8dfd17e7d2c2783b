"""Pretrained Hugging Face models, each with a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.harness import Run

type Compiler = Callable[[Any], Any]

_GENERATED_TOKEN_COUNT = 32


@dataclass(frozen=True)
class ModelWorkload:
    name: str
    model_class: str
    batch_shape: tuple[int, ...]
    training: bool

    def __str__(self) -> str:
        return f"{self.name.partition('/')[2]} {'training' if self.training else 'inference'}"

    def set_up(self, device: str, compiler: Compiler) -> Run:
        """Set up a forward pass, and in training also the backward pass."""
        import torch
        import transformers

        is_image = len(self.batch_shape) == 4
        model = getattr(transformers, self.model_class).from_pretrained(self.name).to(device)
        # Dropout stays off, because Inductor draws different masks from eager. Batch norm trains.
        model.train(self.training and is_image)
        torch.manual_seed(0)
        shape = self.batch_shape
        batch = (torch.randn(shape) if is_image else torch.randint(30000, shape)).to(device)
        forward = compiler(model)

        def run_inference() -> Any:
            with torch.no_grad():
                return forward(batch)[0]

        def run_training() -> Any:
            result = forward(batch)[0]
            return result, torch.autograd.grad(result.square().mean(), list(model.parameters()))

        def subsample_gradients(outputs: Any) -> Any:
            result, gradients = outputs
            return result, torch.cat([gradient.flatten()[::97] for gradient in gradients])

        return Run(run_training, subsample_gradients) if self.training else Run(run_inference)


def set_up_generation(device: str, compiler: Compiler) -> Run:
    """Set up greedy decoding with distilgpt2 and a growing key-value cache. A step is a token."""
    import torch
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.to(device)
    model.forward = compiler(model.forward)
    prompt = torch.arange(1000, 1016, device=device)[None]
    options = {
        "attention_mask": torch.ones_like(prompt),
        "pad_token_id": model.config.eos_token_id,
        "min_new_tokens": _GENERATED_TOKEN_COUNT,
        "max_new_tokens": _GENERATED_TOKEN_COUNT,
    }
    return Run(lambda: model.generate(prompt, **options), step_count=_GENERATED_TOKEN_COUNT)


MODELS = [
    ModelWorkload(name, model_class, batch_shape, training)
    for name, model_class, batch_shape in (
        ("microsoft/resnet-50", "AutoModelForImageClassification", (4, 3, 224, 224)),
        ("distilbert/distilbert-base-uncased", "AutoModel", (4, 128)),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", (2, 128)),
    )
    for training in (False, True)
]
