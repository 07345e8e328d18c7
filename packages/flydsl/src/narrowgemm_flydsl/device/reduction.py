"""The second launch: it adds float32 split-K partials in a fixed order, and ends as the epilogue would have.

It takes any strides, so it also serves an output that the main kernels' 16-byte stores cannot.
"""

import flydsl.expr as fx

from narrowgemm_formats import ceil_div

from ..variants import HELPER_THREADS, REDUCTION_COLUMNS, EpilogueTraits
from .epilogue import finish
from .memory import FLOATS, Matrix, masked
from .tracing import Value, loop, struct

_AT_ONCE = 4  # partials whose loads are in flight together


@struct
class Reduction:
    """Partials are dense [batch, m, splits, pitch]. Strides are in bytes."""

    n: fx.Uint32
    m: fx.Uint32
    splits: fx.Uint32
    pitch: fx.Uint32
    bias_batch: fx.Uint64
    bias_column: fx.Uint32
    out_batch: fx.Uint64
    out_row: fx.Uint64
    out_column: fx.Uint32


def reduce(epilogue: EpilogueTraits, partials: Value, bias: Value, out: Value, shape: Reduction) -> None:
    """The grid is (rows, runs of columns, batch)."""
    row, run, batch = map(fx.Uint32, fx.block_idx)
    first, thread = run * (HELPER_THREADS * REDUCTION_COLUMNS), fx.Uint32(fx.thread_idx.x)
    columns = [thread * REDUCTION_COLUMNS + index for index in range(REDUCTION_COLUMNS)]
    start = (fx.Uint64(batch) * fx.Uint64(shape.m) + fx.Uint64(row)) * fx.Uint64(shape.splits * shape.pitch)
    width = ceil_div(shape.n, REDUCTION_COLUMNS) * (4 * REDUCTION_COLUMNS)
    splits = Matrix(partials + start, shape.splits, width, shape.pitch).beyond(4 * first)

    def add(split: Value, acc: Value) -> Value:
        for index in range(_AT_ONCE):
            partial = splits.buffer().load(splits.offset(split + index, 4 * columns[0]), fx.Float32, len(columns))
            acc = (split + index < shape.splits).select(acc + partial, acc)
        return acc

    def vector(address: Value, stride: Value, size: int) -> Matrix:
        return Matrix(address, shape.n, fx.Uint32(size), stride).below(first)

    biases = None
    if epilogue.bias is not None:
        entries = vector(bias + fx.Uint64(batch) * shape.bias_batch, shape.bias_column, epilogue.bias.itemsize)
        biases = fx.Vector.from_elements([entries.entry(column, FLOATS[epilogue.bias]) for column in columns])
    acc = loop(shape.splits, _AT_ONCE, fx.Vector.filled(len(columns), -0.0, fx.Float32), add)  # keeps a zero's sign
    y = finish(acc, None if biases is None else biases.to(fx.Float32), epilogue)
    address = out + fx.Uint64(batch) * shape.out_batch + fx.Uint64(row) * shape.out_row
    outputs = vector(address, shape.out_column, epilogue.out.itemsize)
    for column, value in zip(columns, y, strict=True):
        outputs.buffer().store(masked(column < outputs.rows, column * outputs.stride), value)
