"""The two main loops of gfx1250. Each serves every pair of formats."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.gfx1250 import tdm, wmma, wmma_scaled
from triton.experimental.gluon.language.amd.hint import sched_barrier

from ..operands import Operand, sum_type
from ..sides import Side
from ..tiles import Tile
from .staging import Ring, fetch, make_ring, slots


@gluon.constexpr_function
def _sums_layout(side: Side, tile: Tile, packed: bool) -> gl.amd.AMDWMMALayout:
    """An fp4 operand's layout counts K in bytes, and so has a `packed` twin of this one as its parent."""
    waves = [[0, 1 << bit] for bit in range(tile.waves_n.bit_length() - 1)]
    waves += [[1 << bit, 0] for bit in range(tile.waves_m.bit_length() - 1)]
    shape = {"e2m1": [32, 16, 64 if packed else 128], "int8": [16, 16, 64]}.get(side.element, [16, 16, 128])
    return gl.amd.AMDWMMALayout(3, True, waves, [], shape)


@gluon.jit
def _fill(
    a: Operand, w: Operand, start: gl.tensor, length: gl.tensor, TILE: gl.constexpr, STEPS: gl.constexpr
) -> gl.tuple:
    """Both rings with their first `STEPS` begun, and the range of steps. A ragged one counts as step -1."""
    PARENT: gl.constexpr = _sums_layout(a.SIDE, TILE, True)
    a_ring = make_ring(a, start, TILE.m, TILE.stages, gl.DotOperandLayout(0, PARENT, 16))
    w_ring = make_ring(w, start, TILE.n, TILE.stages, gl.DotOperandLayout(1, PARENT, 16))
    streams = a_ring.streams + w_ring.streams
    first, end = gl.where(length % a.SIDE.step > 0, -1, 0), length // a.SIDE.step
    for stage in gl.static_range(STEPS):
        fetch(streams, slots(streams, stage), first + stage, (first + stage).to(gl.uint32) < end.to(gl.uint32))
    if first < 0:
        tiles = [stream.load_ragged(length) for stream in streams]
        for i in gl.static_range(len(streams)):
            streams[i].stages.index(0).store(tiles[i])
    return a_ring, w_ring, first, end


@gluon.jit
def _multiply(a: gl.tuple, w: gl.tuple, total: gl.tensor) -> gl.tensor:
    """Add one step, each side as `Ring.read` gives it."""
    if a[1] is None:
        total = wmma(a[0], w[0], total)
    else:
        total = wmma_scaled(a[0], a[1], "e2m1", w[0], w[1], "e2m1", total)
    return total


@gluon.jit
def decode_loop(a: Operand, w: Operand, start: gl.tensor, length: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """Bound by memory: every stage but the one being read is in flight."""
    AHEAD: gl.constexpr = TILE.stages - 1
    a_ring, w_ring, first, end = _fill(a, w, start, length, TILE, AHEAD)
    streams = a_ring.streams + w_ring.streams
    total = gl.zeros((TILE.m, TILE.n), sum_type(a.SIDE), _sums_layout(a.SIDE, TILE, False))
    stage, spent = 0, slots(streams, AHEAD)
    for step in range(first + AHEAD, end + AHEAD):
        tdm.async_wait(AHEAD - 1)
        fetch(streams, spent, step, step < end)
        total = _multiply(a_ring.read(stage, 0, TILE.m), w_ring.read(stage, 0, TILE.n), total)
        stage, spent = gl.where(stage == AHEAD, 0, stage + 1), slots(streams, stage)
    tdm.async_wait(0)
    return ((total,),)


@gluon.jit
def _multiply_apart(a: gl.tuple, w: gl.tuple, total: gl.tensor) -> gl.tensor:
    """Operands and sums lie in different banks of 256 registers, so each switch to a load costs an instruction."""
    sched_barrier()
    total = _multiply(a, w, total)
    sched_barrier()
    return total


@gluon.jit
def _read_part(ring: Ring, stage: gl.tensor, PART: gl.constexpr) -> gl.tuple:
    """A quarter of the activations' rows, or a half of the weights'."""
    COUNT: gl.constexpr = ring.ROWS // (2 if ring.SIDE.index else 4)
    return ring.read(stage, PART * COUNT, COUNT)


@gluon.jit
def _prefill_step(
    a_ring: Ring, w_ring: Ring, state: gl.tuple, turn: gl.tensor, first: gl.tensor, FETCHES: gl.constexpr,
    STAGES: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Do the last two blocks of the step before, and the first six of this one, which is `turn` after `first`.

    So a block or more of matrix work covers each read. Reads finish in order, and one wait serves several.
    """
    spent, a, w_right, left, right = state
    streams, stage = a_ring.streams + w_ring.streams, turn & (STAGES - 1)
    tdm.async_wait(STAGES - 2)
    fetch(streams, spent, first + turn + (STAGES - 1), FETCHES)
    w_left = _read_part(w_ring, stage, 0)
    a_1, a_0 = _read_part(a_ring, stage, 1), _read_part(a_ring, stage, 0)
    right_2 = _multiply_apart(a[0], w_right, right[2])
    right_3 = _multiply_apart(a[1], w_right, right[3])
    left_0 = _multiply_apart(a_0, w_left, left[0])
    a_2, w_right = _read_part(a_ring, stage, 2), _read_part(w_ring, stage, 1)
    a_3 = _read_part(a_ring, stage, 3)
    left_1 = _multiply_apart(a_1, w_left, left[1])
    left_2 = _multiply_apart(a_2, w_left, left[2])
    left_3 = _multiply_apart(a_3, w_left, left[3])
    right_0 = _multiply_apart(a_0, w_right, right[0])
    right_1 = _multiply_apart(a_1, w_right, right[1])
    left, right = (left_0, left_1, left_2, left_3), (right_0, right_1, right_2, right_3)
    return slots(streams, stage), (a_2, a_3), w_right, left, right


@gluon.jit
def prefill_loop(a: Operand, w: Operand, start: gl.tensor, length: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """Bound by the matrix unit: one wave to a SIMD, which multiplies its tile as four rows of two blocks."""
    STAGES: gl.constexpr = TILE.stages
    gl.static_assert(STAGES & (STAGES - 1) == 0)
    a_ring, w_ring, first, end = _fill(a, w, start, length, TILE, STAGES)
    zeros = gl.zeros((TILE.m // 4, TILE.n // 2), sum_type(a.SIDE), _sums_layout(a.SIDE, TILE, False))
    tdm.async_wait(STAGES - 1)
    w_left, w_right = _read_part(w_ring, 0, 0), _read_part(w_ring, 0, 1)
    parts: gl.tuple = ()
    left: gl.tuple = ()
    for i in gl.static_range(4):
        parts += (_read_part(a_ring, 0, i),)
        left += (_multiply(parts[i], w_left, zeros),)
    right = _multiply(parts[0], w_right, zeros), _multiply(parts[1], w_right, zeros), zeros, zeros
    state = slots(a_ring.streams + w_ring.streams, 0), parts[2:], w_right, left, right
    for turn in range(1, end - first - (STAGES - 1)):
        state = _prefill_step(a_ring, w_ring, state, turn, first, True, STAGES)
    for turn in range(gl.maximum(end - first - (STAGES - 1), 1), end - first):
        state = _prefill_step(a_ring, w_ring, state, turn, first, False, STAGES)
    _, parts, w_right, left, right = state
    tdm.async_wait(0)
    right_2, right_3 = _multiply(parts[0], w_right, right[2]), _multiply(parts[1], w_right, right[3])
    return (left[0], right[0]), (left[1], right[1]), (left[2], right_2), (left[3], right_3)
