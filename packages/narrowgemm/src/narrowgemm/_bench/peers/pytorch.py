"""torch's own GEMMs, which run cuBLAS or hipBLASLt."""

import torch

import narrowgemm as ng

from ..checks import Operand, values_of
from .base import GemmPeer, Multiply, column_major


class Bf16(GemmPeer):
    name = "bf16 matmul"

    @classmethod
    def serves(cls, activations: str, weights: str) -> bool:
        return True

    def stored(self) -> torch.Tensor:
        return values_of(self.w, torch.bfloat16)

    def multiplier(self, a: Operand) -> Multiply:
        x = values_of(a, torch.bfloat16)
        return lambda w: torch.matmul(x, w.T)


class ScaledMm(GemmPeer):
    name = "torch._scaled_mm"
    modes = (("fp8_row", "fp8_row"), ("fp8_tensor", "fp8_tensor"), ("fp8_group128", "fp8_block128"))

    def multiplier(self, a: Operand) -> Multiply:
        assert isinstance(a, ng.QTensor)
        scale = column_major(a.scale) if a.format == "fp8_group128" else a.scale
        return lambda w: torch._scaled_mm(a.data, w.T, scale, self.w.scale.t(), out_dtype=torch.bfloat16)
