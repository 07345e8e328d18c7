"""Humming (humming-kernels on PyPI), with vLLM's padding, its own choice of tile and dependent launch on."""

import copy
import json
from typing import Any

import torch

import narrowgemm as ng

from ..checks import Operand
from ..experts import LayerWeights, Routing
from .base import GemmPeer, LayerPeer, Multiply, imported

_INPUTS: dict[str, dict[str, Any]] = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "fp8_row": {"dtype": "float8e4m3"},
    "fp8_group128": {"dtype": "float8e4m3", "group_size": 128},
    "int8_row": {"dtype": "int8"},
}
_WEIGHTS: dict[str, dict[str, Any]] = {
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "int4_group128": {"dtype": "int4", "group_size": 128},
    **{
        f"int4:{scale}:1x{group}{zero}": {"dtype": "int4", "group_size": group, "has_zero_point": bool(zero)}
        for scale in ("float32", "float16")
        for group, zero in ((32, ""), (64, ""), (128, ":zero_point"))
    },
    "fp8_row": {"dtype": "float8e4m3"},
    "fp8_block128": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "int8_row": {"dtype": "int8"},
}
_MODES = (
    *((floats, name) for floats in ("bfloat16", "float16") for name in _WEIGHTS if "fp4" in name or "int4" in name),
    *(("fp8_row", name) for name in ("mxfp4", "int4_group128", "fp8_row")),
    ("fp8_group128", "fp8_block128"),
    ("int8_row", "int8_row"),
)
_SIGN_BITS = {"int4": 0x88, "int8": 0x80}  # its integers are unsigned, with an offset of half their range
_SILU_AND_MUL = {"activation_type": "binary_split", "activation_impl": "__fdividef(a * b, 1.f + __expf(-a))"}


def _tensors(w: ng.QTensor) -> dict[str, torch.Tensor]:
    tensors = {
        "weight": (w.data.view(torch.uint8) ^ _SIGN_BITS.get(w.format.element, 0)).view(torch.int32),
        "weight_scale": w.scale.view(torch.float8_e8m0fnu) if w.format.scale == "e8m0" else w.scale,
    }
    if w.zero_point is not None:  # packed along N
        codes = (w.zero_point + 8).view(torch.uint8).mT
        tensors["zero_point"] = (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32).mT
    if w.global_scale is not None:
        tensors["weight_scale_2"] = w.global_scale.expand(*w.shape[:-2], 1, 1).flatten()
    return tensors


def _module(w: ng.QTensor, activations: str) -> Any:
    *experts, n, k = w.shape
    with torch.device(w.device):
        module = imported("humming.layer").HummingLayer(
            shape_n=n,
            shape_k=k,
            num_experts=experts[0] if experts else None,
            weight_config=dict(_WEIGHTS[w.format.name]),
            input_config=dict(_INPUTS[activations]),
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.float16 if activations == "float16" else torch.bfloat16,
        )
    module.load_from_tensors(_tensors(w))
    module.transform()
    return module


def _tuning(module: Any, rows: int, kind: str) -> dict[str, Any]:
    """Naming its default for these rows spares the compiles of every other count's."""
    default = imported("humming.tune").get_heuristics_config(module.humming_config, shape_m=rows, gemm_type=kind)
    return {**default, "use_pdl": True}


class Humming(GemmPeer):
    name = "Humming"
    packages = ("humming",)
    modes = _MODES

    def stored(self) -> Any:
        return _module(self.w, self.activations)

    def copy(self, stored: Any) -> Any:
        return copy.deepcopy(stored)

    def multiplier(self, a: Operand) -> Multiply:
        data, scale = (a.data, a.scale) if isinstance(a, ng.QTensor) else (a, None)
        tuning = json.dumps(_tuning(self._copies[0], len(data), "dense"))
        return lambda module: module(data, input_scale=scale, tuning_config=tuning)


class HummingLayer(LayerPeer):
    """vLLM's sort, two GEMMs that gather and scatter rows, and vLLM's weighted sum."""

    name = "Humming"
    packages = ("humming", "vllm")
    modes = _MODES

    def __init__(self, weights: LayerWeights, activations: str) -> None:
        super().__init__(weights, activations)
        self._gate_up, self._down = (_module(w, activations) for w in weights.stacks())
        self._process = imported("humming.forward").may_process_input
        self._sort = imported("vllm.model_executor.layers.fused_moe.moe_align_block_size").moe_align_block_size
        self._sum = imported("vllm.model_executor.layers.fused_moe.moe_fused_mul_sum").moe_fused_mul_sum

    def __call__(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        slots, sorts = routing.ids.numel(), {}

        def project(module: Any, rows: torch.Tensor, **activation: str) -> Any:
            tuning, mode = _tuning(module, slots, "indexed"), module.humming_config.input_quant_mode
            tile_m = tuning["block_shape"][0]
            if tile_m not in sorts:
                sorts[tile_m] = self._sort(routing.ids, tile_m, self.weights.shape.experts)
            data, group_scale, row_scale = self._process(module.humming_config, rows, use_pdl=True, **activation)
            return module(
                data,
                input_scale=group_scale if mode.has_group_scale else row_scale if mode.should_quantize else None,
                **dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), sorts[tile_m], strict=True)),
                top_k=slots // len(rows),
                valid_shape_m=slots,
                compute_config={"gemm_type": "indexed"},
                tuning_config=tuning,
            )

        y = project(self._down, project(self._gate_up, x), **_SILU_AND_MUL)
        summed: torch.Tensor = self._sum(y.view(*routing.ids.shape, -1), routing.weights)
        return summed
