"""A case's tensors on the device, with all that is needed to run any config on them and check every element."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..cases import Case, weight_of
from ..machine import Machine
from .base import Workload
from .gemm import Gemm, Weight, gemm_of
from .layer import Layer, LayerParts
from .quantize import Quantize

__all__ = ["Gemm", "Layer", "Quantize", "Workload", "Workloads"]

Shared = TypeVar("Shared")


def _bytes_needed(case: Case) -> int:
    """Roughly: a few matrices in float64, several copies of a stack, and the rows with their expected values."""
    matrix, rows = case.n * case.k * (3 if case.top_k else 1), case.m * max(case.top_k, 1)
    rows *= case.experts if "masked" in case.options else 1
    weights = matrix * (24 * case.batch if not case.experts else 24 * min(case.experts, 7) + 5 * case.experts)
    return weights + case.batch * rows * (12 * case.k + 10 * case.n)


class Workloads:
    """Makes each case's workload, and keeps the last weight for the next case."""

    def __init__(self, machine: Machine, preshuffle: bool = True) -> None:
        self._machine, self._preshuffle = machine, preshuffle
        self._shared: dict[object, Any] = {}

    def _weight(self, case: Case, make: Callable[[Case, Machine, bool], Shared]) -> Shared:
        if weight_of(case) not in self._shared:
            self._shared.clear()
            self._shared[weight_of(case)] = make(case, self._machine, self._preshuffle)
        shared: Shared = self._shared[weight_of(case)]
        return shared

    def of(self, case: Case) -> Workload:
        if (needed := _bytes_needed(case)) > self._machine.memory:
            raise ValueError(f"it needs about {needed / 1e9:.0f} GB, and there are {self._machine.memory / 1e9:.0f}")
        if not case.weights:
            return Quantize(case, self._machine)
        if case.top_k:
            return Layer(case, self._weight(case, LayerParts))
        return gemm_of(case, self._weight(case, Weight.of))

    def tunable(self, case: Case) -> Sequence[Workload]:
        """Those of one kernel each: a layer's two GEMMs, or else the case's own."""
        workload = self.of(case)
        return workload.gemms() if isinstance(workload, Layer) else [workload]
