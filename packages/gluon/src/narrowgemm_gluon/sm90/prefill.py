"""The pipeline for many tokens, which is bound by wgmma: a persistent TMA warp feeding two warpgroups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from . import handoff
from .consumer import pass_turn
from .epilogue import load_factors, store_direct, store_staged
from .fragments import CHUNK, STEP, STRIP, joined, part
from .loads import prefetch_left
from .overlap import await_predecessor
from .prefill_loops import chained, in_turns
from .producer import produce
from .ring import allocate
from .scaled_loops import leapfrogging, stepwise
from .scales import addresses
from .stream_k import TILE_ROWS, job_count, locate, sharers

_POLLS = gl.constexpr(16)  # about ten microseconds
_PREFETCHED_STEPS = gl.constexpr(4)


@gluon.jit
def _add_saved(source: gl.tensor, total: gl.tuple) -> gl.tuple:
    added: gl.tuple = ()
    for i in gl.static_range(len(total)):
        added += (total[i] + handoff.restore(source + i * STRIP * CHUNK, total[i]),)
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
        slot = parts + (2 * block + (block == last)) * SLOT
        for i in gl.static_range(len(total)):
            handoff.save(slot + i * STRIP * CHUNK, total[i])
        handoff.mark(counter, seen)
        finishes, source = handoff.arrives_last(counter, last - first + 1), last
        total = [gl.zeros_like(chunk) for chunk in total]
    if finishes:
        for other in range(source, first - 1, -1):
            total = _add_saved(parts + (2 * other + (other == last)) * SLOT, total)
        handoff.wipe(counter)
    return finishes, total


@gluon.jit
def _emit(
    total: gl.tuple, corner: gl.tuple, sides: gl.tuple, bias: gl.tuple, out: gl.tuple,
    TILE: gl.constexpr, MODE: gl.constexpr,
) -> None:  # fmt: skip
    """Finish and store the tile's columns, a few at a time. The last few may repeat some, with the same bits."""
    FILLS: gl.constexpr = TILE.fills
    LAST: gl.constexpr = TILE.columns - TILE.staged
    for fill in gl.static_range(FILLS):
        some = joined(part(total, fill * TILE.staged if fill < FILLS - 1 else LAST, TILE.staged), MODE)
        here = (corner[0], corner[1], corner[2] + gl.minimum(fill * TILE.staged, LAST))
        factors = load_factors(some, here, sides, bias, MODE)
        if len(out[1]) == 1:
            store_staged(out[0], out[1][0], fill, some, factors, here, MODE)
        else:
            store_direct(out[0], out[1], some, factors, here, sides, MODE)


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
    if TILE.loop == "stepwise" and GROUP == 1:
        pass_turn(GROUP)
    for job in range(job_count(work)):
        tile, tile_corner, begin, end = locate(job, work, TILE.columns)
        matrix, row, column = tile_corner[0], tile_corner[1] + GROUP * STRIP, tile_corner[2]
        await_predecessor()
        if MODE.rows.place == "after":
            _prefetch_factor(sides[0], matrix, row, STRIP, MODE.rows.block)
        if MODE.columns.place == "after":
            _prefetch_factor(sides[1], matrix, column, TILE.columns, MODE.columns.block)
        if len(bias) > 0:
            _prefetch_factor(bias, matrix, column if MODE.swapped else row, TILE.columns if MODE.swapped else STRIP, 1)
        steps = gl.minimum(end * TILE.steps, work[5]) - begin * TILE.steps
        if TILE.loop == "stepwise":
            at, total = stepwise(ring, at, begin, end, sides, (matrix, row, column), GROUP, TILE, MODE)
        elif TILE.loop == "leapfrog":
            at, total = leapfrogging(ring, at, begin, end, sides, (matrix, row, column), GROUP, TILE, MODE)
        elif TILE.loop == "turns":
            at, total = in_turns(ring, at, steps, GROUP, TILE, MODE)
        else:
            at, total = chained(ring, at, steps, GROUP, TILE, MODE)
        if TILE.columns >= 192 and TILE.loop != "direct":  # worked out anew, to leave the loop its registers
            again = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [job], gl.int32, False, 1)
            tile, tile_corner, begin, end = locate(again, work, TILE.columns)
            matrix, row, column = tile_corner[0], tile_corner[1] + GROUP * STRIP, tile_corner[2]
        finishes = end - begin == work[2]
        if not finishes:
            first, last = sharers(tile, work)
            finishes, total = _join_parts(total, scratch, first, last, GROUP, TILE.columns)
        if finishes:
            _emit(total, (matrix, row, column), sides, bias, out, TILE, MODE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["left_lines", "right_lines", "rows", "columns", "K", "tiles", "split"])
def prefill_gemm(
    left_data: gl.tensor, left_tiles: tma.tensor_descriptor, left_other: tma.tensor_descriptor, left_lines: gl.tensor,
    right_tiles: tma.tensor_descriptor, right_edge: tma.tensor_descriptor, right_lines: gl.tensor,
    row_scales: gl.tensor, row_strides: gl.tuple, column_scales: gl.tensor, column_strides: gl.tuple,
    biases: gl.tensor, bias_strides: gl.tuple, out: gl.tensor, out_strides: gl.tuple,
    scratch: gl.tensor, rows: gl.tensor, columns: gl.tensor, K: gl.tensor, MODE: gl.constexpr,
    tiles: gl.tensor, split: gl.tensor, TILE: gl.constexpr,
) -> None:  # fmt: skip
    """`left_other` is a plain operand's edge, or MXFP4's offsets. If TMA can address `out`, it has no strides."""
    left = (left_tiles, left_tiles if left_other is None else left_other, left_lines)
    right = (right_tiles, right_edge, right_lines)
    sides = ((row_scales, row_strides, rows), (column_scales, column_strides, columns), K)
    bias = () if biases is None else (biases, bias_strides, columns if MODE.swapped else rows)
    work = (columns, rows, gl.cdiv(K, TILE.steps * STEP), split, tiles, gl.cdiv(K, STEP))
    if not MODE.swapped:
        _, corner, begin, _ = locate(0, work, TILE.columns)
        prefetched = gl.where(corner[2] == 0, _PREFETCHED_STEPS, 0)
        prefetch_left(left_data, left, sides[0], corner, begin * TILE.steps, prefetched, TILE_ROWS, MODE)

    ring = allocate(left, right, TILE, MODE)
    outs: gl.tuple = ()
    for _ in gl.static_range(2):
        if out_strides is None:
            staging = gl.allocate_shared_memory(out.dtype, [TILE.buffers] + out.block_shape, out.layout)
            outs += ((out, (staging,)),)
        else:
            outs += ((out, out_strides),)
    room = handoff.carve(scratch, 2 * gl.num_programs(0) * TILE_ROWS * TILE.columns)
    gl.warp_specialize(
        [
            (_consume, (ring, work, room, sides, bias, outs[0], gl.constexpr(0), TILE, MODE)),
            (_consume, (ring, work, room, sides, bias, outs[1], gl.constexpr(1), TILE, MODE)),
            (produce, (left, right, ring, work, TILE, MODE)),
        ],
        [4, 1],
        [240, 24],
    )
