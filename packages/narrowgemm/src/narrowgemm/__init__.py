"""Quantized matrix multiplication for PyTorch."""

from narrowgemm_formats import Format
from narrowgemm_reference import Gate

from . import backend, nn
from ._checkpoints import load, load_model, save
from ._dispatch.settings import use
from ._ops.api import dequantize, gemm, quantize
from ._ops.explain import Explanation, explain
from ._ops.prepare import prepare
from ._ops.warm_up import warm_up
from ._tensor.qtensor import QTensor
from ._tensor.shard import shard
from .nn._model import quantize_model

__all__ = [
    "Explanation",
    "Format",
    "Gate",
    "QTensor",
    "backend",
    "dequantize",
    "explain",
    "gemm",
    "load",
    "load_model",
    "nn",
    "prepare",
    "quantize",
    "quantize_model",
    "save",
    "shard",
    "use",
    "warm_up",
]
