"""transformers fuses a layer's experts into two parameters, but checkpoints such as DeepSeek's quantize each apart."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Expert(nn.Module):
    def __init__(self, hidden: int, inner: int, activation: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            nn.Linear(k, n, bias=False, device="meta", dtype=dtype)
            for k, n in ((hidden, inner), (hidden, inner), (inner, hidden))
        )
        self.act_fn = activation

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return y


class SeparateExperts(nn.ModuleList):
    """Takes the fused module's place. The chosen experts run one after another."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden_states)
        for number in top_k_index.unique().tolist():
            tokens, places = (top_k_index == number).nonzero(as_tuple=True)
            weighted = self[number](hidden_states[tokens]) * top_k_weights[tokens, places, None]
            mixed.index_add_(0, tokens, weighted.to(mixed.dtype))
        return mixed


def _is_plainly_gated(module: nn.Module) -> bool:
    """Whether transformers marks it as `down(act(gate(x)) * up(x))` and nothing more."""
    return (
        getattr(getattr(module, "_apply_gate", None), "__name__", None) == "_default_apply_gate"
        and {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and not any(getattr(module, flag, False) for flag in ("is_transposed", "has_post_expert_norm"))
    )


@contextmanager
def experts_apart(model: nn.Module, stored: Collection[str]) -> Iterator[None]:
    """Give the model unfilled, separate experts wherever `stored` names them. An error puts the fused ones back."""
    fused: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if any(f"{name}.0.gate_proj.{part}" in stored for part in ("weight", "weight_data"))
        and _is_plainly_gated(module)
    }
    for name, module in fused.items():
        count, hidden, inner = module.down_proj.shape
        experts = [Expert(hidden, inner, module.act_fn, module.down_proj.dtype) for _ in range(count)]
        model.set_submodule(name, SeparateExperts(experts).train(module.training))
    try:
        yield
    except BaseException:
        for name, module in fused.items():
            model.set_submodule(name, module)
        raise
    for name, module in fused.items():
        if not module.down_proj.is_meta:
            model.get_submodule(name).to(module.down_proj.device)
