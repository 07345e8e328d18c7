"""A copy into aligned, consecutive rows, for activations or scales that the main loops cannot read where they lie."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["matrix_stride", "column_stride", "source_rows", "rows"])
def realign(
    source: tl.tensor, matrix_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    source_rows: tl.tensor, gather: tl.tensor, counts: tl.tensor,
    copy: tl.tensor, rows: tl.tensor, columns: tl.tensor, pitch: tl.tensor, BLOCK: tl.constexpr, DENSE: tl.constexpr,
) -> None:  # fmt: skip
    """Each matrix of `copy` is `rows` by `pitch`, with zeros past `columns`. `DENSE` says that `column_stride` is 1.

    `gather` and `counts` are None, or those of `TileScheduler`.
    """
    across = tl.cdiv(pitch, BLOCK)
    line, column = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    matrix, row = line // rows, line % rows
    wanted = column < columns
    if counts is not None:
        wanted &= row < tl.load(counts + matrix)
    if gather is not None:
        row = tl.minimum(tl.maximum(tl.load(gather + row), 0), source_rows - 1).to(tl.int64)
    offsets = column if DENSE else column.to(tl.int64) * column_stride
    values = tl.load(source + matrix * matrix_stride + row * row_stride + offsets, wanted, 0)
    tl.store(copy + line * pitch + column, values, column < pitch)
