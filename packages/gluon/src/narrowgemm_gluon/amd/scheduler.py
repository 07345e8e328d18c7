"""The tile scheduler: which matrices and which rows a workgroup multiplies."""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.slots import expert_of

from .compiler import uniform

_XCDS = gl.constexpr(8)  # workgroups are dealt to them in turn, and each has its own L2
_SWIZZLE = gl.constexpr(4)  # tiles down M that run together, so that they share weights in that cache


@dataclass(frozen=True)
class Schedule:
    """`kind` is "dense", or a field of `TileScheduler`. A wave searches `capacity` counts or offsets at once."""

    kind: str
    capacity: int
    zero_rest: bool
    lanes: int


class Routing(NamedTuple):
    """`table` holds the counts or the offsets of so many `matrices`. What a schedule does not use is None."""

    table: gl.tensor = None
    matrices: gl.tensor = None
    gather: gl.tensor = None
    slots: gl.tuple = None
    slots_per_row: gl.tensor = None


class Assignment(NamedTuple):
    """A tile with `rows` of 0 has no work. One whose `matrix` is past the weight's last is zeroed."""

    matrix: gl.tensor
    top: gl.tensor  # its first row of the output
    a_top: gl.tensor  # and of the activations
    rows: gl.tensor  # from there to the last that meets this matrix
    column: gl.tensor  # in tiles


@gluon.jit
def _tile_number(tiles: gl.tensor) -> gl.tensor:
    """Each XCD gets a run of neighbouring tiles."""
    workgroup = gl.program_id(0).to(gl.uint32)
    xcd = workgroup % _XCDS
    return xcd * (tiles // _XCDS) + gl.minimum(xcd, tiles % _XCDS) + workgroup // _XCDS


@gluon.jit
def _swizzled(tile: gl.tensor, down: gl.tensor, across: gl.tensor) -> gl.tuple:
    """The row and column of a matrix's tile."""
    first, within = tile // (_SWIZZLE * across) * _SWIZZLE, tile % (_SWIZZLE * across)
    height = gl.minimum(down - first, _SWIZZLE)
    return uniform(first + within % height), uniform(within // height)


@gluon.jit
def _dense(M: gl.tensor, across: gl.tensor, TILE_M: gl.constexpr) -> Assignment:
    tile, down = _tile_number(gl.num_programs(0).to(gl.uint32)), gl.cdiv(M, TILE_M).to(gl.uint32)
    row, column = _swizzled(tile % (down * across), down, across)
    return Assignment(uniform(tile // (down * across)), row * TILE_M, row * TILE_M, M - row * TILE_M, column)


@gluon.jit
def _slot(routing: Routing, across: gl.tensor) -> Assignment:
    """A tile of one row."""
    tile = _tile_number(gl.num_programs(0).to(gl.uint32))
    slot = uniform(tile // across)
    expert = uniform(expert_of(routing.slots, slot, True))
    rows = (expert < routing.slots.experts).to(gl.int32)
    return Assignment(expert, slot, uniform(slot // routing.slots_per_row), rows, uniform(tile % across))


@gluon.jit
def _row_limits(routing: Routing, entries: gl.tensor, M: gl.tensor) -> gl.tensor:
    """Entries of the table, kept within [0, M], and 0 outside it."""
    values = gl.load(routing.table + entries, (entries >= 0) & (entries < routing.matrices), 0)
    return gl.minimum(gl.maximum(values, 0), M).to(gl.int32)


@gluon.jit
def _larger(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return gl.maximum(first, second)


@gluon.jit
def _plus(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return first + second


@gluon.jit
def _total(values: gl.tensor) -> gl.tensor:
    return uniform(gl.sum(gl.sum(values, 1), 0))


@gluon.jit
def _ragged(
    routing: Routing, M: gl.tensor, across: gl.tensor, TILE_M: gl.constexpr, SCHEDULE: gl.constexpr
) -> Assignment:
    """The first workgroups take the tiles that exist. Each wave searches the whole table by itself."""
    PER_LANE: gl.constexpr = SCHEDULE.capacity // SCHEDULE.lanes
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, PER_LANE], [1, SCHEDULE.lanes], [gl.num_warps(), 1], [1, 0])
    matrix = gl.arange(0, SCHEDULE.capacity, gl.SliceLayout(0, LAYOUT))[None, :]
    ends = _row_limits(routing, matrix, M)
    starts = gl.zeros_like(ends)
    if SCHEDULE.kind == "offsets":  # a falling offset is raised to the one before, so no two tiles share a row
        starts = gl.associative_scan(_row_limits(routing, matrix - 1, M), 1, _larger)
        ends = gl.where(matrix == routing.matrices, M, ends) if SCHEDULE.zero_rest else ends
    downs = gl.cdiv(gl.maximum(ends - starts, 0), TILE_M)
    tiles = (_total(downs) * across).to(gl.uint32)
    tile = _tile_number(tiles)
    row = (tile // across).to(gl.int32) - (gl.associative_scan(downs, 1, _plus) - downs)
    found = (row >= 0) & (row < downs) & (gl.program_id(0) < tiles)
    start, end = _total(gl.where(found, starts, 0)), _total(gl.where(found, ends, 0))
    within = _total(gl.where(found, row, 0)).to(gl.uint32) * across + tile % across
    row, column = _swizzled(within, gl.maximum(gl.cdiv(end - start, TILE_M), 1).to(gl.uint32), across)
    top = start + row * TILE_M
    return Assignment(_total(gl.where(found, matrix, 0)), top, top, end - top, column)


@gluon.jit
def assign(
    routing: Routing, M: gl.tensor, across: gl.tensor, TILE_M: gl.constexpr, SCHEDULE: gl.constexpr
) -> Assignment:
    """This workgroup's tile, where each matrix has `across` columns of tiles."""
    across = gl.to_tensor(across).to(gl.uint32)
    if SCHEDULE.kind == "dense":
        assignment: Assignment = _dense(M, across, TILE_M)
    elif SCHEDULE.kind == "slots":
        assignment = _slot(routing, across)
    else:
        assignment = _ragged(routing, M, across, TILE_M, SCHEDULE)
    return assignment
