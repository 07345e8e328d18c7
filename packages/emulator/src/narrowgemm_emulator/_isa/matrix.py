"""MFMA and WMMA. Each instruction's sum is taken in float64 and rounded once."""

from collections.abc import Callable

import numpy as np

from .._errors import Unsupported, Violation
from .._machine.arrays import Array, first
from .._machine.program import Step
from .._machine.state import Waves
from .numbers import BYTE_VALUES, DTYPES, E8M0, byte_values, encode, lane_bytes
from .operands import Decoding, Reader, family, words, words_writer
from .syntax import Operand

CHUNK_BYTES = 16
_BITS = {"fp4": 4, "fp8": 8, "bf8": 8, "i8": 8, "u8": 8, "f16": 16, "bf16": 16, "f32": 32, "f64": 64}
_FORMAT_CODES = {"0": "fp8", "1": "bf8", "4": "fp4"}
_FORMAT_NAMES = {"MATRIX_FMT_FP8": "fp8", "MATRIX_FMT_BF8": "bf8", "MATRIX_FMT_FP4": "fp4"}


def operand_rows(data: Array, rows: int) -> Array:
    """[wave, lane, byte] to [wave, row, byte of K].

    Lane l holds row l % rows. The lanes of a row take turns along K, a chunk each.
    """
    waves, lanes, size = data.shape
    chunk = min(size, CHUNK_BYTES)
    chunks = data.view(f"V{chunk}").reshape(waves, lanes // rows, rows, size // chunk)
    return np.ascontiguousarray(chunks.transpose(0, 2, 3, 1)).reshape(waves, rows, -1).view(np.uint8)


def result_registers(product: Array, lanes: int) -> Array:
    """[wave, row, column] to [register, wave, lane].

    Lane l holds column l % columns. The lanes of a column take turns down the rows: 4 each in MFMA, 8 in WMMA.
    """
    waves, rows, columns = product.shape
    turn = 4 if lanes == 64 else 8
    blocks = product.reshape(waves, -1, lanes // columns, turn, columns)
    return blocks.transpose(1, 3, 0, 2, 4).reshape(rows * columns // lanes, waves, lanes)


def mfma_scales(lanes: Array, rows: int, byte: int) -> Array:
    """[wave, lane] to [wave, row, block]. The g-th lane of a row scales block g, whichever elements it holds."""
    return (lanes >> 8 * byte & 0xFF).reshape(len(lanes), -1, rows).transpose(0, 2, 1)


def wmma_scales(data: Array, rows: int, half: int) -> Array:
    """[wave, lane, byte] to [wave, row, block]. One lane holds all of a row's scales."""
    return data[:, 16 * half : 16 * half + rows]


def _matrix(d: Decoding, operand: Operand, kind: str, rows: int, depth: int) -> Reader:
    """[wave, row, k] in float64. A 32-row WMMA operand is two of 16 rows, one after the other."""
    count = rows * depth * _BITS[kind] // 32 // d.target.lanes
    read, parts = words(operand, count), 2 if (rows, d.target.lanes) == (32, 32) else 1

    def matrix(waves: Waves) -> Array:
        registers = np.broadcast_to(read(waves), (count, *waves.shape))
        data = np.concatenate([operand_rows(lane_bytes(part), rows // parts) for part in np.split(registers, parts)], 1)
        return byte_values(data, kind) if kind in BYTE_VALUES else data.view(DTYPES[kind]).astype(np.float64)

    return matrix


def _scaled(matrix: Reader, codes: Reader, values: Array = E8M0) -> Reader:
    def scaled(waves: Waves) -> Array:
        elements, scales = matrix(waves), values[codes(waves)]
        blocks = elements.reshape(*scales.shape, -1)
        blocks *= scales[..., None]
        return elements

    return scaled


def _multiply(d: Decoding, a: Reader, b: Reader, result: str, size: int, adjust: Callable[[Array], Array]) -> Step:
    count, wmma = size // d.target.lanes, not d.target.gfx950
    addend, write = words(d.operands[3], count), words_writer(d.operands[0], count)
    saturate = result == "i32" and wmma and d.flag("clamp")

    def step(waves: Waves) -> None:
        if wmma and waves.active is not None:  # MFMA ignores EXEC
            raise Violation("unsettled", "runs WMMA with inactive lanes", int(waves.ids[first(~waves.active)]))
        total = result_registers(a(waves) @ b(waves).transpose(0, 2, 1), waves.shape[1])
        total += adjust(addend(waves).view(DTYPES[result]))
        if result == "i32":
            total = (np.clip(total, -(2**31), 2**31 - 1) if saturate else total).astype(np.int64)
        write(waves, encode(total, result), None)

    return step


def _scale_words(operand: Operand, count: int) -> Reader:
    if operand.file == "constant":
        raise Unsupported(f"public sources disagree on what the constant {operand.text} means as a scale")
    read = words(operand, count)
    return lambda waves: np.broadcast_to(read(waves), (count, *waves.shape))


@family(r"v_mfma(_scale)?_(f32|i32)_(16|32)x\3x(\d+)_?(f8f6f4|f32|f16|bf16|i8|[fb][pf]8_[fb][pf]8)")
def _mfma(d: Decoding, scaled: str | None, result: str, side: str, depth: str, formats: str) -> Step:
    operands, rows = d.expect(6 if scaled else 4), int(side)
    kinds = (formats.split("_") * 2)[:2]
    if formats == "f8f6f4":
        kinds = [_FORMAT_CODES[d.word(name, *_FORMAT_CODES)] for name in ("cbsz", "blgp")]
    matrices = [_matrix(d, operand, kind, rows, int(depth)) for operand, kind in zip(operands[1:3], kinds, strict=True)]
    if scaled:

        def codes(operand: Operand, byte: int) -> Reader:
            read = _scale_words(operand, 1)
            return lambda waves: mfma_scales(read(waves)[0], rows, byte)

        choices = zip(matrices, operands[4:], d.bits("op_sel"), d.bits("op_sel_hi"), strict=False)
        matrices = [_scaled(matrix, codes(operand, low + 2 * high)) for matrix, operand, low, high in choices]
    return _multiply(d, matrices[0], matrices[1], result, rows * rows, lambda addend: addend)


@family(r"v_wmma(_scale|_scale16)?_(f32|i32)_(16|32)x16x(\d+)_(f8f6f4|f4|f32|f16|bf16|iu8|[fb][pf]8_[fb][pf]8)")
def _wmma(d: Decoding, scaled: str | None, result: str, side: str, depth: str, formats: str) -> Step:
    operands, low, high = d.expect(6 if scaled else 4), d.bits("neg_lo"), d.bits("neg_hi")
    d.ignore("matrix_a_reuse", "matrix_b_reuse")
    kinds = (formats.replace("f4", "fp4").split("_") * 2)[:2]
    if formats == "f8f6f4":
        kinds = [_FORMAT_NAMES[d.word(f"matrix_{name}_fmt", *_FORMAT_NAMES)] for name in "ab"]
    if formats == "iu8":
        kinds, low = ["i8" if signed else "u8" for signed in low[:2]], [0, 0, low[2]]
    if any(low[:2] + high[:2]):
        raise Unsupported(f"negating a matrix of {d.name} is not modelled")

    def matrix(index: int, name: str, rows: int) -> Reader:
        plain = _matrix(d, operands[1 + index], kinds[index], rows, int(depth))
        if not scaled:
            return plain
        halves = ("MATRIX_SCALE_ROW0", "MATRIX_SCALE_ROW1")[: 32 // rows]
        half, source = halves.index(d.word(f"matrix_{name}_scale", *halves)), operands[4 + index]
        read = _scale_words(source, 2 if scaled == "_scale16" else 1)
        e4m3 = d.word(f"matrix_{name}_scale_fmt", "MATRIX_SCALE_FMT_E8", "MATRIX_SCALE_FMT_E4M3").endswith("E4M3")

        def codes(waves: Waves) -> Array:
            data = lane_bytes(read(waves))
            if source.file != "v":
                differing = (data != data[:, :, :1]).any(axis=2)
                waves.forbid(differing, "unsettled", "takes scales from a scalar whose bytes differ")
            return wmma_scales(data, rows, half)

        return _scaled(plain, codes, BYTE_VALUES["fp8"][:, 0] if e4m3 else E8M0)

    def adjust(addend: Array) -> Array:
        magnitude = np.abs(addend) if high[2] else addend
        return -magnitude if low[2] else magnitude

    return _multiply(d, matrix(0, "a", int(side)), matrix(1, "b", 16), result, int(side) * 16, adjust)
