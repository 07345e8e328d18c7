"""Quantized matrix multiplication for PyTorch."""

from narrowgemm_formats import Format

from ._api import dequantize, gemm, quantize
from ._explain import Explanation, explain
from ._prepare import prepare
from ._qtensor import QTensor
from .backend.settings import use

__all__ = ["Explanation", "Format", "QTensor", "dequantize", "explain", "gemm", "prepare", "quantize", "use"]
