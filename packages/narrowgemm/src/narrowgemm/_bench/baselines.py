"""What a workload is timed beside: the installed peers for a GEMM or a layer, and a copy for a quantizer."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice

import torch

from .cases import weight_of
from .checks import gaussian
from .experts import LayerWeights
from .peers import GEMM_PEERS, LAYER_PEERS, REFUSALS, GemmPeer, LayerPeer
from .timing import Call
from .workloads import Gemm, Layer, Quantize, Workload

COPY = "copy"


class Baselines:
    """Keeps each peer's form of the last weight for the next case."""

    def __init__(self, kinds: Sequence[type[GemmPeer | LayerPeer]] = (*GEMM_PEERS, *LAYER_PEERS)) -> None:
        self._kinds, self._weight = kinds, object()
        self._gemms: dict[type, GemmPeer] = {}
        self._layers: dict[type, LayerPeer] = {}

    def _gemm_calls(self, kind: type[GemmPeer], workload: Gemm, count: int) -> list[Call]:
        if kind not in self._gemms:
            self._gemms[kind] = kind(workload.weight.plain, workload.case.activations)
        return self._gemms[kind].calls(workload.a, count)

    def _layer_calls(self, kind: type[LayerPeer], workload: Layer) -> list[Call]:
        """A peer that needs aligned sizes gets a larger layer, as an engine would pad it."""
        case, device = workload.case, workload.x.device
        if kind not in self._layers:
            shape = workload.weights.shape.padded(*kind.multiples(case.weights))
            self._layers[kind] = kind(LayerWeights(shape, case.weights, device), case.activations)
        peer = self._layers[kind]
        x = gaussian((case.m, peer.weights.shape.hidden), device, seed=1).to(workload.x.dtype)
        for routing in workload.routings:
            y = peer(x, routing)
        peer.check(y, x, routing)
        return [partial(peer, x, routing) for routing in workload.routings]

    def of(self, workload: Workload, count: int) -> tuple[dict[str, list[Call]], dict[str, str]]:
        """`count` calls of each baseline, and the reason of each that refuses the case.

        No peer runs a batched, grouped or gated GEMM here.
        """
        if isinstance(workload, Quantize):
            return {COPY: [partial(torch.empty_like(x).copy_, x) for x in map(workload.x, range(count))]}, {}
        case, calls, refused = workload.case, {}, {}
        if self._weight != weight_of(case):
            self._weight, self._gemms, self._layers = weight_of(case), {}, {}
        plain = case.batch == 1 and not case.experts and "gate" not in case.options
        for kind in (kind for kind in self._kinds if kind.serves(case.activations, case.weights)):
            try:
                if isinstance(workload, Layer) and issubclass(kind, LayerPeer):
                    calls[kind.name] = self._layer_calls(kind, workload)
                elif isinstance(workload, Gemm) and issubclass(kind, GemmPeer) and plain:
                    calls[kind.name] = self._gemm_calls(kind, workload, count)
            except REFUSALS as error:
                refused[kind.name] = str(error).strip().partition("\n")[0] or type(error).__name__
        return {name: list(islice(cycle(own), count)) for name, own in calls.items()}, refused
