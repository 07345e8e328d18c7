"""What every workload provides."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import torch

from ..._dispatch.running import run
from ..._dispatch.settings import current_settings
from ...backend import Choice
from ..cases import Case
from ..timing import Call

Tensors = dict[str, torch.Tensor]

_MOST_CALLS = 12
_GRAPH_MICROSECONDS = 600  # long enough that a graph's own launch is lost in it, and too short to heat the GPU
_HOT_MICROSECONDS = 100
_OPERATIONS_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 1.2e9, 3e6  # rough, and only for sizing graphs


class Workload(ABC):
    """`choice` is what dispatch does with the case, and `nbytes` the least that a call can read and write."""

    case: Case
    choice: Choice
    nbytes: int
    operations: int = 0

    @abstractmethod
    def tensors(self, copy: int) -> tuple[Tensors, Tensors]:
        """The inputs and outputs of one of the calls that a graph holds."""

    @abstractmethod
    def check(self, config: Hashable) -> None:
        """Raise `MismatchError` unless every element that the first of `calls` wrote is right."""

    @property
    def _rough_microseconds(self) -> float:
        return max(self.operations / _OPERATIONS_PER_MICROSECOND, self.nbytes / _BYTES_PER_MICROSECOND)

    @property
    def count(self) -> int:
        """The calls of one contender: those of its graph, and one to lead in."""
        return 1 + max(1, min(_MOST_CALLS, int(_GRAPH_MICROSECONDS / self._rough_microseconds)))

    @property
    def rest(self) -> float:
        """Seconds for the GPU to cool between repetitions."""
        return 4e-6 * self._rough_microseconds if self._rough_microseconds > _HOT_MICROSECONDS else 0.0

    def calls(self, config: Hashable, count: int) -> list[Call]:
        """On distinct cold copies. They allocate nothing, since each graph would keep a pool of its own for that."""
        choice, settings = replace(self.choice, config=config), current_settings()
        tensors = [self.tensors(copy) for copy in range(count)]
        like = next(iter(tensors[0][1].values()))
        scratch = {name: like.new_empty(size, dtype=torch.uint8) for name, size in choice.plan.scratch.items()}
        return [partial(run, choice, inputs, outputs | scratch, settings) for inputs, outputs in tensors]

    def poison(self) -> None:
        for output in self.tensors(0)[1].values():
            output.view(torch.uint8).fill_(0xFF)

    def checked_calls(self, config: Hashable, count: int) -> list[Call]:
        calls = self.calls(config, count)
        self.poison()
        calls[0]()
        self.check(config)
        return calls
