"""The two main loops of gfx950. Each serves every pair of formats."""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import warp_pipeline_stage
from triton.experimental.gluon.language.amd.cdna4 import async_copy, mfma, mfma_scaled

from ..operands import Operand, sum_type
from ..sides import Side
from ..tiles import Tile
from .staging import make_ring


@gluon.constexpr_function
def _operand_layout(index: int, a: Side, w: Side, tile: Tile, rows: int) -> gl.DotOperandLayout:
    """For a block of `rows` by `tile.n` sums."""
    # A word of tiled MX scales covers two tiles of 16 rows, so a wave takes them in pairs where it can.
    pairs = [min(rows // (16 * tile.waves_m), 2), min(tile.n // (16 * tile.waves_n), 2)] if a.scaling == "mx" else None
    shape = [16, 16, 64 if a.element == "int8" else 128]
    sums = gl.amd.AMDMFMALayout(4, shape, True, [tile.waves_m, tile.waves_n], tiles_per_warp=pairs)
    # 16 bytes of int4 are 32 elements, and both operands must deal K to the lanes alike.
    return gl.DotOperandLayout(index, sums, 32 if "int4" in (a.element, w.element) else 16)


@dataclass(frozen=True)
class _Turn:
    priority: int | None  # a field, since Gluon would pass a bare None wrapped as a constant


@gluon.constexpr_function
def _loading(side: Side) -> _Turn:
    """Only a turn that works on scales competes with the other wave's matrix instructions for the vector unit."""
    return _Turn(None if side.scaling == "row" else 1)


@gluon.jit
def _multiply(a: gl.tuple, w: gl.tuple, total: gl.tensor, A: gl.constexpr, W: gl.constexpr) -> gl.tensor:
    """Add one step, each side as `Ring.read` gives it."""
    if A.element == "int8":
        total = mfma(a[0], w[0], total)
    elif a[2] is None and w[2] is None:
        total = mfma_scaled(a[0], a[1], A.matrix_type, w[0], w[1], W.matrix_type, total)
    else:
        step = mfma_scaled(a[0], a[1], A.matrix_type, w[0], w[1], W.matrix_type, gl.zeros_like(total))
        factor = w[2] if a[2] is None else a[2] if w[2] is None else a[2] * w[2]
        total = gl.fma(step, factor.broadcast_to(total.shape), total)
        # An empty use keeps these here. The compiler would put them off, and hold every step's sums meanwhile.
        gl.inline_asm("", ("v",), (total,))
    return total


@gluon.jit
def decode_loop(a: Operand, w: Operand, start: gl.tensor, length: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """Bound by memory: every stage but the one being read is in flight."""
    STEP: gl.constexpr = a.SIDE.step
    a_ring = make_ring(a, start, length, 0, TILE.m, TILE.stages, _operand_layout(0, a.SIDE, w.SIDE, TILE, TILE.m))
    w_ring = make_ring(w, start, length, 0, TILE.n, TILE.stages, _operand_layout(1, a.SIDE, w.SIDE, TILE, TILE.m))
    a_exponents, w_exponents = a_ring.row_exponents(), w_ring.row_exponents()
    for ahead in gl.static_range(TILE.stages - 1):
        w_ring.fetch(ahead, ahead * STEP, False)
        a_ring.fetch(ahead, ahead * STEP, False)
        async_copy.commit_group()
    total = gl.zeros((TILE.m, TILE.n), sum_type(a.SIDE), a_ring.LAYOUT.parent)
    stage, free = 0, TILE.stages - 1
    last = (length - 1) // STEP * STEP
    for k in range(0, last, STEP):
        async_copy.wait_group(TILE.stages - 2)
        w_ring.fetch(free, k + (TILE.stages - 1) * STEP, False)
        a_ring.fetch(free, k + (TILE.stages - 1) * STEP, False)
        async_copy.commit_group()
        a_step, w_step = a_ring.read(stage, k, a_exponents, True), w_ring.read(stage, k, w_exponents, True)
        total = _multiply(a_step, w_step, total, a.SIDE, w.SIDE)
        stage, free = gl.where(stage == TILE.stages - 1, 0, stage + 1), stage
    async_copy.wait_group(0)
    a_step, w_step = a_ring.read(stage, last, a_exponents, False), w_ring.read(stage, last, w_exponents, False)
    return ((_multiply(a_step, w_step, total, a.SIDE, w.SIDE),),)


@gluon.jit
def _prefill_step(
    rings: gl.tuple, exponents: gl.tuple, totals: gl.tuple, stage: gl.tensor, k: gl.tensor, STEP: gl.constexpr,
    WHOLE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each buffer is refilled in the turn after its last read, and awaited in the turn before its next."""
    upper, lower, weights = rings
    A: gl.constexpr = upper.operand.SIDE
    W: gl.constexpr = weights.operand.SIDE
    with warp_pipeline_stage("load", priority=_loading(A).priority):
        lower.fetch(1 - stage, k + STEP, WHOLE)
        async_copy.commit_group()
        w_step = weights.read(stage, k, exponents[2], WHOLE)
        a_step = upper.read(stage, k, exponents[0], WHOLE)
    async_copy.wait_group(2)
    with warp_pipeline_stage("multiply"):
        upper_total = _multiply(a_step, w_step, totals[0], A, W)
    with warp_pipeline_stage("load", priority=_loading(A).priority):
        weights.fetch(stage, k + 2 * STEP, WHOLE)
        upper.fetch(stage, k + 2 * STEP, WHOLE)
        async_copy.commit_group()
        a_step = lower.read(stage, k, exponents[1], WHOLE)
    async_copy.wait_group(2)
    with warp_pipeline_stage("multiply"):
        lower_total = _multiply(a_step, w_step, totals[1], A, W)
    return upper_total, lower_total


@gluon.jit
def _blocks(total: gl.tensor) -> gl.tuple:
    """128 columns at a time: beside the sums there is no room for a wider epilogue."""
    blocks: gl.tuple = ()
    for j in gl.static_range(total.shape[1] // 128):
        blocks += (gl.amd.slice(total, [total.shape[0], 128], [0, 128 * j]),)
    return blocks


@gluon.jit
def prefill_loop(a: Operand, w: Operand, start: gl.tensor, length: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """Bound by the matrix unit: each SIMD's two waves take turns, one multiplying while the other loads."""
    gl.static_assert(TILE.stages == 2 and gl.num_warps() == 8)
    STEP: gl.constexpr = a.SIDE.step
    HALF: gl.constexpr = TILE.m // 2
    upper = make_ring(a, start, length, 0, HALF, 2, _operand_layout(0, a.SIDE, w.SIDE, TILE, HALF))
    lower = make_ring(a, start, length, HALF, HALF, 2, upper.LAYOUT)
    weights = make_ring(w, start, length, 0, TILE.n, 2, _operand_layout(1, a.SIDE, w.SIDE, TILE, HALF))
    rings, exponents = (upper, lower, weights), (upper.row_exponents(), lower.row_exponents(), weights.row_exponents())
    for ahead in gl.static_range(2):
        weights.fetch(ahead, ahead * STEP, False)
        upper.fetch(ahead, ahead * STEP, False)
        async_copy.commit_group()
        if ahead == 0:
            lower.fetch(0, 0, False)
            async_copy.commit_group()
    zeros = gl.zeros((HALF, TILE.n), sum_type(a.SIDE), upper.LAYOUT.parent)
    totals = (zeros, zeros)
    # Steps go in pairs, with constant LDS addresses and no masks along K, while all that they fetch is whole.
    tail = gl.maximum(length // (2 * STEP) - 1, 0) * (2 * STEP)
    async_copy.wait_group(2)
    for fetched in range(2 * STEP, tail + 2 * STEP, 2 * STEP):  # counting these spares an addition per address
        totals = _prefill_step(rings, exponents, totals, 0, fetched - 2 * STEP, STEP, True)
        totals = _prefill_step(rings, exponents, totals, 1, fetched - STEP, STEP, True)
    for step in range(gl.cdiv(length - tail, STEP)):
        totals = _prefill_step(rings, exponents, totals, step & 1, tail + step * STEP, STEP, False)
    async_copy.wait_group(0)
    return _blocks(totals[0]), _blocks(totals[1])
