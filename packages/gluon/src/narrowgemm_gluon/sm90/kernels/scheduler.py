"""Which block computes which tile, and over which part of K.

Decode has a block or a cluster for each tile. Prefill is stream-K: persistent blocks share out the first few tiles
by iterations of the main loop, and then take whole ones.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..ptx.fragments import WARPGROUP_ROWS

PREFILL_ROWS = gl.constexpr(2 * WARPGROUP_ROWS.value)
_SWIZZLE_COLUMNS = gl.constexpr(2048)  # tiles cover this many columns before moving to other rows, to stay in the L2


class Tile(NamedTuple):
    """A tile of the output: its matrix, its origin, and where that matrix's rows and columns end.

    An operand that all matrices share has a stride of 0 between them. Nothing at or past a limit is stored, and no
    scale or bias is read there.
    """

    matrix: gl.tensor
    row: gl.tensor
    column: gl.tensor
    row_limit: gl.tensor
    column_limit: gl.tensor


class Schedule(NamedTuple):
    """Prefill's work: `tiles` tiles of matrices of `rows` by `columns`, of which the first `split` are shared out.

    K is `k_tiles` K tiles, or `iterations` iterations. Where any tile is split, every block has at least one iteration
    of the split tiles.
    """

    columns: gl.tensor
    rows: gl.tensor
    iterations: gl.tensor
    split: gl.tensor
    tiles: gl.tensor
    k_tiles: gl.tensor


class Job(NamedTuple):
    """Iterations `begin` to `end` of `tile`, which is the schedule's tile `number`."""

    number: gl.tensor
    tile: Tile
    begin: gl.tensor
    end: gl.tensor


class _Share(NamedTuple):
    """A block's range of the split tiles' iterations, and how many tiles that touches."""

    begin: gl.tensor
    end: gl.tensor
    tiles: gl.tensor


@gluon.jit
def shifted(tile: Tile, rows: gl.tensor, columns: gl.tensor) -> Tile:
    return Tile(tile.matrix, tile.row + rows, tile.column + columns, tile.row_limit, tile.column_limit)


@gluon.jit
def transposed_if(tile: Tile, SWAPPED: gl.constexpr) -> Tile:
    """Between a tile as the kernel has it, and the same with the weight's rows as rows and the tokens as columns."""
    if SWAPPED:
        tile = Tile(tile.matrix, tile.column, tile.row, tile.column_limit, tile.row_limit)
    return tile


@gluon.jit
def decode_tile(number: gl.tensor, rows: gl.tensor, columns: gl.tensor, COLUMNS: gl.constexpr) -> Tile:
    across, down = gl.cdiv(columns, COLUMNS), gl.cdiv(rows, WARPGROUP_ROWS)
    matrix, row, column = number // across // down, number // across % down * WARPGROUP_ROWS, number % across * COLUMNS
    return Tile(matrix, row, column, rows, columns)


@gluon.jit
def pulled_back(tile: Tile, TOKENS: gl.constexpr, TRAITS: gl.constexpr) -> Tile:
    """A decode tile of TOKENS tokens, moved back to end at M if it is the last of a ragged M.

    TMA takes several times as long to fill a row past a tensor's end as to load one.
    """
    row, column = tile.row, tile.column
    if TRAITS.pulls_back and TRAITS.swapped:
        row = gl.minimum(row, gl.maximum(tile.row_limit - TOKENS, 0))
    elif TRAITS.pulls_back:
        column = gl.minimum(column, gl.maximum(tile.column_limit - TOKENS, 0))
    return Tile(tile.matrix, row, column, tile.row_limit, tile.column_limit)


@gluon.jit
def without_overlap(tile: Tile, TOKENS: gl.constexpr, TRAITS: gl.constexpr) -> Tile:
    """The part of a decode tile that it stores: all but the last end where that one starts, once pulled back."""
    rows, columns = tile.row_limit, tile.column_limit
    if TRAITS.pulls_back and TRAITS.swapped:
        rows = gl.where(tile.row < rows - TOKENS, rows - TOKENS, rows)
    elif TRAITS.pulls_back:
        columns = gl.where(tile.column < columns - TOKENS, columns - TOKENS, columns)
    return Tile(tile.matrix, tile.row, tile.column, rows, columns)


@gluon.jit
def _share(schedule: Schedule) -> _Share:
    iterations, split = schedule.iterations, schedule.split
    block, blocks = gl.program_id(0), gl.num_programs(0)
    begin, end = block * split * iterations // blocks, (block + 1) * split * iterations // blocks
    return _Share(begin, end, gl.where(end > begin, (end - 1) // iterations - begin // iterations + 1, 0))


@gluon.jit
def job_count(schedule: Schedule) -> gl.tensor:
    return _share(schedule).tiles + gl.cdiv(schedule.tiles - schedule.split - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def prefill_tile(
    number: gl.tensor, rows: gl.tensor, columns: gl.tensor, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> Tile:
    """Tiles are numbered row by row within a swizzle group, which is a few tiles wide."""
    GROUP: gl.constexpr = _SWIZZLE_COLUMNS // COLUMNS
    across, down = gl.cdiv(columns, COLUMNS), gl.cdiv(rows, ROWS)
    matrix, in_matrix = number // (across * down), number % (across * down)
    first, in_group = in_matrix // (GROUP * down) * GROUP, in_matrix % (GROUP * down)
    width = gl.minimum(across - first, GROUP)
    return Tile(matrix, in_group // width * ROWS, (first + in_group % width) * COLUMNS, rows, columns)


@gluon.jit
def job_at(index: gl.tensor, schedule: Schedule, COLUMNS: gl.constexpr) -> Job:
    """This block's job `index`. Split tiles come last one first, so a tile's early partials are ready for its last."""
    share, iterations = _share(schedule), schedule.iterations
    whole = index >= share.tiles
    among_whole = schedule.split + gl.program_id(0) + (index - share.tiles) * gl.num_programs(0)
    number = gl.where(whole, among_whole, (share.end - 1) // iterations - index)
    begin = gl.where(whole, 0, gl.maximum(share.begin - number * iterations, 0))
    end = gl.where(whole, iterations, gl.minimum(share.end - number * iterations, iterations))
    return Job(number, prefill_tile(number, schedule.rows, schedule.columns, PREFILL_ROWS, COLUMNS), begin, end)


@gluon.jit
def sharers(number: gl.tensor, schedule: Schedule) -> tuple[gl.tensor, gl.tensor]:
    """The first and the last block that have a part of a split tile."""
    iterations, split, blocks = schedule.iterations, schedule.split, gl.num_programs(0)
    first = ((number * iterations + 1) * blocks - 1) // (split * iterations)
    return first, ((number + 1) * iterations * blocks - 1) // (split * iterations)
