"""Quantizers, plain and fused, beside a copy of their input."""

from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch.nn import functional

import narrowgemm as ng
from narrowgemm._bench.checks import check_near, values_of
from narrowgemm._bench.timing import cold_copies
from narrowgemm.testing import check_quantized

from .job import DEVICE, OURS, Job, gaussian

COPY = "copy"
PLAIN, RMS, LAYER, GATE, ROTATED = "plain", "residual and RMS norm", "layer norm", "gate", "multiplier and Hadamard"

_HADAMARD = 32
_CHECKED_ROWS = 64


def _options(fusion, x):
    gain = 1 + gaussian(x.shape[1], seed=2) / 8
    return {
        PLAIN: dict,
        RMS: lambda: {"norm": ng.Norm(gain), "residual": gaussian(*x.shape, seed=3)},
        LAYER: lambda: {"norm": ng.Norm(gain, kind="layer", bias=gain)},
        GATE: lambda: {"gate": ng.Gate("silu")},
        ROTATED: lambda: {"multiplier": gain, "hadamard": _HADAMARD},
    }[fusion]()


def _unfused(fusion, x, options):
    """The values that are quantized, once the call has written its residual."""
    x, gain = options.get("residual", x).float(), (1 + gaussian(x.shape[1], seed=2) / 8).float()
    if fusion == RMS:
        return functional.rms_norm(x, gain.shape, gain, 1e-6)
    if fusion == LAYER:
        return functional.layer_norm(x, gain.shape, gain, gain, 1e-6)
    if fusion == GATE:
        return functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]
    step = torch.tensor([[1.0, 1], [1, -1]], device=DEVICE) / 2**0.5
    return ((x * gain).unflatten(1, (-1, _HADAMARD)) @ reduce(torch.kron, [step] * 5)).flatten(1)


@dataclass(frozen=True)
class Quantizer(Job):
    """A case's variant is its fusion. `k` counts the columns that are quantized, so a gate reads twice as many."""

    k: int

    @property
    def subject(self):
        return f"K={self.k}"

    def _inputs(self, case):
        x = gaussian(case.m, self.k * (2 if case.variant == GATE else 1))
        return [x.clone() for _ in range(cold_copies(x.nbytes, 64))]

    def _ours(self, case):
        format, inputs = self.mode.activations, self._inputs(case)
        calls = [partial(ng.quantize, x, format, **_options(case.variant, x)) for x in inputs]
        q, rows = calls[0](), slice(-_CHECKED_ROWS, None)
        if case.variant == PLAIN:
            check_quantized(ng.QTensor.from_parts(q.data[rows], q.scale[rows], format), inputs[0][rows])
            values = inputs[0]
        else:
            values = _unfused(case.variant, inputs[0], calls[0].keywords).bfloat16()
        found = values_of(ng.QTensor.from_parts(q.data, q.scale, format))
        check_near(
            found, values if case.variant == PLAIN else values_of(ng.quantize(values, format)), self._tolerance(case)
        )
        return calls

    def _tolerance(self, case):
        """Against the input for a plain quantizer, and against the unfused result for a fused one."""
        rounding = 0.15 if ng.Format.of(self.mode.activations).per_byte == 2 else 0.07
        return rounding if case.variant == PLAIN else rounding / 3

    def _copies(self, case):
        return [partial(torch.empty_like(x).copy_, x) for x in self._inputs(case)]

    def contenders(self):
        return {OURS: lambda: self._ours, COPY: lambda: self._copies}

    def facts(self, case):
        read = 2 * case.m * self.k * (2 if case.variant == GATE else 1)
        written = ng.quantize(gaussian(1, self.k), self.mode.activations).nbytes * case.m
        return {"bytes": read * (3 if case.variant == RMS else 1) + written, "operations": 0, "copied": 2 * read}
