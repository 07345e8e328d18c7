"""MXFP4 activations at fp8's rate: a pass before the GEMM, and one after it.

An e2m1 value times its block's scale is exact in e5m2, under one factor for the row, if the row's scales lie within
2^26 of one another. `narrow_rows` writes those. It gives any wider row a factor of 0, and `recompute_wide_rows` then
computes that row's outputs again in bf16, which holds every value. With no such row it only reads the factors.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from narrowgemm_triton.device.elements import decode, unpack_nibbles
from narrowgemm_triton.device.epilogue import activate

from .. import weight_layouts
from .scales import Strided

_BLOCK = tl.constexpr(32)
_NAN = tl.constexpr(255)
_TOP = tl.constexpr(13)  # 6 * 2^13 is the greatest product that e5m2 holds, and 0.5 * 2^-13 its least normal number
_BLOCKS_AT_ONCE = tl.constexpr(128)
_ROWS = tl.constexpr(weight_layouts.STRIP_ROWS)  # of both operands, in a recomputed tile
_PACKED_K = tl.constexpr(weight_layouts.PACKED_K)
_TILES_AT_ONCE = tl.constexpr(64)


class Tensors(NamedTuple):
    """Those of the whole GEMM. A row of the weight's `words` is a strip, and `offsets` has its scale bytes."""

    data: Strided
    scales: Strided
    words: Strided
    offsets: Strided
    bias: Strided | tuple[()]
    out: Strided


@triton.jit
def _load_scales(scales: Strided, matrix: tl.tensor, rows: tl.tensor, blocks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    offsets = matrix * scales.matrix_stride + rows * scales.row_stride + blocks.to(tl.int64) * scales.group_stride
    return tl.load(scales.pointer + offsets, mask, 0).to(tl.int32)


@triton.jit(do_not_specialize=["M"])
def narrow_rows(
    data: Strided, scales: Strided, out: tl.tensor, factors: tl.tensor, M: tl.tensor, K: tl.tensor, pitch: tl.tensor
) -> None:
    """One program for each row, into dense rows of `pitch` e5m2 elements. The last axis of `data` counts bytes."""
    gdc_launch_dependents()  # the GEMM that follows waits for this kernel, so it may start even before this one may
    index = tl.program_id(0).to(tl.int64)
    matrix, row, blocks = index // M, index % M, tl.arange(0, _BLOCKS_AT_ONCE)
    source = data.pointer + matrix * data.matrix_stride + row * data.row_stride
    gdc_wait()
    greatest = tl.full([_BLOCKS_AT_ONCE], _TOP + 1, tl.int32)  # which keeps the factor a normal float32
    for first in range(0, tl.cdiv(K, _BLOCK), _BLOCKS_AT_ONCE):
        greatest = tl.maximum(
            greatest, _load_scales(scales, matrix, row, first + blocks, (first + blocks) * _BLOCK < K)
        )
    top = tl.max(greatest)

    # A thread takes runs of 16 elements, which are one store each.
    runs = tl.arange(0, 2 * _BLOCKS_AT_ONCE)[:, None]
    lost = tl.zeros([2 * _BLOCKS_AT_ONCE, 1], tl.int32)
    for first in range(0, K, _BLOCKS_AT_ONCE * _BLOCK):
        starts = first + 16 * runs
        stored, elements = starts // 2 + tl.arange(0, 8)[None, :], starts + tl.arange(0, 16)[None, :]
        codes = tl.load(source + stored.to(tl.int64) * data.group_stride, stored < K // 2, 0)
        exponents = _load_scales(scales, matrix, row, starts // _BLOCK, starts < K) - (top - _TOP)
        lost |= tl.where(exponents < -_TOP, tl.max((codes & 0x77).to(tl.int32), 1, keep_dims=True), 0)
        multipliers = ((tl.maximum(exponents, -_TOP) + 127) << 23).to(tl.float32, bitcast=True)
        values = decode(unpack_nibbles(codes), "e2m1") * multipliers
        tl.store(out + index * pitch + elements, values.to(tl.float8e5), elements < pitch)
    fits = (tl.max(lost) == 0) & (top != _NAN)
    tl.store(factors + index, tl.where(fits, (top - _TOP) << 23, 0))


@triton.jit
def _weight_block(words: tl.tensor, offsets: tl.tensor, block: tl.tensor, padded_rows: tl.tensor) -> tl.tensor:
    """[row, 32] of a strip in layout MXFP4_FOR_FP8, without the rows' factors."""
    rows, k = tl.arange(0, _ROWS)[:, None], tl.arange(0, _BLOCK)[None, :]
    word = tl.load(words + ((block // 2 * _ROWS + rows) * 4 + k // 4 % 4) * 2 + block % 2)
    nibble = k // 16 * 4 + k % 4
    magnitudes, signs = word >> (4 * nibble) & 7, word >> (k % 4 * 8 + 7 - k // 16 * 4) & 1
    offset = tl.load(offsets + ((block // 4).to(tl.int64) * padded_rows + rows) * 4 + block % 4)
    scale = decode(tl.minimum(offset.to(tl.int32), 11) + (127 - 5), "e8m0")  # a block of zeros may have any offset
    return (decode(magnitudes | signs << 3, "e2m1") * scale).to(tl.bfloat16)


@triton.jit
def _activation_block(
    data: Strided,
    scales: Strided,
    matrix: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    block: tl.tensor,
    K: tl.tensor,
) -> tl.tensor:
    stored = block * (_BLOCK // 2) + tl.arange(0, _BLOCK // 2)[None, :]
    offsets = matrix * data.matrix_stride + rows * data.row_stride + stored.to(tl.int64) * data.group_stride
    codes = tl.load(data.pointer + offsets, wanted & (stored < K // 2), 0)
    scale = decode(_load_scales(scales, matrix, rows, block, wanted), "e8m0")
    return (decode(unpack_nibbles(codes), "e2m1") * scale).to(tl.bfloat16)


@triton.jit
def _wide_rows(
    factors: Strided, tiles: tl.tensor, offsets: tl.tensor, batch: tl.tensor, M: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For rows at `offsets` in those tiles of rows: their matrix, their index in it, and whether they are wide."""
    matrix, rows = (tiles // tl.cdiv(M, _ROWS)).to(tl.int64), (tiles % tl.cdiv(M, _ROWS) * _ROWS + offsets).to(tl.int64)
    factor = tl.load(factors.pointer + matrix * factors.matrix_stride + rows, (matrix < batch) & (rows < M), 1)
    return matrix, rows, factor == 0


@triton.jit
def _recompute_tile(
    tensors: Tensors, matrix: tl.tensor, rows: tl.tensor, wide: tl.tensor, strip: tl.tensor, N: tl.tensor, K: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """The outputs of those `rows` that are `wide`, against one strip of the weight."""
    data, scales, words, offsets, bias, out = tensors
    padded_rows, first = tl.cdiv(N, _ROWS) * _ROWS, strip.to(tl.int64) * _ROWS
    strip_words = words.pointer + matrix * words.matrix_stride + strip.to(tl.int64) * words.row_stride
    strip_offsets = offsets.pointer + matrix * offsets.matrix_stride + 4 * first
    y = tl.zeros([_ROWS, _ROWS], tl.float32)
    for block in range(tl.cdiv(K, _BLOCK)):
        a = _activation_block(data, scales, matrix, rows, wide, block, K)
        y = tl.dot(a, _weight_block(strip_words, strip_offsets, block, padded_rows).T, y)
    row_factors = strip_offsets + 4 * tl.cdiv(K, _PACKED_K).to(tl.int64) * padded_rows
    y *= tl.load(row_factors.to(tl.pointer_type(tl.float32)) + tl.arange(0, _ROWS)[None, :])
    columns = first + tl.arange(0, _ROWS)[None, :]
    if len(bias) != 0:
        y += tl.load(bias.pointer + matrix * bias.matrix_stride + columns * bias.row_stride, columns < N, 0).to(y.dtype)
    outputs = out.pointer + matrix * out.matrix_stride + rows * out.row_stride + columns * out.group_stride
    tl.store(outputs, activate(y, ACTIVATION), wide & (columns < N))


@triton.jit(do_not_specialize=["batch", "M", "N", "K"])
def recompute_wide_rows(
    tensors: Tensors, factors: Strided, batch: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Every program reads every factor, and takes its share of the strips for each tile of rows with a wide one."""
    gdc_launch_dependents()
    gdc_wait()
    strips, programs = tl.cdiv(N, _ROWS), tl.num_programs(0)
    for first in range(0, batch * tl.cdiv(M, _ROWS), _TILES_AT_ONCE):
        tiles = first + tl.arange(0, _TILES_AT_ONCE)[:, None]
        if tl.max(_wide_rows(factors, tiles, tl.arange(0, _ROWS)[None, :], batch, M)[2].to(tl.int32)) > 0:
            for tile in range(first, first + _TILES_AT_ONCE):
                matrix, rows, wide = _wide_rows(factors, tile, tl.arange(0, _ROWS)[:, None], batch, M)
                start = (tl.program_id(0) + tile % programs * (strips % programs)) % programs
                for strip in range(start, tl.where(tl.max(wide.to(tl.int32)) > 0, strips, 0), programs):
                    _recompute_tile(tensors, matrix, rows, wide, strip, N, K, ACTIVATION)
