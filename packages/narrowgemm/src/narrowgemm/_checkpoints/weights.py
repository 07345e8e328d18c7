"""A checkpoint's quantized weights and other tensors, whoever wrote them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from .._tensor.qtensor import QTensor
from ..nn import Scheme

# The smallest code, without its sign, that is a NaN or an infinity.
_FIRST_SPECIAL = {torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C}


class Weight(NamedTuple):
    """`scheme` is None for a bare QTensor. `input_scale` is the activations' static scale, as float32 `[1]`."""

    values: QTensor
    scheme: Scheme | None = None
    input_scale: torch.Tensor | None = None


class StoredWeight(NamedTuple):
    """A weight that is unpacked only when it is wanted. `read` raises `ValueError`; `nbytes` is close to its size."""

    read: Callable[[], Weight]
    nbytes: int


class Derived(NamedTuple):
    """A tensor that is made from stored ones when it is wanted, such as a stack of experts.

    `dtype` is theirs, if they all have one.
    """

    read: Callable[[], torch.Tensor]
    dtype: torch.dtype | None = None


Source = torch.Tensor | Derived


def value_of(source: Source) -> torch.Tensor:
    return source.read() if isinstance(source, Derived) else source


def loaded_size(parts: Iterable[torch.Tensor]) -> int:
    """16-bit scales are widened to float32."""
    return sum(part.nbytes * (2 if part.element_size() == 2 else 1) for part in parts)


def _is_finite(part: torch.Tensor) -> bool:
    """In numpy, whose calls cost far less than torch's, since a checkpoint may have 100,000 tensors."""
    if part.numel() == 0 or not part.is_floating_point():
        return True
    if part.dtype in _FIRST_SPECIAL:
        codes, first = part.view(torch.uint8).numpy(), _FIRST_SPECIAL[part.dtype]
        return bool(codes.view(np.int8).max() < first and codes.max() < 0x80 + first)
    return bool(np.isfinite(part.float().numpy()).all())


def check_finite(weight: Weight) -> Weight:
    q = weight.values
    parts = q.parts | ({} if weight.input_scale is None else {"input_scale": weight.input_scale})
    for name, part in parts.items():
        if not _is_finite(part) or (name == "scale" and q.format.scale == "e8m0" and (part == 0xFF).any()):
            raise ValueError(f"its {'weight' if name == 'data' else name} holds a NaN or an infinity")
    return weight
