"""Quantized matrix multiplication for PyTorch."""

from narrowgemm_formats import Format

from . import nn
from ._api import dequantize, gemm, quantize
from ._explain import Explanation, explain
from ._files import load, load_model, save
from ._prepare import prepare
from ._qtensor import QTensor
from ._shard import shard
from ._warm_up import warm_up
from .backend.settings import use
from .nn._model import quantize_model

__all__ = [
    "Explanation",
    "Format",
    "QTensor",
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
