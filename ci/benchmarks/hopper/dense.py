"""One GEMM, on activations that are already quantized."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch

import narrowgemm as ng
from narrowgemm._bench.checks import check_exact, check_near, exact_operand, values_of
from narrowgemm._bench.timing import cold_copies
from narrowgemm.backend import journal

from .job import DEVICE, FAST, GROUPS_OF_128, OURS, Job, gaussian, operations, tuned_kernels

MOST_DECODE_ROWS = 64

_GRAPH_MICROSECONDS = 1500
_FEWEST_CALLS = 8
_SPACER = "spacer"


@dataclass(frozen=True)
class Dense(Job):
    """`variants` names those of ours that run beside the default."""

    n: int
    k: int
    peers: tuple[type, ...]
    variants: tuple[str, ...] = ()

    @property
    def subject(self):
        return f"{self.n}x{self.k}"

    @cached_property
    def _floats(self):
        return gaussian(self.n, self.k).mul_(self.k**-0.5)

    @cached_property
    def _weight(self):
        return ng.quantize(self._floats, self.mode.weights)

    def _activations(self, case):
        x = gaussian(case.m, self.k, dtype=self.mode.out_dtype, seed=1)
        return x if isinstance(self.mode.kind, torch.dtype) else ng.quantize(x, self.mode.kind)

    def _most_calls(self, case):
        return max(1, min(256, int(_GRAPH_MICROSECONDS * 1.2e9 / self.facts(case)["operations"])))

    def _ours(self, w, **options):
        prepared = ng.prepare(w, activations=self.mode.kind)
        copies = [prepared.map(torch.clone) for _ in range(cold_copies(w.nbytes))]
        exact_w = exact_operand(w.format, w.shape, DEVICE, seed=0)
        exact_prepared = ng.prepare(exact_w, activations=self.mode.kind)

        def calls(case):
            if options and case.m <= MOST_DECODE_ROWS:
                return []
            a, exact_a = self._activations(case), exact_operand(self.mode.kind, (case.m, self.k), DEVICE, seed=1)
            with journal() as choices:
                check_exact(ng.gemm(exact_a, exact_prepared, **options), exact_a, exact_w)
            tuned_kernels(choices)
            expected = values_of(a, torch.bfloat16) @ values_of(w, torch.bfloat16).T
            check_near(ng.gemm(a, copies[0], **options), expected)
            return [partial(ng.gemm, a, copy, **options) for copy in copies[: max(2, self._most_calls(case))]]

        return calls

    def _peer(self, kind):
        peer = kind(self._weight, self.mode.activations)
        return lambda case: peer.calls(self._activations(case), self._most_calls(case))

    def contenders(self):
        ours = {
            OURS: lambda: self._ours(self._weight),
            FAST: lambda: self._ours(self._weight, fast_accum=True),
            GROUPS_OF_128: lambda: self._ours(ng.quantize(self._floats, "int4_group128")),
        }
        peers = {kind.name: partial(self._peer, kind) for kind in self.peers}
        return {name: ours[name] for name in (OURS, *self.variants)} | peers

    def facts(self, case):
        activation_bytes = 2 if isinstance(self.mode.kind, torch.dtype) else 1
        moved = self._weight.nbytes + case.m * (activation_bytes * self.k + 2 * self.n)
        return {"bytes": moved, "operations": operations(self.mode, case.m * self.n * self.k)}

    def times(self, case, calls):
        """At decode an ordinary kernel runs between two GEMMs, as in a model, and its own time is taken off."""
        if case.m > MOST_DECODE_ROWS:
            return super().times(case, calls)
        spacer = partial(torch.zeros(4096, device=DEVICE).add_, 1)
        spaced = {
            name: [lambda call=call: (spacer(), call()) for call in own * -(-_FEWEST_CALLS // len(own))]
            for name, own in calls.items()
        }
        times = super().times(case, spaced | {_SPACER: [spacer] * 32})
        return {name: times[name] - times[_SPACER] for name in calls}
