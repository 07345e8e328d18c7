"""The one path by which a chosen kernel reaches a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from ..backend.targets import device_target
from .memory import empty
from .select import Choice
from .settings import Settings, emulator

journals: ContextVar[tuple[list[Choice], ...]] = ContextVar("narrowgemm_journals", default=())


@contextmanager
def journal() -> Iterator[list[Choice]]:
    """Collect the choice behind every quantize and GEMM that runs inside the block."""
    choices: list[Choice] = []
    token = journals.set((*journals.get(), choices))
    try:
        yield choices
    finally:
        journals.reset(token)


def check_runnable(choice: Choice, device: torch.device, settings: Settings) -> None:
    available = device_target(device).name or settings.emulated
    if choice.kernel.backend != "reference" and choice.problem.target.name != available:
        raise ValueError(
            f"the target is {choice.problem.target.name}, but the tensors are on {device}"
            f"{f' ({available})' if available else ''}; move them to such a card, or leave the target unforced"
        )


def run(choice: Choice, inputs: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor], settings: Settings) -> None:
    """The plan's scratch is allocated here, unless it follows the results in `outputs`."""
    tensors, written = inputs | outputs, next(iter(outputs.values()))
    for name, size in choice.plan.scratch.items():
        if name not in tensors:
            tensors[name] = empty(written, (size,), (1,), torch.uint8)
    if settings.emulated:
        with emulator().read_only(*inputs.values()):
            _launch(choice, tensors)
    elif written.is_cuda and written.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(written.device):
            _launch(choice, tensors)
    else:
        _launch(choice, tensors)


def _launch(choice: Choice, tensors: dict[str, torch.Tensor]) -> None:
    for launch in choice.plan.launches:
        launch(tensors)
    for choices in journals.get():
        choices.append(choice)
