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
def _nearest_fp8(size: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    """The int32 code nearest to a positive value in the type's range, and that code's value.

    NVIDIA's conversion will not do: Triton 3.6's ptxas reads its result too early if byte arithmetic follows.
    """
    MANTISSA: tl.constexpr = 3 if TYPE == "e4m3fn" else 2
    SMALLEST_NORMAL: tl.constexpr = (121 if TYPE == "e4m3fn" else 113) << 23
    power = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, SMALLEST_NORMAL)
    rounder = (power + ((23 - MANTISSA) << 23)).to(tl.float32, bitcast=True)
    steps = (size + rounder).to(tl.int32, bitcast=True) & 31
    return ((power - SMALLEST_NORMAL) >> (23 - MANTISSA)) + steps, (size + rounder) - rounder


@triton.jit
def choose_scale(maximum: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The stored bits of the scale for each largest magnitude, or with a zero point for half of each range."""
    if FORMAT.scale == "e8m0":
        exponent = (maximum.to(tl.int32, bitcast=True) + FORMAT.mx_carry) >> 23
        codes = tl.where(is_finite(maximum), tl.maximum(exponent - FORMAT.largest_exponent, 0), 255).to(tl.uint8)
    else:
        exact = tl.maximum(tl.div_rn(maximum, FORMAT.largest + 0.5 * FORMAT.zero_point), _SMALLEST_NORMAL)
        exact = tl.where(maximum == 0, 1.0, tl.minimum(exact, FORMAT.largest_scale))
        if FORMAT.scale == "e4m3fn" or FORMAT.scale == "e5m2":
            codes, nearest = _nearest_fp8(exact, FORMAT.scale)
            codes = (codes + (nearest < exact)).to(tl.uint8)
        else:
            codes = encode(exact, FORMAT.scale)
            if FORMAT.scale != "float32":
                codes += (decode(codes, FORMAT.scale) < exact).to(codes.dtype)
        codes = tl.where(is_finite(maximum), codes, (1 << (codes.dtype.primitive_bitwidth - 1)) - 1)
    return codes


@triton.jit
def choose_nvfp4_scale(maximum: tl.tensor, global_scale: tl.tensor) -> tl.tensor:
    exact = tl.minimum(tl.maximum(tl.div_rn(maximum, 6 * global_scale), 2.0**-9), 448.0)
    return tl.where(is_finite(maximum), _nearest_fp8(tl.where(maximum == 0, 1.0, exact), "e4m3fn")[0], 0x7F).to(
        tl.uint8
    )


@triton.jit
def divide(x: tl.tensor, scale: tl.tensor, OWN: tl.constexpr) -> tl.tensor:
    """`x / scale`, correctly rounded wherever an element type can tell. An `OWN` scale was chosen for these values.

    One exact residual corrects the product with the reciprocal. Both are first lifted so that neither the residual
    nor the reciprocal is subnormal, and the signs are arranged so that -0 stays -0.
    """
    lift = tl.where(tl.abs(scale) < _TINY, 1 / _TINY, 1.0)
    if not OWN:
        lift = tl.where(tl.abs(scale) > 1 / _TINY, _TINY, lift)
        lift = tl.where(scale.to(tl.int32, bitcast=True) < 0, -lift, lift)
    scale *= lift
    minus_x, minus_reciprocal = x * -lift, tl.div_rn(-1.0, scale)
    estimate = minus_x * minus_reciprocal
    quotient = tl.fma(tl.fma(estimate, scale, minus_x), minus_reciprocal, estimate)
    if not OWN:
        # An infinity or a scale of 0 spoils the correction, and then the estimate is exact.
        quotient = tl.where(quotient == quotient, quotient, estimate)
    return quotient
