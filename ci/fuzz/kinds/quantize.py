"""Quantizers, with any of the steps that they fuse."""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

import narrowgemm as ng
from harness import quantize_problem
from harness.usages import FLOATS, KNOWN_FORMATS, accepts, holds
from narrowgemm._ops.quantize import QuantizeCall, quantize_call
from narrowgemm._tensor.dtypes import as_bytes
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import Normalization
from narrowgemm.testing import check_quantized
from narrowgemm_formats import ROUNDINGS

from ..arena import OUTPUT_ARRANGEMENTS, room_for, twin
from ..operands import USUAL, Operand, Stored
from ..values import QUANTIZER_SPECIALS, QUANTIZER_VALUES, quantizer_input, random_scale
from .base import ELEMENTS, GATES, Call, Case, grains, near

_FUSIONS = {
    "": {},
    "residual": {"residual": True},
    "norm": {"norm": Normalization("rms", 1e-6)},
    "gate": {"gate": GATES["silu"]},
    "multiplier": {"multiplier": True},
    "hadamard": {"hadamard": 32},
}
_PROBED_LENGTHS = (*range(256, 4096, 256), *range(4096, 32769, 1024))


class _Key(NamedTuple):
    x: str
    format: str
    layout: str
    fusion: str


@dataclass(frozen=True, kw_only=True)
class QuantizeCase(Case):
    """`residual` is that tensor's arrangement. With `per_sample`, a norm's weight and bias differ along the batch."""

    x: Stored
    format: str
    layout: str = "plain"
    rounding: str | None = None
    static: bool = False
    residual: str | None = None
    norm: str | None = None
    norm_weight: Stored | None = None
    norm_bias: Stored | None = None
    per_sample: bool = False
    gate: str | None = None
    multiplier: Stored | None = None
    hadamard: int | None = None

    @staticmethod
    def is_routed(key):
        return False

    @staticmethod
    def probes(kernel, arch):
        """Fused steps are probed on bf16 alone."""
        ways = [*((x, "") for x in FLOATS), *(("bfloat16", name) for name in _FUSIONS if name in kernel.features)]
        for (x, fusion), format, layout in product(ways, KNOWN_FORMATS, kernel.layouts):
            if holds(layout, format):
                options = {"dtype": getattr(torch, x), "layout": layout, **_FUSIONS[fusion]}
                if accepts(kernel, quantize_problem(arch, format, 256, 256, **options)):
                    problems = (quantize_problem(arch, format, 256, k, **options) for k in _PROBED_LENGTHS)
                    yield _Key(x, format, layout, fusion), [p for p in problems if not kernel.declines(p)]

    @staticmethod
    def drawn(choose, kernel, tile, key):
        """A fused variant has the step of its key, and now and then each other one that the kernel declares."""

        def has(step):
            return step == key.fusion or (bool(key.fusion) and step in kernel.features and not choose(range(3)))

        def factor():
            return Stored(choose(FLOATS), data=choose(["dense", "dense", "shifted", "stepped"]))

        format = ng.Format.of(key.format)
        static = (
            "static" in kernel.features and key.layout == "plain" and not format.zero_point and choose([False, True])
        )
        gated = key.fusion != "norm" and has("gate")
        norm = choose(["rms", "layer"]) if not gated and has("norm") else None
        return QuantizeCase(
            kernel=kernel.name,
            tile=tile,
            x=Stored.drawn(choose, choose([key.x, *FLOATS]) if key.fusion else key.x),
            format=key.format,
            layout=key.layout,
            rounding=choose(ROUNDINGS) if format.scale == "e8m0" and not static else None,
            static=static,
            residual=choose([*USUAL, *OUTPUT_ARRANGEMENTS]) if has("residual") else None,
            norm=norm,
            norm_weight=norm and choose([factor(), factor(), None]),
            norm_bias=norm and choose([None, factor()]),
            per_sample=bool(norm) and choose([False, False, True]),
            gate=choose(list(GATES)) if gated else None,
            multiplier=factor() if has("multiplier") else None,
            hadamard=choose([32, 32, 2, 16, 64, 128, 256]) if has("hadamard") else None,
        )

    @property
    def roomy(self):
        return self.m > 1 and self.k > 128

    @property
    def formats(self):
        return f"{self.x.kind} to {self.format}"

    @property
    def fused(self):
        return any((self.residual, self.norm, self.gate, self.multiplier, self.hadamard))

    def resized(self, choose, edges, arch):
        batch, per_byte = choose([1, 1, 1, self.batch, 2, 3]), ng.Format.of(self.format).per_byte
        m = near(choose, [edges.m] * 4 + [16, 128], max(2 * edges.m, 64) // batch, [1] * 5 + [16])
        longest = min((2 * edges.depth + 1) * edges.k * per_byte, choose(ELEMENTS) // (batch * m))
        k = near(choose, [edges.k] * 3 + [128], longest, grains(self.k, 32, per_byte))
        units = choose([self.compute_units, 132, 256, 2, 7])
        return replace(
            self, batch=batch, m=m, k=k + -k % (self.hadamard or 1), compute_units=units, pick=choose(range(4))
        )

    def refilled(self, choose):
        """Sums of squares and products are taken in float32, so fused steps get values of an ordinary size."""
        special = choose([None] * 2 * len(QUANTIZER_SPECIALS) + list(QUANTIZER_SPECIALS))
        values = "gaussian" if self.fused else choose(QUANTIZER_VALUES)
        return replace(super().refilled(choose), values=values, special=special)

    def emptied(self, choose):
        return replace(self, layout="plain", **{choose(["m", "k", "batch"]): 0})

    def narrowed(self):
        lengths = (ng.Format.of(self.format).per_byte, 16, 32, 64, 128, 256)
        return [replace(self, k=k) for k in lengths if k % (self.hadamard or 1) == 0]

    def call(self):
        return _QuantizeCall(self)


class _QuantizeCall(Call):
    """`quantize` copies a given scale, so that lies outside the arena."""

    def __init__(self, case):
        super().__init__(case)
        self.format, self.shape, dtype = (
            ng.Format.of(case.format),
            (*case.leading, case.m, case.k),
            getattr(torch, case.x.kind),
        )
        wide = (*self.shape[:-1], 2 * case.k if case.gate else case.k)
        self.x = self.arena.add(dtype, wide, case.x.data)
        self.residual = case.residual and self.arena.add(dtype, wide, case.residual)
        self.outputs = [self.residual] if self.residual else []
        by_sample = (*case.leading, 1, case.k) if case.per_sample else (case.k,)
        shapes = {"norm_weight": by_sample, "norm_bias": by_sample, "multiplier": (case.k,)}
        stored = {name: getattr(case, name) for name in shapes}
        self.factors = {name: Operand(self.arena, stored[name], shapes[name]) for name in shapes if stored[name]}
        self.fits = holds(case.layout, case.format, self.shape)
        if self.fits:
            static = {"global_scale": torch.empty(1, device="meta") if self.format.global_scale else None}
            largest = QuantizeCall(torch.empty([max(2, n) for n in self.shape], device="meta"), self.format, **static)
            tiled = QuantizeCall(torch.empty(self.shape, device="meta"), self.format, layout=case.layout, **static)
            self.spare_bytes = 5 * room_for(max(call.unwritten("meta").nbytes for call in (largest, tiled)))

    def _options(self, buffer):
        case, factors = self.case, {name: factor.on(buffer) for name, factor in self.factors.items()}
        random = np.random.default_rng(case.seed)
        scale = random_scale(random, self.format, self.shape, -4, case.values == "ties") if case.static else None
        return {
            "scale": None if scale is None else scale.to(buffer.device),
            "global_scale": torch.tensor([0.003], device=buffer.device) if self.format.global_scale else None,
            "rounding": case.rounding,
            "norm": case.norm and ng.Norm(factors.get("norm_weight"), kind=case.norm, bias=factors.get("norm_bias")),
            "residual": self.residual and self.residual.on(buffer),
            "gate": GATES.get(case.gate),
            "multiplier": factors.get("multiplier"),
            "hadamard": case.hadamard,
        }

    def choices(self, arch):
        return super().choices(arch) if self.fits else ()

    def problem(self, settings):
        buffer = self.blank()
        return quantize_call(self.x.on(buffer), self.format, layout=self.case.layout, **self._options(buffer)).problem(
            settings
        )

    def write(self, buffer):
        case, random = self.case, np.random.default_rng(self.case.seed)
        self.x.write(buffer, quantizer_input(random, case.x.kind, self.x.shape, self.format, case.values, case.special))
        if self.residual:
            self.residual.write(
                buffer, quantizer_input(random, case.x.kind, self.x.shape, self.format, "gaussian", None)
            )
        for factor in self.factors.values():
            factor.write(buffer, torch.from_numpy(random.normal(0.5, 1, factor.shape)).to(getattr(torch, factor.kind)))
        return self.x.on(buffer), self._options(buffer)

    def run(self, buffer, choices):
        return ng.quantize(self.x.on(buffer), self.format, layout=self.case.layout, **self._options(buffer))

    def check(self, result, buffer, inputs, choices):
        (x, options), q = inputs, result.map(lambda part: twin(part, buffer))
        check_quantized(q, x, new_residual=self.residual and self.residual.on(buffer), **options)
        repacked = in_layout(q.plain(), q.layout)
        for ours, theirs in ((q.data, repacked.data), (q.scale, repacked.scale)) if q.layout != "plain" else ():
            assert torch.equal(as_bytes(ours), as_bytes(theirs)), "the layout's padding is not all written"
