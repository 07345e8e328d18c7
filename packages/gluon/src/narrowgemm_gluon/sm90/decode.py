"""The pipeline for few tokens, which is bound by reading the weight: one warpgroup to each 64 rows and part of K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from . import cluster, handoff
from .compat import barrier, tma_load
from .epilogue import load_factors, store_direct
from .fragments import CHUNK, STEP, STRIP, chunks_of, joined, zero_sum
from .left_operand import operand, pick_up
from .loads import allocate_left, load_left, prefetch_left
from .overlap import await_predecessor, release_successor
from .ragged import pulled_back, stored_sides
from .scales import accumulate, columns_at, load_run, rows_at


@gluon.jit
def _expect(
    full: gl.shared_memory_descriptor, eighths: gl.tensor, wanted: gl.tensor,
    LEFT: gl.constexpr, RIGHT: gl.constexpr, TRIED: gl.constexpr,
) -> None:  # fmt: skip
    """LEFT bytes and 4 to 7 eighths of RIGHT. Gluon takes only a constant, so each count has a branch."""
    if TRIED == 4:
        mbarrier.expect(full, LEFT + RIGHT // 2, wanted)
    elif eighths == TRIED:
        mbarrier.expect(full, LEFT + RIGHT * TRIED // 8, wanted)
    else:
        _expect(full, eighths, wanted, LEFT, RIGHT, TRIED - 1)


@gluon.jit
def _fill(
    left: gl.tuple,
    right: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    corner: gl.tuple,
    step: gl.tensor,
    wanted: gl.tensor,
    MODE: gl.constexpr,
) -> None:
    COLUMNS: gl.constexpr = ring[2].shape[1]
    STEPS: gl.constexpr = ring[2].shape[2] // STEP
    full = ring[3].index(stage)
    LEFT: gl.constexpr = STEPS * STRIP * MODE.left_step_bytes
    RIGHT: gl.constexpr = STEPS * COLUMNS * STEP * MODE.right_bytes
    if len(right) == 2:
        mbarrier.expect(full, LEFT + RIGHT, wanted)
    else:
        _expect(full, right[2], wanted, LEFT, RIGHT, 7)
    load_left(left, ring, stage, full, corner, step, wanted, MODE)
    tma_load(right[0], [corner[0] * right[1] + corner[2], step * STEP], full, ring[2].index(stage), wanted)


@gluon.jit
def _add_stage(
    total: gl.tensor, ring: gl.tuple, stage: gl.tensor, run: gl.tuple, corner: gl.tuple, MODE: gl.constexpr
) -> gl.tensor:
    """Each step is expanded while the one before it multiplies."""
    STEPS: gl.constexpr = ring[2].shape[2] // STEP
    short = total if MODE.summing == "direct" else gl.zeros_like(total)
    scales: gl.tuple = ()
    for step in gl.static_range(STEPS):
        right, rows = ring[2].index(stage).slice(step * STEP, STEP, 1), rows_at(run, step)
        left = operand(ring[0], pick_up(ring[0], ring[1], stage, step, MODE), step, rows, right, MODE)
        if MODE.summing == "stepwise" and step > 0:
            short = hopper.warpgroup_mma_wait(0, [short])
            total = accumulate((total,), (short,), scales[0], scales[1], 0, MODE)[0]
        adds = MODE.summing == "direct" or (MODE.summing == "short" and step > 0)
        short = hopper.warpgroup_mma(left, right.permute([1, 0]), short, use_acc=adds, is_async=True)
        scales = (rows, columns_at(run, step, corner, MODE))
    short = hopper.warpgroup_mma_wait(0, [short])
    return short if MODE.summing == "direct" else accumulate((total,), (short,), scales[0], scales[1], 0, MODE)[0]


@gluon.jit
def _add_parts(parts: gl.tensor, count: gl.tensor, like: gl.tensor) -> gl.tensor:
    """As many loads are in flight together as 128 registers hold."""
    TOGETHER: gl.constexpr = min(8, 256 // like.shape[1])
    total = gl.zeros_like(like)
    for first in range(0, count, TOGETHER):
        loaded: gl.tuple = ()
        for i in gl.static_range(TOGETHER):
            loaded += (handoff.restore(parts + (first + i) * STRIP * like.shape[1], like, first + i < count),)
        for i in gl.static_range(TOGETHER):
            total += loaded[i]
    return total


@gluon.jit
def _hand_over(total: gl.tensor, parts: gl.tensor, counter: gl.tensor, seen: gl.tensor) -> gl.tuple:
    """Whether this block is its tile's last to end, and then the sum of all its `parts`."""
    SIZE: gl.constexpr = STRIP * total.shape[1]
    handoff.mark(counter, seen)
    handoff.save(parts + gl.program_id(1) * SIZE, total)
    last = handoff.arrives_last(counter, gl.num_programs(1))
    if last:
        total = _add_parts(parts, gl.num_programs(1), total)
        handoff.wipe(counter)
    return last, total


@gluon.jit(do_not_specialize=["left_lines", "right_lines", "rows", "columns", "K", "eighths", "ahead"])
def decode_gemm(
    left_data: gl.tensor, left_tiles: tma.tensor_descriptor, offsets: tma.tensor_descriptor, left_lines: gl.tensor,
    right_tiles: tma.tensor_descriptor, right_lines: gl.tensor,
    row_scales: gl.tensor, row_strides: gl.tuple, column_scales: gl.tensor, column_strides: gl.tuple,
    biases: gl.tensor, bias_strides: gl.tuple, out: gl.tensor, out_strides: gl.tuple,
    scratch: gl.tensor, rows: gl.tensor, columns: gl.tensor, K: gl.tensor, MODE: gl.constexpr,
    eighths: gl.tensor, ahead: gl.tensor, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """A tile's parts of K are either a cluster's blocks, or the grid's second axis.

    A stage is at most 512 of K, so a short sum is never longer.
    Given `eighths`, `right_tiles` loads only that much of a tile. The rest feeds outputs that are not stored.
    """
    COLUMNS: gl.constexpr = right_tiles.block_shape[0]
    STEPS: gl.constexpr = right_tiles.block_shape[1] // STEP
    HALF: gl.constexpr = max(CHUNK, COLUMNS // 2)
    TOKENS: gl.constexpr = STRIP if MODE.swapped else COLUMNS
    left = (left_tiles, left_tiles if offsets is None else offsets, left_lines)
    right = (right_tiles, right_lines) + (() if eighths is None else (eighths,))
    sides = ((row_scales, row_strides, rows), (column_scales, column_strides, columns), K)
    bias = () if biases is None else (biases, bias_strides, columns if MODE.swapped else rows)
    tile, rank, clustered = cluster.place()
    part, splits = rank + gl.program_id(1), clustered * gl.num_programs(1)
    across, down, stages = gl.cdiv(columns, COLUMNS), gl.cdiv(rows, STRIP), gl.cdiv(K, STEPS * STEP)
    corner = (tile // across // down, tile // across % down * STRIP, tile % across * COLUMNS)
    corner = pulled_back(corner, rows, columns, TOKENS, MODE)
    parts, counters = handoff.carve(scratch, gl.num_programs(0).to(gl.int64) * splits * STRIP * COLUMNS)
    first = stages * part // splits
    count = stages * (part + 1) // splits - first
    if not MODE.swapped:
        prefetched = gl.where(corner[2] == 0, gl.minimum(ahead, count * STEPS), 0)
        prefetch_left(left_data, left, sides[0], corner, first * STEPS, prefetched, STRIP, MODE)

    rights = gl.allocate_shared_memory(right_tiles.dtype, [STAGES, COLUMNS, STEPS * STEP], right_tiles.layout)
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    ring = allocate_left(left, STAGES, MODE) + (rights, barriers)
    for i in gl.static_range(STAGES):
        mbarrier.init(barriers.index(i), count=1)
    await_predecessor()
    for i in gl.static_range(STAGES):
        _fill(left, right, ring, gl.to_tensor(i), corner, (first + i) * STEPS, i < count, MODE)

    total = zero_sum(COLUMNS, MODE)
    next_run = load_run(sides, corner, first * STEPS, (total,), MODE)
    owned = cluster.owned_columns(rank, clustered, COLUMNS)
    corners = [(corner[0], corner[1], corner[2] + start) for start in (owned[0], HALF)]
    factors = [load_factors(zero_sum(HALF, MODE), at, sides, bias, MODE) for at in corners[: COLUMNS // HALF]]
    seen = gl.to_tensor(0).to(gl.int64)
    if gl.num_programs(1) > 1:
        seen = handoff.glance(counters + tile)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for i in range(count):
        if i == gl.maximum(count - STAGES, 0):  # any sooner, and its prefetch competes with these loads
            release_successor()
        step = (first + i) * STEPS
        run, next_run = next_run, load_run(sides, corner, step + STEPS, (total,), MODE)
        mbarrier.wait(ring[3].index(stage), phase)
        total = _add_stage(total, ring, stage, run, corner, MODE)
        barrier()
        _fill(left, right, ring, stage, corner, step + STAGES * STEPS, i + STAGES < count, MODE)
        phase ^= (stage == STAGES - 1).to(gl.int32)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)

    finishes = gl.num_programs(1) == 1
    if gl.num_programs(1) > 1:
        parts += tile.to(gl.int64) * splits * STRIP * COLUMNS
        finishes, total = _hand_over(total, parts, counters + tile, seen)
    if finishes:
        chunks, stored = chunks_of(total, MODE), stored_sides(sides, corner, TOKENS, MODE)
        stored = (stored[0], stored[1][:2] + (gl.minimum(stored[1][2], corner[2] + owned[1]),))
        half = chunks[: HALF // CHUNK]
        if clustered > 1:
            half = cluster.add_parts(chunks, clustered, owned)
        store_direct(out, out_strides, joined(half, MODE), factors[0], corners[0], stored, MODE)
        if clustered > 1:
            cluster.leave()
        elif HALF < COLUMNS:
            store_direct(out, out_strides, joined(chunks[HALF // CHUNK :], MODE), factors[1], corners[1], stored, MODE)
