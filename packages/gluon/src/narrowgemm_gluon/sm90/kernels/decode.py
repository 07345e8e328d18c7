"""The kernel for few tokens, which is bound by reading the weight: a warpgroup for each 64 rows and part of K.

The warpgroup is its own producer: once it has multiplied a stage, it starts the loads that fill that stage again.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..ptx import cluster
from ..ptx.compat import barrier, tma_load
from ..ptx.division import quotient
from ..ptx.fragments import CHUNK, K_TILE, WARPGROUP_ROWS, chunks_of, joined, zero_accumulator
from ..ptx.pdl import grid_dependency_wait, launch_dependents
from ..ptx.tensor_maps import map_prefetches, prefetch_maps
from .epilogue import DirectOutput, in_order, load_factors, store_direct
from .grouped_scheduler import ExpertMap, Slots, slot_tile
from .mainloops import multiply_stage
from .operand_a import BuffersA, OperandA, allocate_a, load_a, operand_a, prefetch_a
from .row_order import GateOrder
from .scales import ScaleTensors, Strided, load_batch, scales_of
from .scheduler import DecodeDivisors, Tile, decode_tile, pulled_back, shifted, without_overlap
from .split_k import peek, reduce_decode, workspace_in


class OperandB(NamedTuple):
    """`tiles` loads `eighths` eighths of a tile's rows, or all if that is None. The rest feeds no stored output."""

    tiles: tma.tensor_descriptor
    matrix_rows: gl.tensor
    eighths: gl.tensor


class Stages(NamedTuple):
    """Each has a few K tiles of both operands, and a barrier that says it is full."""

    a: BuffersA
    b: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor


@gluon.jit
def _expect(
    full: gl.shared_memory_descriptor, eighths: gl.tensor, wanted: gl.tensor,
    A_BYTES: gl.constexpr, B_BYTES: gl.constexpr, TRIED: gl.constexpr,
) -> None:  # fmt: skip
    """A_BYTES and 4 to 7 eighths of B_BYTES. Gluon takes only a constant, so each count has a branch."""
    if TRIED == 4:
        mbarrier.expect(full, A_BYTES + B_BYTES // 2, wanted)
    elif eighths == TRIED:
        mbarrier.expect(full, A_BYTES + B_BYTES * TRIED // 8, wanted)
    else:
        _expect(full, eighths, wanted, A_BYTES, B_BYTES, TRIED - 1)


@gluon.jit
def _fill(
    a: OperandA, b: OperandB, stages: Stages, stage: gl.tensor, tile: Tile, k_tile: gl.tensor, wanted: gl.tensor,
    TOKENS: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Start the loads of a stage, from `k_tile` on. B's box has TOKENS rows, unless it has `eighths`."""
    K_TILES: gl.constexpr = stages.b.shape[2] // K_TILE
    A_BYTES: gl.constexpr = K_TILES * WARPGROUP_ROWS * TRAITS.a_row_bytes
    B_BYTES: gl.constexpr = K_TILES * TOKENS * K_TILE * TRAITS.b_bytes
    full = stages.full.index(stage)
    if b.eighths is None:
        mbarrier.expect(full, A_BYTES + B_BYTES, wanted)
    else:
        _expect(full, b.eighths, wanted, A_BYTES, B_BYTES, 7)
    load_a(a, stages.a, stage, full, tile, k_tile, wanted, TRAITS)
    tma_load(b.tiles, [tile.matrix * b.matrix_rows + tile.column, k_tile * K_TILE], full, stages.b.index(stage), wanted)


@gluon.jit(do_not_specialize=["a_matrix_rows", "b_matrix_rows", "rows", "columns", "K", "eighths", "prefetched"])
def decode_gemm(
    a_data: gl.tensor, a_tiles: tma.tensor_descriptor, a_other: tma.tensor_descriptor, a_matrix_rows: gl.tensor,
    b_tiles: tma.tensor_descriptor, b_matrix_rows: gl.tensor,
    scale_tensors: ScaleTensors, bias: Strided, bias_order: GateOrder, out: gl.tensor, out_strides: gl.tuple,
    scratch: gl.tensor, rows: gl.tensor, columns: gl.tensor, K: gl.tensor, TRAITS: gl.constexpr,
    eighths: gl.tensor, prefetched: gl.tensor, slots: Slots, expert_map: ExpertMap, by: DecodeDivisors,
    GATE: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """The blocks that split a tile's K are either a cluster, or the grid's second axis. `slots` may be `()`."""
    BY_SLOT: gl.constexpr = len(slots) > 0
    COLUMNS: gl.constexpr = b_tiles.block_shape[0]
    K_TILES: gl.constexpr = b_tiles.block_shape[1] // K_TILE
    LOADED: gl.constexpr = 1 if BY_SLOT else COLUMNS
    HALF: gl.constexpr = max(CHUNK, COLUMNS // 2)  # no block of a cluster owns more columns
    TOKENS: gl.constexpr = WARPGROUP_ROWS if TRAITS.swapped else COLUMNS
    prefetch_maps(map_prefetches("decode_gemm", a_data, a_tiles, a_other, a_matrix_rows, b_tiles))
    a, b = operand_a(a_tiles, a_other, a_matrix_rows), OperandB(b_tiles, b_matrix_rows, eighths)
    scales = scales_of(scale_tensors, K)
    output, bias = DirectOutput(out, *out_strides), in_order(bias, bias_order)
    block = cluster.place()
    split, splits = block.rank + gl.program_id(1), block.size * gl.num_programs(1)
    iterations = gl.cdiv(K, K_TILES * K_TILE)
    if BY_SLOT:
        _, tile = slot_tile(block.cluster, slots, expert_map, rows, by)
        leads = tile.matrix >= 0
    else:
        tile = pulled_back(decode_tile(block.cluster, rows, columns, by, COLUMNS), TOKENS, TRAITS)
        leads = tile.column == 0
    workspace = workspace_in(scratch, gl.num_programs(0).to(gl.int64) * splits * WARPGROUP_ROWS * COLUMNS)
    first = quotient(iterations * split, by.splits)
    count = quotient(iterations * (split + 1), by.splits) - first
    if not TRAITS.swapped:
        ahead = gl.where(leads, gl.minimum(prefetched, count * K_TILES), 0)
        prefetch_a(a_data, a, scales, tile, first * K_TILES, ahead, WARPGROUP_ROWS, TRAITS)

    b_buffers = gl.allocate_shared_memory(b_tiles.dtype, [STAGES, COLUMNS, K_TILES * K_TILE], b_tiles.layout)
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    stages = Stages(allocate_a(a, STAGES, TRAITS), b_buffers, barriers)
    for i in gl.static_range(STAGES):
        mbarrier.init(barriers.index(i), count=1)
    grid_dependency_wait()
    if BY_SLOT:
        slot, tile = slot_tile(block.cluster, slots, expert_map, rows, by)
        if tile.matrix < 0:
            return
        output = DirectOutput(out + (slot - tile.column).to(gl.int64) * output.column_stride, *out_strides)
    for i in gl.static_range(STAGES):
        _fill(a, b, stages, gl.to_tensor(i), tile, (first + i) * K_TILES, i < count, LOADED, TRAITS)

    accumulator = zero_accumulator(COLUMNS, TRAITS)
    next_batch = load_batch(scales, tile, first * K_TILES, (accumulator,), TRAITS)
    owned = cluster.owned_columns(block.rank, by.cluster, COLUMNS)
    halves = [shifted(tile, 0, start) for start in (owned.begin, HALF)]
    like = zero_accumulator(HALF, TRAITS)
    factors = [load_factors(like, scales, bias, piece, TRAITS) for piece in halves[: COLUMNS // HALF]]
    seen = gl.to_tensor(0).to(gl.int64)
    if gl.num_programs(1) > 1:
        seen = peek(workspace.semaphores + block.cluster)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for i in range(count):
        if i == gl.maximum(count - STAGES, 0):  # any sooner, and the next kernel's prefetch competes with these loads
            launch_dependents()
        k_tile = (first + i) * K_TILES
        batch, next_batch = next_batch, load_batch(scales, tile, k_tile + K_TILES, (accumulator,), TRAITS)
        mbarrier.wait(stages.full.index(stage), phase)
        accumulator = multiply_stage(accumulator, stages.a, stages.b, stage, batch, tile, TRAITS)
        if i + STAGES < count:  # a branch, so that the last stages skip the barriers and fences of a fill
            barrier()
            _fill(a, b, stages, stage, tile, k_tile + STAGES * K_TILES, True, LOADED, TRAITS)
        phase ^= (stage == STAGES - 1).to(gl.int32)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)

    finishes = gl.num_programs(1) == 1
    if gl.num_programs(1) > 1:
        partials = workspace.partials + block.cluster.to(gl.int64) * splits * WARPGROUP_ROWS * COLUMNS
        finishes, accumulator = reduce_decode(accumulator, partials, workspace.semaphores + block.cluster, seen)
    if finishes:
        chunks, stored = chunks_of(accumulator, TRAITS), tile if BY_SLOT else without_overlap(tile, TOKENS, TRAITS)
        limit = gl.minimum(stored.column_limit, tile.column + owned.end)
        halves = [Tile(piece.matrix, piece.row, piece.column, stored.row_limit, limit) for piece in halves]
        half = chunks[: HALF // CHUNK]
        if block.size > 1:
            barrier()  # the partial overwrites the stages, which another warp may still be reading
            half = cluster.reduce(chunks, block.size, owned)
        store_direct(output, joined(half, TRAITS), factors[0], halves[0], GATE, TRAITS)
        if block.size > 1:
            cluster.leave()
        elif HALF < COLUMNS:
            store_direct(output, joined(chunks[HALF // CHUNK :], TRAITS), factors[1], halves[1], GATE, TRAITS)
