"""A format: an element type, a scale type and the block of elements that one scale covers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from .elements import ELEMENTS
from .scales import ROUNDINGS, SCALE_TYPES

Shape = tuple[int, ...]
Block = tuple[int | None, int | None]

_ELEMENT_BITS = {name: element.bits for name, element in ELEMENTS.items() if not name.endswith("fnuz")}
_SHORTEST_MATRIX_K = 16  # no matrix instruction sums fewer terms, so no scale can change sooner

_FLAGS = ("zero_point", "global_scale")

_NAMES = {
    "e4m3fn:float32:allxall": "fp8_tensor",
    "e5m2:float32:allxall": "bf8_tensor",
    "int8:float32:allxall": "int8_tensor",
    "e4m3fn:float32:1xall": "fp8_row",
    "e5m2:float32:1xall": "bf8_row",
    "int8:float32:1xall": "int8_row",
    "e4m3fn:float32:1x128": "fp8_group128",
    "e5m2:float32:1x128": "bf8_group128",
    "e4m3fn:float32:128x128": "fp8_block128",
    "int4:float32:1x128": "int4_group128",
    "e4m3fn:e8m0:1x32": "mxfp8",
    "e2m1:e8m0:1x32": "mxfp4",
    "e2m1:e4m3fn:1x16:global_scale": "nvfp4",
}


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def power_of_two_above(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << (count - 1).bit_length()


def _is_block(block: object) -> bool:
    if not isinstance(block, tuple | list) or len(block) != 2:
        return False
    rows, columns = block
    if rows is None:
        return columns is None
    whole_steps = type(columns) is int and columns > 0 and columns % _SHORTEST_MATRIX_K == 0
    return type(rows) is int and rows > 0 and (columns is None or whole_steps)


@dataclass(frozen=True, kw_only=True, eq=False)
class Format:
    """`block` is (rows, columns along K); None stands for the whole extent.

    With `zero_point`, each scale has an int8 that is taken off its integer elements first. With `global_scale`, a
    float32 for each matrix or row multiplies the scales.

    A format equals its `name`, and `Format.of` reads any name back.
    """

    element: str
    scale: str
    block: Block
    zero_point: bool = False
    global_scale: bool = False
    name: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if self.element not in _ELEMENT_BITS:
            raise ValueError(
                f"element is {self.element!r}; use one of {', '.join(_ELEMENT_BITS)} "
                "(narrowgemm_formats.from_fnuz converts fnuz data)"
            )
        if self.scale not in SCALE_TYPES:
            raise ValueError(f"scale is {self.scale!r}; use one of {', '.join(SCALE_TYPES)}")
        if self.scale == "e8m0" and ELEMENTS[self.element].is_integer:
            raise ValueError(f"scale is 'e8m0', which has no rule for {self.element}; use a float scale")
        if not _is_block(self.block):
            raise ValueError(
                f"block is {self.block!r}; use (rows, columns) with columns a multiple of "
                f"{_SHORTEST_MATRIX_K}, (1, None) for a scale per row or (None, None) for one per tensor"
            )
        for flag in _FLAGS:
            if not isinstance(getattr(self, flag), bool):
                raise TypeError(f"{flag} is {getattr(self, flag)!r}; use True or False")
        if self.zero_point and not ELEMENTS[self.element].is_integer:
            raise ValueError(f"zero_point is set, but {self.element} is no integer; use int4 or int8")
        rows, columns = self.block
        spelled = f"{self.element}:{self.scale}:{rows or 'all'}x{columns or 'all'}"
        spelled += "".join(f":{flag}" for flag in _FLAGS if getattr(self, flag))
        if self.global_scale and _NAMES.get(spelled) != "nvfp4":
            raise ValueError(f"global_scale is set on {spelled}; only nvfp4 has one")
        object.__setattr__(self, "block", (rows, columns))
        object.__setattr__(self, "name", _NAMES.get(spelled, spelled))

    @staticmethod
    def of(format: "Format | str") -> "Format":
        if isinstance(format, Format):
            return format
        if not isinstance(format, str):
            raise TypeError(f"format is {format!r}; use a Format or one of {', '.join(FORMATS)}")
        return FORMATS[format] if format in FORMATS else _parsed(format)

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self.name == (other.name if isinstance(other, Format) else other)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def per_byte(self) -> int:
        """Elements in one byte of data."""
        return 8 // _ELEMENT_BITS[self.element]

    @property
    def per_tensor(self) -> bool:
        return self.block[0] is None

    def data_shape(self, shape: Sequence[int]) -> Shape:
        """The shape in bytes of plain data whose logical shape is `shape`."""
        if len(shape) == 0:
            raise ValueError("the tensor has no dimensions; use a shape [..., K]")
        if shape[-1] % self.per_byte:
            raise ValueError(f"K is {shape[-1]}, but {self.name} packs two to a byte; use an even K")
        return (*shape[:-1], shape[-1] // self.per_byte)

    def scale_shape(self, shape: Sequence[int]) -> Shape:
        rows, columns = self.block
        if rows is None:
            return (1,)
        groups = 1 if columns is None else ceil_div(shape[-1], columns)
        return (groups,) if len(shape) == 1 else (*shape[:-2], ceil_div(shape[-2], rows), groups)

    def plain_scale_shape(self, given: Sequence[int], shape: Sequence[int]) -> Shape:
        """The plain form of a scale shape as callers give it. Raises if it does not fit `shape`."""
        given, plain = tuple(given), self.scale_shape(shape)
        forms = [(plain, plain)]
        if self.per_tensor:
            per_matrix = (*shape[:-2], 1, 1)
            forms += [((), plain), (per_matrix, per_matrix if len(shape) > 2 else plain)]
        elif self.block == (1, None):
            forms.append((plain[:-1], plain))
        for form, result in forms:
            if given == form:
                return result
        options = " or ".join(str(list(form)) for form, _ in forms)
        raise ValueError(f"scale has shape {list(given)}; {self.name} of shape {list(shape)} takes {options}")

    def scale_rule(self, rounding: str | None) -> str | None:
        """The MX rule that `rounding` selects; None for a format with float scales."""
        if self.scale != "e8m0":
            if rounding is not None:
                raise ValueError(f"rounding is {rounding!r}, but {self.name} has no e8m0 scales; leave it out")
            return None
        if rounding is None:
            return "even" if self.element == "e2m1" else "rceil"
        if rounding not in ROUNDINGS:
            raise ValueError(f"rounding is {rounding!r}; use one of {', '.join(ROUNDINGS)}")
        return rounding


def _parsed(name: str) -> Format:
    spelled = re.fullmatch(r"(\w+):(\w+):(\d+|all)x(\d+|all)(:zero_point)?(:global_scale)?", name)
    if spelled is None:
        raise ValueError(f"format is {name!r}; use a Format or one of {', '.join(_NAMES.values())}")
    element, scale, *sizes, zero_point, global_scale = spelled.groups()
    rows, columns = (None if size == "all" else int(size) for size in sizes)
    return Format(
        element=element,
        scale=scale,
        block=(rows, columns),
        zero_point=bool(zero_point),
        global_scale=bool(global_scale),
    )


FORMATS = {name: _parsed(spelled) for spelled, name in _NAMES.items()}
