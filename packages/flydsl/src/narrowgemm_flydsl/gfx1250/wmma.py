"""Reading fragments from the ring, and multiplying them."""

from collections.abc import Sequence

import flydsl.expr as fx
from flydsl.expr import rocdl

from ..parts.matrix import ELEMENT_CODES, Fragment
from ..parts.memory import lds_load
from ..parts.tracing import Value, joined, pieces
from ..parts.work import Work
from ..variants import CHUNK, FRAGMENT, SCALE_ROWS, SLICE, Variant, is_mx
from .ring import SCALE_SLICE_BYTES, regions

Strip = list[Value]  # one slice of `strip_rows` rows: each fragment's data, then their scales if those are in the ring


def strip_rows(variant: Variant) -> int:
    """One register holds the MX scales of two fragments, so those are read together."""
    return SCALE_ROWS if is_mx(variant.w) else FRAGMENT


class Reader:
    """A wave's rows of one operand. `exponents` has a scale word for each fragment if none is in the ring."""

    def __init__(self, work: Work, name: str, first_row: Value, rows: int, exponents: Sequence[Value] = ()) -> None:
        found = regions(work.variant)
        data, self._scales, self._exponents = found[name], found.get(f"{name}_scale"), exponents
        self._fragments = strip_rows(work.variant) // FRAGMENT
        self._loads = SLICE // getattr(work.variant, name).per_byte // (2 * CHUNK)
        self.strips = rows // strip_rows(work.variant)
        self.strip_registers = self._fragments * self._loads * 4
        if name == "a":
            row_step, self._chunk_step, self._fragment_step = data.pitch, CHUNK, FRAGMENT * data.pitch
        else:
            row_step, self._chunk_step, self._fragment_step = CHUNK, FRAGMENT * CHUNK, data.pitch
        lane = work.lane_row * row_step + work.lane_group * self._chunk_step
        self.first_addresses = [data.start + first_row // FRAGMENT * self._fragment_step + lane]
        if self._scales:
            words = self._scales.start + first_row // SCALE_ROWS * self._scales.pitch
            self.first_addresses.append(words + 4 * work.lane)

    def read(self, addresses: Sequence[Value], k_slice: int, strip: int) -> Strip:
        """`addresses` are `first_addresses`, moved to the slot."""
        registers = []
        for fragment in range(strip * self._fragments, (strip + 1) * self._fragments):
            chunks = [2 * (k_slice * self._loads + load) for load in range(self._loads)]
            offsets = [fragment * self._fragment_step + chunk * self._chunk_step for chunk in chunks]
            registers.append(joined([lds_load(addresses[0], offset, count=4) for offset in offsets]))
        if self._scales:
            registers.append(lds_load(addresses[1], strip * self._scales.pitch + k_slice * SCALE_SLICE_BYTES))
        return registers

    def fragments(self, strip: int, registers: Strip) -> list[Fragment]:
        if self._scales:
            return [Fragment(data, registers[-1], half) for half, data in enumerate(registers[:-1])]
        if self._exponents:
            return [Fragment(data, self._exponents[2 * strip + half]) for half, data in enumerate(registers)]
        return [Fragment(data) for data in registers]


def _is_a4w4(variant: Variant) -> bool:
    return variant.a.element == variant.w.element == "e2m1"


def zeros(variant: Variant) -> list[Value]:
    """The sums of one fragment of A by one strip of W, as `multiply` takes them."""
    if _is_a4w4(variant):
        return [fx.Vector.filled(16, 0.0, fx.Float32)]
    return [fx.Vector.filled(8, 0.0, fx.Float32)] * (strip_rows(variant) // FRAGMENT)


def runs(sums: Sequence[Sequence[Value]]) -> list[Value]:
    """A lane's eight outputs in each fragment of a row."""
    return [run for strip in sums for vector in strip for run in pieces(vector, 8)]


def multiply(variant: Variant, w: Sequence[Fragment], a: Fragment, sums: Sequence[Value]) -> list[Value]:
    """By the widest instruction that the operands have."""
    kind = sums[0].type
    if _is_a4w4(variant):
        both = joined([fragment.data for fragment in w])
        results = [
            rocdl.wmma_scale_f32_32x16x128_f4(kind, both, a.data, *sums, w[0].scale, a.scale, scaleBType=a.select)
        ]
    elif is_mx(variant.w):
        codes = {"fmtA": ELEMENT_CODES[variant.w.element], "fmtB": ELEMENT_CODES[variant.a.element]}
        results = [
            rocdl.wmma_scale_f32_16x16x128_f8f6f4(
                kind, half.data, a.data, c, half.scale, a.scale, scaleAType=half.select, scaleBType=a.select, **codes
            )
            for half, c in zip(w, sums, strict=True)
        ]
    else:
        results = [rocdl.wmma_f32_16x16x128_fp8_fp8(kind, w[0].data, a.data, *sums)]
    return [fx.Vector(result) for result in results]
