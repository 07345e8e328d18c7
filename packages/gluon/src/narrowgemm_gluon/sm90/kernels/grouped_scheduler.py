"""Tiles of a grouped GEMM, in which the device alone knows how many tokens each of the weight's matrices has.

Prefill's producer finds its block's tiles by walking the offsets or counts, 32 matrices at a time. For a few tokens
nothing is sorted: decode has a block or a cluster for each slot and 64 rows.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..ptx.division import quotient
from ..ptx.fragments import WARPGROUP_ROWS
from ..ptx.warp import LANES, count_lanes, from_below, from_lane, lane, prefetch
from .scheduler import SWIZZLE_COLUMNS, DecodeDivisors, Tile


class Groups(NamedTuple):
    """`index` has an offset or a count for each of the weight's `matrices`."""

    index: gl.tensor
    matrices: gl.tensor


class ExpertMap(NamedTuple):
    entries: gl.tensor
    size: gl.tensor


class Slots(NamedTuple):
    """Slot i has the token `i // per_row` and the id `ids[i]`."""

    ids: gl.tensor
    per_row: gl.tensor
    matrices: gl.tensor


class Window(NamedTuple):
    """Lane i has matrix `first + i`: its tokens from `begin` to `end`, and the tiles of tokens up to its last."""

    first: gl.tensor
    begin: gl.tensor
    end: gl.tensor
    tiles: gl.tensor


@gluon.jit
def prefetch_index(groups: Groups) -> None:
    """Windows are read one after another, so this asks for them all at once."""
    PER_LINE: gl.constexpr = 1024 // groups.index.dtype.element_ty.primitive_bitwidth
    prefetch(groups.index + gl.minimum(lane() * PER_LINE, groups.matrices - 1))


@gluon.jit
def first_window() -> Window:
    """The one before matrix 0."""
    zero = gl.to_tensor(0)
    return Window(zero - LANES, zero, zero, zero)


@gluon.jit
def _next_window(
    window: Window, groups: Groups, tokens: gl.tensor, COLUMNS: gl.constexpr, MASKED: gl.constexpr, GUESS: gl.constexpr
) -> Window:
    """An offset is raised to the one before it and cut to `tokens`, so that none can lead out of bounds."""
    first = window.first + LANES
    entry = gl.load(groups.index + first + lane(), first + lane() < groups.matrices, 0, volatile=GUESS)
    end = gl.minimum(gl.maximum(entry, 0), tokens).to(gl.int32)
    if MASKED:
        begin = gl.to_tensor(0)
    else:
        before = from_lane(window.end, LANES - 1)
        end = gl.maximum(end, before)
        for step in gl.static_range(5):
            end = gl.maximum(end, from_below(end, 1 << step, 0))
        begin = from_below(end, 1, before)
    tiles = gl.cdiv(end - begin, COLUMNS)
    for step in gl.static_range(5):
        tiles += from_below(tiles, 1 << step, 0)
    return Window(first, begin, end, tiles + from_lane(window.tiles, LANES - 1))


@gluon.jit
def find_tile(
    number: gl.tensor, window: Window, groups: Groups, rows: gl.tensor, tokens: gl.tensor,
    ROWS: gl.constexpr, COLUMNS: gl.constexpr, MASKED: gl.constexpr, GUESS: gl.constexpr,
) -> tuple[Window, Tile]:  # fmt: skip
    """A tile of ROWS of the weight's rows by COLUMNS tokens. Numbers may only grow from call to call.

    Past the last tile, the matrix is -1 and `column` is the last offset.
    A GUESS may be made before the preceding kernel has ended: it leaves no stale entry in the L1.
    """
    down = gl.cdiv(rows, ROWS)
    across = number // down
    passed = count_lanes(window.tiles <= across)
    while (passed == LANES) & (window.first + LANES < groups.matrices):
        window = _next_window(window, groups, tokens, COLUMNS, MASKED, GUESS)
        passed = count_lanes(window.tiles <= across)
    owner = gl.minimum(passed, LANES - 1)
    begin, end = from_lane(window.begin, owner), from_lane(window.end, owner)
    within = number - (from_lane(window.tiles, owner) - gl.cdiv(end - begin, COLUMNS)) * down
    if passed == LANES:
        tile = Tile(gl.to_tensor(-1), gl.to_tensor(0), end, rows, end)
    elif end - begin <= COLUMNS:  # as most are, which spares the divisions
        tile = Tile(window.first + owner, within * ROWS, begin, rows, end)
    else:
        GROUP: gl.constexpr = SWIZZLE_COLUMNS // COLUMNS
        first, in_group = within // (GROUP * down) * GROUP, within % (GROUP * down)
        width = gl.minimum(gl.cdiv(end - begin, COLUMNS) - first, GROUP)
        tile = Tile(
            window.first + owner, in_group // width * ROWS, begin + (first + in_group % width) * COLUMNS, rows, end
        )
    return window, tile


@gluon.jit
def slot_tile(
    number: gl.tensor, slots: Slots, expert_map: ExpertMap, rows: gl.tensor, by: DecodeDivisors
) -> tuple[gl.tensor, Tile]:
    """A block's slot, and its tile, whose one column is the slot's token. A skipped slot has the matrix -1.

    `expert_map` may be `()`. The loads are volatile, so this may also guess before the preceding kernel has ended.
    """
    slot = quotient(number, by.down)
    matrix = gl.load(slots.ids + slot, volatile=True).to(gl.int64)
    if len(expert_map) > 0:
        listed = (matrix >= 0) & (matrix < expert_map.size)
        matrix = gl.load(expert_map.entries + matrix, listed, -1, volatile=True)
    matrix = gl.where((matrix >= 0) & (matrix < slots.matrices), matrix, -1).to(gl.int32)
    row, token = number - slot * gl.cdiv(rows, WARPGROUP_ROWS), slot // slots.per_row
    return slot, Tile(matrix, row * WARPGROUP_ROWS, token, rows, token + 1)
