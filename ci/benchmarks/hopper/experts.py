"""A whole mixture-of-experts layer, from float tokens and their routing to the summed output."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch

from narrowgemm._bench.experts import LayerShape, LayerWeights, OurLayer, routings
from narrowgemm.backend import journal

from .job import DEVICE, FAST, GROUPS_OF_128, OURS, Job, gaussian, operations, tuned_kernels

MODELS = {
    "Qwen3-30B": LayerShape(128, 8, 2048, 768),
    "DeepSeek-V3 TP8": LayerShape(256, 8, 7168, 256),
    "gpt-oss-120b": LayerShape(128, 4, 2880, 2880),
    "Kimi-K2 TP8": LayerShape(384, 8, 7168, 256),
    "Mixtral-8x7B": LayerShape(8, 2, 4096, 14336),
}
UNIFORM, SKEWED = "uniform", "skewed"

_MOST_DECODE_TOKENS = 128


def _scratch(call):
    """The most bytes that a call holds beside its output."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return -call().nbytes + torch.cuda.max_memory_allocated() - before


@dataclass(frozen=True)
class Experts(Job):
    """A peer that needs aligned sizes gets a larger layer, as an engine would pad it."""

    model: str
    peers: tuple[type, ...]
    variants: tuple[str, ...] = ()

    @property
    def subject(self):
        return self.model

    @cached_property
    def _made(self):
        """Weights by shape and format, routings by case, and our scratch by ("scratch", case)."""
        return {}

    def _once(self, key, make):
        return self._made[key] if key in self._made else self._made.setdefault(key, make())

    def _weights(self, format, multiples=(1, 1)):
        shape = MODELS[self.model].padded(*multiples)
        return self._once((shape, format), partial(LayerWeights, shape, format, DEVICE))

    def _routings(self, case):
        """Between them they read nearly every expert, which is several times what the L2 holds."""
        shape = MODELS[self.model]
        count = shape.experts // shape.top_k if case.m == 1 else 4 if case.m <= _MOST_DECODE_TOKENS else 2
        return self._once(case, partial(routings, shape, case.m, count, DEVICE, skewed=case.variant == SKEWED))

    def _calls(self, layer, case, **options):
        x = gaussian(case.m, layer.weights.shape.hidden, dtype=self.mode.out_dtype, seed=1)
        calls = [partial(layer, x, routing, **options) for routing in self._routings(case)]
        layer.check([call() for call in calls][-1], x, self._routings(case)[-1])
        return calls

    def _ours(self, format, **options):
        layer = OurLayer(self._weights(format), self.mode.kind)

        def calls(case):
            if options and case.m <= _MOST_DECODE_TOKENS:
                return []
            with journal() as choices:
                checked = self._calls(layer, case, **options)
            tuned_kernels(choices)
            self._once(("scratch", case), partial(_scratch, checked[0]))
            return checked

        return calls

    def _peer(self, kind):
        weights = self._weights(self.mode.weights, kind.multiples(self.mode.weights))
        return partial(self._calls, kind(weights, self.mode.activations))

    def contenders(self):
        every = {
            OURS: partial(self._ours, self.mode.weights),
            FAST: partial(self._ours, self.mode.weights, fast_accum=True),
            GROUPS_OF_128: partial(self._ours, "int4_group128"),
        }
        return {name: every[name] for name in (OURS, *self.variants)} | {
            kind.name: partial(self._peer, kind) for kind in self.peers
        }

    def facts(self, case):
        _, top_k, hidden, intermediate = MODELS[self.model]
        return {
            "bytes": self._weights(self.mode.weights).bytes_read(self._routings(case)[0]),
            "operations": operations(self.mode, 3 * case.m * top_k * hidden * intermediate),
            "scratch": self._made.get(("scratch", case)),
        }
