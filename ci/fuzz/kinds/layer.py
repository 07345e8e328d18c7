"""The whole experts layer, on the kernels that dispatch picks. A variant fixes its weights."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch

import narrowgemm as ng
from harness.usages import FLOATS, kind_of
from narrowgemm._dispatch.settings import Settings
from narrowgemm._ops.library import program_of
from narrowgemm._ops.moe import moe_call
from narrowgemm.testing import check_moe

from ..arena import room_for, twin
from ..operands import USUAL, Operand, Stored
from .base import GATES, near
from .route import SlotsCall, SlotsCase

_MODES = (
    ("fp8_row", "mxfp4"),
    ("bfloat16", "mxfp4"),
    ("fp8_group128", "fp8_block128"),
    ("mxfp8", "mxfp4"),
    ("mxfp4", "mxfp4"),
    ("fp8_row", "fp8_row"),
    ("bfloat16", "int4_group128"),
    ("float16", "int4:float32:1x32:zero_point"),
    ("bfloat16", "nvfp4"),
    ("int8_row", "int8_row"),
)


class _Layer:
    """It stands where a kernel's record would."""

    name, backend = "moe", "gluon"

    def configs(self, problem):
        return [None]


LAYER = _Layer()


@dataclass(frozen=True, kw_only=True)
class LayerCase(SlotsCase):
    """`k` is H and `n` is I."""

    n: int
    a: str
    w: str
    x: Stored
    gate: str = "silu"
    biased: bool = False
    weight_input: bool = False

    weight = 4

    @staticmethod
    def probes(kernel, arch):
        return [((mode,), [None]) for mode in _MODES]

    @staticmethod
    def drawn(choose, kernel, tile, key):
        [(a, w)] = key
        sizes = {
            "batch": choose([4, 9, 33]),
            "top_k": choose([2, 1, 4]),
            "k": choose([256, 320]),
            "n": choose([128, 192]),
        }
        x = Stored(a if a in FLOATS else choose(FLOATS[:2]), data=choose(USUAL))
        options = {
            "gate": choose(["silu", "gpt-oss"]),
            "biased": choose([False, True]),
            "weight_input": choose(range(6)) == 3,
        }
        return LayerCase.traits(choose, kernel, tile, a=a, w=w, x=x, **sizes, **options)

    @property
    def roomy(self):
        return True

    @property
    def formats(self):
        return f"{self.a} x {self.w}"

    def resized(self, choose, edges, arch):
        unit = choose([2, 16, 64])
        return replace(self, m=near(choose, [unit], 2 * unit, [1]))

    def call(self):
        return _LayerCall(self)


@lru_cache(maxsize=4)
def _experts(case, arch, device):
    if device.type != "cpu":
        return _experts(case, arch, torch.device("cpu")).to(device)
    generator, dtype = torch.Generator().manual_seed(0), getattr(torch, case.x.kind)

    def drawn(*shape):
        return torch.randn(case.batch, *shape, generator=generator) * (shape[-1] ** -0.5 if shape[1:] else 0.25)

    with ng.use(backend="reference"):
        weights = [ng.quantize(drawn(*shape), case.w) for shape in ((2 * case.n, case.k), (case.k, case.n))]
    biases = {"gate_up_bias": drawn(2 * case.n).to(dtype), "down_bias": drawn(case.k).to(dtype)} if case.biased else {}
    with ng.use(arch):
        return ng.prepare_experts(*weights, activations=kind_of(case.a), gate=GATES[case.gate], **biases)


class _LayerCall(SlotsCall):
    def __init__(self, case):
        super().__init__(case)
        self.x = Operand(self.arena, case.x, (case.m, case.k))
        self.weights = self.arena.add(torch.float32, (case.m, case.top_k))
        self.spare_bytes = 12 * room_for(4 * case.m * case.top_k * max(case.k, case.n))
        self._weights_key = replace(case, m=1, routing=None, seed=0, twice=False)

    def _arguments(self, buffer, arch):
        experts, ids = _experts(self._weights_key, arch, buffer.device), self.ids.on(buffer).view(self.weights.shape)
        options = {"expert_map": self.expert_map and self.expert_map.on(buffer), "weight_input": self.case.weight_input}
        return (self.x.on(buffer), experts, ids, self.weights.on(buffer)), options

    def choices(self, arch):
        arguments, options = self._arguments(self.blank(), arch)
        program = program_of(moe_call(*arguments, **options), torch.device("cpu"), Settings(target=arch))
        return tuple(step.choice for step in program.steps)

    def forced(self, choices):
        return nullcontext()

    def write(self, buffer):
        """A skipped slot's weight is NaN, as is a token that has no other."""
        case, random = self.case, np.random.default_rng(self.case.seed)
        skipped = self.write_slots(buffer, random).local < 0
        self.x.write(buffer, torch.from_numpy(random.standard_normal(self.x.shape)).to(getattr(torch, case.x.kind)))
        self.x.poison_rows(buffer, skipped.all(1))
        self.weights.write(
            buffer, torch.from_numpy(np.where(skipped, np.nan, random.uniform(0.1, 1, skipped.shape))).float()
        )
        return buffer

    def run(self, buffer, choices):
        arguments, options = self._arguments(buffer, choices[0].problem.target.name)
        return ng.moe(*arguments, **options)

    def check(self, result, buffer, before, choices):
        """On a GPU the check runs there, and so takes that GPU's accumulators."""
        arguments, options = self._arguments(before.to(result.device), choices[0].problem.target.name)
        check_moe(twin(result, buffer).to(result.device), *arguments, **options)
