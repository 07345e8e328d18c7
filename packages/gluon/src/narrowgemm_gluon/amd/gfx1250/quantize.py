"""The MX quantizer of gfx1250. TDM moves whole tiles through LDS, where each lane can take whole blocks."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.gfx1250 import buffer_load, tdm

from ..mx_encoding import encode_blocks, locate, store_plain_scales, store_scales

_WIDTH = gl.constexpr(8)  # blocks in a tile: 128 bytes of fp4


@gluon.constexpr_function
def _padded(rows: int, columns: int, element_bits: int) -> gl.PaddedSharedLayout:
    """With 16 bytes of padding, the 16 rows that are accessed at once fall in different banks."""
    return gl.PaddedSharedLayout.with_identity_for([[columns, 128 // element_bits]], [rows, columns], [1, 0])


@gluon.jit(do_not_specialize=["rows", "scale_matrix", "scale_column"])
def quantize_mx(
    x: gl.tensor, x_strides: gl.tuple, data: gl.tensor, data_strides: gl.tuple, scale: gl.tensor,
    scale_matrix: gl.tensor, scale_row: gl.tensor, scale_column: gl.tensor, rows: gl.tensor, blocks: gl.tensor,
    FORMAT: gl.constexpr, CLIPS: gl.constexpr, TILED: gl.constexpr, ROWS: gl.constexpr, BLOCKS: gl.constexpr,
) -> None:  # fmt: skip
    """A workgroup takes `BLOCKS` of `ROWS` rows, encoding one tile while the next arrives and the last leaves.

    The inner bound of a TDM load is reported not to limit its addresses, so a ragged tile comes by ordinary loads.
    """
    TYPE: gl.constexpr = x.dtype.element_ty
    WORDS: gl.constexpr = TYPE.primitive_bitwidth  # in a block
    BYTES: gl.constexpr = 32 // FORMAT.per_byte
    INPUT: gl.constexpr = _padded(ROWS, _WIDTH * WORDS, 32)
    OUTPUT: gl.constexpr = _padded(ROWS, _WIDTH * BYTES, 8)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, WORDS], [16, 2], [1, gl.num_warps()], [0, 1])
    matrix, top, left = locate(ROWS, BLOCKS)
    rows, blocks = gl.maximum(rows - top, 0).to(gl.int32), gl.minimum(blocks - left, BLOCKS)
    words = (x + matrix * x_strides[0] + top * x_strides[1] + left * 32).to(gl.pointer_type(gl.uint32))
    data += matrix * data_strides[0] + top * data_strides[1] + left * BYTES
    scale += matrix * scale_matrix
    pitch = x_strides[1] // (128 // WORDS) * 4
    source = tdm.make_tensor_descriptor(words, (rows, blocks * WORDS), (pitch, 1), (ROWS, _WIDTH * WORDS), INPUT)
    sink = tdm.make_tensor_descriptor(
        data, (rows, blocks * BYTES), (data_strides[1], 1), (ROWS, _WIDTH * BYTES), OUTPUT
    )
    inputs = gl.allocate_shared_memory(gl.uint32, [2, ROWS, _WIDTH * WORDS], INPUT)
    outputs = gl.allocate_shared_memory(gl.uint8, [2, ROWS, _WIDTH * BYTES], OUTPUT)

    tdm.async_load(source, [0, 0], inputs.index(0), blocks >= _WIDTH)
    tdm.async_load(source, [0, _WIDTH * WORDS], inputs.index(1), blocks >= 2 * _WIDTH)
    tdm.async_wait(1)
    for first in range(0, blocks, _WIDTH):
        turn = first // _WIDTH & 1
        if first + _WIDTH <= blocks:
            tile = inputs.index(turn).load(LAYOUT)
        else:
            line = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
            word = first * WORDS + gl.arange(0, _WIDTH * WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
            tile = buffer_load(words, line * pitch + word, (line < rows) & (word < blocks * WORDS))
        tdm.async_load(source, [0, (first + 2 * _WIDTH) * WORDS], inputs.index(turn), first + 3 * _WIDTH <= blocks)
        codes, scale_codes = encode_blocks(tile.reshape(ROWS, _WIDTH, WORDS), TYPE, FORMAT, CLIPS)
        outputs.index(turn).store(codes.reshape(ROWS, _WIDTH * BYTES))
        tdm.async_store(sink, [0, first * BYTES], outputs.index(turn))

        row = gl.arange(0, ROWS, gl.SliceLayout(1, scale_codes.type.layout))[:, None]
        block = first + gl.arange(0, _WIDTH, gl.SliceLayout(0, scale_codes.type.layout))[None, :]
        real = (row < rows) & (block < blocks)
        if TILED:
            row += (top % 32).to(gl.int32)
            origin = scale + top // 32 * 32 * scale_row + left * 32
            store_scales(origin, block // 4 * 128 + row * 4 + block % 4, scale_codes, real, block // 4 * 4 < blocks)
        else:
            store_plain_scales(scale + top * scale_row, (scale_row, scale_column), left, row, block, scale_codes, real)
        tdm.async_wait(2)  # a wave's transfers finish in order, so only this turn's two are left
    tdm.async_wait(0)
