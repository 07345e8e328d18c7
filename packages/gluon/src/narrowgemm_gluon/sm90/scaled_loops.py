"""A prefill warpgroup's main loops that scale each step's sum as they add it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import wgmma
from .consumer import await_turn, fetch, left_of, pass_turn, take
from .fragments import part, zero_chunks
from .ring import address_of, advance, await_full, release
from .scales import RUN, accumulate, columns_at, load_run, rows_at


@gluon.jit
def stepwise(
    ring: gl.tuple, at: gl.tuple, begin: gl.tensor, end: gl.tensor, sides: gl.tuple, corner: gl.tuple,
    GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """One step at a time, and for want of registers a wide tile in two panels. Loads are handled while a wgmma runs.

    The next step is not expanded then, because ptxas serializes a wgmma whose operand crosses an iteration.
    """
    PANELS: gl.constexpr = 2 if TILE.columns > 192 else 1
    WIDTH: gl.constexpr = TILE.columns // PANELS
    # Wider tiles of 16-bit operands have no registers for the next step's words.
    PICKS_UP_EARLY: gl.constexpr = MODE.packed and (MODE.right_bytes == 1 or TILE.columns <= 144)
    total, short, never = zero_chunks(TILE.columns, MODE), zero_chunks(WIDTH, MODE), wgmma.never(end)
    next_run = load_run(sides, corner, begin, total, MODE)
    await_full(ring, at, True)
    held = take(ring, at, GROUP, TILE, MODE) if PICKS_UP_EARLY else ()
    for first in range(begin, end, RUN):
        run, next_run = next_run, load_run(sides, corner, first + RUN, total, MODE)
        for step in range(first, gl.minimum(first + RUN, end)):
            rows = rows_at(run, step - first) if MODE.rows.place == "folded" else ()
            words = held if PICKS_UP_EARLY else take(ring, at, GROUP, TILE, MODE)
            left, following = left_of(ring, words, rows, None, GROUP, MODE), advance(at, 1, ring)
            added: gl.tuple = ()
            for panel in gl.static_range(PANELS):
                right = address_of(ring, at[0], panel * WIDTH)
                await_turn(GROUP)
                short = wgmma.start(left, right, short, never, None, TILE.columns, MODE)
                pass_turn(GROUP)
                if panel == 0:
                    rows = rows_at(run, step - first) if MODE.rows.place == "step" else ()
                    columns = columns_at(run, step - first, corner, MODE)
                if panel == PANELS - 1:
                    await_full(ring, following, step + 1 < end)
                    if PICKS_UP_EARLY:
                        held = take(ring, following, GROUP, TILE, MODE)
                short = wgmma.finish(short)
                if panel == PANELS - 1:
                    release(ring, at, 0)
                added += accumulate(part(total, panel * WIDTH, WIDTH), short, rows, columns, panel * WIDTH, MODE)
            total, at = added, following
    return at, total


@gluon.jit
def _leapfrog(
    ring: gl.tuple, at: gl.tuple, total: gl.tuple, shorts: gl.tuple, run: gl.tuple, first: gl.tensor, corner: gl.tuple,
    STEPS: gl.constexpr, GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """STEPS steps of a run, from its `first` on."""
    for step in gl.static_range(STEPS + 1):
        if step < STEPS:
            here = advance(at, step, ring)
            left, right = fetch(ring, here, True, GROUP, TILE, MODE), address_of(ring, here[0], 0)
            shorts = (wgmma.start(left, right, shorts[0], wgmma.never(corner[0]), None, TILE.columns, MODE), shorts[1])
        if step > 0:
            rows, columns = rows_at(run, first + step - 1), columns_at(run, first + step - 1, corner, MODE)
            shorts = (shorts[0], wgmma.finish(shorts[1], 1 if step < STEPS else 0))
            release(ring, at, step - 1)
            total = accumulate(total, shorts[1], rows, columns, 0, MODE)
        if step < STEPS:
            shorts = (shorts[1], shorts[0])
    return advance(at, STEPS, ring), total, shorts if STEPS % 2 == 0 else (shorts[1], shorts[0])


@gluon.jit
def leapfrogging(
    ring: gl.tuple, at: gl.tuple, begin: gl.tensor, end: gl.tensor, sides: gl.tuple, corner: gl.tuple,
    GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """One short sum is added while the other multiplies. A narrow tile's wgmma is too brief to hide the adding."""
    total = zero_chunks(TILE.columns, MODE)
    shorts, rest = (total, total), (end - begin) % RUN
    next_run = load_run(sides, corner, begin, total, MODE)
    for first in range(begin, end - rest, RUN):
        run, next_run = next_run, load_run(sides, corner, first + RUN, total, MODE)
        at, total, shorts = _leapfrog(ring, at, total, shorts, run, gl.to_tensor(0), corner, RUN, GROUP, TILE, MODE)
    for step in range(rest):
        at, total, shorts = _leapfrog(ring, at, total, shorts, next_run, step, corner, 1, GROUP, TILE, MODE)
    return at, total
