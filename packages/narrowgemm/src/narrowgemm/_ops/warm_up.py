"""Compiling, ahead of serving, every kernel that a weight can need."""

from typing import Any

import torch

from narrowgemm_formats import Format

from .._dispatch.running import journal
from .._dispatch.settings import pin
from .._tensor.qtensor import QTensor
from .gemm import gemm
from .quantize import quantize


def warm_up(
    w: QTensor,
    *,
    activations: Format | str | torch.dtype,
    dtype: torch.dtype = torch.bfloat16,
    max_tokens: int = 8192,
    **options: Any,
) -> None:
    """Afterwards `gemm(a, w, **options)` compiles nothing for a contiguous `a` of up to `max_tokens` rows.

    If `activations` is a format, neither does quantizing such rows of `dtype` to it.
    """
    if not isinstance(w, QTensor):
        raise TypeError(f"w is a {type(w).__name__}; use a QTensor, from quantize or QTensor.from_parts")
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise ValueError(f"max_tokens is {max_tokens!r}; use a positive integer")

    def layer(tokens: int) -> None:
        x = torch.zeros(*w.shape[:-2], tokens, w.shape[-1], dtype=dtype, device=w.device)
        gemm(x.to(activations) if isinstance(activations, torch.dtype) else quantize(x, activations), w, **options)

    for tokens in sorted({max_tokens, *(1 << power for power in range(max_tokens.bit_length()))}):
        with journal() as ran:
            layer(tokens)
        if all(choice.kernel.backend == "reference" for choice in ran):
            return
        for choice in ran:
            for config in choice.kernel.configs(choice.problem):
                with pin(choice.kernel.name, config):
                    layer(tokens)
