"""A transformer block without its attention: the GEMMs, and the norms, gates and quantizers between them."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch.nn import functional

import narrowgemm as ng
from narrowgemm._bench.checks import check_near, values_of
from narrowgemm._bench.peers import Bf16
from narrowgemm._bench.timing import cold_copies
from narrowgemm.backend import journal

from .job import FAST, OURS, Job, gaussian, operations, tuned_kernels

_EPS = 1e-6
_SILU = ng.Gate("silu")


class Model(NamedTuple):
    """A block is a chain of sublayers, each a norm and two GEMMs. `sublayers` has the rows of each first GEMM.

    Attention is stood in for by its queries. A `modulated` block scales each sublayer's output before the residual sum.
    """

    width: int
    sublayers: tuple[int, ...]
    norm: str
    activation: str
    modulated: bool = False

    @property
    def shapes(self):
        *attentions, up = self.sublayers
        down = up // 2 if self.activation == "swiglu" else up
        pairs = [*(((rows, self.width), (self.width, self.width)) for rows in attentions)]
        return [*(shape for pair in pairs for shape in pair), (up, self.width), (self.width, down)]


MODELS = {
    "Llama-3-8B": Model(4096, (6144, 28672), "rms", "swiglu"),
    "Wan2.2-A14B": Model(5120, (15360, 5120, 13824), "layer", "gelu_tanh", modulated=True),
}


def _activated(y, activation):
    if activation == "swiglu":
        gate, up = y.chunk(2, -1)
        return functional.silu(gate) * up
    return functional.gelu(y, approximate="tanh") if activation else y


def _normalized(y, residual, gain, model):
    residual = residual + (y * gain if model.modulated else y)
    if model.norm == "rms":
        return functional.rms_norm(residual, gain.shape, gain, _EPS), residual
    return functional.layer_norm(residual, gain.shape, gain, gain, _EPS), residual


def _fp8_rows(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


class _Block:
    """`weights` are the plain ones. `copies` has a list of the contender's own forms of them for each cold copy."""

    def __init__(self, model, weights, activations):
        self.model, self.weights, self.activations = model, weights, activations
        self.gain = 1 + gaussian(model.width) / 8
        self.count = cold_copies(sum(w.nbytes for w in weights))

    def __call__(self, y, residual, copy=0, checked=False):
        def linear(index, a, activation=None):
            out, applied = self.multiply(index, copy, a, activation)
            if checked:
                expected = values_of(a, torch.bfloat16) @ values_of(self.weights[index], torch.bfloat16).T
                check_near(out, _activated(expected, activation if applied else None), 0.03)
            return out, None if applied else activation

        for index in range(0, len(self.weights), 2):
            last = index == len(self.weights) - 2
            a, residual = self.normalize(y, residual)
            hidden, pending = linear(index, a, self.model.activation if last else None)
            y, _ = linear(index + 1, self.quantize(hidden if last else hidden[:, : self.model.width], pending))
        return y


class _Ours(_Block):
    def __init__(self, model, weights, activations, **options):
        super().__init__(model, weights, activations)
        gates = [None] * (len(weights) - 2) + [_SILU if model.activation == "swiglu" else None, None]
        prepared = [ng.prepare(w, activations=activations, gate=gate) for w, gate in zip(weights, gates, strict=True)]
        self.copies, self.options = [[w.map(torch.clone) for w in prepared] for _ in range(self.count)], options

    def normalize(self, y, residual):
        bias = self.gain if self.model.norm == "layer" else None
        norm = ng.Norm(self.gain, kind=self.model.norm, bias=bias, eps=_EPS)
        if self.model.modulated:
            return ng.quantize(residual.addcmul_(y, self.gain), self.activations, norm=norm), residual
        return ng.quantize(y, self.activations, norm=norm, residual=residual), residual

    def multiply(self, index, copy, a, activation):
        epilogue = {"gate": _SILU} if activation == "swiglu" else {"activation": activation}
        return ng.gemm(a, self.copies[copy][index], **epilogue, **self.options), True

    def quantize(self, x, activation):
        return ng.quantize(x, self.activations)


def _fused(step):
    return torch.compile(step, dynamic=False)


class _Peer(_Block):
    """Its GEMMs, between steps that Inductor fuses, as in vLLM."""

    def __init__(self, model, weights, activations, kind, compile=_fused):
        super().__init__(model, weights, activations)
        self.peers, self.floats = [kind(w, activations) for w in weights], kind is Bf16
        finish = (lambda x: x) if self.floats else _fp8_rows

        def normalized(y, residual, gain):
            x, residual = _normalized(y, residual, gain, model)
            return finish(x), residual

        self._normalized = compile(normalized)
        self._activated = compile(lambda x, activation: finish(_activated(x, activation)))

    def _operand(self, finished):
        return finished if self.floats else ng.QTensor.from_parts(*finished, "fp8_row")

    def normalize(self, y, residual):
        finished, residual = self._normalized(y, residual, self.gain)
        return self._operand(finished), residual

    def multiply(self, index, copy, a, activation):
        peer = self.peers[index]
        return peer.multiplier(a)(peer.copies(copy + 1)[copy]), False

    def quantize(self, x, activation):
        return x if self.floats and not activation else self._operand(self._activated(x, activation))


@dataclass(frozen=True)
class Block(Job):
    model: str
    peer: type

    @property
    def subject(self):
        return self.model

    @cached_property
    def _weights(self):
        return [ng.quantize(gaussian(n, k, seed=n) * k**-0.5, self.mode.weights) for n, k in MODELS[self.model].shapes]

    @cached_property
    def _unquantized(self):
        return _Peer(MODELS[self.model], self._weights, self.mode.activations, Bf16, compile=lambda step: step)

    def _contender(self, kind, *arguments, **options):
        block = kind(MODELS[self.model], self._weights, self.mode.activations, *arguments, **options)

        def calls(case):
            """Each GEMM is checked on its own input, and the whole block within what quantizing its inputs costs."""
            if options and case.m < 256:
                return []
            y, residual = (gaussian(case.m, block.model.width, seed=seed) for seed in (1, 2))
            with journal() as choices, torch._dynamo.config.patch(recompile_limit=64):
                found = block(y, residual.clone(), checked=True)
            tuned_kernels(choices)
            check_near(found, self._unquantized(y, residual), 0.4 if self.mode.activations == "mxfp4" else 0.12)
            timed = [partial(block, y, residual, copy) for copy in range(block.count if case.m <= 4096 else 1)]
            timed[-1]()
            return timed

        return calls

    def contenders(self):
        return {
            OURS: partial(self._contender, _Ours),
            FAST: partial(self._contender, _Ours, fast_accum=True),
            self.peer.name: partial(self._contender, _Peer, self.peer),
        }

    def facts(self, case):
        multiplications = case.m * sum(n * k for n, k in MODELS[self.model].shapes)
        return {"bytes": sum(w.nbytes for w in self._weights), "operations": operations(self.mode, multiplications)}
