"""Operand A on its way to wgmma: into the L2, by TMA into shared memory, and from there into registers.

Matrices follow one another in one descriptor. Rows past a matrix's end only feed outputs that are not stored.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from .. import weight_layouts
from ..ptx.compat import reinterpret, tma_load
from ..ptx.fragments import CHUNK, K_TILE, WARPGROUP_ROWS, chunks_of, operand_layout, stacked, unswizzled
from ..ptx.pdl import prefetch_lines, prefetch_rows
from .dequant import WORD_K, dequantize_word, upcast_bytes
from .scales import DequantCodes, Scales
from .scheduler import Tile

_STRIP_ROWS = gl.constexpr(weight_layouts.STRIP_ROWS)
_STRIP_K_TILE_BYTES = gl.constexpr(weight_layouts.STRIP_ROWS * K_TILE.value // 2)

# [half of a K tile, row, word]: a thread has rows r and r + 8 of its warp's 16, and two words of each.
_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 0, 1], [0, 8, 0], [1, 0, 0]],
        lane_bases=[[0, 0, 2], [0, 0, 4], [0, 1, 0], [0, 2, 0], [0, 4, 0]],
        warp_bases=[[0, 16, 0], [0, 32, 0]],
        block_bases=[],
        shape=[2, 64, 8],
    )
)


class OperandA(NamedTuple):
    """A in global memory. `matrix_rows` counts the rows or strips from one matrix to the next.

    `other` is a packed weight's block scales, or in prefill a plain operand's ragged last tile, or `tiles` again.
    """

    tiles: tma.tensor_descriptor
    other: tma.tensor_descriptor
    matrix_rows: gl.tensor


class BuffersA(NamedTuple):
    """A's stages in shared memory. Without packed block scales, `scales` is `data` again."""

    data: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor


class PackedWords(NamedTuple):
    """A K tile of 64 rows in registers: [row, thread of the quad] for each 32 along K, and the rows' packed scales."""

    words: gl.tuple
    scales: gl.tuple


@gluon.jit
def operand_a(tiles: tma.tensor_descriptor, other: tma.tensor_descriptor, matrix_rows: gl.tensor) -> OperandA:
    """From a kernel's arguments."""
    return OperandA(tiles, tiles if other is None else other, matrix_rows)


@gluon.jit
def allocate_a(a: OperandA, STAGES: gl.constexpr, TRAITS: gl.constexpr) -> BuffersA:
    data = gl.allocate_shared_memory(a.tiles.dtype, [STAGES] + a.tiles.block_shape, a.tiles.layout)
    if TRAITS.packed_scales.count > 0:
        scales = gl.allocate_shared_memory(a.other.dtype, [STAGES] + a.other.block_shape, a.other.layout)
    else:
        scales = data
    return BuffersA(data, scales)


@gluon.jit
def load_a(
    a: OperandA, buffers: BuffersA, index: gl.tensor, full: gl.shared_memory_descriptor,
    tile: Tile, k_tile: gl.tensor, wanted: gl.tensor, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Start the loads of entry `index` of the buffers, from `k_tile` on. They arrive on the barrier `full`."""
    first = tile.matrix * a.matrix_rows
    if TRAITS.packed:
        tma_load(a.tiles, [first + tile.row // _STRIP_ROWS, 4 * k_tile, 0], full, buffers.data.index(index), wanted)
    else:
        tma_load(a.tiles, [first + tile.row, k_tile * K_TILE], full, buffers.data.index(index), wanted)
    if TRAITS.packed_scales.count > 0:
        matrix, line = gl.where(a.matrix_rows == 0, 0, tile.matrix), k_tile * TRAITS.packed_scales.count
        tma_load(a.other, [matrix, line, tile.row], full, buffers.scales.index(index), wanted)


@gluon.jit
def prefetch_a(
    data: gl.tensor, a: OperandA, scales: Scales, tile: Tile, first: gl.tensor, k_tiles: gl.tensor,
    ROWS: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Into the L2: `k_tiles` K tiles, from `first` on, of a tile's ROWS rows of A at `data`, and their scales."""
    matrix = tile.matrix.to(gl.int64)
    rows = gl.minimum(tile.row_limit - tile.row, ROWS)
    row_scales = scales.rows.pointer + matrix * scales.rows.matrix_stride
    SCALE_BYTES: gl.constexpr = row_scales.dtype.element_ty.primitive_bitwidth // 8
    if TRAITS.packed:
        pitch, start = 4 * a.tiles.strides[0], first * _STRIP_K_TILE_BYTES
        top = data + (matrix * a.matrix_rows + tile.row // _STRIP_ROWS) * pitch + start
        prefetch_rows(top, pitch, gl.cdiv(rows, _STRIP_ROWS), gl.minimum(k_tiles * _STRIP_K_TILE_BYTES, pitch - start))
    else:
        pitch, start = a.tiles.strides[0], first * K_TILE
        top = data + (matrix * a.matrix_rows + tile.row) * pitch + start
        prefetch_lines(top, pitch, rows, gl.minimum(k_tiles * K_TILE, a.tiles.shape[1] - start), ROWS)
    if TRAITS.packed_scales.count > 0:
        COUNT: gl.constexpr = TRAITS.packed_scales.count
        SIZE: gl.constexpr = TRAITS.packed_scales.size
        origin = gl.where(a.matrix_rows == 0, 0, matrix) * a.other.strides[0] + first * COUNT * a.other.strides[1]
        lines = gl.minimum(k_tiles * COUNT, a.other.shape[1] - first * COUNT)
        prefetch_rows(scales.packed + (origin + tile.row) * SIZE, a.other.strides[1] * SIZE, lines, rows * SIZE)
    elif (TRAITS.rows.place == "mainloop" or TRAITS.rounds_weights) and TRAITS.rows.block == 1:
        dense, stride = (scales.rows.group_stride == 1) & (k_tiles > 0), scales.rows.row_stride
        prefetch_rows(
            row_scales + tile.row.to(gl.int64) * stride, 0, dense.to(gl.int32), (rows - 1) * stride * SCALE_BYTES
        )


@gluon.jit
def _scale_entries(
    buffers: gl.shared_memory_descriptor,
    stage: gl.tensor,
    SLOT: gl.constexpr,
    ENTRY: gl.constexpr,
    TRAITS: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """One entry for each of a slot's rows. A stage is [K tile][entry][strip][row], with one K tile or one strip."""
    STRIPS: gl.constexpr = buffers.shape[3] // _STRIP_ROWS
    LINES: gl.constexpr = buffers.shape[2] * STRIPS
    LINE: gl.constexpr = (SLOT // STRIPS * TRAITS.packed_scales.count + ENTRY) * STRIPS + SLOT % STRIPS
    lines = reinterpret(buffers, buffers.dtype, [buffers.shape[0] * LINES, _STRIP_ROWS], unswizzled(1))
    return lines.index(stage * LINES + LINE)


@gluon.jit
def read_slot(buffers: BuffersA, stage: gl.tensor, SLOT: gl.constexpr, TRAITS: gl.constexpr) -> gl.tuple:
    """Start on a stage's slot of 64 rows by a K tile: its `PackedWords`, or for 8-bit elements just the stage."""
    if TRAITS.packed:
        SLOTS: gl.constexpr = buffers.data.shape[1] * buffers.data.shape[2] // 4
        ALL_SLOTS: gl.constexpr = buffers.data.shape[0] * SLOTS
        ENTRIES: gl.constexpr = TRAITS.packed_scales.count
        slot = stage * SLOTS + SLOT
        data = reinterpret(buffers.data, gl.int32, [ALL_SLOTS, 2, WARPGROUP_ROWS, 8], unswizzled(3))
        even, odd = gl.split(data.index(slot).load(_WORDS).reshape([2, WARPGROUP_ROWS, 4, 2]).permute([1, 2, 0, 3]))
        word0, word2 = gl.split(even)
        word1, word3 = gl.split(odd)
        scales: gl.tuple = ()
        for i in gl.static_range(ENTRIES):
            scales += (
                _scale_entries(buffers.scales, stage, SLOT, i, TRAITS).load(gl.SliceLayout(1, word0.type.layout)),
            )
        held: gl.tuple = PackedWords((word0, word1, word2, word3), scales)
    else:
        held = stage
    return held


@gluon.jit
def _as_elements(registers: gl.tuple, b: gl.shared_memory_descriptor, TRAITS: gl.constexpr) -> gl.tensor:
    """Dequantized words, as an operand. They become elements only now: Triton would otherwise split and repack them."""
    BYTES: gl.constexpr = TRAITS.b_bytes
    WORDS: gl.constexpr = len(registers)
    by_word = [stacked(some) for some in registers]
    words = stacked(by_word)
    repeated = gl.join(words, words)
    if BYTES == 1:
        repeated = gl.join(repeated, repeated)
    repeated = repeated.reshape([WARPGROUP_ROWS, 4, 2 * BYTES, WORDS, 4 // BYTES]).permute([0, 3, 2, 1, 4])
    LAYOUT: gl.constexpr = operand_layout(b.shape[0], BYTES)
    repeated = gl.convert_layout(repeated.reshape([WARPGROUP_ROWS, WORDS * WORD_K]), LAYOUT, assert_trivial=True)
    if BYTES == 1:
        bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [repeated], gl.uint8, True, 4)
        elements = bits.to(gl.float8e4nv, bitcast=True)
    else:
        bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [repeated], gl.uint16, True, 2)
        elements = bits.to(b.dtype, bitcast=True)
    return elements


@gluon.jit
def decode_operand(
    buffers: BuffersA, held: gl.tuple, SLOT: gl.constexpr, codes: DequantCodes, FIRST: gl.constexpr,
    b: gl.shared_memory_descriptor, TRAITS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Of what `read_slot` began, the elements from FIRST on that meet `b`, for Gluon's wgmma.

    `codes` are from `dequant_codes_at`. In decode, a stage's slots follow one another along K.
    """
    if TRAITS.packed:
        registers: gl.tuple = ()
        for word in gl.static_range(FIRST // WORD_K, (FIRST + b.shape[1]) // WORD_K):
            registers += (dequantize_word(held.words, held.scales, codes, word, TRAITS),)
        a = _as_elements(registers, b, TRAITS)
    elif TRAITS.a_is_direct:
        a = buffers.data.index(held).slice(SLOT * K_TILE, K_TILE, 1)
    else:
        a = upcast_bytes(buffers.data.index(held).slice(SLOT * K_TILE, K_TILE, 1), codes.scales, b.shape[0], TRAITS)
    return a


@gluon.jit
def prefill_operand(
    buffers: BuffersA, held: gl.tuple, SLOT: gl.constexpr, codes: DequantCodes,
    FIRST: gl.constexpr, DEPTH: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """DEPTH elements along K of what `read_slot` began, as chunks for `wgmma.start`. Each warpgroup has a slot.

    A main loop that loads no scales has `codes` of `()`.
    """
    chunks: gl.tuple = ()
    if TRAITS.packed:
        for word in gl.static_range(FIRST // WORD_K, (FIRST + DEPTH) // WORD_K):
            registers = dequantize_word(held.words, held.scales, codes, word, TRAITS)
            for i in gl.static_range(len(registers) // 2):
                pair = gl.join(registers[2 * i], registers[2 * i + 1])
                chunks += chunks_of(pair.reshape([WARPGROUP_ROWS, CHUNK]), TRAITS)
    else:
        tile = buffers.data.index(held).slice(SLOT * WARPGROUP_ROWS, WARPGROUP_ROWS)
        scales = codes.scales if len(codes) > 0 else ()
        upcast = upcast_bytes(tile if DEPTH == K_TILE else tile.slice(FIRST, DEPTH, 1), scales, CHUNK, TRAITS)
        chunks = chunks_of(upcast.to(gl.uint16, bitcast=True), TRAITS)
    return chunks
