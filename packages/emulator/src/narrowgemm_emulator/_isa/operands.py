"""Gives an instruction's builder readers and writers for its operands, and notes which modifiers it understood."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from .._errors import Unsupported
from .._machine.arrays import Array
from .._machine.ordering import Queue
from .._machine.program import Step
from .._machine.state import VCC, Waves, pack_lanes, unpack_lanes
from .._targets import Target
from . import numbers
from .syntax import Operand, split

Reader = Callable[[Waves], Array]
Writer = Callable[[Waves, Array, Array | None], None]
Builder = Callable[..., Step]
_B = TypeVar("_B", bound=Builder)

_DISTANCE = re.compile(r"\(?(\.LBB\w+)-\.Lpost_(?:get|add)pc\d+\)?(&4294967295|>>32)?")

FAMILIES: list[tuple[re.Pattern[str], Builder]] = []


def family(pattern: str) -> Callable[[_B], _B]:
    """Registers a builder for the opcodes that match. It is called with the `Decoding` and the pattern's groups."""

    def register(builder: _B) -> _B:
        FAMILIES.append((re.compile(pattern), builder))
        return builder

    return register


class Decoding:
    """One instruction. `name` is its opcode without the encoding suffix. Modifiers are removed as they are read."""

    def __init__(self, text: str, target: Target, labels: Mapping[str, int]) -> None:
        self.text, self.target, self.labels = text, target, labels
        opcode, self.operands, self.modifiers = split(_DISTANCE.sub(self._position, text))
        self.name = re.sub(r"(_e32|_e64)?(_dpp|_sdwa)?$", "", opcode, count=1)
        self.dpp, self.sdwa = opcode.endswith("_dpp"), opcode.endswith("_sdwa")
        self.queue: Queue | None = None
        self.filled: Operand | None = None  # the first operand, where a load writes it
        self.reads_filled = False

    def _position(self, distance: re.Match[str]) -> str:
        return str(self.labels[distance[1]] >> (32 if distance[2] == ">>32" else 0))

    def expect(self, *counts: int) -> list[Operand]:
        if len(self.operands) not in counts:
            raise Unsupported(f"{self.name} is not modelled with {len(self.operands)} operands")
        return self.operands

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name, str(default)), 0)

    def word(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        value = self.modifiers.pop(name, choices[0])
        if value not in choices:
            raise Unsupported(f"the modifier {name}:{value} is not modelled")
        return value

    def bits(self, name: str, default: int = 0, length: int = 4) -> list[int]:
        given = [int(bit) for bit in re.findall(r"\d+", self.modifiers.pop(name, ""))]
        return given + [default] * (length - len(given))

    def ignore(self, *names: str) -> None:
        for name in names:
            self.modifiers.pop(name, None)

    def finish(self) -> None:
        if self.modifiers:
            raise Unsupported(f"the modifier {', '.join(self.modifiers)} of {self.name} is not modelled")

    def mask_operand(self, index: int) -> Operand:
        """Short encodings leave VCC unnamed."""
        return self.operands[index] if index < len(self.operands) else Operand("vcc", "s", VCC, self.target.lanes // 32)


def constant_bits(operand: Operand, kind: str) -> int:
    bits, value = numbers.bits_of(kind), operand.value
    if isinstance(value, float):
        return int(numbers.encode(np.array([value]), kind if numbers.is_float(kind) else f"f{max(bits, 32)}")[0])
    if kind == "f64" and 64 < value < 1 << 32:  # a 32-bit literal is a double's high half
        return value << 32
    return value % (1 << max(bits, 32))


def words(operand: Operand, count: int | None = None) -> Reader:
    """[dword, wave, lane], where a scalar has one lane. A constant fills every dword."""
    count = count or operand.count
    if operand.file == "constant" or operand.text == "null":
        filled = np.full((count, 1, 1), constant_bits(operand, "b32"), np.uint32)
        return lambda waves: filled
    if operand.file == "word" or operand.count != count:
        raise Unsupported(f"the operand {operand.text} is not modelled where {count} register(s) are expected")
    span = slice(operand.index, operand.index + count)
    if operand.file == "v":
        return lambda waves: waves.vectors[span, waves.rows]
    return lambda waves: waves.scalars[span, waves.rows]


def raw(operand: Operand, kind: str = "b32", half: int = 0) -> Reader:
    """The operand's bits as uint32 or uint64, shaped to broadcast to [wave, lane]."""
    wide, index = numbers.bits_of(kind) == 64, operand.index
    if operand.file == "constant" or operand.text == "null":
        constant = np.full((1, 1), constant_bits(operand, kind), np.uint64 if wide else np.uint32)
        shifted = (
            constant >> 16 if half and not (isinstance(operand.value, float) and numbers.is_float(kind)) else constant
        )
        return lambda waves: shifted
    read = words(operand, 2 if wide else 1)
    if wide:
        return lambda waves: joined(read(waves))
    if half or operand.half:
        return lambda waves: read(waves)[0] >> 16
    if operand.file == "v":
        return lambda waves: waves.vectors[index, waves.rows]
    return lambda waves: waves.scalars[index, waves.rows]


def joined(pair: Array) -> Array:
    wide: Array = pair[1].astype(np.uint64) << np.uint64(32) | pair[0]
    return wide


def typed(operand: Operand, kind: str, read: Reader | None = None) -> Reader:
    """The operand's value, after its sign modifiers. `read` replaces the plain reading of its bits."""
    bits, convert = read or raw(operand, kind), numbers.reader(kind)
    if operand.neg or operand.abs:
        word = np.uint64 if numbers.bits_of(kind) == 64 else np.uint32
        sign = word(1 << numbers.bits_of(kind) - 1)
        keep, flip = ~sign if operand.abs else ~word(0), sign if operand.neg else word(0)
        return lambda waves: convert(bits(waves) & keep ^ flip)
    return lambda waves: convert(bits(waves))


def lane_mask(operand: Operand, target: Target) -> Reader:
    if operand.file == "constant" and operand.value not in (0, -1):
        raise Unsupported(f"the constant {operand.text} is not modelled as a lane mask")
    read = words(operand, target.lanes // 32)
    return lambda waves: unpack_lanes(read(waves))


def mask_writer(operand: Operand, target: Target) -> Callable[[Waves, Array], None]:
    """Inactive lanes get 0."""
    if operand.text == "null":
        return lambda waves, lanes: None
    if operand.file != "s" or operand.count != target.lanes // 32:
        raise Unsupported(f"{operand.text} cannot hold a lane mask on {target.name}")
    return lambda waves, lanes: waves.set_scalars(operand.index, pack_lanes(waves.among_active(lanes)))


def words_writer(operand: Operand, count: int) -> Writer:
    """Takes [dword, wave, lane], and the lanes to write."""
    if operand.text == "null":
        return lambda waves, data, lanes: None
    if operand.file not in ("v", "s") or operand.count != count:
        raise Unsupported(f"the destination {operand.text} is not modelled where {count} register(s) are expected")
    if operand.file == "s":
        return lambda waves, data, lanes: waves.set_scalars(operand.index, data)
    span = slice(operand.index, operand.index + count)
    return lambda waves, data, lanes: waves.set_vectors(span, data, lanes)


def field_writer(operand: Operand, shift: int, width: int) -> Writer:
    """Writes some bits of a register, and keeps the others."""
    read, write = words(operand, 1), words_writer(operand, 1)
    field = np.uint32((1 << width) - 1 << shift)
    return lambda waves, bits, lanes: write(waves, read(waves) & ~field | bits << shift & field, lanes)


def bits_writer(operand: Operand, kind: str) -> Writer:
    """Takes what `numbers.encode` gives."""
    if operand.half is not None:
        return field_writer(operand, 16 * operand.half, 16)
    if numbers.bits_of(kind) == 64:
        pair = words_writer(operand, 2)
        return lambda waves, bits, lanes: pair(waves, np.stack([bits, bits >> np.uint64(32)]).astype(np.uint32), lanes)
    single = words_writer(operand, 1)
    return lambda waves, bits, lanes: single(waves, bits[None], lanes)


def rounded(waves: Waves, values: Array, kind: str) -> Array:
    """`numbers.encode` under the FP16_OVFL mode, in which a finite result stops at the largest float16."""
    bits = numbers.encode(values, kind)
    if kind in ("f16", "bf16") and waves.saturating.any():
        infinity = 0x7C00 if kind == "f16" else 0x7F80
        saturating = waves.saturating.reshape(-1, *[1] * (values.ndim - 1))
        overflowed = (bits & 0x7FFF == infinity) & np.isfinite(values) & saturating
        if kind == "bf16":
            lanes = overflowed.any(axis=2) if overflowed.ndim == 3 else overflowed
            waves.forbid(lanes, "unsettled", "overflows bfloat16 in the FP16_OVFL mode")
        bits = bits - overflowed
    return bits
