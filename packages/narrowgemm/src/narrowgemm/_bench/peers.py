"""Other libraries' GEMMs. Each is built from one bf16 weight, and gives a call for each cold copy of it."""

import copy
import json
from abc import ABC, abstractmethod
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from .._ops.api import dequantize, quantize
from .._tensor.qtensor import QTensor
from .timing import Call, cold_copies

Activations = QTensor | torch.Tensor

REFUSALS = (AssertionError, RuntimeError, ValueError)

_FP8_PAIRS = [("fp8_row", "fp8_row"), ("fp8_tensor", "fp8_tensor"), ("fp8_group128", "fp8_block128")]
_MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
_INT4 = {"dtype": "int4", "group_size": 128}
_HUMMING_SCHEMES: dict[tuple[str, str], tuple[dict[str, Any], str]] = {
    ("fp8_row", "mxfp4"): (_MXFP4, "float8e4m3"),
    ("fp8_row", "int4_group128"): (_INT4, "float8e4m3"),
    ("bfloat16", "mxfp4"): (_MXFP4, "bfloat16"),
    ("bfloat16", "int4_group128"): (_INT4, "bfloat16"),
    ("int8_row", "int8_row"): ({"dtype": "int8"}, "int8"),
}


def values_of(a: Activations) -> torch.Tensor:
    return dequantize(a) if isinstance(a, QTensor) else a.float()


def _copies(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.clone() for _ in range(cold_copies(tensor.nbytes))]


class Peer(ABC):
    name: str

    def __init__(self, weight: torch.Tensor, activations: str, weights: str) -> None:
        self._floats = weight

    @staticmethod
    @abstractmethod
    def serves(activations: str, weights: str) -> bool:
        """Whether it is installed and has a kernel for these formats."""

    @abstractmethod
    def calls(self, a: Activations) -> list[Call]: ...

    def checked_calls(self, a: Activations) -> list[Call]:
        """A peer quantizes the weight in its own way, so it need only be near the unquantized product."""
        calls, exact = self.calls(a), values_of(a)[:64] @ self._floats.float().T
        found = torch.as_tensor(calls[0]())[: len(exact)].float()
        if not torch.cosine_similarity(found.flatten(), exact.flatten(), dim=0) > 0.95:
            raise ValueError("it did not compute the product")
        return calls


class Bf16(Peer):
    name = "bf16 matmul"

    def __init__(self, weight: torch.Tensor, activations: str, weights: str) -> None:
        super().__init__(weight, activations, weights)
        self._copies = _copies(weight)

    @staticmethod
    def serves(activations: str, weights: str) -> bool:
        return True

    def calls(self, a: Activations) -> list[Call]:
        x = values_of(a).bfloat16()
        return [partial(torch.matmul, x, w.T) for w in self._copies]


class _SameFormats(Peer):
    """A peer that takes our plain layout."""

    def __init__(self, weight: torch.Tensor, activations: str, weights: str) -> None:
        super().__init__(weight, activations, weights)
        w = quantize(weight, weights)
        self._copies, self._scale = _copies(w.data), w.scale


class ScaledMm(_SameFormats):
    name = "torch._scaled_mm"

    @staticmethod
    def serves(activations: str, weights: str) -> bool:
        return (activations, weights) in _FP8_PAIRS

    def calls(self, a: Activations, fast: bool = False) -> list[Call]:
        assert isinstance(a, QTensor)
        scale = a.scale.t().contiguous().t() if a.format == "fp8_group128" else a.scale
        multiply = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast)
        return [partial(multiply, a.data, w.T, scale, self._scale.t()) for w in self._copies]


class IntMm(_SameFormats):
    """It applies no scales and needs M over 16: fewer tokens are padded to 32 beforehand."""

    name = "torch._int_mm"

    @staticmethod
    def serves(activations: str, weights: str) -> bool:
        return activations.startswith("int8_") and weights.startswith("int8_")

    def calls(self, a: Activations) -> list[Call]:
        data = torch.nn.functional.pad(a.data, (0, 0, 0, max(0, 32 - len(a.data))))
        return [partial(torch._int_mm, data, w.T) for w in self._copies]


class Aiter(_SameFormats):
    name = "AITER"

    @staticmethod
    def serves(activations: str, weights: str) -> bool:
        pairs = [("fp8_row", "fp8_row"), ("int8_row", "int8_row"), ("fp8_group128", "fp8_block128")]
        return (activations, weights) in pairs and find_spec("aiter") is not None

    def calls(self, a: Activations) -> list[Call]:
        assert isinstance(a, QTensor)
        multiply = getattr(import_module("aiter"), "gemm_a8w8" + "_blockscale" * (a.format == "fp8_group128"))
        return [partial(multiply, a.data, w, a.scale, self._scale) for w in self._copies]


class Humming(Peer):
    """humming-kernels at its defaults, with a scale per token."""

    name = "Humming"

    def __init__(self, weight: torch.Tensor, activations: str, weights: str) -> None:
        super().__init__(weight, activations, weights)
        scheme, dtype = _HUMMING_SCHEMES[activations, weights]
        make = import_module("humming.layer").HummingLayer
        layer = make(*weight.shape, dict(scheme), {"dtype": dtype}, torch_dtype=torch.bfloat16).to(weight.device)
        layer.load_from_unquantized(weight)
        layer.transform()
        self._layers = [copy.deepcopy(layer) for _ in range(cold_copies(layer.weight.nbytes))]

    @staticmethod
    def serves(activations: str, weights: str) -> bool:
        return (activations, weights) in _HUMMING_SCHEMES and find_spec("humming") is not None

    def calls(self, a: Activations, use_pdl: bool = False) -> list[Call]:
        """Naming its own default for this M spares the compiles of every other M's."""
        defaults = import_module("humming.tune").get_heuristics_config(self._layers[0].humming_config)
        default = next(config for low, high, config in defaults if low < a.shape[0] <= high)
        data, scale = (a.data, a.scale) if isinstance(a, QTensor) else (a, None)
        tuning = json.dumps(default | ({"use_pdl": True} if use_pdl else {}))
        return [partial(layer, data, input_scale=scale, tuning_config=tuning) for layer in self._layers]


PEERS: tuple[type[Peer], ...] = (Bf16, ScaledMm, IntMm, Aiter, Humming)
