"""Quantized matrix multiplication for PyTorch."""

from narrowgemm_formats import Format
from narrowgemm_reference import Gate

from . import backend, nn
from ._checkpoints import load, load_model, save
from ._dispatch.settings import use
from ._ops.dequantize import dequantize
from ._ops.explain import Explanation, explain
from ._ops.gemm import gemm
from ._ops.moe import moe
from ._ops.norm import Norm
from ._ops.prepare import prepare, prepare_experts
from ._ops.quantize import quantize
from ._ops.shard import shard
from ._ops.warm_up import warm_up
from ._tensor.experts import Experts
from ._tensor.qtensor import QTensor
from .nn._model import quantize_model

__all__ = [
    "Experts",
    "Explanation",
    "Format",
    "Gate",
    "Norm",
    "QTensor",
    "backend",
    "dequantize",
    "explain",
    "gemm",
    "load",
    "load_model",
    "moe",
    "nn",
    "prepare",
    "prepare_experts",
    "quantize",
    "quantize_model",
    "save",
    "shard",
    "use",
    "warm_up",
]
