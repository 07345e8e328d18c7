"""Device code that turns codes into values and back: one decoder and one encoder per type."""

import triton
import triton.language as tl

# Adding 1.5 * 2^23 rounds a small float to the nearest even integer, left in the sum's low bits.
_ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def decode(codes: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The float32 values of unsigned codes of any element or scale type."""
    if TYPE == "e2m1":
        # Sign and magnitude, placed in a float16, stand for the value times 2^-14.
        wide = codes.to(tl.uint16)
        values = (((wide & 8) << 12) | ((wide & 7) << 9)).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    elif TYPE == "int4":
        values = ((codes ^ 8).to(tl.int32) - 8).to(tl.float32)
    elif TYPE == "e8m0":
        wide = codes.to(tl.int32)
        # The top mantissa bit makes code 0 the subnormal 2^-127, and code 255 a NaN.
        values = ((wide << 23) | tl.where((wide == 0) | (wide == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    elif TYPE == "e4m3fn":
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    elif TYPE == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif TYPE == "int8":
        values = codes.to(tl.int8, bitcast=True).to(tl.float32)
    elif TYPE == "bfloat16":
        values = codes.to(tl.bfloat16, bitcast=True).to(tl.float32)
    elif TYPE == "float16":
        values = codes.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = codes.to(tl.float32, bitcast=True)
    return values


@triton.jit
def round_to_integer(values: tl.tensor) -> tl.tensor:
    """To nearest even, below 2^22. Greater values stay near what they were."""
    return (values + _ROUNDER) - _ROUNDER


@triton.jit
def encode_e2m1(values: tl.tensor, keep: tl.tensor) -> tl.tensor:
    """Saturate and round to nearest even; code 0 where `keep` is false. Only the low byte counts."""
    # The code is a concave, piecewise linear function of the magnitude, so the least of its pieces.
    size = tl.abs(values)
    low = tl.minimum(tl.fma(size, 2.0, _ROUNDER), size + (_ROUNDER + 2))
    high = tl.minimum(tl.fma(size, 0.5, _ROUNDER + 4), tl.where(keep, _ROUNDER + 7, _ROUNDER))
    sign = values.to(tl.uint32, bitcast=True) >> 31
    return sign * (keep.to(tl.uint32) << 3) + tl.minimum(low, high).to(tl.uint32, bitcast=True)


@triton.jit
def encode(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Round values in the type's range to nearest even. GPUs differ on the rest, and on NaN."""
    if TYPE == "e4m3fn":
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    elif TYPE == "e5m2":
        codes = values.to(tl.float8e5).to(tl.uint8, bitcast=True)
    elif TYPE == "bfloat16":
        codes = values.to(tl.bfloat16).to(tl.int16, bitcast=True)
    elif TYPE == "float16":
        codes = values.to(tl.float16).to(tl.int16, bitcast=True)
    elif TYPE == "float32":
        codes = values.to(tl.int32, bitcast=True)
    else:
        codes = (values + _ROUNDER).to(tl.uint32, bitcast=True) & (15 if TYPE == "int4" else 255)
    return codes


@triton.jit
def pack_nibbles(codes: tl.tensor) -> tl.tensor:
    """[R, K] to [R, K/2], the even element in the low nibble."""
    even, odd = tl.split(codes.reshape(codes.shape[0], codes.shape[1] // 2, 2))
    return odd * 16 + even


@triton.jit
def unpack_nibbles(data: tl.tensor) -> tl.tensor:
    return tl.join(data & 15, data >> 4).reshape(data.shape[0], 2 * data.shape[1])
