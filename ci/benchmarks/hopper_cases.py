"""What the Hopper report measures, and the targets that it is held to."""

import csv
from pathlib import Path
from typing import NamedTuple

import torch

from narrowgemm._bench.peers import Bf16, Humming, ScaledMm


class Row(NamedTuple):
    """A mode, its peers, and the targets for the fastest peer's time over ours."""

    a: object
    w: str
    peers: tuple
    decode: float
    prefill: float
    least: float = 0.75

    @property
    def formats(self):
        return str(self.a).removeprefix("torch."), self.w

    def __str__(self):
        return " x ".join(self.formats)


A8W4 = Row("fp8_row", "mxfp4", (Humming,), 1.3, 1.1)
FP8_ROW = Row("fp8_row", "fp8_row", (ScaledMm,), 1.4, 1.0)
FP8_TENSOR = Row("fp8_tensor", "fp8_tensor", (ScaledMm,), 1.0, 0.95)
FP8_BLOCK = Row("fp8_group128", "fp8_block128", (ScaledMm,), 1.2, 1.05)
FP8_INT4 = Row("fp8_row", "int4_group128", (Humming,), 1.1, 0.95)
BF16_MXFP4 = Row(torch.bfloat16, "mxfp4", (Humming,), 1.1, 0.95)
BF16_INT4 = Row(torch.bfloat16, "int4_group128", (Humming,), 1.1, 0.95)
MXFP8_MXFP4 = Row("mxfp8", "mxfp4", (Bf16,), 1.9, 0.9, least=0.6)
ROWS = [
    A8W4,
    FP8_ROW,
    FP8_TENSOR,
    FP8_BLOCK,
    Row("int8_row", "int8_row", (Humming,), 1.05, 1.4),
    FP8_INT4,
    BF16_MXFP4,
    BF16_INT4,
    MXFP8_MXFP4,
    Row("mxfp4", "mxfp4", (Bf16,), 1.9, 0.9, least=0.6),
]

# Modes with no peer of their own, and the row that each is reported beside.
NEIGHBOURS = [
    ("bf8_row", "bf8_row", FP8_ROW),
    ("fp8_group128", "fp8_tensor", FP8_BLOCK),
    ("fp8_tensor", "fp8_group128", FP8_BLOCK),
    ("int4:e4m3fn:1x128", "fp8_tensor", FP8_BLOCK),
    ("fp8_tensor", "int4:e4m3fn:1x128", FP8_INT4),
    (torch.float16, "mxfp4", BF16_MXFP4),
    (torch.float16, "int4_group128", BF16_INT4),
    ("mxfp8", "mxfp8", MXFP8_MXFP4),
]

CORE_SHAPES = [(7168, 16384), (2112, 7168), (13824, 5120), (4096, 4096)]
SHAPES = [*CORE_SHAPES, (5120, 13824), (24576, 1536), (2880, 2880)]
DECODE = (1, 16, 64)
PREFILL = (256, 1000, 4096)

# From Llama-3 8B, Qwen3 32B and Wan2.2 5B. The heuristic was not fitted to these.
UNSEEN_SHAPES = [(6144, 4096), (5120, 25600), (14336, 3072)]
UNSEEN_TOKENS = (3, 17, 48, 65, 129, 257, 700, 2049)
MOST_SURVEYED_TOKENS = 2049
MOST_REGRET = 1.15  # the heuristic's time over that of our best config

MODEL_SHAPES = {
    (int(layer["n"]), int(layer["k"]))
    for path in (Path(__file__).parents[2] / "shapes").glob("*.csv")
    for layer in csv.DictReader(path.read_text().splitlines())
}

QUANTIZER_SHAPES = [(4096, 7168), (32760, 5120), (16, 7168)]


def tokens_for(shape):
    if shape in UNSEEN_SHAPES:
        return UNSEEN_TOKENS
    return (*DECODE, *PREFILL, *((32760,) if 13824 in shape else ()))


_MEMORY_BYTES_PER_MICROSECOND = 3.03e6  # what a copy moves on an H100 80GB HBM3
_8_BIT_OPERATIONS_PER_MICROSECOND = 1979e6  # its data sheet's dense rate; 16-bit operands have half


def floor_of(case):
    """The least microseconds that memory or the matrix units allow a measured case."""
    operations = 2 * case["m"] * case["n"] * case["k"] * case["operand_bytes"]
    return max(case["moved"] / _MEMORY_BYTES_PER_MICROSECOND, operations / _8_BIT_OPERATIONS_PER_MICROSECOND)
