"""A whole mixture-of-experts layer, which is timed as one call and tuned as its two GEMMs."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch

from ..._dispatch.settings import current_settings
from ..._ops.library import program_of
from ..._ops.moe import moe_call
from ..cases import FLOATS, Case
from ..checks import gaussian_operand
from ..experts import LayerShape, LayerWeights, OurLayer, routings
from ..machine import Machine
from ..timing import Call
from .base import Tensors, Workload
from .gemm import Gemm, Weight


class LayerParts:
    """What the cases of one layer share."""

    def __init__(self, case: Case, machine: Machine, preshuffle: bool) -> None:
        weights = LayerWeights(LayerShape(case.experts, case.top_k, case.k, case.n), case.weights, machine.device)
        self.layer = layer = OurLayer(weights, FLOATS.get(case.activations, case.activations))
        layer.experts = layer.experts if preshuffle else layer.experts.plain()
        self.weights = [
            Weight(weights.gate_up, case.experts, layer.experts.gate_up),
            Weight(weights.down, case.experts, layer.experts.down),
        ]


class Layer(Workload):
    """`choice` is that of its first GEMM."""

    def __init__(self, case: Case, parts: LayerParts) -> None:
        self.case, self._parts, self.weights, device = case, parts, parts.layer.weights, parts.layer.experts.device
        x = gaussian_operand(FLOATS.get(case.activations, torch.bfloat16), (case.m, case.k), device, seed=1)
        assert isinstance(x, torch.Tensor)
        self.x, self.out, self.routings = x, torch.empty_like(x), routings(self.weights.shape, case.m, 13, device)
        self._options: dict[str, Any] = {name: name in case.options for name in ("fast_accum", "batch_invariant")}
        call = moe_call(x, parts.layer.experts, *self.routings[0], out=self.out, **self._options)
        steps = program_of(call, device, current_settings()).steps
        self.choices = [step.choice for step in steps if step.given.is_product]
        self.choice, self.operations = self.choices[0], 6 * case.m * case.top_k * case.n * case.k
        self.nbytes = self.weights.bytes_read(self.routings[0]) + 2 * x.nbytes

    def tensors(self, copy: int) -> tuple[Tensors, Tensors]:
        return {"x": self.x}, {"out": self.out}

    def calls(self, config: Hashable, count: int) -> list[Call]:
        """Only the first writes `out`, since each routing has its own result."""
        first, *others = (self.routings[copy % len(self.routings)] for copy in range(count))
        call = partial(self._parts.layer, self.x, **self._options)
        return [partial(call, first, out=self.out), *(partial(call, routing) for routing in others)]

    def check(self, config: Hashable) -> None:
        self._parts.layer.check(self.out, self.x, self.routings[0])

    def gemms(self) -> list[Gemm]:
        gemms, ids = [], [routing.ids.view(-1) for routing in self.routings]
        for choice, weight in zip(self.choices, self._parts.weights, strict=True):
            problem, kind = choice.problem, FLOATS.get(self.case.activations, self.case.activations)
            a = gaussian_operand(kind, (problem.a.data.shape[1], problem.k), self.x.device, seed=1)
            out = self.x.new_empty(problem.out.shape[1:])
            gemms.append(Gemm(self.case, choice, a, weight, out, ids))
        return gemms
