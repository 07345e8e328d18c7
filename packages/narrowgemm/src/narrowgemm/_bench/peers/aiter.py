"""AITER's GEMMs for AMD GPUs, with its own tuned tables."""

import torch

import narrowgemm as ng

from ..checks import Operand
from .base import GemmPeer, Multiply, imported

_ROWS, _BLOCKS = ("fp8_row", "fp8_row"), ("fp8_group128", "fp8_block128")


class Aiter(GemmPeer):
    name = "AITER"
    packages = ("aiter",)
    modes = (_ROWS, _BLOCKS, ("int8_row", "int8_row"))

    def multiplier(self, a: Operand) -> Multiply:
        assert isinstance(a, ng.QTensor)
        gemm = getattr(imported("aiter"), "gemm_a8w8_blockscale" if a.format == "fp8_group128" else "gemm_a8w8")
        return lambda w: gemm(a.data, w, a.scale, self.w.scale, dtype=torch.bfloat16)


class AiterPreshuffled(GemmPeer):
    name = "AITER preshuffled"
    packages = ("aiter",)
    modes = (_ROWS, _BLOCKS, ("mxfp4", "mxfp4"))

    def stored(self) -> torch.Tensor:
        shuffled: torch.Tensor = imported("aiter.ops.shuffle").shuffle_weight(self.w.data, layout=(16, 16))
        return shuffled

    def multiplier(self, a: Operand) -> Multiply:
        assert isinstance(a, ng.QTensor)
        aiter, pairs = imported("aiter"), torch.float4_e2m1fn_x2
        if a.format == "mxfp4":
            shuffle = imported("aiter.utility.fp4_utils").e8m0_shuffle
            scales = [shuffle(q.scale).view(torch.float8_e8m0fnu) for q in (a, self.w)]
            return lambda w: aiter.gemm_a4w4(a.data.view(pairs), w.view(pairs), *scales, bpreshuffle=True)
        gemm, scale = aiter.gemm_a8w8_bpreshuffle, a.scale
        if a.format == "fp8_group128":  # its scales are transposed in memory, and keep their shape
            gemm, scale = aiter.gemm_a8w8_blockscale_bpreshuffle, scale.T.contiguous().view(scale.shape)
        return lambda w: gemm(a.data, w, scale, self.w.scale, dtype=torch.bfloat16)
