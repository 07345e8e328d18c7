"""The sort of slots by expert."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch

import narrowgemm_reference as reference
from harness.problems import route_problem
from harness.usages import accepts
from narrowgemm.backend import RouteProblem, Slots, Target, View

from .. import routings
from .base import Call, Case, near

TOKENS, TOP_K, EXPERTS = (1, 16, 128, 1024), (1, 2, 3, 8, 16), (2, 8, 33, 256, 896)


@dataclass(frozen=True, kw_only=True)
class SlotsCase(Case):
    """`m` counts tokens, `top_k` each one's slots, and `batch` experts."""

    top_k: int = 1
    index: str = "int32"
    mapped: bool = False

    @classmethod
    def traits(cls, choose, kernel, tile, **others):
        index, mapped = choose(["int32", "int64"]), choose([False, True])
        return cls(kernel=kernel.name, tile=tile, routing="uniform", index=index, mapped=mapped, **others)

    @property
    def formats(self):
        return self.index + " through a map" * self.mapped

    def refilled(self, choose):
        return replace(super().refilled(choose), routing=choose(routings.ROUTINGS))

    def slots(self, random, edge=16):
        return routings.slots(random, self.routing, (self.m, self.top_k), self.batch, edge, self.mapped, self.index)


class SlotsCall(Call):
    def __init__(self, case):
        super().__init__(case)
        dtype = getattr(torch, case.index)
        self.ids = self.arena.add(dtype, (case.m * case.top_k,))
        self.expert_map = self.arena.add(dtype, (routings.map_length(case.batch),)) if case.mapped else None

    def slots(self, buffer):
        ids, table = (slot and View.of(slot.on(buffer), ()) for slot in (self.ids, self.expert_map))
        return Slots(ids, table, self.case.top_k)

    def write_slots(self, buffer, random):
        slots = self.case.slots(random)
        self.ids.write(buffer, torch.from_numpy(slots.ids.ravel()))
        if self.expert_map:
            self.expert_map.write(buffer, torch.from_numpy(slots.expert_map))
        return slots


@dataclass(frozen=True, kw_only=True)
class RouteCase(SlotsCase):
    @staticmethod
    def probes(kernel, arch):
        for experts in EXPERTS:
            problems = [route_problem(arch, tokens, top_k, experts) for tokens, top_k in product(TOKENS, TOP_K)]
            yield (experts,), [problem for problem in problems if accepts(kernel, problem)]

    @staticmethod
    def drawn(choose, kernel, tile, key):
        return RouteCase.traits(choose, kernel, tile, batch=key[0])

    def resized(self, choose, edges, arch):
        unit = choose(TOKENS)
        sizes = {"m": near(choose, [unit], 2 * unit, [1]), "top_k": choose([self.top_k, *TOP_K])}
        return replace(self, batch=max(1, self.batch - choose([0, 0, 0, 1])), compute_units=132, **sizes)

    def call(self):
        return _RouteCall(self)


class _RouteCall(SlotsCall):
    def __init__(self, case):
        super().__init__(case)
        sizes = {"offsets": case.batch, "gather": case.m * case.top_k, "positions": case.m * case.top_k}
        self.results = {name: self.arena.add(torch.int32, (size,)) for name, size in sizes.items()}
        self.outputs = list(self.results.values())

    def problem(self, settings):
        return RouteProblem(Target.named(settings.target), self.slots(self.blank()), self.case.batch)

    def write(self, buffer):
        return self.write_slots(buffer, np.random.default_rng(self.case.seed))

    def run(self, buffer, choices):
        self.launch(choices[0], buffer, {"ids": self.ids, "expert_map": self.expert_map}, self.results)

    def check(self, result, buffer, slots, choices):
        expected = reference.route(slots.ids, self.case.batch, expert_map=slots.expert_map)
        for name, slot in self.results.items():
            specified = slice(expected.offsets[-1] if name == "gather" else None)
            np.testing.assert_array_equal(slot.on(buffer).numpy()[specified], getattr(expected, name)[specified], name)
