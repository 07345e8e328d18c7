"""What a back end provides: kernel records, and the plans that they make."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

from narrowgemm_formats import Layout

from .problems import CombineProblem, GemmProblem, Problem, QuantizeProblem, RouteProblem

Tensors = Mapping[str, torch.Tensor]
Launch = Callable[[Tensors], None]

ProblemT = TypeVar("ProblemT", bound=Problem)
ConfigT = TypeVar("ConfigT", bound=Hashable)


TUNED_RANK = 100


class Remediable(str):
    """A reason to reject that the user can remove, such as a compiler's version. Its text gives the remedy.

    If a general kernel then serves the call, dispatch warns once.
    """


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
    `features` names those that it implements, as `Problem.features` does. With a `target`, it runs only on that one.
    """

    problem_type: ClassVar[type[Problem]]
    name: str
    backend: str
    rank: int
    features: frozenset[str] = frozenset()
    target: str | None = None

    def declines(self, problem: ProblemT) -> str | None:
        """Why this kernel is not given the problem: the target, a feature that it lacks, or its own reason."""
        if self.target not in (None, problem.target.name):
            return f"it runs on {self.target}"
        if problem.features <= self.features:
            return self.rejects(problem)
        return f"it does not implement {', '.join(sorted(problem.features - self.features))}"

    def layouts_for(self, problem: ProblemT) -> Mapping[str, Sequence[str]]:
        """For each `Operand` field of the problem, the layouts that this kernel takes, best first."""
        return {}

    def handicap(self, problem: ProblemT) -> int:
        """For operands in the layouts that the caller has them in. A lower handicap wins over any rank."""
        return 0

    @abstractmethod
    def rejects(self, problem: ProblemT) -> str | None:
        """Why this kernel cannot serve the problem, whose features and layouts are among those that it lists."""

    @abstractmethod
    def configs(self, problem: ProblemT) -> Sequence[ConfigT]:
        """The legal configs, best guess first."""

    @abstractmethod
    def plan(self, problem: ProblemT, config: ConfigT) -> Plan:
        """Describe the launches without touching a device. Only here is the compiler imported."""


class GemmKernel(Kernel[GemmProblem, ConfigT]):
    """Layouts are listed best first; `prepare` gives a weight the first that can hold it."""

    problem_type = GemmProblem
    activation_layouts: tuple[str, ...] = ("plain",)
    weight_layouts: tuple[str, ...] = ("plain",)

    def layouts_for(self, problem: GemmProblem) -> Mapping[str, Sequence[str]]:
        ragged = problem.scheduler.grouped or problem.scheduler.counts
        return {"a": ("plain",) if ragged else self.activation_layouts, "w": self.weight_layouts}

    def handicap(self, problem: GemmProblem) -> int:
        """Repacking a weight on every call costs more than a tuned kernel saves, and unpacking never fails."""
        layouts = self.layouts_for(problem)["w"]
        return 0 if problem.w.layout in layouts else 1 if "plain" in layouts else 2

    @abstractmethod
    def accumulator(self, problem: GemmProblem, config: ConfigT) -> str:
        """The key of its error constant in `narrowgemm_reference.ACCUMULATORS`."""


class QuantizeKernel(Kernel[QuantizeProblem, ConfigT]):
    """`layouts` are those that it writes directly; any other is converted afterwards."""

    problem_type = QuantizeProblem
    layouts: tuple[str, ...] = ("plain",)

    def layouts_for(self, problem: QuantizeProblem) -> Mapping[str, Sequence[str]]:
        return {"out": self.layouts}


class RouteKernel(Kernel[RouteProblem, ConfigT]):
    problem_type = RouteProblem


class CombineKernel(Kernel[CombineProblem, ConfigT]):
    problem_type = CombineProblem


AnyKernel = Kernel[Any, Any]


@dataclass(frozen=True)
class Backend:
    """The object that an entry point in the group `narrowgemm.backends` names. `narrowgemm tune` writes `tables`."""

    kernels: tuple[AnyKernel, ...]
    layouts: tuple[Layout, ...] = ()
    tables: tuple[Path, ...] = ()
