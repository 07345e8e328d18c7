"""The part of a batch of matrices that a quantizer's program is working on."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..device.tiles import Strided, addresses


class Window(NamedTuple):
    """Rows of one matrix, of which the `real` ones exist, and columns from `first` on, of which those below `K` do.

    `whole` is a constant that is true if all columns exist, so that their masks compile to nothing.
    """

    matrix: Any
    rows: Any
    real: Any
    first: Any
    K: Any
    whole: Any


@triton.jit
def locate(tile: tl.tensor, R: tl.tensor, K: tl.tensor, TILE: tl.constexpr) -> Window:
    """Tiles are numbered along rows first."""
    ROWS: tl.constexpr = TILE.rows
    matrix, first = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    if TILE.columns != 0:
        across = ((K - 1) // TILE.columns + 1).to(tl.uint32)
        first, tile = (tile.to(tl.uint32) % across).to(tl.int64) * TILE.columns, tile.to(tl.uint32) // across
    if TILE.batched:
        down = (((R - 1) // TILE.padded_rows + 1) * (TILE.padded_rows // ROWS)).to(tl.uint32)
        matrix, tile = (tile.to(tl.uint32) // down).to(tl.int64), tile.to(tl.uint32) % down
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return Window(matrix, rows, (rows < R) | (TILE.padded_rows == 1), first, K, tl.full((), TILE.whole, tl.int1))


@triton.jit
def moved(window: Window, columns: tl.tensor) -> Window:
    return Window(window.matrix, window.rows, window.real, window.first + columns, window.K, window.whole)


@triton.jit
def within(window: Window, columns: tl.tensor, end: tl.tensor) -> tl.tensor:
    return window.real[:, None] & ((columns < end) | window.whole)[None, :]


@triton.jit
def exists(window: Window, RUN: tl.constexpr) -> tl.tensor:
    return within(window, window.first + tl.arange(0, RUN), window.K)


@triton.jit
def elements(tensor: Strided, window: Window, RUN: tl.constexpr, offset: tl.tensor = 0) -> tl.tensor:
    """The addresses of a run of `RUN` columns, or of those `offset` further on."""
    return addresses(tensor, window.matrix, window.rows, window.first + offset + tl.arange(0, RUN))


@triton.jit
def load_wide(tensor: Strided, window: Window, RUN: tl.constexpr, offset: tl.tensor) -> tl.tensor:
    """A run of which each thread holds 32 adjacent columns, where one load would give it 8."""
    index = tl.arange(0, RUN // 4)
    index = tl.max_contiguous(tl.multiple_of(index // 8 * 32 + index % 8, 8), 8)
    parts: tl.tuple = ()
    for i in tl.static_range(4):
        columns = window.first + 8 * i + index
        entries = addresses(tensor, window.matrix, window.rows, offset + columns)
        parts += (tl.load(entries, within(window, columns, window.K), 0),)
    joined = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
    return joined.reshape(joined.shape[0], RUN // 32, 8, 4).permute(0, 1, 3, 2).reshape(joined.shape[0], RUN)


@triton.jit
def groups(
    part: Strided, window: Window, RUN: tl.constexpr, GROUP: tl.constexpr,
    ROWS_EACH: tl.constexpr, COLUMNS_EACH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each `GROUP` columns of a run, their entry's address and whether they exist.

    An entry of `part` covers that many rows and columns; where that is 0, the stride is 0 too.
    """
    index = window.first // GROUP + tl.arange(0, RUN // GROUP)
    columns = index if COLUMNS_EACH == GROUP else index * GROUP // max(COLUMNS_EACH, 1)
    entries = addresses(part, window.matrix, window.rows // max(ROWS_EACH, 1), columns)
    return entries, within(window, index * GROUP, window.K)
