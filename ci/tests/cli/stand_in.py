"""A card for machines that have none: the CPU, with a clock that each config of two stand-in kernels advances."""

import contextlib
import random
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch

import narrowgemm as ng
from narrowgemm import _reference_backend as reference
from narrowgemm._bench import machine
from narrowgemm._bench import timing as _timing
from narrowgemm._bench.store import forget_choices
from narrowgemm._dispatch import registry, running, settings
from narrowgemm.backend import Backend, Plan

NAME, TARGET, PROCESSORS = "stand-in card", "sm90", 12


@dataclass
class Card:
    """`costs` has each config's microseconds, best guess first. `faults` has what a config does in place of its job."""

    costs: dict = field(default_factory=lambda: {"guess": 10.0, "fast": 8.0, "slow": 20.0})
    faults: dict = field(default_factory=dict)
    invariant: tuple = ("guess", "slow")
    matmul: float = 25.0
    noise: float = 0.0
    clock: float = 0.0
    capturing: list | None = None
    lost: bool = False
    launched: list = field(default_factory=list)

    def spend(self, microseconds, work=lambda: None):
        if self.capturing is not None:
            self.capturing.append(partial(self.spend, microseconds, work))
        else:
            self.clock += microseconds
            work()

    def synchronize(self):
        assert self.capturing is None, "a capture cannot wait"
        if self.lost:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")


class _Kernel:
    backend, rank = "gluon", 100

    def __init__(self, card):
        self.card = card

    def rejects(self, problem):
        return "K is 13" if getattr(problem, "k", None) == 13 else None

    def configs(self, problem):
        return list(self.card.invariant if getattr(problem, "batch_invariant", False) else self.card.costs)

    def plan(self, problem, config):
        [compute], results = super().plan(problem, None).launches, {}

        def work(tensors):
            """The reference is slow, and every call of a plan here has the same inputs."""
            written = [tensors[name].view(torch.uint8) for name in ("out", "data", "scale") if name in tensors]
            if not results:
                compute(tensors)
                results.update(enumerate(tensor.clone() for tensor in written))
            for tensor, result in zip(written, results.values(), strict=True):
                tensor.copy_(result.view(tensor.shape))

        def launch(tensors):
            assert tensors["scratch"].numel() == 64
            self.card.launched.append((config, tensors.get("w", tensors.get("x")).data_ptr()))
            fault = self.card.faults.get(config)
            self.card.spend(self.card.costs[config], partial(fault, work, tensors) if fault else partial(work, tensors))

        return Plan((launch,), {"scratch": 64})


class _Gemm(_Kernel, reference.ReferenceGemm):
    name = "stand_in.gemm"

    def accumulator(self, problem, config):
        return "float32"


class _Quantize(_Kernel, reference.ReferenceQuantize):
    name = "stand_in.quantize"


class _Graph:
    def __init__(self, card):
        self.card, self.work = card, []

    def capture_begin(self):
        self.card.capturing = self.work

    def capture_end(self):
        self.card.capturing = None

    def replay(self):
        start = self.card.clock + 0.01
        for work in self.work:
            work()
        self.card.clock += 0.01
        self.card.clock += (self.card.clock - start) * random.uniform(0, self.card.noise)


class _Event:
    def __init__(self, card, enable_timing):
        self.card, self.synchronize = card, card.synchronize

    def record(self):
        self.at = self.card.clock

    def elapsed_time(self, end):
        return (end.at - self.at) / 1e3


@contextlib.contextmanager
def installed(monkeypatch, table, shipped=()):
    card, cpu = Card(), torch.device("cpu")
    properties = SimpleNamespace(name=NAME, total_memory=1 << 32, multi_processor_count=PROCESSORS)
    backends = (reference.BACKEND, Backend((_Gemm(card), _Quantize(card)), tables=shipped))
    for name, stand_in in {
        "CUDAGraph": partial(_Graph, card),
        "Event": partial(_Event, card),
        "mem_get_info": lambda: (1, 1),
        "stream": contextlib.nullcontext,
        "synchronize": card.synchronize,
        "current_device": lambda: 0,
        "get_device_properties": lambda device: properties,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for module in (settings, running, machine):
        monkeypatch.setattr(module, "device_target", lambda device: ng.backend.Target(TARGET, PROCESSORS))
    matmul = torch.matmul
    monkeypatch.setattr(torch, "matmul", lambda a, b: card.spend(card.matmul) or matmul(a, b))
    monkeypatch.setattr(machine, "_gpu", lambda: cpu)
    monkeypatch.setattr(_timing, "_side_stream", lambda device: card)
    monkeypatch.setattr(_timing, "_ballast", lambda device: torch.zeros(1))
    monkeypatch.setattr(_timing, "_ROTATED_BYTES", 1)
    monkeypatch.setattr(registry, "_backends", lambda: backends)
    monkeypatch.setenv("NARROWGEMM_TABLE", str(table))
    random.seed(0)
    registry.kernels.cache_clear()
    forget_choices()
    try:
        yield card
    finally:
        registry.kernels.cache_clear()
        forget_choices()
