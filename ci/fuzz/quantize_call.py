"""A quantizer case as tensors: where they lie, what they hold, and whether the result is right."""

from dataclasses import replace

import numpy as np
import torch

import narrowgemm as ng
from narrowgemm._ops.matrices import describe
from narrowgemm._ops.quantize import allocate, folded
from narrowgemm._tensor.dtypes import STORAGE, as_bytes
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import QuantizeProblem, Target, View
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
        largest = allocate(torch.empty([max(size, 2) for size in shape], device="meta"), self.format, "plain")
        tiled = allocate(torch.empty(shape, device="meta"), self.format, case.layout)
        self.result_bytes = 2 * room_for(max(largest.nbytes, tiled.nbytes))

    def _inputs(self, buffer):
        return self.x.on(buffer), self.scale and self.scale.on(buffer)

    def problem(self, settings):
        (x, scale), case = self._inputs(torch.empty(self.arena.size, dtype=torch.uint8)), self.case
        matrices, q = folded(x, allocate(x, self.format, case.layout, scale))
        rule = None if case.static else self.format.scale_rule(case.rounding)
        return QuantizeProblem(
            Target(settings.target, case.processors),
            View.of(matrices),
            self.format,
            describe(q),
            rule,
            bool(case.static),
        )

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
