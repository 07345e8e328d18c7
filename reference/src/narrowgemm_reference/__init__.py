"""The numpy oracle: what every narrowgemm kernel must compute, and how closely. Needs no torch."""

from .bounds import ACCUMULATORS, Expected, MismatchError, expect, magnitude
from .product import ACTIVATIONS, gemm, integer_gemm
from .quantized import Quantized, dequantize, quantize

__all__ = [
    "ACCUMULATORS",
    "ACTIVATIONS",
    "Expected",
    "MismatchError",
    "Quantized",
    "dequantize",
    "expect",
    "gemm",
    "integer_gemm",
    "magnitude",
    "quantize",
]
