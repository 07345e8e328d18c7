"""The rivals. Each is built from one bf16 weight, and gives named lists of calls over cold copies of it."""

import copy
import json
from functools import partial

import torch

import narrowgemm as ng
from narrowgemm._timing import cold_copies

_MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
_INT4 = {"dtype": "int4", "group_size": 128}
HUMMING_SCHEMES = {
    ("fp8_row", "mxfp4"): (_MXFP4, "float8e4m3"),
    ("fp8_row", "int4_group128"): (_INT4, "float8e4m3"),
    (torch.bfloat16, "mxfp4"): (_MXFP4, "bfloat16"),
    (torch.bfloat16, "int4_group128"): (_INT4, "bfloat16"),
    ("int8_row", "int8_row"): ({"dtype": "int8"}, "int8"),
}


def values_of(a):
    return ng.dequantize(a) if isinstance(a, ng.QTensor) else a.float()


def _copies(tensor):
    return [tensor.clone() for _ in range(cold_copies(tensor.nbytes))]


class Humming:
    """humming-kernels at its defaults, with a scale per token."""

    def __init__(self, weight, a_kind, w_kind):
        from humming.layer import HummingLayer

        weight_config, dtype = HUMMING_SCHEMES[a_kind, w_kind]
        n, k = weight.shape
        layer = HummingLayer(n, k, dict(weight_config), {"dtype": dtype}, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_unquantized(weight)
        layer.transform()
        self.layers = [copy.deepcopy(layer) for _ in range(cold_copies(layer.weight.nbytes))]

    def tuning(self, m):
        """Its own default for this M. Naming it spares the compiles of every other M's."""
        from humming.tune import get_heuristics_config

        return next(
            config for low, high, config in get_heuristics_config(self.layers[0].humming_config) if low < m <= high
        )

    def rivals(self, a, use_pdl=False):
        data, scale = (a.data, a.scale) if isinstance(a, ng.QTensor) else (a, None)
        tuning = json.dumps(self.tuning(len(data)) | ({"use_pdl": True} if use_pdl else {}))
        calls = [partial(layer, data, input_scale=scale, tuning_config=tuning) for layer in self.layers]
        return {"Humming with use_pdl" if use_pdl else "Humming": calls}


class ScaledMm:
    """`torch._scaled_mm` on the same fp8 formats as ours."""

    def __init__(self, weight, a_kind, w_kind):
        self.w = ng.quantize(weight, w_kind)
        self.copies = _copies(self.w.data)

    def calls(self, a, fast=False):
        a_scale, w_scale = a.scale, self.w.scale.t()
        if a.format == "fp8_group128":
            a_scale = a_scale.t().contiguous().t()
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": fast}
        return [partial(torch._scaled_mm, a.data, w.T, a_scale, w_scale, **options) for w in self.copies]

    def rivals(self, a):
        return {"torch._scaled_mm": self.calls(a)}


class IntMm:
    """`torch._int_mm`, which applies no scales and needs M over 16: fewer tokens are padded to 32 beforehand."""

    def __init__(self, weight, a_kind, w_kind):
        self.copies = _copies(ng.quantize(weight, w_kind).data)

    def rivals(self, a):
        data = torch.nn.functional.pad(a.data, (0, 0, 0, max(0, 32 - len(a.data))))
        return {"torch._int_mm": [partial(torch._int_mm, data, w.T) for w in self.copies]}


class Bf16:
    def __init__(self, weight, a_kind, w_kind):
        self.copies = _copies(weight)

    def rivals(self, a):
        x = values_of(a).bfloat16()
        return {"bf16 matmul": [partial(torch.matmul, x, w.T) for w in self.copies]}
