"""DeepGEMM, as built into vLLM's wheel, with dependent launch on."""

from types import SimpleNamespace
from typing import Any

import torch

import narrowgemm as ng

from ..checks import Operand
from ..experts import LayerWeights, Routing
from .base import GemmPeer, LayerPeer, Multiply, imported

_BLOCKS = ("fp8_group128", "fp8_block128")
_MOST_TOKENS = 4096
_ONE_RANK = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)


def _library() -> Any:
    library = imported("vllm.third_party.deep_gemm")
    library.set_pdl(True)
    return library


class DeepGemm(GemmPeer):
    name = "DeepGEMM"
    packages = ("vllm",)
    modes = (_BLOCKS,)

    def multiplier(self, a: Operand) -> Multiply:
        assert isinstance(a, ng.QTensor)
        library = _library()
        scale = library.get_mn_major_tma_aligned_tensor(a.scale)

        def multiply(w: torch.Tensor) -> torch.Tensor:
            out = w.new_empty(len(scale), len(w), dtype=torch.bfloat16)
            library.fp8_gemm_nt((a.data, scale), (w, self.w.scale), out)
            return out

        return multiply


class MegaMoe(LayerPeer):
    """One kernel after a quantizer, here on a single rank. It always quantizes activations in groups of 128."""

    name = "Mega MoE"
    packages = ("vllm",)
    modes = (_BLOCKS, ("fp8_row", "mxfp4"))

    @staticmethod
    def multiples(weights: str) -> tuple[int, int]:
        return 256, 128

    def __init__(self, weights: LayerWeights, activations: str) -> None:
        super().__init__(weights, activations)
        self._library, fp4 = _library(), weights.down.format == "mxfp4"
        plain = [
            (w.data.view(torch.int8), w.scale.view(torch.int32)) if fp4 else (w.data, w.scale)
            for w in (weights.gate_up, weights.down)
        ]
        self._stacks = [
            (weights.stacked(data), self._stacked_scales(scale))
            for data, scale in self._library.transform_weights_for_mega_moe(*plain, arch_major=9)
        ]
        experts, *sizes = weights.shape
        self._buffer = self._library.get_symm_buffer_for_mega_moe(
            _ONE_RANK, experts, _MOST_TOKENS, *sizes, mma_type="fp8xfp4" if fp4 else "fp8xfp8"
        )
        self._stage = imported("vllm.model_executor.layers.fused_moe.prepare_megamoe").prepare_megamoe_inputs
        self._groups = imported("vllm.model_executor.layers.quantization.utils.quant_utils").kFp8Dynamic128Sym

    def _stacked_scales(self, scale: torch.Tensor) -> torch.Tensor:
        """They are column-major, with each column padded to 16 bytes."""
        rows = scale.shape[1]
        return self.weights.stacked(torch.nn.functional.pad(scale.mT, (0, -rows % 4)))[..., :rows].mT

    def __call__(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        buffer, out = self._buffer, torch.empty_like(x)
        staged = (part[: len(x)] for part in (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights))
        self._stage(x, routing.weights, routing.ids, *staged, hidden_quant=self._groups)
        self._library.fp8_fp4_mega_moe(out, *self._stacks, buffer)
        return out
