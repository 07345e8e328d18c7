"""The part of a batch of matrices that a quantizer's program is working on."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..device.tiles import Strided, addresses


class Window(NamedTuple):
    """Rows of one matrix, of which the `real` ones exist, and columns from `first` on, of which those below `K` do."""

    matrix: Any
    rows: Any
    real: Any
    first: Any
    K: Any


@triton.jit
def locate(tile: tl.tensor, R: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Window:
    """Tiles are numbered along rows first. One of 0 `COLUMNS` spans its rows."""
    if COLUMNS == 0:
        first = tl.zeros((), tl.int64)
    else:
        across = (K - 1) // COLUMNS + 1
        first, tile = (tile % across).to(tl.int64) * COLUMNS, tile // across
    down = ((R - 1) // ROWS + 1).to(tl.int32)
    rows = (tile % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return Window((tile // down).to(tl.int64), rows, rows < R, first, K)


@triton.jit
def moved(window: Window, columns: tl.tensor) -> Window:
    return Window(window.matrix, window.rows, window.real, window.first + columns, window.K)


@triton.jit
def exists(window: Window, RUN: tl.constexpr) -> tl.tensor:
    return window.real[:, None] & (window.first + tl.arange(0, RUN) < window.K)[None, :]


@triton.jit
def elements(tensor: Strided, window: Window, RUN: tl.constexpr, offset: tl.tensor = 0) -> tl.tensor:
    """The addresses of a run of `RUN` columns, or of those `offset` further on."""
    return addresses(tensor, window.matrix, window.rows, window.first + offset + tl.arange(0, RUN))


@triton.jit
def groups(
    part: Strided, window: Window, RUN: tl.constexpr, GROUP: tl.constexpr,
    ROWS_EACH: tl.constexpr, COLUMNS_EACH: tl.constexpr
) -> tl.tuple:  # fmt: skip
    """For each `GROUP` columns of a run, their entry's address and whether they exist.

    An entry of `part` covers that many rows and columns; where that is 0, the stride is 0 too.
    """
    starts = window.first + tl.arange(0, RUN // GROUP) * GROUP
    columns = (
        window.first // GROUP + tl.arange(0, RUN // GROUP) if COLUMNS_EACH == GROUP else starts // max(COLUMNS_EACH, 1)
    )
    entries = addresses(part, window.matrix, window.rows // max(ROWS_EACH, 1), columns)
    return entries, window.real[:, None] & (starts < window.K)[None, :]
