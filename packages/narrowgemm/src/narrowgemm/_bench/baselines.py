"""What a workload is timed beside: the installed peers for a GEMM, and a copy for a quantizer."""

from functools import partial
from itertools import cycle, islice

import torch

from .cases import weight_of
from .peers import GEMM_PEERS, REFUSALS, GemmPeer
from .timing import Call
from .workloads import Gemm, Quantize, Workload

COPY = "copy"


class Rivals:
    """Keeps each peer's copies of the last weight for the next case."""

    def __init__(self, kinds: tuple[type[GemmPeer], ...] = GEMM_PEERS) -> None:
        self._kinds, self._weight = kinds, object()
        self._peers: dict[type[GemmPeer], GemmPeer] = {}

    def of(self, workload: Workload, count: int) -> tuple[dict[str, list[Call]], dict[str, str]]:
        """`count` calls of each rival, and the reason of each that refuses the case."""
        if isinstance(workload, Quantize):
            return {COPY: [partial(torch.empty_like(x).copy_, x) for x in map(workload.x, range(count))]}, {}
        assert isinstance(workload, Gemm)
        case, calls, refused = workload.case, {}, {}
        if self._weight != weight_of(case):
            self._weight, self._peers = weight_of(case), {}
        for kind in self._kinds:
            if case.batch == 1 and kind.serves(case.activations, case.weights):
                try:
                    if kind not in self._peers:
                        self._peers[kind] = kind(workload.weight.plain, case.activations)
                    calls[kind.name] = list(islice(cycle(self._peers[kind].calls(workload.a, count)), count))
                except REFUSALS as error:
                    refused[kind.name] = str(error).strip().partition("\n")[0] or type(error).__name__
        return calls, refused
