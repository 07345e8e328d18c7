"""Pairs of formats, with the Hopper kernel that each selects."""

from dataclasses import replace
from typing import NamedTuple

import torch

import narrowgemm as ng
from narrowgemm.backend import kernels

from .operands import guarded_operand, random_operand
from .problems import gemm_problem


class Pair(NamedTuple):
    reader: str
    a: object
    w: str

    @property
    def kernel(self):
        return next(kernel for kernel in kernels() if kernel.name == f"gluon.sm90.{self.reader}")

    def problem(self, m, n, k, **options):
        return gemm_problem("sm90", self.a, self.w, m, n, k, w_layout=self.kernel.weight_layouts[0], **options)

    @property
    def traits(self):
        return self.kernel.traits(self.problem(16, 256, 256))

    def __str__(self):
        return f"{str(self.a).removeprefix('torch.')}*{self.w}"


A8W4 = Pair("fp8_mxfp4", "fp8_row", "mxfp4")
A4W4 = Pair("mxfp4_mxfp4", "mxfp4", "mxfp4")  # in neither list, because it serves no experts

# One pair for each distinct main loop: every tile of each is tested.
MAIN_PAIRS = [
    A8W4,
    Pair("fp8_fp8", "fp8_row", "fp8_row"),
    Pair("fp8_fp8", "fp8_group128", "fp8_block128"),
    Pair("int8_int8", "int8_row", "int8_row"),
    Pair("fp8_int4", "fp8_row", "int4_group128"),
    Pair("bf16_mxfp4", torch.bfloat16, "mxfp4"),
    Pair("a16_int4", torch.bfloat16, "int4_group128"),
    Pair("a16_int4_grouped", torch.bfloat16, "int4:float32:1x32"),
    Pair("a16_w8", "mxfp8", "mxfp8"),
]

# These differ from a main pair in a type, a scale or the first pass.
OTHER_PAIRS = [
    Pair("fp8_fp8", "fp8_tensor", "fp8_tensor"),
    Pair("fp8_fp8", "bf8_tensor", "fp8_row"),
    Pair("fp8_fp8", "fp8_group128", "bf8_tensor"),
    Pair("fp8_fp8", "bf8_row", "bf8_group128"),
    Pair("fp8_fp8", "fp8_group128", "fp8_group128"),
    Pair("fp8_fp8", "int4_group128", "fp8_tensor"),
    Pair("fp8_fp8", "int4:e4m3fn:1x128", "fp8_tensor"),
    Pair("fp8_fp8", "int4:e5m2:1x128", "bf8_tensor"),
    Pair("int8_int8", "int8_tensor", "int8_row"),
    Pair("fp8_mxfp4", "fp8_group128", "mxfp4"),
    Pair("fp8_int4", "fp8_tensor", "int4:e4m3fn:1x128"),
    Pair("fp8_int4", "bf8_tensor", "int4:e5m2:1x128"),
    Pair("bf16_mxfp4", "mxfp8", "mxfp4"),
    Pair("bf16_mxfp4", "nvfp4", "mxfp4"),
    Pair("fp16_mxfp4", torch.float16, "mxfp4"),
    Pair("a16_int4", torch.float16, "int4_group128"),
    Pair("a16_w8", torch.bfloat16, "int8_row"),
    Pair("a16_w8", torch.float16, "fp8_block128"),
    Pair("bf16_nvfp4", "nvfp4", "nvfp4"),
    Pair("bf16_nvfp4", torch.bfloat16, "nvfp4"),
    Pair("fp16_nvfp4", torch.float16, "nvfp4"),
    Pair("a16_int4", torch.bfloat16, "int4:float32:1x128:zero_point"),
    Pair("a16_int4", torch.float16, "int4:float16:1xall:zero_point"),
    Pair("a16_int4_grouped", torch.float16, "int4:float32:1x64:zero_point"),
    Pair("fp8_int4_grouped", "fp8_group128", "int4:bfloat16:1x32"),
    Pair("fp8_fp8", "e4m3fn:e8m0:1x128", "e4m3fn:e8m0:128x128"),
]


def prepared(pair, w, arrangement="padded"):
    """On the GPU, in the layout of the pair's kernel, between poison."""
    w = ng.prepare(w.to("cuda"), activations=pair.a)
    assert w.layout == pair.kernel.weight_layouts[0]
    data = guarded_operand(w.data, arrangement if w.layout == "plain" else "dense")
    scale = guarded_operand(w.scale, "dense" if pair.traits.packed_scales.count else "padded")
    return replace(guarded_operand(w, "padded"), data=data, scale=scale)


def operands(pair, m, n, k, make=random_operand, arrangement="padded"):
    return guarded_operand(make(pair.a, (m, k), "cuda"), arrangement), prepared(pair, make(pair.w, (n, k)))
