"""The GPU that a problem is for."""

import ctypes
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch

COMPUTE_UNITS = {"sm90": 132, "gfx950": 256, "gfx1250": 256}  # assumed when the GPU is not here to ask

_OLDEST_SM = 89  # the first with fp8 matrix instructions
_STRICT = "-strict"
_HIP_ASIC_REVISION = 10012  # hipDeviceAttributeAsicRevision


class Target(NamedTuple):
    """`name` is an instruction set such as "sm90", or None for the CPU. `compute_units` counts SMs or CUs.

    `present` says that this is a GPU of this machine, and not one that is emulated or only compiled for.

    `first_stepping` marks gfx1250's A0 silicon. It lacks the 32x16 fp4 WMMA and the unscaled 8-bit WMMAs of K = 128.
    Newer ROCm names it "gfx1250-strict" and loads only code that was compiled for that name; `strict` is then set too.
    """

    name: str | None
    compute_units: int = 1
    present: bool = False
    first_stepping: bool = False
    strict: bool = False

    @staticmethod
    def named(name: str | None) -> "Target":
        """The usual GPU of that instruction set."""
        if name and name.endswith(_STRICT):
            return Target.named(name.removesuffix(_STRICT))._replace(first_stepping=True, strict=True)
        return Target(name, COMPUTE_UNITS.get(name or "", 1))

    @property
    def unsupported(self) -> str | None:
        """Why no kernel of narrowgemm's own runs on this GPU, if so."""
        name = self.name
        if name is None or name in COMPUTE_UNITS or (name.startswith("sm") and int(name[2:]) >= _OLDEST_SM):
            return None
        return (
            f"narrowgemm has no kernels for this GPU, {name}; it runs on AMD gfx950 (MI350X, MI355X) and gfx1250, "
            f"on NVIDIA sm{_OLDEST_SM} and newer, and on CPU tensors"
        )

    def __str__(self) -> str:
        """The name that its compiler takes."""
        return f"{self.name}{_STRICT * self.strict}" if self.name else "the CPU"


def _asic_revision(device: torch.device) -> int:
    """Torch does not report it, so this asks the HIP library that torch has loaded. 0 is the safe answer on failure."""
    index = torch.cuda.current_device() if device.index is None else device.index
    revision = ctypes.c_int(0)
    with suppress(AttributeError):
        ctypes.CDLL(torch._C.__file__).hipDeviceGetAttribute(ctypes.byref(revision), _HIP_ASIC_REVISION, index)
    return revision.value


@cache
def device_target(device: torch.device) -> Target:
    if device.type in ("cpu", "meta"):
        return Target(None)
    if device.type != "cuda":
        raise ValueError(f"the tensors are on {device}; use the CPU or a CUDA or ROCm device")
    properties = torch.cuda.get_device_properties(device)
    name = str(properties.gcnArchName).split(":")[0] if torch.version.hip else f"sm{properties.major}{properties.minor}"
    target = Target.named(name)._replace(compute_units=int(properties.multi_processor_count), present=True)
    return target._replace(first_stepping=_asic_revision(device) == 0) if name == "gfx1250" else target
