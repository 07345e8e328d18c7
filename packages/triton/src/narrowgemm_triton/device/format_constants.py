"""A format as the compile-time constants that the portable kernels read."""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import torch
import triton.language as tl

from narrowgemm.backend import View
from narrowgemm_formats import ELEMENTS, SCALE_TYPES, Format, mx_carry

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def bits_of(view: View) -> torch.dtype:
    """Kernels take data and scales as integers, and decode them by name."""
    return _BITS[view.dtype.itemsize]


@dataclass(frozen=True)
class FormatConstants:
    """A block extent of 0 stands for the whole. Unquantized floats have the scale type "none"."""

    element: str
    scale: str = "none"
    per_byte: int = 1
    block_rows: int = 0
    block_columns: int = 0
    largest: float = 0.0
    largest_exponent: int = 0
    largest_scale: float = 0.0
    nan_code: int = 0
    mx_carry: int = 0
    zero_point: bool = False
    global_scale: bool = False

    def __post_init__(self) -> None:
        for name in ("element", "scale"):  # Triton 3.6 cannot pass a bare string to a device function
            object.__setattr__(self, name, tl.constexpr(getattr(self, name)))

    @staticmethod
    @cache
    def of(format: Format, rounding: str | None = None) -> "FormatConstants":
        element = ELEMENTS[format.element]
        return FormatConstants(
            element=format.element,
            scale=format.scale,
            per_byte=format.per_byte,
            block_rows=format.block[0] or 0,
            block_columns=format.block[1] or 0,
            largest=float(element.largest),
            largest_exponent=element.largest_exponent,
            largest_scale=0.0 if format.scale == "e8m0" else float(ml_dtypes.finfo(SCALE_TYPES[format.scale]).max),
            nan_code=element.nan_code,
            mx_carry=mx_carry(element, rounding) if rounding else 0,
            zero_point=format.zero_point,
            global_scale=format.global_scale,
        )


Coding = FormatConstants
