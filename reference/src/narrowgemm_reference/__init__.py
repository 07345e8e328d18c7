"""The numpy oracle: what every narrowgemm kernel must compute, and how closely. Needs no torch."""

from .activations import ACTIVATIONS
from .bounds import ACCUMULATORS, Expected, MismatchError, expect, magnitude
from .gate import Gate
from .product import gemm, integer_gemm
from .quantized import Quantized, dequantize, quantize

__all__ = [
    "ACCUMULATORS",
    "ACTIVATIONS",
    "Expected",
    "Gate",
    "MismatchError",
    "Quantized",
    "dequantize",
    "expect",
    "gemm",
    "integer_gemm",
    "magnitude",
    "quantize",
]
