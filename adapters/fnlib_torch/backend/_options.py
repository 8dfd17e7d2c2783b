"""The options of `torch.compile(..., options=, mode=)`, and the torch settings that apply."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self, get_args

import torch

from fnlib.tuning import parse_budget
from fnlib_torch.backend.lowerings import LOWERINGS, get_tf32_settings

type Rewrites = Literal["untimed", "tuned", "forced"]

_REWRITES = get_args(Rewrites.__value__)
_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_MODES = ("default", "reduce-overhead", *_TUNING_MODES)


@dataclasses.dataclass(frozen=True)
class Options:
    """The validated options.

    Attributes:
        budget: The working memory of each XLA program in bytes, enforced by `autochunk`.
        rewrites: The argument of `fuse`, or None to select it for each segment.
        speed_fallbacks: Whether operators and segments that are faster in torch run there.
        in_torch: Source lines such as `"model.py:12"` and operators such as `"aten.mm"` that run
            in torch.
    """

    budget: int | None = None
    rewrites: Rewrites | None = None
    speed_fallbacks: bool = True
    in_torch: tuple[str, ...] = ()

    @property
    def requires_xla(self) -> bool:
        """Whether every segment must run in XLA, at every size. Only XLA enforces a budget."""
        return self.budget is not None or not self.speed_fallbacks

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None, mode: str | None = None) -> Self:
        values = dict(options or {})
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(values.keys() - set(names)):
            raise ValueError(f"The fnlib backend has no option {unknown[0]!r}; expected {names}.")
        if mode is not None and mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, got {mode!r}.")
        if mode in _TUNING_MODES:
            values["rewrites"] = "tuned"
        if values.get("rewrites") not in (None, *_REWRITES):
            raise ValueError(f"rewrites must be one of {_REWRITES}, got {values['rewrites']!r}.")
        if not isinstance(values.get("speed_fallbacks", True), bool):
            raise TypeError(f"speed_fallbacks must be a bool, got {values['speed_fallbacks']!r}.")
        if values.get("budget") is not None:
            values["budget"] = parse_budget(values["budget"])
            # Tensors that pass between torch and XLA are materialized, outside the budget.
            values.setdefault("speed_fallbacks", False)
        values["in_torch"] = _parse_in_torch(values.get("in_torch"))
        return cls(**values)


class TorchSettings(NamedTuple):
    """The global torch settings that a compiled program depends on."""

    is_deterministic: bool
    tf32: tuple[bool, bool] | None

    @classmethod
    def from_current_state(cls, uses_cuda: bool) -> Self:
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        if not uses_cuda:
            return cls(is_deterministic, None)
        return cls(is_deterministic or torch.backends.cudnn.deterministic, get_tf32_settings())


def matches_operator(name: str, op: Any) -> bool:
    """Return whether `name` is the overload `op`, its packet or its namespace."""
    return f"{op}.".startswith(f"{name}.")


def _parse_in_torch(value: Any) -> tuple[str, ...]:
    patterns = (value,) if isinstance(value, str) else tuple(value or ())
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"in_torch must contain strings such as 'aten.mm', got {pattern!r}.")
        if ":" not in pattern and not any(matches_operator(pattern, op) for op in LOWERINGS):
            raise ValueError(
                "in_torch must contain source lines such as 'model.py:12' or lowered operators, "
                f"got {pattern!r}. For a composite operator, name its decomposition: 'aten.mm' for "
                "'aten.matmul'."
            )
    return patterns
