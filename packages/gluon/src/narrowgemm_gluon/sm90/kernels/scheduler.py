"""Which block computes which tile, and over which part of K.

Decode has a block or a cluster for each tile. Prefill is stream-K: persistent blocks share out the first few tiles
by iterations of the main loop, and then take whole ones. Where prefill's blocks form clusters, each cluster is
scheduled as one block, with its blocks' tiles one below another as one tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..ptx import cluster
from ..ptx.division import quotient
from ..ptx.fragments import WARPGROUP_ROWS

PREFILL_ROWS = gl.constexpr(2 * WARPGROUP_ROWS.value)
SWIZZLE_COLUMNS = gl.constexpr(2048)  # tiles cover this many columns before moving to other rows, to stay in the L2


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


class DecodeDivisors(NamedTuple):
    """Reciprocals of the counts of tiles across and down a matrix, of parts of K, and of a cluster's blocks."""

    across: gl.tensor
    down: gl.tensor
    splits: gl.tensor
    cluster: gl.tensor


class PrefillDivisors(NamedTuple):
    """Reciprocals of counts: of blocks, of iterations, of tiles in a matrix and in a swizzle group, and across one."""

    blocks: gl.tensor
    iterations: gl.tensor
    matrix: gl.tensor
    group: gl.tensor
    across: gl.tensor
    across_last: gl.tensor


class Schedule(NamedTuple):
    """Prefill's work: `tiles` tiles of matrices of `rows` by `columns`, of which the first `split` are shared out.

    A matrix is `across` by `down` tiles. K is `k_tiles` K tiles, or `iterations` iterations. Where any tile is split,
    every block has at least one iteration of the split tiles.
    """

    columns: gl.tensor
    rows: gl.tensor
    iterations: gl.tensor
    split: gl.tensor
    tiles: gl.tensor
    k_tiles: gl.tensor
    across: gl.tensor
    down: gl.tensor
    by: PrefillDivisors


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
def decode_tile(
    number: gl.tensor, rows: gl.tensor, columns: gl.tensor, by: DecodeDivisors, COLUMNS: gl.constexpr
) -> Tile:
    line = quotient(number, by.across)
    matrix = quotient(line, by.down)
    row, column = line - matrix * gl.cdiv(rows, WARPGROUP_ROWS), number - line * gl.cdiv(columns, COLUMNS)
    return Tile(matrix, row * WARPGROUP_ROWS, column * COLUMNS, rows, columns)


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
    block, shared, by = cluster.place().cluster, schedule.split * schedule.iterations, schedule.by
    begin, end = quotient(block * shared, by.blocks), quotient((block + 1) * shared, by.blocks)
    tiles = quotient(end - 1, by.iterations) - quotient(begin, by.iterations) + 1
    return _Share(begin, end, gl.where(end > begin, tiles, 0))


@gluon.jit
def job_count(schedule: Schedule) -> gl.tensor:
    whole = schedule.tiles - schedule.split - cluster.place().cluster
    return _share(schedule).tiles + quotient(whole + cluster.count() - 1, schedule.by.blocks)


@gluon.jit
def _prefill_tile(number: gl.tensor, schedule: Schedule, COLUMNS: gl.constexpr, BLOCKS: gl.constexpr) -> Tile:
    """This block's part of it. Tiles are numbered row by row within a swizzle group, which is a few tiles wide."""
    GROUP: gl.constexpr = SWIZZLE_COLUMNS // COLUMNS
    across, down, by = schedule.across, schedule.down, schedule.by
    matrix = quotient(number, by.matrix)
    in_matrix = number - matrix * across * down
    first = quotient(in_matrix, by.group) * GROUP
    in_group, width = in_matrix - first * down, gl.minimum(across - first, GROUP)
    row = quotient(in_group, gl.where(width == GROUP, by.across, by.across_last))
    own = row if BLOCKS == 1 else row * BLOCKS + cluster.place().rank
    return Tile(matrix, own * PREFILL_ROWS, (first + in_group - row * width) * COLUMNS, schedule.rows, schedule.columns)


@gluon.jit
def job_at(index: gl.tensor, schedule: Schedule, VARIANT: gl.constexpr) -> Job:
    """This block's job `index`. Split tiles come last one first, so a tile's early partials are ready for its last."""
    share, iterations = _share(schedule), schedule.iterations
    whole = index >= share.tiles
    among_whole = schedule.split + cluster.place().cluster + (index - share.tiles) * cluster.count()
    number = gl.where(whole, among_whole, quotient(share.end - 1, schedule.by.iterations) - index)
    begin = gl.where(whole, 0, gl.maximum(share.begin - number * iterations, 0))
    end = gl.where(whole, iterations, gl.minimum(share.end - number * iterations, iterations))
    return Job(number, _prefill_tile(number, schedule, VARIANT.tile.columns, VARIANT.cluster), begin, end)


@gluon.jit
def sharers(number: gl.tensor, schedule: Schedule) -> tuple[gl.tensor, gl.tensor]:
    """The first and the last block that have a part of a split tile."""
    iterations, split, blocks = schedule.iterations, schedule.split, cluster.count()
    first = ((number * iterations + 1) * blocks - 1) // (split * iterations)
    return first, ((number + 1) * iterations * blocks - 1) // (split * iterations)
