"""A block's linear layers, activation quantization included, against bf16 in the same run.

    PYTHONPATH=ci python -m benchmarks.models_speed

Weights and inputs are Gaussian. Each layer quantizes its own input, as in a model. Times are device time in CUDA
graphs, on cold weights. Every element of every timed layer is checked. It exits with 1 if a target is missed.
The workloads "decode" and "prefill" give the speeds in docs/choosing.md.
"""

import argparse
import copy
import sys
from functools import partial
from typing import NamedTuple

import torch

import narrowgemm as ng
from narrowgemm._bench.timing import cold_copies, race
from narrowgemm.nn import Scheme

from .models_checks import check_on_device, checking, stored_bytes

FP8_MXFP4 = "fp8_row x mxfp4"
WAN_PLANS = {
    FP8_MXFP4: {"*": ("fp8_row", "mxfp4")},
    "mixed MX": {"*to_out.0": ("mxfp8", "mxfp4"), "*ffn.net.2": ("mxfp8", "mxfp4"), "*": ("mxfp4", "mxfp4")},
}
LLAMA_PLANS = {FP8_MXFP4: {"*": ("fp8_row", "mxfp4")}, "bf16 x mxfp4": {"*": (None, "mxfp4")}}
BOTH = {"smoothing": 0.5, "hadamard": 32}
SCHEMES = [
    Scheme("mxfp4", "mxfp4"),
    Scheme("mxfp4", "mxfp4", **BOTH),
    Scheme("fp8_row", "mxfp4"),
    Scheme("fp8_row", "mxfp4", **BOTH),
    Scheme("fp8_row", "fp8_row"),
    Scheme("fp8_group128", "fp8_block128"),
    Scheme("int8_row", "int8_row"),
    Scheme(None, "mxfp4"),
    Scheme(None, "int4_group128"),
    Scheme(None, "int4:float32:1x32:zero_point"),
    Scheme(None, "nvfp4"),
    Scheme("fp8_row", "int4_group128", **BOTH),
]
SCHEME_PLANS = {
    f"{scheme.activations or 'bf16'} x {scheme.weights}{', transformed' * bool(scheme.hadamard)}": {"*": scheme}
    for scheme in SCHEMES
}

# Each layer's (M, N, K), under its name in diffusers or in a serving engine.
WAN = {
    **{f"attn1.{name}": (32760, 5120, 5120) for name in ("to_q", "to_k", "to_v", "to_out.0")},
    **{f"attn2.{name}": (32760, 5120, 5120) for name in ("to_q", "to_out.0")},
    **{f"attn2.{name}": (512, 5120, 5120) for name in ("to_k", "to_v")},
    "ffn.net.0.proj": (32760, 13824, 5120),
    "ffn.net.2": (32760, 5120, 13824),
}
LLAMA = {"qkv": (16, 6144, 4096), "o": (16, 4096, 4096), "gate_up": (16, 28672, 4096), "down": (16, 4096, 14336)}


class Workload(NamedTuple):
    shapes: dict
    plans: dict
    bias: bool = False
    target: float | None = None  # the speed-up of fp8_row x mxfp4


WORKLOADS = {
    "wan": Workload(WAN, WAN_PLANS, bias=True, target=1.35),
    "llama": Workload(LLAMA, LLAMA_PLANS, target=2.2),
    "decode": Workload({"up": (16, 14336, 4096), "down": (16, 4096, 14336)}, SCHEME_PLANS),
    "prefill": Workload({"up": (4096, 14336, 4096), "down": (4096, 4096, 14336)}, SCHEME_PLANS),
}


def _block(shapes, bias, device):
    block = torch.nn.Module()
    for name, (_, n, k) in shapes.items():
        parent, (*path, last) = block, name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, torch.nn.Linear(k, n, bias, device, torch.bfloat16))
        getattr(parent, last).weight.normal_(std=k**-0.5)
    return block


def _run(block, inputs):
    for name, x in inputs.items():
        block.get_submodule(name)(x)


def _peak_megabytes(block, inputs):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _run(block, inputs)
    return (torch.cuda.max_memory_allocated() - before + stored_bytes(block)) / 1e6


def _times(blocks, inputs, rounds, decoding):
    """Microseconds for each block. A decode graph holds 32 blocks, as the model does."""
    contenders = {}
    for name, block in blocks.items():
        copies = [copy.deepcopy(block) for _ in range(cold_copies(stored_bytes(block)) + 1)] if decoding else [block]
        contenders[name] = [partial(_run, copies[i % len(copies)], inputs) for i in range(32 if decoding else 1)]
    return race(contenders, rounds=rounds, rest=0.02)


def measure(workload, rounds, shrink=1):
    """Whether the target is met. With `shrink`, only the checks run, on the CPU at a fraction of each size."""
    shapes, plans, bias, target = WORKLOADS[workload]
    shapes = {name: [max(1, size // shrink) for size in shape] for name, shape in shapes.items()}
    device = "cuda" if shrink == 1 else "cpu"
    blocks = {"bf16": _block(shapes, bias, device)}
    by_size = {(m, k): torch.randn(m, k, device=device, dtype=torch.bfloat16) for m, _, k in shapes.values()}
    inputs = {name: by_size[m, k] for name, (m, _, k) in shapes.items()}
    for name, plan in plans.items():
        calibrated = any(getattr(entry, "needs_calibration", False) for entry in plan.values())
        calibrate = partial(_run, inputs=inputs) if calibrated else None
        blocks[name] = ng.quantize_model(copy.deepcopy(blocks["bf16"]), plan, calibrate=calibrate, progress=False)
        with checking(blocks[name], check_on_device) as findings:
            _run(blocks[name], inputs)
        print(f"{workload}, {name}: {findings}", flush=True)
    if device == "cpu" or rounds == 0:
        return True
    peaks = {name: _peak_megabytes(block, inputs) for name, block in blocks.items()}
    times = _times(blocks, inputs, rounds, workload in ("llama", "decode"))
    for name, block in blocks.items():
        print(
            f"{workload}, {name}: {times[name]:.1f} us, {times['bf16'] / times[name]:.2f} x bf16; "
            f"weights {stored_bytes(block) / 1e6:.0f} MB, peak {peaks[name]:.0f} MB"
        )
    if target is None:
        return True
    met = times["bf16"] / times[FP8_MXFP4] >= target
    print(f"{workload} on {torch.cuda.get_device_name()}: the target of {target} is {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7, help="0 only compiles and checks")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this, and only check, on the CPU")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        sys.exit(not all([measure(name, options.rounds, options.shrink) for name in options.workloads]))  # noqa: C419
