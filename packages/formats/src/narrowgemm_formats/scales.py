"""Scale types, and the rules that choose a scale from a group's largest magnitude."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .elements import ELEMENTS, Bytes, Element, Floats

SCALE_TYPES: dict[str, type] = {
    "float32": np.float32,
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "e4m3fn": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e8m0": np.uint8,
}
ROUNDINGS = ("floor", "ceil", "rceil", "even")
E8M0_NAN = 255

_MANTISSA_BITS = 23
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1


def decode_e8m0(codes: Bytes) -> Floats:
    """2^(code - 127). Code 0 is a float32 subnormal and 255 is NaN."""
    return np.asarray(codes.view(ml_dtypes.float8_e8m0fnu), np.float32)


def decode_scale(stored: NDArray[Any], scale_type: str) -> Floats:
    """Scales as float32. An 8-bit one may come as its own type or as uint8."""
    if scale_type == "e8m0":
        return decode_e8m0(stored)
    return stored.view(SCALE_TYPES[scale_type]).astype(np.float32)


def mx_carry(element: Element, rounding: str) -> int:
    """What an MX rule adds to the float32 bits of a maximum before keeping its exponent."""
    if rounding not in ROUNDINGS:
        raise ValueError(f"rounding is {rounding!r}; use one of {', '.join(ROUNDINGS)}")
    largest_mantissa = int(np.float32(element.largest).view(np.uint32)) & _MANTISSA_MASK
    return {
        "floor": 0,
        "ceil": _MANTISSA_MASK,
        "rceil": _MANTISSA_MASK - largest_mantissa,
        "even": 1 << (_MANTISSA_BITS - 1 - element.mantissa_bits),
    }[rounding]


def mx_scale(maxima: Floats, element: Element, rounding: str) -> Bytes:
    """The e8m0 code for each largest magnitude: 0 for a zero, 255 for a NaN or infinity."""
    exponent = (maxima.view(np.uint32).astype(np.int64) + mx_carry(element, rounding)) >> _MANTISSA_BITS
    codes = np.clip(exponent - element.largest_exponent, 0, E8M0_NAN - 1)
    return np.where(np.isfinite(maxima), codes, E8M0_NAN).astype(np.uint8)


def float_scale(maxima: Floats, largest: float, scale_type: str) -> NDArray[Any]:
    """The scale that takes each of the maxima to `largest`: 1 for a zero, NaN for a NaN or infinity.

    A type narrower than float32 rounds up, as far as its own largest value.
    """
    dtype = np.dtype(SCALE_TYPES[scale_type])
    finite = np.isfinite(maxima)
    quotient = np.where(finite, maxima, 0) / np.float32(largest)
    exact = np.clip(quotient, np.finfo(np.float32).tiny, np.float32(ml_dtypes.finfo(dtype).max))
    exact = np.where(maxima == 0, np.float32(1), exact)
    nearest = exact.astype(dtype)
    bits = nearest.view(f"u{dtype.itemsize}") + (nearest.astype(np.float32) < exact)
    all_ones_nan = bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
    stored: NDArray[Any] = np.where(finite, bits, all_ones_nan).view(dtype)
    return stored


def nvfp4_global_scale(maxima: Floats) -> Floats:
    """The global scale under which each matrix's largest finite magnitude takes the largest block scale."""
    return float_scale(maxima, ELEMENTS["e2m1"].largest * ELEMENTS["e4m3fn"].largest, "float32")


def nvfp4_scale(maxima: Floats, global_scale: Floats) -> Bytes:
    """The e4m3 code nearest to `maximum / (6 * global_scale)`, but never 0. Zeros and NaNs are as in `float_scale`."""
    scale_type = ELEMENTS["e4m3fn"]
    with np.errstate(all="ignore"):
        exact = maxima / (np.float32(ELEMENTS["e2m1"].largest) * global_scale)
    exact = np.where(maxima == 0, np.float32(1), np.fmax(exact, scale_type.values[1]))
    return scale_type.encode(np.where(np.isfinite(maxima), exact, np.nan))
