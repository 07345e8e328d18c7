"""diffusers' group offloading to the disk, which writes each parameter as one plain tensor and so cannot take ours.

A group's quantized weights go to a file of their own. While they are offloaded, they are views of that mapped file.
"""

from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from diffusers.hooks.group_offloading import ModuleGroup

from .._checkpoints.native import write_tensors
from .._checkpoints.shards import Shards
from ..nn._parameter import QuantizedWeight


def _mapped_copies(weights: Sequence[QuantizedWeight], file: Path) -> dict[QuantizedWeight, QuantizedWeight]:
    parts: list[torch.Tensor] = []

    def listed(part: torch.Tensor) -> torch.Tensor:
        parts.append(part.cpu())
        return part

    for weight in weights:
        weight._storage.map(listed)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_tensors({str(number): part for number, part in enumerate(parts)}, file, {})
    stored = Shards.of([file], None).tensors
    mapped = (stored[str(number)] for number in range(len(parts)))
    return {weight: QuantizedWeight.around(weight._storage.map(lambda _: next(mapped))) for weight in weights}


def offload_quantized_weights_too() -> None:
    """Wraps the two methods that use the disk. A group with no quantized weight passes through unchanged."""
    offload, onload = ModuleGroup._offload_to_disk, ModuleGroup._onload_from_disk

    @wraps(offload)
    def offload_to_disk(group: Any) -> None:
        if weights := [tensor for tensor in group.tensor_to_key if type(tensor) is QuantizedWeight]:
            file = Path(group.safetensors_file_path).with_suffix(".narrowgemm.safetensors")
            group.narrowgemm_copies = _mapped_copies(weights, file)
            for weight in weights:
                del group.key_to_tensor[group.tensor_to_key.pop(weight)]
        offload(group)
        for weight, copy in getattr(group, "narrowgemm_copies", {}).items():
            weight.data = copy

    @wraps(onload)
    def onload_from_disk(group: Any) -> None:
        onload(group)
        for weight, copy in getattr(group, "narrowgemm_copies", {}).items():
            weight.data = copy.to(group.onload_device)

    ModuleGroup._offload_to_disk, ModuleGroup._onload_from_disk = offload_to_disk, onload_from_disk
