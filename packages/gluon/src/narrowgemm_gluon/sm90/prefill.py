"""The pipeline for many tokens, which is bound by wgmma: a persistent TMA warp feeding two warpgroups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from . import handoff
from .compat import tma_load
from .epilogue import load_factors, store_direct, store_staged
from .fragments import STEP, STRIP, halves
from .loads import allocate_barriers, allocate_left, load_left, prefetch_left
from .overlap import await_predecessor, release_successor
from .prefill_loops import advance, chained, in_turns, stepwise
from .ragged import stored_sides
from .scales import addresses
from .stream_k import TILE_ROWS, job_count, locate, sharers

_POLLS = gl.constexpr(16)  # about ten microseconds
_PREFETCHED_STEPS = gl.constexpr(4)


@gluon.jit
def _produce(
    left: gl.tuple, right: gl.tuple, ring: gl.tuple, work: gl.tuple, TILE: gl.constexpr, MODE: gl.constexpr
) -> None:
    panels, right_lines = right
    at = (gl.to_tensor(0), gl.to_tensor(1))
    for job in range(job_count(work)):
        _, corner, begin, end = locate(job, work, TILE.columns, MODE)
        line = corner[0] * right_lines + corner[2]
        for step in range(begin * TILE.steps, end * TILE.steps):
            stage, full = at[0], ring[3].index(at[0])
            mbarrier.wait(ring[4].index(stage), at[1])
            mbarrier.expect(full, TILE_ROWS * MODE.left_step_bytes + TILE.columns * STEP * MODE.right_bytes)
            load_left(left, ring, stage, full, corner, step, True, MODE)
            for panel in gl.static_range(len(panels)):
                tma_load(panels[panel], [line + 128 * panel, step * STEP], full, ring[2][panel].index(stage))
            at = advance(at, 1, ring)


@gluon.jit
def _add_saved(source: gl.tensor, total: gl.tuple) -> gl.tuple:
    added: gl.tuple = ()
    for panel in gl.static_range(len(total)):
        added += (total[panel] + handoff.restore(source + panel * STRIP * 128, total[panel]),)
    return added


@gluon.jit
def _join_parts(
    total: gl.tuple, scratch: gl.tuple, first: gl.tensor, last: gl.tensor, GROUP: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.tuple:
    """Whether this block finishes a split tile, and if so its whole sum, added from the last part down.

    A block has at most one tile's final part and one earlier part, so it needs two slots.
    """
    SLOT: gl.constexpr = TILE_ROWS * COLUMNS
    block, parts, counter = gl.program_id(0), scratch[0] + GROUP * STRIP * COLUMNS, scratch[1] + 2 * last + GROUP
    finishes, source = gl.to_tensor(False), last - 1
    if block == last:
        finishes = handoff.others_arrive_soon(counter, last - first + 1, _POLLS)
    if not finishes:
        seen = handoff.glance(counter)
        for panel in gl.static_range(len(total)):
            handoff.save(parts + (2 * block + (block == last)) * SLOT + panel * STRIP * 128, total[panel])
        handoff.mark(counter, seen)
        finishes, source = handoff.arrives_last(counter, last - first + 1), last
        total = [gl.zeros_like(part) for part in total]
    if finishes:
        for other in range(source, first - 1, -1):
            total = _add_saved(parts + (2 * other + (other == last)) * SLOT, total)
        handoff.wipe(counter)
    return finishes, total


@gluon.jit
def _emit(
    total: gl.tensor,
    START: gl.constexpr,
    corner: gl.tuple,
    sides: gl.tuple,
    bias: gl.tuple,
    out: gl.tuple,
    TILE: gl.constexpr,
    MODE: gl.constexpr,
) -> None:
    """Finish and store the tile's columns from START on, a few at a time."""
    if total.shape[1] > TILE.staged:
        low, high = halves(total, MODE)
        _emit(low, START, corner, sides, bias, out, TILE, MODE)
        _emit(high, START + low.shape[1], corner, sides, bias, out, TILE, MODE)
    else:
        here = (corner[0], corner[1], corner[2] + START)
        factors = load_factors(total, here, sides, bias, MODE)
        if len(out[1]) == 1:
            store_staged(out[0], out[1][0], START // TILE.staged, total, factors, here, MODE)
        else:
            store_direct(out[0], out[1], total, factors, here, sides, MODE)


@gluon.jit
def _prefetch_factor(
    side: gl.tuple, matrix: gl.tensor, first: gl.tensor, COUNT: gl.constexpr, BLOCK: gl.constexpr
) -> None:
    """Into the L1 now, so that the epilogue does not wait on memory while wgmma idles."""
    lines = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * 8 % COUNT
    found = addresses(side, matrix, gl.to_tensor(0), gl.minimum(first + lines, side[2] - 1), BLOCK)
    gl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [found], gl.int32, False, 1)


@gluon.jit
def _consume(
    ring: gl.tuple, work: gl.tuple, scratch: gl.tuple, sides: gl.tuple, bias: gl.tuple, out: gl.tuple,
    GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr,
) -> None:  # fmt: skip
    at = (gl.to_tensor(0), gl.to_tensor(0))
    for job in range(job_count(work)):
        tile, tile_corner, begin, end = locate(job, work, TILE.columns, MODE)
        matrix, row, column = tile_corner[0], tile_corner[1] + GROUP * STRIP, tile_corner[2]
        if MODE.rows.place == "after":
            _prefetch_factor(sides[0], matrix, row, STRIP, MODE.rows.block)
        if MODE.columns.place == "after":
            _prefetch_factor(sides[1], matrix, column, TILE.columns, MODE.columns.block)
        if len(bias) > 0:
            _prefetch_factor(bias, matrix, column if MODE.swapped else row, TILE.columns if MODE.swapped else STRIP, 1)
        if TILE.loop == "stepwise":
            at, total = stepwise(ring, at, begin, end, sides, (matrix, row, column), GROUP, TILE, MODE)
        elif TILE.loop == "turns":
            at, total = in_turns(ring, at, end - begin, GROUP, TILE, MODE)
        else:
            at, total = chained(ring, at, end - begin, GROUP, TILE, MODE)
        if TILE.loop == "turns":  # worked out anew, so that it takes no registers from the loop
            again = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [job], gl.int32, False, 1)
            tile, tile_corner, begin, end = locate(again, work, TILE.columns, MODE)
            matrix, row, column = tile_corner[0], tile_corner[1] + GROUP * STRIP, tile_corner[2]
        finishes = end - begin == work[2]
        if not finishes:
            first, last = sharers(tile, work)
            finishes, total = _join_parts(total, scratch, first, last, GROUP, TILE.columns)
        if finishes:
            inner, stored = stored_sides(sides, tile_corner, TILE.tokens, MODE)
            target = out[0]
            if len(out) > 2:
                if inner:
                    target = out[2]
            for panel in gl.static_range(len(total)):
                _emit(total[panel], 128 * panel, (matrix, row, column), stored, bias, (target, out[1]), TILE, MODE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["left_lines", "right_lines", "rows", "columns", "K", "tiles", "split"])
def prefill_gemm(
    left_data: gl.tensor, left_tiles: tma.tensor_descriptor, offsets: tma.tensor_descriptor, left_lines: gl.tensor,
    right_tiles: tma.tensor_descriptor, right_lines: gl.tensor,
    row_scales: gl.tensor, row_strides: gl.tuple, column_scales: gl.tensor, column_strides: gl.tuple,
    biases: gl.tensor, bias_strides: gl.tuple, out: gl.tensor, out_strides: gl.tuple,
    scratch: gl.tensor, rows: gl.tensor, columns: gl.tensor, K: gl.tensor, MODE: gl.constexpr,
    second_panel: tma.tensor_descriptor, inner_out: tma.tensor_descriptor,
    tiles: gl.tensor, split: gl.tensor, TILE: gl.constexpr,
) -> None:  # fmt: skip
    """If TMA can address `out`, it is a descriptor with no strides, and `inner_out` is one less the last tile."""
    STAGES: gl.constexpr = TILE.stages
    left = (left_tiles, left_tiles if offsets is None else offsets, left_lines)
    panels = (right_tiles,) if second_panel is None else (right_tiles, second_panel)
    sides = ((row_scales, row_strides, rows), (column_scales, column_strides, columns), K)
    bias = () if biases is None else (biases, bias_strides, columns if MODE.swapped else rows)
    work = (columns, rows, gl.cdiv(K, TILE.steps * STEP), split, tiles)
    if not MODE.swapped:
        _, corner, begin, _ = locate(0, work, TILE.columns, MODE)
        prefetched = gl.where(corner[2] == 0, _PREFETCHED_STEPS, 0)
        prefetch_left(left_data, left, sides[0], corner, begin * TILE.steps, prefetched, TILE_ROWS, MODE)

    rights = [gl.allocate_shared_memory(panel.dtype, [STAGES] + panel.block_shape, panel.layout) for panel in panels]
    ring = allocate_left(left, STAGES, MODE) + (rights, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2))
    outs: gl.tuple = ()
    for _ in gl.static_range(2):
        if out_strides is None:
            staging = gl.allocate_shared_memory(out.dtype, [TILE.buffers] + out.block_shape, out.layout)
            outs += ((out, (staging,)) + (() if inner_out is None else (inner_out,)),)
        else:
            outs += ((out, out_strides),)
    room = handoff.carve(scratch, 2 * gl.num_programs(0) * TILE_ROWS * TILE.columns)
    await_predecessor()
    release_successor()
    gl.warp_specialize(
        [
            (_consume, (ring, work, room, sides, bias, outs[0], gl.constexpr(0), TILE, MODE)),
            (_consume, (ring, work, room, sides, bias, outs[1], gl.constexpr(1), TILE, MODE)),
            (_produce, (left, (panels, right_lines), ring, work, TILE, MODE)),
        ],
        [4, 1],
        [240, 24],
    )
