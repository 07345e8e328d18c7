"""The modifiers that choose which lane and which part of a register a vector instruction reads and writes."""

import re
from collections.abc import Sequence

import numpy as np

from .._errors import Unsupported
from .._machine.arrays import Array
from .._machine.state import Waves
from . import numbers
from .operands import Decoding, Reader, Writer, bits_writer, field_writer, raw, typed
from .syntax import Operand

_PARTS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{n}": (8 * n, 8) for n in range(4)}}


def part(read: Reader, d: Decoding, modifier: str, signed: bool = False) -> Reader:
    shift, width = _PARTS[d.word(modifier, *_PARTS)]
    if signed:
        return lambda waves: ((read(waves) << 32 - shift - width).view(np.int32) >> 32 - width).view(np.uint32)
    return lambda waves: read(waves) << 32 - shift - width >> 32 - width


def _source_lanes(d: Decoding) -> Array:
    """The lane that each lane reads under DPP, or -1 for none."""
    lane = np.arange(d.target.lanes)
    row, column = lane & ~15, lane & 15
    for name, group in (("quad_perm", 4), ("dpp8", 8)):
        if name in d.modifiers:
            return np.asarray(lane - lane % group + np.array(d.bits(name, length=group))[lane % group])
    name = next((name for name in d.modifiers if re.fullmatch(r"(row|wave)_(?!mask)\w+", name)), "")
    n = int(d.modifiers.pop(name, "") or "0", 0)
    patterns = {
        "row_shl": np.where(column + n < 16, lane + n, -1),
        "row_shr": np.where(column >= n, lane - n, -1),
        "row_ror": row + (column - n) % 16,
        "row_mirror": lane ^ 15,
        "row_half_mirror": lane ^ 7,
        "row_share": row + n,
        "row_newbcast": row + n,
        "row_xmask": lane ^ n,
        "row_bcast": row - 1 if n == 15 else np.where(lane >= 32, 31, -1),
        "wave_shl": np.where(lane < 63, lane + 1, -1),
        "wave_shr": lane - 1,
        "wave_rol": (lane + 1) % 64,
        "wave_ror": (lane - 1) % 64,
    }
    if name not in patterns:
        raise Unsupported(f"the DPP pattern {name} is not modelled")
    return np.asarray(patterns[name])


class Selectors:
    """Builds the readers and the writer of one instruction, under DPP, SDWA and op_sel."""

    def __init__(self, d: Decoding) -> None:
        self._d = d
        self._halves = d.bits("op_sel")
        self._count = 0
        if d.dpp:
            lane = np.arange(d.target.lanes)
            self._zero_fill = "dpp8" in d.modifiers or d.flag("bound_ctrl")
            self._from, self._fetch_inactive = _source_lanes(d), d.number("fi")
            rows, banks = d.number("row_mask", 15), d.number("bank_mask", 15)
            self._enabled = (rows >> lane // 16 & banks >> lane // 4 % 4 & 1).astype(bool)

    def _valid(self, waves: Waves) -> Array:
        exists: Array = self._from >= 0
        return exists if waves.active is None or self._fetch_inactive else exists & waves.active[:, self._from]

    def lanes(self, waves: Waves) -> Array | None:
        """The lanes to write."""
        if not self._d.dpp:
            return waves.active
        return waves.among_active(self._enabled if self._zero_fill else self._enabled & self._valid(waves))

    def sources(self, operands: Sequence[Operand], kinds: Sequence[str]) -> list[Reader]:
        self._count = len(operands)
        return [self._source(index, *pair) for index, pair in enumerate(zip(operands, kinds, strict=True))]

    def _source(self, index: int, operand: Operand, kind: str) -> Reader:
        if self._halves[index] and numbers.bits_of(kind) != 16:
            raise Unsupported(f"op_sel on a {kind} operand of {self._d.name} is not modelled")
        read = plain = raw(operand, kind, self._halves[index])
        if self._d.sdwa and index < 2:
            read = part(plain, self._d, f"src{index}_sel", operand.sext)
        if self._d.dpp and index == 0:
            return typed(operand, kind, lambda waves: plain(waves)[:, self._from] * self._valid(waves))
        return typed(operand, kind, read)

    def writer(self, operand: Operand, kind: str, keeps_high_half: bool = False) -> Writer:
        """Of gfx950's 16-bit instructions, those of the older encodings clear the high half."""
        d = self._d
        if d.sdwa:
            shift, width = _PARTS[d.word("dst_sel", *_PARTS)]
            if d.word("dst_unused", "UNUSED_PAD", "UNUSED_PRESERVE") == "UNUSED_PRESERVE":
                return field_writer(operand, shift, width)
            write = bits_writer(operand, kind)
            return lambda waves, bits, lanes: write(waves, bits << 32 - width >> 32 - width - shift, lanes)
        high = any(self._halves[self._count :])
        if numbers.bits_of(kind) != 16 and high:
            raise Unsupported(f"op_sel on the {kind} result of {d.name} is not modelled")
        if numbers.bits_of(kind) == 16 and operand.half is None and (high or keeps_high_half or not d.target.gfx950):
            return field_writer(operand, 16 * high, 16)
        return bits_writer(operand, kind)
