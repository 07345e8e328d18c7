"""What a quantized layer costs the host, and how long a new model waits for the compiler. It needs a GPU.

    PYTHONPATH=ci python -m benchmarks.host_time            # eager and compiled calls, and a new M
    PYTHONPATH=ci python -m benchmarks.host_time warm_up    # from an empty compile cache

Calls are timed in bursts that fit the GPU's launch queue, so the host never waits for the GPU. The contenders take
turns, and each figure is the median burst's time for one call.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from functools import partial
from unittest import mock

import torch
import triton
from tabulate import tabulate

import narrowgemm as ng
from narrowgemm._dispatch import program

PAIRS = [("fp8_row", "fp8_row"), ("fp8_row", "mxfp4"), (None, "int4_group128")]
LLAMA_3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
SHAPE, BURST, ROUNDS = (4096, 4096), 100, 25
LARGEST_NEW_M = 512


def tokens(m, k=SHAPE[1]):
    return torch.randn(m, k, dtype=torch.bfloat16, device="cuda")


def layer(pair, n=SHAPE[0], k=SHAPE[1]):
    return ng.nn.Linear(ng.quantize(tokens(n, k), pair[1]), activations=pair[0])


def name(pair):
    return f"{pair[0] or 'bf16'} x {pair[1]}"


def microseconds(calls):
    """Of a mapping from names to functions."""
    bursts = {key: [] for key in calls}
    for _ in range(ROUNDS):
        for key, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(BURST):
                call()
            bursts[key].append((time.perf_counter() - start) / BURST * 1e6)
    return {key: statistics.median(times) for key, times in bursts.items()}


def against_bf16(title, wrap):
    x, baseline = tokens(1), torch.nn.Linear(*SHAPE, bias=False, dtype=torch.bfloat16, device="cuda")
    layers = {"bf16": baseline} | {name(pair): layer(pair) for pair in PAIRS}
    times = microseconds({key: partial(wrap(module), x) for key, module in layers.items()})
    rows = [(key, each, each / times["bf16"]) for key, each in times.items()]
    print(tabulate(rows, [title, "µs", "over bf16"], floatfmt=".2f"), end="\n\n", flush=True)


def compiled(module):
    return torch.compile(lambda x: module(x), fullgraph=True, dynamic=False)


def timed(function, times):
    def call(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        times.append((time.perf_counter() - start) * 1e6)
        return result

    return call


def new_m():
    """A call at an M not seen before, less the same call again, and the part of that which chooses kernels and configs.

    Every kernel is compiled and loaded. The figures are means.
    """
    rows, x = [], tokens(LARGEST_NEW_M)
    for pair in PAIRS:
        module, extra, choosing = layer(pair), [], []
        ng.warm_up(module, max_tokens=len(x), progress=False)
        gc.freeze()  # as a server does, or one collection of all that was imported would outweigh the rest
        with mock.patch.object(program, "choose", timed(program.choose, choosing)):
            for m in range(3, len(x), 2):
                part, times = x[:m], []
                for _ in range(3):  # the second still binds its addresses
                    torch.cuda.synchronize()
                    timed(module, times)(part)
                extra.append((times[0] - times[2], times[1] - times[2]))
        gemms = choosing[1::2] if pair[0] else choosing
        rows.append((name(pair), statistics.mean(gemms), *map(statistics.mean, zip(*extra, strict=True))))
    headers = ["A new M", "choosing the GEMM, µs", "first call, extra µs", "second"]
    print(tabulate(rows, headers, floatfmt=".0f"), end="\n\n", flush=True)


def cold_start(pair):
    model, compiles = torch.nn.ModuleList(layer(pair, *shape) for shape in LLAMA_3_8B), []
    with tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        triton.knobs.cache.dir = cache
        triton.knobs.compilation.listener = lambda src, **_: compiles.append(src.name)
        start = time.perf_counter()
        ng.warm_up(model)
        seconds, loaded = time.perf_counter() - start, len(compiles)
        inputs = {k: tokens(8192, k) for _, k in LLAMA_3_8B}
        for m in (*range(1, 300), *range(300, 8192, 53), 8192):
            for module in model:
                module(inputs[module.in_features][:m])
    cores = len(os.sched_getaffinity(0))
    print(f"warm_up of Llama-3-8B's layers in {name(pair)}: {loaded} kernels in {seconds:.1f} s on {cores} cores")
    print(f"compiles afterwards, at 449 values of M: {len(compiles) - loaded}\n", flush=True)


PARTS = {
    "eager": partial(against_bf16, "Eager", lambda module: module),
    "compiled": partial(against_bf16, "Compiled, no CUDA graph", compiled),
    "new_m": new_m,
    "warm_up": partial(cold_start, PAIRS[1]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["eager", "compiled", "new_m"], help=f"of {', '.join(PARTS)}")
    parts = parser.parse_args().parts
    if set(parts) - PARTS.keys() or ("warm_up" in parts and len(parts) > 1):
        parser.error("name eager, compiled and new_m, or warm_up alone: it needs a process that has compiled nothing")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    with torch.no_grad():
        for part in parts:
            PARTS[part]()


if __name__ == "__main__":
    main()
