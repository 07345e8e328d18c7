"""A launch that tiles plain MX scales of A, for callers who did not quantize straight into the GEMM's layout."""

import math

import flydsl.expr as fx

from narrowgemm_formats import Tiling

from ..variants import HELPER_THREADS, SCALE_ROWS
from .memory import Matrix, masked
from .tracing import Value, struct


@struct
class Scales:
    """The plain scales' sizes and strides, and the bytes in a row of tiles of the dense result."""

    rows: fx.Uint32
    columns: fx.Uint32
    batch_stride: fx.Uint64
    row_stride: fx.Uint32
    column_stride: fx.Uint32
    tiled_batch_stride: fx.Uint64
    tiled_width: fx.Uint32


def _source(tiling: Tiling, byte: Value) -> tuple[Value, Value]:
    """The row and column of a byte in a row of tiles."""
    radices, split = (*tiling.rows, *tiling.columns), len(tiling.rows)
    place = [0, byte // math.prod(radices) * tiling.tile[1]]
    for axis in reversed(tiling.order):
        byte, digit = divmod(byte, radices[axis])
        place[axis >= split] += digit * math.prod(radices[axis + 1 : None if axis >= split else split])
    return place[0], place[1]


def shuffle(tiling: Tiling, plain: Value, tiled: Value, shape: Scales) -> None:
    """The grid is (rows of tiles, runs of words, batch). Padding becomes 0."""
    block, run, batch = map(fx.Uint32, fx.block_idx)
    first = 4 * (run * HELPER_THREADS + fx.Uint32(fx.thread_idx.x))
    span = (shape.columns - 1) * shape.column_stride + 1
    source = Matrix(plain + fx.Uint64(batch) * shape.batch_stride, shape.rows, span, shape.row_stride)
    source, word = source.below(block * SCALE_ROWS), fx.Uint32(0)
    for index in range(4):
        row, column = _source(tiling, first + index)
        offset = row * shape.row_stride + column * shape.column_stride
        scale = source.buffer().load(masked((row < source.rows) & (column < shape.columns), offset), fx.Uint8)
        word |= fx.Uint32(scale) << 8 * index
    start = tiled + fx.Uint64(batch) * shape.tiled_batch_stride + fx.Uint64(block) * fx.Uint64(shape.tiled_width)
    destination = Matrix(start, fx.Uint32(1), shape.tiled_width, shape.tiled_width)
    destination.buffer().store(first, word)
