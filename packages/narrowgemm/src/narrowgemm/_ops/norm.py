"""A normalization that `quantize` applies on the way."""

import math
from dataclasses import KW_ONLY, dataclass

import torch

from .._tensor.dtypes import check_tensor

_KINDS = ("rms", "layer")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True, eq=False)
class Norm:
    """An "rms" or "layer" norm over K, times `weight` plus `bias`. Both broadcast against the input."""

    weight: torch.Tensor | None = None
    _: KW_ONLY
    kind: str = "rms"
    bias: torch.Tensor | None = None
    eps: float = 1e-6

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise ValueError(f"kind is {self.kind!r}; use one of {', '.join(_KINDS)}")
        if isinstance(self.eps, bool) or not isinstance(self.eps, int | float) or not 0 <= self.eps < math.inf:
            raise ValueError(f"eps is {self.eps!r}; use a finite number that is not negative")
        for name, tensor in (("weight", self.weight), ("bias", self.bias)):
            if tensor is not None:
                check_tensor(f"the norm's {name}", tensor, _FLOATS)
