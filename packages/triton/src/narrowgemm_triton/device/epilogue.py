"""The activations and the gate, shared by Triton and Gluon kernels. Each passes a NaN on."""

import math

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .nvidia import logistic2

_SILU_RATE = tl.constexpr(-math.log2(math.e))
_GELU_RATE = tl.constexpr(-math.log2(math.e) * 2 * math.sqrt(2 / math.pi))


@triton.jit
def _times_logistic2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    return y * logistic2(x) if is_cuda() else y / (1 + tl.exp2(x))


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr = 1.0) -> tl.tensor:
    if ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == "silu":
        y = _times_logistic2(y, y * (ALPHA * _SILU_RATE))
    elif ACTIVATION == "gelu_tanh":
        y = _times_logistic2(y, y * tl.fma(y * y, 0.044715 * _GELU_RATE, _GELU_RATE))
    return y


@triton.jit
def gated(g: tl.tensor, u: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """A `Gate` of float32 values."""
    if GATE.limit is not None:
        g = tl.minimum(g, GATE.limit, propagate_nan=tl.PropagateNan.ALL)
        u = tl.clamp(u, -GATE.limit, GATE.limit, propagate_nan=tl.PropagateNan.ALL)
    if GATE.beta != 0:
        u += GATE.beta
    ACTIVATION: tl.constexpr = GATE.activation
    return activate(g, ACTIVATION, GATE.alpha) * u
