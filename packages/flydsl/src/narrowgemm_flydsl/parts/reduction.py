"""The second launch: it adds float32 partial sums in a fixed order, and ends as the epilogue would have.

It takes any strides, so it also serves an output that the main kernels' 16-byte stores cannot.
"""

import flydsl.expr as fx

from narrowgemm_formats import ceil_div

from ..variants import HELPER_THREADS, REDUCTION_COLUMNS, Ending
from .epilogue import finish
from .memory import FLOATS, Matrix, masked
from .tracing import Value, loop, struct

_AT_ONCE = 4  # partial sums whose loads are in flight together


@struct
class Reduction:
    """Partial sums are dense [batch, m, splits, pitch]. Strides are in bytes."""

    n: fx.Uint32
    m: fx.Uint32
    splits: fx.Uint32
    pitch: fx.Uint32
    bias_batch: fx.Uint64
    bias_column: fx.Uint32
    out_batch: fx.Uint64
    out_row: fx.Uint64
    out_column: fx.Uint32


def reduce(ending: Ending, partials: Value, bias: Value, out: Value, shape: Reduction) -> None:
    """The grid is (rows, runs of columns, batch)."""
    row, run, batch = map(fx.Uint32, fx.block_idx)
    first, thread = run * (HELPER_THREADS * REDUCTION_COLUMNS), fx.Uint32(fx.thread_idx.x)
    columns = [thread * REDUCTION_COLUMNS + index for index in range(REDUCTION_COLUMNS)]
    line = (fx.Uint64(batch) * fx.Uint64(shape.m) + fx.Uint64(row)) * fx.Uint64(shape.splits * shape.pitch)
    width = ceil_div(shape.n, REDUCTION_COLUMNS) * (4 * REDUCTION_COLUMNS)
    sums = Matrix(partials + line, shape.splits, width, shape.pitch).beyond(4 * first)

    def add(split: Value, total: Value) -> Value:
        for index in range(_AT_ONCE):
            total = total + sums.buffer().load(sums.offset(split + index, 4 * columns[0]), fx.Float32, len(columns))
        return total

    def vector(address: Value, stride: Value, size: int) -> Matrix:
        return Matrix(address, shape.n, fx.Uint32(size), stride).below(first)

    biases = None
    if ending.bias is not None:
        entries = vector(bias + fx.Uint64(batch) * shape.bias_batch, shape.bias_column, ending.bias.itemsize)
        biases = fx.Vector.from_elements([entries.entry(column, FLOATS[ending.bias]) for column in columns])
    total = loop(shape.splits, _AT_ONCE, fx.Vector.filled(len(columns), 0.0, fx.Float32), add)
    y = finish(total, None if biases is None else biases.to(fx.Float32), ending)
    address = out + fx.Uint64(batch) * shape.out_batch + fx.Uint64(row) * shape.out_row
    outputs = vector(address, shape.out_column, ending.out.itemsize)
    for column, value in zip(columns, y, strict=True):
        outputs.buffer().store(masked(column < outputs.rows, column * outputs.stride), value)
