"""The two main loops of gfx950. Each serves every pair of formats."""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import warp_pipeline_stage
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from ..fragments import accumulator_type, multiply
from ..operands import Operand
from ..tiles import Tile
from ..traits import Traits
from .pipeline import Pipeline, make_pipeline

_WIDEST_EPILOGUE = gl.constexpr(128)  # columns at a time: beside the accumulators there are no registers for more


class _Pipelines(NamedTuple):
    """Of a prefill tile: the two halves of its activations, and each block of its weights."""

    upper: Pipeline
    lower: Pipeline
    weights: gl.tuple


@gluon.constexpr_function
def _block_width(traits: Traits, tile: Tile) -> int:
    return traits.block_width(tile.n)


@gluon.constexpr_function
def _operand_layout(index: int, traits: Traits, tile: Tile) -> gl.DotOperandLayout:
    rows, columns = tile.m if tile.decodes else tile.m // 2, traits.block_width(tile.n)
    # A word of tiled MX scales covers two tiles of 16 rows, so a wave takes them in pairs where it can.
    pairs = [
        2 if side.scale_order == "gfx950 tiles" and not side.upcast and extent >= 32 * waves else 1
        for side, extent, waves in ((traits.a, rows, tile.waves_m), (traits.w, columns, tile.waves_n))
    ]
    shape = [16, 16, 32 if traits.a.bits == 16 else 64 if traits.a.element == "int8" else 128]
    accumulator = gl.amd.AMDMFMALayout(4, shape, True, [tile.waves_m, tile.waves_n], tiles_per_warp=pairs)
    return gl.DotOperandLayout(index, accumulator, traits.a.lane_k)


@gluon.jit
def _weight_pipelines(
    halves: gl.tuple, start: gl.tensor, length: gl.tensor, TRAITS: gl.constexpr, TILE: gl.constexpr,
    NON_TEMPORAL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    WIDTH: gl.constexpr = _block_width(TRAITS, TILE)
    LAYOUT: gl.constexpr = _operand_layout(1, TRAITS, TILE)
    COLUMNS: gl.constexpr = TILE.n // TRAITS.halves
    blocks: gl.tuple = ()
    for half in gl.static_range(len(halves)):
        for first in gl.static_range(0, COLUMNS, WIDTH):
            w = make_pipeline(halves[half], halves[0], start, length, first, WIDTH, TRAITS, TILE, LAYOUT, NON_TEMPORAL)
            blocks += (w,)
    return blocks


@gluon.jit
def _fetch(pipelines: gl.tuple, stage: gl.tensor, k: gl.tensor, WHOLE: gl.constexpr) -> None:
    for i in gl.static_range(len(pipelines)):
        pipelines[i].fetch(stage, k, WHOLE)
    async_copy.commit_group()


@gluon.jit
def _zeros(a: Pipeline, weights: gl.tuple) -> gl.tuple:
    return [gl.zeros((a.ROWS, w.ROWS), accumulator_type(a.operand.TRAITS), a.LAYOUT.parent) for w in weights]


@gluon.jit
def _multiply_row(a: gl.tuple, weights: gl.tuple, accumulators: gl.tuple, TRAITS: gl.constexpr) -> gl.tuple:
    row: gl.tuple = ()
    for j in gl.static_range(len(weights)):
        row += (multiply(a, weights[j], accumulators[j], TRAITS),)
    return row


@gluon.jit
def decode_loop(
    a: Operand, halves: gl.tuple, start: gl.tensor, length: gl.tensor, TRAITS: gl.constexpr, TILE: gl.constexpr,
    NON_TEMPORAL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Bound by memory: every stage but the one being read is in flight."""
    AHEAD: gl.constexpr = TILE.stages - 1
    weights = _weight_pipelines(halves, start, length, TRAITS, TILE, NON_TEMPORAL)
    rows = make_pipeline(a, a, start, length, 0, TILE.m, TRAITS, TILE, _operand_layout(0, TRAITS, TILE), False)
    pipelines = weights + (rows,)
    for ahead in gl.static_range(AHEAD):
        _fetch(pipelines, ahead, ahead * TILE.k, False)
    accumulators = _zeros(rows, weights)
    stage, free = 0, AHEAD
    last = (length - 1) & -TILE.k
    for k in range(0, last, TILE.k):
        async_copy.wait_group(AHEAD - 1)
        _fetch(pipelines, free, k + AHEAD * TILE.k, False)
        w_fragments = [w.read(stage, k, True) for w in weights]
        accumulators = _multiply_row(rows.read(stage, k, True), w_fragments, accumulators, TRAITS)
        stage, free = gl.where(stage == AHEAD, 0, stage + 1), stage
    async_copy.wait_group(0)
    w_fragments = [w.read(stage, last, False) for w in weights]
    return (_multiply_row(rows.read(stage, last, False), w_fragments, accumulators, TRAITS),)


@dataclass(frozen=True)
class _Turn:
    priority: int | None  # a field, since Gluon would pass a bare None wrapped as a constant


@gluon.constexpr_function
def _loading(traits: Traits) -> _Turn:
    """Only a turn that works on scales competes with the other wave's matrix instructions for the vector unit."""
    return _Turn(None if traits.a.scaling == "row" else 1)


@gluon.jit
def _prefill_k_tile(
    pipelines: _Pipelines, accumulators: gl.tuple, stage: gl.tensor, k: gl.tensor, TRAITS: gl.constexpr,
    WHOLE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each buffer is refilled in the turn after its last read, and awaited in the turn before its next."""
    upper, lower, weights = pipelines
    with warp_pipeline_stage("load", priority=_loading(TRAITS).priority):
        _fetch((lower,), 1 - stage, k + upper.K, WHOLE)
        w_fragments = [w.read(stage, k, WHOLE) for w in weights]
        a_fragments = upper.read(stage, k, WHOLE)
    async_copy.wait_group(2)
    with warp_pipeline_stage("multiply"):
        upper_row = _multiply_row(a_fragments, w_fragments, accumulators[0], TRAITS)
    with warp_pipeline_stage("load", priority=_loading(TRAITS).priority):
        _fetch(weights + (upper,), stage, k + 2 * upper.K, WHOLE)
        a_fragments = lower.read(stage, k, WHOLE)
    async_copy.wait_group(2)
    with warp_pipeline_stage("multiply"):
        lower_row = _multiply_row(a_fragments, w_fragments, accumulators[1], TRAITS)
    return upper_row, lower_row


@gluon.jit
def _narrowed(row: gl.tuple) -> gl.tuple:
    WIDTH: gl.constexpr = min(row[0].shape[1], _WIDEST_EPILOGUE)
    blocks: gl.tuple = ()
    for j in gl.static_range(len(row)):
        for left in gl.static_range(0, row[0].shape[1], WIDTH):
            blocks += (gl.amd.slice(row[j], [row[0].shape[0], WIDTH], [0, left]),)
    return blocks


@gluon.jit
def prefill_loop(
    a: Operand, halves: gl.tuple, start: gl.tensor, length: gl.tensor, TRAITS: gl.constexpr, TILE: gl.constexpr,
    NON_TEMPORAL: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Bound by the matrix unit: each SIMD's two waves take turns, one multiplying while the other loads."""
    gl.static_assert(TILE.stages == 2 and gl.num_warps() == 8)
    K: gl.constexpr = TILE.k
    HALF: gl.constexpr = TILE.m // 2
    upper = make_pipeline(a, a, start, length, 0, HALF, TRAITS, TILE, _operand_layout(0, TRAITS, TILE), False)
    lower = make_pipeline(a, a, start, length, HALF, HALF, TRAITS, TILE, upper.LAYOUT, False)
    weights = _weight_pipelines(halves, start, length, TRAITS, TILE, NON_TEMPORAL)
    pipelines = _Pipelines(upper, lower, weights)
    _fetch(weights + (upper,), 0, 0, False)
    _fetch((lower,), 0, 0, False)
    _fetch(weights + (upper,), 1, K, False)
    accumulators = _zeros(upper, weights), _zeros(lower, weights)
    # K tiles go in pairs, with constant LDS addresses and no masks, while all that they fetch is whole.
    tail = gl.maximum(length // (2 * K) - 1, 0) * (2 * K)
    async_copy.wait_group(2)
    for fetched in range(2 * K, tail + 2 * K, 2 * K):  # counting these spares an addition per address
        accumulators = _prefill_k_tile(pipelines, accumulators, 0, fetched - 2 * K, TRAITS, True)
        accumulators = _prefill_k_tile(pipelines, accumulators, 1, fetched - K, TRAITS, True)
    for turn in range(gl.cdiv(length - tail, K)):
        accumulators = _prefill_k_tile(pipelines, accumulators, turn & 1, tail + turn * K, TRAITS, False)
    async_copy.wait_group(0)
    return _narrowed(accumulators[0]), _narrowed(accumulators[1])
