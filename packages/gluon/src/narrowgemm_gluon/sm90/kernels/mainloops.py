"""The arithmetic of the main loops: one warpgroup's 64 rows of A against a tile's columns.

Decode has one, `multiply_stage`. Prefill has five, which `multiply_k_tiles` picks by the config's `loop`:

    direct      wgmma adds into the accumulator
    promoted    a partial accumulator is added on after every few K tiles
    turns       likewise for a tile too wide for that: its two panels take turns in one partial accumulator
    stepwise    a partial accumulator is scaled and added on after every scale group
    leapfrog    likewise for a narrow tile: one partial accumulator is added while another multiplies
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..ptx import wgmma
from ..ptx.fragments import K_TILE, WARPGROUP_ROWS, slice_columns, zero_chunks
from ..ptx.pipeline import Pipeline, PipelineState, address_of, advance, consumer_release, consumer_wait
from .dequant import WORD_K
from .operand_a import BuffersA, decode_operand, prefill_operand, read_slot
from .scales import (
    BATCH,
    ColumnCodes,
    DequantCodes,
    ScaleBatch,
    Scales,
    columns_at,
    dequant_codes_at,
    load_batch,
    promote,
    rows_at,
)
from .scheduler import Tile
from .token_scales import read_token_scales

_PARTIAL_COLUMNS = gl.constexpr(128)  # of all of decode's partial accumulators together: 64 registers


class Stages(NamedTuple):
    """Prefill's stages. In the pipeline's atoms, each has B's rows and then, if wgmma reads it from there, A's."""

    pipeline: Pipeline
    a: BuffersA


@gluon.jit
def _promote_all(
    accumulator: gl.tensor, partials: gl.tuple, rows: gl.tuple, columns: gl.tuple, TRAITS: gl.constexpr
) -> gl.tensor:
    """Wait for decode's partial accumulators, and add them on. `rows` has codes for each, and `columns` by K tile."""
    finished = hopper.warpgroup_mma_wait(0, partials)
    partials = (finished,) if len(partials) == 1 else finished
    for i in gl.static_range(len(partials)):
        codes = ColumnCodes(*columns[i // TRAITS.partials])
        accumulator = promote((accumulator,), (partials[i],), rows, codes, i, 0, TRAITS)[0]
    return accumulator


@gluon.jit
def multiply_stage(
    accumulator: gl.tensor, a_buffers: BuffersA, b_buffers: gl.shared_memory_descriptor, stage: gl.tensor,
    batch: ScaleBatch, tile: Tile, TRAITS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Add one of decode's stages, whose scales are `batch`. Each K tile is dequantized while the last multiplies.

    A stage is at most 512 of K, so an fp8 partial accumulator never covers more. Under scales each group has its own.
    Waiting for wgmma costs more than a narrow K tile's arithmetic, so as many are in flight as registers allow.
    """
    K_TILES: gl.constexpr = b_buffers.shape[2] // K_TILE
    GROUPS: gl.constexpr = TRAITS.partials
    DEPTH: gl.constexpr = K_TILE // GROUPS
    SCALED: gl.constexpr = TRAITS.accumulation == "scaled"
    DIRECT: gl.constexpr = TRAITS.accumulation == "direct"
    IN_FLIGHT: gl.constexpr = max(1, _PARTIAL_COLUMNS // (GROUPS * TRAITS.width))  # K tiles
    zeros = gl.zeros_like(accumulator)
    partials: gl.tuple = () if SCALED else (accumulator if DIRECT else zeros,)
    rows: gl.tuple = ()
    columns: gl.tuple = ()
    for k_tile in gl.static_range(K_TILES):
        held, codes = read_slot(a_buffers, stage, k_tile, TRAITS), dequant_codes_at(batch, k_tile, TRAITS)
        a: gl.tuple = ()
        b: gl.tuple = ()
        for group in gl.static_range(GROUPS):
            b += (b_buffers.index(stage).slice(k_tile * K_TILE + group * DEPTH, DEPTH, 1),)
            a += (decode_operand(a_buffers, held, k_tile, codes, group * DEPTH, b[group], TRAITS),)
        if SCALED and k_tile > 0 and k_tile % IN_FLIGHT == 0:
            accumulator = _promote_all(accumulator, partials, rows, columns, TRAITS)
            partials, rows, columns = (), (), ()
        for group in gl.static_range(GROUPS):
            operand = b[group].permute([1, 0])
            if SCALED:
                partials += (hopper.warpgroup_mma(a[group], operand, zeros, use_acc=False, is_async=True),)
            else:
                adds = DIRECT or k_tile > 0
                partials = (hopper.warpgroup_mma(a[group], operand, partials[0], use_acc=adds, is_async=True),)
        rows += rows_at(batch, held, k_tile, TRAITS)
        columns += (columns_at(batch, k_tile, tile, TRAITS),)
    if DIRECT:
        accumulator = hopper.warpgroup_mma_wait(0, partials)
    else:
        accumulator = _promote_all(accumulator, partials, rows, columns, TRAITS)
    return accumulator


@gluon.jit
def _read(stages: Stages, state: PipelineState, WARPGROUP: gl.constexpr, TRAITS: gl.constexpr) -> gl.tuple:
    """This warpgroup's rows of A in a full stage, as far as they are read ahead: an address, or see `read_slot`."""
    if TRAITS.a_is_direct:
        held = (address_of(stages.pipeline, state.stage, TRAITS.width + WARPGROUP * WARPGROUP_ROWS),)
    else:
        held = read_slot(stages.a, state.stage, WARPGROUP, TRAITS)
    return held


@gluon.jit
def _wait_and_read(
    stages: Stages, state: PipelineState, wanted: gl.tensor, WARPGROUP: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tuple:
    """If the stage is not `wanted`, this does not wait, and the result is junk."""
    consumer_wait(stages.pipeline, state, wanted)
    return _read(stages, state, WARPGROUP, TRAITS)


@gluon.jit
def _operand(
    stages: Stages, held: gl.tuple, codes: DequantCodes, FIRST: gl.constexpr, DEPTH: gl.constexpr,
    WARPGROUP: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    return held if TRAITS.a_is_direct else prefill_operand(stages.a, held, WARPGROUP, codes, FIRST, DEPTH, TRAITS)


@gluon.jit
def _chain(
    stages: Stages, state: PipelineState, held: gl.tuple, accumulator: gl.tuple, adds: gl.tensor, more: gl.tensor,
    batch: ScaleBatch, first: gl.tensor, K_TILES: gl.constexpr, WARPGROUP: gl.constexpr, TRAITS: gl.constexpr,
) -> tuple[PipelineState, gl.tuple, gl.tuple]:  # fmt: skip
    """K_TILES K tiles into one accumulator, which starts anew unless `adds`. If there are `more`, it reads the next.

    They are those of the `batch` from its `first` on. Only weights that are rounded need one, and others have `()`.

    A piece of A is dequantized while IN_FLIGHT earlier ones multiply. Wide tiles have registers only for small pieces.
    """
    DEPTH: gl.constexpr = WORD_K if TRAITS.width > 128 and not TRAITS.a_is_direct else K_TILE
    PIECES: gl.constexpr = K_TILE // DEPTH
    IN_FLIGHT: gl.constexpr = 1 if PIECES == 1 else 3
    pipeline = stages.pipeline
    for k_tile in gl.static_range(K_TILES):
        b = address_of(pipeline, advance(pipeline, state, k_tile).stage, 0)
        codes = dequant_codes_at(batch, first + k_tile, TRAITS) if TRAITS.rounds_weights else ()
        for piece in gl.static_range(PIECES):
            if k_tile * PIECES + piece > IN_FLIGHT and not TRAITS.a_is_direct:
                wgmma.drain(IN_FLIGHT)
                if (k_tile * PIECES + piece - IN_FLIGHT) % PIECES == 0:
                    consumer_release(pipeline, state, (k_tile * PIECES + piece - IN_FLIGHT) // PIECES - 1)
            a = _operand(stages, held, codes, piece * DEPTH, DEPTH, WARPGROUP, TRAITS)
            scale_d = k_tile + piece > 0 or adds
            accumulator = wgmma.start(a, b, accumulator, scale_d, piece * DEPTH, DEPTH, TRAITS.width, TRAITS)
        if k_tile > 0 and PIECES == 1 and (TRAITS.a_is_direct or k_tile == K_TILES - 1):
            wgmma.drain(1)
            consumer_release(pipeline, state, k_tile - 1)
        following = advance(pipeline, state, k_tile + 1)
        held = _wait_and_read(stages, following, k_tile < K_TILES - 1 or more, WARPGROUP, TRAITS)
    accumulator = wgmma.finish(accumulator)
    consumer_release(pipeline, state, K_TILES - 1)
    return advance(pipeline, state, K_TILES), held, accumulator


@gluon.jit
def _direct(
    stages: Stages, state: PipelineState, scales: Scales, tile: Tile, first: gl.tensor, count: gl.tensor,
    K_TILES: gl.constexpr, WARPGROUP: gl.constexpr, TRAITS: gl.constexpr,
) -> tuple[PipelineState, gl.tuple]:  # fmt: skip
    total, rest = zero_chunks(TRAITS.width, TRAITS), count % K_TILES
    next_batch = load_batch(scales, tile, first, total, TRAITS)
    held = _wait_and_read(stages, state, True, WARPGROUP, TRAITS)
    for left in range(count, rest, -K_TILES):
        batch, next_batch = next_batch, load_batch(scales, tile, first + count - left + K_TILES, total, TRAITS)
        more = left > K_TILES
        state, held, total = _chain(stages, state, held, total, True, more, batch, 0, K_TILES, WARPGROUP, TRAITS)
    for left in range(rest, 0, -1):
        state, held, total = _chain(
            stages, state, held, total, True, left > 1, next_batch, rest - left, 1, WARPGROUP, TRAITS
        )
    return state, total


@gluon.jit
def _promoted(
    stages: Stages, state: PipelineState, count: gl.tensor,
    K_TILES: gl.constexpr, WARPGROUP: gl.constexpr, TRAITS: gl.constexpr,
) -> tuple[PipelineState, gl.tuple]:  # fmt: skip
    total, held = zero_chunks(TRAITS.width, TRAITS), _wait_and_read(stages, state, True, WARPGROUP, TRAITS)
    rest, partial = count % K_TILES, total
    for left in range(count, rest, -K_TILES):
        state, held, partial = _chain(
            stages, state, held, partial, False, left > K_TILES, (), 0, K_TILES, WARPGROUP, TRAITS
        )
        total = promote(total, partial, (), (), 0, 0, TRAITS)
    if rest > 0:
        partial = zero_chunks(TRAITS.width, TRAITS)
        for left in range(rest, 0, -1):
            state, held, partial = _chain(stages, state, held, partial, True, left > 1, (), 0, 1, WARPGROUP, TRAITS)
        total = promote(total, partial, (), (), 0, 0, TRAITS)
    return state, total


@gluon.jit
def _take_turns(
    stages: Stages, state: PipelineState, total: gl.tuple, partial: gl.tuple, false: gl.tensor,
    K_TILES: gl.constexpr, WARPGROUP: gl.constexpr, TRAITS: gl.constexpr,
) -> tuple[PipelineState, gl.tuple, gl.tuple]:  # fmt: skip
    """K_TILES K tiles of A, dequantized once, against each panel in turn."""
    WIDTH: gl.constexpr = TRAITS.width // 2
    pipeline = stages.pipeline
    operands: gl.tuple = ()
    added: gl.tuple = ()
    for panel in gl.static_range(2):
        for k_tile in gl.static_range(K_TILES):
            here = advance(pipeline, state, k_tile)
            if panel == 0:
                held = _wait_and_read(stages, here, True, WARPGROUP, TRAITS)
                operands += (_operand(stages, held, (), 0, K_TILE, WARPGROUP, TRAITS),)
            b = address_of(pipeline, here.stage, panel * WIDTH)
            partial = wgmma.start(operands[k_tile], b, partial, k_tile > 0 or false, 0, K_TILE, TRAITS.width, TRAITS)
        for k_tile in gl.static_range(panel * (K_TILES - 1)):
            wgmma.drain(K_TILES - 1 - k_tile)
            consumer_release(pipeline, state, k_tile)
        partial = wgmma.finish(partial)
        if panel == 1:
            consumer_release(pipeline, state, K_TILES - 1)
        added += promote(slice_columns(total, panel * WIDTH, WIDTH), partial, (), (), 0, 0, TRAITS)
    return advance(pipeline, state, K_TILES), added, partial


@gluon.jit
def _turns(
    stages: Stages, state: PipelineState, count: gl.tensor, WARPGROUP: gl.constexpr, TRAITS: gl.constexpr
) -> tuple[PipelineState, gl.tuple]:
    """While one warpgroup adds on its partial accumulator, the other multiplies."""
    total, partial = zero_chunks(TRAITS.width, TRAITS), zero_chunks(TRAITS.width // 2, TRAITS)
    false = wgmma.opaque_false(count)
    for _ in range(count // 2):
        state, total, partial = _take_turns(stages, state, total, partial, false, 2, WARPGROUP, TRAITS)
    if count % 2 == 1:
        state, total, partial = _take_turns(stages, state, total, partial, false, 1, WARPGROUP, TRAITS)
    return state, total


@gluon.jit
def _columns(
    pipeline: Pipeline, state: PipelineState, batch: ScaleBatch, k_tile: gl.tensor, tile: Tile, total: gl.tuple,
    TRAITS: gl.constexpr,
) -> ColumnCodes:  # fmt: skip
    """The columns' codes for one of the batch's K tiles, which is in the stage at `state`."""
    if TRAITS.stages_token_scales:
        codes: ColumnCodes = read_token_scales(pipeline, state, total)
    else:
        codes = columns_at(batch, k_tile, tile, TRAITS)
    return codes


@gluon.constexpr_function
def _panels(columns: int) -> int:
    return 2 if columns > 192 else 1


@gluon.jit
def _stepwise(
    stages: Stages, state: PipelineState, scales: Scales, tile: Tile, begin: gl.tensor, end: gl.tensor,
    WARPGROUP: gl.constexpr, TRAITS: gl.constexpr,
) -> tuple[PipelineState, gl.tuple]:  # fmt: skip
    """For want of registers, a wide tile goes in two panels. Scales and the next stage are read while a wgmma runs.

    So is the next scale group dequantized, but not the next K tile, because ptxas serializes a wgmma whose operand
    crosses an iteration.
    """
    PANELS: gl.constexpr = _panels(TRAITS.width)
    WIDTH: gl.constexpr = TRAITS.width // PANELS
    GROUPS: gl.constexpr = TRAITS.partials
    DEPTH: gl.constexpr = K_TILE // GROUPS
    # Wider tiles of 16-bit operands have no registers for the next K tile's words.
    READS_AHEAD: gl.constexpr = TRAITS.packed and (TRAITS.b_bytes == 1 or TRAITS.width <= 144)
    pipeline = stages.pipeline
    total, partial, false = zero_chunks(TRAITS.width, TRAITS), zero_chunks(WIDTH, TRAITS), wgmma.opaque_false(end)
    next_batch = load_batch(scales, tile, begin, total, TRAITS)
    consumer_wait(pipeline, state, True)
    ahead = _read(stages, state, WARPGROUP, TRAITS) if READS_AHEAD else ()
    for first in range(begin, end, BATCH):
        batch, next_batch = next_batch, load_batch(scales, tile, first + BATCH, total, TRAITS)
        for k_tile in range(first, gl.minimum(first + BATCH, end)):
            codes = dequant_codes_at(batch, k_tile - first, TRAITS)
            held = ahead if READS_AHEAD else _read(stages, state, WARPGROUP, TRAITS)
            next_a, following = _operand(stages, held, codes, 0, DEPTH, WARPGROUP, TRAITS), advance(pipeline, state, 1)
            for group in gl.static_range(GROUPS):
                a = next_a
                added: gl.tuple = ()
                for panel in gl.static_range(PANELS):
                    b = address_of(pipeline, state.stage, panel * WIDTH)
                    wgmma.await_turn(WARPGROUP)
                    partial = wgmma.start(a, b, partial, false, group * DEPTH, DEPTH, TRAITS.width, TRAITS)
                    wgmma.pass_turn(WARPGROUP)
                    if panel == 0 and group == 0:
                        rows = rows_at(batch, held, k_tile - first, TRAITS)
                        columns = _columns(pipeline, state, batch, k_tile - first, tile, total, TRAITS)
                    if panel == PANELS - 1 and group < GROUPS - 1:
                        next_a = _operand(stages, held, codes, (group + 1) * DEPTH, DEPTH, WARPGROUP, TRAITS)
                    elif panel == PANELS - 1:
                        consumer_wait(pipeline, following, k_tile + 1 < end)
                        if READS_AHEAD:
                            ahead = _read(stages, following, WARPGROUP, TRAITS)
                    partial = wgmma.finish(partial)
                    if panel == PANELS - 1 and group == GROUPS - 1:
                        consumer_release(pipeline, state, 0)
                    some = slice_columns(total, panel * WIDTH, WIDTH)
                    added += promote(some, partial, rows, columns, group, panel * WIDTH, TRAITS)
                total = added
            state = following
    return state, total


class _Partials(NamedTuple):
    """The partial accumulator that the next wgmma fills, and the one that the last filled."""

    free: gl.tuple
    filled: gl.tuple


@gluon.jit
def _leap(
    stages: Stages, state: PipelineState, total: gl.tuple, partials: _Partials, batch: ScaleBatch, first: gl.tensor,
    tile: Tile, K_TILES: gl.constexpr, WARPGROUP: gl.constexpr, TRAITS: gl.constexpr,
) -> tuple[PipelineState, gl.tuple, _Partials]:  # fmt: skip
    """K_TILES K tiles of a batch, from its `first` on."""
    pipeline = stages.pipeline
    free, filled = partials
    for k_tile in gl.static_range(K_TILES + 1):
        if k_tile < K_TILES:
            here = advance(pipeline, state, k_tile)
            a, b = _wait_and_read(stages, here, True, WARPGROUP, TRAITS), address_of(pipeline, here.stage, 0)
            free = wgmma.start(a, b, free, wgmma.opaque_false(tile.matrix), 0, K_TILE, TRAITS.width, TRAITS)
        if k_tile > 0:
            rows, columns = (
                rows_at(batch, (), first + k_tile - 1, TRAITS),
                _columns(
                    pipeline, advance(pipeline, state, k_tile - 1), batch, first + k_tile - 1, tile, total, TRAITS
                ),
            )
            filled = wgmma.finish(filled, 1 if k_tile < K_TILES else 0)
            consumer_release(pipeline, state, k_tile - 1)
            total = promote(total, filled, rows, columns, 0, 0, TRAITS)
        if k_tile < K_TILES:
            free, filled = filled, free
    # Each goes back to its own place, so that it keeps its registers round the loop.
    partials = _Partials(free, filled) if K_TILES % 2 == 0 else _Partials(filled, free)
    return advance(pipeline, state, K_TILES), total, partials


@gluon.jit
def _leapfrog(
    stages: Stages, state: PipelineState, scales: Scales, tile: Tile, begin: gl.tensor, end: gl.tensor,
    WARPGROUP: gl.constexpr, TRAITS: gl.constexpr,
) -> tuple[PipelineState, gl.tuple]:  # fmt: skip
    """A narrow tile's wgmma is too brief to hide the other warpgroup's promotion, so each hides its own."""
    total = zero_chunks(TRAITS.width, TRAITS)
    partials, rest = _Partials(total, total), (end - begin) % BATCH
    next_batch = load_batch(scales, tile, begin, total, TRAITS)
    for first in range(begin, end - rest, BATCH):
        batch, next_batch = next_batch, load_batch(scales, tile, first + BATCH, total, TRAITS)
        state, total, partials = _leap(
            stages, state, total, partials, batch, gl.to_tensor(0), tile, BATCH, WARPGROUP, TRAITS
        )
    for k_tile in range(rest):
        state, total, partials = _leap(stages, state, total, partials, next_batch, k_tile, tile, 1, WARPGROUP, TRAITS)
    return state, total


@gluon.jit
def start_consumer(WARPGROUP: gl.constexpr, CONFIG: gl.constexpr) -> PipelineState:
    """Once, before a consumer's first `multiply_k_tiles`."""
    if CONFIG.loop == "stepwise" and WARPGROUP == 1:
        wgmma.pass_turn(WARPGROUP)
    return PipelineState(0, 0)


@gluon.jit
def skip_k_tiles(
    pipeline: Pipeline, state: PipelineState, count: gl.tensor, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr
) -> PipelineState:
    """In place of `multiply_k_tiles`, for a warpgroup none of whose rows exist. It still takes its turns."""
    for _ in range(count):
        consumer_wait(pipeline, state, True)
        consumer_release(pipeline, state, 0)
        for _panel in gl.static_range(_panels(CONFIG.columns) if CONFIG.loop == "stepwise" else 0):
            wgmma.await_turn(WARPGROUP)
            wgmma.pass_turn(WARPGROUP)
        state = advance(pipeline, state, 1)
    return state


@gluon.jit
def multiply_k_tiles(
    stages: Stages, state: PipelineState, scales: Scales, tile: Tile, begin: gl.tensor, end: gl.tensor,
    k_tiles: gl.tensor, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr, TRAITS: gl.constexpr,
) -> tuple[PipelineState, gl.tuple]:  # fmt: skip
    """Iterations `begin` to `end`, at least one, of a K of `k_tiles`. `tile` starts at this warpgroup's rows.

    It releases every stage that it reads, and gives the state of the next, and the accumulator's chunks.
    """
    count = gl.minimum(end * CONFIG.k_tiles, k_tiles) - begin * CONFIG.k_tiles
    if CONFIG.loop == "stepwise":
        state, accumulator = _stepwise(stages, state, scales, tile, begin, end, WARPGROUP, TRAITS)
    elif CONFIG.loop == "leapfrog":
        state, accumulator = _leapfrog(stages, state, scales, tile, begin, end, WARPGROUP, TRAITS)
    elif CONFIG.loop == "turns":
        state, accumulator = _turns(stages, state, count, WARPGROUP, TRAITS)
    elif CONFIG.loop == "promoted":
        state, accumulator = _promoted(stages, state, count, CONFIG.k_tiles, WARPGROUP, TRAITS)
    else:
        state, accumulator = _direct(
            stages, state, scales, tile, begin * CONFIG.k_tiles, count, CONFIG.k_tiles, WARPGROUP, TRAITS
        )
    return state, accumulator
