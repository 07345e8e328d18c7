"""The rivals of the fp8 x MXFP4 kernel, each as calls over cold copies of one weight."""

import copy
from functools import partial

import torch

from narrowgemm._timing import cold_copies


def check_close(name, y, exact, tolerance):
    """A timing counts only if the call gave the product."""
    error = ((y.float() - exact).norm() / exact.norm()).item()
    assert error < tolerance, f"{name} is off by {error:.2g}"


class Humming:
    """humming-kernels with a scale per token, at its defaults."""

    def __init__(self, weight):
        from humming.layer import HummingLayer

        layer = HummingLayer(
            shape_n=weight.shape[0],
            shape_k=weight.shape[1],
            weight_config={"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
            input_config={"dtype": "float8e4m3"},
            torch_dtype=torch.bfloat16,
        ).cuda()
        layer.load_from_unquantized(weight)
        self.values = layer.weight_schema.dequant_tensors(layer.state_dict()).float()
        layer.transform()
        self.layers = [copy.deepcopy(layer) for _ in range(cold_copies(layer.weight.nbytes))]

    def calls(self, a, use_pdl=False):
        from humming.tune import get_heuristics_config

        tuning = None
        if use_pdl:
            tuning = get_heuristics_config(self.layers[0].humming_config, shape_m=a.shape[0]) | {"use_pdl": True}
        calls = [partial(layer, a.data, input_scale=a.scale, tuning_config=tuning) for layer in self.layers]
        check_close("Humming", calls[0](), (a.data.float() * a.scale) @ self.values.T, 2e-2)
        return calls


class TorchFp8:
    """`torch._scaled_mm` on fp8 weights, in each of its tensor-scale and row-scale modes."""

    def __init__(self, weight):
        self.weights = [weight.to(torch.float8_e4m3fn) for _ in range(cold_copies(weight.numel()))]

    def modes(self, a):
        one, ones = torch.ones((), device="cuda"), torch.ones(1, len(self.weights[0]), device="cuda")
        return {
            f"torch {name}{' fast' * fast}": [
                partial(torch._scaled_mm, a.data, w.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast)
                for w in self.weights
            ]
            for name, scales in (("tensor", (one, one)), ("row", (a.scale, ones)))
            for fast in (False, True)
        }
