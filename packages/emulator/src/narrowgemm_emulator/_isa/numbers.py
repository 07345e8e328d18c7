"""Register bits as typed values and back, and the float operations that numpy lacks.

A type is named as in the opcodes. 16-bit floats are computed in float32, which rounds a sum or a product harmlessly.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from .._machine.arrays import Array

DTYPES: dict[str, Any] = {
    **{f"{letter}{bits}": np.dtype(f"u{bits // 8}") for letter in "bu" for bits in (16, 32, 64)},
    **{f"{letter}{bits}": np.dtype(f"{letter}{bits // 8}") for letter in "if" for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
NARROW: dict[str, Any] = {
    "fp8": ml_dtypes.float8_e4m3fn,
    "bf8": ml_dtypes.float8_e5m2,
    "fp4": ml_dtypes.float4_e2m1fn,
}
_CODES = np.arange(256, dtype=np.uint8)
# What each byte stands for: one value, or two with the low nibble first.
BYTE_VALUES: dict[str, Array] = {
    "fp8": _CODES.view(NARROW["fp8"]).astype(np.float64)[:, None],
    "bf8": _CODES.view(NARROW["bf8"]).astype(np.float64)[:, None],
    "fp4": np.stack([_CODES & 15, _CODES >> 4], axis=1).view(NARROW["fp4"]).astype(np.float64),
    "i8": _CODES.view(np.int8).astype(np.float64)[:, None],
    "u8": _CODES.astype(np.float64)[:, None],
}
E8M0: Array = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)


def bits_of(kind: str) -> int:
    return int(DTYPES[kind].itemsize * 8)


def is_float(kind: str) -> bool:
    return "f" in kind


def reader(kind: str) -> Callable[[Array], Array]:
    """From unsigned words, of which a 16-bit type takes the low half."""
    dtype = DTYPES[kind]
    if kind == "bf16":
        return lambda words: (words << 16).view(np.float32)
    if kind == "f16":
        return lambda words: words.astype(np.uint16).view(np.float16).astype(np.float32)
    if dtype.itemsize == 2:
        return lambda words: words.astype(dtype)
    return lambda words: words.view(dtype)


def encode(values: Array, kind: str) -> Array:
    """Rounds or wraps to the type, and gives its bits as uint32, or as uint64 for a 64-bit type."""
    dtype = DTYPES[kind]
    if kind == "bf16" and values.dtype == np.float64:
        values = odd_float32(values)
    typed = values.astype(dtype, copy=False)
    if dtype.itemsize == 2:
        return typed.view(np.uint16).astype(np.uint32)
    return typed.view(np.uint32 if dtype.itemsize == 4 else np.uint64)


def _made_odd(rounded: Array, error: Array) -> Array:
    """Turns a rounding to nearest into one to odd, after which rounding to a narrower type is still correct."""
    bits = rounded.view(f"i{rounded.itemsize}")
    inexact = np.abs(error) > 0
    toward_zero = bits - (inexact & (np.signbit(error) != np.signbit(rounded)))
    odd: Array = (toward_zero | inexact).view(rounded.dtype)
    return odd


def odd_float32(values: Array) -> Array:
    rounded = values.astype(np.float32)
    return _made_odd(rounded, values - rounded)


def _sum_and_error(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(values: Array) -> tuple[Array, Array]:
    spread = values * 134217729.0
    high = spread - (spread - values)
    return high, values - high


def fma(a: Array, b: Array, c: Array, exponent: Array | None = None) -> Array:
    """A float64 that rounds to `(a * b + c) * 2**exponent` in the operands' type."""
    if a.dtype == np.float64:
        return _double_fma(*np.broadcast_arrays(a, b, c, 0 if exponent is None else exponent))
    total = _made_odd(*_sum_and_error(a.astype(np.float64) * b, c.astype(np.float64)))
    return total if exponent is None else np.ldexp(total, exponent)


def _double_fma(a: Array, b: Array, c: Array, exponent: Array) -> Array:
    product, (a_high, a_low), (b_high, b_low) = a * b, _halves(a), _halves(b)
    lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, error = _sum_and_error(product, c)
    rest = _made_odd(*_sum_and_error(error, lost))
    finite = np.isfinite(a) & np.isfinite(b)
    result = np.ldexp(np.where(np.isfinite(rest) & (rest != 0), total + rest, total), exponent)
    result = np.where(finite & np.isinf(c), c, result)
    # Near the ends of the range those error terms are themselves lost.
    extreme = (exponent != 0) | ~np.isfinite(rest) | (np.abs(product) < 2.0**-900)
    for at in zip(*np.nonzero(extreme & finite & np.isfinite(c) & (a != 0) & (b != 0)), strict=True):
        exact = (Fraction(a[at]) * Fraction(b[at]) + Fraction(c[at])) * Fraction(2) ** int(exponent[at])
        result[at] = float(exact) if abs(exact) < 2**1024 - 2**970 else np.inf if exact > 0 else -np.inf
    return result


def larger(a: Array, b: Array) -> Array:
    """Ignores a NaN, and puts -0 below +0."""
    if a.dtype.kind != "f":
        return np.asarray(np.maximum(a, b))
    return np.where((a > b) | np.isnan(b) | ((a == b) & np.signbit(b)), a, b)


def smaller(a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        return np.asarray(np.minimum(a, b))
    return np.where((a < b) | np.isnan(b) | ((a == b) & np.signbit(a)), a, b)


def to_integer(values: Array, kind: str) -> Array:
    """Truncates and saturates; NaN gives 0."""
    limits = np.iinfo(DTYPES[kind])
    return np.asarray(np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, limits.max).astype(DTYPES[kind]))


def flushed(values: Array) -> Array:
    return np.where(np.abs(values) < 2.0**-126, np.copysign(0, values), values)


def byte_values(data: Array, kind: str) -> Array:
    """Widens the last axis of bytes to float64 elements."""
    return BYTE_VALUES[kind].take(data, axis=0).reshape(*data.shape[:-1], -1)


def lane_bytes(words: Array) -> Array:
    """[dword, wave, lane] to [wave, lane, byte]."""
    return np.ascontiguousarray(words.transpose(1, 2, 0)).view(np.uint8)


def lane_words(data: Array) -> Array:
    """[wave, lane, element] to [dword, wave, lane]."""
    return np.ascontiguousarray(data).view(np.uint32).transpose(2, 0, 1)
