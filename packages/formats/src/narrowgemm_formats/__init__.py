"""Element types, scale rules, packings and layouts of quantized tensors. Needs no torch."""

from .elements import ELEMENTS, Element, from_fnuz, to_fnuz
from .format import FORMATS, Format, ceil_div, power_of_two_above
from .layouts import LAYOUTS, DoesNotFitError, Layout, TiledLayout
from .packings import INT4_PACKINGS, Int4Packing, pack_nibbles, unpack_nibbles
from .scales import (
    ROUNDINGS,
    SCALE_TYPES,
    decode_e8m0,
    decode_scale,
    float_scale,
    mx_carry,
    mx_scale,
    nvfp4_global_scale,
    nvfp4_scale,
)
from .tiling import TILINGS, Tiling

__all__ = [
    "ELEMENTS",
    "FORMATS",
    "INT4_PACKINGS",
    "LAYOUTS",
    "ROUNDINGS",
    "SCALE_TYPES",
    "TILINGS",
    "DoesNotFitError",
    "Element",
    "Format",
    "Int4Packing",
    "Layout",
    "TiledLayout",
    "Tiling",
    "ceil_div",
    "decode_e8m0",
    "decode_scale",
    "float_scale",
    "from_fnuz",
    "mx_carry",
    "mx_scale",
    "nvfp4_global_scale",
    "nvfp4_scale",
    "pack_nibbles",
    "power_of_two_above",
    "to_fnuz",
    "unpack_nibbles",
]
