"""What a back end provides: kernel records, and the plans that they make."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from narrowgemm_formats import Layout

from .problems import GemmProblem, QuantizeProblem

Tensors = Mapping[str, torch.Tensor]
Launch = Callable[[Tensors], None]

ProblemT = TypeVar("ProblemT", GemmProblem, QuantizeProblem)
ConfigT = TypeVar("ConfigT", bound=Hashable)


@dataclass(frozen=True)
class Plan:
    """Launches in order, and the bytes of uninitialized scratch that each call allocates for them.

    A launch gets every tensor by name. Each starts at its view's first element and covers the same
    memory, but may have the caller's own shape: sizes and strides come from the problem.
    """

    launches: tuple[Launch, ...]
    scratch: Mapping[str, int] = field(default_factory=dict)


class Kernel(ABC, Generic[ProblemT, ConfigT]):
    """One record drives dispatch, tests, tuning and offline compilation.

    Of the kernels that accept a problem the highest `rank` wins: general ones are 0, tuned ones 100 and up.
    """

    name: str
    backend: str
    rank: int

    @abstractmethod
    def rejects(self, problem: ProblemT) -> str | None:
        """Why this kernel cannot serve the problem, whose operands are in layouts that it lists."""

    @abstractmethod
    def configs(self, problem: ProblemT) -> Sequence[ConfigT]:
        """The legal configs, best guess first."""

    @abstractmethod
    def plan(self, problem: ProblemT, config: ConfigT) -> Plan:
        """Describe the launches without touching a device. Only here is the compiler imported."""


class GemmKernel(Kernel[GemmProblem, ConfigT]):
    """Layouts are listed best first; `prepare` gives a weight the first that can hold it."""

    activation_layouts: tuple[str, ...] = ("plain",)
    weight_layouts: tuple[str, ...] = ("plain",)

    @abstractmethod
    def accumulator(self, problem: GemmProblem, config: ConfigT) -> str:
        """The key of its error constant in `narrowgemm_reference.ACCUMULATORS`."""


class QuantizeKernel(Kernel[QuantizeProblem, ConfigT]):
    """`layouts` are those that it writes directly; any other is converted afterwards."""

    layouts: tuple[str, ...] = ("plain",)


AnyKernel = GemmKernel[Any] | QuantizeKernel[Any]


@dataclass(frozen=True)
class Backend:
    """The object that an entry point in the group `narrowgemm.backends` names. `narrowgemm tune` writes `tables`."""

    kernels: tuple[AnyKernel, ...]
    layouts: tuple[Layout, ...] = ()
    tables: tuple[Path, ...] = ()
