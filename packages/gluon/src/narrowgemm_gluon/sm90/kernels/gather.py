"""Loading the tokens through an index. Hopper's TMA cannot gather, so the producer's threads copy 16 bytes each.

Eight threads cover 128 bytes of one row, and write them in the swizzle that TMA would.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..ptx.warp import LANES, thread
from .scheduler import Tile

_PIECE = gl.constexpr(16)  # bytes
_ROW = gl.constexpr(128)
_PIECES = gl.constexpr(8)

# Bytes past the row's end become zeros. A token past the tile's limit is not copied: it feeds no stored output.
_COPY = gl.constexpr("""{
    .reg .pred exists, past; .reg .b64 source;
    setp.ge.s32 exists, $1, 0;
    setp.eq.b32 past, $5, 0;
    mad.wide.u32 source, $1, $2, $3;
    @exists cp.async.cg.shared.global [$4], [source], 16, past;
} // $0""")


class Gather(NamedTuple):
    """Token i of the product takes row `rows[i]` of `data`. A row's `pitch` and `size` count bytes, in sixteens."""

    rows: gl.tensor
    data: gl.tensor
    pitch: gl.tensor
    size: gl.tensor


@gluon.jit
def source_rows(gather: Gather, tile: Tile, COLUMNS: gl.constexpr) -> gl.tuple:
    """The rows that this thread copies from, or -1, for a tile whose columns are the tokens."""
    AT_ONCE: gl.constexpr = LANES * gl.num_warps() // _PIECES
    first = tile.column + thread() // _PIECES
    rows: gl.tuple = ()
    for i in gl.static_range(COLUMNS // AT_ONCE):
        rows += (gl.load(gather.rows + first + i * AT_ONCE, first + i * AT_ONCE < tile.column_limit, -1),)
    return rows


@gluon.jit
def copy_rows(gather: Gather, rows: gl.tuple, start: gl.tensor, to: gl.tensor) -> None:
    """Start copying 128 bytes of each row, from byte `start` on, to the atoms at the shared address `to`."""
    AT_ONCE: gl.constexpr = LANES * gl.num_warps() // _PIECES
    row, piece = thread() // _PIECES, thread() % _PIECES
    start += piece * _PIECE
    inside = (start < gather.size).to(gl.int32)
    source = (gather.data + start * inside).to(gl.int64)
    swizzled = row * _ROW + (piece ^ row % _PIECES) * _PIECE
    for i in gl.static_range(len(rows)):
        at = to + (swizzled ^ i * AT_ONCE % _PIECES * _PIECE) + i * AT_ONCE * _ROW
        gl.inline_asm_elementwise(
            _COPY, "=r,r,r,l,r,r,~{memory}", [rows[i], gather.pitch, source, at, inside], gl.int32, False, 1
        )
