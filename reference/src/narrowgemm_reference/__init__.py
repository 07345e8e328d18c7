"""The numpy oracle: what every narrowgemm kernel must compute, and how closely. Needs no torch."""

from .activations import ACTIVATIONS
from .bounds import ACCUMULATORS, Expected, MismatchError, expect, magnitude
from .experts import Experts, Routing, combine, local_experts, moe, route
from .experts_bounds import expect_moe
from .fusion import Fused, prologue
from .gate import Gate
from .product import gemm, integer_gemm
from .quantized import Quantized, dequantize
from .quantizer import quantize

__all__ = [
    "ACCUMULATORS",
    "ACTIVATIONS",
    "Expected",
    "Experts",
    "Fused",
    "Gate",
    "MismatchError",
    "Quantized",
    "Routing",
    "combine",
    "dequantize",
    "expect",
    "expect_moe",
    "gemm",
    "integer_gemm",
    "local_experts",
    "magnitude",
    "moe",
    "prologue",
    "quantize",
    "route",
]
