"""A copy into aligned rows, for activations or scales whose strides the main loops cannot read."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["matrix_stride", "column_stride", "rows"])
def realign(
    source: tl.tensor, matrix_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    copy: tl.tensor, rows: tl.tensor, columns: tl.tensor, pitch: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each matrix of `copy` is `rows` by `pitch`, with zeros past `columns`."""
    size = rows.to(tl.int64) * pitch
    blocks = tl.cdiv(size, BLOCK)
    matrix, index = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    row, column = index // pitch, index % pitch
    address = source + matrix * matrix_stride + row * row_stride + column * column_stride
    tl.store(copy + matrix * size + index, tl.load(address, (index < size) & (column < columns), 0), index < size)
