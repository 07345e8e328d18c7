"""Reading fragments from the pipeline, and multiplying them."""

from collections.abc import Sequence

import flydsl.expr as fx
from flydsl.expr import rocdl

from ..device.matrix import ELEMENT_CODES, Fragment
from ..device.memory import lds_load
from ..device.tracing import Value, joined, pieces
from ..device.work import Work
from ..variants import CHUNK, FRAGMENT, SCALE_ROWS, SLICE, Variant, is_mx
from .pipeline import SCALE_SLICE_BYTES, regions

Bundle = list[Value]  # one slice of `bundle_rows` rows: each fragment's data, then their MX scales if they have any

_UNIT_SCALES = 0x7F7F7F7F


def bundle_rows(variant: Variant) -> int:
    """One register holds the MX scales of two fragments, so those are read together."""
    return SCALE_ROWS if is_mx(variant.w) else FRAGMENT


class Reader:
    """A wave's rows of one operand. `exponents` has a scale word for each fragment if none is in the pipeline."""

    def __init__(self, work: Work, name: str, first_row: Value, rows: int, exponents: Sequence[Value] = ()) -> None:
        found = regions(work.variant)
        data, self._scales, self._exponents = found[name], found.get(f"{name}_scale"), exponents
        self._fragments = bundle_rows(work.variant) // FRAGMENT
        self._loads = SLICE // getattr(work.variant, name).per_byte // (2 * CHUNK)
        self.bundles = rows // bundle_rows(work.variant)
        self.bundle_registers = self._fragments * self._loads * 4
        if name == "a":
            row_step, self._chunk_step, self._fragment_step = data.pitch, CHUNK, FRAGMENT * data.pitch
        else:
            row_step, self._chunk_step, self._fragment_step = CHUNK, FRAGMENT * CHUNK, data.pitch
        lane = work.lane_row * row_step + work.lane_group * self._chunk_step
        self.first_addresses = [data.start + first_row // FRAGMENT * self._fragment_step + lane]
        if self._scales:
            plain, pitch = name == "a" and work.variant.plain_scales, self._scales.pitch
            lane_step, self._slice_step = (pitch, 4) if plain else (4, SCALE_SLICE_BYTES)
            self._bundle_step = pitch * SCALE_ROWS if plain else pitch
            words = self._scales.start + first_row // SCALE_ROWS * self._bundle_step
            self.first_addresses.append(words + lane_step * work.lane)

    def read(self, addresses: Sequence[Value], k_slice: int, bundle: int) -> Bundle:
        """`addresses` are `first_addresses`, moved to the stage."""
        registers = []
        for fragment in range(bundle * self._fragments, (bundle + 1) * self._fragments):
            chunks = [2 * (k_slice * self._loads + load) for load in range(self._loads)]
            offsets = [fragment * self._fragment_step + chunk * self._chunk_step for chunk in chunks]
            registers.append(joined([lds_load(addresses[0], offset, count=4) for offset in offsets]))
        if self._scales:
            registers.append(lds_load(addresses[1], bundle * self._bundle_step + k_slice * self._slice_step))
        return registers

    def fragments(self, bundle: int, registers: Bundle) -> list[Fragment]:
        if self._scales:
            return [Fragment(data, registers[-1], half) for half, data in enumerate(registers[:-1])]
        if self._exponents:
            return [Fragment(data, self._exponents[2 * bundle + half]) for half, data in enumerate(registers)]
        return [Fragment(data) for data in registers]


def _is_32x16(variant: Variant) -> bool:
    return variant.a.element == variant.w.element == "e2m1" and not variant.first_stepping


def zeros(variant: Variant) -> list[Value]:
    """The accumulators of one fragment of A by one bundle of W, as `multiply` takes them."""
    if _is_32x16(variant):
        return [fx.Vector.filled(16, 0.0, fx.Float32)]
    return [fx.Vector.filled(8, 0.0, fx.Float32)] * (bundle_rows(variant) // FRAGMENT)


def runs(acc: Sequence[Sequence[Value]]) -> list[Value]:
    """A lane's eight outputs in each fragment of a row."""
    return [run for bundle in acc for vector in bundle for run in pieces(vector, 8)]


def multiply(variant: Variant, w: Sequence[Fragment], a: Fragment, acc: Sequence[Value]) -> list[Value]:
    """By the widest instruction that the operands have. The first stepping has only the scaled 16x16 one."""
    kind = acc[0].type
    if _is_32x16(variant):
        both = joined([fragment.data for fragment in w])
        results = [
            rocdl.wmma_scale_f32_32x16x128_f4(kind, both, a.data, *acc, w[0].scale, a.scale, scaleBType=a.select)
        ]
    elif is_mx(variant.w) or variant.first_stepping:
        if not is_mx(variant.w):
            a, *w = (Fragment(fragment.data, fx.Int32(_UNIT_SCALES)) for fragment in (a, *w))
        codes = {"fmtA": ELEMENT_CODES[variant.w.element], "fmtB": ELEMENT_CODES[variant.a.element]}
        results = [
            rocdl.wmma_scale_f32_16x16x128_f8f6f4(
                kind, half.data, a.data, c, half.scale, a.scale, scaleAType=half.select, scaleBType=a.select, **codes
            )
            for half, c in zip(w, acc, strict=True)
        ]
    else:
        results = [rocdl.wmma_f32_16x16x128_fp8_fp8(kind, w[0].data, a.data, *acc)]
    return [fx.Vector(result) for result in results]
