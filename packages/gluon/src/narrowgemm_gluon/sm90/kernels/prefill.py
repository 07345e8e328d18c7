"""The kernel for many tokens, which is bound by wgmma: in each persistent block, a TMA warp feeds two warpgroups.

The producer and both consumers walk the same jobs. The producer acquires a stage for each K tile and fills it. Each
consumer waits for it, multiplies its own 64 rows, and releases it; `mainloops` has that part.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..ptx.compat import tma_load
from ..ptx.fragments import K_TILE, WARPGROUP_ROWS, joined, slice_columns
from ..ptx.pdl import grid_dependency_wait, launch_dependents
from ..ptx.pipeline import PipelineState, advance, allocate, atom_of, initialize, producer_acquire
from .epilogue import DirectOutput, StagedOutput, load_factors, prefetch_factors, store_direct, store_staged
from .mainloops import Stages, multiply_k_tiles, start_consumer
from .operand_a import BuffersA, OperandA, allocate_a, load_a, operand_a, prefetch_a
from .scales import Scales, ScaleTensors, Strided, scales_of
from .scheduler import PREFILL_ROWS, Schedule, Tile, job_at, job_count, sharers, shifted
from .split_k import Workspace, reduce_prefill, workspace_in

_PREFETCHED_K_TILES = gl.constexpr(4)


class OperandB(NamedTuple):
    """Descriptors of a whole tile's rows and of the ragged last tile's, and the rows from one matrix to the next."""

    tiles: tma.tensor_descriptor
    edge: tma.tensor_descriptor
    matrix_rows: gl.tensor


@gluon.jit
def _for_tile(
    tiles: tma.tensor_descriptor, edge: tma.tensor_descriptor, rest: gl.tensor, ROWS: gl.constexpr
) -> tuple[tma.tensor_descriptor, gl.tensor]:
    """The descriptor for a tile with `rest` rows to the operand's end, and how many rows it loads.

    TMA takes several times as long to fill a row past the end as to load one, so `edge` has only those that exist.
    What the stage holds in place of the others only feeds outputs that are not stored.
    """
    if rest < ROWS:
        tiles = edge
    return tiles, gl.minimum(rest, ROWS)


@gluon.jit
def _producer(
    a: OperandA, b: OperandB, stages: Stages, schedule: Schedule, CONFIG: gl.constexpr, TRAITS: gl.constexpr
) -> None:
    HALVES: gl.constexpr = TRAITS.b_bytes  # a K tile of 16-bit elements takes two transfers of 128 bytes
    pipeline, state = stages.pipeline, PipelineState(0, 1)
    for index in range(job_count(schedule)):
        job = job_at(index, schedule, CONFIG.columns)
        tile = job.tile
        b_tiles, width = _for_tile(b.tiles, b.edge, tile.column_limit - tile.column, CONFIG.columns)
        if TRAITS.packed:
            a_tiles, height = a.tiles, PREFILL_ROWS
        else:
            a_tiles, height = _for_tile(a.tiles, a.other, tile.row_limit - tile.row, PREFILL_ROWS)
        size = height * TRAITS.a_row_bytes + width * K_TILE * HALVES
        b_row = tile.matrix * b.matrix_rows + tile.column
        grid_dependency_wait()
        launch_dependents()
        for k_tile in range(job.begin * CONFIG.k_tiles, gl.minimum(job.end * CONFIG.k_tiles, schedule.k_tiles)):
            full = producer_acquire(pipeline, state, size)
            entry = atom_of(pipeline, state.stage, CONFIG.columns) if TRAITS.a_is_direct else state.stage
            load_a(OperandA(a_tiles, a.other, a.matrix_rows), stages.a, entry, full, tile, k_tile, True, TRAITS)
            for half in gl.static_range(HALVES):
                atom = pipeline.atoms.index(atom_of(pipeline, state.stage, half * CONFIG.columns))
                tma_load(b_tiles, [b_row, (k_tile * HALVES + half) * 128], full, atom)
            state = advance(pipeline, state, 1)


@gluon.jit
def _store(
    out: gl.tuple, accumulator: gl.tuple, scales: Scales, bias: Strided, tile: Tile,
    STAGED: gl.constexpr, CONFIG: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """The epilogue, a few columns at a time. The last pass may repeat some columns, with the same bits."""
    PASSES: gl.constexpr = CONFIG.epilogue_passes
    WIDTH: gl.constexpr = CONFIG.staged_columns
    LAST: gl.constexpr = CONFIG.columns - WIDTH
    for i in gl.static_range(PASSES):
        some = joined(slice_columns(accumulator, i * WIDTH if i < PASSES - 1 else LAST, WIDTH), TRAITS)
        piece = shifted(tile, 0, gl.minimum(i * WIDTH, LAST))
        factors = load_factors(some, scales, bias, piece, TRAITS)
        if STAGED:
            store_staged(out, i, some, factors, piece, TRAITS)
        else:
            store_direct(out, some, factors, piece, TRAITS)


@gluon.jit
def _consumer(
    stages: Stages, schedule: Schedule, workspace: Workspace, scales: Scales, bias: Strided, out: gl.tuple,
    STAGED: gl.constexpr, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    state = start_consumer(WARPGROUP, CONFIG)
    for index in range(job_count(schedule)):
        job = job_at(index, schedule, CONFIG.columns)
        tile = shifted(job.tile, WARPGROUP * WARPGROUP_ROWS, 0)
        grid_dependency_wait()
        prefetch_factors(scales, bias, tile, TRAITS)
        state, accumulator = multiply_k_tiles(
            stages, state, scales, tile, job.begin, job.end, schedule.k_tiles, WARPGROUP, CONFIG, TRAITS
        )
        if CONFIG.columns >= 192 and CONFIG.loop != "direct":
            # Computing the job again, from an opaque copy of its index, frees its registers during the main loop.
            again = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], gl.int32, False, 1)
            job = job_at(again, schedule, CONFIG.columns)
            tile = shifted(job.tile, WARPGROUP * WARPGROUP_ROWS, 0)
        finishes = job.end - job.begin == schedule.iterations
        if not finishes:
            first, last = sharers(job.number, schedule)
            finishes, accumulator = reduce_prefill(accumulator, workspace, first, last, WARPGROUP)
        if finishes:
            _store(out, accumulator, scales, bias, tile, STAGED, CONFIG, TRAITS)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["a_matrix_rows", "b_matrix_rows", "rows", "columns", "K", "tiles", "split"])
def prefill_gemm(
    a_data: gl.tensor, a_tiles: tma.tensor_descriptor, a_other: tma.tensor_descriptor, a_matrix_rows: gl.tensor,
    b_tiles: tma.tensor_descriptor, b_edge: tma.tensor_descriptor, b_matrix_rows: gl.tensor,
    scale_tensors: ScaleTensors, bias: Strided, out: gl.tensor, out_strides: gl.tuple,
    scratch: gl.tensor, rows: gl.tensor, columns: gl.tensor, K: gl.tensor, TRAITS: gl.constexpr,
    tiles: gl.tensor, split: gl.tensor, CONFIG: gl.constexpr,
) -> None:  # fmt: skip
    """CONFIG is a `PrefillTile`. If TMA can address the output, `out` is a descriptor and has no strides."""
    STAGED: gl.constexpr = out_strides is None
    a, b = operand_a(a_tiles, a_other, a_matrix_rows), OperandB(b_tiles, b_edge, b_matrix_rows)
    scales = scales_of(scale_tensors, K)
    schedule = Schedule(columns, rows, gl.cdiv(K, CONFIG.k_tiles * K_TILE), split, tiles, gl.cdiv(K, K_TILE))
    if not TRAITS.swapped:
        job = job_at(0, schedule, CONFIG.columns)
        prefetched = gl.where(job.tile.column == 0, _PREFETCHED_K_TILES, 0)
        prefetch_a(a_data, a, scales, job.tile, job.begin * CONFIG.k_tiles, prefetched, PREFILL_ROWS, TRAITS)

    STAGE_ROWS: gl.constexpr = CONFIG.columns * TRAITS.b_bytes + PREFILL_ROWS * TRAITS.a_is_direct
    pipeline = allocate(CONFIG.stages, STAGE_ROWS, b_tiles)
    if TRAITS.a_is_direct:
        stages = Stages(pipeline, BuffersA(pipeline.atoms, pipeline.atoms))
    else:
        stages = Stages(pipeline, allocate_a(a, CONFIG.stages, TRAITS))
    initialize(pipeline)
    if STAGED:
        SHAPE: gl.constexpr = [CONFIG.staging_buffers] + out.block_shape
        outs: gl.tuple = [StagedOutput(out, gl.allocate_shared_memory(out.dtype, SHAPE, out.layout)) for _ in (0, 1)]
    else:
        outs = [DirectOutput(out, *out_strides) for _ in (0, 1)]
    workspace = workspace_in(scratch, 2 * gl.num_programs(0) * PREFILL_ROWS * CONFIG.columns)
    gl.warp_specialize(
        [
            (_consumer, (stages, schedule, workspace, scales, bias, outs[0], STAGED, gl.constexpr(0), CONFIG, TRAITS)),
            (_consumer, (stages, schedule, workspace, scales, bias, outs[1], STAGED, gl.constexpr(1), CONFIG, TRAITS)),
            (_producer, (a, b, stages, schedule, CONFIG, TRAITS)),
        ],
        [4, 1],
        [240, 24],
    )
