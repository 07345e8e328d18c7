"""A GEMM case as tensors: where they lie, what they hold, and whether the result is right."""

import math
from dataclasses import replace

import numpy as np
import torch

import narrowgemm as ng
from narrowgemm._dispatch.registry import find_layout
from narrowgemm._ops import gemm
from narrowgemm._tensor.arrays import to_numpy
from narrowgemm._tensor.dtypes import STORAGE, as_bytes
from narrowgemm.testing import expect_gemm
from narrowgemm_formats import TiledLayout

from .arena import POISON, Arena, room_for, twin
from .cases import FLOATS
from .values import gemm_operand, has_wide_range


def _with_poisoned_padding(layout):
    if not isinstance(layout, TiledLayout):
        return layout
    tilings = {part: tiling for part in ("data", "scale") if (tiling := getattr(layout, part))}
    return replace(layout, **{part: replace(tiling, fill=POISON) for part, tiling in tilings.items()})


class _Operand:
    def __init__(self, arena, stored, shape):
        self.kind, self.shape, self.layout = stored.kind, shape, find_layout(stored.layout)
        if stored.kind in FLOATS:
            self.format, self.slots = None, [arena.add(getattr(torch, stored.kind), shape, stored.data)]
            return
        self.format = format = ng.Format.of(stored.kind)
        data, scale = self.layout.stored_shapes(format, shape)
        self.slots = [
            arena.add(STORAGE[format.element], data, stored.data),
            arena.add(STORAGE[format.scale], scale or format.scale_shape(shape), stored.scale),
        ]

    def on(self, buffer):
        parts = [slot.on(buffer) for slot in self.slots]
        if self.format is None:
            return parts[0]
        return ng.QTensor.from_parts(*parts, self.format, layout=self.layout.name, shape=self.shape)

    def write(self, buffer, value):
        """Returns the plain operand that the buffer then stands for."""
        if self.format is None:
            self.slots[0].write(buffer, value)
            return self.on(buffer)
        parts = _with_poisoned_padding(self.layout).pack(
            as_bytes(value.data), as_bytes(value.scale), self.format, self.shape
        )
        for slot, part in zip(self.slots, parts, strict=True):
            slot.write(buffer, part)
        data, scale = (
            slot.on(buffer) if 0 in slot.strides else plain
            for slot, plain in zip(self.slots, (value.data, value.scale), strict=True)
        )
        return ng.QTensor(data, scale, self.format)


class GemmCall:
    def __init__(self, case):
        self.case, self.arena, self.dtype = case, Arena(), getattr(torch, case.out)
        a_batch, w_batch = (case.leading if name in case.batched else () for name in "aw")
        self.shape = (*case.leading, case.m, case.n)
        self.a = _Operand(self.arena, case.a, (*a_batch, case.m, case.k))
        self.w = _Operand(self.arena, case.w, (*w_batch, case.n, case.k))
        self.bias = case.bias and _Operand(self.arena, case.bias, (*w_batch, case.n))
        self.outputs = [self.arena.add(self.dtype, self.shape, case.out_data)] if case.out_data else []
        self.result_bytes = room_for(max(math.prod(self.shape), case.m, case.n, case.m * case.n) * 4)

    def _inputs(self, buffer):
        return self.a.on(buffer), self.w.on(buffer), self.bias and self.bias.on(buffer)

    def problem(self, settings):
        buffer = torch.empty(self.arena.size, dtype=torch.uint8)
        out = self.outputs[0].on(buffer) if self.outputs else torch.empty(self.shape, dtype=self.dtype)
        options = {"activation": self.case.activation, "fast_accum": self.case.fast_accum}
        return gemm.GemmCall(*self._inputs(buffer), out=out, **options).problem(settings)

    def write(self, buffer):
        """Returns the plain inputs."""
        case, random = self.case, np.random.default_rng(self.case.seed)
        side = (-1) ** case.seed * (has_wide_range(case.a.kind) and has_wide_range(case.w.kind))
        special, _, where = (case.special or "").partition(" in ")

        def filled(operand, side=0, special=None):
            return operand.write(buffer, gemm_operand(random, operand.kind, operand.shape, case.values, side, special))

        a, w = filled(self.a, side, where == "a" and special), filled(self.w, -side, where == "w" and special)
        return a, w, self.bias and filled(self.bias)

    def run(self, buffer):
        case, (a, w, bias) = self.case, self._inputs(buffer)
        out = self.outputs[0].on(buffer) if self.outputs else None
        options = {"activation": case.activation, "out_dtype": self.dtype, "fast_accum": case.fast_accum}
        return ng.gemm(a, w, bias=bias, out=out, **options)

    def check(self, result, buffer, inputs, choice):
        """Small whole numbers add exactly in any accumulator, so they are held to float64's bound."""
        (a, w, bias), case = inputs, self.case
        exact = case.values == "exact"
        accumulator = "float64" if exact or choice is None else choice.kernel.accumulator(choice.problem, choice.config)
        expected = expect_gemm(
            a, w, accumulator=accumulator, out_dtype=self.dtype, bias=bias, activation=case.activation
        )
        expected.check(to_numpy(twin(result, buffer)))
