"""A GPU for machines that have none: the CPU, with a clock that each config of its stand-in kernels advances."""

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

NAME, TARGET, PROCESSORS = "stand-in GPU", "sm90", 12


@dataclass
class Gpu:
    """`costs` has each config's microseconds, best guess first. `faults` has what a config does in place of its job."""

    costs: dict = field(default_factory=lambda: {"guess": 10.0, "fast": 8.0, "slow": 20.0})
    faults: dict = field(default_factory=dict)
    invariant: tuple = ("guess", "slow")
    accumulator: str = "float32"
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

    def __init__(self, gpu):
        self.gpu = gpu

    def rejects(self, problem):
        return "K is 13" if getattr(problem, "k", None) == 13 else None

    def configs(self, problem):
        return list(self.gpu.invariant if getattr(problem, "batch_invariant", False) else self.gpu.costs)

    def plan(self, problem, config):
        [compute], results = super().plan(problem, None).launches, {}

        def work(tensors):
            """The reference is slow, and most calls of a plan here have the same inputs."""
            names = ("out", "data", "scale", "zero_point")
            written = [tensors[name].view(torch.uint8) for name in names if name in tensors]
            read = (tensor for name, tensor in tensors.items() if name not in (*names, "scratch"))
            key = tuple(tensor.contiguous().view(torch.uint8).numpy().tobytes() for tensor in read)
            if key not in results or not written or "residual" in tensors:
                compute(tensors)
                results[key] = [tensor.clone() for tensor in written]
            for tensor, result in zip(written, results[key], strict=True):
                tensor.copy_(result.view(tensor.shape))

        def launch(tensors):
            assert tensors["scratch"].numel() == 64
            self.gpu.launched.append((config, tensors.get("w", tensors["scratch"]).data_ptr()))
            fault = self.gpu.faults.get(config)
            self.gpu.spend(self.gpu.costs[config], partial(fault, work, tensors) if fault else partial(work, tensors))

        return Plan((launch,), {"scratch": 64})


class _Gemm(_Kernel, reference.ReferenceGemm):
    name = "stand_in.gemm"

    def accumulator(self, problem, config):
        return "hopper_fp8_fast" if problem.fast_accum else self.gpu.accumulator


class _Quantize(_Kernel, reference.ReferenceQuantize):
    name = "stand_in.quantize"


class _Route(_Kernel, reference.ReferenceRoute):
    name = "stand_in.route"


class _Combine(_Kernel, reference.ReferenceCombine):
    name = "stand_in.combine"


class _Graph:
    def __init__(self, gpu):
        self.gpu, self.work = gpu, []

    def capture_begin(self):
        self.gpu.capturing = self.work

    def capture_end(self):
        self.gpu.capturing = None

    def replay(self):
        start = self.gpu.clock + 0.01
        for work in self.work:
            work()
        self.gpu.clock += 0.01
        self.gpu.clock += (self.gpu.clock - start) * random.uniform(0, self.gpu.noise)


class _Event:
    def __init__(self, gpu, enable_timing):
        self.gpu, self.synchronize = gpu, gpu.synchronize

    def record(self):
        self.at = self.gpu.clock

    def elapsed_time(self, end):
        return (end.at - self.at) / 1e3


@contextlib.contextmanager
def installed(monkeypatch, table, shipped=()):
    gpu, cpu = Gpu(), torch.device("cpu")
    properties = SimpleNamespace(name=NAME, total_memory=1 << 32, multi_processor_count=PROCESSORS)
    backends = (
        reference.BACKEND,
        Backend(tuple(kind(gpu) for kind in (_Gemm, _Quantize, _Route, _Combine)), tables=shipped),
    )
    for name, stand_in in {
        "CUDAGraph": partial(_Graph, gpu),
        "Event": partial(_Event, gpu),
        "mem_get_info": lambda: (1, 1),
        "stream": contextlib.nullcontext,
        "synchronize": gpu.synchronize,
        "current_device": lambda: 0,
        "get_device_properties": lambda device: properties,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for module in (settings, running, machine):
        monkeypatch.setattr(module, "device_target", lambda device: ng.backend.Target(TARGET, PROCESSORS))
    matmul = torch.matmul
    monkeypatch.setattr(torch, "matmul", lambda a, b: gpu.spend(gpu.matmul) or matmul(a, b))
    monkeypatch.setattr(machine, "_gpu", lambda: cpu)
    monkeypatch.setattr(_timing, "_side_stream", lambda device: gpu)
    monkeypatch.setattr(_timing, "_ballast", lambda device: torch.zeros(1))
    monkeypatch.setattr(_timing, "_ROTATED_BYTES", {"cuda": 1, "hip": 1})
    monkeypatch.setattr(registry, "_backends", lambda: backends)
    monkeypatch.setenv("NARROWGEMM_TABLE", str(table))
    random.seed(0)
    registry.kernels.cache_clear()
    forget_choices()
    try:
        yield gpu
    finally:
        registry.kernels.cache_clear()
        forget_choices()
