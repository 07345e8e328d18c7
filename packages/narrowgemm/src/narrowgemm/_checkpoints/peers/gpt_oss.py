"""gpt-oss's MXFP4 experts, which are recognized by their tensors' names."""

import re
from functools import partial

import torch

from ..._tensor.qtensor import QTensor
from ..weights import StoredWeight, Weight, check_finite, loaded_size
from .layer import Tensors, with_activations

_PART = re.compile(r"(.+)([._])(blocks|scales)")


def _read(names: tuple[str, str], parts: Tensors) -> Weight:
    for name in names:
        if name not in parts:
            raise ValueError(f"{name!r} is missing")
    blocks, scales = (parts[name] for name in names)
    if blocks.ndim < 3 or blocks.shape != (*scales.shape, 16):
        raise ValueError(
            f"its blocks have shape {list(blocks.shape)} and its scales {list(scales.shape)}; "
            "they should be [E, N, K/32, 16] and [E, N, K/32]"
        )
    return check_finite(with_activations(QTensor.from_parts(blocks.flatten(-2), scales, "mxfp4"), None))


def take_experts(tensors: Tensors) -> dict[str, StoredWeight]:
    """Removes each stack of experts from `tensors`, and gives it as `<stack>.weight`, of shape `[E, N, K]`."""
    found = [_PART.fullmatch(name) for name, tensor in tensors.items() if tensor.dtype == torch.uint8]
    stacks = {part[1]: (f"{part[1]}{part[2]}blocks", f"{part[1]}{part[2]}scales") for part in found if part}
    weights = {}
    for stack, names in stacks.items():
        parts = {name: tensors.pop(name) for name in names if name in tensors}
        weights[f"{stack}.weight"] = StoredWeight(partial(_read, names, parts), loaded_size(parts.values()))
    return weights
