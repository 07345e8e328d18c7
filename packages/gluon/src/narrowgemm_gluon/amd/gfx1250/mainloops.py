"""The two main loops of gfx1250. Each serves every pair of formats."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.gfx1250 import tdm

from ..compiler import not_before, sched_barrier
from ..fragments import accumulator_type, multiply
from ..operands import Operand
from ..tiles import Tile
from ..traits import Traits
from .pipeline import buffers, fetch, make_pipeline, wait


class _Started(NamedTuple):
    """The pipelines of the activations and of each half of the weights, and the range of their K tiles.

    A ragged K tile counts as number -1, and its place along K is `end`.
    """

    pipelines: gl.tuple
    first: gl.tensor
    end: gl.tensor


class _PrefillState(NamedTuple):
    """Between two K tiles: the buffers to refill, the fragments of two blocks not yet done, and the accumulators."""

    spent: gl.tuple
    a_lower: gl.tuple
    w_right: gl.tuple
    left: gl.tuple
    right: gl.tuple


@gluon.constexpr_function
def _accumulator_layout(traits: Traits, tile: Tile, packed: bool = False) -> gl.amd.AMDWMMALayout:
    """An fp4 operand's layout counts K in bytes, and so has a `packed` twin of this one as its parent."""
    waves = [[0, 1 << bit] for bit in range(tile.waves_n.bit_length() - 1)]
    waves += [[1 << bit, 0] for bit in range(tile.waves_m.bit_length() - 1)]
    wide = traits.a.element == "e2m1" and not (tile.decodes or traits.scaled_wmma_only)
    depth = 32 if traits.a.bits == 16 else 64 if packed or traits.a.element == "int8" else 128
    return gl.amd.AMDWMMALayout(3, True, waves, [], [32 if wide else 16, 16, depth])


@gluon.constexpr_function
def _operand_layout(index: int, traits: Traits, tile: Tile) -> gl.DotOperandLayout:
    side = traits.w if index else traits.a
    return gl.DotOperandLayout(index, _accumulator_layout(traits, tile, side.matrix_type == "e2m1"), side.lane_k)


@gluon.jit
def _start(
    a: Operand, halves: gl.tuple, start: gl.tensor, length: gl.tensor, TRAITS: gl.constexpr, TILE: gl.constexpr,
    NON_TEMPORAL: gl.constexpr, AHEAD: gl.constexpr,
) -> _Started:  # fmt: skip
    """Make the pipelines, and begin their first `AHEAD` K tiles."""
    A_PARTS: gl.constexpr = 1 if TILE.decodes else 4
    W_PARTS: gl.constexpr = 1 if TILE.decodes else 2 // TRAITS.halves
    A: gl.constexpr = _operand_layout(0, TRAITS, TILE)
    W: gl.constexpr = _operand_layout(1, TRAITS, TILE)
    pipelines: gl.tuple = (make_pipeline(a, start, TILE.m, A_PARTS, TRAITS.partial_k, TILE, A),)
    pipelines += [make_pipeline(w, start, TILE.n // TRAITS.halves, W_PARTS, TRAITS.partial_k, TILE, W) for w in halves]
    first, end = gl.where(length % TILE.k > 0, -1, 0), length // TILE.k
    for stage in gl.static_range(AHEAD):
        k_tile = not_before(first + stage)  # or all these descriptors would be made before the first is used, and spill
        fetch(pipelines, buffers(pipelines, stage), k_tile, k_tile.to(gl.uint32) < end.to(gl.uint32), NON_TEMPORAL)
        sched_barrier()
    if first < 0:
        tiles = [[stream.load_ragged(length) for stream in pipeline.streams] for pipeline in pipelines]
        into = buffers(pipelines, 0)
        for i in gl.static_range(len(tiles)):
            for j in gl.static_range(len(tiles[i])):
                into[i][j].store(tiles[i][j])
    return _Started(pipelines, first, end)


@gluon.jit
def decode_loop(
    a: Operand, halves: gl.tuple, start: gl.tensor, length: gl.tensor, TRAITS: gl.constexpr, TILE: gl.constexpr,
    NON_TEMPORAL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Bound by memory: every stage but the one being read is in flight."""
    AHEAD: gl.constexpr = TILE.stages - 1
    LAYOUT: gl.constexpr = _accumulator_layout(TRAITS, TILE)
    pipelines, first, end = _start(a, halves, start, length, TRAITS, TILE, NON_TEMPORAL, AHEAD)
    accumulators = [gl.zeros((TILE.m, w.ROWS), accumulator_type(TRAITS.a), LAYOUT) for w in pipelines[1:]]
    stage, spent = 0, buffers(pipelines, AHEAD)
    for turn in range(first, end):
        wait(pipelines, AHEAD - 1, NON_TEMPORAL)
        fetch(pipelines, spent, turn + AHEAD, turn + AHEAD < end, NON_TEMPORAL)
        k_tile = gl.where(turn < 0, end, turn)
        rows = pipelines[0].read(stage, k_tile, 0)
        row: gl.tuple = ()
        for j in gl.static_range(len(halves)):
            row += (multiply(rows, pipelines[1 + j].read(stage, k_tile, 0), accumulators[j], TRAITS),)
        accumulators = row
        stage, spent = gl.where(stage == AHEAD, 0, stage + 1), buffers(pipelines, stage)
    tdm.async_wait(0)
    return (accumulators,)


@gluon.jit
def _multiply_apart(a: gl.tuple, w: gl.tuple, accumulator: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    """Operands and accumulators lie in different banks of 256 registers, so each switch to a load costs an instruction.

    Where there is vector work on scales or upcasts, the compiler is left free to hide it behind the matrix unit.
    """
    APART: gl.constexpr = TRAITS.partial_k == 0 and TRAITS.a.bits < 16
    if APART:
        sched_barrier()
    accumulator = multiply(a, w, accumulator, TRAITS)
    if APART:
        sched_barrier()
    return accumulator


@gluon.jit
def _read_weights(pipelines: gl.tuple, stage: gl.tensor, k_tile: gl.tensor, RIGHT: gl.constexpr) -> gl.tuple:
    """The left or the right half of the tile's columns."""
    return (
        pipelines[1].read(stage, k_tile, RIGHT) if len(pipelines) == 2 else pipelines[1 + RIGHT].read(stage, k_tile, 0)
    )


@gluon.jit
def _prefill_k_tile(
    started: _Started, state: _PrefillState, turn: gl.tensor, FETCHES: gl.constexpr, TRAITS: gl.constexpr,
    STAGES: gl.constexpr, NON_TEMPORAL: gl.constexpr,
) -> _PrefillState:  # fmt: skip
    """Do the last two blocks of the K tile before, and the first six of this one, which is `turn` after the first.

    So a block or more of matrix work covers each read. Reads finish in order, and one wait serves several.
    """
    pipelines, a, stage, k_tile = started.pipelines, started.pipelines[0], turn & (STAGES - 1), started.first + turn
    wait(pipelines, STAGES - 2, NON_TEMPORAL)
    fetch(pipelines, state.spent, k_tile + (STAGES - 1), FETCHES, NON_TEMPORAL)
    w_left = _read_weights(pipelines, stage, k_tile, 0)
    a_1, a_0 = a.read(stage, k_tile, 1), a.read(stage, k_tile, 0)
    right_2 = _multiply_apart(state.a_lower[0], state.w_right, state.right[2], TRAITS)
    right_3 = _multiply_apart(state.a_lower[1], state.w_right, state.right[3], TRAITS)
    left_0 = _multiply_apart(a_0, w_left, state.left[0], TRAITS)
    a_2, w_right = a.read(stage, k_tile, 2), _read_weights(pipelines, stage, k_tile, 1)
    a_3 = a.read(stage, k_tile, 3)
    left_1 = _multiply_apart(a_1, w_left, state.left[1], TRAITS)
    left_2 = _multiply_apart(a_2, w_left, state.left[2], TRAITS)
    left_3 = _multiply_apart(a_3, w_left, state.left[3], TRAITS)
    right_0 = _multiply_apart(a_0, w_right, state.right[0], TRAITS)
    right_1 = _multiply_apart(a_1, w_right, state.right[1], TRAITS)
    left, right = (left_0, left_1, left_2, left_3), (right_0, right_1, right_2, right_3)
    return _PrefillState(buffers(pipelines, stage), (a_2, a_3), w_right, left, right)


@gluon.jit
def prefill_loop(
    a: Operand, halves: gl.tuple, start: gl.tensor, length: gl.tensor, TRAITS: gl.constexpr, TILE: gl.constexpr,
    NON_TEMPORAL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Bound by the matrix unit: one wave to a SIMD, which multiplies its tile as four rows of two blocks."""
    STAGES: gl.constexpr = TILE.stages
    gl.static_assert(STAGES & (STAGES - 1) == 0)
    started = _start(a, halves, start, length, TRAITS, TILE, NON_TEMPORAL, STAGES)
    pipelines, turns = started.pipelines, started.end - started.first
    zeros = gl.zeros((TILE.m // 4, TILE.n // 2), accumulator_type(TRAITS.a), _accumulator_layout(TRAITS, TILE))
    wait(pipelines, STAGES - 1, NON_TEMPORAL)
    k_tile = gl.where(started.first < 0, started.end, 0)
    w_left, w_right = _read_weights(pipelines, 0, k_tile, 0), _read_weights(pipelines, 0, k_tile, 1)
    rows: gl.tuple = ()
    left: gl.tuple = ()
    for i in gl.static_range(4):
        rows += (pipelines[0].read(0, k_tile, i),)
        left += (multiply(rows[i], w_left, zeros, TRAITS),)
    right = multiply(rows[0], w_right, zeros, TRAITS), multiply(rows[1], w_right, zeros, TRAITS), zeros, zeros
    state = _PrefillState(buffers(pipelines, 0), rows[2:], w_right, left, right)
    for turn in range(1, turns - (STAGES - 1)):
        state = _prefill_k_tile(started, state, turn, True, TRAITS, STAGES, NON_TEMPORAL)
    for turn in range(gl.maximum(turns - (STAGES - 1), 1), turns):
        state = _prefill_k_tile(started, state, turn, False, TRAITS, STAGES, NON_TEMPORAL)
    tdm.async_wait(0)
    left, right = state.left, state.right
    right_2 = multiply(state.a_lower[0], state.w_right, right[2], TRAITS)
    right_3 = multiply(state.a_lower[1], state.w_right, right[3], TRAITS)
    return (left[0], right[0]), (left[1], right[1]), (left[2], right_2), (left[3], right_3)
