"""Device code that chooses a group's scale and divides by it, to the reference's bits."""

import triton
import triton.language as tl

from .elements import decode, encode

_SMALLEST_NORMAL = tl.constexpr(2.0**-126)
_TINY = tl.constexpr(2.0**-60)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def is_finite(size: tl.tensor) -> tl.tensor:
    return size < float("inf")


@triton.jit
def choose_scale(maximum: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The stored bits of the scale for each largest magnitude."""
    if FORMAT.scale == "e8m0":
        exponent = (maximum.to(tl.int32, bitcast=True) + FORMAT.mx_carry) >> 23
        codes = tl.where(is_finite(maximum), tl.maximum(exponent - FORMAT.largest_exponent, 0), 255).to(tl.uint8)
    else:
        exact = tl.maximum(tl.div_rn(maximum, FORMAT.largest), _SMALLEST_NORMAL)
        exact = tl.where(maximum == 0, 1.0, tl.minimum(exact, FORMAT.largest_scale))
        codes = encode(exact, FORMAT.scale)
        if FORMAT.scale != "float32":
            codes += (decode(codes, FORMAT.scale) < exact).to(codes.dtype)
        codes = tl.where(is_finite(maximum), codes, (1 << (codes.dtype.primitive_bitwidth - 1)) - 1)
    return codes


@triton.jit
def divide_by_own_scale(x: tl.tensor, codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """`x / scale`, correctly rounded, for a finite scale that `choose_scale` made from these values."""
    if FORMAT.scale == "e8m0":
        quotient = x * ((254 - codes.to(tl.int32)) << 23).to(tl.float32, bitcast=True)
    elif FORMAT.scale == "float32":
        # One exact residual corrects the product with the reciprocal. Tiny values are first lifted so
        # that the residual is not subnormal, and the signs are arranged so that -0 stays -0.
        scale = decode(codes, FORMAT.scale)
        lift = tl.where(scale < _TINY, 1 / _TINY, 1.0)
        scale *= lift
        minus_x, minus_reciprocal = x * -lift, tl.div_rn(-1.0, scale)
        estimate = minus_x * minus_reciprocal
        quotient = tl.fma(tl.fma(estimate, scale, minus_x), minus_reciprocal, estimate)
    else:
        quotient = tl.div_rn(x, decode(codes, FORMAT.scale))
    return quotient
