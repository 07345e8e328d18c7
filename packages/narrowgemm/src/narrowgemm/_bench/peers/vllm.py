"""The kernels in vLLM's wheel: CUTLASS, Machete, its Triton experts and its copy of triton_kernels."""

from functools import cache
from typing import Any

import torch

import narrowgemm as ng

from ..checks import Operand
from ..experts import LayerWeights, Routing
from .base import GemmPeer, LayerPeer, Multiply, column_major, imported

_BLOCKS = ("fp8_group128", "fp8_block128")
_FP8, _FP8_MAX, _GROUP = torch.float8_e4m3fn, 448.0, 128
_UINT4B8 = 1125899907892224  # vLLM's id for int4 that is stored with an offset of 8


def _ops() -> Any:
    imported("vllm._custom_ops")
    return torch.ops._C


class Cutlass(GemmPeer):
    name = "CUTLASS"
    packages = ("vllm",)
    modes = (_BLOCKS, *((name, name) for name in ("fp8_row", "fp8_tensor", "int8_row")))

    def multiplier(self, a: Operand) -> Multiply:
        assert isinstance(a, ng.QTensor)
        gemm, scale = _ops().cutlass_scaled_mm, column_major(a.scale) if a.format == "fp8_group128" else a.scale

        def multiply(w: torch.Tensor) -> torch.Tensor:
            out = w.new_empty(len(a.data), len(w), dtype=torch.bfloat16)
            gemm(out, a.data, w.T, scale, self.w.scale.t(), None)
            return out

        return multiply


class CutlassW4A8(GemmPeer):
    """It rounds each group's scale to fp8, and then each weight times that scale."""

    name = "CUTLASS"
    packages = ("vllm",)
    modes = (("fp8_row", "int4_group128"),)
    tolerance = 0.06

    def stored(self) -> Any:
        self._row_scale = self.w.scale.amax(-1, keepdim=True) * (8 / _FP8_MAX)
        self._group_scale = _ops().cutlass_pack_scale_fp8((self.w.scale / self._row_scale).T.contiguous().to(_FP8))
        return _ops().cutlass_encode_and_reorder_int4b(self.w.data.view(torch.int32).T)

    def multiplier(self, a: Operand) -> Multiply:
        assert isinstance(a, ng.QTensor)
        gemm = _ops().cutlass_w4a8_mm
        return lambda w: gemm(a.data, w, self._group_scale, _GROUP, self._row_scale, a.scale, None, None)


class Machete(GemmPeer):
    name = "Machete"
    packages = ("vllm",)
    modes = (("bfloat16", "int4_group128"), ("float16", "int4_group128"))

    def stored(self) -> Any:
        dtype = getattr(torch, self.activations)
        return _ops().machete_prepack_B((self.w.data ^ 0x88).view(torch.int32).T, dtype, _UINT4B8, dtype)

    def multiplier(self, a: Operand) -> Multiply:
        assert isinstance(a, torch.Tensor)
        gemm, scale = _ops().machete_mm, self.w.scale.T.contiguous().to(a.dtype)
        return lambda w: gemm(a, w, _UINT4B8, None, scale, None, _GROUP, None, None, None)


class VllmTritonLayer(LayerPeer):
    """With vLLM's tuned tile for this GPU where it has one, and its fused quantizers."""

    name = "vLLM Triton"
    packages = ("vllm",)
    modes = (_BLOCKS,)

    def __init__(self, weights: LayerWeights, activations: str) -> None:
        super().__init__(weights, activations)
        self._gate_up, self._down = weights.stacks()
        self._ops, self._kernels = _ops(), imported("vllm.model_executor.layers.fused_moe.fused_moe")
        self._sum = imported("vllm.model_executor.layers.fused_moe.moe_fused_mul_sum").moe_fused_mul_sum

    def __call__(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        (experts, top_k, hidden, intermediate), tokens, block = self.weights.shape, len(x), [_GROUP, _GROUP]
        shapes = self._gate_up.shape, self._down.shape
        tile = self._kernels.try_get_optimal_moe_config(*shapes, top_k, "fp8_w8a8", tokens, block)
        sort = self._kernels._prepare_expert_assignment(routing.ids, tile, tokens, top_k, experts, None)

        def quantized(rows: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
            return x.new_empty(rows, k, dtype=_FP8), x.new_empty(rows, k // _GROUP, dtype=torch.float32)

        def project(a: torch.Tensor, scale: torch.Tensor, w: ng.QTensor) -> torch.Tensor:
            out, bf16 = x.new_empty(tokens, top_k, w.shape[1]), imported("triton.language").bfloat16
            self._kernels.invoke_fused_moe_triton_kernel(
                *(a, w.data, out, scale, w.scale, None, *sort, False, tokens * top_k // len(a), tile, bf16),
                use_fp8_w8a8=True,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=block,
            )
            return out

        a, scale = quantized(tokens, hidden)
        self._ops.per_token_group_fp8_quant(x, a, scale, _GROUP, 1e-10, -_FP8_MAX, _FP8_MAX, False, False, False)
        gate_up = project(a, scale, self._gate_up).flatten(0, 1)
        a, scale = quantized(tokens * top_k, intermediate)
        self._ops.silu_and_mul_per_block_quant(a, gate_up, scale, _GROUP, None, False)
        summed: torch.Tensor = self._sum(project(a, scale, self._down), routing.weights)
        return summed


class TritonKernelsLayer(LayerPeer):
    """vLLM's default for gpt-oss on Hopper. The gate and the weighted sum are in its GEMMs' epilogues."""

    name = "triton_kernels"
    packages = ("vllm",)
    modes = (("bfloat16", "mxfp4"),)

    def __init__(self, weights: LayerWeights, activations: str) -> None:
        super().__init__(weights, activations)
        imported("vllm.utils.import_utils").import_triton_kernels()
        self._ogs = ogs = imported("triton_kernels.matmul_ogs")
        ogs.update_opt_flags_constraints({"split_k": 1})  # as vLLM does on Hopper
        (experts, _, _, intermediate), device = weights.shape, weights.down.device
        alternating = torch.arange(2 * intermediate, device=device).view(2, -1).T.flatten()
        self._gate_up, self._gate_up_scale = self._prepared(weights.gate_up, alternating)
        self._down, self._down_scale = self._prepared(weights.down, slice(None))
        self._bias = torch.tensor([0.0, -1.0], device=device).repeat(experts, intermediate)  # cancels its "up + 1"
        swiglu = ogs.FnSpecs("swiglu", imported("triton_kernels.swiglu").swiglu_fn, ("alpha", "limit"))
        self._gate = ogs.FusedActivation(swiglu, (1.0, 1e4), 2)
        self._router_output = cache(self._scattered)

    def _prepared(self, w: ng.QTensor, rows: torch.Tensor | slice) -> tuple[Any, Any]:
        tensor, layouts = imported("triton_kernels.tensor"), imported("triton_kernels.tensor_details.layout")
        layout, options = layouts.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        data = tensor.wrap_torch_tensor(self.weights.stacked(w.data[:, rows]).mT, dtype=tensor.FP4)
        data = tensor.convert_layout(data, layout, **options)
        layout, options = layouts.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
        scale = self.weights.stacked(torch.nn.functional.pad(w.scale[:, rows], (0, -w.scale.shape[2] % 4)))
        scale = tensor.convert_layout(tensor.wrap_torch_tensor(scale.mT), layout, **options)
        return data, self._ogs.PrecisionConfig(weight_scale=scale)

    def _scattered(self, ids: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """It takes a weight for every expert, and sorted ids. Making them is the router's work, and is not timed."""
        dense = weights.new_zeros(len(ids), self.weights.shape.experts).scatter_(1, ids.long(), weights)
        return dense.bfloat16(), ids.sort().values

    def __call__(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        (experts, top_k, _, _), (dense, ids) = self.weights.shape, self._router_output(*routing)
        weights, ids, bits = imported("triton_kernels.topk").topk_forward(dense, top_k, apply_softmax=False, y_indx=ids)
        route = imported("triton_kernels.routing").routing_from_bitmatrix
        plan, gather, scatter = route(bits, weights, ids, experts, top_k)
        first = {"gather_indx": gather, "precision_config": self._gate_up_scale, "fused_activation": self._gate}
        hidden = self._ogs.matmul_ogs(x, self._gate_up, self._bias, plan, **first)
        second = {"scatter_indx": scatter, "precision_config": self._down_scale, "gammas": plan.gate_scal}
        summed: torch.Tensor = self._ogs.matmul_ogs(hidden, self._down, None, plan, **second)
        return summed
