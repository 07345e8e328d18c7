"""The prefill main loops of one warpgroup: 64 rows against a tile's columns.

`ring` is (lefts, offsets, rights by panel, full barriers, empty barriers), and `at` is a (stage, phase) in
it. A stage holds one step of K. Sums are tuples of panels, because tensors are powers of two.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .fragments import STEP, zero_sum
from .left_operand import multiply, operand, pick_up
from .scales import RUN, accumulate, columns_at, load_run, rows_at


@gluon.jit
def advance(at: gl.tuple, STEPS: gl.constexpr, ring: gl.tuple) -> gl.tuple:
    STAGES: gl.constexpr = ring[0].shape[0]
    if STEPS > 0:
        wraps = at[0] >= STAGES - STEPS
        at = gl.where(wraps, at[0] + (STEPS - STAGES), at[0] + STEPS), at[1] ^ wraps.to(gl.int32)
    return at


@gluon.jit
def _fetch(ring: gl.tuple, at: gl.tuple, wanted: gl.tensor, GROUP: gl.constexpr, MODE: gl.constexpr) -> gl.tuple:
    """Wait for a stage and pick up this warpgroup's rows of it. If not `wanted`, the result is junk."""
    mbarrier.wait(ring[3].index(at[0]), at[1], wanted)
    return pick_up(ring[0], ring[1], at[0], GROUP, MODE)


@gluon.jit
def _release(ring: gl.tuple, at: gl.tuple, STEPS: gl.constexpr) -> None:
    mbarrier.arrive(ring[4].index(advance(at, STEPS, ring)[0]))


@gluon.jit
def _settle(PENDING: gl.constexpr, panels: gl.tuple) -> gl.tuple:
    if len(panels) == 1:
        settled = (hopper.warpgroup_mma_wait(PENDING, panels),)
    else:
        settled = hopper.warpgroup_mma_wait(2 * PENDING, panels)
    return settled


@gluon.jit
def _zero_sums(ring: gl.tuple, MODE: gl.constexpr) -> gl.tuple:
    return [zero_sum(panel.shape[1], MODE) for panel in ring[2]]


@gluon.jit
def _chain(
    ring: gl.tuple,
    at: gl.tuple,
    held: gl.tuple,
    short: gl.tuple,
    more: gl.tensor,
    GROUP: gl.constexpr,
    TILE: gl.constexpr,
    MODE: gl.constexpr,
) -> gl.tuple:
    """One group into `short`. A piece is expanded while DEPTH earlier ones multiply.

    Wide tiles have registers only for pieces of 32 along K.
    """
    STEPS: gl.constexpr = TILE.steps
    PIECES: gl.constexpr = 4 if TILE.columns > 128 and MODE.left_in_registers else 1
    DEPTH: gl.constexpr = 1 if PIECES == 1 else 3
    WIDTH: gl.constexpr = STEP // PIECES
    for step in gl.static_range(STEPS):
        stage = advance(at, step, ring)[0]
        for piece in gl.static_range(PIECES):
            if step * PIECES + piece > DEPTH:
                short = _settle(DEPTH, short)
                if (step * PIECES + piece - DEPTH) % PIECES == 0:
                    _release(ring, at, (step * PIECES + piece - DEPTH) // PIECES - 1)
            left = operand(ring[0], held, GROUP, None if PIECES == 1 else piece, (), ring[2][0].index(stage), MODE)
            issued: gl.tuple = ()
            for panel in gl.static_range(len(short)):
                right = ring[2][panel].index(stage).slice(WIDTH * piece, WIDTH, 1)
                issued += (multiply(left, right, short[panel], TILE.loop == "direct" or step + piece > 0, MODE),)
            short = issued
        held = _fetch(ring, advance(at, step + 1, ring), step < STEPS - 1 or more, GROUP, MODE)
    short = _settle(0, short)
    for step in gl.static_range(STEPS):
        if (step + 1) * PIECES + DEPTH >= STEPS * PIECES:
            _release(ring, at, step)
    return held, short


@gluon.jit
def chained(
    ring: gl.tuple, at: gl.tuple, groups: gl.tensor, GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr
) -> gl.tuple:
    """All panels multiply together: into the total if the loop is "direct", else each into its own short sum."""
    STEPS: gl.constexpr = TILE.steps
    total, held = _zero_sums(ring, MODE), _fetch(ring, at, True, GROUP, MODE)
    for left in range(groups, 0, -1):
        if TILE.loop == "direct":
            held, total = _chain(ring, at, held, total, left > 1, GROUP, TILE, MODE)
        else:
            held, short = _chain(ring, at, held, _zero_sums(ring, MODE), left > 1, GROUP, TILE, MODE)
            total = [accumulate(total[i], short[i], (), (), MODE) for i in ((0, 1) if len(total) == 2 else (0,))]
        at = advance(at, STEPS, ring)
    return at, total


@gluon.jit
def in_turns(
    ring: gl.tuple, at: gl.tuple, groups: gl.tensor, GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr
) -> gl.tuple:
    """Two panels share a group's left operands and take turns in one short sum, for want of registers for two.

    While one warpgroup adds up its short sum, the other's multiplies.
    """
    STEPS: gl.constexpr = TILE.steps
    total = _zero_sums(ring, MODE)
    for _ in range(groups):
        lefts: gl.tuple = ()
        added: gl.tuple = ()
        for panel in gl.static_range(2):
            short = gl.zeros_like(total[panel])
            for step in gl.static_range(STEPS):
                here = advance(at, step, ring)
                right = ring[2][panel].index(here[0])
                if panel == 0:
                    lefts += (operand(ring[0], _fetch(ring, here, True, GROUP, MODE), GROUP, None, (), right, MODE),)
                short = multiply(lefts[step], right, short, step > 0, MODE)
            if panel == 0:
                short = hopper.warpgroup_mma_wait(0, [short])
            else:
                for step in gl.static_range(STEPS):
                    short = hopper.warpgroup_mma_wait(STEPS - 1 - step, [short])
                    _release(ring, at, step)
            added += (accumulate(total[panel], short, (), (), MODE),)
        total, at = added, advance(at, STEPS, ring)
    return at, total


@gluon.jit
def stepwise(
    ring: gl.tuple,
    at: gl.tuple,
    begin: gl.tensor,
    end: gl.tensor,
    sides: gl.tuple,
    corner: gl.tuple,
    GROUP: gl.constexpr,
    TILE: gl.constexpr,
    MODE: gl.constexpr,
) -> gl.tuple:
    """Each step's sum is scaled and added. Barriers and loads are handled while a wgmma runs.

    The next step is not expanded then, because ptxas serializes a wgmma whose operand crosses an iteration.
    """
    PICKS_UP_EARLY: gl.constexpr = MODE.right_bytes == 1 or TILE.columns == 128  # else there are no registers
    total = _zero_sums(ring, MODE)
    next_run = load_run(sides, corner, begin, total, MODE)
    held, short, never = _fetch(ring, at, True, GROUP, MODE), gl.zeros_like(total[0]), end < 0
    for first in range(begin, end, RUN):
        run, next_run = next_run, load_run(sides, corner, first + RUN, total, MODE)
        for step in range(first, gl.minimum(first + RUN, end)):
            rows = rows_at(run, step - first) if MODE.rows.place == "folded" else ()
            words = held if PICKS_UP_EARLY else pick_up(ring[0], ring[1], at[0], GROUP, MODE)
            left = operand(ring[0], words, GROUP, None, rows, ring[2][0].index(at[0]), MODE)
            added: gl.tuple = ()
            for panel in gl.static_range(len(total)):
                right = ring[2][panel].index(at[0])
                if right.shape[0] == short.shape[1]:
                    # Seeming to read the last sum keeps ptxas from starting this one in registers that it must spill.
                    started = multiply(left, right, short, never, MODE)
                else:
                    started = multiply(left, right, gl.zeros_like(total[panel]), False, MODE)
                columns = columns_at(run, step - first, panel)
                if panel == 0:
                    rows = rows_at(run, step - first) if MODE.rows.place == "step" else ()
                if panel == len(total) - 1:
                    held = _fetch(ring, advance(at, 1, ring), step + 1 < end, GROUP, MODE)
                summed = hopper.warpgroup_mma_wait(0, [started])
                if right.shape[0] == short.shape[1]:
                    short = summed
                if panel == len(total) - 1:
                    _release(ring, at, 0)
                added += (accumulate(total[panel], summed, rows, columns, MODE),)
            total, at = added, advance(at, 1, ring)
    return at, total
