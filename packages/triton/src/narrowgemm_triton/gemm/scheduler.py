"""The general GEMM's tile scheduler: which rows and which matrix each program takes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..device.slots import expert_of

_SWIZZLE_GROUP = tl.constexpr(8)  # tiles down M that run together, so that they share weights in the cache
_OFFSETS_AT_ONCE = tl.constexpr(256)


class Schedule(NamedTuple):
    """The tensors of a `TileScheduler`, each None if it is unused.

    `routing` and `per_row` stand for its slots. Test the second: Triton 3.6 cannot compare a tuple that holds a None.
    """

    matrices: Any
    counts: Any
    offsets: Any
    gather: Any
    routing: Any
    per_row: Any


class Work(NamedTuple):
    """A program's share of the output: rows from `first` up to at most `end`, which meet the weight's `matrix`.

    That is past the last matrix for rows after the last offset. `batch` indexes `a` and `out`.
    """

    batch: Any
    matrix: Any
    first: Any
    end: Any
    column_tile: Any


@triton.jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _group_ends(schedule: Schedule, groups: tl.tensor, floor: tl.tensor, M: tl.tensor) -> tl.tensor:
    """Offsets that never fall and stay within M. One more group has the remaining rows."""
    offsets = tl.load(schedule.offsets + groups, (groups >= 0) & (groups < schedule.matrices), 0).to(tl.int64)
    offsets = tl.where(groups < schedule.matrices, tl.minimum(offsets, M), M)
    return tl.associative_scan(tl.maximum(offsets, floor), 0, _maximum)


@triton.jit
def _grouped_rows(schedule: Schedule, tile: tl.tensor, M: tl.tensor, BM: tl.constexpr) -> tl.tuple:
    """The matrix, first row and end of one of the tiles that cover each group in turn; zeros past the last tile."""
    zero = tl.zeros((), tl.int64)
    matrix, first, end, covered, remaining = zero, zero, zero, zero, tile.to(tl.int64)
    for start in range(0, schedule.matrices + 1, _OFFSETS_AT_ONCE):
        groups = start + tl.arange(0, _OFFSETS_AT_ONCE)
        starts, ends = _group_ends(schedule, groups - 1, covered, M), _group_ends(schedule, groups, covered, M)
        tiles = (ends - starts + (BM - 1)) // BM
        within = remaining - (tl.cumsum(tiles) - tiles)
        mine = (within >= 0) & (within < tiles)
        matrix += tl.sum(tl.where(mine, groups, 0))
        first += tl.sum(tl.where(mine, starts + within * BM, 0))
        end += tl.sum(tl.where(mine, ends, 0))
        covered, remaining = tl.max(ends), remaining - tl.sum(tiles)
    return matrix, first, end


@triton.jit
def find_work(schedule: Schedule, M: tl.tensor, down: tl.tensor, across: tl.tensor, BM: tl.constexpr) -> Work:
    """The grid has `down` by `across` tiles for each matrix of the output."""
    batch, tile = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    top, within = tile // (_SWIZZLE_GROUP * across) * _SWIZZLE_GROUP, tile % (_SWIZZLE_GROUP * across)
    height = tl.minimum(down - top, _SWIZZLE_GROUP)
    row_tile = (top + within % height).to(tl.int64)
    if schedule.offsets is not None:
        matrix, first, end = _grouped_rows(schedule, row_tile, M, BM)
    elif schedule.per_row is not None:
        matrix = expert_of(schedule.routing, row_tile, row_tile < M).to(tl.int64)
        first, end = row_tile, row_tile + (matrix < schedule.matrices)
    else:
        matrix, first, end = batch, row_tile * BM, M
        if schedule.counts is not None:
            end = tl.minimum(tl.load(schedule.counts + batch), M)
    return Work(batch, matrix, first, end, (within // height).to(tl.int64))


@triton.jit
def source_rows(schedule: Schedule, rows: tl.tensor) -> tl.tensor:
    """The row of `a` behind each of these rows of the output, which all exist."""
    if schedule.gather is not None:
        rows = tl.load(schedule.gather + rows).to(tl.int64)
    elif schedule.per_row is not None:
        rows //= schedule.per_row
    return rows
