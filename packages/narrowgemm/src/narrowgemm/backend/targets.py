"""The GPU that a problem is for."""

from functools import cache
from typing import NamedTuple

import torch

COMPUTE_UNITS = {"sm90": 132, "gfx950": 256, "gfx1250": 256}  # assumed when the GPU is not here to ask


class Target(NamedTuple):
    """`name` is an instruction set such as "sm90", or None for the CPU. `compute_units` counts SMs or CUs."""

    name: str | None
    compute_units: int = 1

    @staticmethod
    def named(name: str | None) -> "Target":
        """The usual GPU of that instruction set."""
        return Target(name, COMPUTE_UNITS.get(name or "", 1))

    def __str__(self) -> str:
        return self.name or "the CPU"


@cache
def device_target(device: torch.device) -> Target:
    if device.type in ("cpu", "meta"):
        return Target(None)
    if device.type != "cuda":
        raise ValueError(f"the tensors are on {device}; use the CPU or a CUDA or ROCm device")
    properties = torch.cuda.get_device_properties(device)
    name = str(properties.gcnArchName).split(":")[0] if torch.version.hip else f"sm{properties.major}{properties.minor}"
    return Target(name, int(properties.multi_processor_count))
