"""Rewrites a float checkpoint in other quantizers' layouts, for those that have no fixture with experts."""

import json

import torch
from safetensors.torch import load_file, save_file

import narrowgemm as ng
from narrowgemm_formats import INT4_PACKINGS

_KEPT = ["lm_head", "model.layers.0.mlp.gate"]


def _block_fp8(weight):
    q = ng.quantize(weight, "fp8_block128")
    return {"weight": q.data, "weight_scale_inv": q.scale}


def _static_fp8(weight):
    q = ng.quantize(weight, "fp8_tensor")
    return {"weight": q.data, "weight_scale": q.scale.reshape(()), "input_scale": torch.tensor(0.04)}


def _nvfp4(weight):
    q = ng.quantize(weight, "nvfp4")
    scales = {"weight_scale_2": q.global_scale.reshape(()), "input_scale": torch.tensor(0.01)}
    return {"weight": q.data, "weight_scale": q.scale, **scales}


def _int4(weight, awq):
    """Random codes, in groups of 128. Symmetric GPTQ stores each zero point less one."""
    (n, k), random = weight.shape, torch.Generator().manual_seed(int(weight.view(torch.int16).sum()) % 999)
    codes, zeros = (torch.randint(-8, 8, shape, generator=random).numpy() for shape in ((n, k), (n, k // 128)))
    return {
        "qweight": torch.from_numpy(INT4_PACKINGS["awq" if awq else "gptq"].pack(codes)),
        "qzeros": torch.from_numpy(INT4_PACKINGS["awq"].pack(zeros // 4 if awq else 0 * zeros - 1)),
        "scales": (0.01 + 0.02 * torch.rand(k // 128, n, generator=random)).to(weight.dtype),
    }


def _modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": _KEPT, **more}


_FP8, _INT4 = {"quant_method": "fp8", "ignored_layers": _KEPT}, {"bits": 4, "group_size": 128}
EXPORTS = {
    "block_fp8": (_block_fp8, _FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
    "static_fp8": (_static_fp8, _FP8 | {"activation_scheme": "static"}),
    "modelopt_fp8": (_static_fp8, _modelopt("FP8")),
    "modelopt_nvfp4": (_nvfp4, _modelopt("NVFP4", group_size=16)),
    "gptq": (lambda w: _int4(w, False), _INT4 | {"quant_method": "gptq", "sym": True, "desc_act": False}),
    "awq": (
        lambda w: _int4(w, True),
        _INT4 | {"quant_method": "awq", "version": "gemm", "zero_point": True, "modules_to_not_convert": _KEPT},
    ),
}


def export(folder, kind):
    """In place: every layer whose name ends in `_proj`."""
    (quantized, config), tensors = EXPORTS[kind], load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= {name.removesuffix("weight") + key: part for key, part in quantized(tensors.pop(name)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    described = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(described))
    return folder
