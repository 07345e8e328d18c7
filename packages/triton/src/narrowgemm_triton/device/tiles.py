"""Tiles of a batch of matrices with any strides. `lines` is (matrix, rows, which of them exist)."""

import triton
import triton.language as tl

from .elements import decode, unpack_nibbles


@triton.jit
def locate(R: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's tile: its matrix, its rows, which of those exist, and its first column."""
    down, across = ((R - 1) // ROWS + 1).to(tl.int32), (K - 1) // COLUMNS + 1
    band = tl.program_id(0) // across
    rows = (band % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return (band // down).to(tl.int64), rows, rows < R, (tl.program_id(0) % across).to(tl.int64) * COLUMNS


@triton.jit
def load_codes(
    data: tl.tensor,
    strides: tl.tuple,
    lines: tl.tuple,
    k: tl.tensor,
    K: tl.tensor,
    CODING: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    matrix, rows, real = lines
    columns = k // CODING.per_byte + tl.arange(0, BK // CODING.per_byte).to(tl.int64)
    offsets = matrix * strides[0] + rows[:, None] * strides[1] + columns[None, :] * strides[2]
    codes = tl.load(data + offsets, real[:, None] & (columns < K // CODING.per_byte)[None, :], 0)
    if CODING.per_byte == 2:
        codes = unpack_nibbles(codes)
    return codes


@triton.jit
def load_scales(
    scale: tl.tensor,
    strides: tl.tuple,
    lines: tl.tuple,
    k: tl.tensor,
    K: tl.tensor,
    CODING: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """[rows, RUNS]: the scale of each run of elements from `k` on, and 1 past the edges."""
    matrix, rows, real = lines
    starts = k + tl.arange(0, RUNS).to(tl.int64) * RUN
    if CODING.block_rows > 1:
        rows //= CODING.block_rows
    groups = starts // max(CODING.block_columns, 1)
    inside = real[:, None] & (starts < K)[None, :]
    codes = tl.load(scale + matrix * strides[0] + rows[:, None] * strides[1] + groups[None, :] * strides[2], inside, 0)
    return tl.where(inside, decode(codes, CODING.scale), 1.0)
