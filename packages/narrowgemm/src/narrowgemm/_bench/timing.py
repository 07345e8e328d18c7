"""Device time of contenders' calls: in graphs, on cold weights, interleaved in shuffled order."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Generic, Protocol, TypeVar

import torch

Call = Callable[[], object]
Name = TypeVar("Name", bound=Hashable)

_ROTATED_BYTES = {"cuda": 256 << 20, "hip": 1 << 30}  # four times an H200's L2, and an MI355X's last-level cache
_HEAD_START = 3  # reads of that much, which keep the GPU busy until the host has queued work ahead of it


class Graph(Protocol):
    def replay(self) -> object: ...


def rotated_bytes() -> int:
    """How much to read between two reads of a weight, so that it comes from device memory."""
    return _ROTATED_BYTES["hip" if torch.version.hip else "cuda"]


def cold_copies(nbytes: int, most: int = 2048) -> int:
    """How many copies of a weight to rotate through."""
    return max(2, min(most, -(-rotated_bytes() // nbytes)))


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _make_room() -> None:
    """torch keeps a dead graph's memory, and cannot give it up during the capture that runs short."""
    free, total = torch.cuda.mem_get_info()
    if free < 0.6 * total:
        torch.cuda.empty_cache()


def _captured(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    torch.cuda.synchronize()
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    with torch.cuda.stream(stream), ExitStack() as stack:
        calls[0]()
        if gc.isenabled():  # collecting an earlier graph would spoil this capture
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin()
        stack.callback(graph.capture_end)
        for call in calls:
            call()
    stream.synchronize()
    graph.replay()
    return graph


def race(contenders: Mapping[Name, Sequence[Call]], *, rounds: int = 7, rest: float = 0.0) -> dict[Name, float]:
    """Each contender's median microseconds per call. A contender is a list of calls on distinct weights.

    A kernel inherits the clock that its predecessor's heat left, hence the shuffle and `rest` seconds.
    """
    _make_room()
    graphs = {name: _captured(calls) for name, calls in contenders.items()}
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda.synchronize()
            time.sleep(rest)
            graphs[name].replay()  # keeps the GPU busy while the host queues the timed replay
            start.record()
            graphs[name].replay()
            end.record()
            end.synchronize()
            samples[name].append(1e3 * start.elapsed_time(end) / len(contenders[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


@cache
def _ballast(device: int) -> torch.Tensor:
    """Reading it empties the caches and leaves no line dirty."""
    return torch.zeros(rotated_bytes() // 4, device=torch.device("cuda", device))


class ColdTimer(Generic[Name]):
    """Like `race`, for graphs too short to push their own weights out of the cache: it is emptied before each.

    A contender's first call is not timed. It brings the kernel's code and the activations back into the cache.
    """

    def __init__(self) -> None:
        _make_room()
        self._contenders: dict[Name, tuple[Sequence[Call], Graph]] = {}

    def enter(self, name: Name, calls: Sequence[Call], graph: Graph | None = None) -> None:
        """A given `graph` holds all calls but the first."""
        self._contenders[name] = (calls, graph or _captured(calls[1:]))

    def repetition(self, names: Iterable[Name], rest: float = 0.0) -> dict[Name, float]:
        """Microseconds per call of each, in shuffled order, after `rest` seconds in which the GPU cools."""
        order, ballast, events = list(names), _ballast(torch.cuda.current_device()), {}
        random.shuffle(order)
        torch.cuda.synchronize()
        time.sleep(rest)
        for _ in range(_HEAD_START):
            ballast.sum()
        for name in order:
            calls, graph = self._contenders[name]
            start, end = events[name] = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            ballast.sum()
            calls[0]()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        counts = {name: len(self._contenders[name][0]) - 1 for name in order}
        return {name: 1e3 * start.elapsed_time(end) / counts[name] for name, (start, end) in events.items()}
