"""What every peer provides. A peer is given our codes and scales, and is timed only once its result is checked."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import torch

import narrowgemm as ng

from ..checks import NEAR, Operand, check_near, values_of
from ..experts import LayerWeights, Routing
from ..timing import Call, cold_copies

REFUSALS = (AssertionError, ImportError, RuntimeError, ValueError)

Multiply = Callable[[Any], torch.Tensor]


def imported(name: str) -> Any:
    """No peer is a dependency, so each is imported at its first use."""
    return import_module(name)


def column_major(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.mT.contiguous().mT


class Peer(ABC):
    """`modes` are the pairs of activations and weights that it has a kernel for, in the given `packages`."""

    name: ClassVar[str]
    packages: ClassVar[tuple[str, ...]] = ()
    modes: ClassVar[Collection[tuple[str, str]]]

    @classmethod
    def serves(cls, activations: str, weights: str) -> bool:
        return (activations, weights) in cls.modes and all(map(find_spec, cls.packages))


class GemmPeer(Peer):
    tolerance = NEAR

    def __init__(self, w: ng.QTensor, activations: str) -> None:
        self.w, self.activations = w, activations
        self._copies = [self.stored()]

    def stored(self) -> Any:
        """The weight in the peer's own form."""
        return self.w.data

    def copy(self, stored: Any) -> Any:
        return stored.clone()

    @abstractmethod
    def multiplier(self, a: Operand) -> Multiply:
        """A function from a stored weight to its product with `a`. What is done before it is called is not timed."""

    def copies(self, count: int) -> list[Any]:
        self._copies += [self.copy(self._copies[0]) for _ in range(count - len(self._copies))]
        return self._copies[:count]

    def calls(self, a: Operand, most: int = 256) -> list[Call]:
        """One for each cold copy of the weight."""
        multiply = self.multiplier(a)
        expected = values_of(a, torch.bfloat16) @ values_of(self.w, torch.bfloat16).T
        check_near(multiply(self._copies[0]), expected, self.tolerance)
        return [partial(multiply, stored) for stored in self.copies(cold_copies(self.w.nbytes, most))]


class LayerPeer(Peer):
    """From float tokens and their routing to the summed output. H and I must be in `multiples` of these sizes."""

    def __init__(self, weights: LayerWeights, activations: str) -> None:
        self.weights, self.activations = weights, activations

    @staticmethod
    def multiples(weights: str) -> tuple[int, int]:
        return (1, 1) if weights in ("mxfp4", "nvfp4", "fp8_row") else (128, 128)

    @abstractmethod
    def __call__(self, x: torch.Tensor, routing: Routing) -> torch.Tensor: ...

    def check(self, y: torch.Tensor, x: torch.Tensor, routing: Routing) -> None:
        """Each peer quantizes activations in its own way, so the result that is expected has them unquantized."""
        check_near(y, self.weights.expected(x, routing), 0.1 if self.activations.startswith("fp8") else 0.03)
