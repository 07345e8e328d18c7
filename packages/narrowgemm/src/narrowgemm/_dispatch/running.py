"""Running a program: on tensors the first time, and on bare addresses from then on where its launches allow."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import torch

from narrowgemm_formats import ceil_div

from ..backend.targets import device_target
from . import torch_internals
from .aliasing import check_apart
from .cache import launches
from .program import Program, warn_if_needlessly_slow
from .select import Choice
from .settings import Settings, emulator

_WORKSPACE_ALIGNMENT = 256

_journals: ContextVar[tuple[list[Choice], ...]] = ContextVar("narrowgemm_journals", default=())


@contextmanager
def journal() -> Iterator[list[Choice]]:
    """Collect the choice behind every kernel that runs inside the block."""
    choices: list[Choice] = []
    token = _journals.set((*_journals.get(), choices))
    try:
        yield choices
    finally:
        _journals.reset(token)


def check_runnable(choice: Choice, device: torch.device, settings: Settings) -> None:
    available = device_target(device).name or settings.emulated
    if choice.kernel.backend != "reference" and choice.problem.target.name != available:
        raise ValueError(
            f"the target is {choice.problem.target}, but the tensors are on {device}"
            f"{f' ({available})' if available else ''}; move them to such a GPU, or leave the target unforced"
        )


def run(choice: Choice, inputs: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor], settings: Settings) -> None:
    """One kernel on named tensors. The plan's scratch is allocated here, unless it follows the results in `outputs`."""
    tensors, written = inputs | outputs, next(iter(outputs.values()))
    for name, size in choice.plan.scratch.items():
        if name not in tensors:
            tensors[name] = written.new_empty(size=(size,), dtype=torch.uint8)
    with ExitStack() as stack:
        if settings.emulated:
            stack.enter_context(emulator().read_only(*inputs.values()))
        if written.is_cuda:
            stack.enter_context(torch.cuda.device(written.device))
        for launch in choice.plan.launches:
            launch(tensors)
    for choices in _journals.get():
        choices.append(choice)


class _Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Place(NamedTuple):
    """`offset` bytes past one of a call's addresses: those of its arguments, its results and its workspace."""

    address: int
    offset: int


class ReadyProgram:
    """It serves every call whose tensors, called `arguments`, differ from the first's in their addresses alone."""

    def __init__(self, program: Program, arguments: Sequence[str]) -> None:
        for step in program.steps:
            check_runnable(step.choice, program.device, program.settings)
            warn_if_needlessly_slow(step, program.settings)
        self._program, self._arguments = program, arguments
        self._choices = [step.choice for step in program.steps]
        written = {step.tensors[name] for step in program.steps for name in step.writes}
        self._overwritten = [name for name in arguments if name in written]
        self._gpu: int | None = None  # set once the launches have run there, and can run again on addresses

        # The temporaries and the kernels' scratch share one workspace, since each allocation costs the host 2 µs.
        sizes: dict[Any, int] = {
            name: math.prod(view.shape) * view.dtype.itemsize for name, view in program.temporaries.items()
        }
        for index, choice in enumerate(self._choices):
            sizes |= {(index, name): size for name, size in choice.plan.scratch.items()}
        self._offsets, self.workspace_bytes = {}, 0
        for name, size in sizes.items():
            self._offsets[name] = self.workspace_bytes
            self.workspace_bytes += ceil_div(size, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
        self._allocations = [_Allocation(view.shape, view.strides, view.dtype) for view in program.results.values()]
        self._allocations += [_Allocation((self.workspace_bytes,), (1,), torch.uint8)] * bool(sizes)
        self._result_count = len(program.results)

    def __call__(self, tensors: Sequence[torch.Tensor | None], addresses: list[int]) -> Sequence[torch.Tensor]:
        """`addresses` has one entry for each tensor that is not None."""
        gpu = self._gpu
        if gpu is None or gpu != torch_internals.current_device():
            return self._on_tensors(self._named(tensors))
        allocated = []
        for allocation in self._allocations:
            tensor = torch_internals.empty_on_current_gpu(*allocation)
            allocated.append(tensor)
            addresses.append(tensor.data_ptr())
        stream = torch_internals.current_stream(gpu)
        key = (self, stream, *addresses)
        bound = launches.get(key)
        if bound is None:
            if self._overwritten:
                self._check_aliasing(self._named(tensors))
            bound = launches.add(key, self._at(gpu, stream, addresses))
        for launch in bound:
            launch()
        for choices in _journals.get():
            choices += self._choices
        return allocated[: self._result_count]

    def _named(self, tensors: Sequence[torch.Tensor | None]) -> dict[str, torch.Tensor]:
        return dict(zip(self._arguments, [tensor for tensor in tensors if tensor is not None], strict=True))

    def _check_aliasing(self, arguments: Mapping[str, torch.Tensor]) -> None:
        for name in self._overwritten:
            check_apart(name, arguments)

    def _on_tensors(self, named: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """Each temporary is an allocation of its own here, so that the emulator and sanitizers see its bounds."""
        self._check_aliasing(named)
        program, like = self._program, next(iter(named.values()))
        for name, view in (program.results | program.temporaries).items():
            named[name] = like.new_empty(size=view.shape, dtype=view.dtype)
        for step in program.steps:
            inputs = {name: named[ours] for name, ours in step.tensors.items()}
            outputs = {name: inputs.pop(name) for name in step.writes}
            run(step.choice, inputs, outputs, program.settings)
        rebindable = all(hasattr(launch, "at") for choice in self._choices for launch in choice.plan.launches)
        if rebindable and like.is_cuda:
            self._gpu = like.get_device()
        return [named[name] for name in program.results]

    @cached_property
    def _places(self) -> list[dict[str, _Place]]:
        """For each step, by the kernel's names for its tensors."""
        names = (*self._arguments, *self._program.results)
        where: dict[Any, _Place] = {name: _Place(index, 0) for index, name in enumerate(names)}
        where |= {name: _Place(len(names), offset) for name, offset in self._offsets.items()}
        return [
            {name: where[ours] for name, ours in step.tensors.items()}
            | {name: where[index, name] for name in step.choice.plan.scratch}
            for index, step in enumerate(self._program.steps)
        ]

    def _at(self, gpu: int, stream: int, addresses: Sequence[int]) -> list[Callable[[], object]]:
        """Each layer of a model comes here at every new M, so all that they share is worked out once."""
        bound = []
        for choice, places in zip(self._choices, self._places, strict=True):
            named = {name: addresses[index] + offset for name, (index, offset) in places.items()}
            for launch in choice.plan.launches:
                bound.append(launch.at(gpu, stream, named))  # type: ignore[attr-defined]
        return bound
