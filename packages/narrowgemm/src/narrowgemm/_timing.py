"""Device time of rival calls: in graphs, on cold weights, interleaved in shuffled order."""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import torch

Call = Callable[[], object]
Name = TypeVar("Name", bound=Hashable)

_ROTATED_BYTES = 256 << 20  # several times the L2, so that every call reads device memory


def cold_copies(nbytes: int, most: int = 256) -> int:
    """How many copies of a weight to rotate through."""
    return max(2, min(most, -(-_ROTATED_BYTES // nbytes)))


def _captured(calls: Sequence[Call], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    stream.synchronize()
    graph.replay()
    return graph


def race(rivals: Mapping[Name, Sequence[Call]], *, rounds: int = 7, rest: float = 0.0) -> dict[Name, float]:
    """Each rival's median microseconds per call. A rival is a list of calls on distinct weights.

    A kernel inherits the clock that its predecessor's heat left, hence the shuffle and `rest` seconds.
    """
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    graphs = {name: _captured(calls, stream) for name, calls in rivals.items()}
    samples: dict[Name, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name in random.sample(list(rivals), len(rivals)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda.synchronize()
            time.sleep(rest)
            graphs[name].replay()  # keeps the card busy while the host queues the timed replay
            start.record()
            graphs[name].replay()
            end.record()
            end.synchronize()
            samples[name].append(1e3 * start.elapsed_time(end) / len(rivals[name]))
    return {name: statistics.median(times) for name, times in samples.items()}
