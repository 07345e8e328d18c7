"""TMA needs rows that start on 16-byte boundaries; other activations are first copied into such rows."""

import triton
import triton.language as tl


@triton.jit
def align_rows(
    source: tl.tensor, strides: tl.tuple, aligned: tl.tensor, K: tl.tensor, pitch: tl.tensor, RUN: tl.constexpr
) -> None:
    runs = tl.cdiv(pitch, RUN)
    row, columns = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs * RUN + tl.arange(0, RUN)
    values = tl.load(source + row * strides[0] + columns.to(tl.int64) * strides[1], columns < K, 0)
    tl.store(aligned + row * pitch + columns, values, columns < pitch)
