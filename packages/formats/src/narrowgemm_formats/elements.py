"""Narrow number types, as codes held one to a byte."""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Element:
    """A type of at most eight bits. `largest` is the greatest magnitude that `encode` emits."""

    name: str
    dtype: type
    bits: int
    largest: float
    nan_code: int = 0

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("int")

    @property
    def integer_range(self) -> tuple[int, int]:
        """The least and the greatest of an integer type. Only a format with zero points emits the least."""
        return -(1 << (self.bits - 1)), (1 << (self.bits - 1)) - 1

    @property
    def mantissa_bits(self) -> int:
        return int(ml_dtypes.finfo(self.dtype).nmant)

    @property
    def largest_exponent(self) -> int:
        return int(np.log2(self.largest))

    @cached_property
    def values(self) -> Floats:
        """The value of every code."""
        return np.arange(1 << self.bits, dtype=np.uint8).view(self.dtype).astype(np.float32)

    def decode(self, codes: Bytes) -> Floats:
        return self.values[codes]

    def encode(self, values: ArrayLike) -> Bytes:
        """Saturate, then round to nearest even. NaN gives `nan_code`, or 0 in a type without one."""
        clamped = np.clip(np.asarray(values, np.float32), -self.largest, self.largest)
        with np.errstate(invalid="ignore"):
            rounded = np.rint(clamped).astype(np.int8) if self.is_integer else clamped.astype(self.dtype)
        codes = rounded.view(np.uint8) & np.uint8((1 << self.bits) - 1)
        return np.where(np.isnan(clamped), np.uint8(self.nan_code), codes)


ELEMENTS = {
    element.name: element
    for element in (
        Element("e2m1", ml_dtypes.float4_e2m1fn, 4, 6),
        Element("e4m3fn", ml_dtypes.float8_e4m3fn, 8, 448, nan_code=0x7F),
        Element("e5m2", ml_dtypes.float8_e5m2, 8, 57344, nan_code=0x7F),
        Element("e4m3fnuz", ml_dtypes.float8_e4m3fnuz, 8, 240, nan_code=0x80),
        Element("e5m2fnuz", ml_dtypes.float8_e5m2fnuz, 8, 57344, nan_code=0x80),
        Element("int8", np.int8, 8, 127),
        Element("int4", ml_dtypes.int4, 4, 7),
    )
}

_FNUZ_TWINS = {"e4m3fn": "e4m3fnuz", "e5m2": "e5m2fnuz"}
_SIGN = np.uint8(0x80)


def _finite(codes: Bytes, element: str) -> NDArray[np.bool_]:
    if element not in _FNUZ_TWINS:
        raise ValueError(f"element is {element!r}; only {' and '.join(_FNUZ_TWINS)} have a fnuz twin")
    return np.isfinite(ELEMENTS[element].decode(codes))


def to_fnuz(codes: Bytes, element: str) -> tuple[Bytes, float]:
    """The fnuz twin's codes, and the factor by which to multiply their scale.

    A fnuz type has no -0 and no infinity: these become 0 and NaN.
    """
    unsigned_zero = np.where(codes == _SIGN, np.uint8(0), codes)
    return np.where(_finite(codes, element), unsigned_zero, _SIGN), 2.0


def from_fnuz(codes: Bytes, element: str) -> tuple[Bytes, float]:
    """The codes in `element` of its fnuz twin's `codes`, and the factor for their scale."""
    if not _finite(codes, element).all():
        raise ValueError(
            f"codes holds {_FNUZ_TWINS[element]} values whose bytes mean NaN or infinity in {element}; "
            "decode them and quantize again"
        )
    return np.where(codes == _SIGN, np.uint8(ELEMENTS[element].nan_code), codes), 0.5
