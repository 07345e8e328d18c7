"""The portable quantizers, route and combine on this machine's GPU: `PYTHONPATH=ci python -m benchmarks.quantizers`.

Each is timed in a graph of calls whose inputs and outputs rotate through more memory than the cache holds. Its bytes
per second, counting every tensor once, are given as a share of those of a large copy.
"""

from functools import partial
from typing import NamedTuple

import torch

import narrowgemm as ng
from narrowgemm._bench.timing import cold_copies, race
from narrowgemm.backend import CombineProblem, RouteProblem, Slots, View
from narrowgemm.backend.targets import device_target
from narrowgemm_triton.moe.records import Combine, Route

MOST_CALLS = 16


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


class Quantize(NamedTuple):
    """`steps` names the fused steps, and "static" for a given scale."""

    format: str
    steps: str
    rows: int
    k: int

    def arguments(self):
        x, steps = randn(self.rows, self.k * (1 + ("gate" in self.steps))), {}
        if "residual" in self.steps:
            steps["residual"] = torch.zeros_like(x)
        if "rms" in self.steps:
            steps["norm"] = ng.Norm(randn(self.k))
        if "layer" in self.steps:
            weight, bias = randn(2, self.k, dtype=torch.float32)
            steps["norm"] = ng.Norm(weight, kind="layer", bias=bias)
        if "gate" in self.steps:
            steps["gate"] = ng.Gate("silu")
        if "rotated" in self.steps:
            steps |= {"multiplier": randn(self.k, dtype=torch.float32), "hadamard": 32}
        if "static" in self.steps:
            steps["global_scale" if self.format == "nvfp4" else "scale"] = torch.full((1,), 0.01, device="cuda")
        return x, steps

    def call(self, config=None):
        """A call on new tensors, and its bytes. It keeps its result, so that the next call writes elsewhere."""
        (x, steps), kept = self.arguments(), []

        def run():
            with ng.backend.pin(*config) if config else ng.use(backend="triton"):
                kept[:] = [ng.quantize(x, self.format, **steps)]

        run()
        return run, x.nbytes * (1 + 2 * ("residual" in steps)) + kept[0].nbytes


def planned(kernel, problem, config, tensors):
    plan = kernel.plan(problem, config or kernel.configs(problem)[0])
    tensors |= {name: torch.empty(size, dtype=torch.uint8, device="cuda") for name, size in plan.scratch.items()}
    return lambda: [launch(tensors) for launch in plan.launches]


class Sort(NamedTuple):
    tokens: int
    top_k: int
    experts: int

    def call(self, config=None):
        ids = torch.randint(self.experts, (self.tokens * self.top_k,), dtype=torch.int32, device="cuda")
        tensors = {"ids": ids, "offsets": ids.new_empty(self.experts), "gather": ids.clone(), "positions": ids.clone()}
        problem = RouteProblem(device_target(ids.device), Slots(View.of(ids), None, self.top_k), self.experts)
        return planned(Route(), problem, config, tensors), 3 * ids.nbytes


class Sum(NamedTuple):
    tokens: int
    top_k: int
    h: int

    def call(self, config=None):
        y, out = randn(self.tokens * self.top_k, self.h), randn(self.tokens, self.h)
        weights, positions = randn(self.tokens, self.top_k).float(), torch.randperm(len(y), device="cuda").int()
        slots = Slots(View.of(positions), None, self.top_k)
        problem = CombineProblem(device_target(y.device), *map(View.of, (y, weights, out)), slots, 1, sorted=True)
        tensors = {"y": y, "weights": weights, "out": out, "positions": positions}
        return planned(Combine(), problem, config, tensors), y.nbytes + out.nbytes


LARGE = [
    *[Quantize(format, "", 16384, 4096) for format in ("fp8_row", "fp8_group128", "fp8_block128", "mxfp4", "mxfp8")],
    *[Quantize(format, "static", 16384, 4096) for format in ("fp8_tensor", "nvfp4")],
    *[Quantize(format, "residual rms", 16384, 4096) for format in ("fp8_row", "fp8_group128", "mxfp4")],
    Quantize("fp8_tensor", "residual rms static", 16384, 4096),
    *[Quantize(format, steps, 16384, 5120) for format in ("fp8_row", "mxfp4") for steps in ("rms", "layer")],
    *[Quantize(format, "gate", 4096, 14336) for format in ("fp8_row", "fp8_group128", "mxfp4")],
    *[Quantize(format, "rotated", 16384, 4096) for format in ("fp8_row", "mxfp4")],
    *[Quantize(format, "", 32768, k) for format in ("fp8_row", "fp8_group128") for k in (192, 256, 768, 2880)],
]
SMALL = [
    Quantize(format, steps, rows, k)
    for format in ("fp8_row", "fp8_group128")
    for steps, k in (("", 768), ("", 4096), ("residual rms", 4096), ("gate", 14336))
    for rows in (1, 16)
]
SORTS = [
    Sort(16, 8, 128),
    Sort(128, 8, 256),
    Sort(256, 8, 256),
    Sort(512, 8, 256),
    Sort(4096, 8, 256),
    Sort(4096, 16, 896),
]
SUMS = [Sum(1, 8, 2048), Sum(16, 8, 7168), Sum(4096, 8, 2048), Sum(4096, 4, 2880), Sum(4096, 8, 7168)]


def microseconds_and_bytes(case, config=None):
    first, size = case.call(config)
    calls = [first, *(case.call(config)[0] for _ in range(cold_copies(size, MOST_CALLS) - 1))]
    return race({case: calls * -(-8 // len(calls))}, rounds=3)[case], size


def copy_bytes_per_microsecond():
    buffers = randn(4, 2, 8192, 6144)
    return buffers[0].nbytes / race({"copy": [partial(torch.mul, pair[0], 1, out=pair[1]) for pair in buffers]})["copy"]


def main():
    copy = copy_bytes_per_microsecond()
    print(f"{torch.cuda.get_device_name()}: a copy moves {copy / 1e6:.2f} TB/s")
    for case in (*LARGE, *SMALL, *SORTS, *SUMS):
        time, size = microseconds_and_bytes(case)
        print(f"{case}: {time:.2f} us, {size / time / copy:.0%} of a copy")


if __name__ == "__main__":
    main()
