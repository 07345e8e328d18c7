"""The MX quantizer of gfx950. A lane takes 32 bytes of a block, so two loads of a wave cover whole cache lines."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import buffer_load, buffer_store

from ..mx_encoding import encode_blocks, locate, store_plain_scales, store_scales


@gluon.jit(do_not_specialize=["rows", "scale_matrix", "scale_column"])
def quantize_mx(
    x: gl.tensor, x_strides: gl.tuple, data: gl.tensor, data_strides: gl.tuple, scale: gl.tensor,
    scale_matrix: gl.tensor, scale_row: gl.tensor, scale_column: gl.tensor, rows: gl.tensor, blocks: gl.tensor,
    FORMAT: gl.constexpr, CLIPS: gl.constexpr, TILED: gl.constexpr, ROWS: gl.constexpr, BLOCKS: gl.constexpr,
) -> None:  # fmt: skip
    gl.static_assert(BLOCKS == 8)  # the width of a tile of scales
    WORDS: gl.constexpr = x.dtype.element_ty.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 8], [64 // WORDS, 8, WORDS // 8], [gl.num_warps(), 1, 1], [2, 1, 0])
    matrix, top, left = locate(ROWS, BLOCKS)
    rows, blocks = (rows - top).to(gl.int32), blocks - left
    origin = (x + matrix * x_strides[0] + top * x_strides[1] + left * 32).to(gl.pointer_type(gl.uint32))
    offsets, inside = _places(x_strides[1] // (128 // WORDS) * 4, rows, blocks, ROWS, WORDS, LAYOUT)
    codes, scale_codes = encode_blocks(buffer_load(origin, offsets, inside), x.dtype.element_ty, FORMAT, CLIPS)

    BYTES: gl.constexpr = 32 // FORMAT.per_byte
    origin = data + matrix * data_strides[0] + top * data_strides[1] + left * BYTES
    offsets, inside = _places(data_strides[1], rows, blocks, ROWS, BYTES, codes.type.layout)
    buffer_store(codes, origin, offsets, inside)

    row = gl.arange(0, ROWS, gl.SliceLayout(1, scale_codes.type.layout))[:, None]
    block = gl.arange(0, BLOCKS, gl.SliceLayout(0, scale_codes.type.layout))[None, :]
    real, origin = (row < rows) & (block < blocks), scale + matrix * scale_matrix
    if TILED:
        row += (top % 32).to(gl.int32)
        origin += top // 32 * 32 * scale_row + left * 32
        store_scales(origin, block % 4 * 64 + row % 16 * 4 + block // 4 * 2 + row // 16, scale_codes, real, None)
    else:
        store_plain_scales(origin + top * scale_row, (scale_row, scale_column), left, row, block, scale_codes, real)


@gluon.jit
def _places(
    row_stride: gl.tensor,
    rows: gl.tensor,
    blocks: gl.tensor,
    ROWS: gl.constexpr,
    WIDTH: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tuple:
    """The offsets of [ROWS, 8 blocks, WIDTH] from their origin, and which of them exist."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    block = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    return row * row_stride + block * WIDTH + column, (row < rows) & (block < blocks)
