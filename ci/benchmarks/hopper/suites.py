"""What the Hopper reports measure, and the targets that they hold it to: the best peer's time over ours."""

from typing import NamedTuple

import torch

from narrowgemm._bench import peers
from narrowgemm_formats import FORMATS

from . import quantizers
from .blocks import Block
from .dense import Dense
from .experts import SKEWED, UNIFORM, Experts
from .job import FAST, GROUPS_OF_128, Case, Mode

FP8_BLOCK, FP8_ROW = Mode("fp8_group128", "fp8_block128"), Mode("fp8_row", "fp8_row")
FP8_MXFP4, BF16_MXFP4 = Mode("fp8_row", "mxfp4"), Mode("bfloat16", "mxfp4")
BF16_INT4, MXFP4 = Mode("bfloat16", "int4_group128"), Mode("mxfp4", "mxfp4")


class Row(NamedTuple):
    """A mode's peers, and its target in each phase of its suite."""

    peers: tuple[type, ...]
    targets: tuple[float | None, ...]


EXPERT_PHASES = {"T = 1": (1,), "T = 16 and 128": (16, 128), "T = 4096": (4096,)}
EXPERT_ROWS = {
    FP8_MXFP4: Row((peers.HummingLayer, peers.MegaMoe), (1.5, 1.05, 1.1)),
    BF16_MXFP4: Row((peers.HummingLayer, peers.TritonKernelsLayer), (1.4, 1.1, 1.3)),
    FP8_BLOCK: Row((peers.HummingLayer, peers.MegaMoe, peers.VllmTritonLayer), (1.15, 1.0, 1.1)),
    BF16_INT4: Row((peers.HummingLayer,), (1.25, 1.0, 1.2)),
    FP8_ROW: Row((peers.HummingLayer,), (None, None, None)),
}
LEAST_EXPERTS_RATIO = 0.85
TUNED_MODELS, UNTUNED_MODELS = ("Qwen3-30B", "DeepSeek-V3 TP8", "gpt-oss-120b"), ("Kimi-K2 TP8", "Mixtral-8x7B")

DENSE_PHASES = {"Decode": (1, 16, 64), "Prefill": (256, 1000, 4096)}
DENSE_ROWS = {
    FP8_BLOCK: Row((peers.DeepGemm, peers.Cutlass), (1.1, 1.0)),
    FP8_ROW: Row((peers.Cutlass,), (1.1, 1.0)),
    Mode("fp8_tensor", "fp8_tensor"): Row((peers.Cutlass, peers.ScaledMm), (1.1, 1.0)),
    Mode("int8_row", "int8_row"): Row((peers.Cutlass,), (1.1, 1.05)),
    BF16_INT4: Row((peers.Humming, peers.Machete), (1.15, 1.05)),
    Mode("fp8_row", "int4_group128"): Row((peers.Humming, peers.CutlassW4A8), (1.15, 0.95)),
    FP8_MXFP4: Row((peers.Humming,), (1.25, 1.1)),
    BF16_MXFP4: Row((peers.Humming,), (1.25, 1.15)),
}
LLAMA_SHAPES = [(6144, 4096), (28672, 4096), (4096, 14336)]
SHAPES = [
    *LLAMA_SHAPES,
    *[(7168, 16384), (2112, 7168), (13824, 5120), (4096, 4096), (5120, 13824), (24576, 1536), (2880, 2880)],
]
UNTUNED_SHAPES = [(10240, 8192), (5120, 25600), (14336, 3072)]  # of Llama-3 70B, Qwen3 32B and Wan2.2 5B
UNTUNED_PHASES = {"Decode": (3, 17, 48), "Prefill": (65, 129, 257, 700, 2049)}
UNTUNED_SHARE = 0.95  # of the tuned shapes' mean

WAN_SHAPES = [(5120, 5120), (13824, 5120), (5120, 13824)]
WAN_PHASES = {"M = 4096": (4096,), "M = 32760": (32760,)}
WAN_ROWS = {MXFP4: Row((peers.Bf16,), (1.4, 1.4)), Mode("mxfp8", "mxfp4"): Row((peers.Bf16,), (None, None))}

BLOCK_PHASES = {"M = 1 and 16": (1, 16), "M = 4096": (4096,)}
BLOCK_ROWS = {FP8_ROW: Row((peers.Cutlass,), (1.2, 1.0)), FP8_MXFP4: Row((peers.Humming,), (1.35, 1.15))}
WAN_BLOCK_ROWS = dict.fromkeys((FP8_ROW, FP8_MXFP4, MXFP4), Row((peers.Bf16,), (None, None)))

# The most that each may take of the time of our int4 in groups of 128. Against Humming the target is 1.
# fp16 models have fp16 scales.
FOUR_BIT_COSTS = {
    Mode(floats, weights): cost
    for floats, scale in (("bfloat16", "float32"), ("float16", "float16"))
    for weights, cost in {
        f"int4:{scale}:1x32": 1.25,
        f"int4:{scale}:1x64": 1.25,
        f"int4:{scale}:1x128:zero_point": 1.15,
        "nvfp4": 1.25,
    }.items()
}

OTHER_MODES = [
    Mode("bf8_row", "bf8_row"),
    Mode("fp8_group128", "fp8_tensor"),
    Mode("fp8_tensor", "fp8_group128"),
    Mode("int4:e4m3fn:1x128", "fp8_tensor"),
    Mode("fp8_tensor", "int4:e4m3fn:1x128"),
    Mode("float16", "mxfp4"),
    Mode("float16", "int4_group128"),
    Mode("mxfp8", "mxfp8"),
    *WAN_ROWS,
]
OTHER_PHASES = {f"M = {m}": (m,) for m in (16, 256, 4096)}

QUANTIZER_SHAPES = [(4096, 7168), (32760, 5120), (16, 7168)]
FUSED_FORMATS = ("fp8_row", "fp8_group128", "mxfp8", "mxfp4")
FUSIONS = {quantizers.RMS: 0.85, quantizers.LAYER: 0.85, quantizers.GATE: 0.85, quantizers.ROTATED: 0.8}


def _cases(phases, variant="", least=1):
    return tuple(Case(m, variant) for tokens in phases.values() for m in tokens if m >= least)


def _dense(suite, rows, shapes, phases):
    for shape in shapes:
        for mode, row in rows.items():
            promotes = not isinstance(mode.kind, torch.dtype) and mode.activations != "int8_row"
            yield Dense(suite, mode, _cases(phases), *shape, row.peers, (FAST,) * promotes)


def _quantizers():
    for name in (name for name, format in FORMATS.items() if format.block[0] == 1 and not format.global_scale):
        for m, k in QUANTIZER_SHAPES:
            fusions = [quantizers.PLAIN, *(FUSIONS if name in FUSED_FORMATS else ())]
            yield quantizers.Quantizer("quantizers", Mode(name, ""), tuple(Case(m, fusion) for fusion in fusions), k)


def jobs():
    """The most telling first. A single token has no skew."""
    uniform, skewed = _cases(EXPERT_PHASES, UNIFORM), _cases(EXPERT_PHASES, SKEWED, least=2)
    for model in (*TUNED_MODELS, *UNTUNED_MODELS):
        for mode, row in EXPERT_ROWS.items():
            cases = uniform + skewed * (model in TUNED_MODELS)
            yield Experts("experts", mode, cases, model, row.peers, (FAST,) * (mode.activations == "fp8_row"))
    for mode, row in BLOCK_ROWS.items():
        yield Block("block", mode, _cases(BLOCK_PHASES), "Llama-3-8B", *row.peers)
    yield from _dense("dense", DENSE_ROWS, SHAPES, DENSE_PHASES)
    yield from _dense("wan", WAN_ROWS, WAN_SHAPES, WAN_PHASES)
    yield from _quantizers()
    for mode in FOUR_BIT_COSTS:
        for shape in LLAMA_SHAPES:
            yield Dense("4-bit dense", mode, _cases(DENSE_PHASES), *shape, (peers.Humming,), (FAST, GROUPS_OF_128))
        for model in TUNED_MODELS:
            yield Experts("4-bit experts", mode, uniform, model, (peers.HummingLayer,), (FAST, GROUPS_OF_128))
    yield from _dense("untuned", DENSE_ROWS, UNTUNED_SHAPES, UNTUNED_PHASES)
    for mode, row in WAN_BLOCK_ROWS.items():
        yield Block("wan block", mode, _cases(WAN_PHASES), "Wan2.2-A14B", *row.peers)
    for mode in OTHER_MODES:
        yield Dense("other", mode, _cases(OTHER_PHASES), 4096, 4096, (peers.Bf16,))
