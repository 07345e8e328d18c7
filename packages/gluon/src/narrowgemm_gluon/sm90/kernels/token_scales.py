"""Tokens' float32 scales, which the producer copies into shared memory for the consumers.

A consumer thread meets a quarter of a tile's tokens. It has no registers in which to load their scales ahead, and a
load where it needs them would leave wgmma idle. So they lie in slots of the pipeline's spare bytes: group scales in
the slot of their stage, and a tile's row scales in the slot of its message.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..ptx.fragments import CHUNK, column_indices
from ..ptx.pipeline import Pipeline, PipelineState, spare_address
from ..ptx.warp import LANES, thread
from .scales import ColumnCodes, Strided, addresses
from .scheduler import Tile

_COPY_SCALE = gl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $3, 0;
    @wanted cp.async.ca.shared.global [$1], [$2], 4;
} // $0""")


@gluon.jit
def _slot(pipeline: Pipeline, slot: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return spare_address(pipeline) + slot * (4 * COLUMNS)


@gluon.jit
def message_slot(pipeline: Pipeline, message: gl.tensor) -> gl.tensor:
    """The producer is at most a tile for each stage, and one more, ahead of a consumer's epilogue."""
    return message % (pipeline.stages + 2)


@gluon.jit
def scale_rows(scales: Strided, tile: Tile, TRAITS: gl.constexpr) -> gl.tuple:
    """Where the scales start of the tokens that this producer thread serves. Past the limit it repeats the last."""
    THREADS: gl.constexpr = LANES * gl.num_warps()
    rows: gl.tuple = ()
    for i in gl.static_range((TRAITS.width + THREADS - 1) // THREADS):
        token = gl.minimum(tile.column + i * THREADS + thread(), tile.column_limit - 1)
        rows += (addresses(scales, tile.matrix, gl.to_tensor(0), token, TRAITS.columns.block),)
    return rows


@gluon.jit
def copy_scales(
    pipeline: Pipeline, slot: gl.tensor, scales: Strided, rows: gl.tuple, group: gl.tensor, tile: Tile,
    TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Start copying one group's scales. What a slot holds past the tile's limit feeds no stored output."""
    tokens = gl.minimum(tile.column_limit - tile.column, TRAITS.width)
    for i in gl.static_range(len(rows)):
        token = i * LANES * gl.num_warps() + thread()
        source = rows[i] + gl.to_tensor(group).to(gl.int64) * scales.group_stride
        arguments = [_slot(pipeline, slot, TRAITS.width) + 4 * token, source, (token < tokens).to(gl.int32)]
        gl.inline_asm_elementwise(_COPY_SCALE, "=r,r,l,r,~{memory}", arguments, gl.int32, False, 1)


@gluon.jit
def read_scales(
    pipeline: Pipeline, slot: gl.tensor, like: gl.tensor, start: gl.tensor, COLUMNS: gl.constexpr
) -> gl.tensor:
    """The bits for a piece of the accumulator from the constant column `start` on. A thread's columns come in pairs."""
    arguments = [_slot(pipeline, slot, COLUMNS) + 4 * column_indices(like), 4 * start]
    PROGRAM: gl.constexpr = "ld.shared.v2.b32 {$0, $1}, [$2 + $4];"
    return gl.inline_asm_elementwise(PROGRAM, "=r,=r,r,r,n,n,~{memory}", arguments, gl.int32, False, 2)


@gluon.jit
def read_token_scales(pipeline: Pipeline, state: PipelineState, accumulator: gl.tuple) -> ColumnCodes:
    """The group scales of a full stage, for each chunk of an accumulator."""
    codes: gl.tuple = ()
    for i in gl.static_range(len(accumulator)):
        codes += (read_scales(pipeline, state.stage, accumulator[0], i * CHUNK, len(accumulator) * CHUNK),)
    return ColumnCodes(gl.to_tensor(0), codes)
