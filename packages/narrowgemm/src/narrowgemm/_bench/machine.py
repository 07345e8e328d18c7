"""Where the work runs: on the GPU, or in the emulator, which checks results and has no clock."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import NamedTuple

import torch

from .._dispatch.settings import use
from ..backend.targets import device_target


class Machine(NamedTuple):
    name: str
    device: torch.device
    memory: int
    timed: bool


def _gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def present_target() -> str | None:
    device = _gpu()
    return None if device is None else device_target(device).name


@contextmanager
def machine_for(target: str | None, backend: str | None = None) -> Iterator[Machine]:
    with ExitStack() as stack:
        stack.enter_context(use(backend=backend))
        if (device := _gpu()) is not None and target in (None, present_target()):
            properties = torch.cuda.get_device_properties(device)
            yield Machine(properties.name, device, properties.total_memory, timed=True)
            return
        if target is None or not target.startswith("gfx"):
            raise ValueError(
                f"there is no {target or 'GPU'} here to time; "
                "--target gfx950 or gfx1250 checks that target's kernels in the emulator, untimed"
            )
        if absent := [module for module in ("narrowgemm_emulator", "triton") if find_spec(module) is None]:
            raise ValueError(f"there is no {target} here, and emulating it needs {absent[0]}")
        from narrowgemm_emulator import emulate

        stack.enter_context(emulate(target))
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        yield Machine(f"emulated {target}", torch.device("cpu"), memory, timed=False)
