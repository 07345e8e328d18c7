"""A quantizer case as tensors: where they lie, what they hold, and whether the result is right."""

from dataclasses import replace

import numpy as np
import torch

import narrowgemm as ng
from narrowgemm._ops import quantize
from narrowgemm._tensor.dtypes import STORAGE, as_bytes
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import Target
from narrowgemm.testing import check_quantized

from .arena import Arena, room_for, twin
from .values import quantizer_input, random_scale


class QuantizeCall:
    outputs = ()

    def __init__(self, case):
        self.case, self.arena, self.format = case, Arena(), ng.Format.of(case.format)
        shape = (*case.leading, case.m, case.k)
        self.x = self.arena.add(getattr(torch, case.x.kind), shape, case.x.data)
        scale = (STORAGE[self.format.scale], self.format.scale_shape(shape), case.static)
        self.scale = case.static and self.arena.add(*scale)
        largest = quantize.QuantizeCall(torch.empty([max(size, 2) for size in shape], device="meta"), self.format)
        tiled = quantize.QuantizeCall(torch.empty(shape, device="meta"), self.format, layout=case.layout)
        self.result_bytes = 2 * room_for(max(call.unwritten("meta").nbytes for call in (largest, tiled)))

    def _inputs(self, buffer):
        return self.x.on(buffer), self.scale and self.scale.on(buffer)

    def problem(self, settings):
        (x, scale), case = self._inputs(torch.empty(self.arena.size, dtype=torch.uint8)), self.case
        rule = None if case.static else self.format.scale_rule(case.rounding)
        problem = quantize.QuantizeCall(x, self.format, rule, case.layout, scale).problem(settings)
        return replace(problem, target=Target(settings.target, case.processors))

    def write(self, buffer):
        """Returns the inputs."""
        case, random, shape = self.case, np.random.default_rng(self.case.seed), self.x.shape
        self.x.write(buffer, quantizer_input(random, case.x.kind, shape, self.format, case.values, case.special))
        if self.scale:
            self.scale.write(buffer, random_scale(random, self.format, shape, -4, case.values == "ties"))
        return self._inputs(buffer)

    def run(self, buffer):
        x, scale = self._inputs(buffer)
        return ng.quantize(x, self.format, scale=scale, rounding=self.case.rounding, layout=self.case.layout)

    def check(self, result, buffer, inputs, choice):
        (x, scale), q = inputs, replace(result, data=twin(result.data, buffer), scale=twin(result.scale, buffer))
        check_quantized(q, x, scale=scale, rounding=self.case.rounding)
        repacked = in_layout(q.plain(), q.layout)
        for ours, theirs in ((q.data, repacked.data), (q.scale, repacked.scale)) if q.layout != "plain" else ():
            assert torch.equal(as_bytes(ours), as_bytes(theirs)), "the layout's padding is not all written"
