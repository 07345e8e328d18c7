"""The weighted sum over each token's slots, whose bits are the same on every back end."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch

import narrowgemm_reference as reference
from harness.problems import combine_problem
from harness.usages import FLOATS, accepts
from narrowgemm._tensor.arrays import to_numpy
from narrowgemm.backend import CombineProblem, Target, View

from ..arena import OUTPUT_ARRANGEMENTS
from ..operands import INPUTS, USUAL, Operand, Stored
from .base import grains, near
from .route import TOP_K, SlotsCall, SlotsCase

_WIDTHS = (64, 512, 2048)


@dataclass(frozen=True, kw_only=True)
class CombineCase(SlotsCase):
    """`k` is the width of a row."""

    sorted: bool = True
    out: Stored
    weights: Stored | None = None

    @staticmethod
    def probes(kernel, arch):
        for order in (True, False):
            sizes = product((2, 40), TOP_K, _WIDTHS)
            problems = [combine_problem(arch, tokens, top_k, 8, k, sorted=order) for tokens, top_k, k in sizes]
            yield (order,), [problem for problem in problems if accepts(kernel, problem)]

    @staticmethod
    def drawn(choose, kernel, tile, key):
        out = Stored(choose(FLOATS), data=choose([*USUAL, *OUTPUT_ARRANGEMENTS]))
        weights = choose([Stored("float32"), Stored(choose(FLOATS), data=choose(INPUTS)), None])
        return CombineCase.traits(choose, kernel, tile, sorted=key[0], out=out, weights=weights)

    def resized(self, choose, edges, arch):
        unit = choose(_WIDTHS)
        sizes = {"m": near(choose, [4, 16], 32, [1]), "k": near(choose, [unit], 2 * unit, grains(self.k, 16))}
        top_k = choose(TOP_K if self.k == 1 else [self.top_k] * 15 + list(TOP_K))
        return replace(self, batch=choose([8, 3, 33]), top_k=top_k, compute_units=132, **sizes)

    def call(self):
        return _CombineCall(self)


class _CombineCall(SlotsCall):
    def __init__(self, case):
        super().__init__(case)
        self.y = Operand(self.arena, Stored(case.out.kind), (case.m * case.top_k, case.k))
        self.weights = case.weights and self.arena.add(
            getattr(torch, case.weights.kind), (case.m, case.top_k), case.weights.data
        )
        self.positions = self.arena.add(torch.int32, self.ids.shape) if case.sorted else None
        self.outputs = [self.arena.add(getattr(torch, case.out.kind), (case.m, case.k), case.out.data)]

    def problem(self, settings):
        buffer, slots = self.blank(), (self.y.slots["data"], self.weights, self.outputs[0])
        views = (slot and View.of(slot.on(buffer), ()) for slot in slots)
        return CombineProblem(
            Target.named(settings.target), *views, self.slots(buffer), self.case.batch, self.case.sorted
        )

    def write(self, buffer):
        """The rows and the weights of skipped slots are NaN."""
        case, random = self.case, np.random.default_rng(self.case.seed)
        local = self.write_slots(buffer, random).local
        places = np.where(local.ravel() < 0, -1, np.arange(local.size))
        positions = reference.route(local, case.batch).positions if case.sorted else places
        y = self.y.write(buffer, torch.from_numpy(random.standard_normal(self.y.shape)).to(getattr(torch, self.y.kind)))
        self.y.poison_rows(buffer, ~np.isin(np.arange(local.size), positions))
        if self.positions:
            self.positions.write(buffer, torch.from_numpy(positions))
        if self.weights:
            weights = np.where(local < 0, np.nan, random.standard_normal(local.shape))
            self.weights.write(buffer, torch.from_numpy(weights).to(self.weights.dtype))
        return y, positions.reshape(local.shape), self.weights and self.weights.on(buffer)

    def run(self, buffer, choices):
        inputs = {name: getattr(self, name) for name in ("ids", "expert_map", "weights", "positions")}
        self.launch(choices[0], buffer, inputs | self.y.named("y"), {"out": self.outputs[0]})

    def check(self, result, buffer, inputs, choices):
        (y, positions, weights), out = inputs, self.outputs[0].on(buffer)
        total = reference.combine(to_numpy(y), positions, None if weights is None else to_numpy(weights))
        torch.testing.assert_close(out, torch.from_numpy(total).to(out.dtype), rtol=0, atol=0, equal_nan=True)
