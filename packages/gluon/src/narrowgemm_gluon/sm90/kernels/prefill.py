"""The persistent kernel, for many tokens and for experts: in each block, a producer feeds two warpgroups.

The producer acquires a stage for each K tile and fills it. Each consumer waits for it, multiplies its own 64 rows, and
releases it; `mainloops` has that part.

In a dense GEMM all three work out the same jobs. In a grouped one only the producer does, and it sends each tile to the
consumers with that tile's first stage. A last, empty stage tells them that there are no more.

With multicast, two blocks form a cluster whose tiles share their columns. Each loads half of B for both.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..ptx import cluster
from ..ptx.compat import tma_load
from ..ptx.fragments import K_TILE, WARPGROUP_ROWS, joined, slice_columns, zero_accumulator
from ..ptx.pdl import grid_dependency_wait, launch_dependents
from ..ptx.pipeline import (
    Pipeline,
    PipelineState,
    advance,
    allocate,
    arrive_after_copies,
    atom_of,
    consumer_wait,
    full_barrier,
    initialize,
    producer_acquire,
    producer_commit,
    producer_tail,
    receive,
    send,
    shared_address,
)
from ..ptx.tensor_maps import map_prefetches, multicast, prefetch_maps
from ..ptx.warp import LANES, prefetch, thread
from .epilogue import (
    DirectOutput,
    Factors,
    in_order,
    load_factors,
    prefetch_factors,
    staged_output,
    store_direct,
    store_staged,
    zero_tokens,
)
from .gather import Gather, copy_rows, source_rows
from .grouped_scheduler import Groups, Window, find_tile, first_window, prefetch_index
from .mainloops import Stages, multiply_k_tiles, skip_k_tiles, start_consumer
from .operand_a import BuffersA, OperandA, allocate_a, load_a, operand_a, prefetch_a
from .row_order import GateOrder
from .scales import OutputScales, Scales, ScaleTensors, Strided, addresses, scales_of
from .scheduler import PREFILL_ROWS, PrefillDivisors, Schedule, Tile, job_at, job_count, sharers, shifted, transposed_if
from .split_k import Workspace, reduce_prefill, workspace_in
from .token_scales import copy_scales, message_slot, read_scales, scale_rows

_PREFETCHED_K_TILES = gl.constexpr(4)
_GUESSED_BYTES = gl.constexpr(104 * 1024)  # for each SM: what memory delivers while a quantizer runs


class OperandB(NamedTuple):
    """Descriptors of a whole tile's rows and of the ragged last tile's, and the rows from one matrix to the next.

    A `gather`, which is otherwise `()`, loads the tokens in place of TMA, even where they are operand A. With
    multicast, `tiles` loads half of a tile's rows.
    """

    tiles: tma.tensor_descriptor
    edge: tma.tensor_descriptor
    matrix_rows: gl.tensor
    gather: Gather
    scales: Strided


class Ready(NamedTuple):
    """A tile's factors, loaded before its main loop. The tokens' scales, if each has its own, are in `slot`."""

    factors: Factors
    pipeline: Pipeline
    slot: gl.tensor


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
def _fill(
    a: OperandA, b: OperandB, stages: Stages, state: PipelineState, tile: Tile, begin: gl.tensor, end: gl.tensor,
    VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> PipelineState:  # fmt: skip
    """A stage for each of a tile's K tiles from `begin` to `end`."""
    COLUMNS: gl.constexpr = TRAITS.width
    HALVES: gl.constexpr = TRAITS.b_bytes  # a K tile of 16-bit elements takes two transfers of 128 bytes
    pipeline = stages.pipeline
    GATHERS_A: gl.constexpr = len(b.gather) > 0 and TRAITS.swapped
    GATHERS_B: gl.constexpr = len(b.gather) > 0 and not TRAITS.swapped
    if GATHERS_B:
        rows, width = source_rows(b.gather, tile, COLUMNS), 0
    elif VARIANT.grouped and not TRAITS.swapped:
        b_tiles, width = b.tiles, COLUMNS
    else:
        b_tiles, width = _for_tile(b.tiles, b.edge, tile.column_limit - tile.column, COLUMNS)
    if GATHERS_A:
        rows, height = source_rows(b.gather, transposed_if(tile, True), PREFILL_ROWS), 0
    elif TRAITS.packed or (VARIANT.grouped and TRAITS.swapped):
        a_tiles, height = a.tiles, PREFILL_ROWS
    else:
        a_tiles, height = _for_tile(a.tiles, a.other, tile.row_limit - tile.row, PREFILL_ROWS)
    size = height * TRAITS.a_row_bytes + width * K_TILE * HALVES
    b_row = tile.matrix * b.matrix_rows + tile.column
    if not VARIANT.grouped:
        grid_dependency_wait()
        launch_dependents()
    if TRAITS.stages_token_scales:
        scales = scale_rows(b.scales, tile, TRAITS)
    for k_tile in range(begin, end):
        producer_acquire(pipeline, state)
        full = producer_commit(pipeline, state, size)
        if GATHERS_A:
            copy_rows(b.gather, rows, k_tile * K_TILE, shared_address(pipeline, state.stage, COLUMNS))
        else:
            entry = atom_of(pipeline, state.stage, COLUMNS) if TRAITS.a_is_direct else state.stage
            load_a(OperandA(a_tiles, a.other, a.matrix_rows), stages.a, entry, full, tile, k_tile, True, TRAITS)
        for half in gl.static_range(HALVES):
            start = (k_tile * HALVES + half) * 128
            if GATHERS_B:
                copy_rows(b.gather, rows, start, shared_address(pipeline, state.stage, half * COLUMNS))
            elif VARIANT.cluster > 1 and width == COLUMNS:
                own = cluster.place().rank * (COLUMNS // 2)
                to = shared_address(pipeline, state.stage, half * COLUMNS) + own * 128
                multicast("prefill_gemm", b_row + own, start, full_barrier(pipeline, state.stage), to)
            else:
                atom = pipeline.atoms.index(atom_of(pipeline, state.stage, half * COLUMNS))
                tma_load(b_tiles, [b_row, start], full, atom)
        if TRAITS.stages_token_scales:
            copy_scales(pipeline, state.stage, b.scales, scales, k_tile, tile, TRAITS)
        if VARIANT.copies:
            arrive_after_copies(pipeline, state)
        state = advance(pipeline, state, 1)
    return state


@gluon.jit
def _meet_cluster(VARIANT: gl.constexpr) -> None:
    """Every warp must, even the three that only fill up the producer's warpgroup."""
    if VARIANT.cluster > 1:
        cluster.meet()


@gluon.jit
def _producer(
    a: OperandA, b: OperandB, stages: Stages, schedule: Schedule, VARIANT: gl.constexpr, TRAITS: gl.constexpr
) -> None:
    CONFIG: gl.constexpr = VARIANT.tile
    state = PipelineState(0, 1)
    _meet_cluster(VARIANT)
    for index in range(job_count(schedule)):
        job = job_at(index, schedule, VARIANT)
        end = gl.minimum(job.end * CONFIG.k_tiles, schedule.k_tiles)
        state = _fill(a, b, stages, state, job.tile, job.begin * CONFIG.k_tiles, end, VARIANT, TRAITS)
    if VARIANT.cluster > 1:
        producer_tail(stages.pipeline, state)


@gluon.jit
def _prefetch_entries(
    tensor: Strided, tile: Tile, first: gl.tensor, limit: gl.tensor, COUNT: gl.constexpr, BLOCK: gl.constexpr
) -> None:
    THREADS: gl.constexpr = LANES * gl.num_warps()
    for i in gl.static_range((COUNT + THREADS - 1) // THREADS):
        row = gl.minimum(first + gl.minimum(i * THREADS + thread(), COUNT - 1), limit - 1)
        prefetch(addresses(tensor, tile.matrix, gl.to_tensor(0), row, BLOCK))


@gluon.jit
def _whole(schedule: Schedule, TRAITS: gl.constexpr) -> Tile:
    """All of the weight's rows by all tokens."""
    zero = gl.to_tensor(0)
    whole: Tile = transposed_if(Tile(zero, zero, zero, schedule.rows, schedule.columns), TRAITS.swapped)
    return whole


@gluon.jit
def _send_tile(
    index: gl.tensor, window: Window, groups: Groups, stages: Stages, schedule: Schedule,
    VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> tuple[Window, Tile]:  # fmt: skip
    """Find this block's tile `index`, and tell the consumers."""
    SIDES: gl.constexpr = (TRAITS.width, PREFILL_ROWS) if TRAITS.swapped else (PREFILL_ROWS, TRAITS.width)
    number, whole = gl.program_id(0) + index * gl.num_programs(0), _whole(schedule, TRAITS)
    window, tile = find_tile(
        number, window, groups, whole.row_limit, whole.column_limit, SIDES[0], SIDES[1], VARIANT.masked, False
    )
    send(stages.pipeline, index, (tile.matrix, tile.row, tile.column, tile.column_limit))
    return window, transposed_if(tile, TRAITS.swapped)


@gluon.jit
def _grouped_producer(
    a: OperandA, b: OperandB, stages: Stages, schedule: Schedule, groups: Groups, scales: Scales, bias: Strided,
    VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """It also asks for each tile's scales and bias, since at a short K only the producer is far enough ahead."""
    grid_dependency_wait()
    launch_dependents()
    prefetch_index(groups)
    state, index = PipelineState(0, 1), gl.to_tensor(0)
    window, tile = _send_tile(index, first_window(), groups, stages, schedule, VARIANT, TRAITS)
    while tile.matrix >= 0:
        if TRAITS.rows.place != "none":
            _prefetch_entries(scales.rows, tile, tile.row, tile.row_limit, PREFILL_ROWS, TRAITS.rows.block)
        if len(bias) > 0 and TRAITS.swapped:
            _prefetch_entries(bias, tile, tile.column, tile.column_limit, TRAITS.width, 1)
        elif len(bias) > 0:
            _prefetch_entries(bias, tile, tile.row, tile.row_limit, PREFILL_ROWS, 1)
        if VARIANT.sends_token_scales:
            slot = message_slot(stages.pipeline, index)
            copy_scales(stages.pipeline, slot, b.scales, scale_rows(b.scales, tile, TRAITS), 0, tile, TRAITS)
        state = _fill(a, b, stages, state, tile, 0, schedule.k_tiles, VARIANT, TRAITS)
        index += 1
        window, tile = _send_tile(index, window, groups, stages, schedule, VARIANT, TRAITS)
    producer_acquire(stages.pipeline, state)
    producer_commit(stages.pipeline, state, 0)
    if VARIANT.copies:
        arrive_after_copies(stages.pipeline, state)


@gluon.jit
def _factors(
    like: gl.tensor, scales: Scales, bias: Strided, tile: Tile, start: gl.tensor, ready: Ready,
    VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> Factors:  # fmt: skip
    """For a tile's columns from `start` on. They are loaded unless they are `ready`, which is otherwise `()`."""
    if len(ready) == 0:
        factors: Factors = load_factors(like, scales, bias, shifted(tile, 0, start), TRAITS)
    elif VARIANT.sends_token_scales:
        columns = read_scales(ready.pipeline, ready.slot, like, start, TRAITS.width)
        factors = Factors(OutputScales(ready.factors.scales.rows, columns), ready.factors.bias)
    else:
        factors = ready.factors
    return factors


@gluon.jit
def _store(
    out: gl.tuple, accumulator: gl.tuple, scales: Scales, bias: Strided, tile: Tile, ready: Ready,
    VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """The epilogue, a few columns at a time. The last pass may repeat some columns, with the same bits.

    It asks for all passes' factors first, so that it waits for them only once.
    """
    GATE: gl.constexpr = VARIANT.gate
    WIDTH: gl.constexpr = VARIANT.tile.staged_columns
    LAST: gl.constexpr = TRAITS.width - WIDTH
    starts: gl.tuple = ()
    pieces: gl.tuple = ()
    for start in gl.static_range(0, LAST + WIDTH, WIDTH):
        starts += (gl.minimum(start, LAST),)
        pieces += (joined(slice_columns(accumulator, start if start < LAST else LAST, WIDTH), TRAITS),)
    factors = [_factors(pieces[0], scales, bias, tile, at, ready, VARIANT, TRAITS) for at in starts]
    tiles = [shifted(tile, 0, at) for at in starts]
    if VARIANT.staged:
        store_staged(out, pieces, factors, tiles, VARIANT.grouped, GATE, TRAITS)
    else:
        for i in gl.static_range(len(pieces)):
            store_direct(out, pieces[i], factors[i], tiles[i], GATE, TRAITS)


@gluon.jit
def _consumer(
    stages: Stages, schedule: Schedule, workspace: Workspace, scales: Scales, bias: Strided, out: gl.tuple,
    WARPGROUP: gl.constexpr, VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    CONFIG: gl.constexpr = VARIANT.tile
    state = start_consumer(WARPGROUP, CONFIG)
    _meet_cluster(VARIANT)
    for index in range(job_count(schedule)):
        job = job_at(index, schedule, VARIANT)
        tile = shifted(job.tile, WARPGROUP * WARPGROUP_ROWS, 0)
        grid_dependency_wait()
        prefetch_factors(scales, bias, tile, TRAITS)
        state, accumulator = multiply_k_tiles(
            stages, state, scales, tile, job.begin, job.end, schedule.k_tiles, WARPGROUP, CONFIG, TRAITS
        )
        if CONFIG.columns >= 192 and CONFIG.loop != "direct":
            # Computing the job again, from an opaque copy of its index, frees its registers during the main loop.
            again = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], gl.int32, False, 1)
            job = job_at(again, schedule, VARIANT)
            tile = shifted(job.tile, WARPGROUP * WARPGROUP_ROWS, 0)
        finishes = job.end - job.begin == schedule.iterations
        if not finishes:
            first, last = sharers(job.number, schedule)
            finishes, accumulator = reduce_prefill(accumulator, workspace, first, last, WARPGROUP)
        if finishes:
            _store(out, accumulator, scales, bias, tile, (), VARIANT, TRAITS)
    tma.store_wait(0)


@gluon.jit
def _first_consumer(
    a_data: gl.tensor, a: OperandA, stages: Stages, schedule: Schedule, workspace: Workspace, scales: Scales,
    bias: Strided, out: gl.tuple, VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """While the preceding kernel still runs, it asks the L2 for the start of its first tile's weights."""
    if not TRAITS.swapped:
        job = job_at(0, schedule, VARIANT)
        ahead = gl.where(job.tile.column == 0, _PREFETCHED_K_TILES, 0)
        prefetch_a(a_data, a, scales, job.tile, job.begin * VARIANT.tile.k_tiles, ahead, PREFILL_ROWS, TRAITS)
    _consumer(stages, schedule, workspace, scales, bias, out, 0, VARIANT, TRAITS)


@gluon.jit
def _received(
    stages: Stages, index: gl.tensor, schedule: Schedule, WARPGROUP: gl.constexpr, TRAITS: gl.constexpr
) -> Tile:
    matrix, row, column, limit = receive(stages.pipeline, index)
    tile = transposed_if(Tile(matrix, row, column, _whole(schedule, TRAITS).row_limit, limit), TRAITS.swapped)
    own: Tile = shifted(tile, WARPGROUP * WARPGROUP_ROWS, 0)
    return own


@gluon.jit
def _consume_tile(
    stages: Stages, state: PipelineState, index: gl.tensor, tile: Tile, schedule: Schedule, scales: Scales,
    bias: Strided, out: gl.tuple, WARPGROUP: gl.constexpr, VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> PipelineState:  # fmt: skip
    """It reads the tile's message again for the epilogue, to free the main loop's registers."""
    CONFIG: gl.constexpr = VARIANT.tile
    ready: gl.tuple = ()
    if VARIANT.factor_traits is not None:
        FACTOR_TRAITS: gl.constexpr = VARIANT.factor_traits
        factors = load_factors(zero_accumulator(CONFIG.staged_columns, TRAITS), scales, bias, tile, FACTOR_TRAITS)
        ready = Ready(factors, stages.pipeline, message_slot(stages.pipeline, index))
    state, accumulator = multiply_k_tiles(
        stages, state, scales, tile, gl.to_tensor(0), schedule.iterations, schedule.k_tiles, WARPGROUP, CONFIG, TRAITS
    )
    tile = _received(stages, index, schedule, WARPGROUP, TRAITS)
    _store(out, accumulator, scales, bias, tile, ready, VARIANT, TRAITS)
    return state


@gluon.jit
def _grouped_consumer(
    stages: Stages, schedule: Schedule, scales: Scales, bias: Strided, out: gl.tuple,
    WARPGROUP: gl.constexpr, VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Returns the last offset. A swapped tile often has too few tokens for the second warpgroup."""
    CONFIG: gl.constexpr = VARIANT.tile
    state, index = start_consumer(WARPGROUP, CONFIG), gl.to_tensor(0)
    state = PipelineState(gl.to_tensor(state.stage), gl.to_tensor(state.phase))
    grid_dependency_wait()
    consumer_wait(stages.pipeline, state, True)
    tile = _received(stages, index, schedule, WARPGROUP, TRAITS)
    while tile.matrix >= 0:
        if TRAITS.swapped and WARPGROUP == 1 and tile.row >= tile.row_limit:
            state = skip_k_tiles(stages.pipeline, state, schedule.k_tiles, WARPGROUP, CONFIG)
        else:
            state = _consume_tile(stages, state, index, tile, schedule, scales, bias, out, WARPGROUP, VARIANT, TRAITS)
        index += 1
        consumer_wait(stages.pipeline, state, True)
        tile = _received(stages, index, schedule, WARPGROUP, TRAITS)
    tma.store_wait(0)
    return transposed_if(tile, TRAITS.swapped).column


@gluon.jit
def _first_grouped_consumer(
    a_data: gl.tensor, a: OperandA, groups: Groups, direct: DirectOutput,
    stages: Stages, schedule: Schedule, scales: Scales, bias: Strided, out: gl.tuple,
    VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """While the preceding kernel still runs, it guesses the block's first tile and asks the L2 for its weights."""
    _, _, _, rows, tokens = _whole(schedule, TRAITS)
    if VARIANT.guesses:
        _, tile = find_tile(
            gl.program_id(0), first_window(), groups, rows, tokens, PREFILL_ROWS, TRAITS.width, VARIANT.masked, True
        )
        ahead = gl.where(
            tile.matrix >= 0, _GUESSED_BYTES // (VARIANT.tile.blocks_per_sm * PREFILL_ROWS * TRAITS.a_row_bytes), 0
        )
        prefetch_a(a_data, a, scales, tile, gl.to_tensor(0), ahead, PREFILL_ROWS, TRAITS)
    end = _grouped_consumer(stages, schedule, scales, bias, out, 0, VARIANT, TRAITS)
    if VARIANT.zero_rest:
        outputs = rows if VARIANT.gate is None else rows // 2
        zero_tokens(direct, end + gl.program_id(0), tokens, gl.num_programs(0), outputs, TRAITS)


@gluon.jit
def _second_grouped_consumer(
    stages: Stages, schedule: Schedule, scales: Scales, bias: Strided, out: gl.tuple,
    VARIANT: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    _grouped_consumer(stages, schedule, scales, bias, out, 1, VARIANT, TRAITS)


_COUNTS = ["rows", "columns", "K", "iterations", "split", "tiles", "k_tiles", "across", "down"]


@gluon.jit(do_not_specialize=["b_matrix_rows", "a_matrix_rows", "out_matrix_tokens", *_COUNTS])
def prefill_gemm(
    b_tiles: tma.tensor_descriptor, b_edge: tma.tensor_descriptor, b_matrix_rows: gl.tensor,
    a_data: gl.tensor, a_tiles: tma.tensor_descriptor, a_other: tma.tensor_descriptor, a_matrix_rows: gl.tensor,
    out_tiles: tma.tensor_descriptor, out_matrix_tokens: gl.tensor,
    scale_tensors: ScaleTensors, bias: Strided, bias_order: GateOrder, out: gl.tensor, out_strides: gl.tuple,
    scratch: gl.tensor, rows: gl.tensor, columns: gl.tensor, K: gl.tensor, TRAITS: gl.constexpr,
    iterations: gl.tensor, split: gl.tensor, tiles: gl.tensor, k_tiles: gl.tensor, across: gl.tensor, down: gl.tensor,
    by: PrefillDivisors, groups: Groups, gather: Gather, VARIANT: gl.constexpr,
) -> None:  # fmt: skip
    """VARIANT is a `PrefillVariant`. `out_tiles` is None unless it is staged. `multicast` needs `b_tiles` first."""
    CONFIG: gl.constexpr = VARIANT.tile
    prefetch_maps(
        map_prefetches(
            "prefill_gemm", b_tiles, b_edge, b_matrix_rows, a_data, a_tiles, a_other, a_matrix_rows, out_tiles
        )
    )
    scales, bias = scales_of(scale_tensors, K), in_order(bias, bias_order)
    a, b = operand_a(a_tiles, a_other, a_matrix_rows), OperandB(b_tiles, b_edge, b_matrix_rows, gather, scales.columns)
    schedule = Schedule(columns, rows, iterations, split, tiles, k_tiles, across, down, by)

    ROWS: gl.constexpr = CONFIG.columns * TRAITS.b_bytes + PREFILL_ROWS * TRAITS.a_is_direct
    A_BYTES: gl.constexpr = 0 if TRAITS.a_is_direct else PREFILL_ROWS * TRAITS.a_row_bytes
    A_DATA: gl.constexpr = PREFILL_ROWS * K_TILE // 2 if TRAITS.packed else A_BYTES
    pipeline = allocate(
        CONFIG.stages, ROWS, CONFIG.token_scale_bytes, b_tiles, A_DATA, A_BYTES - A_DATA, VARIANT.cluster
    )
    if TRAITS.a_is_direct:
        stages = Stages(pipeline, BuffersA(pipeline.atoms, pipeline.atoms))
    else:
        stages = Stages(pipeline, allocate_a(a, CONFIG.stages, TRAITS))
    initialize(pipeline, VARIANT.producer_warps * (1 + LANES * VARIANT.copies))
    direct = DirectOutput(out, *out_strides)
    if VARIANT.staged:
        outs: gl.tuple = [staged_output(out_tiles, out_matrix_tokens, CONFIG.staging_buffers) for _ in (0, 1)]
    else:
        outs = (direct, direct)
    if VARIANT.grouped:
        gl.warp_specialize(
            [
                (
                    _first_grouped_consumer,
                    (a_data, a, groups, direct, stages, schedule, scales, bias, outs[0], VARIANT, TRAITS),
                ),
                (_second_grouped_consumer, (stages, schedule, scales, bias, outs[1], VARIANT, TRAITS)),
                (_grouped_producer, (a, b, stages, schedule, groups, scales, bias, VARIANT, TRAITS)),
            ],
            [4, VARIANT.producer_warps],
            [VARIANT.consumer_registers, VARIANT.producer_registers],
        )
    else:
        workspace = workspace_in(scratch, 2 * gl.num_programs(0) * PREFILL_ROWS * CONFIG.columns)
        gl.warp_specialize(
            [
                (_first_consumer, (a_data, a, stages, schedule, workspace, scales, bias, outs[0], VARIANT, TRAITS)),
                (_consumer, (stages, schedule, workspace, scales, bias, outs[1], gl.constexpr(1), VARIANT, TRAITS)),
                (_producer, (a, b, stages, schedule, VARIANT, TRAITS)),
                (_meet_cluster, (VARIANT,)),
                (_meet_cluster, (VARIANT,)),
            ],
            [4, 1, 1, 2],
            [VARIANT.consumer_registers] + [VARIANT.producer_registers] * 3,
        )
