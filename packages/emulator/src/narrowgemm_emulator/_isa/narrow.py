"""Conversions to and from fp8 (e4m3), bf8 (e5m2) and fp4 (e2m1), with and without a scale."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from .._errors import Unsupported
from .._machine.arrays import Array
from .._machine.program import Step
from .._machine.state import Waves
from .numbers import DTYPES, E8M0, NARROW, bits_of, byte_values, lane_bytes, lane_words
from .operands import Decoding, Reader, Writer, family, field_writer, raw, rounded, typed, words, words_writer
from .selectors import part
from .syntax import Operand

_NARROW, _WIDE = "(fp8|bf8|fp4)", "(f32|f16|bf16)"


def _width(narrow: str) -> int:
    return 4 if narrow == "fp4" else 8


def _exponent_scale(operand: Operand | None) -> Reader:
    """A float32 scale counts only for its exponent field, read as e8m0. Gives [wave, lane, 1]."""
    if operand is None:
        return lambda waves: np.ones((1, 1, 1))
    read = raw(operand, "f32")
    return lambda waves: E8M0[read(waves) >> 23 & 0xFF][:, :, None]


def _elements(operands: list[Operand], kind: str, count: int) -> Reader:
    """[wave, lane, element] from one operand each, or from one that holds them all."""
    if len(operands) == count:
        readers = [typed(operand, kind) for operand in operands]
        return lambda waves: np.stack([np.broadcast_to(read(waves), waves.shape) for read in readers], axis=2)
    (operand,) = operands
    if operand.neg or operand.abs or isinstance(operand.value, float):
        raise Unsupported(f"{operand.text} is not modelled as a packed source with a sign modifier or a float constant")
    read = words(operand, count * bits_of(kind) // 32)
    return lambda waves: lane_bytes(read(waves)).view(DTYPES[kind]).astype(np.float32)


def _encode(waves: Waves, values: Array, narrow: str) -> Array:
    """[wave, lane, element] to packed bytes, rounding to nearest even."""
    largest = float(ml_dtypes.finfo(NARROW[narrow]).max)
    if narrow == "fp4":
        waves.forbid(np.isnan(values.max(axis=2)), "unsettled", "converts a NaN to fp4; replace it first")
        values = np.clip(values, -largest, largest)
    elif waves.saturating.any():
        values = np.where(waves.saturating[:, :, None], np.clip(values, -largest, largest), values)
    codes: Array = values.astype(np.float32).astype(NARROW[narrow]).view(np.uint8)
    return codes[:, :, ::2] | codes[:, :, 1::2] << 4 if narrow == "fp4" else codes


def _narrowing(read: Reader, scale: Reader, narrow: str, write: Writer) -> Step:
    def step(waves: Waves) -> None:
        divisor = scale(waves)
        waves.forbid(np.isnan(divisor[:, :, 0]), "unsettled", "converts with a scale whose exponent is 255")
        data = _encode(waves, read(waves) / divisor, narrow)
        size = data.shape[2]
        write(waves, lane_words(data) if size >= 4 else data.view(f"u{size}")[:, :, 0].astype(np.uint32), waves.active)

    return step


@family(rf"v_cvt(_scalef32)?_pk_{_NARROW}_{_WIDE}")
def _narrow_pair(d: Decoding, scaled: str | None, narrow: str, wide: str) -> Step:
    """op_sel picks the part of the destination to replace."""
    destination, *sources = d.expect(2 + (wide == "f32") + bool(scaled))
    scale, chosen = _exponent_scale(sources.pop() if scaled else None), d.bits("op_sel")
    if any(chosen[: len(sources)]):
        raise Unsupported(f"op_sel on a source of {d.name} is not modelled")
    position = chosen[2] + 2 * chosen[3] if narrow == "fp4" else destination.half or any(chosen)
    write = field_writer(destination, position * 2 * _width(narrow), 2 * _width(narrow))
    return _narrowing(_elements(sources, wide, 2), scale, narrow, write)


@family(rf"v_cvt_scalef32_pk8_{_NARROW}_{_WIDE}")
def _narrow_eight(d: Decoding, narrow: str, wide: str) -> Step:
    destination, source, scale = d.expect(3)
    write = words_writer(destination, _width(narrow) // 4)
    return _narrowing(_elements([source], wide, 8), _exponent_scale(scale), narrow, write)


def _widening(destination: Operand, read: Reader, scale: Reader, narrow: str, wide: str, count: int) -> Step:
    """`read` gives [dword, wave, lane], with the first element in the lowest bits."""
    single = count * bits_of(wide) == 16
    write = (
        field_writer(destination, 16 * (destination.half or 0), 16)
        if single
        else words_writer(destination, count * bits_of(wide) // 32)
    )

    def step(waves: Waves) -> None:
        data = lane_bytes(read(waves))[:, :, : count * _width(narrow) // 8]
        bits = rounded(waves, byte_values(data, narrow) * scale(waves), wide)
        write(waves, bits[:, :, 0] if single else lane_words(bits.astype(f"u{bits_of(wide) // 8}")), waves.active)

    return step


@family(rf"v_cvt(_scalef32)?(_pk)?_{_WIDE}_{_NARROW}")
def _widen(d: Decoding, scaled: str | None, pair: str | None, wide: str, narrow: str) -> Step:
    destination, source, *scale = d.expect(2 + bool(scaled))
    count, chosen = 2 if pair else 1, d.bits("op_sel")
    if count == 1 and wide != "f32":  # the last bit of op_sel picks the destination's half
        destination = replace(destination, half=destination.half or chosen[1 + bool(scaled)])
    if count == 1 and not scaled:
        if chosen[0] or (wide == "f32" and chosen[1]):
            raise Unsupported(f"op_sel on the source of {d.name} is not modelled")
        chosen = [0, 0]
    position = 0 if source.half is not None else chosen[0] + 2 * chosen[1] + d.number("byte_sel")
    whole, shift = part(raw(source), d, "src0_sel") if d.sdwa else raw(source), position * count * _width(narrow)
    read_scale = _exponent_scale(scale[0] if scaled else None)
    return _widening(destination, lambda waves: whole(waves)[None] >> shift, read_scale, narrow, wide, count)


@family(rf"v_cvt_scale_pk8_{_WIDE}_{_NARROW}")
def _widen_eight(d: Decoding, wide: str, narrow: str) -> Step:
    """Both halves of the wave take their e8m0 scales from lanes 0 to 15; for fp4, the upper half takes byte 1."""
    destination, source, scales = d.expect(3)
    if selector := d.number("scale_sel"):
        raise Unsupported(f"scale_sel:{selector} is not modelled, as public sources disagree on its bits")
    lane, read_scales = np.arange(d.target.lanes), raw(scales)
    shift = 8 * (lane // 16) * (narrow == "fp4")

    def scale(waves: Waves) -> Array:
        codes = np.broadcast_to(read_scales(waves), waves.shape)[:, lane % 16] >> shift & 0xFF
        return np.asarray(E8M0[codes[:, :, None]])

    return _widening(destination, words(source, _width(narrow) // 4), scale, narrow, wide, 8)
