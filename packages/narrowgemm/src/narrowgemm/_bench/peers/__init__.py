"""Other libraries' kernels, each called as a serving engine calls it. Only those that are installed take part."""

from .aiter import Aiter, AiterPreshuffled
from .base import REFUSALS, GemmPeer, LayerPeer
from .deep_gemm import DeepGemm, MegaMoe
from .humming import Humming, HummingLayer
from .pytorch import Bf16, ScaledMm
from .vllm import Cutlass, CutlassW4A8, Machete, TritonKernelsLayer, VllmTritonLayer

GEMM_PEERS: tuple[type[GemmPeer], ...] = (
    Bf16,
    ScaledMm,
    Cutlass,
    CutlassW4A8,
    DeepGemm,
    Machete,
    Humming,
    Aiter,
    AiterPreshuffled,
)
LAYER_PEERS: tuple[type[LayerPeer], ...] = (HummingLayer, MegaMoe, VllmTritonLayer, TritonKernelsLayer)

__all__ = [
    "GEMM_PEERS",
    "LAYER_PEERS",
    "REFUSALS",
    "Aiter",
    "AiterPreshuffled",
    "Bf16",
    "Cutlass",
    "CutlassW4A8",
    "DeepGemm",
    "GemmPeer",
    "Humming",
    "HummingLayer",
    "LayerPeer",
    "Machete",
    "MegaMoe",
    "ScaledMm",
    "TritonKernelsLayer",
    "VllmTritonLayer",
]
