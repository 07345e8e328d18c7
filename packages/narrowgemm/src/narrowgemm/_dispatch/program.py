"""A call, described once: the tensors that it allocates, and the kernels that run on them in order."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..backend.operands import View
from ..backend.problems import Problem
from ..backend.records import TUNED_RANK, Remediable
from .select import Choice, choose, offers
from .settings import Settings

warned: set[str] = set()


class Step(NamedTuple):
    """`given` is the problem as the call has it. `tensors` maps the kernel's names for tensors to the program's."""

    given: Problem
    choice: Choice
    tensors: Mapping[str, str]
    writes: Sequence[str]

    @property
    def converts(self) -> bool:
        """Whether the kernel takes an operand in another layout than the call has."""
        return self.choice.problem is not self.given


@dataclass
class Program:
    """A tensor is an argument of the call, one of the `results` that it allocates, or a temporary.

    A call that no list of launches can serve as it stands has a `detour` instead: a function of the call that copies
    or converts something and calls again.
    """

    settings: Settings
    device: torch.device
    results: dict[str, View] = field(default_factory=dict)
    temporaries: dict[str, View] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    detour: Callable[[Any], Sequence[torch.Tensor]] | None = None

    def add(self, problem: Problem, reads: Mapping[str, str], writes: Mapping[str, str]) -> Step:
        self.steps.append(Step(problem, choose(problem, self.settings), {**reads, **writes}, tuple(writes)))
        return self.steps[-1]


def warn_if_needlessly_slow(step: Step, settings: Settings) -> None:
    """Once for each cause: a general kernel serves a product that a tuned one would, but for a thing easily mended."""
    forced = settings.backend or settings.kernel
    if forced or not 0 <= step.choice.kernel.rank < TUNED_RANK or not step.given.is_product:
        return
    for kernel, reason, _ in offers(step.given, settings, by_rank=True):
        if kernel.rank >= TUNED_RANK and (reason is None or isinstance(reason, Remediable)):
            remedy = reason or "the weight is not in its layout; pass it through prepare once, with this call's options"
            message = f"the slower {step.choice.kernel.name} runs in place of {kernel.name}: {remedy}"
            if message not in warned:
                warned.add(message)
                warnings.warn(message, stacklevel=2)
            return
